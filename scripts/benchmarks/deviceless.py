"""Compiles every sampler and built-in model for an H100, with no card. It counts, and times nothing."""

import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax.scipy.stats import norm

import jbayes as jb
from benchmarks import genomic, h100, many, posteriors
from benchmarks import genomic_kernels as kernels
from benchmarks.reference import FOLDER
from jbayes.engine.adapting import windows
from jbayes.engine.executing import planning
from jbayes.engine.executing.chains import Chains
from jbayes.engine.executing.programs import Programs, Resident
from jbayes.engine.job import Job
from jbayes.engine.starting import choices, given
from jbayes.engine.starting.density import SEARCHES, Density
from jbayes.models.averaging import search
from jbayes.numerics.programs import compiled
from jbayes.results import diagnostics
from jbayes.samplers.protocol import Window

# JAX takes three quarters of a card, here one of 15 GB.
FREE = int(0.75 * 15e9)
_ROW = "{:<24}{:<9}{:>7}{:>10}{:>10}{:>12}{:>8}  {}"


class Case(NamedTuple):
    models: Callable[[], list[jb.Model]]
    sampler: Any = None
    # The most launches of an iteration and of a leapfrog step.
    iteration: int | None = None
    leapfrog: int | None = None


def run(names: list[str]) -> None:
    """One process for each precision, since JAX must start without looking for a card."""
    if not h100.is_available():
        raise SystemExit('This needs XLA\'s CUDA plugin: pip install "jax[cuda12]==0.12.1".')
    root = Path(__file__).parents[2]
    paths = os.pathsep.join(str(root / folder) for folder in ("", "scripts", "tests"))
    options = {"env": os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": paths}}
    print(f"Compiled for the {h100.NAME}, and planned for a card of 15 GB")
    heads = "chains", "launches", "leapfrog", "host reads", "MB"
    print(_ROW.format("", "", *heads, ""), flush=True)
    command = [sys.executable, "-W", "ignore", "-m", __name__]
    workers = [subprocess.Popen([*command, d, *names], **options) for d in ("float64", "float32")]
    if sum(abs(worker.wait()) for worker in workers):
        raise SystemExit("Some programs did not compile, or missed their budgets.")


def cases() -> dict[str, Case]:
    import stored_cases

    def one(build: Callable[[], jb.Model]) -> Callable[[], list[jb.Model]]:
        return lambda: [build()]

    beetles, others = one(posteriors.beetles), stored_cases.samplers()
    blocks = {("mu", "m1"): jb.AdaptiveMetropolis(), "sigma": jb.RandomWalk()}
    found = {
        "RandomWalk": Case(beetles, jb.RandomWalk(), iteration=8),
        "RandomWalk(cov)": Case(beetles, jb.RandomWalk(posteriors.BEETLE_PROPOSAL), iteration=8),
        "AdaptiveMetropolis": Case(beetles, jb.AdaptiveMetropolis(), iteration=8),
        "Independence": Case(beetles, jb.Independence(), iteration=8),
        "HMC": Case(beetles, jb.HMC(), leapfrog=9),
        "HMC, low rank": Case(one(stored_cases.wide)),
        "NUTS": Case(beetles, jb.NUTS()),
        "MetropolisHastings": Case(one(stored_cases.normal), others["hastings"]),
        "Gibbs": Case(one(stored_cases.built_in()["dose_response"]), jb.Gibbs(blocks)),
        **{name: Case(one(build)) for name, build in stored_cases.built_in().items()},
        "threshold animal": Case(one(_threshold)),
        "binomial BayesC": Case(one(lambda: _threshold(markers=True))),
        "model averaging": Case(one(_model_space), search.ModelWalk()),
        "README": Case(one(_readme)),
        "10,000 data sets": Case(_small_data_sets),
    }
    if not FOLDER.is_dir():
        print(f"  skipped wheat, InstEval and the mice: there is no {FOLDER}")
        return found
    return found | {
        "wheat BayesC": Case(one(lambda: _markers("wheat")), iteration=600),
        "wheat two kernels": Case(one(lambda: kernels.two_kernels(*kernels.inputs()))),
        "InstEval": Case(one(_insteval)),
        "mice BayesC": Case(one(lambda: _markers("mice"))),
    }


def _threshold(markers: bool = False) -> jb.Model:
    import stored_cases

    table = stored_cases.records().assign(id=lambda t: t.id + 200)
    if markers:
        genotypes = np.random.default_rng(1).binomial(2, 0.3, (len(table), 40))
        return jb.models.markers("won ~ x", table, genotypes, family="binomial")
    young = np.arange(21, 301)
    pedigree = pd.DataFrame({"id": young, "sire": young // 4 * 2 + 1, "dam": young // 6 * 2})
    genetic = {"id": jb.Animal(pedigree)}
    formula = "count ~ x + (1 | id) + (x | group)"
    return jb.models.glm(formula, table, "ordinal", genetic=genetic)


def report(name: str, case: Case, dtype: str, card: Any) -> bool:
    models = case.models()
    job = Job.prepare(models, case.sampler, None, [card], dtype, many=len(models) > 1)
    with h100.listing() as folder:
        programs = planning.fitted(choices.first_programs(job, None), not job.many, FREE)
        layout, advance = programs.layout, programs.advance(card)
        turn = max(h100.thunks(folder, advance.executable).loops, key=h100.Thunk.launches)
    memory = max(planning.bytes_needed(programs), _other_programs(programs, card))
    launches, reads, leapfrog = turn.launches() / layout.block, turn.host_reads(), None
    if type(job.kernel.sampler) is jb.HMC:
        leapfrog = max(turn.loops, key=h100.Thunk.launches).loops[0].launches()
    misses = [
        f"over {limit:,} {what}"
        for what, value, limit in [
            ("launches", launches, case.iteration),
            ("launches a leapfrog step", leapfrog, case.leapfrog),
            ("host reads", reads, 0 if case.leapfrog or (case.iteration or 99) < 99 else None),
            ("bytes", memory, FREE),
        ]
        if limit is not None and value > limit
    ]
    figures = (
        f"{layout.chains:,}",
        f"{launches:,.1f}",
        leapfrog or "",
        reads,
        f"{memory / 1e6:,.0f}",
    )
    print(_ROW.format(name, dtype, *figures, "; ".join(misses)), flush=True)
    return not misses


def _other_programs(programs: Programs, card: Any) -> int:
    """Compile those for starts, tuning and the screen. Returns the memory that tuning needs."""
    job, layout, target = programs.job, programs.layout, programs.kernel.target
    chains = Chains(programs, np.arange(1), np.zeros((1, 2), np.uint32))
    chains.move_to([card], Resident(job.dtype))
    if job.cost.uses != "nothing":
        Density(chains, target, wants_gradient=True)
    if init := job.parse_init(None, layout.chains):
        points = np.zeros((layout.batch, target.size, SEARCHES))
        chains.over_batch(given.place, programs.kernel, init, chains.keys, points)

    def recorded(buffer: Any) -> Any:
        shape = layout.batch, programs.watched_records, *buffer.shape[2:-1], layout.chains
        return jax.ShapeDtypeStruct(shape, buffer.dtype)

    args = (
        job.kernel.sampler.adaptation(),
        [programs.carry.state] * layout.tiles,
        programs.tuning,
        np.zeros(layout.batch, np.int32),
        jax.tree.map(recorded, programs.output.watch),
        np.zeros(layout.chains, np.int32),
        Window((), (), *np.zeros(3, np.int32), "learn"),
    )
    where = {"device": card, "dtype": job.dtype}
    learn = compiled(windows.learn, args, **where, layout=layout, size=target.size)
    draws = [jax.ShapeDtypeStruct((16, 64, layout.chains), job.dtype)]
    groups = tuple((np.arange(layout.chains) % SEARCHES).tolist())
    compiled(diagnostics.screen_block, (draws,), **where, groups=groups)
    held = jax.tree.leaves((programs.kernel, programs.own_data, args))
    return learn.working_bytes + sum(x.size * x.dtype.itemsize for x in held)


def _readme() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        likelihood = norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum()
        return likelihood - jax.numpy.log(p["sigma"])

    X = np.random.default_rng(0).normal(size=(100, 3))
    params = {"beta": jb.real(3), "sigma": jb.positive()}
    return jb.Model(log_density, params, {"X": X, "y": X.sum(1)})


def _small_data_sets() -> list[jb.Model]:
    model, stacked = many.normal_means(10_000)
    return [model.with_data({"y": y}) for y in stacked["y"]]


def _markers(case: str) -> jb.Model:
    return jb.models.markers("y ~ 1", *genomic.load(case), prior="bayes_c")


def _insteval() -> jb.Model:
    table = pd.read_csv(FOLDER / "lme4" / "insteval.csv.gz")
    return jb.models.mixed("y ~ service + (1 | s) + (1 | d) + (1 | dept)", table)


def _model_space() -> jb.Model:
    """The model that `jb.average` would sample."""

    def catch(model: jb.Model, *_: Any, **__: Any) -> None:
        raise StopIteration(model)

    X, sample = np.random.default_rng(0).normal(size=(100, 41)), search.sample
    table = pd.DataFrame(X, columns=["y", *(f"x{i}" for i in range(40))])
    search.sample = catch
    try:
        jb.average("y ~ " + " + ".join(table.columns[1:]), table)
    except StopIteration as caught:
        return caught.value
    finally:
        search.sample = sample
    raise AssertionError("The models were enumerated.")


def _main(dtype: str, *names: str) -> int:
    card, failed = h100.device(), False
    for name, case in cases().items():
        if name in names or not names:
            try:
                failed |= not report(name, case, dtype, card)
            except Exception:
                print(f"{name} does not compile in {dtype}:\n{traceback.format_exc()}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
