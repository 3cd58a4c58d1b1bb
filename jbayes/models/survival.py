"""Exponential and Weibull regression for right-censored times."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from jbayes import random
from jbayes.errors import InputError, known_names, listing, number_between
from jbayes.inputs import columns, ids
from jbayes.inputs.formulas import INTERCEPT, design
from jbayes.model.centring import Affine, Centred
from jbayes.model.scale_priors import HalfT, scale_prior
from jbayes.model.supports import positive
from jbayes.models import coefficients, pilot
from jbayes.models.builtin import BuiltIn, design_matrix, numbers, require
from jbayes.models.predictor import Predictor, Response, log_prior
from jbayes.numerics.records import Array, Tree, Values

_LOG_LOG_2 = float(np.log(np.log(2)))


class Survival(BuiltIn):
    """Its methods take a fit, and a table `new` of covariates, which "time ~ 1" does not need.

    They return the posterior median and a central interval that holds `prob`, for each new row.
    """

    event: Any
    predictor: Predictor

    def _swap(self, given: dict[str, Any]) -> None:
        data, labels = self.data | given, self.design.labels
        time = data["time"] = numbers("time", data["time"])
        event = data["event"] = numbers("event", data["event"], len(time))
        X = data["X"] = design_matrix("X", data["X"], labels, len(time))
        data["unseen"] = design_matrix("unseen", data["unseen"], labels, len(self.data["unseen"]))
        require("time", time > 0, "is not above 0")
        require("event", (event == 0) | (event == 1), "is neither 1, an event, nor 0, censored,")
        if not event.any():
            raise InputError("event is never 1: every time is censored.")
        self._require_unchanged(given, ["slopes", "sigma_prior"])
        self.predictor = self.predictor.again(X, _response(time, event), given)
        self.data = data | {"prior": self.predictor.prior}
        self.priors = self.predictor.description | {
            name: text for name, text in self.priors.items() if name == "sigma"
        }
        self.remarks = [_census(event, self.event), *self.remarks[1:]]
        self._take_rows(X, time)

    def centred(self) -> Centred:
        (basis, prior, support), data = self.predictor.orthogonalised(), self.data
        data = data | {"X": data["X"] @ basis, "unseen": data["unseen"] @ basis, "prior": prior}
        # The basis is triangular, so the slopes depend on no intercept.
        slopes = Affine(basis[np.ix_(data["slopes"], data["slopes"])])
        return self._restated(
            data, {"beta": Affine(basis), "log_hazard_ratio": slopes}, beta=support
        )

    def data_for(self, new: Any) -> Tree:
        frame = columns.as_frame(new, "new")
        X, observed = self.design.encode(frame), np.ones(len(frame))
        if self.event:
            name, observed = columns.clean_name(self.event[0]), np.full(len(frame), np.nan)
            if name in frame.columns:
                column = columns.tidy(frame[name])
                observed = np.where(column.isna(), np.nan, _marks(column, self.event[1]).any(1))
        time = self.design.responses(frame, len(X))
        return self.data | {"X": X, "time": time, "event": observed}

    def survivor(self, fit: Any, times: Any, new: Any = None, prob: float = 0.95) -> Any:
        """S(t), the chance of lasting beyond each time. Its `mean` is the predictive chance."""
        times = _times(times)

        def curve(eta: np.ndarray, sigma: np.ndarray) -> np.ndarray:
            return np.exp(-((times * np.exp(-eta)) ** (1 / sigma)))

        return self._table(fit, new, prob, curve, times, with_mean=True)

    def hazard(self, fit: Any, times: Any, new: Any = None, prob: float = 0.95) -> Any:
        """h(t), the rate of events among those who have lasted until each time."""
        times = _times(times)

        def curve(eta: np.ndarray, sigma: np.ndarray) -> np.ndarray:
            return (times * np.exp(-eta)) ** (1 / sigma - 1) * np.exp(-eta) / sigma

        return self._table(fit, new, prob, curve, times)

    def median_time(self, fit: Any, new: Any = None, prob: float = 0.95) -> Any:
        """The time by which half have had the event."""
        return self._table(fit, new, prob, lambda eta, sigma: np.exp(eta + sigma * _LOG_LOG_2))

    def plot(
        self, fit: Any, new: Any = None, show: str = "survivor", prob: float = 0.95, ax: Any = None
    ) -> Any:
        """A "survivor" or "hazard" curve with a pointwise band for each row. Returns the axes."""
        import matplotlib.pyplot as plt

        known_names("show", [show], ("survivor", "hazard"))
        times = np.linspace(0, self.data["time"].max(), 101)[show == "hazard" :]
        bands = getattr(self, show)(fit, times, new, prob).to_numpy()[:, -3:]
        rows = [{}] if new is None else columns.as_frame(new, "new").to_dict("records")
        ax = ax or plt.subplots(layout="constrained")[1]
        for row, band in zip(rows, np.split(bands, len(rows)), strict=True):
            label = ", ".join(f"{name} = {value}" for name, value in row.items())
            (line,) = ax.plot(times, band[:, 1], label=label.replace("$", r"\$"))
            ax.fill_between(times, band[:, 0], band[:, 2], color=line.get_color(), alpha=0.2, lw=0)
        ax.set(xlabel=self.design.response, ylabel=show.capitalize(), ylim=(0, None))
        if new is not None:
            ax.legend()
        return ax

    def _table(
        self,
        fit: Any,
        new: Any,
        prob: float,
        quantity: Callable[[np.ndarray, np.ndarray], np.ndarray],
        times: np.ndarray | None = None,
        with_mean: bool = False,
    ) -> Any:
        import pandas as pd

        if new is None and self.design.labels != [INTERCEPT]:
            raise InputError("Give new, a table of the covariates that the curves are for.")
        index = pd.RangeIndex(1) if new is None else columns.as_frame(new, "new").index
        X = np.ones((1, 1)) if new is None else self.design.encode(new)
        beta = fit.draws["beta"].reshape(-1, X.shape[1])
        sigma = fit.draws["sigma"].reshape(-1, 1) if "sigma" in self.params else np.ones((1, 1))
        tail = (1 - number_between("prob", prob, 0, 1)) / 2
        levels, parts = (tail, 0.5, 1 - tail), []
        for row in X:
            with np.errstate(divide="ignore", over="ignore"):
                values = quantity((beta @ row)[:, None], sigma)
            found = np.quantile(values, levels, axis=0, method="inverted_cdf")
            parts.append(np.column_stack([*[values.mean(0)] * with_mean, *found]))
        if times is not None:
            index = pd.MultiIndex.from_product([index, times], names=["row", "time"])
        names = ["mean"] * with_mean + [f"q{100 * level:.10g}" for level in levels]
        return pd.DataFrame(np.concatenate(parts), index, names)


def survival(
    formula: str,
    data: Any,
    family: str = "weibull",
    *,
    event: Any = "",
    beta_prior: Any = None,
    sigma_prior: Any = None,
    missing: str = "error",
) -> Survival:
    """log(time) = Xβ + sigma × W, where W has the standard minimum extreme-value law.

    A positive coefficient lengthens the time, by the factor exp(β). The Weibull `shape` is
    1 / sigma, and `log_hazard_ratio` is −β / sigma. In the exponential model sigma is 1.

    Args:
        formula: Such as "time ~ age + sex".
        data: A data frame or a dict of columns. A missing time's median is `median_missing`.
        family: "weibull" or "exponential".
        event: A column and the value, or list of values, that marks an observed event, such as
            ("status", 2). Other rows are right-censored. None says that no time is censored.
        beta_prior: As for `glm`.
        sigma_prior: "flat", or one such as `jb.priors.HalfT(2)`, which is the default.
        missing: "error" or "drop", for rows that lack a predictor or the event column.
    """
    known_names("family", [family], ("weibull", "exponential"))
    if event is not None and not (isinstance(event, tuple | list) and len(event) == 2):
        raise InputError(
            'Name the column and the value that marks an event, as in event=("status", 1), since '
            "codings differ. If no time is censored, pass event=None."
        )
    if family == "exponential" and sigma_prior is not None:
        raise InputError("An exponential model has no sigma, so it takes no sigma_prior.")
    found = design(formula, data, missing=missing, extra=event[:1] if event else [])
    if found.y is None:
        raise InputError('The formula needs the time on its left, as in "time ~ x".')
    if (early := found.y <= 0).any():
        raise InputError(
            f"{found.response} is not above 0 in {columns.places(found.index, early)}."
        )
    seen = ~np.isnan(found.y)
    time, observed = found.y[seen], np.ones(seen.sum(), bool)
    if event:
        observed = _events(found.extra[event[0]][seen], event[1])
    linear = Predictor.of(found.X[seen], found.labels, _response(time, observed), beta_prior)
    params, priors = {"beta": linear.support}, dict(linear.description)
    improper, spread = [] if linear.prior else list(found.labels), None
    if family == "weibull":
        if sigma_prior != "flat":
            spread = scale_prior("sigma_prior", sigma_prior or HalfT(2))
        params["sigma"], priors["sigma"] = positive(), str(spread or "flat")
        improper += ["sigma"] * (spread is None)
    values = {"X": found.X[seen], "time": time, "event": 1.0 * observed, "unseen": found.X[~seen]}
    values |= {"prior": linear.prior, "sigma_prior": spread}
    dims, coords = {"beta": ["term"]}, {"term": found.labels}
    values["slopes"] = np.arange(found.has_intercept, len(found.labels))
    if len(values["slopes"]):
        dims["log_hazard_ratio"], coords["slope"] = ["slope"], found.labels[found.has_intercept :]
    if not seen.all():
        dims["median_missing"], coords["missing_row"] = (
            ["missing_row"],
            coefficients.unseen_rows(found),
        )
    model = Survival(
        f"{family.capitalize()} regression: {formula}",
        priors,
        _log_density,
        params,
        values,
        log_likelihood=_log_likelihood,
        sample_prior=None if improper else _sample_prior,
        simulate=_simulate,
        derived=_derived,
        dims=dims,
        coords=coords,
        sampler=linear.sampler(len(params) - 1),
        normalized=coefficients.flat(improper, "log time") if improper else True,
    )
    model.design, model.event = found, event
    model.flat_terms = [] if linear.prior else found.labels
    model.predictor, model.earlier_defaults = linear, linear.earlier_defaults
    model.remarks += [_census(observed, event), *found.remarks]
    return model


def _census(observed: np.ndarray, event: Any) -> str:
    count, meaning = int(observed.sum()), f" ({event[0]} = {event[1]})" if event else ""
    return f"{count:,} events{meaning} and {len(observed) - count:,} censored times."


def _response(time: np.ndarray, observed: np.ndarray) -> Response:
    """Under the exponential model, an event is a Poisson count with the mean time × exp(−Xβ)."""
    log_time, counts = np.log(time), pilot.poisson(1.0 * observed)

    def at(eta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        height, score, weight = counts(-eta)
        return height, -score, weight

    return Response(logsumexp(log_time) - np.log(observed.sum()), -log_time, at)


def _events(column: Any, value: Any) -> np.ndarray:
    marks = _marks(column, value)
    if not (marks.size and marks.any(0).all()):
        present = np.unique(ids.labels(column.name, column))
        raise InputError(f"{column.name} is never {value!r}; it is {listing(present)}.")
    text = np.char.lower(column.to_numpy().astype(str))
    if (alike := np.isin(text, text[marks.any(1)]) & ~marks.any(1)).any():
        raise InputError(
            f"{column.name} has {listing(column[alike].unique())} beside {value!r}. Spell them "
            "alike, or list each spelling in event."
        )
    return marks.any(1)


def _marks(column: Any, value: Any) -> Any:
    """Whether each row has each of the values that mark an event."""

    def codes(values: Any) -> np.ndarray:
        found = ids.labels(column.name, values)
        return np.array([{"True": "1", "False": "0"}.get(code, code) for code in found], str)

    return codes(column)[:, None] == codes(value if isinstance(value, list | tuple) else [value])


def _times(given: Any) -> np.ndarray:
    times = numbers("times", np.atleast_1d(given))
    require("times", times >= 0, "is negative")
    return times


def _log_likelihood(p: Values, data: Tree) -> Array:
    """log S, and for an event log h too."""
    sigma, log_time = p.get("sigma", 1.0), jnp.log(data["time"])
    z = (log_time - data["X"] @ p["beta"]) / sigma
    return data["event"] * (z - jnp.log(sigma) - log_time) - jnp.exp(z)


def _log_density(p: Values, data: Tree) -> Array:
    total, spread = _log_likelihood(p, data).sum(), data["sigma_prior"]
    total += log_prior(p["beta"], data["prior"])
    return total if spread is None else total + spread.log_density(p["sigma"])


def _sample_prior(key: Array, data: Tree) -> Values:
    (first, second), spread = random.split(key), data["sigma_prior"]
    return {"beta": data["prior"].sample(first)} | (
        {"sigma": spread.sample(second)} if spread else {}
    )


def _simulate(key: Array, p: Values, data: Tree) -> Values:
    """Times to the event, none of them censored."""
    noise = jnp.log(-jnp.log(random.uniform(key, data["time"].shape)))
    time = jnp.exp(data["X"] @ p["beta"] + p.get("sigma", 1.0) * noise)
    return {"time": time, "event": jnp.ones_like(time)}


def _derived(p: Values, data: Tree) -> Values:
    sigma = p.get("sigma", 1.0)
    found = {"shape": 1 / sigma} if "sigma" in p else {}
    if len(data["slopes"]):
        found["log_hazard_ratio"] = -p["beta"][data["slopes"]] / sigma
    if len(data["unseen"]):
        found["median_missing"] = jnp.exp(data["unseen"] @ p["beta"] + sigma * _LOG_LOG_2)
    return found
