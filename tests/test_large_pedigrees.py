"""What serves the largest pedigrees, on ones that are small enough for an independent answer."""

import numpy as np
import pytest
from benchmarks.population import model_of, population
from breeding import herd, tabular
from scipy import sparse

import jbayes as jb
from jbayes.inputs import inbreeding
from jbayes.models import mixed
from jbayes.models.core import solving, specification
from jbayes.models.equations import blup, substitution
from jbayes.models.equations.iterative import IterativeBlup


@pytest.mark.parametrize("cost", [1e-9, 4, 1e9])
def test_inbreeding_is_the_tabular_methods_by_rows_or_columns_or_both(cost, monkeypatch):
    monkeypatch.setattr(inbreeding, "_ENTRY_COST", cost)
    monkeypatch.setattr(inbreeding, "_ENTRIES_AT_ONCE", 200)
    monkeypatch.setattr(inbreeding, "_SIRES_AT_ONCE", 64 if cost == 4 else 3)
    table = herd(400)
    found = jb.Pedigree(table).inbreeding[table.id.astype(str)]
    np.testing.assert_allclose(found, tabular(table).diagonal() - 1, atol=1e-13)


def maternal(records, pedigree):
    table = records.assign(dam=pedigree.dam, w=1 + records.id % 3).query("dam > 0")
    return mixed(
        "y0 ~ sex + (1 | id) + (1 | dam) + (1 | dam)",
        table,
        genetic={("id", "dam"): jb.Animal(pedigree)},
        variances={("id", "dam"): [[0.3, -0.1], [-0.1, 0.2]], "dam_pe": 0.1, "residual": 0.6},
        weights="w",
        beta_prior=(3, 0.5),
    )


@pytest.mark.parametrize(
    ("traits", "build"),
    [
        (1, lambda records, pedigree: model_of(records[::2], pedigree, known=True)),
        (
            2,
            lambda records, pedigree: model_of(
                records.assign(herd=records.id % 40), pedigree, "fixed", True
            ),
        ),
        (1, maternal),
    ],
)
def test_iteration_gives_the_factors_blups_and_says_which_pevs_are_approximate(
    traits, build, monkeypatch
):
    monkeypatch.setattr(specification, "_MOST_DENSE_LEVELS", 10)
    model = build(*population(1500, traits))
    factored = jb.exact(model)
    monkeypatch.setattr(solving, "_TOO_MANY_TO_PLAN", 0)
    iterated = jb.exact(model)
    assert isinstance(iterated, IterativeBlup) and "approximate" in repr(iterated)
    for name, law in factored.marginals().items():
        np.testing.assert_allclose(iterated.marginals()[name].mean, law.mean, atol=1e-5)
    np.testing.assert_allclose(
        iterated.summary("beta").sd, factored.summary("beta").sd, rtol=0.2 if traits > 1 else 1e-3
    )

    exact, rough = (model.breeding_values(each) for each in (factored, iterated))
    assert rough.pev_is_approximate.all() and "pev_is_approximate" not in exact
    if build is maternal:
        assert rough.reliability.isna().all()
    else:
        error = (rough.reliability - exact.reliability).abs()
        assert error.mean(skipna=False) < 0.025 and error.max() < 0.12

    weights = np.arange(len(exact) // 1500) + 1.0
    exact, few = (
        model.selection_index(x, list(weights), [3, 700, 1499]) for x in (factored, iterated)
    )
    np.testing.assert_allclose(few, exact, atol=1e-4)
    with pytest.raises(jb.InputError, match="at most 32 candidates"):
        model.probability_top(iterated, 5, weights=list(weights))


@pytest.mark.parametrize("traits", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_preconditioned_hmc_has_the_collapsed_samplers_posterior(traits, monkeypatch):
    tables = population(1000, traits)
    collapsed = model_of(*tables, method="collapsed")
    monkeypatch.setattr(solving, "_TOO_MANY_TO_SAMPLE", 0)
    monkeypatch.setattr(solving, "_MANY_RELATED", 0)
    model = model_of(*tables)
    fit, wanted = (jb.sample(each, seed=1) for each in (model, collapsed))
    assert fit.info["sampler"] == "Preconditioned HMC" and fit.converged
    names = ["beta", "sd_id", "sd_herd", "sigma", "h2", "u_herd", "u_id"]
    ours, theirs = fit.summary(names), wanted.summary(names)
    z = (ours["mean"] - theirs["mean"]) / np.hypot(ours.mcse, theirs.mcse)
    assert z.abs().max() < 5 and abs((ours.sd / theirs.sd).mean() - 1) < 0.01
    for name in ("sd_id", "sigma"):
        low, high = np.quantile(wanted.draws[name], [0.05, 0.95], axis=(0, 1))
        shares = ((fit.draws[name] < low) | (fit.draws[name] > high)).mean((0, 1))
        assert np.abs(shares - 0.1).max() < 4 * (0.09 * 2 / 1000) ** 0.5

    # A run that an earlier release stored goes on with its own sampler.
    if traits == 1:
        assert model.as_stored({"sampler": "Interweaved"}).method == "gibbs"


@pytest.mark.slow
def test_gibbs_has_the_collapsed_samplers_posterior_of_genetic_slopes():
    rng, pedigree = np.random.default_rng(4), herd(60)
    effects = (
        np.linalg.cholesky(tabular(pedigree)) @ rng.normal(size=(60, 2)) @ [[1, 0.4], [0, 0.6]]
    )
    animal, x = np.arange(300) % 60, rng.normal(1, 1, 300)
    y = effects[animal, 0] + effects[animal, 1] * x + rng.normal(size=300)
    given = "y ~ x + (x | id)", {"id": animal + 1, "x": x, "y": y}
    gibbs, collapsed = (
        jb.sample(mixed(*given, genetic={"id": jb.Animal(pedigree)}, method=each), seed=1).summary()
        for each in ("gibbs", "collapsed")
    )
    z = (gibbs["mean"] - collapsed["mean"]) / np.hypot(gibbs.mcse, collapsed.mcse)
    assert z.abs().max() < 4.5 and abs((gibbs.sd / collapsed.sd).mean() - 1) < 0.02


@pytest.mark.parametrize("traits", [1, 2])
def test_many_variances_at_once_are_those_of_a_solution_each(traits, monkeypatch):
    monkeypatch.setattr(substitution, "_SPARSE_COLUMN", 10)
    posterior = jb.exact(model_of(*population(1000, traits), "fixed", known=True))
    rows = {
        "u_id": sparse.random_array(
            (200, 1000 * traits), density=0.003, random_state=1, format="csr"
        )
    }
    found = posterior.joint(rows)[1], posterior.combination(rows).sd ** 2
    assert 20 < posterior._substitution._core.sum() < 800 * traits
    monkeypatch.setattr(blup, "_SOLVES_AT_ONCE", 200)
    expected = posterior.joint(rows)[1]
    np.testing.assert_allclose(found[0], expected, atol=1e-12)
    np.testing.assert_allclose(found[1], expected.diagonal(), atol=1e-12)
