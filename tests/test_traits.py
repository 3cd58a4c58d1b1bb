"""Several traits, maternal effects and genetic slopes, against Mrode and against dense formulas."""

import os

import jax
import numpy as np
import pandas as pd
import pytest
from breeding import herd, reference, tabular
from conftest import by_default, ignoring_convergence
from scipy import linalg, stats

import jbayes as jb
from jbayes.models import mixed
from jbayes.models.core import density
from jbayes.numerics.tails import log_normal_rectangle
from jbayes.priors import HalfT, InverseGamma, InverseWishart

PEDIGREE = herd(40)
A, ANIMAL = tabular(PEDIGREE), jb.Animal(PEDIGREE)
MATRIX = jb.Animal(matrix=A, ids=PEDIGREE.id)


def records(seed=0):
    """Each animal with a dam once, and a few twice. Trait a is never missing with b and c."""
    rng, known = np.random.default_rng(seed), PEDIGREE[PEDIGREE.dam > 0]
    table = pd.concat([known, known[::3]], ignore_index=True)
    count = len(table)
    table = table.assign(
        pen=np.arange(count) % 5, x=rng.normal(size=count), w=rng.uniform(1, 3, count)
    )
    table[["a", "b", "c"]] = rng.normal(size=(count, 3)) * [1, 3, 0.5]
    table.loc[1::4, "b"] = table.loc[2::5, "c"] = table.loc[4::20, "a"] = np.nan
    return table.assign(
        score=rng.integers(1, 5, count),
        ill=rng.integers(0, 2, count),
        x_b=table.x.where(table.b.notna()),
    )


def solutions(model, name, animals):
    posterior = jb.exact(model)
    law, ids = posterior.marginals()[name], list(model.coords[model.dims[name][0]])
    order = [ids.index(str(animal)) for animal in animals]
    return law.mean[order], law.sd[order] ** 2, posterior.marginals()["beta"].mean


@pytest.mark.parametrize(
    ("example", "pedigree", "count"), [("6_1", "ex3_1", 8), ("6_2", "ed4_ex6_2", 9)]
)
def test_mrodes_two_traits(example, pedigree, count):
    book = reference("mrode/ed4.published.json")[f"ed4_ex{example}"]
    model = mixed(
        ["wwg ~ 0 + sex + (1 | calf)", "pwg ~ 0 + sex + (1 | calf)"],
        reference(f"mrode/ed4_ex{example}_records.csv"),
        genetic={"calf": jb.Animal(reference(f"mrode/{pedigree}_pedigree.csv"))},
        variances={"calf": book["G"], "residual": book["R"]},
    )
    ebv, pev, beta = solutions(model, "u_calf", range(1, count + 1))
    np.testing.assert_allclose(ebv, book[f"animal_1_to_{count}"], atol=0.001)
    np.testing.assert_allclose(
        beta, np.transpose([book["sex"][s] for s in "FM"]).ravel(), atol=0.001
    )
    np.testing.assert_allclose(pev, book.get("pev", pev), atol=0.003)


def test_mrodes_maternal_effects():
    book = reference("mrode/ed4.published.json")["ed4_ex8_1"]
    model = mixed(
        "bw ~ 0 + C(pen) + C(herd) + (1 | calf) + (1 | dam) + (1 | dam)",
        reference("mrode/ed4_ex8_1_records.csv"),
        genetic={("calf", "dam"): jb.Animal(reference("mrode/ed4_ex8_1_pedigree.csv"))},
        variances={("calf", "dam"): book["G"], "dam_pe": 40, "residual": 350},
    )
    ebv, _, beta = solutions(model, "u_calf_dam", range(1, 15))
    np.testing.assert_allclose(
        ebv.T, [book["direct_1_to_14"], book["maternal_1_to_14"]], atol=0.001
    )
    np.testing.assert_allclose(beta, book["pen"] + book["herd"][1:], atol=0.001)
    np.testing.assert_allclose(
        solutions(model, "u_dam_pe", [2, 5, 6, 7])[0], book["pe_2_5_6_7"], atol=0.001
    )


def test_mrodes_random_regression():
    book = reference("mrode/ed4.published.json")["ed4_ex10_2"]
    curve = "(0 + legendre(dim, 2, include_intercept=True) | cow)"
    model = mixed(
        f"fat ~ C(htd) + legendre(dim, 4) + {curve} + {curve}",
        reference("mrode/ed4_ex10_2_records.csv"),
        genetic={"cow": jb.Animal(reference("mrode/ex4_1_pedigree.csv"))},
        variances={"cow": book["G"], "cow_pe": book["P"], "residual": 3.71},
    )
    ebv, _, beta = solutions(model, "u_cow", range(1, 9))
    np.testing.assert_allclose(ebv, book["animal_1_to_8"], atol=0.001)
    np.testing.assert_allclose(beta[-4:], book["b"][1:], atol=0.001)
    np.testing.assert_allclose(
        solutions(model, "u_cow_pe", range(4, 9))[0], book["pe_4_to_8"], atol=0.001
    )
    days = {"dim": range(6, 311)}
    total = model.breeding_values_along(jb.exact(model), days, range(1, 9), total=True)
    np.testing.assert_allclose(total.ebv, book["animal_sum_over_dim_6_to_310"], atol=0.003)


FORMULAS = [
    "a ~ x + (1 | id) + (1 | dam) + (1 | pen)",
    "b ~ (1 | id) + (x_b | pen)",
    "c ~ x + (1 | id)",
]


def three_traits(relatives, **options):
    options |= {
        "genetic": {("id", "dam"): relatives},
        "weights": {"c": "w"},
        "beta_prior": (0.5, 2),
    }
    return mixed(FORMULAS, records(), centre=False, **options)


def dense(G, P, R):
    """The observed cells' responses, mean, covariance, record, and covariance with the genetic effects."""
    d, count = records(), len(records())
    own, dam, pen, ones = (
        np.eye(40)[d.id - 1],
        np.eye(40)[d.dam - 1],
        np.eye(5)[d.pen],
        np.ones(count),
    )
    Zg = linalg.block_diag(np.hstack([own, dam]), own, own)
    Zp = linalg.block_diag(
        pen, np.hstack([pen, pen * d.x.to_numpy()[:, None]]), np.zeros((count, 0))
    )
    X = linalg.block_diag(np.c_[ones, d.x], ones[:, None], np.c_[ones, d.x])
    scale = np.r_[ones, ones, d.w**-0.5]
    V = Zg @ np.kron(G, A) @ Zg.T + Zp @ np.kron(P, np.eye(5)) @ Zp.T + 4 * X @ X.T
    V += np.kron(R, np.eye(count)) * np.outer(scale, scale)
    seen = ~np.isnan(y := d[["a", "b", "c"]].to_numpy().T.ravel())
    record = np.tile(np.arange(count), 3)[seen]
    return (
        y[seen] - X[seen].sum(1) / 2,
        V[np.ix_(seen, seen)],
        record,
        (np.kron(G, A) @ Zg.T)[:, seen],
    )


def covariances(seed):
    return [stats.wishart(k + 3, np.eye(k) / 6).rvs(random_state=seed + k) for k in (4, 3)] + [
        stats.wishart(9, np.eye(3) / 6).rvs(random_state=seed)
    ]


@pytest.mark.parametrize("relatives", [ANIMAL, MATRIX])
def test_blups_and_the_evidence_match_dense_formulas(relatives):
    G, P, R = covariances(1)
    model = three_traits(relatives, variances={("id", "dam"): G, "pen": P, "residual": R})
    (y, V, _, link), (ebv, pev, _) = dense(G, P, R), solutions(model, "u_id_dam", range(1, 41))
    np.testing.assert_allclose(ebv.T.ravel(), link @ np.linalg.solve(V, y), atol=1e-7)
    explained = (link * np.linalg.solve(V, link.T).T).sum(1)
    np.testing.assert_allclose(pev.T.ravel(), np.kron(G, A).diagonal() - explained, atol=1e-7)
    assert jb.exact(model).log_evidence == pytest.approx(stats.multivariate_normal.logpdf(y, cov=V))


def parameters(model, G, P, R):
    matrices = zip([*model.data["terms"], model.data["family"].residual], (G, P, R), strict=True)
    return {name: x for each, matrix in matrices for name, x in each.parameters(matrix).items()}


@pytest.mark.parametrize("relatives", by_default([ANIMAL], [ANIMAL, MATRIX]))
def test_so_do_the_marginal_posterior_and_loo_under_inverse_wisharts(relatives):
    laws = {
        "id_dam": (6, np.eye(4)),
        "pen": (4.5, 0.5 * np.eye(3) + 0.2),
        "residual": (3, np.diag([1, 2, 3.0])),
    }
    model = three_traits(
        relatives, priors={n: InverseWishart(*law) for n, law in laws.items()}, method="collapsed"
    )
    integrated, matrices = model.integrated(), covariances(2)
    theta = integrated.space.unconstrain(parameters(model, *matrices), None)

    def entries(theta):
        p = integrated.space.constrain(theta, None)[0]
        each = [*model.data["terms"], model.data["family"].residual]
        return jax.numpy.concatenate([x.covariance(p)[np.tril_indices(x.width)] for x in each])

    y, V, record, _ = dense(*matrices)
    whole = stats.multivariate_normal.logpdf(y, cov=V)
    prior = sum(
        stats.invwishart.logpdf(x, *law) for x, law in zip(matrices, laws.values(), strict=True)
    )
    prior += np.linalg.slogdet(jax.jit(jax.jacfwd(entries))(theta))[1]
    assert integrated.log_density(np.array(theta)[:, None])[0] == pytest.approx(whole + prior)
    others = [record != each for each in np.unique(record)]
    expected = [whole - stats.multivariate_normal.logpdf(y[o], cov=V[np.ix_(o, o)]) for o in others]
    np.testing.assert_allclose(
        integrated.held_out(np.array(theta)[:, None])[:, 0], expected, rtol=1e-6
    )


def test_inverse_wishart_draws_have_its_law():
    law = InverseWishart(5.5, [[2, 0.7], [0.7, 1]]).of_order("prior", ["a", "b"])
    drawn = np.asarray(jax.jit(jax.vmap(law.sample))(jax.random.split(jax.random.key(1), 4000)))
    theirs = stats.invwishart(5.5, law.scale).rvs(4000, random_state=1)
    assert (
        min(stats.ks_2samp(drawn[:, i, j], theirs[:, i, j]).pvalue for i, j in np.ndindex(2, 2))
        > 0.001
    )


def test_normal_rectangles_match_quadrature():
    from scipy.integrate import quad

    rng = np.random.default_rng(0)
    low = rng.normal(-0.5, 1.5, (2, 300))
    high, rho = low + rng.exponential(1.5, (2, 300)), np.tanh(rng.uniform(-3, 3, 300))
    low[0, ::3], high[1, ::2] = -1e30, 1e30
    independent = np.log(stats.norm.cdf(high) - stats.norm.cdf(low)).sum(0)
    found = log_normal_rectangle((low[0], high[0]), (low[1], high[1]), rho, independent)

    def exact(a, c, b, d, r):
        from scipy.special import ndtr

        def density(x):
            ends = (np.array([c, d]) - r * x) / np.sqrt(1 - r * r)
            return np.exp(-x * x / 2) * np.ptp(ndtr(ends)) / np.sqrt(2 * np.pi)

        return quad(density, max(a, -9), b, epsabs=1e-13)[0]

    expected = np.array(list(map(exact, *low, *high, rho)))
    likely = expected > 1e-6 * np.exp(independent)
    np.testing.assert_allclose(found[likely], np.log(expected[likely]), atol=1e-4)
    assert likely.mean() > 0.8 and (found[~likely] < independent[~likely] - 13).all()


def test_a_record_of_normal_and_threshold_traits_has_the_probability_of_its_liabilities():
    table = records().assign(
        score=lambda d: d.score.where(d.index % 6 > 0), ill=lambda d: d.ill.where(d.index % 7 > 0)
    )
    model = mixed(
        ["score ~ x", "b ~ 1", "ill ~ x"], table, family=["ordinal", "normal", "binomial"]
    )
    table = table.loc[model.observed_rows]
    sds = np.array([1, 2.5, 1])
    R = np.array([[1, 0.5, -0.4], [0.5, 1, 0.2], [-0.4, 0.2, 1]]) * np.outer(sds, sds)
    p = {
        "beta": np.array([0.6, 0.3, 0.1, -0.2, 0.5]),
        "gaps": np.array([0.7, 0.9]),
        "sigma": sds[1:2],
    }
    p["partial_residual"] = np.array([0.5, -0.4, (0.2 + 0.2) / np.sqrt(0.75 * 0.84)])
    ends = [np.array([-np.inf, 0, 0.7, 1.6, np.inf]), np.array([-np.inf, 0, np.inf])]
    for row, found in zip(
        table.itertuples(), jax.jit(model.log_likelihood)(p, model.data), strict=True
    ):
        mean, cov, expected = np.array([0.6 + 0.3 * row.x, -0.2 + 0.5 * row.x]), R[::2, ::2], 1.0
        if not np.isnan(row.b):
            expected, slopes = stats.norm.pdf(row.b, 0.1, 2.5), R[::2, 1] / R[1, 1]
            mean, cov = mean + slopes * (row.b - 0.1), cov - np.outer(slopes, R[::2, 1])
        codes = row.score - 1, row.ill
        low, high = np.transpose(
            [
                e[[0, -1]] if np.isnan(k) else e[int(k) :][:2]
                for e, k in zip(ends, codes, strict=True)
            ]
        )
        expected *= stats.multivariate_normal(mean, cov, seed=1).cdf(high, lower_limit=low)
        assert np.exp(found) == pytest.approx(expected, rel=1e-3)


def made_up_fit(model, *matrices):
    """All draws have these covariances."""
    rng = np.random.default_rng(0)
    draws = {name: rng.normal(size=(4, 2000, *s.shape)) for name, s in model.params.items()}
    draws |= {
        n: np.broadcast_to(x, draws[n].shape) for n, x in parameters(model, *matrices).items()
    }
    with ignoring_convergence():
        return jb.Fit.from_draws(draws, model=model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jbayes.ConvergenceWarning")
def test_heritabilities_and_predictions_follow_from_the_covariances():
    model, (G, P, R) = three_traits(ANIMAL), covariances(3)
    fit, d = made_up_fit(model, G, P, R), records()
    found = fit.derive(model.derived).draws
    z = np.c_[np.ones(d.b.count()), d.x_b.dropna()]
    others = [
        G[0, 0] + G[0, 1] + G[1, 1] + P[0, 0],
        G[2, 2] + (z @ P[1:, 1:] * z).sum(1).mean(),
        G[3, 3],
    ]
    totals = R.diagonal() + others
    np.testing.assert_allclose(found["h2"][0, 0], G.diagonal()[[0, 2, 3]] / totals)
    np.testing.assert_allclose(found["h2_dam"][0, 0], G[1, 1] / totals[0])
    np.testing.assert_allclose(
        found["corr_residual"][0, 0], R / np.sqrt(np.outer(R.diagonal(), R.diagonal()))
    )
    assert model.trait(fit, "c").draws["h2"][0, 0] == pytest.approx(G[3, 3] / totals[2])
    new = {"x": [1.0], "x_b": [2.0], "w": [4.0]}
    link = fit.predict(new, of="link", groups="typical").draws["link"]
    noise = (fit.predict(new, groups="population").draws["y"] - link).reshape(-1, 3)
    Zg, Zp = (
        np.array([[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]),
        np.array([[1, 0, 0], [0, 1, 2], [0, 0, 0]]),
    )
    kinship = np.where(np.not_equal.outer(*[[0, 1, 0, 0]] * 2), 0.5, 1)
    V = Zg @ (G * kinship) @ Zg.T + Zp @ P @ Zp.T + R * np.outer([1, 1, 0.5], [1, 1, 0.5])
    errors = np.sqrt((V**2 + np.outer(V.diagonal(), V.diagonal())) / len(noise))
    assert (abs(np.cov(noise.T) - V) < 4 * errors).all()


@pytest.mark.filterwarnings("ignore::jbayes.ConvergenceWarning")
def test_heritability_along_a_curve():
    table = pd.concat([records().assign(x=lambda d, k=k: 100 + 30 * k + d.x) for k in range(3)])
    table["a"] = np.random.default_rng(1).normal(size=len(table))
    model = mixed("a ~ x + (x | id) + (x | id) + (1 | pen)", table, genetic={"id": ANIMAL})
    rng = np.random.default_rng(0)
    fit = jb.Fit.from_draws(
        {n: rng.uniform(0.1, 0.9, (2, 8, *s.shape)) for n, s in model.params.items()}, model=model
    )
    p = {name: x[0, 0] for name, x in (fit.draws | fit.derive(model.derived).draws).items()}
    Z = np.array([[1, 100.0], [1, 160]])
    genetic, lasting = (
        Z * p[f"sd_{n}"] @ [[1, p[f"corr_{n}"]], [p[f"corr_{n}"], 1]] @ (Z * p[f"sd_{n}"]).T
        for n in ("id", "id_pe")
    )
    along = model.h2_along(fit, {"x": [100, 160]}).draws
    total = (genetic + lasting).diagonal() + p["var_pen"] + p["var_residual"]
    np.testing.assert_allclose(along["h2"][0, 0], genetic.diagonal() / total)
    assert along["corr_genetic"][0, 0, 0, 1] == pytest.approx(
        genetic[0, 1] / genetic.diagonal().prod() ** 0.5
    )


@pytest.mark.slow
def test_large_fixed_factors_give_the_dense_solutions():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"herd": np.arange(1800) % 600, "pen": rng.integers(0, 9, 1800), "x": rng.normal(size=1800)}
    )
    table[["a", "b"]] = rng.normal(size=(1800, 2))
    table.loc[table.herd < 50, "b"] = np.nan
    formulas = ["a ~ x + C(herd) + (1 | pen)", "b ~ C(herd) + (1 | pen)"]
    known = {"variances": {"pen": [[1, 0.5], [0.5, 2]], "residual": [[1, -0.6], [-0.6, 3]]}}
    coded, wide = (mixed(formulas, table, **known, beta_prior=prior) for prior in (None, (0, 1e4)))
    assert coded.data["rows"].X.shape[1] == 1
    pd.testing.assert_frame_equal(jb.exact(coded).summary(), jb.exact(wide).summary(), atol=1e-3)


def apart():
    return (
        records()
        .assign(a=lambda d: d.a.where(d.id % 2 == 0), b=lambda d: d.b.where(d.id % 2 == 1))
        .drop_duplicates("id")
    )


def test_traits_on_different_animals_have_no_residual_correlation():
    model = mixed(["a ~ (1 | id)", "b ~ (1 | id)"], apart(), genetic={"id": ANIMAL})
    assert "partial_id" in model.params and "partial_residual" not in model.params
    assert "share no record" in repr(model)


UNRELATED = jb.Animal(PEDIGREE.assign(sire=lambda d: (d.id > 4) * (1 + 2 * (d.id % 2)), dam=0))
LONG = pd.concat([records().assign(b=np.nan), records().assign(a=np.nan)]).drop_duplicates(
    ["id", "a", "b"]
)
FULL_SIBS = pd.DataFrame(
    {"id": range(20, 60), "sire": np.arange(40) % 8 + 1, "dam": np.arange(40) % 8 + 11}
)
BOTH = ["a ~ (1 | id)", "b ~ (1 | id)"]


@pytest.mark.parametrize(
    ("formulas", "table", "options", "message"),
    [
        (BOTH, apart(), {"correlated": {"residual": True}}, "No record has both a and b"),
        (BOTH, apart(), {"priors": {"residual": InverseWishart(3, 1)}}, "No record has both"),
        (
            BOTH,
            apart(),
            {"genetic": {"id": UNRELATED}},
            "cannot identify the covariance of a's id with b's id",
        ),
        (BOTH, LONG, {}, "on separate rows"),
        (BOTH, records(), {"variances": {"id": [[1, 2], [2, 1]]}}, "not positive definite"),
        (BOTH, records(), {"variances": {"id": 1}}, "2 × 2 matrix"),
        (BOTH, records(), {"priors": {"id": InverseWishart(0.002, 1)}}, "improper"),
        (BOTH, records(), {"family": ["normal", "poisson"]}, "Fit b by itself"),
        (BOTH, records(), {"residual_by": "pen"}, "for a model of one trait"),
        (BOTH[:1] * 2, records(), {}, "response of several formulas"),
        (["a ~ (1 | id)", "b ~ absent + (1 | id)"], records(), {}, "In the formula of b"),
        (
            "a ~ (1 | id) + (1 | dam)",
            FULL_SIBS.assign(a=np.sin(np.arange(40))),
            {"genetic": {("id", "dam"): jb.Animal(FULL_SIBS)}},
            "cannot tell the variance of id from",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(formulas, table, options, message):
    with pytest.raises(jb.InputError, match=message):
        mixed(formulas, table, **{"genetic": {"id": ANIMAL}} | options)


def test_default_priors_follow_each_traits_units_and_a_labelled_matrix_its_labels():
    table, rng = records(), np.random.default_rng(0)
    plain, moved = (
        mixed(BOTH, t, genetic={"id": ANIMAL}) for t in (table, table.assign(b=1e6 * table.b + 1e9))
    )
    p = {n: rng.uniform(0.2, 0.8, (2, *s.shape)) for n, s in plain.params.items()}
    scaled = p | {name: p[name] * [1, 1e6] for name in ("sd_id", "sigma")}
    gaps = [
        density.log_prior_of_scales({n: x[k] for n, x in p.items()}, plain.data)
        - density.log_prior_of_scales({n: x[k] for n, x in scaled.items()}, moved.data)
        for k in range(2)
    ]
    assert gaps[0] == pytest.approx(gaps[1])
    G = pd.DataFrame([[4, 1], [1, 2]], ["b", "a"], ["b", "a"])
    assert "known, [[2, 1], [1, 4]]" in repr(
        mixed(BOTH, table, genetic={"id": ANIMAL}, variances={"id": G})
    )


@pytest.mark.slow
def test_the_blue_tits_match_mcmcglmm_under_its_priors(tmp_path):
    formulas = [
        f"{trait} ~ sex + hatchdate + (1 | animal) + (1 | fosternest)"
        for trait in ("tarsus", "back")
    ]
    model = mixed(
        formulas,
        reference("bluetit/BTdata.csv"),
        genetic={"animal": jb.Animal(reference("bluetit/BTped.csv"))},
        priors=dict.fromkeys(["animal", "fosternest", "residual"], InverseWishart(3, 1)),
        beta_prior=(0, 1e5),
    )
    fit, theirs = (
        jb.sample(model, seed=1, target_ess=2000),
        reference("bluetit/reference.json")["parameters"],
    )
    draws, terms = fit.draws, ["intercept", "sexMale", "sexUNK", "hatchdate"]
    ours = {
        f"{t}.{term}": draws["beta"][..., 4 * i + j]
        for i, t in enumerate(["tarsus", "back"])
        for j, term in enumerate(terms)
    }
    for letter, name in zip("GNR", ["animal", "fosternest", "residual"], strict=True):
        for label, (i, j) in {"tarsus": (0, 0), "tarsus_back": (0, 1), "back": (1, 1)}.items():
            ours[f"{letter}.{label}"] = draws[f"cov_{name}"][..., i, j]
    ours |= {
        "h2.tarsus": draws["h2"][..., 0],
        "h2.back": draws["h2"][..., 1],
        "genetic_corr": draws["corr_animal"][..., 0, 1],
    }
    assert fit.converged and set(ours) == set(theirs)
    for name, x in ours.items():
        row, share = theirs[name], np.sqrt(1 / theirs[name]["ess"] + 1 / 2000)
        assert abs(x.mean() - row["mean"]) < 4 * share * row["sd"], name
        for level, key in (0.025, "q025"), (0.975, "q975"):
            assert abs((x < row[key]).mean() - level) < 4 * share * 0.156, name
    assert "corr_animal[tarsus, back]" in repr(fit) and "back, back" not in repr(fit)
    fit.save(tmp_path / "fit.nc")
    assert (
        jb.load(tmp_path / "fit.nc", model).extend(8).draws["h2"].shape[1]
        == draws["h2"].shape[1] + 8
    )


@pytest.mark.slow
@pytest.mark.parametrize("index", range(2))
def test_gryphons_bivariate_reml_estimates_lie_within_half_an_sd(index):
    published = list(reference("gryphon/published.json")["bivariate"]["models"].values())[index]
    right = ["(1 | animal)", "C(sex) + (1 | animal) + (1 | byear) + (1 | mother)"][index]
    genetic = {"animal": jb.Animal(reference("gryphon/gryphonped.csv"))}
    model = mixed(
        [f"{t} ~ {right}" for t in ("bwt", "tarsus")],
        reference("gryphon/gryphon.csv"),
        genetic=genetic,
    )
    fit = jb.sample(model, seed=1)
    for name, matrix in published["cov"].items():
        drawn = fit.draws[f"cov_{name}"]
        assert (abs(np.median(drawn, (0, 1)) - matrix) < 0.5 * drawn.std((0, 1))).all()


def to_calibrate(name):
    sd, options = InverseGamma(5, 3), {"genetic": {"id": ANIMAL}, "beta_prior": (0, 1), "lkj": 2}
    priors = {"id": sd, "residual": sd}
    if name == "two traits":
        return mixed(BOTH, records(), priors=priors | {"residual": InverseWishart(6, 4)}, **options)
    if name == "maternal":
        options["genetic"] = {("id", "dam"): ANIMAL}
        return mixed(
            "a ~ (1 | id) + (1 | dam)",
            records(),
            priors={"id_dam": HalfT(1, 8), "residual": sd},
            **options,
        )
    if name == "slopes":
        return mixed("a ~ (x | id)", records(), priors=priors, **options)
    table = pd.concat([records(k) for k in range(3)])
    options["beta_prior"] = (0, 0.4)
    formulas = ["a ~ (1 | id)", "ill ~ x + (1 | id)"]
    return mixed(formulas, table, family=["normal", "binomial"], priors=priors, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two traits", "maternal", "slopes", "threshold"])
def test_calibration(name):
    if name != "two traits" and not os.environ.get("JBAYES_ALL_FAMILIES"):
        pytest.skip("set JBAYES_ALL_FAMILIES=1")
    result = jb.calibrate(to_calibrate(name), replicates=150, seed=1, target_ess=200)
    assert result.passed, result


def test_a_posterior_with_the_traits_in_another_order_is_refused():
    options = {"genetic": {"id": ANIMAL}, "variances": {"id": np.eye(2), "residual": np.eye(2)}}
    model, swapped = (mixed(each, records(), **options) for each in (BOTH, BOTH[::-1]))
    for posterior in jb.exact(model), jb.exact(model).sample(10):
        with pytest.raises(jb.InputError, match="of another model"):
            swapped.breeding_values(posterior)


def test_a_blank_dam_is_the_unknown_dam_of_its_calf():
    table = PEDIGREE[3:].assign(a=np.sin(np.arange(37)))
    options = {
        "genetic": {("id", "dam"): ANIMAL},
        "variances": {"id_dam": np.eye(2), "residual": 1},
    }
    zeros, blanks = (
        jb.exact(mixed("a ~ (1 | id) + (1 | dam)", each, unknown_groups="own", **options)).summary()
        for each in (table, table.assign(dam=table.dam.where(table.dam > 0)))
    )
    pd.testing.assert_frame_equal(zeros, blanks)


def test_linear_sends_a_list_of_formulas_to_mixed():
    table = {"a": [1.0, 2, 4, 3], "b": [2.0, 1, 0, 5], "x": [0, 1, 2, 3]}
    for options in {}, {"offset": "x"}:
        with pytest.raises(jb.InputError, match=r"several traits, use jb\.models\.mixed"):
            jb.models.linear(["a ~ x", "b ~ x"], table, **options)


def test_a_printed_fit_has_the_cutpoints_and_not_their_gaps():
    model = mixed(["score ~ x", "b ~ 1"], records(), family=["ordinal", "normal"])
    gaps = np.random.default_rng(0).gamma(9, 0.1, (4, 200, 2))
    draws, coords = {"gaps": gaps, "cutpoints": gaps.cumsum(-1)}, model.coords["cutpoint"]
    dims = {name: model.dims[name] for name in draws}
    fit = jb.Fit.from_draws(draws, dims=dims, coords={"cutpoint": coords})
    assert "cutpoints[score" in str(fit) and "gaps[" not in str(fit)
    assert len(fit.summary("gaps")) == 2
