"""A study on disk refuses an edit that would change its table, and takes any other."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jbayes as jb
from jbayes.studies import resuming

CLOSED_FORM = """
import numpy as np
import jbayes as jb

RATE, SLOPE, LEVELS = 0.01, 2.0, {"cut": 2.0}

def noise(rng, n):
    return rng.normal(size=n) * np.where(rng.random(n) < RATE, 10, 1)

def simulate(rng, n):
    x = rng.normal(size=n)
    y = 1 + SLOPE * x + noise(rng, n)
    data = {"x": x, "y": y, "z": rng.uniform(size=n), "site": ["a", "b"] * (n // 2)}
    return data, {"beta[x]": SLOPE, "sigma": 1.0}

def method(data, n):
    prior = jb.priors.ConjugateNormal(mean=2.0, scale=3.0)
    return jb.models.linear("y ~ x", data, prior=prior)

def above(fit, data, truth):
    return fit.table()[1]["mean"][1] > LEVELS["cut"]

def spread(fit, data, truth):
    return data["z"].std() + data["site"].count("a")

STUDY = dict(simulate=simulate, methods={"m": method}, grid={"n": [12]}, replicates=30, batch=15)
STUDY["statistics"] = {"above": above, "spread": spread}
"""
SAMPLED = """
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
import jbayes as jb

MU, OUTLIERS, CENTRES, FLOOR = 1.5, 0.01, np.array([2.0, 0.5]), np.array([-50.0])

def simulate(key, n):
    first, second = jax.random.split(key)
    wild = jax.random.uniform(first, (n,)) < OUTLIERS
    return {"y": MU + jax.random.normal(second, (n,)) * jnp.where(wild, 10, 1)}, {"mu": MU}

@jax.jit
def log_prior(mu, sd):
    return norm.logpdf(mu, CENTRES[0], sd).sum()

def log_density(p, data):
    inside = jnp.where(p["mu"][0] < 40, 0, -jnp.inf)
    return log_prior(p["mu"], data["sd"]) + norm.logpdf(data["y"], p["mu"], 1.0).sum() + inside

def derived(p, data):
    return {"square": p["mu"][0] ** 2}

def method(data, n):
    params = {"mu": jb.interval(FLOOR, 50)}
    model = jb.Model(log_density, params, data | {"sd": 3.0}, derived=derived)
    return model, jb.RandomWalk(0.01)

def tail(fit, data, truth):
    return np.mean(fit.draws["mu"] > truth["mu"] + 0.1)

STUDY = dict(simulate=simulate, methods={"m": method}, grid={"n": [12]}, replicates=30, batch=15)
STUDY |= dict(statistics={"tail": tail}, chains=8, warmup=50, draws=600)
"""
# A script, some of its text, and what that becomes. The default tests try the first eight.
EDITS = [
    (CLOSED_FORM, "mean=2.0", "mean=-2.0"),
    (CLOSED_FORM, '"beta[x]": SLOPE', '"beta[x]": -SLOPE'),
    (CLOSED_FORM, "[1] > LEVELS", "[1] < LEVELS"),
    (CLOSED_FORM, "= 0.01,", "= 0.05,"),
    (SAMPLED, "[2.0, 0.5]", "[-2.0, 0.5]"),
    (SAMPLED, "1.5, 0.01", "1.5, 0.05"),
    (SAMPLED, "+ 0.1)", "+ 0.11)"),
    (SAMPLED, "[-50.0]", "[-50.00000001]"),
    (CLOSED_FORM, "mean=2.0", "mean=2.001"),
    (CLOSED_FORM, "scale=3.0", "scale=3.01"),
    (CLOSED_FORM, ", prior=prior", ""),
    (CLOSED_FORM, '"y ~ x"', '"y ~ x + z"'),
    (CLOSED_FORM, '"y ~ x"', '"y ~ 0 + x"'),
    (CLOSED_FORM, '"y ~ x"', '"I(-y) ~ x"'),
    (CLOSED_FORM, '"y ~ x", data', '"y ~ x", {k: v[1:] for k, v in data.items()}'),
    (CLOSED_FORM, '"y ~ x", data', '"y ~ x", data | {"y": data["y"].round(3)}'),
    (CLOSED_FORM, '"y ~ x", data', '"y ~ x", data | {"y": data["y"].clip(-3, 5)}'),
    (CLOSED_FORM, "prior=prior)", "prior=prior), jb.NUTS()"),
    (CLOSED_FORM, '"sigma": 1.0', '"sigma": 1.0001'),
    (CLOSED_FORM, ', "sigma": 1.0', ""),
    (CLOSED_FORM, '"sigma": 1.0', '"sigma": 1.0, "beta[Intercept]": 1'),
    (CLOSED_FORM, "0.01, 2.0", "0.01, -2.0"),
    (CLOSED_FORM, "y = 1 +", "y = -1 +"),
    (CLOSED_FORM, "y = 1 +", "y = 1.000001 +"),
    (CLOSED_FORM, "+ noise(", "- noise("),
    (CLOSED_FORM, "return rng.normal(size=n)", "return rng.standard_t(30, size=n)"),
    (CLOSED_FORM, "x = rng.normal(size=n)", "x = np.sort(rng.normal(size=n))"),
    (CLOSED_FORM, "x = rng.normal(size=n)", "x = -rng.normal(size=n)"),
    (CLOSED_FORM, "rng.uniform(size=n)", "rng.uniform(0, 2, size=n)"),
    (CLOSED_FORM, '["a", "b"]', '["a", "a"]'),
    (CLOSED_FORM, '"cut": 2.0', '"cut": 1.5'),
    (CLOSED_FORM, '["mean"][1]', '["q2.5"][1]'),
    (CLOSED_FORM, ".std()", ".std(ddof=1)"),
    (CLOSED_FORM, '{"above": above, "spread": spread}', '{"above": spread, "spread": above}'),
    (CLOSED_FORM, "batch=15", "batch=10"),
    (SAMPLED, "= 1.5,", "= -1.5,"),
    (SAMPLED, '{"mu": MU}', '{"mu": -MU}'),
    (SAMPLED, "MU + jax", "MU - jax"),
    (SAMPLED, "first, second =", "second, first ="),
    (SAMPLED, '"sd": 3.0', '"sd": 3.000001'),
    (SAMPLED, "CENTRES[0]", "CENTRES[1]"),
    (SAMPLED, 'p["mu"], 1.0)', 'p["mu"], 1.000001)'),
    (SAMPLED, "return norm.logpdf(mu", "return jax.scipy.stats.cauchy.logpdf(mu"),
    (SAMPLED, "[0] < 40", "[0] < 1.6"),
    (SAMPLED, "** 2}", "** 3}"),
    (SAMPLED, '"square"', '"power"'),
    (SAMPLED, 'data | {"sd"', '{"y": -data["y"], "sd"'),
    (SAMPLED, "RandomWalk(0.01)", "RandomWalk(0.02)"),
    (SAMPLED, "jb.RandomWalk(0.01)", "jb.NUTS()"),
    (SAMPLED, "derived=derived", 'derived=derived, tail_index={"square": 1}'),
    (SAMPLED, "derived=derived", 'derived=derived, dims={"mu": ["a"]}, coords={"a": ["b"]}'),
    (SAMPLED, "np.mean(fit", "1 - np.mean(fit"),
    (SAMPLED, "draws=600", "draws=601"),
]
HARMLESS = [
    (CLOSED_FORM, "def noise", "# A comment.\ndef noise"),
    (CLOSED_FORM, 'data["z"].std()', 'np.std(data["z"])'),
    (CLOSED_FORM, "y = 1 + SLOPE * x +", "y = (1 + SLOPE * x) * (1 + 1e-14) +"),
    (SAMPLED, "tail(fit, data, truth):", 'tail(fit, data, truth):\n    "A docstring."'),
    (SAMPLED, '"sd": 3.0', '"sd": 3.0 + 1e-14'),
    (SAMPLED, "[2.0, 0.5]", "[2.0 + 1e-14, 0.5]"),
    (SAMPLED, "[-50.0]", "[-50.0 + 1e-13]"),
]


def run(script, path, seed=0, old="", new="", **changes):
    """As a new process would, the script makes all its functions afresh."""
    assert old in script
    names = {"__name__": "script"}
    exec(script.replace(old, new), names)
    return jb.study(**names["STUDY"] | changes, seed=seed, path=path)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*")}


def accepted(edits, folder, seed):
    folders = {CLOSED_FORM: folder / "closed", SAMPLED: folder / "sampled"}
    for script, path in folders.items():
        run(script, path, seed)
    before, passed = files(folder), []
    for script, old, new in edits:
        try:
            run(script, folders[script], seed, old, new)
            passed.append(new)
        except jb.InputError as error:
            assert "was made with" in str(error), new
    assert edits is HARMLESS or passed or files(folder) == before
    return passed


def test_edits_are_refused_and_nothing_is_touched(tmp_path):
    assert accepted(EDITS[:8], tmp_path, 0) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_fifty_edits(tmp_path, seed):
    assert len(EDITS) >= 50 and accepted(EDITS, tmp_path, seed) == []


def test_comments_and_last_digits_are_no_edits(tmp_path):
    assert len(accepted(HARMLESS, tmp_path, 0)) == len(HARMLESS)


def test_an_unedited_study_fits_nothing_again(tmp_path, monkeypatch):
    stored = run(SAMPLED, tmp_path).table
    monkeypatch.setattr(resuming, "table_of", None)
    assert run(SAMPLED, tmp_path, replicates=45).table[: len(stored)].equals(stored)


def test_a_new_method_must_see_the_stored_data(tmp_path):
    run(CLOSED_FORM, tmp_path)
    with pytest.raises(jb.InputError, match=r"'m'.*simulated data"):
        run(CLOSED_FORM.replace('{"m":', '{"other":'), tmp_path, 0, "y = 1 +", "y = 2 +")


def test_under_other_versions_the_density_decides(tmp_path):
    run(SAMPLED, tmp_path)
    for path in tmp_path.glob("*/0*.json"):
        record = json.loads(path.read_text())
        record["versions"] += ".1"
        record["fingerprints"]["code"]["hash"] = record["statistics"]["tail"]["hash"] = "other"
        path.write_text(json.dumps(record | {"python": "other"}))
    for old, new in ("[2.0, 0.5]", "[2.00001, 0.5]"), ("** 2}", "** 3}"), ("+ 0.1)", "+ 0.2)"):
        with pytest.raises(jb.InputError, match="was made with"):
            run(SAMPLED, tmp_path, 0, old, new)
    assert run(SAMPLED, tmp_path).missing == 0


@pytest.fixture(scope="module")
def without_records(tmp_path_factory):
    """A study as format 1 left it, whose draws today's sampler cannot repeat."""
    folder = tmp_path_factory.mktemp("study")
    study = run(SAMPLED.replace('{"m":', '{"earlier":'), folder / "other")
    run(SAMPLED, folder / "study")
    for path in (folder / "study").glob("*/*.parquet"):
        table = study.table[study.table["replicate"] // 15 == int(path.name[:9]) // 15]
        table.assign(method="m").to_parquet(path, index=False)
        path.with_suffix(".json").unlink()
    return folder / "study"


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("", "", None),
        ('{"mu": MU}', '{"mu": -MU}', "true values"),
        ("1.5, 0.01", "1.5, 0.05", "posteriors"),
        ('"sd": 3.0', '"sd": 0.7', "posteriors"),
        ("np.mean(fit", "1 - np.mean(fit", "statistic 'tail'"),
    ],
)
def test_batches_without_records_are_fitted_again(without_records, tmp_path, old, new, part):
    folder = shutil.copytree(without_records, tmp_path / "copy")
    if part:
        with pytest.raises(jb.InputError, match=part):
            run(SAMPLED, folder, 0, old, new)
    else:
        table = run(SAMPLED, folder).table
        assert np.array_equal(table["mean"], jb.load_study(without_records).table["mean"])
    assert len(list(folder.glob("*/0*.json"))) == (0 if part else 2)


def write(folder):
    """Made the files in stored/2."""
    run(CLOSED_FORM, folder / "closed_form_study", replicates=15)
    run(SAMPLED, folder / "study", replicates=15)


@pytest.mark.filterwarnings("ignore:.*could not be checked")
@pytest.mark.parametrize("name", ["closed_form_study", "study"])
def test_a_format_2_study_takes_more_replicates(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "2" / name, tmp_path / "copy")
    script, stored = SAMPLED if name == "study" else CLOSED_FORM, jb.load_study(folder).table
    table = run(script, folder).table
    assert len(table) == 2 * len(stored) and table[: len(stored)].equals(stored)


def test_conditions_that_the_grid_leaves_out_are_checked_too(tmp_path):
    def study(n, sd):
        def simulate(rng, n):
            return rng.normal(0, sd, n), {"sigma": sd}

        methods = {"exact": lambda data, n: jb.models.linear("y ~ 1", {"y": data})}
        return jb.study(simulate, methods, {"n": [n]}, 5, path=tmp_path, seed=1)

    study(10, 1.0)
    with pytest.raises(jb.InputError, match=r"'n': 10.*difference"):
        study(20, 2.0)
    study(20, 1.0)
    assert set(jb.load_study(tmp_path).table["n"]) == {10, 20}
