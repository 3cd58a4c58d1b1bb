import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from invariance import LIMIT, bounded, largest_z
from scipy import special, stats

import jbayes as jb
from jbayes.model.space import Space
from jbayes.models import markers
from jbayes.models.core import density
from jbayes.models.markers import effects, scales, sweep
from jbayes.models.markers.slabs import LaplaceSlab, NormalSlab, StudentSlab
from jbayes.priors import Gamma, HalfT, InverseGamma


def study(count=40, width=7, seed=0):
    """Neighbouring markers are in linkage, and the second one has an effect."""
    rng = np.random.default_rng(seed)
    X = rng.binomial(2, 0.4, (count, width)).astype(float)
    X[:, 1:] = np.where(rng.random((count, width - 1)) < 0.5, X[:, :-1], X[:, 1:])
    data = pd.DataFrame({"id": [f"a{i}" for i in range(count)], "pen": np.arange(count) % 3})
    data["y"] = 2 + 0.9 * X[:, 1] + rng.normal(size=count)
    return data, pd.DataFrame(X, data.id.rename(None), [f"m{i}" for i in range(width)])


def sweep_z(prior, formula="y ~ 1", **priors):
    data, X = study(40, 35)
    priors |= {"residual": InverseGamma(4, 3)}
    model = markers(formula, data, X, prior=prior, priors=priors, beta_prior=(0, 1), method="gibbs")
    target = model.target()
    values = jax.tree.map(jnp.asarray, target.data)

    def transition(key, p, y):
        here = target.replace(data=values | y)
        one = jax.tree.map(lambda x: x[..., None], dict(p))
        first, second = jb.random.split(key)
        log_step = jnp.where(jb.random.uniform(first, 1) < 0.5, 0.01, -0.01)
        state = sweep.MarkerState(one, density.genomic_values(p, values)[:, None], log_step)
        # Each step goes in the direction that the last has left.
        state = jax.lax.scan(
            lambda state, key: model.sampler.step(key, state, here, (), jb.Clock(0, 0.0)),
            state,
            jb.random.split(second, 4),
        )[0]
        return jax.tree.map(lambda x: x[..., 0], state.values)

    def statistics(p, y):
        z, misfit = p["effect"] / p["sd_marker"], density.log_likelihood(p, values | y).mean()
        sizes = (z != 0).mean(), jnp.abs(z).mean(), (z**4).mean() / 5, z[0] * z[1], z[-1]
        others = [value for name, value in p.items() if name != "effect"]
        return bounded(*sizes, *others, misfit + jnp.log(p["sigma"]) + 1)

    return largest_z(
        lambda key: model.sample_prior(key, values),
        lambda key, p: model.simulate(key, p, values),
        transition,
        statistics,
        runs=3000,
        length=2,
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("prior", "formula", "priors"),
    [
        ("bayes_b", "y ~ 1", {"genomic": HalfT(3, 8), "pi": (1.5, 5)}),
        ("lasso", "y ~ 1", {"marker/residual": InverseGamma(3, 0.2)}),
        slow(
            "bayes_c",
            "y ~ (1 | pen)",
            {"marker": InverseGamma(3, 0.4), "pen": HalfT(1, 8), "pi": (2, 0.8)},
        ),
        slow("bayes_a", "y ~ 1", {"marker": Gamma(2, 20)}),
        slow("ridge", "y ~ 1", {"genomic": HalfT(1, 8)}),
    ],
)
def test_the_sweep_keeps_the_joint_distribution(prior, formula, priors):
    assert sweep_z(prior, formula, **priors) < LIMIT


def never_turning_at_one(*args):
    *found, reflected = effects.draw_effects_and_pi(*args)
    return *found, reflected & False


@pytest.mark.parametrize(
    ("module", "name", "broken"),
    [
        (effects, "log_marginal_ratio", lambda *_: 0.0),
        slow(sweep, "draw_effects_and_pi", never_turning_at_one),
    ],
)
def test_a_broken_move_fails_that_test(monkeypatch, module, name, broken):
    monkeypatch.setattr(module, name, broken)
    assert sweep_z("bayes_c", genomic=HalfT(3, 8), pi=(2, 0.8)) > LIMIT


@pytest.mark.parametrize("broken", [False, True])
def test_a_reflection_crosses_the_mode_and_keeps_a_skewed_law(monkeypatch, broken):
    if broken:
        monkeypatch.setattr(scales, "metropolis_test", lambda *_: (True, 1.0))
    law, space = stats.gamma(2), Space.of({"x": jb.positive()})

    def move(key, x):
        args = {"x": x}, {"x": 0.7}, jnp.ones(1), lambda q: jnp.log(q["x"]) - q["x"]
        return scales.reflect(key, space, *args)["x"]

    before = law.rvs(5000, np.random.default_rng(0))
    after = np.asarray(jax.jit(jax.vmap(move))(jb.random.split(jax.random.key(0), 5000), before))
    assert (stats.kstest(after, law.cdf).pvalue < 1e-3) == broken
    assert stats.spearmanr(before, after).statistic < -0.1


@pytest.mark.parametrize("z", [0.0, 1e-150, 0.7, 1e6])
def test_weights_follow_their_conditional_laws_at_any_size_of_effect(z):
    slabs = StudentSlab(4), StudentSlab(5), LaplaceSlab()
    draws = [
        np.asarray(jax.jit(type(s).weights_given)(s, jax.random.key(1), np.full(5000, z)))
        for s in slabs
    ]
    laws = [stats.invgamma((df + (z != 0)) / 2, scale=(df - 2 + z * z) / 2) for df in (4, 5)]
    laws.append(stats.gamma(0.5) if z < 1e-100 else stats.recipinvgauss(0.5**0.5 / z, scale=0.5))
    if z > 1e3:
        laws[-1] = stats.norm(z / 2**0.5 + 0.5, (z / 8**0.5) ** 0.5)
    for drawn, expected in zip(draws, laws, strict=True):
        assert stats.kstest(drawn, expected.cdf).pvalue > 1e-3


@pytest.mark.parametrize("slab", [NormalSlab(), StudentSlab(5), LaplaceSlab()])
def test_a_slabs_density_is_that_of_its_scale_mixture(slab):
    weights = np.asarray(slab.weights(jax.random.key(0), (100_000,)))
    mixture = stats.norm.pdf(1.3, scale=np.sqrt(weights))
    assert abs(np.exp(slab.log_density(1.3)) - mixture.mean()) <= 4 * stats.sem(mixture) + 1e-12


def enumerate_bayes_c(y, X):
    """Inclusion probabilities and mean effects under the default priors, by sums over a grid."""
    spread, scale, centre = (X**2).sum() / len(y), y.std(), X - X.mean(0)
    y, grid = y - y.mean(), np.meshgrid(np.geomspace(0.02, 20, 70), np.linspace(0.5, 2, 40))
    sd, sigma, pi = grid[0].reshape(-1, 1), grid[1].reshape(-1, 1), (np.arange(400) + 0.5) / 400
    unit = np.sqrt(pi * spread)
    prior = sd * unit * stats.t.pdf(sd * unit / scale, 3) * stats.t.pdf(sigma / scale, 3)
    subsets, masses, means = (
        np.array(list(itertools.product([False, True], repeat=X.shape[1]))),
        [],
        [],
    )
    for chosen in subsets:
        U, d, Vt = np.linalg.svd(centre * chosen, full_matrices=False)
        shrunk = sd**2 * d**2 / (sd**2 * d**2 + sigma**2)
        log = np.log1p(-shrunk).sum(1) / 2 - (len(y) - 1) * np.log(sigma[:, 0])
        log -= (y @ y - shrunk @ (y @ U) ** 2) / (2 * sigma[:, 0] ** 2)
        log += np.log(prior @ (pi ** chosen.sum() * (1 - pi) ** (~chosen).sum()))
        masses.append(special.logsumexp(log))
        means.append(special.softmax(log) @ (sd**2 * d / (sd**2 * d**2 + sigma**2)) * (y @ U) @ Vt)
    return special.softmax(masses) @ subsets, special.softmax(masses) @ means


@pytest.fixture(scope="module")
def fitted():
    data, X = study()
    X.iloc[2, 3], X["same"] = np.nan, 1
    data.loc[5, "y"] = np.nan
    model = markers("y ~ 1", data[:36].sample(frac=1, random_state=1), X, id="id")
    centred = (X - X.mean()).fillna(0).to_numpy()[:, :-1]
    seen = data.y.notna() & (data.index < 36)
    exact = enumerate_bayes_c(data.y[seen].to_numpy(), centred[seen])
    return model, jb.sample(model, seed=1, target_ess=5000), X, centred, exact


@pytest.mark.slow
def test_bayes_c_matches_enumeration_with_records_joined_by_id(fitted):
    model, fit, _, centred, (inclusion, means) = fitted
    table, values = model.marker_effects(fit), model.breeding_values(fit)
    assert (abs(table.inclusion - inclusion) < 4 * fit.summary("included").mcse.to_numpy()).all()
    assert (abs(table["mean"] - means) < 4 * table.mcse).all()
    np.testing.assert_allclose(values.ebv, centred @ table["mean"], atol=1e-9)
    missing = fit.summary("y_missing").iloc[0]
    assert abs(missing["mean"] - fit.draws["beta"].mean() - values.ebv["a5"]) < 4 * missing.mcse
    assert "effect" not in fit.draws
    for remark in "1 missing genotypes", "1 markers have one value", "5 individuals have no record":
        assert remark in repr(fit)


def test_new_individuals_are_matched_by_marker_name(fitted):
    model, fit, X, *_ = fitted
    new = model.breeding_values(fit, X.iloc[:4, ::-1])
    np.testing.assert_allclose(new.ebv, model.breeding_values(fit).ebv[:4], atol=1e-9)
    with pytest.raises(jb.InputError, match="lack m2"):
        model.breeding_values(fit, X.drop(columns="m2"))


def test_new_rows_get_their_own_genotypes(fitted):
    model, _, X, centred, _ = fitted
    rows, p = pd.DataFrame({"id": ["a38", "a2"]}), {"effect": np.arange(7.0)}
    for new in rows, (rows, X[::-1]):
        found = density.genomic_values(p, model.data_for(new))
        np.testing.assert_allclose(found, centred[[38, 2]] @ p["effect"])


def test_the_manhattan_plot_shows_each_marker(fitted):
    model, fit, X, *_ = fitted
    placed = jb.Genotypes(X, chromosome=[10] * 4 + [2] * 4, position=[1, 5, 9, 20] * 2)
    ax = markers("y ~ 1", study()[0], placed).plot_manhattan(fit)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["2", "10"]
    heights = ax.collections[1].get_offsets()[:, 1]
    np.testing.assert_allclose(heights, model.marker_effects(fit).inclusion[:4])


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["ridge", "bayes_a"])
def test_nuts_agrees_from_the_log_density_alone(prior):
    model, names = markers("y ~ 1", *study(), prior=prior), ["effect", "h2", "sd_marker"]
    ours, nuts = (
        jb.sample(model, s, seed=1).summary(names) for s in (None, jb.NUTS(target_accept=0.99))
    )
    assert (abs(ours["mean"] - nuts["mean"]) < 4 * np.hypot(ours.mcse, nuts.mcse)).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda X: X[::-1], {}, "ids in another order"),
        (lambda X: X[1:], {"id": "id"}, "not in the genotypes: a0"),
        (lambda X: X.to_numpy(), {"id": "id"}, "no ids to join by"),
        (lambda X: X.T, {}, "markers belong in the columns"),
        (lambda X: pd.concat([X, X[:1]]), {"id": "id"}, "repeats the id a0"),
        (lambda X: X * 0, {}, "No marker varies"),
        (lambda X: X, {"prior": "bayesc"}, "Did you mean 'bayes_c'"),
        (lambda X: X, {"priors": {"pi": (0, 1)}}, "two shapes"),
        (lambda X: X, {"priors": {"marker": HalfT(1), "genomic": HalfT(1)}}, "Choose one"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, options, message):
    data, X = study()
    with pytest.raises(jb.InputError, match=message):
        markers("y ~ 1", data, change(X), **options)
