"""`sample_many`: one model and many data sets, with one compilation for each shape."""

import os
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.engine.datasets import grouped, shape_of
from jbayes.engine.job import Job
from jbayes.engine.run import Group
from jbayes.engine.settings import Seed, Settings, dataset_keys
from jbayes.engine.starting.given import GivenInit
from jbayes.errors import InputError
from jbayes.inference.fits import Fits
from jbayes.inference.keywords import explaining_keywords
from jbayes.inference.launch import Options, run_to_the_end
from jbayes.model.data import as_arrays
from jbayes.model.freezing import SharingCode
from jbayes.model.model import Model, require_model
from jbayes.numerics.devices import DeviceChoice, find_devices
from jbayes.numerics.records import Tree
from jbayes.numerics.tracing import fingerprint
from jbayes.samplers.protocol import Sampler

# From this size on, an array that several data sets hold is copied once for them all.
_LARGE_BYTES = 2**14


@explaining_keywords
def sample_many(
    model: Model,
    datasets: Sequence[Tree] | None = None,
    sampler: Sampler | None = None,
    *,
    stacked: Tree = None,
    seed: Seed = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    init: GivenInit = None,
    keep: Sequence[str] | None = None,
    judge: Sequence[str] | None = None,
    keep_warmup: bool = False,
    target_ess: float | None = None,
    max_time: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: DeviceChoice = None,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
) -> Fits:
    """Fit one model to many data sets, vectorised over chains and over data sets of one shape.

    Each data set has its own starts, tuning and verdict, and stops when it has converged. All keep
    the same number of draws: one that has to run longer is thinned more. One that cannot be fitted
    is reported, and does not spoil the others. The settings are those of `sample`.

    Args:
        model: A `Model`.
        datasets: A list of data sets, each as `model.with_data` takes it. Their shapes may differ.
        sampler: As for `sample`.
        stacked: In place of `datasets`, one such set whose arrays are (data set, *shape).

    Example:
        >>> import jbayes as jb
        >>> def log_density(p, data):
        ...     return -((data["y"] - p["mu"]) ** 2).sum() / 2
        >>> model = jb.Model(log_density, {"mu": jb.real()}, {"y": [0.0, 0.0]})
        >>> fits = jb.sample_many(model, [{"y": [0.5, 1.5]}, {"y": [2.0, 4.0]}], seed=1)
        >>> fits.draws["mu"].mean(axis=(1, 2)).round().tolist()
        [1.0, 3.0]
    """
    began = time.perf_counter()
    settings = Settings.checked(
        seed, chains, warmup, draws, thin, keep_warmup, target_ess, max_time, dtype, judge
    )
    require_model(model)
    models, refused = stand_in([_attempt(model, data) for data in _listed(datasets, stacked)])
    labels = [(shape_of(each), _code_of(each, model)) for each in models]
    keys, devices = dataset_keys(settings.seed, len(models)), find_devices(device)
    kept = SharingCode(models, labels)
    groups = []
    for places in grouped(labels):
        own = [kept.to_sample[place] for place in places]
        job = Job.prepare(
            own, sampler, keep, devices, settings.dtype, True, init is None, settings.judge
        )
        why = {row: refused[place] for row, place in enumerate(places.tolist()) if place in refused}
        groups.append(Group(job, places, keys[places], why))
    options = Options(init, keep, device, progress, checkpoint, seed is not None)
    return Fits(run_to_the_end(groups, settings, options, began), kept).warned()


def _code_of(made: Model, original: Model) -> str:
    """Other data may lead to other functions, as when they change a NumPyro model's plain ints."""
    if made.log_density == original.log_density:
        return ""
    return fingerprint((made.target().replace(data=None), made.traced_derived()))


def stand_in(built: Sequence[Model | InputError]) -> tuple[list[Model], dict[int, str]]:
    """The models, with a valid one standing in for each that was refused; and the reasons by place."""
    refused = {i: str(item) for i, item in enumerate(built) if isinstance(item, InputError)}
    good = next((item for item in built if isinstance(item, Model)), None)
    if good is None:
        raise InputError(f"No data set can be fitted. The first: {refused[0]}")
    return [item if isinstance(item, Model) else good for item in built], refused


def _attempt(model: Model, data: Tree) -> Model | InputError:
    try:
        return model.with_data(data)
    except InputError as error:
        return error


def _listed(datasets: Sequence[Tree] | None, stacked: Tree) -> Sequence[Tree]:
    if (datasets is None) == (stacked is None):
        raise InputError("Give either datasets, a list of data, or stacked, but not both.")
    if datasets is not None:
        if not isinstance(datasets, list | tuple) or not datasets:
            raise InputError(
                "datasets must be a list of data. For arrays with a leading axis, use stacked=."
            )
        return _with_shared_copies(datasets)
    leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, as_arrays(stacked, "stacked")))
    lengths = {leaf.shape[:1] for leaf in leaves}
    if len(lengths) != 1 or lengths <= {(), (0,)}:
        raise InputError("Every array in stacked needs a leading axis of data sets, of one length.")
    return [structure.unflatten([leaf[i, ...] for leaf in leaves]) for i in range(len(leaves[0]))]


def _with_shared_copies(datasets: Sequence[Tree]) -> Sequence[Tree]:
    """A model takes a read-only copy of each array, which would be one for every data set."""

    def is_large(leaf: Any) -> bool:
        return (
            type(leaf) is np.ndarray and leaf.nbytes >= _LARGE_BYTES and leaf.dtype.kind in "biuf"
        )

    def leaves_of(data: Tree) -> tuple[list[Any], Any]:
        return jax.tree.flatten(data, lambda node: type(node) is list)

    copies: dict[int, np.ndarray] = {}

    def copied(leaf: Any) -> Any:
        if id(leaf) not in copies:
            copies[id(leaf)] = as_arrays(leaf)
        return copies[id(leaf)]

    return [
        structure.unflatten([copied(leaf) if is_large(leaf) else leaf for leaf in leaves])
        for leaves, structure in map(leaves_of, datasets)
    ]
