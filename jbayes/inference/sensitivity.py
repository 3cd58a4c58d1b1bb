"""How posterior means would move with a hyperparameter or a datum, with no refit."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inference.edges import refuse_a_bound, refuse_a_jump
from jbayes.inference.fit import Fit
from jbayes.inference.mapping import DrawMap, Estimate, flattened, following, of_draw
from jbayes.inference.prediction import MOST_NUMBERS, part_of
from jbayes.model.model import Model
from jbayes.numerics.records import Array, Tree, Values
from jbayes.results.draws import Draws, row_labels

_BATCHES = 64
# At how many draws the density is searched for jumps.
_LINES = 64


def sensitivity(fit: Fit, wrt: str | Sequence[str], of: Any = None) -> Estimate:
    """Derivatives of posterior means with respect to entries of the model's `data`.

    For an entry α, d E[f] / dα = Cov(f, ∂ log p / ∂α) + E[∂f / ∂α], by automatic differentiation.
    That fails where α moves a bound of the support or a jump, so such an entry is refused. A
    built-in model's prior is held as it is, even where it was set from the data.

    Args:
        fit: A fit whose model has a dict as its data.
        wrt: Names in `data`. A nested entry is written "prior.mean".
        of: Names of quantities, or a function `of(p, data)`; by default every stored quantity.

    Returns:
        An `Estimate` of two tables, the derivatives and their Monte Carlo standard errors, with a
        row for each scalar of `of` and a column for each scalar of `wrt`.

    Example:
        >>> import jbayes as jb
        >>> model = jb.Model(lambda p, data: -((p["x"] - data["m"]) ** 2), {"x": jb.real()}, {"m": 2.0})
        >>> round(float(jb.sensitivity(jb.sample(model, seed=1), "m").value.iloc[0, 0]))
        1
    """
    import pandas as pd

    log_density, model, draws = part_of(fit.model, "log_density"), fit.model, fit.warned().raw
    assert model is not None
    if missing := [name for name in model.space.names if name not in draws.values]:
        raise InputError(f"The draws of {missing[0]} were not stored; name it in keep.")
    paths, structure = jax.tree.flatten_with_path(model.data)
    entries = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    known_names("wrt", names, entries)
    alpha = {name: np.asarray(entries[name], float) for name in names}
    quantity, order = _quantity(of, draws, model.derived)

    def at(alpha: Values, data: Tree) -> Tree:
        return structure.unflatten(
            (dict(zip(entries, jax.tree.leaves(data), strict=True)) | dict(alpha)).values()
        )

    summarised = _summarised(model, list(entries), names, quantity_may_read=callable(of))

    def density(key: Array, values: Values, both: Tree) -> Array:
        p = model.space.in_order(values)
        total = log_density(p, at(*both))
        if summarised:
            data = at({name: both[0][name] for name in summarised}, both[1])
            total += jnp.sum(part_of(model, "log_likelihood")(p, data))
        return total

    def terms(key: Array, values: Values, both: Tree) -> Any:
        score = jax.grad(lambda a: density(key, values, (a, both[1])))(both[0])
        return quantity(key, values, both[1]), jnp.concatenate([score[n].ravel() for n in names])

    def explicit(key: Array, values: Values, both: Tree) -> Any:
        def flat(alpha: Values) -> Array:
            found = quantity(key, values, at(alpha, both[1]))
            return jnp.concatenate([found[n].ravel() for n in order or sorted(found)], dtype=float)

        slopes = jax.jacobian(flat)(both[0])
        return jnp.hstack([slopes[name].reshape(len(slopes[name]), -1) for name in names])

    both, few = (alpha, model.data), _spread_out(draws, 256)
    probe = DrawMap("log_density", density, few, both)

    def density_at(name: str, value: np.ndarray) -> np.ndarray:
        return probe(few, data=({**alpha, name: value}, probe.data[1]))

    def line(key: Array, point: Values, data: Tree) -> Array:
        """The log density and its slope as the entries shift, each number by its own amount."""

        def at_shift(shift: Array) -> Array:
            moved = {n: data[0][0][n] + shift * data[1][n] for n in names}
            return density(key, point, (moved, data[0][1]))

        return jnp.stack(jax.jvp(at_shift, (point["/shift"],), (1.0,)))

    still = {name: np.zeros_like(value) for name, value in alpha.items()}
    count = next(iter(few.values())).shape[-1]
    lines = DrawMap(
        "log_density", line, model.space.in_order(few) | {"/shift": np.zeros(count)}, (both, still)
    )

    def along(name: str, draw: np.ndarray, shift: np.ndarray) -> np.ndarray:
        sizes = np.random.default_rng(0).uniform(0.5, 1, alpha[name].shape)
        direction = still | {name: sizes * max(np.abs(alpha[name]).max(), 1)}
        points = {n: few[n][..., draw * count // min(count, _LINES)] for n in model.space.names}
        return lines(points | {"/shift": shift}, data=(lines.data[0], direction))

    for name in names:
        refuse_a_bound(name, functools.partial(density_at, name), alpha[name])
        refuse_a_jump(name, functools.partial(along, name), min(count, _LINES))
    with following(draws):
        mapped = DrawMap("log_density", terms, few, both)
    draws = draws.thinned(math.ceil(mapped.size * draws.chains * draws.length / MOST_NUMBERS))
    found, scores = mapped(flattened(draws))
    if not np.isfinite(scores).all():
        raise InputError(f"The log density has no finite derivative with respect to {wrt}.")
    order = order or sorted(found)
    values = np.vstack([found[name].reshape(-1, scores.shape[-1]) for name in order])
    pieces = _batch_covariances(values, scores, draws.chains)
    value, variance = pieces.mean(0), pieces.var(0, ddof=1) / len(pieces)
    if callable(of) or not set(order) <= set(model.space.names):
        direct = DrawMap("of", explicit, few, both)
        slopes = direct(_spread_out(draws, max(MOST_NUMBERS // direct.size, 64)))
        # Thinned draws are worth about as much as the weakest ESS allows.
        effective = min(slopes.shape[-1], fit.raw_verdict.ess)
        value, variance = value + slopes.mean(-1), variance + slopes.var(-1) / effective
    index = [x for n in order for x in row_labels(n, found[n].shape[:-1], draws.dims, draws.coords)]
    columns = [label for name in names for label in row_labels(name, alpha[name].shape, {}, {})]
    return Estimate(*(pd.DataFrame(table, index, columns) for table in (value, np.sqrt(variance))))


def _summarised(
    model: Model, entries: list[str], names: list[str], quantity_may_read: bool
) -> list[str]:
    """The entries that the likelihood reads, but the density only through stored statistics."""

    def read_by(part: str) -> set[str]:
        if getattr(model, part) is None:
            return set()
        flags = jax.tree.leaves(model.traced(part, getattr(model, part)).program.reads()[1])
        return {name for name, flag in zip(entries, flags, strict=True) if flag}

    unread = set(names) - read_by("log_density")
    summarised = unread and unread & read_by("log_likelihood")
    if not quantity_may_read and (idle := unread and unread - summarised - read_by("derived")):
        raise InputError(
            f"The model never reads {listing(sorted(idle))}, so nothing depends on it."
        )
    return sorted(summarised)


def _quantity(of: Any, draws: Draws, derived: Any) -> tuple[Callable[..., Values], list[str]]:
    """A function that gives the quantities afresh, since they may depend on the data; their order."""
    if callable(of):
        chosen, order = of_draw("of", of), list[str]()
    else:
        order = list(draws.values) if of is None else [of] if isinstance(of, str) else list(of)
        known_names("of", order, draws.values)
        chosen = of_draw("of", lambda values: {name: values[name] for name in order})

    def quantity(key: Array, values: Mapping[str, Array], data: Tree) -> Values:
        return chosen(key, {**values, **(derived(values, data) if derived else {})}, data)

    return quantity, order


def _batch_covariances(values: np.ndarray, scores: np.ndarray, chains: int) -> np.ndarray:
    """The covariance in each of some nearly independent batches: whole chains, or long stretches."""
    if _BATCHES * len(values) * len(scores) > 8 * MOST_NUMBERS:
        raise InputError(
            f"A table of {len(values):,} × {len(scores):,} is too large; narrow `of` or `wrt`."
        )
    by_chain = np.arange(values.shape[1]).reshape(-1, chains).T.ravel()
    count = min(chains, _BATCHES) if chains >= 16 else min(32, len(by_chain))
    values, scores = (x - x.mean(axis=1, keepdims=True) for x in (values, scores))
    return np.stack(
        [
            values[:, b] @ scores[:, b].T * count / len(by_chain)
            for b in np.array_split(by_chain, count)
        ]
    )


def _spread_out(draws: Draws, count: int) -> dict[str, np.ndarray]:
    total = draws.chains * draws.length
    draw, chain = np.divmod(np.linspace(0, total - 1, min(count, total)).astype(int), draws.chains)
    return {name: array[0][..., draw, chain] for name, array in draws.values.items()}
