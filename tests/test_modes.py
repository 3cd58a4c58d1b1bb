"""Finding and weighing modes, circular parameters, and judging some quantities only."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from benchmarks import hard_cases
from benchmarks.hard_cases import mixture
from conftest import by_default, errors_of_moments, ignoring_convergence
from scipy import special, stats

import jbayes as jb
from jbayes.numerics.metric import Dense
from jbayes.samplers import jumps, tempering
from jbayes.samplers.protocol import Guess, Modes

UNEQUAL = [0.3, 0.7], [-1.5, 1.5], [0.15, 0.6]


def right(estimate, truth):
    return abs(estimate.value - truth) < 4 * estimate.se


def on_the_left(fit):
    return fit.probability(lambda p: p["x"][0] < -0.75)


def left_mass(weights, means, sds):
    return np.dot(weights, stats.norm.cdf(-0.75, means, sds))


@pytest.mark.parametrize("size", by_default([2], [2, 20]))
@pytest.mark.slow
def test_modes_are_weighed(size):
    parts = UNEQUAL if size == 2 else ([0.3, 0.7], [-1, 1], [0.4, 0.5])
    for seed in range(5):
        fit = jb.sample(mixture(*parts, size), seed=seed)
        assert right(on_the_left(fit), left_mass(*parts)) and "2 modes" in fit.notes[-1]


def test_a_slab_under_a_spike_is_found():
    for seed in range(5):
        fit = jb.sample(hard_cases.spike_and_slab(2), seed=seed)
        assert right(fit.probability(lambda p: abs(p["x"][0]) > 0.1), stats.norm.sf(0.1))


def cauchy_location(clusters, origin=0.0, unit=1.0):
    """The model, and the mass below −8 by quadrature."""

    def log_density(p, data):
        x = (p["x"] - data["origin"]) / data["unit"]
        return -((x / 50) ** 2) / 2 - jnp.log1p(((data["y"] - x) / 0.5) ** 2).sum()

    y, grid = np.ravel(clusters), np.linspace(-200, 200, 80_001)
    mass = stats.norm.pdf(grid, 0, 50) * stats.cauchy.pdf(y[:, None], grid, 0.5).prod(0)
    data = {"y": y, "origin": origin, "unit": unit}
    return jb.Model(log_density, {"x": jb.real()}, data), mass[grid < -8].sum() / mass.sum()


MINOR_MODES_AWAY = [-20.3, -20, -19.6], [4.2, 5, 5.9], [39.9, 40, 40.15]
MAIN_MODE_AWAY = [-20.05, -20, -19.95], [2, 5, 8], [39.99, 40, 40.01]


@pytest.mark.slow
@pytest.mark.parametrize("clusters", [MINOR_MODES_AWAY, MAIN_MODE_AWAY])
@pytest.mark.parametrize(("origin", "unit"), [(0.0, 1.0), (0.0, 1e3), (7e5, 1.0), (3.0, 1e-3)])
def test_modes_beyond_the_starts_are_found_in_any_units(clusters, origin, unit):
    model, truth = cauchy_location(clusters, origin, unit)
    for seed in range(3):
        fit = jb.sample(model, seed=seed)
        below = fit.draws["x"] < origin - 8 * unit
        assert abs(below.mean() - truth) < 4 * stats.sem(below.mean(1))


@pytest.mark.slow
def test_and_in_a_batch_and_by_tempering():
    models, truths = zip(*map(cauchy_location, (MINOR_MODES_AWAY, MAIN_MODE_AWAY)), strict=True)
    fits = jb.sample_many(models[0], [model.data for model in models], seed=0)
    for fit, truth in zip(
        (*fits, jb.sample(models[0], jb.Tempering(), seed=0)), (*truths, truths[0]), strict=True
    ):
        assert right(fit.probability(lambda p: p["x"] < -8), truth)


@pytest.mark.parametrize("distance", [40, 3000])
@pytest.mark.slow
def test_a_distant_normal_mode_along_one_of_many_axes_is_found(distance):
    means = np.outer([0, distance], np.arange(10) == 7)
    fit = jb.sample(mixture([0.3, 0.7], means, [1, 1], 10), seed=0)
    assert right(fit.probability(lambda p: p["x"][7] > distance / 2), 0.7)


def test_a_run_with_jumps_is_saved_and_extended(tmp_path):
    fit = jb.sample(model := mixture(*UNEQUAL, 2), seed=0)
    fit.save(tmp_path / "fit.nc")
    loaded = jb.load(tmp_path / "fit.nc", model)
    assert np.array_equal(loaded.extend(10).draws["x"], fit.extend(10).draws["x"])


@pytest.mark.slow
def test_the_search_goes_on_until_the_best_period_is_found():
    for seed in range(5):
        assert abs(jb.sample(hard_cases.sinusoid(), seed=seed).draws["period"] - 7).max() < 0.05


@pytest.mark.slow
def test_labels_are_named_and_sorted_means_pass():
    assert "only by labels" in " ".join(jb.sample(hard_cases.unlabelled(3), seed=0).notes)
    model = hard_cases.unlabelled(5)
    with pytest.warns(jb.ConvergenceWarning, match="differ only by labels"):
        fit = jb.sample(model, seed=0)
    means = np.sort(model.data.reshape(40, 5).mean(0))
    for table in (
        fit.derive(lambda p: jnp.sort(p["mean"])).summary(),
        jb.sample(model, seed=0, judge=["sorted"]).summary("sorted"),
    ):
        assert np.allclose(table["mean"], means, atol=0.02)
    with pytest.warns(jb.ConvergenceWarning):
        fit.derive(lambda p: p["mean"][0])


def test_only_what_is_judged_must_converge():
    model = jb.Model(lambda p, _: -(p["x"] ** 2) / 2, {"x": jb.real(), "spare": jb.real()})
    sampler = jb.Gibbs({"x": jb.RandomWalk(4.0), "spare": jb.RandomWalk(1.0)})
    fit = jb.sample(model, sampler, seed=0, judge="x")
    assert errors_of_moments(fit, "x", 0, 1).max() < 4 and "on x alone" in fit.notes[0]
    with pytest.raises(jb.InputError, match="judge"):
        jb.sample(model, sampler, judge=["y"])


def exact_draws(count):
    rng, (weights, means, sds) = np.random.default_rng(0), map(np.array, UNEQUAL)
    part = rng.choice(2, count, p=weights)
    return rng.normal(means[part], sds[part])[None]


def follows_the_mixture(x):
    def cdf(x):
        return stats.norm.cdf(x[:, None], *UNEQUAL[1:]) @ UNEQUAL[0]

    return stats.kstest(np.asarray(x), cdf).pvalue > 1e-3


def after_steps(sampler, target, tuning, state):
    def step(state, iteration):
        key = jax.random.fold_in(jax.random.key(0), iteration)
        return sampler.step(key, state, target, tuning, jb.Clock(iteration))[0], None

    return jax.jit(lambda: jax.lax.scan(step, state(), jnp.arange(10))[0].position[0])()


@pytest.mark.parametrize("broken", [False, True])
def test_jumps_are_invariant_only_with_the_volumes(broken):
    """The modes' places, widths and weights are all given wrongly, which must not matter."""
    target, start, sampler = (
        mixture(*UNEQUAL, 1).target(),
        exact_draws(20_000),
        jumps.Jumps(jb.HMC(), 2),
    )
    sds = np.array([[0.25], [0.5]])
    modes = Modes(
        np.array([[-1.4], [1.3]]),
        Dense.diagonal(sds),
        np.log(sds[:, 0]) * (not broken),
        np.array([0, -1.0]),
        True,
    )
    tuning = jumps.JumpTuning(modes, jb.HMC().initial_tuning(target))
    end = after_steps(
        sampler, target, tuning, lambda: sampler.init(jax.random.key(1), start, target)
    )
    assert ((end < 0) != (start[0] < 0)).mean() > 0.2 and follows_the_mixture(end) != broken


@pytest.mark.parametrize("broken", [False, True])
def test_tempering_is_invariant_only_with_the_right_swaps(broken, monkeypatch):
    """Every rung starts in its own law, drawn on a fine grid."""
    if broken:
        test = tempering.metropolis_test
        monkeypatch.setattr(tempering, "metropolis_test", lambda u, ratio: test(u, ratio / 2))
    target, count = mixture(*UNEQUAL, 1).target(), 20_000
    sampler = jb.Tempering(jb.RandomWalk(0.3), rungs=3).prepare(target)
    tuning = jax.tree.map(lambda x: x[0], sampler.adaptation().initial(Guess.blank(1)))
    grid, rng = np.linspace(-15, 15, 60_001), np.random.default_rng(1)
    height = np.asarray(target.log_density(grid[None]))
    laws = special.softmax(
        np.outer(tuning.betas, height) - np.outer(1 - tuning.betas, grid**2 / 18), 1
    )
    places = np.array([rng.choice(len(grid), count, p=law) for law in laws])

    def state():
        first = sampler.init(jax.random.key(1), grid[places[-1:]], target)
        return first._replace(positions=grid[places][:, None], heights=height[places])

    end = after_steps(sampler, target, tuning, state)
    assert ((end < 0) != (grid[places[-1]] < 0)).mean() > 0.2 and follows_the_mixture(end) != broken


def step_x(key, p, data):
    return p["x"] + 0.4 * jb.random.normal(key, 2)


INNER = {
    "default": None,
    "hmc": jb.HMC(max_steps=4),
    "nuts": jb.NUTS(max_depth=2),
    "hastings": jb.MetropolisHastings(step_x, None),
    "gibbs": jb.Gibbs({"x": jb.RandomWalk()}),
}


@pytest.mark.parametrize("name", by_default(["default"], INNER))
def test_tempering_gives_weights_and_the_evidence(name):
    parts = [0.3, 0.7], [-1.5, 1.5], [0.3, 0.5]
    fit = jb.sample(mixture(*parts, 2), jb.Tempering(INNER[name]), seed=0)
    assert right(on_the_left(fit), left_mass(*parts))
    assert right(evidence := jb.evidence(fit), 0) and evidence.se < 0.05


def test_what_cannot_be_tempered_is_refused():
    model = jb.Model(lambda p, _: -(p["x"] ** 2 + p["y"] ** 2), {"x": jb.real(), "y": jb.real()})
    for sampler, words in (
        (jb.Tempering(jb.Gibbs({"x": lambda key, p, _: p["x"], "y": jb.HMC()})), "exact draw of x"),
        (jb.Gibbs({"x": jb.Tempering(), "y": jb.HMC()}), "cannot be a Gibbs block"),
    ):
        with pytest.raises(jb.InputError, match=words):
            jb.sample(model, sampler)
    with pytest.raises(jb.InputError, match="integer parameter k"):
        jb.sample(jb.Model(lambda p, _: 0.0 * p["k"], {"k": jb.integer()}), jb.Tempering())


def hour_of_day():
    """A von Mises law around 23:48."""

    def log_density(p, _):
        return 3 * jnp.cos((p["hour"] - 23.8) * np.pi / 12) - np.log(24 * special.i0(3))

    return jb.Model(log_density, {"hour": jb.circular(low=0, high=24)}, normalized=True)


CIRCULAR = {"default": None, "gibbs": jb.Gibbs({"hour": jb.RandomWalk()})}


@pytest.mark.parametrize("name", CIRCULAR)
@pytest.mark.slow
def test_a_circular_parameter_has_no_seam(name):
    fit = jb.sample(hour_of_day(), CIRCULAR[name], seed=0, target_ess=4000)
    law, row = stats.vonmises(3, 23.8, 12 / np.pi), fit.summary().loc["hour"]
    assert fit.draws["hour"].min() >= 0 and fit.draws["hour"].max() <= 24
    assert abs(row["mean"] - 23.8) < 4 * row["mcse"] and row["sd"] == pytest.approx(
        law.std(), rel=0.05
    )
    assert right(fit.probability(lambda p: abs(p["hour"] - 11.8) < 6), 2 * law.cdf(17.8))
    assert right(jb.evidence(fit), 0)


def test_the_mode_of_a_circular_parameter():
    assert jb.optimize(hour_of_day()).values["hour"] == pytest.approx(23.8, abs=0.01)


@pytest.mark.parametrize(("mean", "sd"), [(5e6, 1.0), (5e9, 1.0), (5e9, 1e8), (5e-9, 1e-10)])
def test_starts_do_not_depend_on_units(mean, sd):
    model = hard_cases.distant(mean, sd)
    for seed in range(3):
        law = stats.t(29, model.data.mean(), stats.sem(model.data))
        assert (
            errors_of_moments(jb.sample(model, seed=seed), "mean", law.mean(), law.std()).max() < 4
        )


@pytest.mark.slow
def test_a_rate_that_jumps():
    model = hard_cases.change_point()
    when = np.linspace(30, 50, 4001)
    before = (model.data < when[:, None]).sum(1) + 1.0
    after = len(model.data) + 2 - before
    heights = special.gammaln(before) - before * np.log(when + 1)
    heights += special.gammaln(after) - after * np.log(101 - when)
    weights = special.softmax(heights)
    with ignoring_convergence():
        late = jb.sample(model, seed=1).probability(lambda p: p["when"] > 40)
    assert right(late, weights[when > 40].sum()) and late.se < 0.02
