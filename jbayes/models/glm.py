"""Generalised linear models: binomial and Poisson."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from scipy.special import logit, ndtri

from jbayes import densities
from jbayes.errors import InputError, is_count, known_names
from jbayes.inputs import columns
from jbayes.inputs.formulas import design
from jbayes.model.centring import Affine, Centred
from jbayes.models import coefficients, pilot
from jbayes.models.builtin import BuiltIn, counts, design_matrix, numbers, require
from jbayes.models.predictor import Predictor, Response, log_prior
from jbayes.numerics.counts import poisson
from jbayes.numerics.records import Array, Tree, Values

_LINKS = {"binomial": ("logit", "probit", "cloglog"), "poisson": ("log",)}
_NO_TRIALS = "A Poisson model has no trials. For time at risk, use exposure=."
_OF_MEAN = {
    "logit": logit,
    "probit": ndtri,
    "cloglog": lambda mean: np.log(-np.log1p(-mean)),
    "log": np.log,
}


class Glm(BuiltIn):
    # The columns of the trials, the offset and the exposure, as far as there are any.
    columns: dict[str, str]
    formula: str
    link: str
    predictor: Predictor

    def _swap(self, given: dict[str, Any]) -> None:
        data, labels = self.data | given, self.design.labels
        y = data["y"] = counts("y", data["y"])
        X = data["X"] = design_matrix("X", data["X"], labels, len(y))
        data["offset"] = numbers("offset", data["offset"], len(y))
        data["trials"] = counts("trials", data["trials"], len(y))
        if self.link != "log":
            require("y", y <= data["trials"], "is above trials")
        elif (data["trials"] != 1).any():
            raise InputError(_NO_TRIALS)
        self._require_unchanged(given, ["unseen"])
        self.predictor = self.predictor.again(X, _response(self.link, data), given)
        self.data, self.priors = data | {"prior": self.predictor.prior}, self.predictor.description
        self.title = _title(self.link, len(y), self.formula)
        self._take_rows(X, y)

    def centred(self) -> Centred:
        (basis, prior, support), data = self.predictor.orthogonalised(), self.data
        unseen = data["unseen"] | {"X": data["unseen"]["X"] @ basis}
        data = data | {"X": data["X"] @ basis, "unseen": unseen, "prior": prior}
        return self._restated(data, {"beta": Affine(basis)}, beta=support)

    def data_for(self, new: Any) -> Tree:
        """`data` for new rows, which need the trials, offset and exposure columns too."""
        frame = columns.as_frame(new, "new")
        known_names("The model", self.columns.values(), frame.columns)
        given = {role: columns.tidy(frame[name]) for role, name in self.columns.items()}
        y = self.design.responses(frame, len(frame))
        return self.data | _rows(self.design.encode(frame), given) | {"y": y}


def glm(
    formula: str,
    data: Any,
    family: str = "binomial",
    link: str | None = None,
    *,
    trials: str | None = None,
    offset: str | None = None,
    exposure: str | None = None,
    beta_prior: Any = None,
    missing: str = "error",
) -> Glm:
    """link(mean) = Xβ + offset + log(exposure).

    Args:
        formula: Such as "killed ~ dose". The response is a count; 0 or 1 if there are no `trials`.
        data: A data frame or a dict of columns. A missing response's mean is `expected_missing`.
        family: "binomial" or "poisson".
        link: "logit", the default, "probit" or "cloglog"; for Poisson, "log".
        trials: The column with each row's number of trials.
        offset: A column that is added to the predictor as it is.
        exposure: A column, such as time at risk, whose log is added to the predictor.
        beta_prior: "flat", (mean, sd) for independent normal priors, or a dict of such by term. The
            default is a weak Student t that no change of units or coding affects, and that widens
            for strong effects. "normal" is its like with normal tails and a fixed width.
        missing: "error" or "drop", for rows that lack a predictor.
    """
    if family not in list(_LINKS):
        raise InputError(f'family must be "binomial" or "poisson", not {family!r}.')
    known_names(
        f"For the {family} family, link", [link := link or _LINKS[family][0]], _LINKS[family]
    )
    roles = {"trials": trials, "offset": offset, "exposure": exposure}
    if wrong := [role for role, name in roles.items() if not isinstance(name, str | None)]:
        raise InputError(f"{wrong[0]} must be the name of a column of data.")
    if trials and family == "poisson":
        raise InputError(_NO_TRIALS)
    named = {role: columns.clean_name(name) for role, name in roles.items() if name}
    found = design(formula, data, missing=missing, extra=list(named.values()))
    if found.y is None:
        raise InputError('The formula needs a response, as in "y ~ x".')
    y, seen = found.y, ~np.isnan(found.y)
    rows = _rows(found.X, {role: found.extra[name] for role, name in named.items()})
    _require(found.response, found.index, ~seen | is_count(y), "is not a count (0, 1, 2, ...)")
    if family == "binomial":
        fault = (
            f"is above {trials}"
            if trials
            else 'is neither 0 nor 1, so it needs trials= or family="poisson",'
        )
        _require(found.response, found.index, ~(y > rows["trials"]), fault)
    values = {name: array[seen] for name, array in rows.items()} | {"y": y[seen]}
    linear = Predictor.of(values["X"], found.labels, _response(link, values), beta_prior)
    values |= {"prior": linear.prior, "unseen": {name: x[~seen] for name, x in rows.items()}}
    dims, coords = {"beta": ["term"]}, {"term": found.labels}
    if not seen.all():
        dims["expected_missing"], coords["missing_row"] = (
            ["missing_row"],
            coefficients.unseen_rows(found),
        )
    model = Glm(
        _title(link, seen.sum(), formula),
        linear.description,
        functools.partial(_log_density, link),
        {"beta": linear.support},
        values,
        log_likelihood=functools.partial(_log_likelihood, link),
        sample_prior=_sample_prior if linear.prior else None,
        simulate=functools.partial(_simulate, link),
        derived=None if seen.all() else functools.partial(_expected_missing, link),
        dims=dims,
        coords=coords,
        sampler=linear.sampler(),
        normalized=True if linear.prior else coefficients.flat(found.labels, f"the {link} link"),
    )
    model.design, model.columns, model.formula, model.link = found, named, formula, link
    model.predictor, model.earlier_defaults = linear, linear.earlier_defaults
    model.flat_terms = [] if linear.prior else found.labels
    model.remarks += found.remarks
    return model


def _title(link: str, rows: int, formula: str) -> str:
    family = "Poisson" if link == "log" else "Binomial"
    return f"{family} regression with a {link} link for {rows:,} rows: {formula}"


def _response(link: str, data: Tree) -> Response:
    y, trials, offset = data["y"], data["trials"], data["offset"]
    level = _OF_MEAN[link]((y.sum() + 0.5) / (trials.sum() + (link != "log"))) - offset.mean()
    likelihood = pilot.poisson(y) if link == "log" else pilot.binomial(link, y, trials)
    return Response(level, offset, likelihood)


def _rows(X: np.ndarray, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    found = {"trials": np.ones(len(X)), "offset": np.zeros(len(X)), "exposure": np.ones(len(X))}
    checks: dict[str, Any] = {
        "trials": (is_count, "is not a count (0, 1, 2, ...)"),
        "offset": (np.isfinite, "is missing or infinite"),
        "exposure": (lambda x: np.isfinite(x) & (x > 0), "is not above 0"),
    }
    for role, column in given.items():
        found[role], (fine, fault) = columns.numeric(column).to_numpy(), checks[role]
        _require(column.name, column.index, fine(found[role]), fault)
    return {
        "X": X,
        "trials": found["trials"],
        "offset": found["offset"] + np.log(found["exposure"]),
    }


def _require(name: str, index: Any, fine: np.ndarray, fault: str) -> None:
    if not fine.all():
        raise InputError(f"{name} {fault} in {columns.places(index, ~fine)}.")


def _eta(p: Values, rows: Tree) -> Array:
    return rows["X"] @ p["beta"] + rows["offset"]


def _log_chances(link: str, eta: Array) -> tuple[Array, Array]:
    """log p and log(1 − p), each accurate far into both tails."""
    if link == "probit":
        return special.log_ndtr(eta, series_order=5), special.log_ndtr(-eta, series_order=5)
    if link == "cloglog":
        rate = jnp.exp(jnp.clip(eta, -30, 300))
        return jnp.log(-jnp.expm1(-rate)) + jnp.minimum(eta + 30, 0), -rate
    log_p = jax.nn.log_sigmoid(eta)
    return log_p, log_p - eta


def _mean(link: str, eta: Array) -> Array:
    return jnp.exp(eta if link == "log" else _log_chances(link, eta)[0])


def _log_likelihood(link: str, p: Values, data: Tree) -> Array:
    y, eta = data["y"], _eta(p, data)
    if link == "log":
        return y * eta - jnp.exp(eta) - special.gammaln(y + 1.0)
    return densities.binomial(y, data["trials"], *_log_chances(link, eta))


def _log_density(link: str, p: Values, data: Tree) -> Array:
    return _log_likelihood(link, p, data).sum() + log_prior(p["beta"], data["prior"])


def _sample_prior(key: Array, data: Tree) -> Values:
    return {"beta": data["prior"].sample(key)}


def _simulate(link: str, key: Array, p: Values, data: Tree) -> Values:
    mean = _mean(link, _eta(p, data))
    if link == "log":
        return {"y": poisson(key, mean)}
    return {"y": jax.random.binomial(key, data["trials"], mean)}


def _expected_missing(link: str, p: Values, data: Tree) -> Values:
    return {"expected_missing": data["unseen"]["trials"] * _mean(link, _eta(p, data["unseen"]))}
