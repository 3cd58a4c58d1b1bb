"""A simulated national population, and one job on it. As a script it runs under any release."""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jbayes as jb


def covariances(traits: int) -> dict[str, np.ndarray]:
    """h2 is 0.3."""
    parts = {"id": (0.3, 0.5), "herd": (0.1, 0.3), "residual": (0.6, 0.3)}
    return {name: share * (r + (1 - r) * np.eye(traits)) for name, (share, r) in parts.items()}


def population(size: int, traits: int = 1) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Records and a pedigree of ten generations, with 50 offspring to a sire and 100 to a herd.

    Half of the calves are reared in their dam's herd. Traits after the first lack a fifth.
    """
    rng, each, herds = np.random.default_rng(1), size // 10, size // 100
    roots = {name: np.linalg.cholesky(x).T for name, x in covariances(traits).items()}
    parents, herd = np.zeros((size + 1, 2), int), rng.integers(herds, size=size + 1)
    value = rng.normal(size=(size + 1, traits)) @ roots["id"]
    for start in range(each + 1, size, each):
        born = slice(start, start + each)
        parents[born, 0] = start - each + rng.integers(each // 50, size=each)
        parents[born, 1] = start - 1 - rng.integers(each // 2, size=each)
        value[born] = value[parents[born]].mean(1) + value[born] * 0.5**0.5
        herd[born] = np.where(rng.random(each) < 0.5, herd[parents[born, 1]], herd[born])
    sex = rng.integers(2, size=size + 1)
    y = 10 + sex[:, None] + value + (rng.normal(size=(herds, traits)) @ roots["herd"])[herd]
    y += rng.normal(size=y.shape) @ roots["residual"]
    y[:, 1:][rng.random(y[:, 1:].shape) < 0.2] = np.nan
    pedigree = pd.DataFrame({"id": range(size + 1), "sire": parents[:, 0], "dam": parents[:, 1]})
    responses = {f"y{t}": y[:, t] for t in range(traits)}
    return pd.DataFrame({"id": pedigree.id, "herd": herd, "sex": sex} | responses)[1:], pedigree[1:]


def model_of(records, pedigree, herds: str = "random", known: bool = False, **options):
    traits = [name for name in records if name.startswith("y")]
    term = "(1 | herd)" if herds == "random" else "C(herd)"
    formulas = [f"{name} ~ sex + {term} + (1 | id)" for name in traits]
    if known:
        given = {
            n: x for n, x in covariances(len(traits)).items() if (n, herds) != ("herd", "fixed")
        }
        options["variances"] = {n: x if len(x) > 1 else x.item() for n, x in given.items()}
    formula = formulas if len(traits) > 1 else formulas[0]
    return jb.models.mixed(formula, records, genetic={"id": jb.Animal(pedigree)}, **options)


def job(kind: str, size: int, traits: int, herds: str) -> str:
    """From the tables in memory, with compilation."""
    tables = population(size, traits)
    began = time.perf_counter()
    model = model_of(*tables, herds, known=kind == "blup")
    built = time.perf_counter() - began
    if kind == "blup":
        found = f"mean reliability {model.breeding_values(jb.exact(model)).reliability.mean():.3f}"
        seconds = time.perf_counter() - began
    else:
        fit = jb.sample(model, seed=1)
        seconds, h2 = time.perf_counter() - began, fit.summary("h2").iloc[0]
        found = f"converged {fit.converged}, h2 {h2['mean']:.3f} ± {h2['sd']:.3f}, "
        found += ", ".join(f"{name} {fit.info[name]}" for name in ("chains", "warmup", "draws"))
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    return f"{seconds:.1f} s, of which {built:.1f} to build the model; peak {peak:.2f} GB; {found}"


if __name__ == "__main__":
    print(job(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]))
