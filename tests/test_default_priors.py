"""Default priors leave informative data alone, and keep a posterior proper where data cannot."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from breeding import reference
from scipy import special, stats

import jbayes as jb
from jbayes.models import dose_response, glm, mixed, survival
from jbayes.priors import HalfT, Normal

RNG = np.random.default_rng(1)
ASSAY = pd.DataFrame({"d": [0, *2.0 ** np.arange(-1, 7)], "k": [0, 1, 3, 9, 19, 20, 20, 20, 20]})
ASSAY["n"] = 20


def moments(model, points, name):
    """The mean and sd of a parameter over equally weighted points, with the points' masses."""
    log = jax.jit(jax.vmap(lambda p: model.log_density(p, model.data)))(points)
    mass = special.softmax(np.nan_to_num(log, nan=-np.inf))
    mean = mass @ points[name]
    return mean, np.sqrt(mass @ (points[name] - mean) ** 2)


def grid(*axes):
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))


def lognormal_assay(link):
    dose = np.exp(RNG.normal(0, 2.5, 300))
    law = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}[link]
    return pd.DataFrame(
        {"d": dose, "k": RNG.random(300) < law.cdf(2 * dose.clip(0, 99) - 2), "n": 1}
    )


def binomial(data, link="logit"):
    return lambda **prior: glm("k ~ d", data, link=link, trials="n", **prior)


def steep_counts(family="poisson", **prior):
    d = np.r_[np.linspace(0, 3, 40), 500, 900]
    k = np.random.default_rng(2).poisson(np.exp(2 - 2 * d))
    return glm("k ~ d", {"d": d, "k": k}, family, **prior)


def steep_times(**prior):
    d = np.r_[np.linspace(0, 3, 60), 200, 300]
    time = np.random.default_rng(2).exponential(np.exp(2 * d - 2))
    table = {"d": d, "t": time.clip(0, 20), "s": time < 20}
    return survival("t ~ d", table, "exponential", event=("s", True), **prior)


STRONG = {
    "doubling doses": (binomial(ASSAY), -3, 2),
    **{
        link: (binomial(lognormal_assay(link), link), -2, 2)
        for link in ("logit", "probit", "cloglog")
    },
    "poisson": (steep_counts, 2, -2),
    "survival": (steep_times, -2, 2),
}


@pytest.mark.parametrize("name", STRONG)
def test_a_strong_effect_of_a_skewed_predictor_is_as_under_a_flat_prior(name):
    build, *centre = STRONG[name]
    points = {"beta": centre + grid(np.linspace(-3, 3, 120), np.linspace(-2.5, 2.5, 120))}
    (mean, sd), (flat, flat_sd) = (
        moments(model, points, "beta") for model in (build(), build(beta_prior="flat"))
    )
    assert (abs(mean - flat) < 0.15 * flat_sd).all()
    np.testing.assert_allclose(sd, flat_sd, rtol=0.05)


def steep_grades(**prior):
    rng = np.random.default_rng(2)
    d = np.exp(rng.normal(0, 2.5, 300))
    k = np.digitize(2 * d + rng.normal(size=300), [1, 3])
    return glm("k ~ d", {"d": d, "k": k}, "ordinal", **prior)


@pytest.mark.slow
@pytest.mark.parametrize("build", [steep_grades, partial(steep_counts, "negative_binomial")])
def test_so_it_is_in_families_with_parameters_of_their_own(build):
    models = build(), build(beta_prior="flat")
    own, flat = (jb.sample(model, seed=1, target_ess=8000).summary("beta") for model in models)
    assert (abs(own["mean"] - flat["mean"]) < 0.15 * flat.sd).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_large_variance_between_groups_is_as_under_a_far_wider_prior(family):
    rng, g = np.random.default_rng(1), np.arange(240) % 60
    eta, trials = rng.normal(0, 3, 60)[g], {"trials": "n"} if family == "binomial" else {}
    k = rng.binomial(50, special.expit(eta)) if trials else rng.poisson(np.exp(eta + 3))
    models = (
        glm("k ~ (1 | g)", {"k": k, "g": g, "n": 50}, family, priors=priors, **trials)
        for priors in ({}, {"g": HalfT(1e4), "beta": Normal(0, 1e4)})
    )
    own, wide = (jb.sample(m, seed=1, target_ess=4000).summary(["beta", "sd_g"]) for m in models)
    assert (abs(own["mean"] - wide["mean"]) < 0.3 * wide.sd).all()


@pytest.mark.slow
def test_the_sampler_finds_that_slope():
    fit = jb.sample(binomial(ASSAY)(), seed=1)
    assert fit.draws["beta"][..., 1].mean() == pytest.approx(1.84, abs=0.06)


SEPARATED = {
    "complete": lambda: glm("y ~ x", {"x": np.arange(20.0), "y": np.arange(20) > 9}),
    "tied": lambda: glm("y ~ x", {"x": [1, 2, 3, 3, 4, 5], "y": [0, 0, 0, 1, 1, 1]}, link="probit"),
    "no success": lambda: glm("y ~ x", {"x": np.arange(9.0), "y": np.zeros(9)}, link="cloglog"),
    "empty level": lambda: glm("y ~ f", {"f": list("aaabbb"), "y": [3, 5, 2, 0, 0, 0]}, "poisson"),
    "ordinal": lambda: glm("y ~ x", {"x": np.arange(12.0), "y": np.arange(12) // 4}, "ordinal"),
    "overdispersed": lambda: glm(
        "y ~ f", {"f": list("aaabbb"), "y": [3, 9, 2, 0, 0, 0]}, "negative_binomial"
    ),
    "no event": lambda: survival(
        "t ~ f",
        {"f": list("aaabbb"), "t": [1, 2, 3, 4, 4, 4], "s": [1, 1, 1, 0, 0, 0]},
        event=("s", 1),
    ),
}


@pytest.mark.parametrize("name", SEPARATED)
def test_separated_data_do_not_widen_the_prior(name):
    assert "Student t with 7 df" in (text := SEPARATED[name]().priors["beta"]) and " 5² " in text


@pytest.mark.slow
@pytest.mark.parametrize("name", SEPARATED)
def test_separated_data_converge_to_a_finite_posterior(name):
    fit = jb.sample(SEPARATED[name](), seed=1)
    # The summary withholds an sd where the tails look as heavy as these can.
    mean, sd = fit.draws["beta"].mean((0, 1)), fit.draws["beta"].std((0, 1))
    assert fit.converged and (abs(mean) < 30).all() and (sd < 20).all()


def test_the_default_is_the_multivariate_t_that_it_prints():
    model = glm("y ~ x", {"x": [0.0, 1, 2, 5], "y": [0, 1, 0, 1]})
    X = np.column_stack([np.ones(4), [0, 1, 2, 5]])
    law = stats.multivariate_t([0, 0], 25 * 4 * np.linalg.inv(X.T @ X), df=7)
    p = {"beta": np.array([9.0, -4])}
    prior = model.log_density(p, model.data) - model.log_likelihood(p, model.data).sum()
    assert prior == pytest.approx(law.logpdf(p["beta"]))
    slopes = jb.prior_predictive(model, 50_000, seed=1).draws["beta"][0, :, 1]
    assert stats.kstest(slopes / law.shape[1, 1] ** 0.5, stats.t(7).cdf).pvalue > 0.001


def curve(model, mu, sigma, m1):
    """Posterior means and sds of mu, sigma, m1 and the LD99, on a grid between those limits."""
    cube = grid(np.linspace(*mu, 60), np.geomspace(*sigma, 50), np.geomspace(*m1, 50))
    points = dict(zip(("mu", "sigma", "m1"), cube.T, strict=True))
    log = jax.jit(jax.vmap(lambda p: model.log_density(p, model.data)))(points)
    mass = special.softmax(log + np.log(cube[:, 1:]).sum(1))
    cube = np.c_[cube, cube[:, 0] + cube[:, 1] * special.logit(0.99 ** (1 / cube[:, 2]))]
    return mass @ cube, np.sqrt(mass @ (cube - mass @ cube) ** 2)


@pytest.mark.parametrize("rows", [[(0, 0, 60)], [(0, 0, 60), (9, 60, 60), (1, 0, 0)]])
def test_groups_that_say_nothing_leave_the_beetles_as_they_are(rows):
    beetles = pd.DataFrame(jb.datasets.beetles())
    assert dose_response(beetles).priors["sigma²"] == "InverseGamma(shape 2.000004, scale 0.001)"
    model = dose_response(pd.concat([pd.DataFrame(rows, columns=beetles.columns), beetles]))
    mean, _ = curve(model, (1.72, 1.86), (0.007, 0.09), (0.08, 4))
    assert mean[1] == pytest.approx(0.018964, rel=0.01) and mean[3] == pytest.approx(1.88, abs=0.01)


@pytest.mark.parametrize("m1", [0.25, 1, 2])
@pytest.mark.parametrize("dose", [np.linspace(-40, 40, 41), [-90, *np.linspace(-8, 4, 9)]])
def test_a_well_measured_curve_is_as_under_vague_priors(dose, m1):
    killed = np.random.default_rng(1).binomial(1000, special.expit(dose) ** m1)
    vague = {"mu_prior": (0, 1e4), "variance_prior": (1e-3, 1e-6), "m1_prior": (1e-3, 1e-3)}
    (mean, _), (wide, sd) = (
        curve(dose_response(dose, killed, 1000, **priors), (-2, 1.5), (0.6, 1.6), (m1 / 3, m1 * 4))
        for priors in ({}, vague)
    )
    assert (abs(mean - wide) < 0.3 * sd).all()


def test_the_levels_of_a_factor_share_one_scale():
    table = pd.DataFrame(
        {"sex": np.where(np.arange(200) % 11, "F", "M"), "nest": np.arange(200) % 10}
    )
    table = table.assign(x=RNG.normal(size=200), y=RNG.normal(size=200))
    for term in "0 + sex | nest", "0 + sex || nest", "sex | nest", "0 + sex:x | nest":
        priors = mixed(f"y ~ sex + ({term})", table).priors
        scales = [text for name, text in priors.items() if "sd_nest" in name]
        assert len(scales) == 2 and scales[0] == scales[1]


def sleep(shift=0, unit=1, **options):
    table = reference("lme4/sleepstudy.csv").assign(t=lambda d: unit * d.Days + shift)
    return mixed("Reaction ~ t + (t | Subject)", table, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shift", "unit", "method"),
    [
        (2000, 1, "collapsed"),
        (20, 1, "collapsed"),
        (1.7e9, 86_400, "collapsed"),
        (2000, 1, "gibbs"),
    ],
)
def test_a_random_slope_is_the_same_from_any_origin_and_is_reported_for_the_users(
    shift, unit, method
):
    fit = jb.sample(sleep(shift, unit, method=method), seed=1, target_ess=3000)
    (first, slope), corr = np.moveaxis(fit.draws["sd_Subject"], -1, 0), fit.draws["corr_Subject"]
    assert unit * slope.mean() == pytest.approx(6.4, abs=0.2)
    # Back on day 0, REML has the sd 24.7, and subject 308's line is 253.7 + 19.7 × day.
    at_zero = np.sqrt(first**2 + 2 * shift * corr * first * slope + (shift * slope) ** 2)
    assert np.median(at_zero) == pytest.approx(24.7, abs=0.7 * at_zero.std())
    line = (fit.draws["beta"] + fit.draws["u_Subject"][:, :, 0]).mean((0, 1))
    assert (line @ [1, shift], unit * line[1]) == pytest.approx((253.7, 19.7), abs=1.5)
    new = fit.predict({"t": [shift + 9 * unit] * 2, "Subject": [308, 1]}).draws["y"]
    assert new.mean((0, 1)) == pytest.approx([253.7 + 9 * 19.7, 251.4 + 9 * 10.47], abs=6)
    assert 65 < new[..., 1].std() < 85


@pytest.mark.slow
def test_a_marker_model_reports_several_slopes_for_the_users_columns():
    rng, g = np.random.default_rng(1), np.arange(900) % 60
    x, f = rng.normal(50, 1, 900), rng.choice(["a", "b"], 900)
    u = rng.normal(0, [1, 2, 0.5], (60, 3))[g]
    y = u[:, 0] + u[:, 1] * (f == "b") + u[:, 2] * (x - 50) + rng.normal(0, 0.5, 900)
    table, genotypes = {"x": x, "f": f, "g": g, "y": y}, rng.binomial(2, 0.3, (900, 5))
    fit = jb.sample(
        jb.models.markers("y ~ x + f + (f + x | g)", table, genotypes, prior="ridge"), seed=1
    )
    found = fit.summary(["sd_g", "corr_g"])["mean"]
    assert list(found[:3]) == pytest.approx([25, 2, 0.5], rel=0.25)
    assert found["corr_g[Intercept & x]"] < -0.99


def test_given_priors_for_a_remote_intercept_must_say_where_they_hold():
    priors = {"Subject": [HalfT(50), HalfT(20)]}
    assert "sd_Subject" in sleep(priors=priors).params
    assert "sd_Subject" in sleep(2000, priors=priors, centre=False).params
    assert sleep(2000, priors=priors, centre=True).priors["centred_sd_Subject[t]"] == str(HalfT(20))
    with pytest.raises(jb.InputError, match=r"t is far from 0.* centre=True"):
        sleep(2000, priors=priors)


@pytest.mark.slow
def test_mixed_and_marker_estimates_are_as_under_far_wider_priors():
    rng, g = np.random.default_rng(1), np.arange(600) % 60
    x, genotypes = np.exp(rng.normal(3, 1, 600)), rng.binomial(2, 0.2, (600, 50))
    y = 50 * x + rng.normal(0, 9, 60)[g] + rng.normal(0, 20, 60)[g] * x + rng.normal(size=600)
    table = {"x": x, "g": g, "y": y, "z": 5 * genotypes[:, :9].sum(1) + rng.normal(size=600)}
    wide = HalfT(1e6)
    pairs = [
        [
            mixed("y ~ x + (x | g)", table, centre=True, priors=priors)
            for priors in ({}, {"g": wide, "residual": wide})
        ],
        [
            jb.models.markers("z ~ 1", table, genotypes, prior="ridge", priors=priors)
            for priors in ({}, {"genomic": wide, "residual": wide})
        ],
    ]
    for models, name in zip(pairs, ("sd_g", "sd_marker"), strict=True):
        own, other = (jb.sample(m, seed=1).summary(["beta", "sigma", name]) for m in models)
        assert (abs(own["mean"] - other["mean"]) < 0.3 * other.sd).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "law"),
    [
        ("poisson", stats.poisson(3)),
        ("poisson", stats.poisson(250)),
        ("poisson", stats.poisson(1e8)),
        ("binomial", stats.binom(10**11, 1e-3)),
    ],
)
def test_predicted_counts_have_the_exact_law_at_any_size(family, law):
    trials = {"trials": "n"} if family == "binomial" else {}
    model = glm("k ~ 1", {"k": [1, 2], "n": 10**11}, family, **trials)
    beta = special.logit(1e-3) if trials else np.log(law.mean())
    with pytest.warns(jb.ConvergenceWarning):
        fit = jb.Fit.from_draws({"beta": np.full((4, 10_000, 1), beta)}, model=model)
        drawn = fit.predict().draws["y"].ravel()
    spread = law.cdf(drawn - 1) + RNG.random(len(drawn)) * law.pmf(drawn)
    assert stats.kstest(spread, "uniform").pvalue > 0.001
    assert (drawn % 2).mean() == pytest.approx(0.5, abs=0.01)
