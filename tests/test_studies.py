import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import stored_cases
from jax.scipy.stats import norm
from matplotlib import pyplot
from scipy import stats

import jbayes as jb
from jbayes.studies import batch, sharing
from jbayes.studies.building import Outputs
from jbayes.studies.design import StudyDesign, Task

ORDER = ["n", "method", "replicate", "parameter"]


def simulate(key, n):
    return {"y": 2 + jb.random.normal(key, n)}, {"mu": 2.0}


def shrunk(weight):
    """A N(0, 1 / weight) prior on a normal mean."""

    def build(data, n):
        def draw(key, p, data):
            return (data["y"].sum() + (n + weight) ** 0.5 * jb.random.normal(key)) / (n + weight)

        return jb.Model(None, {"mu": jb.real()}, data), jb.Gibbs({"mu": draw})

    return build


def run(**changes):
    methods = {"flat": shrunk(0), "shrunk": shrunk(4)}
    settings = {
        "grid": {"n": [4, 12]},
        "replicates": 60,
        "batch": 20,
        "seed": 1,
        "draws": 300,
        "warmup": 0,
    }
    return jb.study(**{"simulate": simulate, "methods": methods} | settings | changes)


def rows(study):
    return study.table.sort_values(ORDER, ignore_index=True)


@pytest.fixture(scope="module")
def plain():
    return run()


@pytest.mark.slow
def test_the_summary_has_the_known_operating_characteristics():
    study = run(replicates=600, statistics={"ybar": lambda fit, data, truth: data["y"].mean()})
    for row in study.summary().query("fits == 'all'").itertuples():
        total = row.n + 4 * (row.method == "shrunk")
        bias, sd, half = 2 * row.n / total - 2, row.n**0.5 / total, 1.96 / total**0.5
        coverage = stats.norm.cdf(half, bias, sd) - stats.norm.cdf(-half, bias, sd)
        assert abs(row.bias - bias) < 4 * row.bias_se and row.bias_se == pytest.approx(
            sd / 600**0.5, rel=0.15
        )
        assert abs(row.rmse - np.hypot(bias, sd)) < 4 * row.rmse_se
        assert abs(row.coverage - coverage) < 4 * row.coverage_se
        assert row.width == pytest.approx(2 * half, rel=0.01) and row.replicates == 600
    assert (study.table.groupby(["n", "replicate"])["ybar"].nunique() == 1).all()
    assert len(study.plot("mu").axes) == 4
    pyplot.close("all")


def test_data_depend_on_seed_condition_and_number_alone():
    seen = {
        "statistics": {"first": lambda fit, data, truth: data["y"][0]},
        "methods": {"flat": shrunk(0)},
    }
    few = run(grid={"n": 12}, replicates=20, **seen).table
    more = run(grid={"n": [4, 12]}, batch=30, **seen).table.query("n == 12")
    assert np.array_equal(few["first"], more["first"][:20]) and more["first"].nunique() == 60


def test_jeffreys_intervals_cover_and_need_no_mcmc():
    def regression(rng):
        x = rng.normal(size=8)
        return {"x": x, "y": 1 + 2 * x + 3 * rng.normal(size=8)}, {"beta": [1, 2], "sigma": 3}

    study = jb.study(
        regression, {"jeffreys": lambda d: jb.models.linear(d["x"][:, None], d["y"])}, seed=1
    )
    table = study.summary()
    assert (abs(table["coverage"] - 0.95) < 3 * (0.95 * 0.05 / 1000) ** 0.5).all() and len(
        table
    ) == 6
    assert study.table["ess_bulk"].isna().all()


def test_failures_are_counted_and_summarised_both_ways():
    def fragile(data, n):
        if data["y"][0] > 3:
            raise jb.InputError("too large")
        model = jb.Model(
            lambda p, d: norm.logpdf(d["y"], p["mu"]).sum() + 0 * jnp.log(d["y"][0] - 1),
            {"mu": jb.real()},
            data,
        )
        return model, jb.RandomWalk(1.0)

    study = run(
        methods={"fragile": fragile},
        grid={"n": 4},
        warmup=20,
        draws=160,
        statistics={"y": lambda fit, data, truth: 0},
    )
    status = study.table["status"].value_counts()
    every, good = (
        study.summary().query(f"fits == '{fits}'").iloc[0] for fits in ("all", "converged")
    )
    assert (every["failed"], every["unconverged"], good["replicates"]) == tuple(
        status[["failed", "unconverged", "converged"]]
    )
    assert every["coverage"] <= 1 - status["failed"] / 60 < good["coverage"]
    assert {"too large", "The log d"} <= set(study.table["problem"].str[:9])


def test_shards_and_restarts_change_nothing(tmp_path, plain, monkeypatch):
    assert run(path=tmp_path, shard=(0, 3)).missing == 160
    os.truncate(next(tmp_path.glob("*/*.parquet")), 100)
    assert "INCOMPLETE" in repr(run(path=tmp_path, shard=(2, 3)))
    done, fit_batch = [], batch.fit_batch
    monkeypatch.setattr(batch, "fit_batch", lambda *args: done.append(args) or fit_batch(*args))
    finished = run(path=tmp_path, seed=None, batch=None)
    assert len(done) == 5 and finished.missing == 0
    for study in finished, jb.load_study(tmp_path):
        pd.testing.assert_frame_equal(rows(study), rows(plain), check_exact=True)
    assert len(run(path=tmp_path, replicates=80).table) == 320 and len(done) == 9
    for change, message in [
        ({"seed": 2}, "seed"),
        ({"draws": 9}, "draws"),
        ({"methods": {"flat": shrunk(1)}}, "code"),
    ]:
        with pytest.raises(jb.InputError, match=message):
            run(path=tmp_path, **change)


def test_a_method_that_captures_its_data_is_refused():
    def captures(data, n):
        return jb.Model(lambda p, _: norm.logpdf(data["y"], p["mu"]).sum(), {"mu": jb.real()})

    with pytest.raises(jb.InputError, match="other code for each data set"):
        run(methods={"captures": captures})


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_same_table(tmp_path, plain):
    distributed = pytest.importorskip("distributed")
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "dashboard_address": None,
        "host": "127.0.0.1",
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        victim, written = next(iter(client.run(os.getpid).values())), []

        def kill_midway():
            deadline = time.monotonic() + 120
            while not any(tmp_path.glob("*/*.parquet")) and time.monotonic() < deadline:
                time.sleep(0.01)
            os.kill(victim, signal.SIGKILL)
            written.extend(tmp_path.glob("*/*.parquet"))

        killer = threading.Thread(target=kill_midway)
        killer.start()
        study = run(client=client, path=tmp_path)
        killer.join()
        with pytest.raises(jb.InputError, match="code"):
            run(client=client, path=tmp_path, methods={"flat": shrunk(1)})
    assert 0 < len(written) < 12
    pd.testing.assert_frame_equal(rows(study), rows(plain), check_exact=True)


def test_a_method_that_captures_or_ignores_its_data_is_refused():
    def captured(data, n):
        sampler = jb.Gibbs({"mu": lambda key, p, _: data["y"][0] + jb.random.normal(key)})
        return jb.Model(None, {"mu": jb.real()}, data), sampler

    with pytest.raises(jb.InputError, match="other code for each data set"):
        run(methods={"captured": captured})
    with pytest.raises(jb.InputError, match="same data in every replicate"):
        run(methods={"fixed": lambda data, n: shrunk(0)({"y": np.ones(n)}, n)})
    with pytest.raises(jb.InputError, match="grid uses width"):
        run(grid={"width": [1]})


@pytest.mark.parametrize("sampled", [False, True])
def test_each_replicate_is_labelled_by_its_own_levels(sampled):
    def simulate(rng):
        level, effect = [("b", 5), ("c", -5)][rng.integers(2)]
        y = np.repeat([0, effect], 10) + rng.normal(size=20)
        return {"g": ["a"] * 10 + [level] * 10, "y": y}, {"beta[g[T.b]]": 5, "beta[g[T.c]]": -5}

    def method(data):
        model = jb.models.linear("y ~ g", data)
        return (model, model.sampler) if sampled else model

    table = jb.study(simulate, {"m": method}, replicates=12, seed=1).table.dropna(subset="truth")
    assert table["parameter"].nunique() == 2 and (table["mean"] - table["truth"]).abs().max() < 2


@pytest.mark.parametrize("way", ["closure", "global", "bound", "numpyro", "callback"])
@pytest.mark.parametrize("seed", range(3))
def test_a_captured_count_is_refused_however_rarely_it_differs(way, seed):
    def rare(rng):
        return int(rng.binomial(3, 0.03)), {"p": 0.03}

    def binomial(k, p):
        return k * jnp.log(p["p"]) + (3 - k) * jnp.log1p(-p["p"])

    def in_numpyro(k):
        numpyro.sample("k", dist.Binomial(3, numpyro.sample("p", dist.Beta(1, 1))), obs=k)

    def reads_latest(p, data):
        return binomial(latest[0], p)

    def method(k):
        latest[0], unit = k, {"p": jb.interval(0, 1)}

        def called_back(p, data):
            return jax.pure_callback(lambda x: np.asarray(k * np.log(x)), p["p"], p["p"])

        return {
            "closure": lambda: jb.Model(lambda p, data: binomial(k, p), unit),
            "global": lambda: jb.Model(reads_latest, unit),
            "bound": lambda: jb.Model(lambda p, data: 0.0, {"p": jb.interval(k / 4, 1)}),
            "numpyro": lambda: jb.from_numpyro(in_numpyro, (k,)),
            "callback": lambda: jb.Model(called_back, unit),
        }[way]()

    latest = [None]
    with pytest.raises(jb.InputError, match="other code for each data set"):
        jb.study(rare, {"m": method}, replicates=100, seed=seed)


def test_a_model_may_take_sizes_from_the_data_that_it_captures():
    def method(data, n):
        def draw(key, p, given):
            size = len(data["y"])
            return given["y"].sum() / size + jb.random.normal(key) / size**0.5

        return jb.Model(None, {"mu": jb.real()}, data), jb.Gibbs({"mu": draw})

    statistics = {"ybar": lambda fit, data, truth: data["y"].mean()}
    table = run(methods={"m": method}, grid={"n": 4}, replicates=20, statistics=statistics).table
    assert ((table["mean"] - table["ybar"]).abs() < 5 * table["mcse"]).all()


def with_truth(truth, **options):
    def regression(rng):
        x = rng.normal(size=8)
        return {"x": x, "y": 1 + 2 * x + rng.normal(size=8)}, truth(rng)

    methods = {
        "line": lambda d: jb.models.linear("y ~ x", d),
        "mean": lambda d: jb.models.linear("y ~ 1", d),
    }
    return jb.study(regression, methods, replicates=30, batch=10, seed=1, **options)


def test_a_misspelt_truth_is_refused():
    with pytest.raises(jb.InputError, match=r"truth names 'sigam'.*Did you mean 'sigma'"):
        with_truth(lambda rng: {"beta[Intercept]": 1, "sigam": 1})
    with pytest.raises(jb.InputError, match=r"truth names 'beta\[X\]'"):
        with_truth(lambda rng: {"beta[X]": 2, "sigma": 1})
    calls = itertools.count()
    with pytest.raises(jb.InputError, match="truth names 'sgima'"):
        with_truth(lambda rng: {"beta[Intercept]": 1} | ({"sgima": 1} if next(calls) > 25 else {}))


def test_a_truth_may_be_for_one_method_or_a_statistic():
    statistics = {"noise": lambda fit, data, truth: truth["variance"]}
    study = with_truth(lambda rng: {"beta[x]": 2, "sigma": 1, "variance": 1}, statistics=statistics)
    assert set(study.summary()["parameter"]) == {"beta[x]", "sigma"}


def test_a_study_runs_with_64_bit_mode_turned_off(tmp_path):
    def line(key):
        return {"y": 2 + jax.random.normal(key, (5,))}, {"beta": 2.0}

    def study():
        methods = {"mean": lambda data: jb.models.linear("y ~ 1", data)}
        return jb.study(line, methods, replicates=10, seed=1, path=tmp_path).table

    wanted = study()
    jax.config.update("jax_enable_x64", False)
    try:
        assert study().equals(wanted)
    finally:
        jax.config.update("jax_enable_x64", True)


def test_threads_may_share_a_simulator_that_uses_numpyro():
    def simulate(rng):
        with numpyro.handlers.trace() as sites:
            numpyro.deterministic("y", rng.normal())
            time.sleep(0.002)
        return sites["y"]["value"], {}

    design = StudyDesign(simulate, {}, {}, 1, {})
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: design.datasets({}, range(10)), range(4)))
    assert found == [design.datasets({}, range(10))] * 4


def test_replicates_with_the_same_python_are_not_traced(monkeypatch):
    def in_numpyro(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1), obs=y)

    jobs, job_of = [], sharing.job_of
    monkeypatch.setattr(sharing, "job_of", lambda *args: jobs.append(args) or job_of(*args))
    methods = {"own": shrunk(1), "numpyro": lambda d, n: jb.from_numpyro(in_numpyro, (d["y"],))}
    design = StudyDesign(simulate, methods, {}, 1, {})
    for method in methods:
        Outputs(design, Task({"n": 4}, method, range(5)), design.datasets({"n": 4}, range(5)))
    assert len(jobs) == len(methods)


@pytest.mark.parametrize("family", ["glm", "survival", "mixed", "t errors"])
def test_built_in_models_of_new_covariates_are_fitted_together(family):
    def simulate(rng):
        x, noise = rng.normal(size=(2, 60))
        return stored_cases.records().assign(x=x, y=x + noise, count=rng.poisson(np.exp(x))), {}

    method = {
        "glm": lambda d: jb.models.glm("count ~ x", d, "poisson"),
        "survival": lambda d: jb.models.survival("time ~ x", d, event=("status", 1)),
        "mixed": lambda d: jb.models.mixed("y ~ x + (x | group)", d),
        "t errors": lambda d: jb.models.linear("y ~ x", d, errors="t", nu=4),
    }[family]
    design = StudyDesign(simulate, {"m": method}, {}, 1, {})
    (group,) = Outputs(design, Task({}, "m", range(5)), design.datasets({}, range(5))).sampled
    assert len(group.models) == 5
