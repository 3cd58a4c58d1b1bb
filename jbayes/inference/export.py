"""ArviZ's groups beyond the draws: data, pointwise log likelihood, prior and predictive draws."""

import functools
import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.engine.settings import Seed, checked_seed, key_data
from jbayes.errors import InputError
from jbayes.inference import likelihood, prediction
from jbayes.inference.joint import prior_draws
from jbayes.inference.mapping import over_draws
from jbayes.inference.prediction import MOST_NUMBERS
from jbayes.model.model import Model, Observations
from jbayes.model.sited import Sited
from jbayes.numerics.records import Array
from jbayes.results import netcdf
from jbayes.results.draws import Draws, for_users, row_labels

if TYPE_CHECKING:
    from xarray import Dataset

Groups = dict[str, "Dataset"]
_PRIOR_DRAWS = 1000


class Export:
    """A variable has the same name and axes in every group, which is how ArviZ pairs them."""

    def __init__(self, draws: Draws, model: Model) -> None:
        self._draws, self._model = draws, model
        self._observed: dict[str, Observations] = model.observations()
        self._coords = dict(model.coords)
        self._dims = dict(model.data_dims)
        if (rows := getattr(model, "observed_rows", None)) is not None:
            self._coords["row"] = _plain(rows) if rows.is_unique else np.arange(len(rows))
            self._dims = dict.fromkeys((*self._observed, *model.constants()), ("row",)) | self._dims
        for name, own in self._observed.items():
            if own.mask is not None:
                # ArviZ has no masks, so the observations that count are listed along one axis.
                places = row_labels(
                    name, own.mask.shape, {name: self._axes(name, own.mask.shape)}, self._coords
                )
                kept = np.array([label[len(name) + 1 : -1] for label in places])[own.mask.ravel()]
                self._dims[name], self._coords[f"{name}_seen"] = (f"{name}_seen",), kept

    def data(self) -> Groups:
        observed = {
            name: np.atleast_1d(own.values) if own.mask is None else own.values[own.mask]
            for name, own in self._observed.items()
        }
        constant = {
            name: _plain(values)
            for name, values in self._model.constants().items()
            if values.size <= MOST_NUMBERS
        }
        return self._group("observed_data", observed) | self._group("constant_data", constant)

    def log_likelihood(self, thinning: bool, with_replicates: bool) -> Groups:
        """Unless `thinning` is allowed, it is left out where it would need that."""
        draws, model = self._draws, self._model
        size = max((np.size(own.values) for own in self._observed.values()), default=0)
        if not thinning and size * draws.chains * draws.length > MOST_NUMBERS:
            return {}
        if with_replicates and not isinstance(model, Sited):
            # Replicates are drawn given the random effects, so LOO-PIT needs terms that are too.
            terms, step = likelihood.log_likelihood(draws, model)
            named = {"y": terms}
        else:
            named, step = likelihood.named_log_likelihoods(draws, model)
        if not isinstance(model, Sited) and len(self._observed) == 1:
            named = dict(zip(self._observed, named.values(), strict=True))
        return self._of_draws("log_likelihood", named, step) if thinning or step == 1 else {}

    def predictive(self, seed: Seed) -> Groups:
        """The prior's groups are left out if it is improper."""
        draws, model, key = self._draws, self._model, key_data(checked_seed(seed))
        size = sum(np.size(own.values) for own in self._observed.values())
        step = max(math.ceil(size * draws.chains * draws.length / MOST_NUMBERS), 1)
        if replicates := model.held_out_replicates():
            drawn = over_draws("The model", replicates, draws.thinned(step), model.data, key)[0]
        else:
            how = None, seed, None, "record", "given"
            drawn = prediction.predict_as(draws.thinned(step), model, *how)[0]
        names = {own.predicted_as: name for name, own in self._observed.items()}
        # An event indicator is simulated with a time, but is no response.
        drawn = {n: x for n, x in drawn.items() if n in names or n not in model.observed()}
        # ArviZ knows counts by their type.
        counts = {
            n
            for n, x in drawn.items()
            if n in names and _is_whole(x) and _is_whole(self._observed[names[n]].values)
        }
        for own in (names[name] for name in counts):
            self._observed[own] = self._observed[own]._replace(
                values=np.asarray(self._observed[own].values, int)
            )
        drawn |= {name: drawn[name].astype(int) for name in counts}
        groups = self.data() | self._of_draws(
            "posterior_predictive", {names.get(n, n): x for n, x in drawn.items()}, step
        )
        if model.sample_prior is None:
            return groups
        count = min(_PRIOR_DRAWS, max(MOST_NUMBERS // (size + model.size), 1))
        try:
            prior = {n: x[None, ..., None] for n, x in prior_draws(model, count, key).items()}
        except InputError as error:
            warnings.warn(f"The prior's groups are left out. {error}", stacklevel=5)
            return groups
        prior |= {name: prior[name].astype(int) for name in counts if _is_whole(prior[name])}
        simulated = {names.get(name, name): prior[name] for name in drawn if name in prior}
        arrays = {
            n: for_users(x)[0] for n, x in prior.items() if n not in (*drawn, *model.observed())
        }
        groups["prior"] = netcdf.dataset(arrays, model.dims, model.coords)
        return groups | self._of_draws("prior_predictive", simulated, 1)

    def _of_draws(self, group: str, values: Mapping[str, np.ndarray], step: int) -> Groups:
        arrays = {}
        for name, array in values.items():
            array = for_users(array)[0]
            shape = np.shape(self._observed[name].values) or (1,) if name in self._observed else ()
            fits = name in self._observed and math.prod(shape) == math.prod(array.shape[2:])
            arrays[name] = array.reshape(*array.shape[:2], *shape) if fits else array
            if name in self._observed and (mask := self._observed[name].mask) is not None:
                arrays[name] = arrays[name][:, :, mask]
        found = self._group(group, arrays, netcdf.SAMPLE_DIMS)
        return {name: own.assign_coords(draw=own["draw"] * step) for name, own in found.items()}

    def _axes(self, name: str, shape: tuple[int, ...], label: str = "") -> tuple[str, ...]:
        """The names of a variable's first axes, if their lengths fit; the rest are numbered."""
        own = self._dims.get(name, ())[: len(shape)]
        pairs = zip(own, shape, strict=False)
        if any(len(self._coords.get(dim, range(length))) != length for dim, length in pairs):
            own = ()
        return *own, *(f"{label}_dim_{axis}" for axis in range(len(own), len(shape)))

    def _group(self, group: str, arrays: Mapping[str, np.ndarray], first: Any = ()) -> Groups:
        dims, renamed = {}, {}
        axes = {
            *self._coords,
            *netcdf.SAMPLE_DIMS,
            *(d for own in self._dims.values() for d in own),
        }
        for name, array in arrays.items():
            shape = array.shape[len(first) :]
            label = str(name).replace("/", ".") + "_values" * (name in axes)
            dims[label] = self._axes(name, shape, label)
            renamed[label] = array
        return {group: netcdf.dataset(renamed, dims, self._coords, first)} if arrays else {}


def exported(
    draws: Draws,
    model: Model | None,
    stored: Groups,
    log_likelihood: bool | None,
    predictive: bool,
    seed: Seed,
) -> Groups:
    """`stored` are the groups of the file that the fit was loaded from."""
    kept = {n: x for n, x in stored.items() if n != "log_likelihood" or log_likelihood is not False}
    lacking = bool(log_likelihood) > ("log_likelihood" in kept)
    if model is None and not lacking and predictive <= ("posterior_predictive" in kept):
        return kept
    prediction.part_of(model, "simulate" if predictive else "space")
    assert model is not None
    groups: Groups = {}
    try:
        groups |= (export := Export(draws, model)).data()
        if log_likelihood or (log_likelihood is None and likelihood.has_log_likelihood(model)):
            groups |= export.log_likelihood(bool(log_likelihood) or predictive, predictive)
    except InputError:
        # What was not asked for must not keep the draws from being saved.
        if log_likelihood or (predictive and not groups):
            raise
    return groups | export.predictive(seed) if predictive else kept | groups


def on_common_draws(groups: Groups, thinning: bool) -> Groups:
    """All that go with the posterior are thinned alike, or without `thinning`, short ones left out."""
    paired = [n for n in groups if "draw" in groups[n].dims and not n.startswith(("prior", "warm"))]
    numbers = {name: groups[name]["draw"].to_numpy() for name in paired}
    longest = max(map(len, numbers.values()), default=0)
    if not (short := [name for name in paired if len(numbers[name]) < longest]) or not thinning:
        return {name: group for name, group in groups.items() if name not in short}
    common = functools.reduce(np.intersect1d, numbers.values())
    return groups | {name: groups[name].sel(draw=common) for name in paired}


def _is_whole(values: Array) -> bool:
    return bool(np.all((values == np.round(values)) & (abs(values * 1.0) < 2**53)))


def _plain(values: Any) -> np.ndarray:
    """Numbers or text, which a netCDF file can hold."""
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return array
    return np.array(list(map(str, array.ravel()))).reshape(array.shape)
