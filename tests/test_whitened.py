"""The whitened coordinates are an exact change of variables, however rough their pilot fit."""

import jax
import numpy as np
import pandas as pd
import pytest
from breeding import herd, tabular
from conftest import by_default
from scipy.linalg import null_space

import jbayes as jb
from jbayes.models import markers, mixed
from jbayes.models.core import specification
from jbayes.models.whitened import conditionals, descent, likelihood
from jbayes.models.whitened.sampler import WhitenedLaw
from jbayes.priors import InverseGamma, Normal

RNG, ROWS, PEDIGREE = np.random.default_rng(1), 101, herd(70)
TABLE = pd.DataFrame({"x": RNG.normal(2, 1, ROWS), "id": RNG.integers(1, 71, ROWS)})
TABLE = TABLE.assign(pen=TABLE.id % 12, farm=TABLE.id % 3, day=np.arange(ROWS) % 7)
TABLE["y"] = TABLE.x + RNG.normal(size=12)[TABLE.pen] + RNG.normal(size=ROWS)
TABLE["k"] = np.digitize(TABLE.y, [1, 2, 3])
TABLE["some"] = (10 * TABLE.y + 10 * np.sin(np.arange(ROWS))).where(TABLE.day > 0)
GENOTYPES = RNG.binomial(2, 0.3, (ROWS, 40))
TRAIT = TABLE.assign(y=GENOTYPES[:, :3].sum(1) + RNG.normal(size=ROWS))
MODELS = {
    "pedigree": lambda: mixed(
        "y ~ x + (1 | id) + (1 | id) + (1 | farm)",
        TABLE,
        censored=(1, None),
        genetic={"id": jb.Animal(PEDIGREE)},
    ),
    "slopes": lambda: mixed("k ~ x + (x | pen) + (x || farm) + (1 | day)", TABLE, family="ordinal"),
    "matrix": lambda: mixed(
        "k ~ x + (1 | id) + (1 | farm)",
        TABLE,
        family="poisson",
        genetic={"id": jb.Animal(matrix=tabular(PEDIGREE), ids=PEDIGREE.id)},
    ),
    "large factor": lambda: mixed("k ~ C(pen) + x + (1 | day)", TABLE, family="poisson"),
    "traits": lambda: mixed(
        ["k ~ x + (1 | id) + (1 | farm)", "some ~ C(pen) + (1 | id)"],
        TABLE,
        family=["ordinal", "normal"],
        genetic={"id": jb.Animal(PEDIGREE)},
    ),
    "traits on a matrix": lambda: mixed(
        ["y ~ x + (1 | id) + (1 | farm) + (1 | day)", "some ~ (1 | id) + (1 | day)"],
        TABLE,
        genetic={"id": jb.Animal(matrix=tabular(PEDIGREE), ids=PEDIGREE.id)},
        method="hmc",
    ),
    "maternal": lambda: mixed(
        "I(k > 1) ~ x + (1 | id) + (1 | dam) + (1 | dam)",
        TABLE.assign(dam=PEDIGREE.dam.to_numpy()[TABLE.id - 1]).query("dam > 0"),
        family="binomial",
        genetic={("id", "dam"): jb.Animal(PEDIGREE)},
    ),
    "single step": lambda: mixed(
        "k ~ x + (1 | id)",
        TABLE,
        family="poisson",
        genetic={"id": jb.Animal(PEDIGREE, genotypes=pd.DataFrame(GENOTYPES[:20], range(51, 71)))},
    ),
    "genetic slopes": lambda: mixed(
        "k ~ x + (x | id)", TABLE, family="poisson", genetic={"id": jb.Animal(PEDIGREE)}
    ),
}


@pytest.mark.parametrize("name", by_default(["pedigree"], MODELS))
def test_its_density_is_the_models_with_the_auxiliary_variables_integrated_out(name, monkeypatch):
    monkeypatch.setattr(conditionals, "_SMALL_PEDIGREE", 0)
    monkeypatch.setattr(conditionals, "_SMALL_IF_GENOTYPED", 0)
    monkeypatch.setattr(specification, "_MOST_DENSE_LEVELS", 10)
    monkeypatch.setattr(likelihood, "_RUN", 2000)
    monkeypatch.setattr(descent, "_FEW", 0 if name in ("traits", "genetic slopes") else 1000)
    model = MODELS[name]()
    size, step = model.data["whitening"].size, 1e-5

    @jax.jit
    def evaluate(theta, data):
        law = WhitenedLaw(data, True)
        free = jax.vmap(model.unconstrain, -1, -1)(law.values(theta))
        return *law.value_and_grad(theta), free, model.log_posterior(free[:, 0], data)

    def excess(theta):
        points = theta[:, None] + step * np.c_[np.zeros(size), np.eye(size), -np.eye(size)]
        *found, wanted = map(np.asarray, evaluate(points, model.data))
        slope, curvature, jacobian = (
            (x[..., 1 : size + 1] - x[..., size + 1 :]) / (2 * step) for x in found
        )
        np.testing.assert_allclose(found[1][:, 0], slope, atol=1e-5, rtol=1e-6)
        # The density is normal along the directions that move no parameter.
        idle = null_space(jacobian, 1e-8)
        precision, pull = -idle.T @ curvature @ idle, slope @ idle
        total = pull @ np.linalg.solve(precision, pull) - np.linalg.slogdet(precision)[1]
        return found[0][0] + (total - np.linalg.slogdet(jacobian @ jacobian.T)[1]) / 2 - wanted

    assert (
        np.ptp([excess(theta) for theta in np.random.default_rng(2).normal(size=(4, size))]) < 1e-4
    )


def same_posterior(one, other, names):
    first, second = one.summary(names), other.summary(names)
    z = (first["mean"] - second["mean"]) / np.hypot(first.mcse, second.mcse)
    assert one.converged and other.converged and z.abs().max() < 4.5


@pytest.mark.slow
def test_markers_of_a_threshold_trait_agree_with_nuts():
    priors = {"marker": InverseGamma(5, 0.5)}
    options = {"family": "binomial", "link": "probit", "prior": "bayes_a", "priors": priors}
    model = markers("I(y > 2) ~ x", TRAIT, GENOTYPES, **options)
    fits = (jb.sample(model, each, seed=1, target_ess=4000) for each in (None, jb.NUTS()))
    same_posterior(*fits, ["beta", "sd_marker", "h2", "effect"])


@pytest.mark.slow
def test_the_working_sweep_is_the_gibbs_sweep_where_nothing_is_censored():
    priors = {"beta": Normal(0, 5), "pi": (2, 4), "genomic": InverseGamma(5, 4)}
    gibbs, working = (
        markers("y ~ x", TRAIT, GENOTYPES, priors=priors, censored=limits)
        for limits in (None, (-99, None))
    )
    assert (gibbs.method, working.method) == ("gibbs", "hmc")
    fits = (jb.sample(model, seed=1, target_ess=4000) for model in (gibbs, working))
    same_posterior(*fits, ["beta", "sigma", "sd_marker", "pi", "h2", "effect", "included"])
