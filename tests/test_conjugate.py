"""Conjugate models, against worked values, SciPy and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import jbayes as jb
from jbayes import conjugate
from jbayes.conjugate import laws

KEY = jax.random.key(0)
Y = np.array([1.2, 0.4, 2.5, 1.9])


def test_haemophilia():
    healthy, belief = {"carrier": 0.5, "clear": 1}, conjugate.discrete({"clear": 1, "carrier": 1})
    prior = belief
    for sons in (1, 2, 3):
        belief = belief.update(healthy)
        assert belief.posterior["carrier"] == pytest.approx(1 / (1 + 2**sons))
    at_once = prior.update([[1] * 3, [0.5] * 3])
    assert at_once.posterior["carrier"] == pytest.approx(1 / 9)
    assert np.exp(belief.log_evidence) == pytest.approx(9 / 16)
    assert belief.predictive(healthy) == pytest.approx(17 / 18)
    assert belief.credible_set(0.8) == ["clear"] and belief.credible_set() == ["clear", "carrier"]
    assert belief.update({"carrier": 0.5, "clear": 0}).posterior["carrier"] == 1
    remote = prior.update([[1] * 5000, [0.5] * 5000]).log_probabilities[1]
    assert remote == pytest.approx(-5000 * np.log(2))
    slope = jax.jit(
        jax.grad(lambda p: conjugate.discrete([p, 1 - p]).update([0.25, 1]).posterior[0])
    )
    assert slope(0.5) == pytest.approx(0.64)


@pytest.mark.parametrize(("n", "expected"), [(2, (7, 3)), (5, (16, 6)), (10, (31, 11))])
def test_the_poisson_rate_grows_by_n(n, expected):
    law = conjugate.poisson([3] * n, shape=1, rate=1).posterior
    assert (law.shape, law.rate) == expected
    with pytest.raises(TypeError):
        conjugate.poisson([3], 1, 1, 1)


@pytest.mark.slow
def test_beta_binomial_by_formula_composition_and_gibbs():
    belief = conjugate.binomial(a=30, b=10)
    law = belief.predictive(5)
    assert (law.mean, law.variance) == pytest.approx((3.75, 1.028963))
    blocks = {
        "y": lambda key, p, _: (jb.random.uniform(key, 5) < p["theta"]).sum(),
        "theta": lambda key, p, _: belief.update(p["y"], 5).posterior.sample(key),
    }
    model = jb.Model(None, {"theta": jb.interval(0, 1), "y": jb.integer(low=0, high=5)})
    gibbs = jb.sample(model, jb.Gibbs(blocks), seed=1, chains=100, draws=1000).draws["y"]
    for draws in (gibbs, np.asarray(law.sample(KEY, (100_000,)))):
        assert (draws.mean(), draws.var()) == pytest.approx((3.75, 1.028963), abs=0.02)  # 5 errors


def array(*values):
    return map(np.asarray, map(float, values))


@pytest.mark.parametrize(
    ("law", "theirs"),
    [
        (laws.Normal(*array(1, 2)), stats.norm(1, 2)),
        (laws.TruncatedNormal(*array(0, 1, 9, 1e6)), stats.truncnorm(9, 1e6)),
        (laws.StudentT(*array(3, 1, 5**0.5)), stats.t(3, 1, 5**0.5)),
        (laws.Gamma(*array(0.3, 2)), stats.gamma(0.3, scale=0.5)),
        (laws.InverseGamma(*array(4, 2)), stats.invgamma(4, scale=2)),
        (laws.Beta(*array(2e6, 3e6)), stats.beta(2e6, 3e6)),
        (laws.Lomax(*array(4, 2)), stats.lomax(4, scale=2)),
        (laws.NegativeBinomial(*array(7, 0.25)), stats.nbinom(7, 0.2)),
        (laws.BetaBinomial(*array(30, 2.5), 40), stats.betabinom(40, 30, 2.5)),
    ],
)
def test_laws_match_scipy(law, theirs):
    levels = np.array([0.001, 0.3, 0.5, 0.975])
    points, discrete = theirs.ppf(levels), hasattr(theirs, "pmf")

    @jax.jit
    def everything(law):
        return law.quantile(levels), law.cdf(points), law.log_pdf(points), law.moments()

    logs = theirs.logpmf(points) if discrete else theirs.logpdf(points)
    expected = points, theirs.cdf(points), logs, theirs.stats()
    for found, wanted in zip(everything(law), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-7)
    draws = np.asarray(jax.jit(lambda: law.sample(KEY, (20_000,)))())
    shares = (draws[:, None] <= points).mean(0)
    assert (
        np.abs(shares - expected[1]) <= 4 * np.sqrt(expected[1] * (1 - expected[1]) / 20_000)
    ).all()


def test_moments_of_t_that_do_not_exist():
    law = laws.StudentT(np.array([3.0, 2, 1]), 0.0, 5**0.5)
    np.testing.assert_allclose(law.moments(), [[0, 0, np.nan], [15, np.nan, np.nan]])


# A model of its data, the prior's density, the density of one observation, the data and a range.
CASES = {
    "normal": (
        lambda y: conjugate.normal_mean(y, sigma=1.5, mean=-1, sd=2),
        stats.norm(-1, 2).pdf,
        lambda y, mu: stats.norm.pdf(y, mu, 1.5),
        Y,
        (-9, 9),
    ),
    "uniform": (
        lambda y: conjugate.normal_mean(y, sigma=1.5, low=2, high=5),
        stats.uniform(2, 3).pdf,
        lambda y, mu: stats.norm.pdf(y, mu, 1.5),
        Y,
        (2, 5),
    ),
    "poisson": (
        lambda y: conjugate.poisson(y, shape=2, rate=0.5),
        stats.gamma(2, scale=2).pdf,
        stats.poisson.pmf,
        np.array([3.0, 0, 5, 2]),
        (0, 30),
    ),
    "exponential": (
        lambda y: conjugate.exponential(y, shape=3, rate=2),
        stats.gamma(3, scale=0.5).pdf,
        lambda y, rate: stats.expon.pdf(y, scale=1 / rate),
        Y,
        (0, 12),
    ),
    "mixture": (
        lambda y: conjugate.mixture(
            [conjugate.binomial(a=2, b=8), conjugate.binomial(a=9, b=2)], [3, 1]
        ).update(y),
        lambda p: 0.75 * stats.beta.pdf(p, 2, 8) + 0.25 * stats.beta.pdf(p, 9, 2),
        stats.bernoulli.pmf,
        np.array([1.0, 1, 0, 1]),
        (0, 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_quadrature_in_sequence_and_under_jit_and_vmap(name):
    build, prior, density, y, (low, high) = CASES[name]

    def integral(function, upto=high):
        def integrand(x):
            return function(x) * prior(x) * density(y[:, None], x).prod(0)

        return integrate.fixed_quad(integrand, low, upto, n=300)[0]

    def results(y):
        belief = build(y[:1]).update(y[1:])
        future = belief.predictive().pdf(1.0)
        return belief.log_evidence, belief.posterior.mean, future, belief.interval(0.9)[1]

    evidence = integral(lambda x: 1)
    for logs, mean, future, end in np.transpose(jax.jit(jax.vmap(results))(np.array([y, y[::-1]]))):
        assert logs == pytest.approx(np.log(evidence))
        assert mean == pytest.approx(integral(lambda x: x) / evidence)
        assert future == pytest.approx(integral(lambda x: density(1.0, x)) / evidence)
        assert integral(lambda x: 1, end) / evidence == pytest.approx(0.95)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda h: conjugate.binomial(7, 20, a=h, b=2 * h),
        lambda h: conjugate.poisson([3, 1], [1, 2.5], shape=h, rate=h),
        lambda h: conjugate.normal(Y, mean=h, count=h, shape=h, rate=h),
        lambda h: conjugate.normal_mean(Y, sigma=h, low=h, high=9),
    ],
)
def test_gradients_in_the_hyperparameters(build):
    def results(h):
        belief = build(h)
        return jnp.r_[belief.log_evidence, belief.posterior.sd, belief.interval()].sum()

    function = jax.jit(jax.value_and_grad(results))
    expected = (function(1.5 + 1e-5)[0] - function(1.5 - 1e-5)[0]) / 2e-5
    assert function(1.5)[1] == pytest.approx(float(expected), rel=1e-5)


def test_a_censored_time_contributes_its_survival():
    belief = conjugate.exponential([2.0, 3.0], [True, False], shape=3, rate=2)
    prior = conjugate.exponential(shape=3, rate=2).predictive()
    later = conjugate.exponential(2.0, shape=3, rate=2).predictive()
    assert (belief.shape, belief.rate) == (4, 7)
    assert np.exp(belief.log_evidence) == pytest.approx(prior.pdf(2.0) * later.survival(3.0))
    assert later.survival(3.0) == pytest.approx(np.exp(-integrate.quad(later.hazard, 0, 3)[0]))


def test_unknown_variance_matches_the_linear_model():
    prior = jb.priors.ConjugateNormal(mean=1, scale=0.5, precision=(3, 2))
    posterior = jb.exact(jb.models.linear("y ~ 1", {"y": Y}, prior=prior))
    belief = conjugate.normal(Y[:3], mean=1, count=4, shape=3, rate=2).update(Y[3])
    ours, theirs = belief.summary(), posterior.summary()
    assert belief.log_evidence == pytest.approx(posterior.log_evidence)
    np.testing.assert_allclose(ours.loc["mu"], theirs.iloc[0])
    np.testing.assert_allclose(ours.iloc[1, 2:], theirs.iloc[1, 2:] ** 2)
    np.testing.assert_allclose(belief.predictive().interval(), posterior.predict().iloc[0, [2, 4]])
    classical = stats.t.interval(0.95, 3, Y.mean(), stats.sem(Y))
    np.testing.assert_allclose(conjugate.normal(Y).interval(), classical)
    flat = conjugate.normal_mean(Y, sigma=3).posterior
    assert (flat.mean, flat.sd) == pytest.approx((Y.mean(), 1.5))


def test_the_prior_washes_out():
    def gap(n):
        first, second = (conjugate.binomial(0.3 * n, n, a=a, b=2).posterior for a in (1, 9))
        return abs(first.mean - second.mean) / first.sd, first.variance * n / 0.21

    assert gap(10)[0] > 1 and gap(100_000) == pytest.approx((0.04, 1), abs=0.002)


def test_multivariate_t():
    loc, scale = np.array([1.0, -1, 0]), np.array([[2, 0.6, 0.3], [0.6, 1, -0.2], [0.3, -0.2, 1.5]])
    law, x = conjugate.multivariate_t(5, loc, scale), np.array([0.5, 3, -2])
    joint = stats.multivariate_t(loc, scale, 5).logpdf(x)
    given = stats.multivariate_t(loc[1:], scale[1:, 1:], 5).logpdf(x[1:])

    @jax.jit
    def logs(law):
        conditional = law.conditional([1, 2], x[1:]).marginal(0)
        return law.log_pdf(x), law.marginal([1, 2]).log_pdf(x[1:]), conditional.log_pdf(x[0])

    np.testing.assert_allclose(logs(law), [joint, given, joint - given])
    draws = np.asarray(jax.jit(lambda: law.sample(KEY, (5000,)))()) @ [1, -1, 2]
    assert stats.kstest(draws, jax.jit(law.combination([1, -1, 2]).cdf)).pvalue > 0.001
    np.testing.assert_allclose(law.covariance, scale * 5 / 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conjugate.poisson([1, 2.5], shape=1, rate=1), "2.5 at position 1"),
        (lambda: conjugate.poisson([0], shape=0, rate=0).posterior, "improper"),
        (lambda: conjugate.binomial(7), "larger than trials"),
        (lambda: conjugate.exponential([1, 2], [1, 2], shape=1, rate=1), "True or False"),
        (lambda: conjugate.normal([1, np.nan]), "finite"),
        (lambda: conjugate.normal([0.1] * 3).posterior, "two different"),
        (lambda: conjugate.normal_mean(Y, sigma=1).log_evidence, "improper"),
        (lambda: conjugate.normal_mean(Y, sigma=1, mean=0), "either"),
        (lambda: conjugate.mixture([conjugate.binomial(), conjugate.normal()]), "one kind"),
        (lambda: conjugate.discrete([1, 0]).update([0, 1]), "impossible"),
        (lambda: conjugate.discrete({"a": 1, "b": 1}).update({"a": 1}), "each of a, b"),
        (lambda: conjugate.multivariate_t(3, [0, 0], [[1, 2], [2, 1]]), "positive definite"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(jb.InputError, match=message):
        call()


def test_labels_and_masks_are_not_dropped():
    belief = conjugate.discrete(pd.Series({"a": 1, "b": 1})).update(pd.Series({"b": 0.9, "a": 0.1}))
    assert belief.posterior["a"] == pytest.approx(0.1)
    with pytest.raises(jb.InputError, match="position 3"):
        conjugate.normal(np.ma.masked_equal([1.0, 2, 3, -999], -999))


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.uint64, float])
def test_many_counts_of_any_type(kind):
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 256, 600_000)
    counts = rng.binomial(trials, 0.9)
    # The evidence is likelihood × prior / posterior, at any value of the parameter.
    for given in trials.astype(kind), 255:
        belief = conjugate.binomial(counts.astype(kind), given)
        law = stats.beta(1 + counts.sum(), 1 + (given - counts).sum())
        likelihood = stats.binom.logpmf(counts, np.asarray(given, int), law.mean()).sum()
        assert belief.log_evidence == pytest.approx(likelihood - law.logpdf(law.mean()), abs=1e-4)
        belief = conjugate.poisson(counts.astype(kind), given, shape=1, rate=1)
        law = stats.gamma(1 + counts.sum(), scale=1 / (1 + (given + 0.0 * counts).sum()))
        likelihood = stats.poisson.logpmf(counts, given * law.mean()).sum() - law.mean()
        assert belief.log_evidence == pytest.approx(likelihood - law.logpdf(law.mean()), abs=1e-4)
        assert law.cdf(belief.interval(0.998)) == pytest.approx([0.001, 0.999], abs=1e-6)


def test_one_bad_entry_among_many_is_named():
    for kind, wrong in (int, -1), (float, 0.5), (float, np.nan), (float, np.inf):
        counts = np.arange(1000, dtype=kind)
        counts[321] = wrong
        with pytest.raises(jb.InputError, match=f"is {wrong} at position 321"):
            conjugate.poisson(counts, shape=1, rate=1)
    with pytest.raises(jb.InputError, match="position 1"):
        conjugate.exponential([1, 2, 3], [0, 0.5, 1], shape=1, rate=1)
    with pytest.raises(jb.InputError, match="larger than trials"):
        conjugate.binomial(np.uint8([3, 1]), np.uint8([2, 2]))
    heads = np.array([True, False, True])
    assert conjugate.binomial(heads, heads | True).log_evidence == pytest.approx(np.log(1 / 12))
