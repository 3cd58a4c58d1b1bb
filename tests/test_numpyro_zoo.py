"""Densities, likelihoods and predictions equal NumPyro's own for a zoo of models."""

import inspect

import jax
import numpy as np
import pytest
from conftest import ignoring_convergence
from numpyro.infer import Predictive, log_likelihood
from numpyro.infer.util import potential_energy
from numpyro_zoo import REFUSED, SEEN, ZOO
from scipy import stats

import jbayes as jb

QUICK = ["moving_in_scan", "obs_mask", "mediated"]
DRAWS = 4000


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in ZOO]
)
def test_it_equals_numpyro(name):
    fn, args = ZOO[name]
    model = jb.from_numpyro(fn, args)
    args = jax.device_put(args)
    points = np.random.default_rng(1).normal(0, 0.7, (4, model.size))

    def both(theta):
        free = {}
        for site, entries in model.space.slices().items():
            support = getattr(model.params[site], "like", model.params[site])
            shape = getattr(support, "free_shape", support.shape)
            free[site.replace(".", "/")] = theta[entries].reshape(shape)
        values = model.constrain(theta)
        theirs = -potential_energy(fn, args, {}, free)
        return model.log_posterior(theta), theirs, values, model.unconstrain(values)

    ours, theirs, values, back = jax.device_get(jax.jit(jax.vmap(both))(points))
    if name == "obs_mask":
        # NumPyro leaves the unused latent of each observed row flat, and so improper.
        spare = stats.norm.logpdf(values["y_unobserved"][:, SEEN], values["mu"][:, None])
        theirs = theirs + spare.sum(1)
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(ours, theirs, rtol=1e-9)
    np.testing.assert_allclose(back, points, atol=1e-8)

    values = {site: x[np.arange(DRAWS) % len(points)] for site, x in values.items()}
    with ignoring_convergence():
        fit = jb.Fit.from_draws({site: x[None] for site, x in values.items()}, model=model)
        found, replicas = fit.to_arviz().log_likelihood, fit.predict().draws
        afresh = fit.predict({}).draws
    samples = {site.replace(".", "/"): x for site, x in values.items()}
    terms = jax.jit(lambda samples: log_likelihood(fn, samples, *args))(samples)
    assert len(found.data_vars) == len(terms)
    for site, expected in terms.items():
        got = found[site if len(terms) > 1 else next(iter(found.data_vars))].values[0]
        if got.size < expected.size:
            expected = expected[:, expected.any(0)]  # the rest are masked
        np.testing.assert_allclose(got.reshape(expected.shape), expected, rtol=1e-9)

    predictors = [p for p in inspect.signature(fn).parameters.values() if p.default is p.empty]
    samples.pop("y_unobserved", None)
    predictive = Predictive(fn, samples, parallel=True)
    expected = jax.jit(lambda key: predictive(key, *args[: len(predictors)]))(jax.random.key(1))
    assert replicas.keys() <= afresh.keys()
    for site, got in [*replicas.items(), *afresh.items()]:
        wanted = np.asarray(
            expected["x_observed" if (name, site) == ("like_obs_mask", "y") else site]
        )
        for power in (1, 2):
            # Draws at the same point are paired.
            gap = got[0].astype(float) ** power - wanted.astype(float) ** power
            assert (abs(gap.mean(0)) <= 4.5 * gap.std(0) / DRAWS**0.5 + 1e-9).all(), site


@pytest.mark.parametrize("message", REFUSED)
def test_the_rest_are_refused_by_name(message):
    with pytest.raises(jb.InputError, match=message):
        jb.from_numpyro(REFUSED[message])
