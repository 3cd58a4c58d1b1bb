"""A NumPyro model as a `Model`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.model import checks, numpyro_sites
from jbayes.model.data import as_arrays, is_list_of_numbers
from jbayes.model.model import Model
from jbayes.model.space import Dependent
from jbayes.numerics.records import Array, Record, Tree, Values, static

_FIXED = "fixed arguments"


class _Fixed(Record):
    """Carries new values of the arguments that set shapes, which must not be traced."""

    arguments: Callable[[], dict[str, Any]] = static()


def from_numpyro(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    normalized: bool = False,
) -> Model:
    """Make a `Model` of a NumPyro model and the arguments to call it with.

    Deterministic sites become derived quantities, and observed sites give the pointwise log
    likelihood and predictive draws. Arrays and floats go in `data`, under their arguments' names.
    Plain ints, text, and arrays that set a shape stay fixed. A "/" in a site's name becomes ".".

    Discrete latent sites, `numpyro.param`, mutable state and subsampling are refused.

    Args:
        fn: The NumPyro model.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        normalized: Declares that every prior is proper and every factor normalised, for evidence.
    """
    if not callable(fn) or not isinstance(args, tuple | list):
        raise InputError("from_numpyro takes a function and a tuple: from_numpyro(model, (x, y)).")
    try:
        bound = _signature(fn).bind(*args, **(kwargs or {}))
    except TypeError as error:
        raise InputError(f"args and kwargs do not fit the model: {error}.") from error
    bound.apply_defaults()
    return NumPyroModel(fn, dict(bound.arguments), normalized)


class NumPyroModel(Model):
    def __init__(self, fn: Callable[..., Any], arguments: dict[str, Any], normalized: bool) -> None:
        self._fn, self._arguments = fn, arguments
        # Trace as many arguments as the model allows: all arrays, floats alone, or none.
        for kinds in ("biuf", "f", ""):
            data = _traceable(arguments, kinds) or {}
            try:
                checks.trace_checked("The NumPyro model", self._inspect, data)
                break
            except InputError as error:
                if not kinds or error.__cause__ is None:
                    raise
        self._static = {name for name in arguments if name not in data}
        super().__init__(
            self._log_density,
            self._supports,
            data,
            log_likelihood=self._log_likelihood if self._observed else None,
            simulate=self._simulate if self._observed else None,
            sample_prior=self._sample_prior,
            derived=self._derived if self._deterministic else None,
            normalized=normalized,
        )
        if not self._conditioned:
            self.remarks.append("No site of the NumPyro model is observed, so this is its prior.")

    def with_data(self, data: Tree) -> Any:
        """The model with some or all arguments replaced, given by name."""
        known_names("data", data, self._arguments)
        merged = _merged(
            self.data, {n: _traceable(v, "biuf") for n, v in data.items() if n not in self._static}
        )
        same = not self._static & set(data) and jax.tree.map(np.shape, merged) == jax.tree.map(
            np.shape, self.data
        )
        if same:
            return super().with_data(merged)
        return NumPyroModel(
            self._fn, _merged(_merged(self._arguments, self.data), data), bool(self.normalized)
        )

    def data_for(self, new: Any) -> Tree:
        """Arguments by name. Observations that are left out are not needed for a prediction."""
        known_names("new", new, self._arguments)
        fixed = {name: value for name, value in new.items() if name in self._static}
        data = self.data | dict.fromkeys(self._as_given)
        data |= as_arrays({name: value for name, value in new.items() if name not in fixed}, "new")
        return data | ({_FIXED: _Fixed(lambda: fixed)} if fixed else {})

    def observed(self) -> dict[str, Array]:
        """Not those that the model transforms, though a site may share its argument's name."""
        return {name: self.data[name] for name in self._as_given}

    def predictive(self, key: Array, p: Values, data: Tree) -> Values:
        """Deterministic sites too, such as the mean at a new x."""
        sites = self._sites(data, p, key, redraw=self._observed)
        entries = {name: name for name, site in sites.items() if site["type"] == "deterministic"}
        return {entry: sites[name]["value"] for name, entry in (self._observed | entries).items()}

    def faults_in_data(self) -> str:
        sites = numpyro_sites.observed(numpyro_sites.run(self._call, self.data, {}))
        outside = [n for n, site in sites.items() if not np.all(site["fn"].support(site["value"]))]
        sentence = (
            f" Some observations of {listing(outside)} lie outside its distribution's support."
        )
        return super().faults_in_data() or sentence * bool(outside)

    def _sites(self, data: Tree, p: Values, *args: Any, **options: Any) -> dict[str, Any]:
        # NumPyro would put a stored deterministic value in, and not compute it from these data.
        latent = {name: p[name] for name in self._supports}
        return numpyro_sites.run(self._call, data, latent, *args, **options)

    def _call(self, data: Tree) -> Any:
        bound = _signature(self._fn).bind_partial()
        bound.arguments.update(_merged(self._arguments, data))
        if fixed := bound.arguments.pop(_FIXED, None):
            bound.arguments.update(fixed.arguments())
        return self._fn(*bound.args, **bound.kwargs)

    def _inspect(self, data: Tree) -> None:
        sites = numpyro_sites.run(self._call, data, {})
        self._supports, self._observed, self._as_given = {}, {}, []
        for name, site in numpyro_sites.latent(sites).items():
            support = numpyro_sites.support_of(site)
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(support)):
                like = jax.tree.map(lambda leaf: np.zeros(np.shape(leaf)), support)
                support = Dependent(support.shape, like, functools.partial(self._support, name))
            self._supports[name] = support
        if not self._supports:
            raise InputError("The NumPyro model has no latent site, so there is nothing to sample.")
        for name, site in numpyro_sites.observed(sites).items():
            numpyro_sites.require_matching_shape(name, site)
            sources = [argument for argument, value in data.items() if value is site["value"]]
            self._observed[name] = sources[0] if sources else name
            self._as_given += sources[:1]
        self._conditioned = any(site.get("is_observed") for site in sites.values())
        self._deterministic = [n for n, site in sites.items() if site["type"] == "deterministic"]

    def _support(self, name: str, values: Values, data: Tree) -> Any:
        return numpyro_sites.support_of(numpyro_sites.run(self._call, data, values)[name])

    def _log_density(self, p: Values, data: Tree) -> Array:
        total, sites = 0.0, self._sites(data, p)
        for name, site in sites.items():
            if name.endswith("_unobserved") and name.replace("_unobserved", "_observed") in sites:
                total += numpyro_sites.log_prob_of_spare_entries(site).sum()
            if site["type"] == "sample":
                total += numpyro_sites.log_prob(site).sum()
            if isinstance(self._supports.get(name), Dependent):
                # In a Gibbs sweep another block may move this site's bounds past its value.
                total += jnp.where(jnp.all(site["fn"].support(site["value"])), 0, -jnp.inf)
        return total

    def _log_likelihood(self, p: Values, data: Tree) -> Array:
        sites = self._sites(data, p)
        return jnp.concatenate([numpyro_sites.log_prob(sites[n]).ravel() for n in self._observed])

    def _derived(self, p: Values, data: Tree) -> Values:
        sites = self._sites(data, p)
        return {name: sites[name]["value"] for name in self._deterministic}

    def _simulate(self, key: Array, p: Values, data: Tree) -> Values:
        sites = self._sites(data, p, key, redraw=self._observed)
        return {entry: sites[name]["value"] for name, entry in self._observed.items()}

    def _sample_prior(self, key: Array, data: Tree) -> Values:
        sites = numpyro_sites.run(self._call, data, {}, key)
        return {name: sites[name]["value"] for name in self._supports}


def _signature(fn: Any) -> inspect.Signature:
    """A NumPyro handler passes its arguments on to the model that it wraps."""
    return _signature(fn.fn) if hasattr(fn, "process_message") else inspect.signature(fn)


def _traceable(value: Any, kinds: str) -> Tree:
    """The part of an argument that can be data, or None."""
    if isinstance(value, dict):
        parts = {name: _traceable(part, kinds) for name, part in value.items()}
        return {name: part for name, part in parts.items() if part is not None} or None
    value = np.asarray(value) if is_list_of_numbers(value) else value
    if hasattr(value, "columns") or not (hasattr(value, "shape") or isinstance(value, float)):
        return None
    kind = np.asarray(value).dtype.kind
    return as_arrays(value) if kind in kinds and (kind == "f" or np.ndim(value)) else None


def _merged(arguments: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    nested = {
        name: _merged(arguments[name], part)
        for name, part in data.items()
        if isinstance(part, dict) and isinstance(arguments.get(name), dict)
    }
    return {**arguments, **data, **nested}
