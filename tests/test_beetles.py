"""Every sampler against the quadrature values for the flour beetles."""

import numpy as np
import numpyro.distributions as dist
import pytest
from benchmarks.posteriors import BEETLE_MOMENTS, BEETLE_PROPOSAL, beetles
from conftest import errors_of_moments

import jbayes as jb
from jbayes import cli

MEAN = np.array([mean for mean, _ in BEETLE_MOMENTS.values()])
DIAGONAL = np.diag([0.00012, 0.033, 0.10])


def shifted(key, p, data):
    jump = np.linalg.cholesky(BEETLE_PROPOSAL) @ jb.random.normal(key, 3)
    return {name: p[name] + jump[i] for i, name in enumerate(BEETLE_MOMENTS)}


SAMPLERS = {
    "diagonal": (jb.RandomWalk(DIAGONAL), 0.135),
    "full": (jb.RandomWalk(BEETLE_PROPOSAL), 0.280),
    "own proposal": (jb.MetropolisHastings(shifted, None), 0.280),
    "tuned scales": (jb.RandomWalk(), None),
    "adaptive": (jb.AdaptiveMetropolis(), None),
    "fitted independence": (jb.Independence(), None),
    "given independence": (
        jb.Independence(dist.MultivariateStudentT(4, MEAN, np.linalg.cholesky(BEETLE_PROPOSAL))),
        None,
    ),
    "blocks": (
        jb.Gibbs({("log_m1", "mu"): jb.AdaptiveMetropolis(), "log_sigma": jb.RandomWalk()}),
        None,
    ),
    "nuts": (jb.NUTS(), None),
    "hmc": (jb.HMC(), None),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_means_sds_and_acceptance(name):
    sampler, acceptance = SAMPLERS[name]
    draws = 100 if isinstance(sampler, jb.HMC | jb.NUTS) else 1500
    fit = jb.sample(beetles(), sampler, chains=512, draws=draws, seed=1)
    assert fit.converged
    for parameter, (mean, sd) in BEETLE_MOMENTS.items():
        assert errors_of_moments(fit, parameter, mean, sd).max() < 4
    if acceptance:
        assert fit.acceptance_rate == pytest.approx(acceptance, abs=0.003)
    if name == "adaptive":
        covariance = fit.tuning["covariance"]
        assert covariance[0, 2] / np.sqrt(covariance[0, 0] * covariance[2, 2]) == pytest.approx(
            -0.9322, abs=0.03
        )


@pytest.mark.parametrize("unit", [1, 1e6, 1e-6])
def test_the_built_in_model_in_any_unit(unit):
    data = jb.datasets.beetles()
    fit = jb.sample(
        jb.models.dose_response(data | {"dose": data["dose"] * unit}), seed=2, target_ess=5000
    )
    table = fit.summary()
    errors = (table["mean"] - [1.81024 * unit, 0.018964 * unit, 0.38804]) / table["mcse"]
    assert errors.abs().max() < 4


@pytest.mark.slow
def test_the_demo(capsys):
    assert cli.main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "1,024 chains" in printed and printed.count(" yes") == 6 and "1.810" in printed
