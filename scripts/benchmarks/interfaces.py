"""Every feature beside its Python peer, cold and warm, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.features import CASES


def run(names: list[str]) -> None:
    print(f"{'Seconds':<20}{'rows':>10}{'cold':>9}{'peer':>9}{'warm':>9}{'peer':>9}")
    for case, (*sizes, peer) in CASES.items():
        for rows in sizes if case.__name__ in names or not names else ():
            mine, theirs = (_in_a_process(case.__name__, rows, side) for side in (0, 1))
            times = "".join(f"{x:>9.3g}" for pair in zip(mine, theirs, strict=True) for x in pair)
            print(f"{case.__name__:<20}{rows:>10,}{times}  {peer}", flush=True)


def _in_a_process(name: str, rows: int, side: int) -> list[float]:
    """NaN where a library is not installed or the call fails."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-W", "ignore", __file__, name, str(rows), str(side)],
            capture_output=True,
            text=True,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"},
        )
    if done.returncode:
        print(f"  {name} failed: {done.stderr.strip().splitlines()[-1]}")
    return list(map(float, done.stdout.split())) if not done.returncode else [float("nan")] * 2


def _first_and_second_call(name: str, rows: str, side: str) -> None:
    contender = next(case for case in CASES if case.__name__ == name)(int(rows))[int(side)]
    for _ in range(2):
        began = time.perf_counter()
        own = contender()
        print(own if isinstance(own, float) else time.perf_counter() - began)


if __name__ == "__main__":
    _first_and_second_call(*sys.argv[1:])
