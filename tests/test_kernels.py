"""Several kernels, genotype by environment, a pedigree beside markers, and the spectral sampler."""

import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import ignoring_convergence
from invariance import LIMIT, bounded, largest_z
from kernel_cases import GENOTYPES, LINES, PEDIGREE, TRIAL, beside_markers
from scipy import stats

import jbayes as jb
from jbayes.models import markers, mixed
from jbayes.models.core import density
from jbayes.models.spectral import sampler
from jbayes.priors import HalfT, InverseGamma

_ped = jb.Pedigree(PEDIGREE)
_ids = _ped.ids.astype(int)
A = pd.DataFrame(np.linalg.inv(_ped.inverse().toarray()), _ids, _ids)
_centred = GENOTYPES - GENOTYPES.mean()
G = _centred @ _centred.T / 6
ENVS = ["dry", "hot", "wet"]
E = pd.DataFrame([[1, 0.6, -0.2], [0.6, 1.5, 0], [-0.2, 0, 1]], ENVS, ENVS)
BOTH = {"pedigree": jb.Animal(PEDIGREE), "genomic": jb.Animal(matrix=G)}
GXE = "y ~ x + (1 | line) + (1 | line:env)"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def among(matrix, column, table=TRIAL):
    return matrix.loc[table[column], table[column]].to_numpy()


def same(column, table=TRIAL):
    return 1.0 * (table[column].to_numpy()[:, None] == table[column].to_numpy())


@pytest.mark.parametrize(
    ("genetic", "terms"),
    [
        (
            {"line": BOTH},
            {
                "line_pedigree": (A, None),
                "line_genomic": (G, None),
                "line_pedigree:env": (A, "same"),
                "line_genomic:env": (G, "same"),
            },
        ),
        (
            {"line": BOTH, "env": jb.Kernel(E), "line:env": "pedigree"},
            {"line_pedigree": (A, None), "line_genomic": (G, None), "line_pedigree:env": (A, E)},
        ),
        (
            {"line": BOTH["genomic"], "env": jb.Kernel()},
            {"line": (G, None), "line:env": (G, "same")},
        ),
        ({"line": BOTH["genomic"]}, {"line": (G, None), "line:env": ("same", "same")}),
        (
            {"line": {"g": BOTH["genomic"]}, "line:env": jb.Kernel()},
            {"line_g": (G, None), "line:env": ("same", "same")},
        ),
    ],
)
def test_blups_equal_those_of_the_dense_covariance(genetic, terms):
    def factor(matrix, column):
        if matrix is None:
            return 1
        return same(column) if isinstance(matrix, str) else among(matrix, column)

    variances = {name: 0.3 + 0.2 * index for index, name in enumerate(terms)}
    parts = {n: variances[n] * factor(a, "line") * factor(b, "env") for n, (a, b) in terms.items()}
    model = mixed(GXE, TRIAL, genetic=genetic, variances=variances | {"residual": 0.5}, weights="w")
    assert [grouping.name for grouping in model.groupings] == list(terms)
    X, inverse = (
        np.c_[np.ones(45), TRIAL.x],
        np.linalg.inv(sum(parts.values()) + np.diag(0.5 / TRIAL.w)),
    )
    P = inverse - inverse @ X @ np.linalg.solve(X.T @ inverse @ X, X.T @ inverse)
    exact = jb.exact(model)
    for grouping in model.groupings:
        found, V = exact.summary(f"u_{grouping.name}").iloc[grouping.level], parts[grouping.name]
        np.testing.assert_allclose(found["mean"], V @ P @ TRIAL.y, atol=1e-7)
        np.testing.assert_allclose(found["sd"] ** 2, np.diagonal(V - V @ P @ V), atol=1e-7)


def test_h2_sums_the_additive_kernels_alone():
    genetic = {"line": BOTH | {"dominance": jb.Kernel(G * G)}, "line:env": "genomic"}
    model = mixed(GXE + " + (1 | line)", TRIAL, genetic=genetic)
    rng = np.random.default_rng(0)
    p = {name: rng.uniform(0.5, 2, support.shape) for name, support in model.params.items()}
    shares = {
        g.name: p[f"u_{g.name}"][g.level].var()
        if g.related and g.relatives.pedigree is None
        else p[f"sd_{g.name}"] ** 2
        for g in model.groupings
    }
    found, total = model.derived(p, model.data), sum(shares.values()) + p["sigma"] ** 2
    additive = shares["line_pedigree"] + shares["line_genomic"]
    assert {name for name in found if "h2" in name} == {"h2", "h2_line_pedigree", "h2_line_genomic"}
    assert found["h2"] == pytest.approx(additive / total)
    assert found["repeatability"] == pytest.approx((additive + shares["line_pe"]) / total)
    assert [part.name for part in model.merit().parts] == ["line_pedigree", "line_genomic"]


def test_new_rows_find_their_cells_and_others_are_refused():
    rows = pd.concat([TRIAL, pd.DataFrame({"line": [22], "env": ["wet"], "x": [0]})])
    model = mixed(GXE, rows, genetic={"line": BOTH})
    new = pd.DataFrame({"line": ["022"], "env": ["wet"], "x": [1]})
    levels = model.data_for(new)["rows"].levels
    assert [g.ids[i[0]] for g, i in zip(model.groupings, levels, strict=True)][2:] == ["22:wet"] * 2
    with pytest.raises(jb.InputError, match=r"22:dry.*response is blank"):
        model.data_for(new.assign(env="dry"))


def test_several_traits_take_several_kernels():
    table = TRIAL.assign(z=TRIAL.y[::-1].to_numpy())
    genetic = {"line": BOTH, "line:env": "genomic"}
    model = mixed([GXE, "z" + GXE[1:]], table, genetic=genetic)
    assert model.params["u_line_genomic"].shape == (len(LINES), 2)
    assert model.traced_derived().program.results["h2"].shape == (2,)


BAD = G - 0.2 * np.eye(len(G))


@pytest.mark.parametrize(
    ("formula", "genetic", "options", "message"),
    [
        *(
            (
                "I(y > 0) ~ (1 | line)",
                {"line": BOTH | {"bad": jb.Animal(matrix=BAD)}},
                options,
                "line_bad is not positive semi-definite",
            )
            for options in ({}, {"family": "binomial"}, {"variances": {"line_bad": 1}})
        ),
        (["y ~ (1 | line)", "x ~ (1 | line)"], {"line": jb.Animal(matrix=BAD)}, {}, "semi-def"),
        ("y ~ (0 + env | line)", {"line": jb.Animal(matrix=BAD)}, {}, "line is not positive semi"),
        ("y ~ (1 | line:env)", {"line": jb.Kernel(BAD)}, {}, "line is not positive semi"),
        (
            GXE,
            {"line": BOTH, "env": jb.Kernel(E - 0.9 * np.eye(3))},
            {},
            "env is not positive semi",
        ),
        (GXE, {"line": BOTH, "env": jb.Kernel(E.iloc[:2, :2])}, {}, "not in the .* matrix: wet"),
        (GXE, {"line": BOTH | {"again": jb.Animal(matrix=2 * G)}}, {}, "cannot tell"),
        (GXE, {"line": BOTH, "line:env": "genomics"}, {}, "Did you mean 'genomic'"),
        (GXE, {"line": {"genomic": G}}, {}, "must be jb.Animal"),
        (GXE, {"line": {}}, {}, "name each kernel"),
        (GXE, {"line": BOTH | {"sire": jb.Sire()}}, {}, "both jb.Animal and jb.Sire"),
        ("y ~ (1 | line)", {"line": BOTH, "env": jb.Kernel()}, {}, "env"),
        ("y ~ (x | line)", {"line": BOTH}, {"method": "spectral"}, "terms without slopes"),
    ],
)
def test_bad_input_is_refused_with_its_cause(formula, genetic, options, message):
    with pytest.raises(jb.InputError, match=message):
        mixed(formula, TRIAL, genetic=genetic, **options)


PROPER = {"beta_prior": (0.3, 1), "weights": "w"}
RESIDUAL = {"residual": InverseGamma(4, 1)}
MODELS = {
    "kernels": lambda: mixed(
        "y ~ x + (1 | line)",
        TRIAL,
        genetic={"line": BOTH},
        priors=RESIDUAL | {"line_pedigree": HalfT(1, 8), "line_genomic": InverseGamma(3, 2)},
        method="spectral",
        **PROPER,
    ),
    "known variances": lambda: mixed(
        GXE,
        TRIAL,
        genetic={"line": BOTH["genomic"]},
        priors={"line:env": HalfT(1, 8)},
        variances={"line": 0.7, "residual": 0.4},
        method="spectral",
        **PROPER,
    ),
    "ridge": lambda: markers(
        "y ~ x",
        TRIAL[:10],
        GENOTYPES,
        id="line",
        prior="ridge",
        priors=RESIDUAL | {"marker/residual": InverseGamma(3, 1)},
        **PROPER,
    ),
    **{
        f"{prior} and a pedigree": lambda prior=prior: beside_markers(
            prior, priors=RESIDUAL | {"line": HalfT(1, 8), "genomic": HalfT(1, 8)}, **PROPER
        )
        for prior in ("ridge", "bayes_c")
    },
}


def joint_z(model):
    target = model.target()
    values = jax.tree.map(jnp.asarray, target.data)

    def transition(key, p, y):
        here, keys = target.replace(data=values | y), jb.random.split(key, 3)
        theta = here.unconstrain(jax.tree.map(lambda x: x[..., None], dict(p)))
        state = model.sampler.init(key, theta, here)
        if hasattr(state, "log_step"):
            state = state._replace(log_step=jnp.sign(jb.random.normal(keys[0], 1)) / 2)
        state, _ = model.sampler.step(keys[1], state, here, (), jb.Clock(0, 0.0))
        drawn = model.sampler.emit(keys[2], state, here)
        return {name: drawn[name][..., 0] for name in p}

    def statistics(p, y):
        full = values["known"] | p
        # Each term's whitened effects are standard normal, in directions without records too.
        white = [t.structure.whiten(t.effects(p))[:, 0] / full[t.sd] for t in values["terms"]]
        white += [p["effect"] / p["sd_marker"]] if "effect" in p else []
        misfit = density.log_likelihood(p, values | y).mean() + jnp.log(full["sigma"]) + 1
        scalars = [value for value in p.values() if value.size <= 2]
        return bounded(*scalars, misfit, *((z**2).mean() for z in white), *(z[-1] for z in white))

    return largest_z(
        lambda key: model.sample_prior(key, values),
        lambda key, p: model.simulate(key, p, values),
        transition,
        statistics,
        runs=3000,
        length=4,
    )


@pytest.mark.parametrize(
    "name", ["kernels", "ridge", *map(slow, list(MODELS)[1::2]), slow("bayes_c and a pedigree")]
)
def test_the_spectral_samplers_keep_the_joint_distribution(name):
    model = MODELS[name]()
    assert model.method == "spectral" and joint_z(model) < LIMIT


@pytest.mark.slow
def test_trading_two_terms_at_even_shares_fails_that_test(monkeypatch):
    def broken(key, p, overlap, data, right=sampler.between_terms):
        return right(key, p, overlap.replace(share=(overlap.share > 0) / 2), data)

    monkeypatch.setattr(sampler, "between_terms", broken)
    assert joint_z(MODELS["kernels"]()) > LIMIT


@pytest.mark.slow
def test_a_default_fit_of_precise_replicates_matches_quadrature():
    """The records pin the sum of the two terms, so only their own move can trade them.

    It is in float32, which rounds where this sampler divides by small eigenvalues.
    """
    rng, count = np.random.default_rng(0), 160
    X = rng.normal(size=(2, count, 200)) * np.geomspace(3, 0.1, 200) / 15
    names, kernels = np.arange(1, count + 1), X @ X.mT
    value = 50 + (X @ rng.normal(size=(2, 200, 1))).sum(0)[:, 0]
    y = value + rng.normal(0, 0.05, (4, count))
    genetic = {
        "line": {k: jb.Animal(matrix=K, ids=names) for k, K in zip("ab", kernels, strict=True)}
    }
    table = pd.DataFrame({"line": np.tile(names, 4), "y": y.ravel()})
    model = mixed("y ~ (1 | line)", table, genetic=genetic, variances={"residual": 0.05**2})
    fit = jb.sample(model, seed=1, dtype="float32")
    assert model.method == "spectral" and fit.converged
    grid = np.stack(np.meshgrid(*[np.linspace(0.3, 1.9, 25)] * 2)).reshape(2, -1)
    logs, contrasts = np.zeros(len(grid.T)), np.linalg.svd(np.ones((1, count)))[2][1:]
    rotated, means = contrasts @ kernels @ contrasts.T, contrasts @ y.mean(0)
    for index, sds in enumerate(grid.T):
        root = np.linalg.cholesky(
            np.tensordot(sds**2, rotated, 1) + np.eye(count - 1) * 0.05**2 / 4
        )
        logs[index] = -np.log(root.diagonal()).sum() - (np.linalg.solve(root, means) ** 2).sum() / 2
    for sd, term in zip(grid, model.data["terms"], strict=True):
        logs += stats.t.logpdf(sd / term.priors[0].scale, 3)
    mass, found = np.exp(logs - logs.max()), fit.summary(["sd_line_a", "sd_line_b"])
    mean = grid @ mass / mass.sum()
    assert (abs(found["mean"] - mean) < 4 * found.mcse).all()
    np.testing.assert_allclose(found.sd, np.sqrt(grid**2 @ mass / mass.sum() - mean**2), rtol=0.09)


def test_a_pedigree_beside_markers_has_a_total_h2():
    model, rng = beside_markers(), np.random.default_rng(0)
    p = {name: rng.uniform(0.2, 0.9, support.shape) for name, support in model.params.items()}
    additive = (_centred.loc[TRIAL.line] @ p["effect"]).var(ddof=0) + p["sd_line"] ** 2
    found = model.derived(p, jax.tree.map(jnp.asarray, model.data))
    assert found["h2"] == pytest.approx(additive / (additive + p["sigma"] ** 2))
    assert found["h2"] == pytest.approx(found["h2_line"] + found["h2_genomic"])


@pytest.mark.slow
def test_such_a_run_of_0_3_0_goes_on_with_its_own_sampler_and_quantities(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "3" / "markers", tmp_path / "copy")
    settings = {"chains": 2, "warmup": 20, "draws": 8, "seed": 1}
    with ignoring_convergence(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*could not be checked")
        fit = jb.load(folder / "fit.nc", beside_markers())
        resumed = jb.sample(beside_markers(), checkpoint=folder / "checkpoint", **settings)
        fit.extend(8).save(folder / "again.nc")
        again = jb.load(folder / "again.nc", beside_markers()).extend(8)
    assert np.array_equal(resumed.draws["h2_line"], fit.draws["h2_line"])
    assert np.array_equal(again.draws["h2_line"][:, :8], fit.draws["h2_line"])
    assert again.draws["h2_line"].shape == (2, 24)
