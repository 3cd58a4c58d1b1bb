"""`Average`: the posterior over models, and what follows from it, on the user's scale."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jbayes.engine.settings import Seed
from jbayes.errors import InputError, whole_number
from jbayes.inference import printing
from jbayes.inference.fit import Fit
from jbayes.inference.posterior import Posterior
from jbayes.inputs.annotations import Table
from jbayes.inputs.formulas import Design
from jbayes.model.model import Model
from jbayes.model.supports import real
from jbayes.models.averaging.scores import Estimated, IntegratedG
from jbayes.models.averaging.space import ModelSpace, SearchResult
from jbayes.models.exact import generator_of, independent_fit, row_labels, table_of
from jbayes.numerics.mixtures import InBlocks

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_PREDICTIVE_DRAWS = 20_000


class Scale(NamedTuple):
    """beta = origin + slopes @ standardised coefficients + noise @ N(0, sigma² / unit²)."""

    origin: np.ndarray
    slopes: np.ndarray
    noise: np.ndarray
    unit: float

    @staticmethod
    def of(joint: np.ndarray, held: list[int], free: list[int], lengths: np.ndarray) -> "Scale":
        """`joint` is the R factor of the columns always in, the candidates and the response."""
        count, total, unit = len(held), len(joint) - 1, lengths[-1]
        inverse = np.linalg.inv(joint[:count, :count])
        origin, slopes, noise = (
            np.zeros(total),
            np.zeros((total, len(free))),
            np.zeros((total, count)),
        )
        slopes[free] = np.diag(unit / lengths[:-1])
        slopes[held] = -inverse @ joint[:count, count:-1] @ slopes[free]
        origin[held], noise[held] = inverse @ joint[:count, -1], unit * inverse
        return Scale(origin, slopes, noise, unit)


class Average(Posterior):
    """The posterior over models, with model-averaged coefficients and predictions."""

    def __init__(
        self,
        design: Design,
        terms: list[str],
        space: ModelSpace,
        scale: Scale,
        found: SearchResult,
        model_prior: str,
    ) -> None:
        self._design, self._terms, self._space = design, terms, space
        self._scale, self._found, self._model_prior = scale, found, model_prior
        self._order = [terms.index(term) for term in design.terms if term in terms]

    @property
    def inclusion(self) -> "pd.Series":
        """The posterior probability that each candidate term is in the model."""
        return self._by_term(self._found.inclusion, "inclusion")

    @property
    def mcse(self) -> "pd.Series":
        """The Monte Carlo error of `inclusion`; 0 after enumeration."""
        return self._by_term(self._found.mcse, "mcse")

    @property
    def sizes(self) -> "pd.Series":
        """The posterior probability of each number of candidate terms."""
        import pandas as pd

        return pd.Series(self._found.sizes, name="probability").rename_axis("terms")

    @property
    def log_evidence(self) -> float:
        """There is none, since the priors of the intercept and of sigma are improper."""
        raise InputError(
            "The priors of the intercept and sigma are improper, so a model average has no "
            "evidence. best() has each model's Bayes factor."
        )

    @property
    def problems(self) -> list[str]:
        """Why a search by MCMC cannot be trusted. It is empty if it can."""
        return list(self._found.problems)

    def summary(self) -> "pd.DataFrame":
        """Each coefficient's averaged mean and sd, counting it as 0 in the models that lack it."""
        import pandas as pd

        return pd.DataFrame(self._columns(), [f"beta[{label}]" for label in self._design.labels])

    def best(self, count: int = 5) -> "pd.DataFrame":
        """The most probable models, up to 500. R² and Bayes factor are against the smallest one."""
        import pandas as pd

        models, space = self._found.best[: whole_number("count", count)], self._space
        widths, unexplained = models @ np.array(space.widths), np.empty(len(models))
        for part in space.solved(models):
            unexplained[part.rows] = part.unexplained
        logs = space.log_posterior(models.sum(1), widths, unexplained)
        return pd.DataFrame(
            {
                "terms": [tuple(self._terms[t] for t in self._order if one[t]) for one in models],
                "probability": np.exp(logs - self._found.log_total),
                "log_bayes_factor": space.score.log_factor(widths, unexplained),
                "r_squared": 1 - unexplained,
            }
        )

    def predict(self, new: Table | ArrayLike | None = None, prob: float = 0.95) -> "pd.DataFrame":
        """The response in each new row, or in each fitted one: mean, sd, median and interval.

        The quantiles come from 20,000 posterior draws, always the same ones.
        """
        return self._predicted(new, prob, 1)

    def fitted(self, new: Table | ArrayLike | None = None, prob: float = 0.95) -> "pd.DataFrame":
        """As `predict`, for the mean response x'beta."""
        return self._predicted(new, prob, 0)

    def sample(self, n: int = 4000, seed: Seed = None) -> Fit:
        """`n` draws of beta, sigma and `included`, as a `Fit` with one chain."""
        draws = self._draw(generator_of(seed), whole_number("n", n))
        labels = Model(
            None,
            {"beta": real(len(self._design.labels))},
            dims={"beta": ["term"], "included": ["candidate"]},
            coords={"term": self._design.labels, "candidate": np.array(self._terms)[self._order]},
        )
        return independent_fit(draws, labels, "draws from the model average", self.problems)

    def plot(self, models: int = 30) -> "Figure":
        """Inclusion probabilities beside the best models. Returns a Matplotlib figure."""
        from jbayes.models.averaging.figure import inclusion_figure

        return inclusion_figure(self.inclusion, self.best(models))

    def __repr__(self) -> str:
        score, table = self._space.score, self.summary()
        g = f"g ~ {score.mixing}" if isinstance(score, IntegratedG) else f"g = {score.g:g}"
        if isinstance(score, Estimated):
            g = "g estimated for each model"
        lines = [
            f"Model averaging for {self._design.response}, over {len(self._terms):,} terms",
            f"Priors: {g}; {self._model_prior}",
            *self._design.remarks,
            *self._found.remarks,
            f"\n{table.to_string(float_format='{:.5g}'.format, max_rows=60)}\n\nBest models:",
        ]
        for terms, probability in self.best()[["terms", "probability"]].to_numpy():
            lines.append(f"  {probability:.4f}  {' + '.join(terms) or '(no candidate term)'}")
        if self.problems:
            lines += ["\nNOT CONVERGED: do not use these estimates."]
        return "\n".join(lines + [printing.bullet(problem) for problem in self.problems])

    def _by_term(self, values: np.ndarray, name: str) -> "pd.Series":
        import pandas as pd

        return pd.Series(values, self._terms, name=name).iloc[self._order]

    def _columns(self) -> dict[str, np.ndarray]:
        inclusion = np.ones(len(self._design.labels))
        for term, probability in zip(self._terms, self._found.inclusion, strict=True):
            inclusion[self._design.terms[term]] = probability
        return {"inclusion": inclusion} | self._moments(np.eye(len(inclusion)), 0)

    def _moments(self, X: np.ndarray, noise: int) -> dict[str, np.ndarray]:
        scale, found = self._scale, self._found
        Z, cov = X @ scale.slopes, found.second - np.outer(found.mean, found.mean)
        spread = ((X @ scale.noise) ** 2).sum(1) + noise * scale.unit**2
        variance = np.maximum(((Z @ cov) * Z).sum(1), 0) + found.variance * spread
        return {"mean": X @ scale.origin + Z @ found.mean, "sd": np.sqrt(variance)}

    def _predicted(self, new: Table | ArrayLike | None, prob: float, noise: int) -> "pd.DataFrame":
        X, draws = self._design.X if new is None else self._design.encode(new), self._fixed_draws
        errors = noise * draws["sigma"] * np.random.default_rng(1).normal(size=_PREDICTIVE_DRAWS)

        def block(rows: slice) -> "_Drawn":
            return _Drawn(
                lambda: X[rows] @ draws["beta"].T + errors, **self._moments(X[rows], noise)
            )

        law = InBlocks(block, len(X), _PREDICTIVE_DRAWS)
        return table_of(law, self._design.index if new is None else row_labels(new), prob)

    @functools.cached_property
    def _fixed_draws(self) -> dict[str, np.ndarray]:
        return self._draw(np.random.default_rng(0), _PREDICTIVE_DRAWS)

    def _draw(self, generator: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        space, scale, models = self._space, self._scale, self._found.draw(generator, count)
        slopes, sigma = np.zeros((count, len(space.gram) - 1)), np.empty(count)
        for part in space.solved(models):
            slack = 1 / (1 + space.score.draw_g(generator, part.width, part.unexplained))
            squares = slack + part.unexplained * (1 - slack)
            sigma[part.rows] = np.sqrt(squares / generator.chisquare(space.score.df, len(slack)))
            noise = (generator.normal(size=part.beta.shape)[:, None] @ part.root)[:, 0]
            spread = sigma[part.rows] * np.sqrt(1 - slack)
            drawn = (1 - slack)[:, None] * part.beta + spread[:, None] * noise
            slopes[part.rows[:, None], part.columns] = drawn
        noise = sigma[:, None] * generator.normal(size=(count, scale.noise.shape[1]))
        beta = scale.origin + slopes @ scale.slopes.T + noise @ scale.noise.T
        return {"beta": beta, "sigma": scale.unit * sigma, "included": 1 * models[:, self._order]}


class _Drawn(NamedTuple):
    """Exact moments, and quantiles from draws that are made when they are wanted."""

    draws: Callable[[], np.ndarray]
    mean: np.ndarray
    sd: np.ndarray

    def quantile(self, probability: float) -> np.ndarray:
        return np.quantile(self.draws(), probability, axis=1)
