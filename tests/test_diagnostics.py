import arviz as az
import numpy as np
import pytest
from conftest import ignoring_convergence
from scipy import signal

import jbayes as jb


def chains(count, length, rho, seed=0, shape=()):
    """Stationary AR(1) chains of unit variance."""
    noise = np.random.default_rng(seed).normal(size=(count, length, *shape))
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise, axis=1)


def fit_of(groups=None, **draws):
    with ignoring_convergence():
        return jb.Fit.from_draws(draws, groups=groups)


@pytest.mark.parametrize("size", [(4, 1000), (2, 70_001), (256, 40), (300, 600), (7, 11), (1, 500)])
def test_agrees_with_arviz(size):
    slow = chains(*size, 0.9)
    draws = {
        "slow": slow,
        "antithetic": 1e9 + chains(*size, -0.4, 1),
        "skewed": 1e-9 * np.exp(chains(*size, 0.5, 2)),
        "tied": np.round(2 * slow).astype(int),
        "apart": chains(*size, 0.3, 3) + 0.3 * np.arange(size[0])[:, None] / size[0],
    }
    fit = fit_of(**draws)
    table, hpd = fit.summary(), fit.hpd(0.9)
    for name, x in draws.items():
        wanted = {
            "ess_bulk": az.ess(x, method="bulk"),
            "ess_tail": az.ess(x, method="tail", prob=(0.05, 0.95)),
            "mean": x.mean(),
            "sd": x.std(ddof=1),
            "q2.5": np.quantile(x, 0.025),
            **({"r_hat": az.rhat(x), "mcse": az.mcse(x)} if size[0] > 1 else {}),
        }
        for column, value in wanted.items():
            if not (np.isnan(table[column][name]) and name == "skewed"):
                assert table[column][name] == pytest.approx(float(value), rel=1e-3), (name, column)
        np.testing.assert_allclose(hpd.loc[name], az.hdi(x.ravel() * 1.0, 0.9))


def test_nested_r_hat_is_the_published_statistic():
    from scipy.stats import norm, rankdata

    groups = np.arange(64) % 8
    x = chains(64, 20, 0.7) + 0.1 * groups[:, None]

    def nested(values):
        z = norm.ppf((rankdata(values).reshape(values.shape) - 3 / 8) / (values.size + 1 / 4))
        z = np.stack([z[groups == g].reshape(16, 10) for g in range(8)])
        within = z.mean(2).var(1, ddof=1) + z.var(2, ddof=1).mean(1)
        return np.sqrt(1 + z.mean((1, 2)).var(ddof=1) / within.mean())

    ours = fit_of(groups, x=x).diagnostics()["r_hat_nested"]["x"]
    assert ours == pytest.approx(max(nested(x), nested(abs(x - np.median(x)))), rel=1e-5)
    if hasattr(az, "rhat_nested"):
        assert ours == pytest.approx(az.rhat_nested(x, superchain_ids=groups), rel=1e-5)


@pytest.mark.parametrize(
    ("count", "length", "rho"),
    [(4, 2000, 0.5), (4096, 2, 0.9), (1024, 1, 0), (1024, 100, 0.95), (32, 64, 0)],
)
def test_perfect_draws_converge_however_many_parameters(count, length, rho):
    groups = np.arange(count) % 16
    passed = [
        fit_of(groups, x=chains(count, length, rho, seed, (20,))).converged for seed in range(10)
    ]
    assert all(passed)


GROUPS = np.arange(4096) % 16
FAULTS = {
    "disagree": lambda: (GROUPS, chains(4096, 2, 0.9) + 0.3 * (GROUPS % 2)[:, None]),
    "differ from early": lambda: (GROUPS, chains(4096, 20, 0.99) + 0.99 ** np.arange(20)),
    "separate regions": lambda: (
        GROUPS,
        chains(4096, 64, 0) + 6 * (np.arange(4096) < 160)[:, None],
    ),
    "never moved in": lambda: (GROUPS, chains(4096, 100, 0) * (np.arange(4096) > 0)[:, None]),
    "never moved.": lambda: (None, np.ones((4, 1000))),
    "NaN or infinite": lambda: (None, np.where(chains(4, 1000, 0) > 3, np.nan, 1)),
    "too small": lambda: (None, chains(4, 1000, 0.95)),
    "disagree on x (nested": lambda: (None, chains(4, 1000, 0) * np.array([1, 1, 1, 3])[:, None]),
}


@pytest.mark.parametrize("phrase", FAULTS)
def test_each_fault_is_named(phrase):
    groups, x = FAULTS[phrase]()
    with pytest.warns(jb.ConvergenceWarning):
        fit = jb.Fit.from_draws({"x": x}, groups=groups)
    assert phrase in " ".join(fit.problems) and "NOT CONVERGED" in repr(fit)


def test_a_constant_is_fine_only_if_discrete():
    assert fit_of(k=np.ones((4, 500), int), x=chains(4, 500, 0)).converged
    assert np.isnan(fit_of(x=np.ones((4, 500))).summary()["ess_bulk"]["x"])


def test_moments_that_do_not_exist_are_marked():
    rng, size = np.random.default_rng(0), (4, 5000, 20)
    fit = fit_of(
        ratio=rng.normal(size=size) / rng.normal(size=size),
        one_sided=1 / rng.exponential(size=size),
        t2=rng.standard_t(2, size),
        t6=rng.standard_t(6, size),
        gamma=rng.gamma(0.3, size=size),
        lognormal=rng.lognormal(0, 0.8, size),
        slab=rng.normal(size=size) * np.where(rng.random(size) < 0.01, 1, 1e-3),
    )
    missing = {name: fit.summary(name)[["mean", "sd"]].isna().mean().tolist() for name in fit.draws}
    assert missing["ratio"] == missing["one_sided"] == [1, 1]
    assert missing["t2"][0] == 0 and missing["t2"][1] >= 0.9
    assert missing["t6"] == missing["gamma"] == missing["lognormal"] == missing["slab"] == [0, 0]
    assert "too heavy" in repr(fit)
