"""The changes of variables: their derivatives, their fit, and the posteriors that need them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from benchmarks import funnel_tails, funnels, hard_cases, held_out, posteriors
from conftest import by_default, errors_of_moments, ignoring_convergence, needs_reference
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from scipy import fft, stats

import jbayes as jb
from jbayes.numerics.cosines import Cosines
from jbayes.numerics.metric import Dense
from jbayes.samplers.straightening import funnel_fit, sampler
from jbayes.samplers.straightening.correlated import Correlated, Decorrelated
from jbayes.samplers.straightening.funnel import Funnel, Wiring
from jbayes.samplers.straightening.sampler import Plan, Straightened, StraightenedTuning

# Entries 0 to 2 are shared: a mean, a log and a logit. 3 and 4 are the means of 5 to 8, and 9 to 12
# are their own scales.
PLAN = Plan(
    heavy_tailed=(0,),
    scales=(1, 2),
    funnels=(
        Wiring((3, 4), (0, 1), (1,), basis="dense"),
        Wiring((9, 10, 11, 12), (2,), (), (0,), basis="cosines"),
        Wiring((5, 6, 7, 8), (0, 1, 2), (1,), (2,), ((9, 10, 11, 12), (3, 3, 3, 4)), 1),
    ),
)


def arbitrary_layers(plan, seed):
    rng = np.random.default_rng(seed)

    def changed(layer):
        new = jax.tree.map(lambda x: x + rng.uniform(-0.15, 0.15, x.shape), layer)
        if isinstance(getattr(new, "basis", None), Dense):
            new = new.replace(basis=Dense(new.basis.factor, np.linalg.inv(new.basis.factor)))
        return new

    return tuple(map(changed, plan.blank(1)))


@jax.jit
def by_autodiff(layers, z, gradient):
    def moved(z):
        return sampler.forward(layers, z[:, None])[0][:, 0]

    def height(z):
        return moved(z) @ gradient + jnp.linalg.slogdet(jax.jacfwd(moved)(z))[1]

    theta, log_jacobian, pull_back = sampler.forward(layers, z[:, None])
    own = theta[:, 0], log_jacobian[0], pull_back(gradient[:, None])[:, 0]
    return own, height(z) - moved(z) @ gradient, jax.grad(height)(z)


@given(st.integers(0, 2**20))
def test_layers_agree_with_autodiff_and_undo_themselves(seed):
    layers, (z, gradient) = (
        arbitrary_layers(PLAN, seed),
        np.random.default_rng(seed).normal(size=(2, 13)),
    )
    one = jax.tree.map(lambda x: x[0], layers)
    (theta, log_jacobian, pulled), determinant, expected = jax.tree.map(
        np.asarray, by_autodiff(one, z, gradient)
    )
    # The basis adds a constant, which no sampler needs.
    assert log_jacobian + np.linalg.slogdet(one[2].basis.factor)[1] == pytest.approx(determinant)
    np.testing.assert_allclose(pulled, expected, atol=1e-8)
    back = sampler.straightened(layers, theta[None, :, None], gradient[None, :, None])
    for found, wanted in zip(back, (z, log_jacobian, pulled), strict=True):
        np.testing.assert_allclose(found.squeeze(), wanted, atol=1e-6)
    there = sampler.pushed_forward(layers, z[None, :, None], pulled[None, :, None])
    for found, wanted in zip(there, (theta, log_jacobian, gradient), strict=True):
        np.testing.assert_allclose(found.squeeze(), wanted, atol=1e-8)


@pytest.mark.parametrize("size", [7, 8])
def test_the_cosine_basis(size):
    x = np.random.default_rng(0).normal(size=(size, 3))
    weights = jax.jit(Cosines().whiten)(x)
    np.testing.assert_allclose(weights, fft.dct(x, axis=0, norm="ortho"), atol=1e-12)
    np.testing.assert_allclose(jax.jit(Cosines().color)(weights), x, atol=1e-12)


@given(st.integers(0, 2**20), st.sampled_from([0.0, 5e6]))
def test_the_fit_is_exact_for_normal_groups_wherever_the_points_lie(seed, shift):
    rng = np.random.default_rng(seed)
    y, weight = shift + rng.normal(size=(6, 1)), np.geomspace(0.1, 100, 6)[:, None]

    def law(mu, log_tau):
        precision = np.exp(-2 * log_tau) + weight
        return (mu * np.exp(-2 * log_tau) + weight * y) / precision, precision

    mu, log_tau = shift + rng.normal(size=128), rng.uniform(-2, 1, 128)
    mean, precision = law(mu, log_tau)
    effects = mean + 2 * rng.normal(size=mean.shape) / precision**0.5
    x, gradient = (
        np.vstack([mu, log_tau, own])[None] for own in (effects, precision * (mean - effects))
    )
    start = Funnel.plain(Wiring(tuple(range(2, 8)), (0, 1)), 1)
    start.origin[0, 1], start.exponents[0, 0, 2] = shift, -1.3
    start.free[0] = [[0, 0, 1], [0, 0, 0], [0, 0, 0], [1, 1, 0], [1, 0, 0]]
    fitted = funnel_fit.first_fit([start], x, gradient)
    other = x[..., ::-1] + np.eye(8)[0][:, None]
    found, (mean, precision) = fitted.law(fitted.features(other)), law(*other[0, :2])
    assert abs((found.mean - mean) * precision**0.5).mean() < 0.02
    np.testing.assert_allclose(found.sd[0], precision**-0.5, rtol=0.03)


def stays_in_the_funnel():
    """From exact draws, under layers that are wrong for it."""
    rng, target = np.random.default_rng(1), funnels.neal_10(size=3).target()
    v = rng.normal(0, 3, 20_000)
    theta = np.vstack([v, rng.normal(size=(2, len(v))) * np.exp(v / 2)])
    aid = Straightened(jb.HMC(), Plan((), (0,), (Wiring((1, 2), (0,)),)))
    margins, funnel = arbitrary_layers(aid.plan, 0)
    funnel.exponents[0, :, 1], funnel.slopes[:], margins.slopes[:] = (
        (-0.8, -1.0, 0),
        0,
        3 * margins.slopes,
    )
    layers = jax.tree.map(lambda x: x[0], (margins, funnel))
    z = sampler.straightened((margins, funnel), theta[None], 0 * theta[None])[0][0]
    tuning = StraightenedTuning(layers, (), jb.HMC().initial_tuning(target))

    def step(state, key):
        return aid.step(key, state, target, tuning, jb.Clock())[0], None

    @jax.jit
    def run(z, key):
        inner = jb.HMC().init(key, z, sampler._Straight(target, layers))
        return jax.lax.scan(step, aid.state_around(inner), jax.random.split(key, 15))[0].position

    end = np.asarray(run(z, jax.random.key(0)))
    assert (abs(end[0] - v) > 1e-6).mean() > 0.95
    standard = end[0] / 3, end[1] / np.exp(end[0] / 2)
    return min(stats.kstest(draws, stats.norm.cdf).pvalue for draws in standard) > 1e-3


def test_straightened_hmc_is_invariant_only_with_the_jacobian(monkeypatch):
    assert stays_in_the_funnel()
    monkeypatch.setattr("jbayes.samplers.straightening.funnel._log_product", lambda sd: 0 * sd[0])
    assert not stays_in_the_funnel()


def correlated_pairs():
    """Its log sds and atanh ρ are standard normal, and it has no data, so it can be drawn exactly."""

    def log_density(p, _):
        white, rho = p["x"] * jnp.exp(-p["log_sd"]), jnp.tanh(p["r"])
        rest = (white[:, 1] - rho * white[:, 0]) ** 2 / (1 - rho**2) + jnp.log1p(-(rho**2))
        squares = (white[:, 0] ** 2 + rest).sum() + (p["log_sd"] ** 2).sum() + p["r"] ** 2
        return -squares / 2 - 6 * p["log_sd"].sum()

    return jb.Model(log_density, {"log_sd": jb.real(2), "r": jb.real(), "x": jb.real(6, 2)})


@pytest.mark.slow
def test_correlated_effects_are_standardised_exactly_and_need_their_jacobian(monkeypatch):
    rng, target = np.random.default_rng(2), correlated_pairs().target()
    h, (first, other) = rng.normal(size=(3, 4000)), rng.normal(size=(2, 6, 4000))
    second = np.tanh(h[2]) * first + other / np.cosh(h[2])
    theta = np.vstack([h, (np.stack([first, second], 1) * np.exp(h[:2])).reshape(12, -1)])
    # Two sets of three groups, around a centre that is far from the effects.
    kinds = ((3, 5, 7), (4, 6, 8)), ((9, 11, 13), (10, 12, 14))
    sets = tuple(Correlated(own, *rng.uniform(0.5, 2, (2, 2, 3))) for own in kinds)
    aid = Straightened(jb.HMC(), Plan((), (), (), kinds))
    tuning = StraightenedTuning((), (), jb.HMC().initial_tuning(target), sets)

    def moved(theta):
        law = Decorrelated.of(target, sets)
        inner = jb.HMC().init(None, law.standardised(theta), law)
        state = aid.state_around(inner)._replace(position=theta)
        keys = jax.random.split(jax.random.key(0), 3)
        step = lambda state, key: (aid.step(key, state, target, tuning, jb.Clock())[0], None)  # noqa: E731
        return inner, jax.lax.scan(step, state, keys)[0].position

    def is_invariant(end):
        standard = *end[:3], end[3] / np.exp(end[0])
        return min(stats.kstest(draws, stats.norm.cdf).pvalue for draws in standard) > 1e-3

    start, end = jax.jit(moved)(theta)
    assert np.median(abs(start.gradient + start.position)) < 1e-4
    assert (end[0] != h[0]).mean() > 0.95 and is_invariant(end)
    monkeypatch.setattr("jbayes.samplers.straightening.correlated._log_jacobian", lambda law: 0.0)
    # Another number of chains makes JAX trace the density again.
    assert not is_invariant(jax.jit(moved)(theta[:, 1:])[1])


@pytest.mark.slow
def test_correlated_effects_are_found_and_their_run_is_extended(tmp_path):
    model = correlated_pairs()
    fit = jb.sample(model, seed=1)
    assert fit.evaluations < 20 * fit.raw_verdict.ess
    assert abs(errors_of_moments(fit, "r", 0, 1)).max() < 4
    fit.save(tmp_path / "fit.nc")
    longer = jb.load(tmp_path / "fit.nc", model).extend(20)
    assert np.array_equal(longer.draws["x"], fit.extend(20).draws["x"])


def tails_are_right(model, reference, seeds):
    """All runs but at most one converge, and those are right, each and pooled."""
    with ignoring_convergence():
        fits = [jb.sample(model, seed=seed) for seed in range(seeds)]
        runs = [funnel_tails.errors(fit, reference) for fit in fits if fit.converged]
    return len(runs) >= seeds - 1 and all(abs(z).max() < 4 for z in funnel_tails.z_scores(runs))


@pytest.mark.parametrize(
    "name", by_default(["schools", "schools_doubled"], ["schools", "schools_doubled", "neal_100"])
)
@pytest.mark.slow
def test_tails(name):
    assert tails_are_right(getattr(funnels, name)(), funnel_tails.REFERENCES[name](), 12)


@needs_reference
@pytest.mark.slow
@pytest.mark.parametrize("name", ["pilots", "peregrines"])
def test_tails_on_public_data(name):
    assert tails_are_right(getattr(funnels, name)(), funnel_tails.REFERENCES[name](), 8)


@pytest.mark.slow
@pytest.mark.parametrize("build", [held_out.nested, held_out.local_level, held_out.robust_schools])
def test_tails_of_other_structures(build):
    assert tails_are_right(build(), held_out.HELD_OUT[build](), 6)


@pytest.mark.slow
def test_the_mouth_of_a_funnel_of_1000_effects_is_open():
    model, reference = funnels.neal_10(size=1000), funnel_tails.REFERENCES["neal_10"]()
    fits = [jb.sample(model, seed=seed, target_ess=1000) for seed in range(8)]
    scores = funnel_tails.z_scores([funnel_tails.errors(fit, reference) for fit in fits])
    assert all(abs(z).max() < 4 for z in scores)
    # A wall in the mouth forces small steps.
    assert np.median([fit.evaluations / fit.draws["v"].size for fit in fits]) < 5


@pytest.mark.slow
def test_a_large_model_that_mixes_is_straightened_only_for_a_neck():
    def is_straightened(model, seed):
        return any("a funnel in" in note for note in jb.sample(model, seed=seed).notes)

    def with_a_neck(p, data):
        return schools.log_density(p, data) - (p["others"] ** 2).sum() / 2

    schools, wide = funnels.schools(), posteriors.hierarchical()
    params = dict(schools.params) | {"others": jb.real(800)}
    assert is_straightened(jb.Model(with_a_neck, params, schools.data), 1)
    assert sum(is_straightened(wide, seed) for seed in range(8)) < 6


def test_a_straightened_run_is_resumed_saved_and_extended(tmp_path):
    model = funnels.schools()
    fit = jb.sample(model, seed=1, checkpoint=tmp_path / "run")
    assert "a funnel in theta" in fit.notes[0] and list(fit.draws) == ["mu", "tau", "theta"]
    fit.save(tmp_path / "fit.nc")
    longer = fit.extend(20).draws["tau"]
    for other in jb.load(tmp_path / "fit.nc", model), jb.sample(model, checkpoint=tmp_path / "run"):
        assert np.array_equal(other.extend(20).draws["tau"], longer)


@pytest.mark.slow
def test_each_of_many_data_sets_gets_its_own_funnel():
    stretches = [1.0, 2.0] * 6
    fits = jb.sample_many(
        funnels.schools(), [funnels.schools(True, s).data for s in stretches], seed=0
    )
    for first in (0, 1):
        reference = funnel_tails.schools(stretches[first])
        with ignoring_convergence():
            runs = [funnel_tails.errors(fit, reference) for fit in list(fits)[first::2]]
        assert all(abs(z).max() < 4 for z in funnel_tails.z_scores(runs))


def test_a_sampler_that_cannot_enter_the_neck_says_so(monkeypatch):
    monkeypatch.setattr("jbayes.engine.aids.can_aid", lambda chains: False)
    for seed in range(4):
        with pytest.warns(jb.ConvergenceWarning, match="where tau is small"):
            jb.sample(funnels.schools_doubled(), seed=seed, warmup=300, draws=300)


@pytest.mark.slow
def test_heavy_tails_are_reached():
    fits = [jb.sample(hard_cases.student(0.5), seed=seed) for seed in range(5)]
    far = np.concatenate(
        [fit.draws["x"] for fit in fits if (fit.draws["x"].shape == fits[0].draws["x"].shape)]
    )
    beyond = (abs(far) > stats.t(0.5).ppf(0.995)).mean(axis=1)
    assert abs(beyond.mean() - 0.01) < 4 * stats.sem(beyond) < 0.005


@pytest.mark.parametrize(
    ("build", "name"), [(hard_cases.u_shaped, "x"), (hard_cases.improper_schools, "tau")]
)
@pytest.mark.slow
def test_mass_against_the_limits_of_floating_point_is_a_failure(build, name):
    with pytest.warns(jb.ConvergenceWarning, match=f"{name} lie against the limits of floating"):
        jb.sample(build(), seed=0)


def meta_analysis(vagueness, centred=True):
    """Trials that clearly differ. An inverse gamma on tau² with a `vagueness` of 0 is improper."""

    def log_density(p, data):
        tau, y, se = p["tau"], data["y"], data["se"]
        prior = -(1 + 2 * data["vagueness"]) * jnp.log(tau) - data["vagueness"] / tau**2
        if not centred:
            return prior + norm.logpdf(y, p["mu"], jnp.sqrt(tau**2 + se**2)).sum()
        effects = norm.logpdf(p["theta"], p["mu"], tau).sum()
        return prior + effects + norm.logpdf(y, p["theta"], se).sum()

    se = np.random.default_rng(12).uniform(800, 5000, 12)
    y = 3e4 + 3 * se * np.random.default_rng(1).normal(size=12)
    params = {"mu": jb.real(), "tau": jb.positive()} | ({"theta": jb.real(12)} if centred else {})
    return jb.Model(log_density, params, {"y": y, "se": se, "vagueness": vagueness})


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.slow
def test_an_improper_plateau_far_below_the_mode_fails_and_a_vague_prior_passes(centred):
    for seed in range(4):
        with pytest.warns(jb.ConvergenceWarning):
            fit = jb.sample(meta_analysis(0.0, centred), seed=seed)
        assert "tau" in fit.problems[0] and "The posterior is improper" in fit.problems[0]
        assert jb.sample(meta_analysis(1e-3, centred), seed=seed).converged


def test_a_pole_that_floating_point_can_hold_passes():
    model = jb.Model(lambda p, _: -0.8 * jnp.log(p["x"]) - p["x"], {"x": jb.positive()})
    small = jb.sample(model, seed=0).probability(lambda p: p["x"] < 1e-5)
    assert abs(small.value - stats.gamma(0.2).cdf(1e-5)) < 4 * small.se
