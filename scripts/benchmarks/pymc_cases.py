"""Ten PyMC and Bambi models of the kinds in their example galleries, on simulated data."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
from pymc.distributions.transforms import ordered
from scipy.special import expit


def eight_schools() -> pm.Model:
    with pm.Model() as model:
        theta = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
        errors, effects = [15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]
        pm.Normal("y", pm.Deterministic("theta", theta), errors, observed=effects)
    return model


def correlated_slopes() -> pm.Model:
    """919 rows in 85 groups of unequal size, as in the radon data, with an LKJ prior."""
    rng = np.random.default_rng(1)
    group, x = rng.choice(85, 919, p=rng.dirichlet(np.ones(85))), rng.binomial(1, 0.3, 919) * 1.0
    true = rng.multivariate_normal([1.5, -0.7], [[0.12, -0.04], [-0.04, 0.12]], 85)[group]
    with pm.Model(coords={"county": range(85), "term": ["level", "floor"]}) as model:
        scales = pm.Exponential.dist(1)
        packed = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=scales, compute_corr=False)
        z = pm.Normal("z", dims=("county", "term"))
        effects = pm.Normal("mu", 0, 5, dims="term") + z @ pm.expand_packed_triangular(2, packed).T
        rows = effects[pm.Data("group", group)]
        mean = rows[:, 0] + rows[:, 1] * pm.Data("x", x)
        y = rng.normal(true[:, 0] + true[:, 1] * x, 0.75)
        pm.Normal("y", mean, pm.Exponential("sigma", 1), observed=y)
    return model


def league() -> pm.Model:
    """Goals in 380 matches, with attacks and defences that sum to 0."""
    rng, (home, away) = np.random.default_rng(2), np.nonzero(1 - np.eye(20))
    strength, weakness = rng.normal(0, 0.3, (2, 20))
    with pm.Model(coords={"team": range(20)}) as model:
        base, advantage = pm.Normal("base"), pm.Normal("advantage")
        attack = pm.ZeroSumNormal("attack", pm.HalfNormal("sd_attack"), dims="team")
        defence = pm.ZeroSumNormal("defence", pm.HalfNormal("sd_defence"), dims="team")
        for name, own, other, at_home in ("home", home, away, 1), ("away", away, home, 0):
            goals = rng.poisson(np.exp(0.1 + 0.25 * at_home + strength[own] + weakness[other]))
            rate = pm.math.exp(base + advantage * at_home + attack[own] - defence[other])
            pm.Poisson(name, rate, observed=goals)
    return model


def survival() -> pm.Model:
    """A Weibull regression of 500 times, of which a third are censored."""
    rng = np.random.default_rng(3)
    x, end = rng.normal(size=(500, 4)), rng.uniform(2, 14, 500)
    times = np.exp(1.8 + x @ [0.4, -0.3, 0.1, 0]) * rng.weibull(1.5, 500)
    with pm.Model() as model:
        scale = pm.math.exp(pm.Normal("level", 0, 5) + x @ pm.Normal("beta", shape=4))
        law = pm.Weibull.dist(pm.Gamma("shape", 2, 1), scale)
        pm.Censored("time", law, lower=None, upper=end, observed=np.minimum(times, end))
    return model


def mixture() -> pm.Model:
    """Three normal components with ordered means, for 500 values."""
    rng = np.random.default_rng(4)
    y = rng.normal(rng.choice([-4, 0, 3.5], 500, p=[0.3, 0.5, 0.2]), 0.9)
    with pm.Model() as model:
        means = pm.Normal("means", [-3, 0, 3], 3, transform=ordered, initval=[-3, 0, 3])
        scales = pm.LogNormal("scales", 0, 0.5, shape=3)
        pm.NormalMixture("y", pm.Dirichlet("weights", [2, 2, 2]), means, scales, observed=y)
    return model


def smooth_curve() -> pm.Model:
    """A Gaussian process in 30 Hilbert-space basis functions, with Student errors, on 300 rows."""
    rng = np.random.default_rng(5)
    x = np.sort(rng.uniform(0, 10, 300))
    y = np.sin(x) + 0.3 * np.cos(2.5 * x) + 0.5 * rng.standard_t(5, 300)
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, pm.InverseGamma("length", 6, 8))
        process = pm.gp.HSGP([30], c=1.5, cov_func=pm.HalfNormal("height") ** 2 * kernel)
        basis, scales = process.prior_linearized(x[:, None])
        mean = basis @ (scales * pm.Normal("z", shape=30))
        pm.StudentT("y", pm.Gamma("nu", 2, 0.1), mu=mean, sigma=pm.HalfNormal("sigma"), observed=y)
    return model


def item_response() -> pm.Model:
    """A two-parameter logistic model of 200 people and 20 items."""
    rng = np.random.default_rng(6)
    logits = rng.lognormal(0, 0.3, 20) * (rng.normal(size=(200, 1)) - rng.normal(size=20))
    with pm.Model() as model:
        ability, difficulty = (
            pm.Normal("ability", shape=200),
            pm.Normal("difficulty", 0, 2, shape=20),
        )
        slope = pm.LogNormal("discrimination", 0, 0.5, shape=20)
        answers = rng.binomial(1, expit(logits))
        pm.Bernoulli("y", logit_p=slope * (ability[:, None] - difficulty), observed=answers)
    return model


def bambi_logistic() -> bambi.Model:
    """5,000 rows, with ten correlated predictors and a factor of five levels."""
    rng, names = np.random.default_rng(7), [f"x{i}" for i in range(10)]
    x, region = rng.normal(size=(5000, 10)) + rng.normal(size=(5000, 1)), rng.integers(5, size=5000)
    y = rng.binomial(1, expit(x @ rng.normal(0, 0.3, 10) + 0.2 * region - 1))
    table = pd.DataFrame(x, columns=names).assign(y=y, region=region.astype(str))
    return bambi.Model(f"y ~ region + {' + '.join(names)}", table, family="bernoulli")


def bambi_growth() -> bambi.Model:
    """Ten days of 18 subjects, each with a level and a slope, as in the sleep study."""
    rng, (subject, day) = np.random.default_rng(8), np.divmod(np.arange(180), 10)
    level, slope = rng.normal(250, 25, 18), rng.normal(10, 6, 18)
    y = rng.normal(level[subject] + slope[subject] * day, 25)
    table = pd.DataFrame({"y": y, "day": day, "subject": subject.astype(str)})
    return bambi.Model("y ~ day + (day | subject)", table)


def bambi_counts() -> bambi.Model:
    """1,500 negative binomial counts, with crossed effects of 60 sites and 12 years."""
    rng = np.random.default_rng(9)
    site, year, x = rng.integers(60, size=1500), rng.integers(12, size=1500), rng.normal(size=1500)
    mean = np.exp(1 + 0.3 * x + rng.normal(0, 0.5, 60)[site] + rng.normal(0, 0.3, 12)[year])
    columns = {"site": site.astype(str), "year": year.astype(str), "x": x}
    table = pd.DataFrame(columns).assign(y=rng.negative_binomial(3, 3 / (3 + mean)))
    return bambi.Model("y ~ x + (1 | site) + (1 | year)", table, family="negativebinomial")


CASES = (
    *(eight_schools, correlated_slopes, league, survival, mixture, smooth_curve, item_response),
    *(bambi_logistic, bambi_growth, bambi_counts),
)
