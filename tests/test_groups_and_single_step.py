"""Genetic groups and single step, against Mrode's examples and dense formulas."""

import jax
import numpy as np
import pandas as pd
import pytest
from breeding import conditioned, herd, reference, single_step, tabular, with_groups
from conftest import by_default, errors_of_moments, ignoring_convergence
from scipy import special, stats

import jbayes as jb
from jbayes.models import mixed

SIZE, RNG = 60, np.random.default_rng(3)
PEDIGREE = herd(SIZE, founders=12)
A, (GROUPED, Q), GROUPS = tabular(PEDIGREE), with_groups(PEDIGREE), ["g1", "g2", "g3"]
COUNTS = pd.DataFrame(RNG.binomial(2, 0.4, (20, 15)), RNG.permutation(SIZE)[:20] + 1)
H, IDS = single_step(A, COUNTS), PEDIGREE.id.astype(str)
TABLE = pd.DataFrame({"id": np.arange(80) % 50 + 8, "x": RNG.normal(size=80)})
Z = np.eye(SIZE)[TABLE.id - 1]
TABLE["y"] = Z @ (np.linalg.cholesky(H) @ RNG.normal(size=SIZE) + Q @ [0, 2, -1])
TABLE["y"] += 0.7 * RNG.normal(size=80)
Y, X = TABLE.y.to_numpy(), np.c_[np.ones(80), TABLE.x, Z @ Q[:, 1:]]
# From (β, u) to the breeding values.
TOTAL = np.c_[np.zeros((SIZE, 2)), Q[:, 1:], np.eye(SIZE)]
KNOWN = {"id": 1.2, "residual": 0.5}


def both():
    return {"id": jb.Animal(GROUPED, groups=GROUPS, genotypes=COUNTS)}


def test_mrodes_example_of_groups():
    book = reference("mrode/ed4.published.json")["ed4_ex4_4"]["blupf90"]
    relatives = jb.Animal(reference("mrode/ed4_ex4_4_pedigree.csv"), groups=["g1", "g2"])
    model = mixed(
        "wwg ~ 0 + sex + (1 | calf)",
        reference("mrode/ex3_1_records.csv"),
        genetic={"calf": relatives},
        variances={"calf": 20, "residual": 40},
    )
    exact = jb.exact(model)
    np.testing.assert_allclose(model.breeding_values(exact).ebv, book["animal_1_to_8"], atol=1e-6)
    found = exact.summary()["mean"][["beta[sex[M]]", "beta[sex[F]]", "beta[group of calf[g2]]"]]
    np.testing.assert_allclose(found, [*book["sex"].values(), book["group"]["g2"]], atol=1e-6)
    assert "measured from g1, which is 0" in repr(model)


def test_mrodes_example_of_single_step():
    book = reference("mrode/ed4.published.json")["ed4_ex12_1"]
    pedigree, genotypes, records = (
        reference(f"mrode/ed4_ex12_1_{name}.csv") for name in ("pedigree", "genotypes", "records")
    )
    genetic, known = {"id": jb.Animal(pedigree, genotypes=genotypes)}, [35.241, 245]
    model = mixed("dyd ~ (1 | id)", records, genetic=genetic, variances=dict(zip(KNOWN, known)))  # noqa: B905
    found = model.breeding_values(jb.exact(model)).ebv[pedigree.id.astype(str)]
    np.testing.assert_allclose(found, book["animal_1_to_26"], atol=1e-3)
    assert "0.95 G + 0.05 A22" in repr(model) and "0.202 + 0.709 G" in repr(model)


@pytest.mark.parametrize("options", [{}, {"blending": 0.3, "tuning": False}])
def test_both_together_match_conditioning_a_dense_normal(options):
    relatives = jb.Animal(GROUPED, groups=GROUPS, genotypes=COUNTS, **options)
    model = mixed("y ~ x + (1 | id)", TABLE, genetic={"id": relatives}, variances=KNOWN)
    K, exact = 1.2 * single_step(A, COUNTS, **options), jb.exact(model)
    mean, covariance = conditioned(X, Z, K, 0.5 * np.eye(80), Y)
    table = model.breeding_values(exact).loc[IDS]
    np.testing.assert_allclose(table.ebv, TOTAL @ mean, atol=1e-9)
    np.testing.assert_allclose(table.pev, np.diag(TOTAL @ covariance @ TOTAL.T))
    np.testing.assert_allclose(table.reliability, 1 - covariance.diagonal()[4:] / K.diagonal())
    new = exact.predict({"id": [60, 2], "x": [0.0, 0.0]})["mean"]
    np.testing.assert_allclose(new, mean[0] + TOTAL[[59, 1]] @ mean)
    fit = exact.sample(2000, seed=1)
    typical = fit.predict({"x": [0.0]}, of="link", groups="typical").draws["link"][..., 0]
    np.testing.assert_allclose(typical, fit.draws["beta"] @ np.r_[1, 0, X[:, 2:].mean(0)])
    at_0 = fit.marginal_means("x", at={"x": [0]})
    np.testing.assert_allclose(next(iter(at_0.draws.values()))[..., 0], typical)


def test_ungrouped_parents_are_the_base_and_groups_may_be_negative_numbers():
    table = GROUPED.replace({"g1": 0, "g2": -1, "g3": -2})
    table = pd.concat([pd.DataFrame([[-1, 0, 0]], columns=table.columns), table])
    genetic = {"id": jb.Animal(table, groups=[-1, -2])}
    model = mixed("y ~ x + (1 | id)", TABLE, genetic=genetic, variances=KNOWN)
    expected = TOTAL @ conditioned(X, Z, 1.2 * A, 0.5 * np.eye(80), Y)[0]
    np.testing.assert_allclose(model.breeding_values(jb.exact(model)).ebv[IDS], expected)
    assert "measured from the unknown parents that are in no group" in repr(model)


def test_several_traits_with_missing_records():
    table = TABLE.assign(w=np.where(np.arange(80) % 3, Y + RNG.normal(size=80), np.nan))
    G, R = np.array([[1.2, 0.5], [0.5, 0.8]]), np.array([[0.5, 0.2], [0.2, 1]])
    formulas, known = ["y ~ x + (1 | id)", "w ~ (1 | id)"], {"id": G, "residual": R}
    model = mixed(formulas, table, genetic=both(), variances=known)
    y = table[["y", "w"]].to_numpy().ravel()
    seen, fixed = ~np.isnan(y), np.arange(8) != 3
    design, random = (np.kron(M, np.eye(2)) for M in (X, Z))
    residual = np.kron(np.eye(80), R)[seen][:, seen]
    mean, covariance = conditioned(
        design[seen][:, fixed], random[seen], np.kron(H, G), residual, y[seen]
    )
    total = np.delete(np.kron(TOTAL, np.eye(2)), 3, axis=1)
    found = model.breeding_values(jb.exact(model)).loc[IDS]
    np.testing.assert_allclose(found.ebv, total @ mean, atol=1e-9)
    np.testing.assert_allclose(found.pev, np.diag(total @ covariance @ total.T))


def test_slopes_have_groups_of_their_own():
    G = np.array([[1.2, 0.2], [0.2, 0.3]])
    model = mixed("y ~ x + (x | id)", TABLE, genetic=both(), variances={"id": G, "residual": 0.5})
    random = (Z[:, :, None] * X[:, None, :2]).reshape(80, -1)
    shares = np.kron(Q[:, 1:], np.eye(2))
    design = np.c_[X[:, :2], random @ shares]
    mean = conditioned(design, random, np.kron(H, G), 0.5 * np.eye(80), Y)[0]
    found = model.breeding_values(jb.exact(model)).loc[IDS]
    np.testing.assert_allclose(found.ebv, shares @ mean[2:6] + mean[6:], atol=1e-9)


def test_a_dam_who_is_a_group_becomes_an_animal_of_that_group():
    """The dense model has each such dam written into the pedigree by hand."""
    calves = GROUPED[12:].assign(y=Y[: SIZE - 12])
    unknown = calves.dam.isin(GROUPS)
    assert unknown.sum() > 1
    dams = pd.DataFrame({"id": calves.id + 100, "sire": calves.dam, "dam": calves.dam})[unknown]
    named = calves.assign(dam=calves.dam.mask(unknown, calves.id + 100))
    known = {"id_dam": [[1, -0.2], [-0.2, 0.5]], "residual": 1}
    found = []
    for pedigree, records in (GROUPED, calves), (pd.concat([GROUPED[:12], named, dams]), named):
        relatives = jb.Animal(pedigree[["id", "sire", "dam"]], groups=GROUPS, genotypes=COUNTS)
        genetic = {("id", "dam"): relatives}
        model = mixed("y ~ (1 | id) + (1 | dam)", records, genetic=genetic, variances=known)
        found.append(model.breeding_values(jb.exact(model)).loc[IDS])
    pd.testing.assert_frame_equal(*found)
    assert len(model.coords["term"]) == 5


def test_the_prior_has_the_law_of_H():
    genetic = {"id": jb.Animal(PEDIGREE, genotypes=COUNTS)}
    model = mixed("y ~ (1 | id)", TABLE, genetic=genetic, variances=KNOWN, beta_prior=(0, 2))
    order = model.coords["id_level"].astype(int) - 1
    K, structure = H[np.ix_(order, order)], model.data["terms"][0].structure
    root = np.asarray(jax.jit(type(structure).color)(structure, np.eye(SIZE)))
    np.testing.assert_allclose(root @ root.T, K, atol=1e-12)
    np.testing.assert_allclose(genetic["id"].times(np.eye(SIZE)), K, atol=1e-12)
    u = RNG.normal(size=SIZE)
    expected = stats.multivariate_normal.logpdf(u, cov=1.2 * K) + stats.norm.logpdf(1, 0, 2)
    expected += stats.norm.logpdf(Y, 1 + Z[:, order] @ u, 0.5**0.5).sum()
    found = jax.jit(model.log_density)({"beta": np.ones(1), "u_id": u}, model.data)
    assert found == pytest.approx(expected)
    V = 1.2 * Z @ H @ Z.T + 0.5 * np.eye(80) + 4
    assert jb.exact(model).log_evidence == pytest.approx(stats.multivariate_normal.logpdf(Y, cov=V))


def by_quadrature(K):
    """Under the default priors of the sds and β ~ N(0, 3²): the evidence, and moments of sd_id."""
    values, vectors = np.linalg.eigh(Z @ K @ Z.T)
    sds = (np.arange(100) + 0.5) * 0.035
    sd, sigma = (x.ravel() for x in np.meshgrid(sds, sds))
    inverse, (design, y) = (
        1 / (sd[:, None] ** 2 * values + sigma[:, None] ** 2),
        (vectors.T @ X, Y @ vectors),
    )
    inner = np.einsum("gi,ia,ib->gab", inverse, design, design) + np.eye(4) / 9
    pull = inverse * y @ design
    squares = inverse @ y**2 - (pull * np.linalg.solve(inner, pull[..., None])[..., 0]).sum(1)
    log = (np.log(inverse / 2 / np.pi).sum(1) - np.linalg.slogdet(9 * inner)[1] - squares) / 2
    log += sum(stats.t.logpdf(x, 3, scale=Y.std()) + np.log(2) for x in (sd, sigma))
    mean = special.softmax(log) @ sd
    return (
        special.logsumexp(log) + 2 * np.log(0.035),
        mean,
        (special.softmax(log) @ sd**2 - mean**2) ** 0.5,
    )


@pytest.mark.parametrize(
    "method", by_default(["collapsed"], ["collapsed", "gibbs", "hmc", "preconditioned"])
)
@pytest.mark.slow
def test_each_sampler_matches_quadrature_and_would_not_with_A(method):
    model = mixed("y ~ x + (1 | id)", TABLE, genetic=both(), beta_prior=(0, 3), method=method)
    fit, (evidence, *moments) = jb.sample(model, seed=1, target_ess=2000), by_quadrature(H)
    assert errors_of_moments(fit, "sd_id", *moments).max() < 4
    assert errors_of_moments(fit, "sd_id", *by_quadrature(A)[1:]).max() > 6
    if method == "collapsed":
        found = jb.evidence(fit)
        assert abs(found.value - evidence) < 4 * found.se < 0.15


def test_loo_and_folds_are_those_of_the_dense_model():
    model = mixed("y ~ x + (1 | id)", TABLE, genetic=both(), variances=KNOWN, beta_prior=(0, 3))
    V = 1.2 * Z @ H @ Z.T + 0.5 * np.eye(80) + 9 * X @ X.T
    P = np.linalg.inv(V)
    terms = jb.exact(model).sample(8, seed=1).to_arviz(log_likelihood=True)["log_likelihood"]["y"]
    expected = stats.norm.logpdf(P @ Y / P.diagonal(), 0, P.diagonal() ** -0.5)
    np.testing.assert_allclose(terms[0, 0], expected)
    with ignoring_convergence():
        table = jb.cross_validate(model, 2, seed=1).predictions
    out = (table.fold == table.fold.iloc[0]).to_numpy()
    expected = V[out][:, ~out] @ np.linalg.solve(V[~out][:, ~out], Y[~out])
    assert (abs(table.predicted[out] - expected) < 4.5 * table.mcse[out]).all()


def test_many_genotyped_animals_get_a_sampler_that_factorises_nothing():
    """Their relationships are all that tell the animals' variance from the residual."""
    founders = pd.DataFrame({"id": np.arange(1001) + 1, "sire": 0, "dam": 0})
    counts = pd.DataFrame(RNG.binomial(2, 0.5, (1001, 20)), founders.id)
    given = "y ~ (1 | id)", founders.assign(y=RNG.normal(size=1001))
    genetic = {"id": jb.Animal(founders, genotypes=counts)}
    assert mixed(*given, genetic=genetic).method == "hmc"
    with pytest.raises(jb.InputError, match="at most 1,000 effects of genotyped"):
        mixed(*given, genetic=genetic, method="gibbs")


def test_a_grouping_column_of_dams_does_not_share_a_group_as_one_dam():
    calves = GROUPED[12:].assign(y=Y[: SIZE - 12])
    model = mixed("y ~ (1 | id) + (1 | dam)", calves, genetic=both())
    assert not set(GROUPS) & set(model.coords["dam_level"])


@pytest.mark.parametrize(
    ("pedigree", "options", "message"),
    [
        (PEDIGREE, {"genotypes": COUNTS.rename({COUNTS.index[0]: 77})}, "not in the pedigree: 77"),
        (PEDIGREE, {"genotypes": COUNTS.to_numpy()}, "no ids"),
        (PEDIGREE, {"genotypes": COUNTS.iloc[[0, 1, 2, 0]]}, "several rows for"),
        (PEDIGREE, {"genotypes": COUNTS, "blending": 0}, "singular"),
        (PEDIGREE, {"genotypes": COUNTS, "blending": 1.5}, "between 0 and 1"),
        (PEDIGREE, {"genotypes": pd.DataFrame(np.eye(5001, 2), range(1, 5002))}, "at most 5,000"),
        (PEDIGREE, {"blending": 0.1}, "needs genotypes"),
        (None, {"genotypes": COUNTS}, "go with a pedigree"),
        (GROUPED, {"groups": [*GROUPS, "g4"]}, "g4, which is no animal's parent"),
        (GROUPED, {"groups": GROUPS[:2]}, "parent g3"),
        (GROUPED, {"groups": [*GROUPS, 13]}, "13, which has a parent"),
        (GROUPED, {"groups": [*GROUPS, 0]}, "groups has 0"),
        (GROUPED, {"groups": "g1"}, "must be a list"),
        (pd.concat([GROUPED, with_groups(PEDIGREE, seed=1)[0]]), {"groups": GROUPS}, "different"),
    ],
)
def test_bad_relatives_are_refused_with_their_cause(pedigree, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.Animal(pedigree, **options)


def test_groups_that_the_records_cannot_estimate_are_refused():
    pedigree = pd.concat([GROUPED, pd.DataFrame([[61, "g4", "g4"]], columns=GROUPED.columns)])
    genetic = {"id": jb.Animal(pedigree, groups=["g4", *GROUPS])}
    with pytest.raises(jb.InputError, match="group g4 has no descendant with a record"):
        mixed("y ~ (1 | id)", TABLE, genetic=genetic)
    model = mixed("y ~ (1 | id)", TABLE, genetic=genetic, drop=["group of id[g4]"])
    assert list(model.coords["term"]) == ["Intercept", "group of id[g2]", "group of id[g3]"]
    with pytest.raises(jb.InputError, match=r"breed, group of id\[g2\] are collinear"):
        mixed("y ~ breed + (1 | id)", TABLE.assign(breed=X[:, 2]), genetic=both())
