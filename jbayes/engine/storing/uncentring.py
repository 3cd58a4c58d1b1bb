"""The draws of a model that was centred for float32, put back on the user's scale."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jbayes.model.centring import Affine
from jbayes.results.draws import Draws
from jbayes.results.running import Moments


def uncentred(draws: Draws, ways: Sequence[Mapping[str, Affine]]) -> Draws:
    """`ways` has each data set's maps back to its scale. Quantities that they change become float64."""
    means = mapped({name: own.cells.mean for name, own in draws.running.items()}, ways)
    running = dict(draws.running)
    for name in running.keys() & ways[0].keys():
        scales = [{name: Affine(way[name].scale ** 2)} for way in ways]
        squares = mapped({name: running[name].cells.squares}, scales)[name]
        running[name] = running[name].replace(cells=Moments(means[name], squares))
    values, warmup = mapped(draws.values, ways), mapped(draws.warmup, ways)
    return dataclasses.replace(draws, values=values, warmup=warmup, running=running)


def mapped(
    arrays: Mapping[str, np.ndarray], ways: Sequence[Mapping[str, Affine]]
) -> dict[str, np.ndarray]:
    def of(name: str) -> np.ndarray:
        return np.stack([way[name].forward(x) for way, x in zip(ways, arrays[name], strict=True)])

    return {name: of(name) if name in ways[0] else array for name, array in arrays.items()}
