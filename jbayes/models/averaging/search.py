"""MCMC over a model space that is too large to enumerate."""

import time
import warnings
from typing import Any

import numpy as np
from scipy import special

from jbayes.errors import ConvergenceWarning
from jbayes.inference.sample import sample
from jbayes.model.model import Model
from jbayes.model.supports import integer
from jbayes.models.averaging.space import ModelSpace, SearchResult, over_df
from jbayes.models.averaging.walk import ModelWalk

_WARMUP, _FIRST_DRAWS = 6, 16
# The normalising constant is estimated from the exact posterior mass, and the visits, of up to this
# many of the best models.
_ANCHORS = 1000


def search_models(
    space: ModelSpace,
    terms: list[str],
    best: int,
    tolerance: float,
    max_time: float,
    **settings: Any,
) -> SearchResult:
    """Runs until every inclusion probability has a Monte Carlo error below `tolerance`."""
    began, names = time.perf_counter(), ("included", "inclusion")
    model = Model(
        None,
        {"included": integer(len(terms), low=0, high=1)},
        space,
        dims=dict.fromkeys(names, ("term",)),
        coords={"term": terms},
        keep=names,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fit = sample(
            model, ModelWalk(), warmup=_WARMUP, draws=_FIRST_DRAWS, max_time=max_time, **settings
        )
        while True:
            chains, length, _ = fit.draws["inclusion"].shape
            by_chain = fit.draws["inclusion"].mean(1)
            mcse = by_chain.std(0, ddof=1) / np.sqrt(chains)
            wanted = max(1.1 * (mcse.max() / tolerance) ** 2, 1.25 if fit.converged else 2)
            affordable = max_time / (time.perf_counter() - began)
            interrupted = fit.info["cut_short_by"] == "interrupt"
            if (fit.converged and mcse.max() <= tolerance) or affordable < 1.1 or interrupted:
                break
            more = int(length * (min(wanted, affordable, 8) - 1)) + 1
            fit = fit.extend(more, progress=settings["progress"])
    problems = fit.problems
    if mcse.max() > tolerance:
        problems.append(
            f"The inclusion probability of {terms[mcse.argmax()]} has a Monte Carlo error of "
            f"{mcse.max():.2g}, above the tolerance {tolerance:g}. Raise max_time or tolerance."
        )
    visits = fit.draws["included"].reshape(-1, len(terms)).astype(bool)
    remark = f"{chains:,} chains × {length:,} draws over the models; seed {fit.seed}."
    return _from_visits(space, visits, best)._replace(
        inclusion=by_chain.mean(0), mcse=mcse, remarks=[remark], problems=problems
    )


def _from_visits(space: ModelSpace, visits: np.ndarray, best: int) -> SearchResult:
    packed = np.ascontiguousarray(np.packbits(visits, axis=1))
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    models, shares, total = visits[firsts], counts / len(visits), len(space.gram) - 1
    mean, second, variance, logs = np.zeros(total), np.zeros(total**2), 0.0, np.empty(len(models))
    for part in space.solved(models):
        share, beta = shares[part.rows], part.beta
        logs[part.rows] = space.log_posterior(
            models[part.rows].sum(1), part.width, part.unexplained
        )
        s, square, noise, own = (share * m for m in space.multipliers(part.width, part.unexplained))
        products = (square[:, None] * beta)[..., None] * beta[:, None]
        products += over_df(space, noise)[:, None, None] * (part.root.mT @ part.root)
        cells = part.columns[..., None] * total + part.columns[:, None]
        mean += np.bincount(part.columns.ravel(), (s[:, None] * beta).ravel(), total)
        second += np.bincount(cells.ravel(), products.ravel(), total**2)
        variance += over_df(space, own.sum())
    order = np.argsort(-logs)
    # The frequency of a model that was visited only a few times overstates its probability.
    anchors = order[: np.clip((counts > 5).sum(), 1, _ANCHORS)]
    return SearchResult(
        inclusion=shares @ models,
        sizes=np.bincount(models.sum(1), shares, models.shape[1] + 1),
        mean=mean,
        second=second.reshape(total, total),
        variance=variance,
        best=models[order[:best]],
        log_total=float(special.logsumexp(logs[anchors]) - np.log(shares[anchors].sum())),
        draw=lambda generator, count: models[generator.choice(len(models), count, p=shares)],
        remarks=[],
        mcse=np.zeros(models.shape[1]),
        problems=[],
    )
