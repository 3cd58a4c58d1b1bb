"""The runs whose files are in stored/. Each case is a model, a sampler and settings."""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jbayes as jb

SHORT = {"chains": 8, "warmup": 120, "draws": 40, "seed": 1}
OPEN_ENDED = {"chains": 8, "seed": 1}
MEANS = [-1.0, 0.0, 4.0]


def normal(centre=3.0):
    """x is N(centre, 1) and y is N(0, 1)."""

    def log_density(p, data):
        return -((p["x"] - data) ** 2 + p["y"] ** 2) / 2

    return jb.Model(log_density, {"x": jb.real(), "y": jb.real()}, centre)


def wide():
    """Too many parameters for a dense metric."""
    return jb.Model(lambda p, data: -((p["x"] - 3) ** 2).sum() / 2, {"x": jb.real(130)})


def draw_x(key, p, data):
    return data + jb.random.normal(key)


def step_both(key, p, data):
    noise = 1.5 * jb.random.normal(key, 2)
    return {"x": p["x"] + noise[0], "y": p["y"] + noise[1]}


class Box(jb.Sampler):
    """A user's sampler, as docs/sampling.md describes one."""

    def init(self, key, theta, target):
        return {"theta": theta, "height": target.log_density(theta)}

    def step(self, key, state, target, tuning, clock):
        new = state["theta"] + 5 * (jb.random.uniform(key, state["theta"].shape) - 0.5)
        height = target.log_density(new)
        moves = jnp.log(jb.random.uniform(key, height.shape, stream=1)) < height - state["height"]
        proposed = {"theta": new, "height": height}
        return {name: jnp.where(moves, x, state[name]) for name, x in proposed.items()}, {}

    def emit(self, key, state, target):
        return target.constrain(state["theta"])


def samplers():
    return {
        "hmc": jb.HMC(),
        "nuts": jb.NUTS(),
        "random_walk": jb.RandomWalk(),
        "given_covariance": jb.RandomWalk(2.0),
        "adaptive": jb.AdaptiveMetropolis(),
        "independence": jb.Independence(),
        "hastings": jb.MetropolisHastings(step_both, None),
        "gibbs": jb.Gibbs({"x": draw_x, "y": jb.RandomWalk()}),
        "hmc_in_gibbs": jb.Gibbs({"x": jb.HMC(), "y": jb.AdaptiveMetropolis()}),
        "own": Box(),
    }


def records():
    """Made by arithmetic alone, so that every NumPy gives the same numbers."""
    row = np.arange(60)

    def scatter(step):
        return (row * row * step + 7 * row) % 101 / 32 - 1.5

    x, group = scatter(13), row % 10
    y = 2 + x + group % 4 / 2 + (group % 3 - 1) * x / 2 + scatter(29)
    return pd.DataFrame(
        {
            "x": x,
            "group": group,
            "id": row + 1,
            "y": y,
            "count": np.floor(np.abs(y)),
            "won": 1 * (y > 2.5),
            "time": y * y + 0.25,
            "status": 1 * (row % 5 > 0),
        }
    )


def built_in(**options):
    """Each family under its default priors, unless `options` says otherwise."""
    table, row, models = records(), np.arange(60), jb.models
    parents = {"sire": (row >= 10) * (row % 5 + 1), "dam": (row >= 10) * (row // 5 % 5 + 6)}
    pedigree = pd.DataFrame({"id": row + 1, **parents})
    genotypes = (row[:, None] * (row[:40] + 2) ** 2 + row[:, None] ** 2) % 61 % 3

    def animal():
        genetic = {"id": jb.Animal(jb.Pedigree(pedigree))}
        return models.mixed("y ~ x + (1 | id)", table, genetic=genetic, **options)

    def markers(prior):
        return lambda: models.markers("y ~ x", table, genotypes, prior=prior, **options)

    return {
        "dose_response": lambda: models.dose_response(jb.datasets.beetles(), **options),
        "linear": lambda: models.linear("y ~ x", table, **options),
        "zellner_siow": lambda: models.linear("y ~ x", table, prior=jb.priors.ZellnerSiow()),
        "t_errors": lambda: models.linear("y ~ x", table, errors="t", nu=4, **options),
        "learnt_nu": lambda: models.linear("y ~ x", table, errors="t", **options),
        "censored": lambda: models.linear("y ~ x", table, censored=(1, None), **options),
        "binomial": lambda: models.glm("won ~ x", table, **options),
        "poisson": lambda: models.glm("count ~ x", table, "poisson", **options),
        "weibull": lambda: models.survival("time ~ x", table, event=("status", 1), **options),
        "mixed": lambda: models.mixed("y ~ x + (1 | group)", table, **options),
        "slopes": lambda: models.mixed("y ~ x + (x | group)", table, **options),
        "interweaved": lambda: models.mixed("y ~ x + (1 | group)", table, method="gibbs"),
        "animal": animal,
        **{name: markers(name) for name in ("ridge", "bayes_a", "bayes_b", "bayes_c", "lasso")},
    }


# The arguments that build a case of `built_in` as 0.1.0 did, where a default has changed since.
RESTORING = {
    "binomial": {"beta_prior": "normal"},
    "poisson": {"beta_prior": "normal"},
    "weibull": {"beta_prior": "normal"},
    "slopes": {"centre": False},
}


def aided():
    """Models that HMC needs an aid for, each with an event and its probability."""

    def funnel(p, _):
        return -(p["v"] ** 2) / 18 - (p["x"] ** 2 * jnp.exp(-p["v"]) + p["v"]).sum() / 2

    def two_directions(p, _):
        return jnp.logaddexp(60 * jnp.cos(p["angle"]), 60 * jnp.cos(p["angle"] - 3) + np.log(3))

    return {
        "funnel": (
            jb.Model(funnel, {"v": jb.real(), "x": jb.real(5)}),
            lambda p: p["v"] < -3,
            0.158655,
        ),
        "modes": (
            jb.Model(two_directions, {"angle": jb.circular()}),
            lambda p: abs(p["angle"]) < 1.5,
            0.25,
        ),
    }


def unfinished():
    """Calls that were killed, each taking the checkpoint's folder."""

    def one(model, sampler=None, **settings):
        return lambda folder: jb.sample(model, sampler, checkpoint=folder, **settings)

    def many(folder):
        return jb.sample_many(normal(), MEANS, checkpoint=folder, **OPEN_ENDED)

    fixed = SHORT | {"draws": 400, "keep": ["x"], "keep_warmup": True}
    return {
        "open_warmup": one(normal(), **OPEN_ENDED),
        "open_draws": one(normal(), **OPEN_ENDED),
        "fixed_warmup": one(normal(), samplers()["gibbs"], **fixed),
        "fixed_draws": one(normal(), jb.AdaptiveMetropolis(), **fixed),
        "many_warmup": many,
        "many_draws": many,
    }


def two_traits():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(24, 2)), columns=["a", "b"]).assign(pen=np.arange(24) % 6)
    return jb.models.mixed(["a ~ (1 | pen)", "b ~ (1 | pen)"], table)
