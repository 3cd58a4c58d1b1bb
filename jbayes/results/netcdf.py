"""Draws as xarray groups: for ArviZ, and as a netCDF file that ArviZ opens."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.errors import InputError
from jbayes.numerics.files import replacing
from jbayes.results.draws import Draws, for_users, from_users
from jbayes.results.running import Moments, Running
from jbayes.version import __version__

FORMAT_VERSION = 4
_GROUPS = {"values": "posterior", "stats": "sample_stats", "warmup": "warmup_posterior"}
_OWN_GROUP = "jbayes"
SAMPLE_DIMS = ("chain", "draw")


class Contents(NamedTuple):
    draws: Draws
    facts: dict[str, Any]
    arrays: dict[str, Any]
    more: dict[str, Any]


def to_groups(draws: Draws) -> dict[str, Any]:
    """ArviZ's groups for the first data set."""
    groups = {
        group: {name: for_users(array)[0] for name, array in getattr(draws, field).items()}
        for field, group in _GROUPS.items()
    }
    return {
        group: dataset(arrays, draws.dims if "posterior" in group else {}, draws.coords)
        for group, arrays in groups.items()
        if arrays
    }


def to_arviz(groups: dict[str, Any]) -> Any:
    """ArviZ 1 takes only a DataTree, and ArviZ 0 only its own InferenceData."""
    import arviz
    import xarray

    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)


def write(
    path: str | os.PathLike[str],
    draws: Draws,
    facts: dict[str, Any],
    arrays: dict[str, Any],
    more: dict[str, Any],
) -> None:
    """`facts` is JSON, `arrays` holds dicts and lists of arrays, and `more` ArviZ's other groups."""
    import xarray

    own = {
        "groups": draws.groups,
        "counts": draws.counts,
        "running": {name: [*r.cells, r.counts] for name, r in draws.running.items()},
        "tail_index": {name: np.asarray(index, float) for name, index in draws.tail_index.items()},
        "arrays": arrays,
    }
    leaves, structure = jax.tree.flatten(own)
    header = {
        "facts": facts,
        "order": {field: list(getattr(draws, field)) for field in (*_GROUPS, "running")},
        "continuous": draws.continuous,
        "circular": draws.circular,
        "iterations": draws.iterations,
        "dims": draws.dims,
        "coords": {dim: labels.tolist() for dim, labels in draws.coords.items()},
        "tree": structure.unflatten(range(len(leaves))),
        "types": [(np.shape(leaf), np.asarray(leaf).dtype.name) for leaf in leaves],
    }
    flat = {f"array_{i}": (f"entry_{i}", np.ravel(x)) for i, x in enumerate(leaves) if np.size(x)}
    attributes = {"format_version": FORMAT_VERSION, "header": json.dumps(header)}
    groups = to_groups(draws) | more | {_OWN_GROUP: xarray.Dataset(flat, attrs=attributes)}
    # Given a file object, HDF5 takes no lock, which many clusters' file systems would refuse.
    with replacing(path) as scratch, scratch.open("w+b") as file:
        xarray.DataTree.from_dict(groups).to_netcdf(file, engine="h5netcdf")


def read(path: str | os.PathLike[str]) -> Contents:
    """The inverse of `write`."""
    import xarray

    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. To open a checkpoint, repeat the call to jb.sample.")
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with path.open("rb") as file, xarray.open_datatree(file, engine="h5netcdf") as tree:
            return _decode(tree.load(), path)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is not a fit saved by jbayes: {error}") from error


def _decode(tree: Any, path: Path) -> Contents:
    if _OWN_GROUP not in tree.children:
        raise InputError(
            f"{path} was not saved by jbayes. Open it with ArviZ, then use Fit.from_draws."
        )
    own = tree[_OWN_GROUP]
    if (version := own.attrs["format_version"]) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, which is newer than this jbayes. Upgrade it."
        )
    header = json.loads(own.attrs["header"])

    def array(index: int) -> np.ndarray:
        shape, dtype = header["types"][index]
        entries = own[f"array_{index}"].values if np.prod(shape) else []
        return np.asarray(entries, dtype).reshape(shape)

    stored, order = jax.tree.map(array, header["tree"]), header["order"]
    running = {name: stored["running"][name] for name in order["running"]}
    chains = len(stored["groups"])
    fields: dict[str, Any] = {
        field: {name: from_users(name, tree[group][name].values) for name in order[field]}
        for field, group in _GROUPS.items()
    }
    draws = Draws(
        groups=stored["groups"],
        continuous=tuple(header["continuous"]),
        running={n: Running(Moments(*parts[:2]), parts[2], chains) for n, parts in running.items()},
        circular=header.get("circular", {}),
        counts=stored["counts"],
        iterations=header["iterations"],
        dims={name: tuple(dims) for name, dims in header["dims"].items()},
        coords={dim: np.asarray(labels) for dim, labels in header["coords"].items()},
        tail_index=stored["tail_index"],
        **fields,
    )
    others = tree.children.keys() - {_OWN_GROUP, *_GROUPS.values()}
    more = {name: tree[name].to_dataset() for name in sorted(others)}
    return Contents(draws, header["facts"], stored["arrays"], more)


def dataset(
    arrays: Mapping[str, np.ndarray],
    dims: Mapping[str, Sequence[str]],
    labels: Mapping[str, np.ndarray],
    first: Sequence[str] = SAMPLE_DIMS,
) -> Any:
    """`first` names the leading axes of every array, and `dims` the rest."""
    import xarray

    variables, coords = {}, {}
    for name, array in arrays.items():
        own = dims.get(name, [f"{name}_dim_{axis}" for axis in range(array.ndim - len(first))])
        variables[name] = ((*first, *own), array)
        for dim, length in zip(variables[name][0], array.shape, strict=True):
            coords[dim] = labels.get(dim, np.arange(length))
    library = {"inference_library": "jbayes", "inference_library_version": __version__}
    return xarray.Dataset(variables, coords, library)
