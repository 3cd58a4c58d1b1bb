"""`from_pymc`, against PyMC's own density and against closed forms."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from benchmarks.pymc_models import density_error
from conftest import errors_of_moments, ignoring_convergence
from scipy import special, stats

import jbayes as jb

pm, _ = pytest.importorskip("pymc"), pytest.importorskip("bambi")
import pymc_zoo as zoo  # noqa: E402
import pytensor  # noqa: E402
import pytensor.tensor as pt  # noqa: E402
from pymc_zoo import COUNTS, GROUP, X, Y, built  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Data in .* contains missing")


def line():
    """A normal regression through 0 with a known scale, whose posterior is in closed form."""
    x = pm.Data("x", X)
    mean = pm.Deterministic("mean", pm.Normal("b", 0, pm.Data("scale", 2.0)) * x)
    pm.Normal("y", mean, 1, observed=Y)


def posterior_of_slope(x=X, y=Y, scale=2.0):
    precision = x @ x + scale**-2
    return x @ y / precision, precision**-0.5


def fit_at(model, count=2000, **values):
    """A fit whose draws are all the same, so that its predictions have a known law."""
    draws = {name: np.broadcast_to(x, (1, count, *np.shape(x))) * 1.0 for name, x in values.items()}
    with ignoring_convergence():
        return jb.Fit.from_draws(draws, model=model)


def predicted(fit, *args, **options):
    with ignoring_convergence():
        return {name: x[0] for name, x in fit.predict(*args, **options).draws.items()}


@pytest.fixture(scope="module")
def fit():
    return jb.sample(jb.from_pymc(built(line), normalized=True), seed=1)


@pytest.mark.parametrize("define", zoo.PYMC, ids=lambda define: define.__name__)
def test_the_density_is_pymcs_and_its_gradient_is_right(define):
    original = built(define)
    model = jb.from_pymc(original)
    # PyMC takes the logarithms of some constants in float32.
    assert density_error(model, original) < 1e-8

    @jax.jit
    def at(theta, direction):
        value, gradient = jax.value_and_grad(model.log_posterior)(theta)
        return value, gradient @ direction, model.unconstrain(model.constrain(theta))

    theta, direction = np.random.default_rng(1).uniform(-1, 1, (2, model.size))
    (low, *_), (_, slope, back), (high, *_) = (
        at(theta + step * direction, direction) for step in (-1e-6, 0, 1e-6)
    )
    assert slope == pytest.approx(float(high - low) / 2e-6, rel=1e-5)
    np.testing.assert_allclose(back, theta, atol=1e-9)


def test_a_parameter_that_fails_its_check_has_no_density():
    """PyTensor's JAX backend skips checks, which would give a probability of 1.5 a density."""

    def define():
        p = pm.Normal("p")
        pm.Bernoulli("y", p, observed=np.ones(3))
        terms = pytensor.scan(
            lambda y, p: pm.logp(pm.Bernoulli.dist(2 * p), y),
            sequences=[pt.ones(3)],
            non_sequences=[p],
            return_updates=False,
        )
        pm.Potential("in a loop", terms)

    at = jax.jit(jb.from_pymc(built(define)).log_posterior)
    assert at(np.array([0.4])) == pytest.approx(stats.norm.logpdf(0.4) + 3 * np.log(0.4 * 0.8))
    assert at(np.array([0.7])) == -np.inf
    with pm.Model() as plain:
        pm.Bernoulli("y", pm.Normal("p"), observed=np.ones(3))
    assert jb.from_pymc(plain).log_posterior(np.array([1.5])) == -np.inf


def test_far_tails_of_censored_terms():
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pm.Censored("a", pm.Normal.dist(mu), lower=0, upper=None, observed=np.array([0.0, 60]))
        pm.Censored("b", pm.Weibull.dist(2, 1 / mu), lower=None, upper=1, observed=1.0)
    value, slope = jax.jit(jax.value_and_grad(jb.from_pymc(model).log_posterior))(np.array([50.0]))
    tail = stats.norm.logcdf(-50)
    assert value == pytest.approx(tail + stats.norm.logpdf(10) - 2500, rel=1e-10)
    assert slope[0] == pytest.approx(-np.exp(stats.norm.logpdf(50) - tail) + 10 - 100, rel=1e-8)


def test_special_functions():
    from jbayes.model.pymc_bridge.special import erfcx, log_gamma

    x = np.r_[np.logspace(-200, 200, 41), np.linspace(-7.3, 30, 77)]
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(log_gamma)))(x)
    np.testing.assert_allclose(value, special.gammaln(x), rtol=1e-13, atol=1e-13)
    np.testing.assert_allclose(slope, special.digamma(x), rtol=1e-13, atol=1e-13)
    np.testing.assert_allclose(jax.jit(erfcx)(x), special.erfcx(x), rtol=1e-12)
    assert (log_gamma(np.array([0.0, -3, np.inf])) == np.inf).all()


def test_draws_and_what_follows_from_them(fit):
    mean, sd = posterior_of_slope()
    assert errors_of_moments(fit, "b", mean, sd).max() < 4
    np.testing.assert_allclose(fit.draws["mean"], fit.draws["b"][..., None] * X)
    marginal = stats.multivariate_normal(cov=np.eye(12) + 4 * np.outer(X, X))
    assert jb.evidence(fit).value == pytest.approx(marginal.logpdf(Y), abs=0.02)
    deviance = -2 * stats.norm.logpdf(Y, fit.draws["mean"]).sum(-1)
    assert fit.dic().mean_deviance == pytest.approx(deviance.mean())
    held_out = 0
    for row in range(12):
        m, s = posterior_of_slope(np.delete(X, row), np.delete(Y, row))
        held_out += stats.norm.logpdf(Y[row], m * X[row], np.hypot(1, s * X[row]))
    loo = fit.loo()
    assert (getattr(loo, "elpd_loo", None) or loo.elpd) == pytest.approx(held_out, abs=0.1)


def test_new_rows_though_the_shape_came_from_the_observations(fit):
    mean, sd = posterior_of_slope()
    for x in [3.0], [3.0, -1, 0]:
        new = fit.predict({"x": x})
        assert new.draws["y"].shape[2:] == new.draws["mean"].shape[2:] == (len(x),)
        spread = np.hypot(1, sd * np.array(x))
        assert errors_of_moments(new, "y", mean * np.array(x), spread).max() < 4
    density = fit.predictive_density({"x": [3.0, 0.5], "y": [1.0, 2]})
    exact = stats.norm.pdf([1, 2], [3 * mean, mean / 2], np.hypot(1, [3 * sd, sd / 2]))
    assert (abs(density.value - exact) < 4 * density.se).all()
    with pytest.raises(jb.InputError, match="y is absent"):
        fit.predictive_density({"x": [3.0]})
    with pytest.raises(jb.InputError, match="fails for the shapes"):
        fit.predictive_density({"x": [3.0], "y": [1.0, 2]})


def test_other_data_and_many_data_sets(fit):
    datasets = [{"y": Y + X}, {"scale": 0.1}, {"x": X[:5], "y": Y[:5]}]
    fits = jb.sample_many(fit.model, datasets, seed=1, keep=["b"])
    for one, data in zip(fits, datasets, strict=True):
        assert errors_of_moments(one, "b", *posterior_of_slope(**data)).max() < 4
    with pytest.raises(jb.InputError, match="must hold y too"):
        fit.model.with_data({"x": X[:5]})


def test_later_changes_to_the_data_do_not_reach_the_model():
    offset, hidden = X.copy(), pytensor.shared(1.0)
    with pm.Model() as original:
        pm.Normal("y", pm.Normal("b") * pm.Data("x", X) + offset, hidden, observed=Y)
    model = jb.from_pymc(original)
    pm.set_data({"x": 100 * X}, model=original)
    offset += 100
    hidden.set_value(100.0)
    exact = stats.norm.logpdf(1) + stats.norm.logpdf(Y, 2 * X).sum()
    assert model.log_posterior(np.ones(1)) == pytest.approx(exact)
    assert abs(predicted(fit_at(model, b=1))["y"] - 2 * X).max() < 6


def test_another_process_opens_a_fit_and_a_checkpoint(fit, tmp_path):
    """The code of a model is compared by its trace, which must not depend on the process."""
    fit.save(tmp_path / "fit.nc")
    jb.sample(fit.model, seed=1, checkpoint=tmp_path / "run")
    program = f"""
import jbayes as jb, test_pymc as t
model = jb.from_pymc(t.built(t.line))
assert jb.load({str(tmp_path / "fit.nc")!r}, model).predict().draws["y"].shape[2:] == (12,)
assert jb.sample(model, checkpoint={str(tmp_path / "run")!r}).seed == 1
print(t.fingerprints())"""
    root = Path(__file__).parents[1]
    paths = os.pathsep.join(map(str, (root / "tests", root / "scripts", *sys.path)))
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == str(fingerprints()), done.stderr[-2000:]
    with pytest.raises(jb.InputError, match="difference in the data"):
        jb.load(tmp_path / "fit.nc", fit.model.with_data({"y": Y + 1}))


def fingerprints():
    from jbayes.numerics.tracing import fingerprint

    defined = zoo.constrained_vectors, zoo.mixture, zoo.series
    return [fingerprint(jb.from_pymc(built(define)).target()) for define in defined]


def test_transformed_priors_are_sampled_on_the_natural_scale():
    with pm.Model(coords={"kind": [*"abc"]}) as model:
        pm.Categorical("y", pm.Dirichlet("w", np.ones(3), dims="kind"), observed=[0, 0, 0, 1])
        pm.ZeroSumNormal("z", 2, dims="kind")
        pm.Normal("pair", shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1])
        pm.Uniform("inner", 0, pm.Uniform("outer", 0, 1))
        pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.LogNormal.dist(0, 0.3))
        pm.VonMises("angle", 3, 2)
    fit = jb.sample(jb.from_pymc(model), seed=1)
    shares, mean = np.array([4, 2, 1]) / 7, np.pi**-0.5
    with ignoring_convergence():
        more = {"r": fit.draws["factor_corr"][..., 0, 1], "cosine": np.cos(fit.draws["angle"] - 3)}
        more = jb.Fit.from_draws(more)
    cosine = special.i1(2) / special.i0(2)
    for source, name, *moments in (
        (fit, "w", shares, np.sqrt(shares * (1 - shares) / 8)),
        (fit, "z", 0, 2 * np.sqrt(2 / 3)),
        (fit, "pair", np.array([-mean, mean]), np.sqrt(1 - 1 / np.pi)),
        (fit, "inner", 1 / 4, np.sqrt(1 / 9 - 1 / 16)),
        (more, "r", 0, np.sqrt(1 / 5)),
        (more, "cosine", cosine, np.sqrt(1 - cosine / 2 - cosine**2)),
    ):
        assert errors_of_moments(source, name, *moments).max() < 4, name
    assert "w[b]" in fit.summary().index
    with pytest.raises(jb.InputError, match="pair cannot be drawn: its transform, ordered"):
        jb.prior_predictive(fit.model)


def test_predictions_have_pymcs_distributions():
    """Among them those that PyTensor's JAX backend lacks, or draws wrongly."""
    with pm.Model() as model:
        a = pm.HalfNormal("a")
        pm.Categorical("kind", pt.stack([a, 3 * a, 16 * a]) / (20 * a), observed=0)
        pm.Weibull("weibull", a, 2, observed=1.0)
        pm.Truncated("truncated", pm.Gamma.dist(a, 1), lower=1, upper=3, observed=2.0)
        pm.NormalMixture("mixed", [0.2, 0.8], pt.stack([-a, a]), 1, observed=[0.0, 1])
        pm.Censored("censored", pm.Normal.dist(a), lower=None, upper=2, observed=0.0)
    drawn = predicted(fit_at(jb.from_pymc(model), a=2))
    assert stats.chisquare(np.bincount(drawn["kind"]), [100, 300, 1600]).pvalue > 1e-3
    gamma = stats.gamma(2).cdf
    laws = {
        "weibull": stats.weibull_min(2, scale=2).cdf,
        "truncated": lambda x: (gamma(x) - gamma(1)) / (gamma(3) - gamma(1)),
        "mixed": lambda x: 0.2 * special.ndtr(x + 2) + 0.8 * special.ndtr(x - 2),
    }
    for name, cdf in laws.items():
        assert stats.kstest(drawn[name].ravel(), cdf).pvalue > 1e-3, name
    assert stats.binomtest(int((drawn["censored"] == 2).sum()), 2000).pvalue > 1e-3


def test_labels_new_groups_and_the_prior():
    model = jb.from_pymc(built(zoo.regression))
    assert model.dims == {"u": ("group",), "mean": ("row",)}
    assert model.data_dims["y"] == model.data_dims["x"] == ("row",)
    assert list(model.coords["group"]) == [*"abc"] and model.coords["row"][0] == 100
    assert list(model.constants()) == ["x", "g"] and (model.observed()["y"] == Y).all()
    shorter = model.with_data({"x": X[:2], "g": [0, 1], "y": Y[:2]})
    assert "row" not in shorter.coords and (shorter.data["y_data"] == Y[:2]).all()

    fit = fit_at(model, tau=3, u=[10, 20, 30], slope=1, sigma=0.1)
    assert (predicted(fit, {"x": [1, 2], "g": [2, 0]})["mean"] == [31, 12]).all()
    new = {"x": [0], "g": [4], "group": [*"abcde"]}
    assert stats.kstest(predicted(fit, new, redraw="u")["mean"][:, 0] / 3, "norm").pvalue > 1e-3
    for data, message in (
        (new, r"redraw=\['u'\]"),
        ({"x": [1, 2]}, "must hold g"),
        ({"x": [1], "g": [3]}, "Indices count from 0"),
        ({"x": [1], "g": [0.5]}, "whole numbers"),
        ({"x": [1], "g": [0, 1]}, "gives row the lengths"),
        ({"z": [1]}, "Only a pm.Data"),
    ):
        with pytest.raises(jb.InputError, match=message):
            fit.predict(data)

    prior = {name: x[0] for name, x in jb.prior_predictive(model, seed=1).draws.items()}
    assert stats.kstest(prior["u"][:, 1] / prior["tau"], "norm").pvalue > 1e-3
    errors = (prior["y"] - prior["mean"]) / prior["sigma"][:, None]
    assert stats.kstest(errors.ravel(), "norm").pvalue > 1e-3


def test_a_response_that_predicts_another_and_imputed_values():
    with pm.Model() as model:
        first = pm.Normal("first", pm.Normal("a") * pm.Data("x", np.ones(3)), observed=np.zeros(3))
        pm.Normal("second", 10 * first, 0.01, observed=np.array([0, np.nan, 0]))
    fit = fit_at(jb.from_pymc(model), 200, a=5, second_unobserved=[-99])
    drawn = predicted(fit, {"x": [1, 2, 3]})
    np.testing.assert_allclose(drawn["second_observed"], 10 * drawn["first"][:, ::2], atol=0.1)
    given = predicted(fit, {"first": [1, 2, 3]})
    np.testing.assert_allclose(given["second"].mean(0), [10, 20, 30], atol=0.01)
    with ignoring_convergence(), pytest.raises(jb.InputError, match="Choose with var_name"):
        fit.loo()


def test_arviz_gets_the_groups_and_dims():
    fit = fit_at(jb.from_pymc(built(zoo.regression)), 20, tau=1, u=[1, 2, 3], slope=1, sigma=1)
    exported = fit.to_arviz(predictive=True)
    for group in "observed_data", "log_likelihood", "posterior_predictive", "prior_predictive":
        assert exported[group]["y"].dims[-1] == "row" and exported[group]["row"][0] == 100
    assert exported["constant_data"]["x"].dims == ("row",)
    with pm.Model() as improper:
        pm.Normal("y", pm.Flat("a"), observed=Y)
    with pytest.warns(UserWarning, match="prior's groups are left out. PyMC cannot draw a"):
        assert (
            "y"
            in fit_at(jb.from_pymc(improper), 20, a=0).to_arviz(predictive=True)[
                "posterior_predictive"
            ]
        )


def test_a_failed_draw_is_named():
    with pm.Model() as model:
        pm.Poisson("k", pt.exp(pm.Normal("a", 0, 100)), observed=COUNTS)
    with pytest.raises(jb.InputError, match="PyMC could not draw k: lam value too large"):
        jb.prior_predictive(jb.from_pymc(model), seed=1)


def test_a_potential_is_a_likelihood_only_by_name():
    model = jb.from_pymc(built(zoo.potentials))
    fit = fit_at(model, 10, a=0.5, b=2)
    with ignoring_convergence():
        exact = -2 * stats.t.logpdf(Y, 4, 0.5, 2).sum()
        assert fit.dic(var_name="rows").mean_deviance == pytest.approx(exact)
        density = fit.predictive_density({"y": [1.0]}, var_name="rows").value
        assert density == pytest.approx(stats.t.pdf(1, 4, 0.5, 2))
        for call, message in (
            (fit.dic, "Choose with var_name"),
            (lambda: fit.loo(var_name="penalty"), "one number"),
            (fit.predict, "cannot draw z"),
            (lambda: jb.prior_predictive(model), "the Potential rows"),
        ):
            with pytest.raises(jb.InputError, match=message):
                call()


def test_bambi_reports_the_intercept_of_the_plain_predictors():
    formula = zoo.formula("y ~ x + c")
    fit = jb.sample(jb.from_pymc(formula), seed=1)
    assert set(fit.draws) == {"Intercept", "Intercept_centered", "x", "c", "sigma"}
    plain = fit.draws["Intercept"] + fit.draws["x"] * (X[2] + 3) + fit.draws["c"][..., 0]
    ours = jax.vmap(fit.model.log_likelihood, (0, None))(
        {name: x[0] for name, x in fit.draws.items()}, fit.model.data
    )
    np.testing.assert_allclose(ours[:, 2], stats.norm.logpdf(Y[2], plain, fit.draws["sigma"])[0])
    theirs = formula.predict(fit.to_arviz(), data=zoo.TABLE[2:3], inplace=False)
    np.testing.assert_allclose(theirs.posterior["mu"].values[..., 0], plain)
    with pytest.raises(jb.InputError, match="Bambi builds the predictors"):
        fit.predict(zoo.TABLE)


@pytest.mark.parametrize(
    ("text", "family"),
    [("y ~ x + (x | g)", "t"), ("g ~ x + c", "categorical"), ("c ~ x", "cumulative")],
)
def test_bambi_families(text, family):
    formula = zoo.formula(text, family=family)
    model = jb.from_pymc(formula)
    assert density_error(model, formula.backend.model) < 1e-8
    if family == "categorical":
        p = model.constrain(np.arange(model.size) / 10)
        means = (X + 3).mean() * p["x"] + p["c"].sum(0) / 4
        np.testing.assert_allclose(
            model.derived(p, model.data)["Intercept"], p["Intercept_centered"] - means
        )


def test_a_discrete_variable_that_is_summed_out():
    extras = pytest.importorskip("pymc_extras")
    with pm.Model() as model:
        present = pm.Bernoulli("present", pm.Beta("psi", 1, 1), shape=12)
        pm.Poisson("y", 0.5 + 3 * present, observed=COUNTS)
    with pytest.raises(jb.InputError, match=r"pymc_extras.marginalize\(model, \['present'\]\)"):
        jb.from_pymc(model)
    summed = jb.from_pymc(extras.marginalize(model, ["present"]))
    exact = np.log(0.3 * stats.poisson.pmf(COUNTS, 3.5) + 0.7 * stats.poisson.pmf(COUNTS, 0.5))
    np.testing.assert_allclose(jax.jit(summed.log_likelihood)({"psi": 0.3}, summed.data), exact)
    drawn = predicted(fit_at(summed, 300, psi=0.3))["y"]
    assert abs(drawn.mean() - 1.4) < 4 * drawn.std() / 60


class Opaque(pt.Op):
    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0]


REFUSED = {
    "k is a discrete latent": lambda a: pm.Poisson("k", 3),
    "impute missing counts": lambda a: pm.Poisson("k", 3, observed=np.array([1, np.nan])),
    "y uses a minibatch": lambda a: pm.Normal(
        "y", a, observed=pm.Minibatch(Y, batch_size=3), total_size=12
    ),
    "y is a pm.Simulator": lambda a: pm.Simulator("y", lambda rng, a, size: a, a, observed=Y),
    "y uses the operation Opaque, which has no JAX form": lambda a: pm.Normal(
        "y", Opaque()(a), observed=Y
    ),
    "noise uses a random variable": lambda a: pm.Deterministic("noise", a + pm.Normal.dist()),
    "several times|agree in shape": lambda a: pm.Normal("y", a * X, observed=Y[:, None]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pm.Model() as model:
        REFUSED[message](pm.Normal("a"))
    with pytest.raises(jb.InputError, match=message):
        jb.from_pymc(model)


def test_names_that_a_file_could_not_hold():
    coords = {"a": [("x", 1), ("y", 2)], "twice": [0, 0]}
    with pm.Model(coords=coords) as model:
        pm.Normal("square", dims=("a", "a"))
        pm.Normal("y", pm.Normal("b", dims="twice")[GROUP % 2], observed=Y)
    made = jb.from_pymc(model)
    assert made.dims == {"square": ("a", "a_"), "b": ("twice",)}
    assert list(made.coords) == ["a", "a_"] and list(made.coords["a_"]) == ["x:1", "y:2"]
    with pytest.raises(jb.InputError, match=r"takes a pymc\.Model"):
        jb.from_pymc(made)


def test_draws_are_not_used_under_other_labels():
    with pm.Model(coords={"group": ["a", "b"]}) as grouped:
        effect = pm.Normal("effect", dims="group")
        pm.Normal("y", effect[pm.Data("index", [0, 1, 1])], 1, observed=np.zeros(3))
    fit = fit_at(jb.from_pymc(grouped), effect=[0, 100])
    assert predicted(fit, {"index": [1], "group": ["a", "b"]})["y"].min() > 90
    with pytest.raises(jb.InputError, match="new gives group other labels"):
        fit.predict({"index": [0], "group": ["b", "a"]})
