"""Sums of genetic effects, the index, the top k and the trend, against dense normal laws."""

import numpy as np
import pandas as pd
import pytest
from breeding import conditioned, herd, tabular, with_groups
from conftest import ignoring_convergence
from scipy import stats

import jbayes as jb
from jbayes.models import mixed
from jbayes.models.core import combinations, genetic_parts
from jbayes.models.core import model as core
from jbayes.models.equations.iterative import IterativeBlup

SIZE, RNG = 40, np.random.default_rng(5)
PEDIGREE = herd(SIZE)
A, IDS = tabular(PEDIGREE), PEDIGREE.id.astype(str)
TABLE = PEDIGREE[6:36].assign(born=lambda t: 2000 + t.id // 10).reset_index(drop=True)
TABLE[["milk", "fat"]] = RNG.normal(size=(30, 2)) + TABLE.id.to_numpy()[:, None] / 15
Z, ONES = np.eye(SIZE)[TABLE.id - 1], np.ones((30, 1))
G, R = np.array([[1, -0.5], [-0.5, 0.8]]), np.array([[0.6, 0.1], [0.1, 0.9]])
FORMULAS, WEIGHTS = ["milk ~ (1 | id)", "fat ~ (1 | id)"], {"fat": 3, "milk": 1}
COUNTS = pd.DataFrame(RNG.binomial(2, 0.4, (34, 25)), range(5, 39))
W = (COUNTS - COUNTS.mean()).to_numpy()


def two_traits(G=G, R=R):
    """The mean and covariance of u, as (animal, trait) flattened."""
    matrices = (
        np.kron(*pair) for pair in ((ONES, np.eye(2)), (Z, np.eye(2)), (A, G), (np.eye(30), R))
    )
    mean, covariance = conditioned(*matrices, TABLE[["milk", "fat"]].to_numpy().ravel())
    return mean[2:], covariance[2:, 2:]


def model_of_two(**options):
    return mixed(FORMULAS, TABLE, genetic={"id": jb.Animal(PEDIGREE)}, **options)


MEAN, COVARIANCE = two_traits()
INDEX = np.kron(np.eye(SIZE), [1, 3])


@pytest.fixture(scope="module")
def exact():
    return jb.exact(model_of_two(variances={"id": G, "residual": R}))


def test_values_by_trait_and_their_index(exact):
    values = exact.model.breeding_values(exact)
    assert values.index.names == ["id", "trait"] and values.records["7", "fat"] == 1
    assert list(values.ebv.unstack().columns) == ["milk", "fat"]
    np.testing.assert_allclose(values.loc[IDS].ebv, MEAN, atol=1e-10)
    prior = np.kron(A, G)
    expected = 1 - COVARIANCE.diagonal() / prior.diagonal()
    np.testing.assert_allclose(values.loc[IDS].reliability, expected, atol=1e-10)
    table = exact.model.selection_index(exact, WEIGHTS)
    assert list(table["rank"]) == list(range(1, SIZE + 1)) and table.merit.is_monotonic_decreasing
    pev = np.diag(INDEX @ COVARIANCE @ INDEX.T)
    expected = np.c_[INDEX @ MEAN, pev, 1 - pev / np.diag(INDEX @ prior @ INDEX.T)]
    np.testing.assert_allclose(table.loc[IDS, ["merit", "pev", "reliability"]], expected, atol=1e-9)


@pytest.mark.parametrize("source", ["covariance", "equations", "fit"])
def test_the_top_k_has_the_probabilities_of_normal_orthants(exact, source, monkeypatch):
    model, chosen, drawn = exact.model, [37, 38, 39, 40], source == "fit"
    if source == "equations":
        monkeypatch.setattr(combinations, "_LARGEST_COVARIANCE", 0)
    posterior = exact.sample(10_000, seed=1) if drawn else exact
    best = model.probability_top(posterior, 1, chosen, WEIGHTS)
    not_worst = model.selection_index(posterior, WEIGHTS, chosen, top=3).probability_top
    for animal in chosen:
        gaps = INDEX[animal - 1] - INDEX[[other - 1 for other in chosen if other != animal]]
        law = {"cov": gaps @ COVARIANCE @ gaps.T}
        row = best.loc[str(animal)]
        expected = stats.multivariate_normal.cdf(gaps @ MEAN, **law)
        assert abs(row.probability - expected) < 4 * row.mcse < 0.025
        expected = 1 - stats.multivariate_normal.cdf(-gaps @ MEAN, **law)
        assert not_worst[str(animal)] == pytest.approx(expected, abs=0.02)
    assert not_worst.sum() == pytest.approx(3)
    pair = stats.norm.cdf(gaps[0] @ MEAN / law["cov"][0, 0] ** 0.5)
    found = model.probability_better(posterior, 40, 37, weights=WEIGHTS)
    assert found == pytest.approx(pair, abs=0.02 if drawn else 1e-10)


def test_the_trend(exact):
    model, born = (
        exact.model,
        pd.Series(2000 + PEDIGREE.id.to_numpy() // 10, PEDIGREE.id, name="born"),
    )
    means = pd.get_dummies(born).to_numpy(float).T
    rows = np.kron(means / means.sum(1, keepdims=True), np.eye(2))
    table = model.genetic_trend(exact, born)
    assert table.index.names == ["born", "trait"] and list(table.animals[::2]) == [9, 10, 10, 10, 1]
    np.testing.assert_allclose(table["mean"], rows @ MEAN, atol=1e-10)
    np.testing.assert_allclose(table["sd"] ** 2, np.diag(rows @ COVARIANCE @ rows.T))
    gain = [1, 3] @ (rows[4:6] - rows[2:4])
    for by in born.to_dict(), "born":
        row = model.genetic_trend(exact, by, WEIGHTS, base=2001).loc[2002]
        assert (row["mean"], row["sd"] ** 2) == pytest.approx(
            (gain @ MEAN, gain @ COVARIANCE @ gain)
        )
    row = model.genetic_trend(exact.sample(4000, seed=1), born, WEIGHTS, base=2001).loc[2002]
    assert abs(row["mean"] - gain @ MEAN) < 4 * row.mcse
    assert model.genetic_trend(exact).animals[0, "fat"] == (PEDIGREE.sire + PEDIGREE.dam == 0).sum()
    (_, fat) = model.plot_trend(exact, born).axes
    np.testing.assert_allclose(fat.lines[0].get_xydata(), np.c_[2000:2005, rows[1::2] @ MEAN])


def test_a_trend_from_an_iterative_solution_is_not_approximated(exact):
    model, pairs = exact.model, {animal: animal // 2 for animal in PEDIGREE.id}
    found = model.genetic_trend(IterativeBlup(model, model.built), pairs)
    np.testing.assert_allclose(found["sd"], model.genetic_trend(exact, pairs)["sd"], 1e-4)


def test_the_reliability_of_an_index_is_averaged_over_the_variances():
    model, rng = model_of_two(), np.random.default_rng(2)
    draws = {name: rng.uniform(0.3, 0.9, (4, 5, *s.shape)) for name, s in model.params.items()}
    expected = np.zeros(SIZE)
    for at in np.ndindex(4, 5):
        own = [
            np.outer(sd, sd) * [[1, r], [r, 1]]
            for sd, r in (
                (draws[a][at], draws[b][at])
                for a, b in (("sd_id", "partial_id"), ("sigma", "partial_residual"))
            )
        ]
        pev, prior = (
            np.diag(INDEX @ K @ INDEX.T) for K in (two_traits(*own)[1], np.kron(A, own[0]))
        )
        expected += (1 - pev / prior) / 20
    with ignoring_convergence():
        table = model.selection_index(jb.Fit.from_draws(draws, model=model), WEIGHTS)
    np.testing.assert_allclose(table.reliability[IDS], expected, atol=1e-9)


def test_the_additive_terms_of_the_same_animals_are_summed():
    kernels = {"a": jb.Animal(PEDIGREE), "g": jb.Animal(matrix=W @ W.T, ids=COUNTS.index)}
    kernels["d"] = jb.Kernel(pd.DataFrame(A**2, PEDIGREE.id, PEDIGREE.id))
    known = {"id_a": 0.5, "id_g": 0.05, "id_d": 0.2, "residual": 1}
    model = mixed("milk ~ (1 | id)", TABLE, genetic={"id": kernels}, variances=known)
    rest = np.eye(30) + 0.2 * Z @ A**2 @ Z.T
    K, exact = 0.5 * A[4:38, 4:38] + 0.05 * W @ W.T, jb.exact(model)
    mean, covariance = conditioned(ONES, Z[:, 4:38], K, rest, TABLE.milk.to_numpy())
    found = model.breeding_values(exact).loc[COUNTS.index.astype(str)]
    np.testing.assert_allclose(found.ebv, mean[1:], atol=1e-7)
    for posterior in exact, exact.sample(8, seed=1):
        found = model.breeding_values(posterior).reliability[COUNTS.index.astype(str)]
        np.testing.assert_allclose(found, 1 - covariance.diagonal()[1:] / K.diagonal(), atol=1e-7)
    assert len(model.breeding_values(exact, "id_a")) == SIZE


def test_effects_of_other_animals_are_not():
    genetic = dict.fromkeys(["id", "dam"], jb.Animal(PEDIGREE))
    known = {"id": 1, "dam": 1, "residual": 1}
    model = mixed("milk ~ (1 | id) + (1 | dam)", TABLE, genetic=genetic, variances=known)
    for effect, message in (None, "Say which effect"), (["id", "dam"], "have no sum"):
        with pytest.raises(jb.InputError, match=message):
            model.breeding_values(jb.exact(model), effect)


@pytest.mark.slow
def test_markers_beside_a_pedigree_match_the_dense_model():
    """The prior all but fixes sd_marker at 0.2."""
    options = {"genetic": {"id": jb.Animal(PEDIGREE)}, "variances": {"id": 0.5, "residual": 1}}
    options |= {"prior": "ridge", "priors": {"marker": jb.priors.InverseGamma(1e4, 400)}}
    model = jb.models.markers("milk ~ (1 | id)", TABLE, COUNTS, id="id", **options)
    fit = jb.sample(model, seed=1, target_ess=4000)
    K = 0.5 * A[4:38, 4:38] + 0.04 * W @ W.T
    mean, covariance = conditioned(ONES, Z[:, 4:38], K, np.eye(30), TABLE.milk.to_numpy())
    found, error = model.breeding_values(fit), 4.5 * (2 / 4000) ** 0.5
    assert (abs(found.ebv - mean[1:]) < 4.5 * found.mcse).all() and found.records.sum() == 30
    np.testing.assert_allclose(
        1 - found.reliability, covariance.diagonal()[1:] / K.diagonal(), error
    )
    assert model.probability_top(fit, 5).probability.sum() == pytest.approx(5)
    # The markers' part alone has running summaries.
    markers = 0.04 * W @ W.T
    V = Z[:, 4:38] @ K @ Z[:, 4:38].T + np.eye(30) + 1e6
    explained = np.diag(markers @ Z[:, 4:38].T @ np.linalg.solve(V, Z[:, 4:38] @ markers))
    found = model.breeding_values(fit, effect="genomic").reliability
    np.testing.assert_allclose(1 - found, 1 - explained / markers.diagonal(), error)
    with pytest.raises(jb.InputError, match="candidates="):
        model.probability_top(fit, 5, effect="genomic")
    by_position = jb.models.markers("milk ~ (1 | id)", TABLE, COUNTS.to_numpy()[2:32], **options)
    assert list(by_position.coords["breeding_id"]) == list(TABLE.id.astype(str))
    strays = jb.models.markers("milk ~ (1 | id)", TABLE, COUNTS.rename({5: 99}), id="id", **options)
    with pytest.raises(jb.InputError, match="animals 99 are not in the pedigree"):
        strays.breeding_values(fit)


def test_running_summaries_give_the_means_and_candidates_the_rest(monkeypatch):
    for module in core, genetic_parts:
        monkeypatch.setattr(module, "MOST_STORED", 20)
    genetic = {"id": jb.Animal(with_groups(PEDIGREE)[0], groups=["g1", "g2", "g3"])}
    known, chosen = {"id": G, "residual": R}, [40, 12, 37]
    model = mixed(FORMULAS, TABLE, genetic=genetic, variances=known, candidates=chosen)
    fit, exact = jb.sample(model, seed=1, target_ess=4000), jb.exact(model)
    assert set(fit.raw.running) == {"u_id", "breeding_value"}
    found, expected = (model.breeding_values(posterior) for posterior in (fit, exact))
    assert (abs(found.ebv - expected.ebv) < 5 * (expected.pev / 4000) ** 0.5).all()
    np.testing.assert_allclose(found.pev, expected.pev, 0.1)
    everyone, expected = (model.selection_index(posterior, WEIGHTS) for posterior in (fit, exact))
    assert everyone.pev.isna().all() and np.allclose(
        everyone.reliability, expected.reliability[everyone.index]
    )
    assert (abs(everyone.merit - expected.merit) / (expected.pev / 4000) ** 0.5).max() < 5
    found, expected = (model.selection_index(x, WEIGHTS, chosen, top=1) for x in (fit, exact))
    np.testing.assert_allclose(found.pev, expected.pev[found.index], 0.1)
    np.testing.assert_allclose(
        found.probability_top, expected.probability_top[found.index], atol=0.04
    )
    assert len(model.probability_top(fit, 1, weights=WEIGHTS)) == 3
    found, expected = (model.genetic_trend(posterior, "born") for posterior in (fit, exact))
    assert (
        found["sd"].isna().all()
        and (abs(found["mean"] - expected["mean"]) < expected["sd"] / 12).all()
    )
    with pytest.raises(jb.InputError, match="running summaries of u_id"):
        model.probability_top(fit, 1, [1, 40], WEIGHTS)


def test_without_equations_the_reliability_is_still_given_the_variances():
    """One animal is so far out that its total PEV would exceed its prior variance."""
    table = TABLE.assign(milk=TABLE.milk + 12 * (TABLE.id == 36))
    model = mixed("milk ~ (1 | id)", table, genetic={"id": jb.Animal(PEDIGREE)})
    rng, order = np.random.default_rng(0), model.coords["id_level"].astype(int) - 1
    sds, u, expected = np.linspace(0.5, 1.2, 40), [], 0
    for sd in sds:
        mean, covariance = conditioned(ONES, Z, sd**2 * A, np.eye(30), table.milk.to_numpy())
        u.append(rng.multivariate_normal(mean, covariance, 200)[:, 1:][:, order])
        expected += (1 - covariance.diagonal()[1:] / (sd**2 * A.diagonal())) / 40
    draws = {"u_id": np.array(u), "sd_id": sds[:, None] + np.zeros(200)}
    draws["sigma"] = 1 + 1e-6 * rng.normal(size=(40, 200))
    model._solver = None
    with ignoring_convergence():
        found = model.breeding_values(jb.Fit.from_draws(draws, model=model)).loc[IDS]
    assert found.pev["36"] > np.mean(sds**2) * A[35, 35]
    np.testing.assert_allclose(1 - found.reliability, 1 - expected, 4.5 * (2 / 8000) ** 0.5)


def test_clones_share_the_last_place():
    model = mixed("milk ~ (1 | id)", TABLE, genetic={"id": jb.Animal(PEDIGREE)})
    values = np.broadcast_to(np.r_[2, 1, 1, np.zeros(SIZE - 3)], (2, 10, SIZE))
    with ignoring_convergence():
        found = model.probability_top(jb.Fit.from_draws({"u_id": values}, model=model), 2)
    assert list(found.probability[:4]) == [1, 0.5, 0.5, 0] and not found.mcse.any()


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("selection_index", (), "values for milk, fat. Say how they count"),
        ("selection_index", ({"mlk": 1},), "Did you mean 'milk'"),
        ("selection_index", ([1, 2, 3],), "a number for each of milk, fat"),
        ("selection_index", ({"fat": np.nan},), "a number for each"),
        ("selection_index", (WEIGHTS, [1, 77]), "not in the model: 77"),
        ("probability_top", (3, [1, 2], WEIGHTS), "needs as many candidates"),
        ("genetic_trend", ("year",), "by names 'year'"),
        ("genetic_trend", (TABLE.born,), "labelled by row"),
        ("genetic_trend", ({"a": 1},), "none of the model's ids"),
        ("genetic_trend", (pd.Series([1, 2], [7, 7]),), "7 would be in several cohorts"),
    ],
)
def test_bad_questions_are_refused(exact, method, arguments, message):
    with pytest.raises(jb.InputError, match=message):
        getattr(exact.model, method)(exact, *arguments)
