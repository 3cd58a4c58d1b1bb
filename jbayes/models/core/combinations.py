"""The posterior of linear combinations of a model's quantities.

A fit has draws of some quantities and only running means and sds of others. An exact posterior
has the normal law of any linear function.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jbayes.inference.fit import Fit
from jbayes.inputs.genotypes import pieces
from jbayes.models.equations.blup import FEW_ROWS, Blup, NormalEffects
from jbayes.models.exact import estimates
from jbayes.results.diagnostics import QUANTILES
from jbayes.results.draws import Draws

# By quantity, a sparse matrix on its entries. The function is the sum of those products.
Linear = Mapping[str, Any]
_COLUMNS = ("mean", "sd", *QUANTILES, "mcse")
# Up to this many rows, one solution of the equations for each is cheaper than one for each draw.
_LARGEST_COVARIANCE = 6000


def summarised(posterior: Fit | Blup, forms: Sequence[Linear]) -> dict[str, np.ndarray]:
    """The columns of a summary, for one linear combination that is given in equivalent `forms`.

    The last form is in the parameters. A column that running summaries cannot give is NaN.
    """
    if isinstance(posterior, Blup):
        few = next(iter((form := forms[-1]).values())).shape[0] <= FEW_ROWS
        if few or not _picks_entries(form):
            return estimates(posterior.combination(form))
        ((name, matrix),) = form.items()
        mean, sd = map(np.ravel, posterior.marginals()[name])
        return estimates(NormalEffects(matrix @ mean, abs(matrix) @ sd))
    if (drawn := stored(posterior, forms)) is not None:
        return of_draws(posterior, drawn)
    held = (form for form in forms if set(form) <= set(posterior.raw.shapes))
    form = min(held, key=len, default=forms[-1])
    tables = {name: posterior.summary(name) for name in form}
    mean = _applied(form, {name: table["mean"].to_numpy() for name, table in tables.items()})[:, 0]
    found = {column: np.full(len(mean), np.nan) for column in _COLUMNS} | {"mean": mean}
    if _picks_entries(form):
        ((name, matrix),) = form.items()
        found |= {key: abs(matrix) @ tables[name][key].to_numpy() for key in ("sd", "mcse")}
    return found


def of_averages(posterior: Fit | Blup, forms: Sequence[Linear]) -> dict[str, np.ndarray]:
    """`summarised`, but never approximate: an average's variance is mostly covariances."""
    count = next(iter(forms[-1].values())).shape[0]
    if not (isinstance(posterior, Blup) and posterior.approximates(count)):
        return summarised(posterior, forms)
    laws = [
        posterior.combination({name: x[first : first + FEW_ROWS] for name, x in forms[-1].items()})
        for first in range(0, count, FEW_ROWS)
    ]
    return estimates(NormalEffects(*map(np.concatenate, zip(*laws, strict=True))))


def stored(fit: Fit, forms: Sequence[Linear]) -> np.ndarray | None:
    """(row, draw, chain), if the fit has the draws for one of the forms."""
    values, shape = fit.raw.values, (fit.raw.length, fit.raw.chains)
    for form in forms:
        if set(form) <= set(values):
            return _applied(form, values).reshape(-1, *shape)
    return None


def of_draws(fit: Fit, drawn: np.ndarray) -> dict[str, np.ndarray]:
    found = Draws({"value": drawn[None]}, fit.raw.groups, tail_index={"value": np.inf}).estimates
    return {column: found[column][0] for column in _COLUMNS}


def simulated(
    exact: Blup, form: Linear, count: int, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """Independent draws as (row, draw), a few at a time."""
    from scipy.linalg.lapack import dpstrf

    if (rows := next(iter(form.values())).shape[0]) > _LARGEST_COVARIANCE:
        for piece in pieces(count, sum(matrix.shape[1] for matrix in form.values())):
            drawn = exact.draw(generator, len(range(count)[piece]))
            yield _applied(form, {name: np.moveaxis(drawn[name], 0, -1) for name in form})
        return
    mean, covariance = exact.joint(form)
    # Pivoting allows for a singular covariance, as of clones.
    root, order, rank, _ = dpstrf(covariance, lower=1)
    root = np.tril(root)[np.argsort(order), :rank]
    for piece in pieces(count, rows):
        yield mean[:, None] + root @ generator.standard_normal((rank, len(range(count)[piece])))


def _applied(form: Linear, values: Mapping[str, np.ndarray]) -> Any:
    """The combination of values whose entries are on the first axis, as (row, the rest)."""
    return sum(matrix @ values[name].reshape(matrix.shape[1], -1) for name, matrix in form.items())


def _picks_entries(form: Linear) -> bool:
    """Whether each row is a multiple of one entry of one quantity."""
    return len(form) == 1 and all(np.diff(matrix.indptr).max() <= 1 for matrix in form.values())
