import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from breeding import herd, reference, tabular, within_error
from invariance import LIMIT, bounded, largest_z
from scipy import stats

import jbayes as jb
from jbayes.cli import main
from jbayes.models import mixed
from jbayes.models.core import density
from jbayes.models.equations import collapsed, interweaved
from jbayes.models.equations.marginal import Marginal
from jbayes.models.equations.proposals import Scales
from jbayes.numerics.metric import Dense
from jbayes.priors import HalfT, InverseGamma
from jbayes.samplers.protocol import Clock

PEDIGREE = herd(40)
A = tabular(PEDIGREE)


def small_model(method, formula="y ~ x + (1 | id) + (x | pen)", relatives=None, **options):
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"id": rng.integers(5, 15, 16), "pen": np.arange(16) % 4})
    data = data.assign(x=rng.normal(1, 1, 16), z=rng.normal(size=16), y=rng.normal(size=16))
    priors = {"pen": InverseGamma(4, 2), "residual": InverseGamma(3, 3)}
    return mixed(
        formula,
        data,
        genetic={"id": relatives or jb.Animal(PEDIGREE[:14])},
        priors=priors | {"id": options.pop("id_prior", HalfT(1, 6))},
        beta_prior=([0.5, -1], [1, 0.5]),
        lkj=2,
        method=method,
        **options,
    )


def gibbs_z(model, blocks):
    data = jax.tree.map(jnp.asarray, model.data)

    def transition(key, p, y):
        for index, block in enumerate(blocks):
            p = p | block.update(jax.random.fold_in(key, index), p, data | y)
        return p

    def statistics(p, y):
        standard = [
            t.squares(p).diagonal() / p[t.sd] ** 2 / t.structure.size for t in data["terms"]
        ]
        misfit = density.log_likelihood(p, data | y).mean() + jnp.log(p["sigma"]) + 1
        return bounded(*p.values(), *standard, misfit, p["beta"][0] * p["u_id"].mean())

    return largest_z(
        lambda key: model.sample_prior(key, data),
        lambda key, p: model.simulate(key, p, data),
        transition,
        statistics,
    )


def test_the_interweaved_sampler_keeps_the_joint_distribution():
    model = small_model("gibbs")
    assert gibbs_z(model, model.sampler.blocks) < LIMIT


@pytest.mark.slow
def test_so_it_does_with_a_matrix_and_three_slopes():
    relatives = jb.Animal(matrix=A[:14, :14], ids=range(1, 15))
    model = small_model("gibbs", "y ~ x + (1 | id) + (x + z | pen)", relatives)
    assert gibbs_z(model, model.sampler.blocks) < LIMIT


@pytest.mark.slow
def test_so_it_does_with_priors_on_centred_slopes():
    model = small_model("gibbs", centre=True)
    assert gibbs_z(model, model.sampler.blocks) < LIMIT


def test_rescaling_that_ignores_the_prior_fails_that_test():
    def wrong(key, p, data):
        flat = [t.replace(priors=(HalfT(1e3),) * t.width) for t in data["terms"]]
        return interweaved.rescale(key, p, data | {"terms": flat})

    model = small_model("gibbs")
    assert gibbs_z(model, [model.sampler.blocks[-1].replace(update=wrong)]) > 2 * LIMIT


def collapsed_z(monkeypatch):
    """With proposals and an approximate likelihood that have nothing to do with the posterior."""
    monkeypatch.setattr(collapsed, "_WORTH_SCREENING", 0)
    model = small_model("collapsed")
    target, rng = jax.tree.map(jnp.asarray, model.target()), np.random.default_rng(0)
    sampler, tuning = model.sampler.prepare(target), model.sampler.initial_tuning(target)
    mean, scale = np.array([6.0, 6, 6, 0, 7]), np.array([2.5, 2, 2, 1, 2])
    entries = sampler.scales.entries(mean[:, None])[0][:, 0]
    second = tuning.learnt.of_entries.replace(
        mean=entries, metric=Dense.diagonal(0.7 * np.ones(5)), is_fitted=1.0
    )
    second = second.replace(log_volume=np.log(0.7 / scale).sum())
    weights = np.outer([1, 0], rng.exponential(0.01, tuning.learnt.strata.weights.shape[1]))
    learnt = tuning.learnt.replace(
        of_entries=second, strata=tuning.learnt.strata.replace(weights=weights), screens=1.0
    )
    tuning = tuning._replace(mean=mean, metric=Dense.diagonal(scale), learnt=learnt)

    def transition(key, p, y):
        own, (first, second) = target.replace(data=target.data | y), jax.random.split(key)
        state = sampler.init(key, target.space.unconstrain(p, None)[:, None], own)
        marginal = sampler.inner_target(own)
        drawn = marginal.log_density_and_draw(state.position, marginal.noise(first, 1))[1]
        state = state._replace(extra=state.extra.replace(unknowns=drawn, is_drawn=jnp.ones(1)))
        state = sampler.step(second, state, own, tuning, Clock(np.int32(0), jnp.zeros(())))[0]
        return jax.tree.map(lambda x: x[..., 0], sampler.emit(key, state, own))

    return largest_z(
        lambda key: model.sample_prior(key, target.data),
        lambda key, p: model.simulate(key, p, target.data),
        transition,
        lambda p, y: bounded(*p.values(), jnp.mean(p["u_id"] ** 2) / p["sd_id"] ** 2 - 1),
        runs=2000,
    )


def test_the_collapsed_sampler_keeps_the_joint_distribution(monkeypatch):
    assert collapsed_z(monkeypatch) < LIMIT


@pytest.mark.slow
def test_a_proposal_density_without_its_jacobian_fails_that_test(monkeypatch):
    entries = Scales.entries
    monkeypatch.setattr(Scales, "entries", lambda *args: (entries(*args)[0], 0.0))
    assert collapsed_z(monkeypatch) > 2 * LIMIT


def test_the_collapsed_density_and_the_full_one_match_dense_formulas():
    model = small_model("collapsed", "y ~ x + (1 | id) + (x + z | pen)")
    data, space = model.data, model.space.subset(model.sampler.names)
    rows, order = data["rows"], model.coords["id_level"].astype(int) - 1
    theta = np.random.default_rng(0).normal(0, 0.7, (space.size, 4))
    point = np.random.default_rng(1).normal(0, 0.5, model.size)

    # The points are arguments, as in a run. JAX 0.7.2 miscompiles this if they are constants.
    @jax.jit
    def evaluate(data, theta, point):
        named, jacobian = jax.vmap(lambda t: space.constrain(t, data), 1)(theta)
        p = model.constrain(point)
        return (
            Marginal.of(space, data).log_density(theta) - jacobian,
            named,
            p,
            model.log_density(p, data),
        )

    def covariance_and_prior(p):
        a, b, c = p["partial_pen"]
        R = np.eye(3)
        R[np.tril_indices(3, -1)] = a, b, a * b + c * np.sqrt((1 - a * a) * (1 - b * b))
        R, sd = R + np.tril(R, -1).T, p["sd_pen"]
        # LKJ(2) is det(R) / (3π² / 16), and the root is the Jacobian of the partial correlation.
        prior = np.log(np.linalg.det(R) * np.sqrt((1 - a * a) * (1 - b * b)) / (3 * np.pi**2 / 16))
        prior += (stats.invgamma.logpdf(sd**2, 4, scale=2) + np.log(2 * sd)).sum()
        prior += stats.invgamma.logpdf(p["sigma"] ** 2, 3, scale=3) + np.log(2 * p["sigma"])
        return R * np.outer(sd, sd), prior + stats.t.logpdf(p["sd_id"], 6) + np.log(2)

    found, named, p, full = jax.tree.map(np.asarray, evaluate(data, theta, point))
    expected, K, (animal, pen), Z = [], A[np.ix_(order, order)], rows.levels, rows.Z[1]
    for one in ({name: value[i] for name, value in named.items()} for i in range(4)):
        sigma, prior = covariance_and_prior(one)
        V = one["sd_id"] ** 2 * K[np.ix_(animal, animal)] + (pen[:, None] == pen) * (
            Z @ sigma @ Z.T
        )
        V += one["sigma"] ** 2 * np.eye(16) + rows.X * [1, 0.25] @ rows.X.T
        expected.append(prior + stats.multivariate_normal.logpdf(data["y"], rows.X @ [0.5, -1], V))
    assert np.ptp(found - expected) < 1e-9
    sigma, total = covariance_and_prior(p)
    mean = rows.X @ p["beta"] + p["u_id"][animal] + (p["u_pen"][pen] * Z).sum(1)
    total += stats.norm.logpdf(data["y"], mean, p["sigma"]).sum()
    total += stats.norm.logpdf(p["beta"], [0.5, -1], [1, 0.5]).sum()
    total += stats.multivariate_normal.logpdf(p["u_id"], cov=p["sd_id"] ** 2 * K)
    assert full == pytest.approx(
        total + stats.multivariate_normal.logpdf(p["u_pen"], cov=sigma).sum()
    )


def animal_records():
    rng = np.random.default_rng(3)
    values, animal = np.linalg.cholesky(A) @ rng.normal(size=40), np.arange(10, 40).repeat(2)
    y = 3 + values[animal] + rng.normal(size=60)
    y[0] = np.nan
    return pd.DataFrame({"id": animal + 1, "y": y})


def quadrature(data):
    """Posterior means and variances under the default priors, on a grid of the two sds."""
    seen = data.dropna()
    y, Z = seen.y.to_numpy(), np.eye(40)[seen.id - 1]
    values, vectors = np.linalg.eigh(Z @ A @ Z.T)
    sd, sigma = (
        x.reshape(-1, 1) for x in np.meshgrid(np.arange(0.01, 4, 0.02), np.arange(0.4, 2.5, 0.02))
    )
    weight, one, turned = 1 / (sd**2 * values + sigma**2), vectors.sum(0), y @ vectors
    information = weight @ one**2
    rest = turned - ((weight @ (one * turned)) / information)[:, None] * one
    log = (np.log(weight).sum(1) - np.log(information) - (weight * rest**2).sum(1)) / 2
    log += stats.t.logpdf(np.hstack([sd, sigma]) / y.std(), 3).sum(1)
    mass, link = np.exp(log - log.max()) / np.exp(log - log.max()).sum(), vectors.T @ Z @ A
    means = sd**2 * (weight * rest) @ link
    explained = weight @ link**2 - ((weight * one) @ link) ** 2 / information[:, None]
    variances = sd**2 * A.diagonal() - sd**4 * explained
    return (
        mass @ (sd**2 / (sd**2 + sigma**2))[:, 0],
        mass @ means,
        mass @ (variances + means**2) - (mass @ means) ** 2,
    )


@pytest.mark.parametrize(
    ("method", "as_matrix"),
    [
        ("collapsed", False),
        ("gibbs", True),
        pytest.param("collapsed", True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_an_animal_model_matches_quadrature_in_any_units(method, as_matrix):
    h2, ebv, pev = quadrature(animal_records())
    relatives = jb.Animal(matrix=A, ids=PEDIGREE.id) if as_matrix else jb.Animal(PEDIGREE)
    for unit in 1, 1e6, 1e-6:
        data = animal_records().assign(y=lambda d, unit=unit: (d.y + 1e6) * unit)
        # A matrix's default prior is scaled by its diagonal, which the quadrature's is not.
        priors = {"id": HalfT(data.y.std(ddof=0))} if as_matrix else {}
        options = {"genetic": {"id": relatives}, "priors": priors, "candidates": [40, 2]}
        model = mixed("y ~ (1 | id)", data, method=method, **options)
        fit = jb.sample(model, seed=1, target_ess=3000)
        share = fit.draws["var_id"] / (fit.draws["var_id"] + fit.draws["var_residual"])
        assert abs(share.mean() - h2) < 4 * fit.summary("h2").mcse.iloc[0]
        assert as_matrix or np.allclose(share, fit.draws["h2"])
        table = model.breeding_values(fit).loc[PEDIGREE.id.astype(str)]
        assert (abs(table.ebv - unit * ebv) < 4.5 * table.mcse).all()
        np.testing.assert_allclose(table.pev / unit**2, pev, rtol=0.13)
        assert within_error(
            fit.summary("y_missing").iloc[0], fit.summary("beta")["mean"].iloc[0] + unit * ebv[10]
        )
    better = (fit.draws["candidates"][..., 1] > fit.draws["candidates"][..., 0]).mean()
    assert model.probability_better(fit, 40, 2) == better
    assert "missing in 1 of 60" in repr(fit)
    assert "A second (1 | id)" in repr(fit)


def test_a_sire_models_heritability_is_four_times_its_share():
    model = mixed("y ~ (1 | id)", animal_records(), genetic={"id": jb.Sire()})
    assert model.derived({"sd_id": 1.0, "sigma": 39**0.5}, model.data)["h2"] == pytest.approx(0.1)


def well_inside(fit, name, value):
    """Between the 10% and 90% points."""
    below = (fit.draws[name] < np.array(value)).mean((0, 1))
    return np.all((below > 0.1) & (below < 0.9))


def test_dyestuff_under_the_bugs_priors_has_the_quadrature_quantiles():
    vague = InverseGamma(0.001, 0.001)
    options = {"priors": {"Batch": vague, "residual": vague}, "beta_prior": (0, 1e5)}
    model = mixed("Yield ~ (1 | Batch)", reference("lme4/dyestuff.csv"), **options)
    fit = jb.sample(model, seed=1, target_ess=20_000)
    for level, quantile in (0.025, 0.0095), (0.5, 1343), (0.975, 10391):
        error = (level * (1 - level) / 20_000) ** 0.5
        assert (fit.draws["var_Batch"] < quantile).mean() == pytest.approx(level, abs=4 * error)


@pytest.mark.slow
def test_published_reml_fits_of_grouped_data():
    published = reference("lme4/published.json")
    fit = jb.sample(mixed("Yield ~ (1 | Batch)", reference("lme4/dyestuff.csv")), seed=1)
    assert well_inside(fit, "sd_Batch", published["dyestuff"]["sd_batch"])
    assert well_inside(fit, "sigma", published["dyestuff"]["sd_residual"])
    assert jb.sample(
        mixed("Yield ~ (1 | Batch)", reference("lme4/dyestuff2.csv")), seed=1
    ).converged
    model = mixed("diameter ~ (1 | plate) + (1 | sample)", reference("lme4/penicillin.csv"))
    fit, reml = jb.sample(model, seed=1), published["penicillin"]
    for name, key in (
        ("sd_plate",) * 2,
        ("sd_sample",) * 2,
        ("sigma", "sd_residual"),
        ("beta", "intercept"),
    ):
        assert well_inside(fit, name, reml[key])
    model = mixed("Reaction ~ Days + (Days | Subject)", reference("lme4/sleepstudy.csv"))
    fit, reml = jb.sample(model, seed=1), published["sleepstudy"]
    assert well_inside(fit, "sd_Subject", [reml["sd_intercept"], reml["sd_days"]])
    for name, key in ("corr_Subject", "corr"), ("sigma", "sd_residual"), ("beta", "fixed"):
        assert well_inside(fit, name, reml[key])


@pytest.mark.slow
@pytest.mark.parametrize("index", range(4))
def test_published_reml_fits_of_gryphon(index):
    formula, reml = list(reference("gryphon/published.json")["models"].items())[index]
    formula = formula.replace("(", "(1 | ").replace("sex", "C(sex)")
    genetic = {"animal": jb.Animal(reference("gryphon/gryphonped.csv"))}
    fit = jb.sample(mixed(formula, reference("gryphon/gryphon.csv"), genetic=genetic), seed=1)
    for name, value in reml["var"].items():
        assert well_inside(fit, f"var_{name}", value)


@pytest.mark.slow
def test_nuts_agrees_from_the_log_density_alone():
    # NUTS cannot reach the neck of the funnel that a half-t prior makes.
    model = small_model("collapsed", id_prior=InverseGamma(4, 2))
    ours, nuts = (
        jb.sample(model, s, seed=1).summary(["beta", "sd_id"])
        for s in (None, jb.NUTS(target_accept=0.95))
    )
    assert (abs(ours["mean"] - nuts["mean"]) < 4 * np.hypot(ours.mcse, nuts.mcse)).all()


def test_the_command_fits_an_animal_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    animal_records().to_csv("records.csv", index=False)
    PEDIGREE[::-1].replace(0, None).to_csv("pedigree.csv", sep=";", index=False)
    command = ["fit", "records.csv", "y ~ (1 | id)", "--pedigree", "pedigree.csv", "--seed", "1"]
    assert main([*command, "--breeding-values", "ebv.csv"]) == 0
    assert "h2 = var_id / (var_id + var_residual)" in capsys.readouterr().out
    table = pd.read_csv("ebv.csv", index_col="id").sort_index()
    assert (abs(table.ebv - quadrature(animal_records())[1]) < 4.5 * table.mcse).all()
    for extra, message in [
        (["--prior", "flat"], "--prior flat is for a linear regression"),
        (["--sire", "id"], "are dams in the pedigree"),
        (["--summary", "pedigree.csv"], "different files"),
    ]:
        assert main([*command, *extra]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("method", ["collapsed", "gibbs"])
def test_sampling_with_known_variances_and_mean_matches_blup(method):
    known = {"variances": {"id": 1, "residual": 2}, "mean": 3, "method": method}
    model = mixed("y ~ (1 | id)", animal_records(), genetic={"id": jb.Animal(PEDIGREE)}, **known)
    table, exact = jb.sample(model, seed=1).summary(), jb.exact(model).summary()
    assert (abs(table["mean"] - exact["mean"]) < 4.5 * table.mcse).all()
    np.testing.assert_allclose(table.sd, exact.sd, rtol=0.1)
