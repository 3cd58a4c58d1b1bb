from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from conftest import errors_of_moments, ignoring_convergence
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy
from numpyro_zoo import ZOO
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


@pytest.mark.parametrize(
    ("model", "message"),
    [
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


@pytest.mark.slow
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
    exported = jb.Fit.of_independent({"mu": X}, logged, "draws").to_arviz()
    np.testing.assert_allclose(exported["observed_data"]["y"], Y)
    with pytest.raises(jb.InputError, match="transforms y"):
        jb.calibrate(logged)


@pytest.mark.slow
def test_bounds_that_move_from_step_to_step():
    def model(y):
        def step(last, seen):
            x = numpyro.sample("x", dist.Uniform(last - 1, last + 1))
            numpyro.sample("y", dist.Normal(x, 0.3), obs=seen)
            return x, None

        scan(step, 0.0, y)

    y = np.array([0.5, 1, 1.5, 2])
    paths = np.random.default_rng(1).uniform(-1, 1, (2_000_000, 4)).cumsum(1)
    weights = stats.norm.pdf(y, paths, 0.3).prod(1)
    mean = np.average(paths, 0, weights)
    se = np.sqrt(weights**2 @ (paths - mean) ** 2) / weights.sum()
    found = jb.sample(jb.from_numpyro(model, (y,)), seed=1, target_ess=4000).summary()
    assert (abs(found["mean"] - mean) < 4 * np.hypot(found["mcse"], se)).all()


def test_sites_that_only_look_like_those_of_obs_mask():
    def model(y):
        x = numpyro.sample("x_unobserved", dist.Normal().mask(False))
        numpyro.factor("prior", dist.Normal().log_prob(x))
        numpyro.deterministic("x", x + numpyro.sample("x_observed", dist.Normal(), obs=y))

    density = jax.jit(jb.from_numpyro(model, (0.0,)).log_posterior)
    assert density(np.ones(1)) == pytest.approx(stats.norm.logpdf([1, 0]).sum())


@pytest.mark.parametrize("everywhere", [True, False])
def test_a_support_holds_with_validation_off(everywhere):
    def model(y):
        r = numpyro.sample("r", dist.Exponential())
        law = dist.Uniform(0, r, validate_args=None if everywhere else False)
        numpyro.sample("y", law.mask(y < 9), obs=y)
        if not everywhere:
            numpyro.sample("fraction", dist.Poisson(1.0, validate_args=False), obs=0.5)

    with numpyro.validation_enabled(not everywhere):
        density = jax.jit(jax.vmap(jb.from_numpyro(model, ([1.0, 2, 3, 99],)).log_posterior))
        below, above, further = density(np.log([[2.9], [4], [5]]))
    assert below == -np.inf and above - further == pytest.approx(1 + 2 * np.log(5 / 4))


def with_normal_draws(model, **centres):
    draws = {
        n: x + 0.1 * np.random.default_rng(1).normal(size=(4, 500)) for n, x in centres.items()
    }
    with ignoring_convergence():
        return jb.Fit.from_draws(draws, model=model), draws


def elpd(result):
    return np.asarray(result.loo_i if hasattr(result, "loo_i") else result.elpd_i)


def held_out(terms):
    """By plain importance sampling, which smoothing hardly changes when the draws are close."""
    return -np.log(np.exp(-terms).mean((0, 1)))


def test_loo_leaves_out_the_rows_of_the_sites_named():
    fn, (limit, y) = ZOO["censored"]
    fit, draws = with_normal_draws(jb.from_numpyro(fn, (limit, y)), mu=0, sigma=2)
    law = stats.norm(draws["mu"][..., None], draws["sigma"][..., None])
    terms = np.concatenate([law.logpdf(y), law.logsf(limit)], -1)
    for compare in (fit.loo, fit.dic, lambda: fit.predictive_density({"y": y})):
        with pytest.raises(jb.InputError, match=r"sites y, beyond\. Choose with var_name"):
            compare()
    both = {"var_name": ["y", "beyond"]}
    np.testing.assert_allclose(elpd(fit.loo(pointwise=True, **both)), held_out(terms), atol=1e-3)
    assert fit.dic(**both).mean_deviance == pytest.approx(-2 * terms.sum(-1).mean())


@pytest.mark.slow
def test_loo_does_not_pool_two_responses_or_take_a_sum_for_rows():
    fn, (z, y) = ZOO["two_responses"]
    fit, draws = with_normal_draws(jb.from_numpyro(fn, (z, y)), mu=0.5)
    with pytest.raises(jb.InputError, match="sites z, y"):
        fit.loo()
    terms = stats.poisson.logpmf(y, np.exp(draws["mu"][..., None]))
    np.testing.assert_allclose(elpd(fit.loo(var_name="y", pointwise=True)), held_out(terms), 1e-3)
    fit = with_normal_draws(jb.from_numpyro(*ZOO["penalised"]), mu=0.5)[0]
    with pytest.raises(jb.InputError, match="factor penalty is one number"):
        fit.loo(var_name="penalty")


def test_loo_with_a_constant_row_and_a_masked_one():
    def model(x, y):
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("y", dist.Normal(slope * x, 1).mask(x < 9), obs=y)

    x, y = np.array([9.0, 0, 1]), np.array([0.0, 0.5, 1])
    fit, draws = with_normal_draws(jb.from_numpyro(model, (x, y)), slope=1)
    found, terms = fit.loo(pointwise=True), stats.norm.logpdf(y, draws["slope"][..., None] * x)
    np.testing.assert_allclose(elpd(found), held_out(terms)[1:], atol=1e-3)
    assert found.pareto_k[0] < 0.5 and list(found.pareto_k[found.pareto_k.dims[0]]) == [1, 2]


def test_models_are_traced_in_several_threads_at_once():
    def digest(_):
        return jb.from_numpyro(*ZOO["state_space"]).target().density.program.digest

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(digest, range(8))) == {digest(0)}


@pytest.mark.slow
def test_a_study_runs_on_a_worker_with_four_threads():
    distributed = pytest.importorskip("distributed")

    def simulate(rng):
        slope = rng.normal()
        return {"y": slope * X + rng.normal(size=12)}, {"slope": slope}

    def method(data):
        return jb.from_numpyro(regression, (X, data["y"]))

    def run(**options):
        settings = {"replicates": 32, "seed": 1, "batch": 4, "progress": False}
        return jb.study(simulate, {"numpyro": method}, **settings, **options).summary()

    options = {"n_workers": 1, "threads_per_worker": 4, "dashboard_address": None}
    with distributed.Client(processes=False, **options) as client:
        found = run(client=client)
    np.testing.assert_allclose(found["bias"], run()["bias"])
