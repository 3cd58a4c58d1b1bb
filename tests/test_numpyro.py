import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from conftest import errors_of_moments
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy
from scipy import stats

import jbayes as jb

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=12), np.arange(12) % 3
Y = 1 + 2 * X + RNG.normal(size=12)


def regression(x, y=None, prior_sd=10.0):
    slope = numpyro.sample("slope", dist.Normal(0, prior_sd))
    numpyro.deterministic("double", 2 * slope)
    numpyro.sample("obs", dist.Normal(slope * x, 1), obs=y)


def everything(group, y, count):
    upper = numpyro.sample("upper", dist.HalfCauchy(1))
    inside = numpyro.sample("inside", dist.Uniform(0, upper))
    numpyro.sample("shares", dist.Dirichlet(jnp.ones(count)))
    numpyro.sample("factor", dist.LKJCholesky(3))
    numpyro.sample("flat", dist.ImproperUniform(dist.constraints.positive, (), (2,)))
    with numpyro.handlers.scope(prefix="level"), numpyro.plate("groups", len(np.unique(group))):
        effect = numpyro.sample("effect", dist.Normal(0, inside))

    def step(last, _):
        state = numpyro.sample("state", dist.Normal(last, 1))
        return state, state

    scan(step, 0.0, None, length=4)
    numpyro.factor("penalty", -upper)
    with numpyro.handlers.scale(scale=0.5):
        numpyro.sample("y", dist.Normal(effect[group], 1).mask(y > 0), obs=y)


def test_the_density_is_numpyros():
    arguments = (GROUP, Y, 3)
    model = jb.from_numpyro(everything, arguments)
    assert list(model.data) == ["y"] and model.size == 16
    theta = RNG.normal(size=16)
    free = {n.replace(".", "/"): theta[s] for n, s in model.space.slices().items()}
    free |= {name: free[name][0] for name in ("upper", "inside")}
    theirs = jax.jit(lambda z: -potential_energy(everything, arguments, {}, z))(free)
    assert jax.jit(model.log_posterior)(theta) == pytest.approx(theirs)
    assert jax.eval_shape(model.log_likelihood, model.space.shapes(), model.data).shape == (12,)


def test_a_regression_with_all_that_is_carried_over(compilations):
    model = jb.from_numpyro(regression, (X,), {"y": Y}, normalized=True)
    fit = jb.sample(model, seed=1, target_ess=4000)
    variance = 1 / (X @ X + 0.01)
    assert errors_of_moments(fit, "double", 2 * variance * X @ Y, 2 * variance**0.5).max() < 4
    new = fit.predict({"x": np.array([3.0])}).derive(lambda p: p["y"][0])
    assert (
        errors_of_moments(new, "value", 3 * variance * X @ Y, (1 + 9 * variance) ** 0.5).max() < 4
    )
    evidence = jb.evidence(fit)
    exact = stats.multivariate_normal(cov=np.eye(12) + 100 * np.outer(X, X)).logpdf(Y)
    assert abs(evidence.value - exact) < 4 * evidence.se
    assert fit.to_arviz().log_likelihood["y"].shape[-1] == 12
    assert jb.prior_predictive(model, seed=1).draws["slope"].std() == pytest.approx(10, rel=0.1)
    compilations.clear()
    assert (
        jb.sample(model.with_data({"y": -Y}), seed=1).draws["slope"].mean() < 0 and not compilations
    )


def test_a_bound_that_the_data_move():
    model = jb.from_numpyro(lambda upper: numpyro.sample("x", dist.Uniform(0, upper)), (1.0,))
    for upper in (1.0, 7.0):
        fit = jb.sample(model.with_data({"upper": upper}), seed=1)
        assert errors_of_moments(fit, "x", upper / 2, upper / 12**0.5).max() < 4
    with pytest.raises(jb.InputError, match="bound"):
        jb.sensitivity(fit, "upper")


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=5):
        numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: numpyro.sample("k", dist.Poisson(1.0)), "site k is a discrete"),
        (lambda: numpyro.param("w", 1.0), "site w is a numpyro.param"),
        (subsampled, "plate rows subsamples"),
        (lambda: numpyro.sample("y", dist.Normal(), obs=1.0), "no latent site"),
        (lambda x: None, "do not fit"),
    ],
)
def test_what_it_cannot_handle_is_refused_by_name(model, message):
    with pytest.raises(jb.InputError, match=message):
        jb.from_numpyro(model)


def test_new_rows_pass_through_deterministic_sites_and_sizes():
    def model(x, rows, y=None):
        slope = numpyro.sample("slope", dist.Uniform(0.0, 10.0))
        with numpyro.plate("rows", rows):
            numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", slope * x), 1), obs=y)

    fit = jb.sample(jb.from_numpyro(model, (X, 12, Y)), seed=1, target_ess=4000)
    mean, sd = 10 * X @ Y / (X @ X), (1 + 100 / (X @ X)) ** 0.5
    new = {"x": np.array([10.0]), "rows": 1}
    assert errors_of_moments(fit.predict(new), "y", mean, sd).max() < 4
    assert errors_of_moments(fit.predict(new), "mu", mean, (sd**2 - 1) ** 0.5).max() < 4
    density = fit.predictive_density(new | {"y": np.array([mean + 1])})
    assert abs(density.value[0] - stats.norm.pdf(1, 0, sd)) < 4 * density.se[0]


def test_the_fixed_entries_of_correlation_matrices_need_not_move():
    def model():
        numpyro.sample("matrix", dist.LKJ(3, 2.0))
        numpyro.sample("factor", dist.LKJCholesky(3, 2.0))
        numpyro.sample("unstored", dist.LKJCholesky(2))

    fit = jb.sample(jb.from_numpyro(model), seed=1, target_ess=4000, keep=["matrix", "factor"])
    assert fit.converged and "so this is its prior" in repr(fit)
    # A correlation is Beta(2.5, 2.5) on (−1, 1).
    both = fit.derive(lambda p: jnp.stack([p["matrix"][2, 1], p["factor"][2, 0]]))
    assert errors_of_moments(both, "value", 0, 6**-0.5).max() < 4


def test_observations_of_the_wrong_shape_or_range_are_named():
    with pytest.raises(jb.InputError, match=r"shape \(12, 1\) and a distribution of shape \(12,\)"):
        jb.from_numpyro(regression, (X, Y[:, None]))

    def counts(y):
        rate = numpyro.sample("rate", dist.Exponential())
        numpyro.sample("seen", dist.Poisson(rate), obs=y)

    with pytest.raises(jb.InputError, match="observations of seen lie outside"):
        jb.sample(jb.from_numpyro(counts, (np.array([1, -2]),)))


def test_obs_mask_lists_and_a_decorating_handler():
    @numpyro.handlers.reparam(config={})
    def model(y, seen):
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        with numpyro.plate("rows", 4):
            numpyro.sample("y", dist.Normal(mu, 1), obs=y, obs_mask=seen)

    masked = jb.from_numpyro(model, ([1.0, 2.0, 0.0, 3.0], [True, True, False, True]))
    fit = jb.sample(masked, seed=1, target_ess=4000)
    assert list(masked.data) == ["seen", "y"] and errors_of_moments(fit, "mu", 1.5, 0.5).max() < 4
    assert fit.loo(pointwise=True).pareto_k.size == 3


def test_a_transformed_observation_is_not_paired_with_its_argument():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=jnp.log(y))

    logged = jb.from_numpyro(model, (np.exp(Y),))
    with pytest.raises(jb.InputError, match="does not hold as such"):
        jb.Fit.of_independent({"mu": X}, logged, "draws").plot_predictive()
    with pytest.raises(jb.InputError, match="transforms y"):
        jb.calibrate(logged)
