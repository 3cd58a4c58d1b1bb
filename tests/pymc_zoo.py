"""Small PyMC models, each with a transform or an operation that a translation could get wrong."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import transforms

rng = np.random.default_rng(0)
X, Y, GROUP = rng.normal(size=12), rng.normal(size=12), np.arange(12) % 3
COUNTS = rng.poisson(3, 12)
TABLE = pd.DataFrame({"x": X + 3, "y": Y, "g": [*"abc"] * 4, "k": COUNTS, "c": [*"uuvw"] * 3})


def regression():
    pm.modelcontext(None).add_coords({"group": [*"abc"], "row": np.arange(12) + 100})
    x, group = pm.Data("x", X, dims="row"), pm.Data("g", GROUP, dims="row")
    effect = pm.Normal("u", 0, pm.HalfNormal("tau"), dims="group")
    mean = pm.Deterministic("mean", pm.Normal("slope") * x + effect[group], dims="row")
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=pm.Data("y_data", Y), dims="row")


def constrained_vectors():
    effects = pm.ZeroSumNormal("table", pm.HalfNormal("scale"), n_zerosum_axes=2, shape=(3, 4))
    shares = pm.Dirichlet("shares", np.ones((2, 3)) + 1)
    cuts = pm.Normal("cuts", [-1, 0, 1], transform=transforms.ordered, initval=[-1, 0, 1])
    pm.Gamma("rising", 2, 1, shape=3, transform=transforms.ordered, initval=[1, 2, 3])
    pm.OrderedLogistic("grade", effects.ravel(), cuts, observed=COUNTS % 4, compute_p=False)
    pm.Categorical("kind", shares[0], observed=GROUP)


def correlated():
    factor, *_ = pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", pm.Normal("mu", shape=3), chol=factor, observed=Y.reshape(4, 3))


def moving_bounds():
    low = pm.Uniform("low", -3, pm.Data("top", 0.5))
    high = pm.Pareto("high", 3, m=pm.math.exp(low) + 1)
    pm.Uniform("between", low, high, shape=2)
    pm.TruncatedNormal("tail", 0, high, lower=low)
    pm.TruncatedNormal("sides", 0, 1, lower=[0, -np.inf], upper=[np.inf, 1])
    pm.Triangular("peak", -1, 2, pm.Beta("p", 2, 3))


def incomplete():
    mu, sigma = pm.Normal("mu"), pm.LogNormal("sigma", 0, 0.5)
    upper = np.where(GROUP == 0, Y, np.inf)
    pm.Censored("y", pm.Normal.dist(mu, sigma), lower=-40, upper=upper, observed=Y)
    pm.Censored("t", pm.Weibull.dist(sigma, 3), lower=None, upper=4, observed=np.clip(COUNTS, 1, 4))
    pm.Truncated("z", pm.Logistic.dist(mu, sigma), lower=-3, upper=4, observed=X)


def mixture():
    means = pm.Normal("means", [-1, 1], transform=transforms.ordered, initval=[-1, 1])
    pm.NormalMixture("y", pm.Dirichlet("w", [2, 2]), means, pm.HalfNormal("sd"), observed=Y)
    parts = [pm.Normal.dist(means[0]), pm.LogNormal.dist(means[1])]
    pm.Mixture("z", [0.3, 0.7], parts, observed=X)
    pm.ZeroInflatedPoisson("k", pm.Beta("psi", 2, 2), pm.Gamma("rate", 3, 1), observed=COUNTS)


def imputed():
    x = pm.Normal("x", pm.Normal("centre"), observed=np.where(np.arange(12) < 2, np.nan, X))
    pm.Normal("y", pm.Normal("slope") * x, observed=np.where(GROUP == 1, np.nan, Y))
    pairs = np.where(np.arange(12) == 3, np.nan, Y).reshape(6, 2)
    pm.MvNormal("pair", x[:2], [[1, 0.5], [0.5, 1]], observed=pairs)


def potentials():
    a, b = pm.Flat("a"), pm.HalfFlat("b")
    pm.Potential("rows", pm.logp(pm.StudentT.dist(4, mu=a, sigma=b), pm.Data("y", Y)))
    pm.Potential("penalty", -(b**2))
    pm.CustomDist("z", a, logp=lambda value, a: -abs(value - a) - np.log(2), observed=X)


def series():
    rho, sigma = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma")
    walk = pm.GaussianRandomWalk("walk", 0, sigma, init_dist=pm.Normal.dist(), steps=11)
    pm.AR("y", rho[None], sigma, init_dist=pm.Normal.dist(), observed=Y)
    level = pytensor.scan(
        lambda new, last, rho: new + rho * last,
        sequences=[walk],
        outputs_info=[pt.zeros((), "float64")],
        non_sequences=[rho],
        return_updates=False,
    )
    pm.Poisson("k", pm.math.exp(level / 4), observed=COUNTS)


def gaussian_process():
    covariance = pm.gp.cov.Matern52(1, pm.InverseGamma("length", 4, 4))
    f = pm.gp.Latent(cov_func=covariance).prior("f", X[:, None])
    pm.Bernoulli("y", logit_p=f, observed=Y > 0)
    pm.NegativeBinomial("k", mu=pt.exp(f), alpha=pm.Exponential("alpha", 1), observed=COUNTS)


def shaped_by_data():
    size, chosen = pm.Data("size", np.array(3)), pm.Data("chosen", X > 0)
    b = pm.Normal("b", shape=size)
    pm.Normal("y", (pm.Data("x", X) * b.sum())[chosen.astype(bool)], observed=Y[X > 0])


PYMC = (
    *(regression, constrained_vectors, correlated, moving_bounds, incomplete, mixture, imputed),
    *(potentials, series, gaussian_process, shaped_by_data),
)


def built(define):
    with pm.Model() as model:
        define()
    return model


def formula(text="y ~ x + c + (x | g)", **options):
    model = bambi.Model(text, TABLE, **options)
    model.build()
    return model
