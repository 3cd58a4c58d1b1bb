"""Public data sets with published answers, which are read in place and never copied here."""

import gzip
import json
import os
from pathlib import Path

import numpy as np

FOLDER = Path(
    os.environ.get("JBAYES_REFERENCE_DATA", Path(__file__).parents[3] / "shared" / "data")
)


def read_json(path: Path) -> dict:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return json.load(file)


def posteriordb_data(name: str) -> dict[str, np.ndarray]:
    (path,) = (FOLDER / "posteriordb").glob(f"*{name}*/data.json*")
    return {key: np.asarray(value, float) for key, value in read_json(path).items()}


def posteriordb_moments(name: str) -> dict[str, tuple[float, float]]:
    """Reference means and sds, under our row names: indices start at 0."""
    (path,) = (FOLDER / "posteriordb").glob(f"*{name}*/reference.json")
    moments = {}
    for label, row in read_json(path)["parameters"].items():
        stem, _, index = label.rstrip("]").partition("[")
        moments[f"{stem}[{int(index) - 1}]" if index else stem] = row["mean"], row["sd"]
    return moments
