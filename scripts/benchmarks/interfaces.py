"""Every feature beside its Python peer, cold and warm, each in a process of its own.

It prints a Markdown table. `--only` takes names of cases or of groups, and `small` or `large`.
"""

import compileall
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import features, features_of_fits, features_sampled

GROUPS = {
    "unsampled": features.CASES,
    "sampled": features_sampled.CASES,
    "of_fits": features_of_fits.CASES,
}
CASES = {case.build.__name__: case for cases in GROUPS.values() for case in cases}
_SIZES = ("small", "large")
# Warm calls are repeated for this many seconds, or this many times.
_PATIENCE, _MOST_CALLS = 0.7, 15
_LONGEST = 60


def run(names: list[str]) -> None:
    import jbayes

    if unknown := set(names) - {*CASES, *GROUPS, *_SIZES}:
        sys.exit(f"There is no case {', '.join(unknown)}. Use {', '.join([*GROUPS, *CASES])}.")
    # An installed package has its bytecode, and so have the peers.
    compileall.compile_dir(Path(jbayes.__file__).parent, quiet=2)
    chosen = {*names, *(case.build.__name__ for name in names for case in GROUPS.get(name, ()))}
    sizes = [size for size in _SIZES if size in names] or _SIZES
    print("| Feature | Peer | Size | Cold | Peer | Warm | Peer |", "| --- " * 7 + "|", sep="\n")
    for name in [name for name in CASES if name in chosen] or CASES:
        case = CASES[name]
        for size in sizes:
            rows = getattr(case, size)
            mine = _in_a_process(name, rows, 0)
            theirs = _in_a_process(name, rows, 1) if case.peer else [math.nan] * 2
            cells = [case.label, case.peer or "–"] if size == sizes[0] else ["", ""]
            cells.append(f"{rows:,}")
            for own, other in zip(mine, theirs, strict=True):
                cells += [f"**{_seconds(own)}**" if own > other else _seconds(own), _seconds(other)]
            print(f"| {' | '.join(cells)} |", flush=True)


def _seconds(value: float) -> str:
    return "–" if math.isnan(value) else f"{value:.{max(1 - math.floor(math.log10(value)), 0)}f}"


def _in_a_process(name: str, rows: int, side: int) -> list[float]:
    """NaN where a library is not installed or the call fails."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    settings = {"PYTHONPATH": path, "PYTHONSAFEPATH": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    try:
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                [sys.executable, "-W", "ignore", __file__, name, str(rows), str(side)],
                capture_output=True,
                text=True,
                cwd=folder,
                env=os.environ | settings,
                timeout=_LONGEST,
            )
        if not done.returncode:
            return list(map(float, done.stdout.split()[-2:]))
        reason = done.stderr.strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        reason = f"it took over {_LONGEST} s"
    print(f"{name} failed{' in the peer' * side}: {reason}", file=sys.stderr)
    return [math.nan] * 2


def _cold_and_warm(name: str, rows: str, side: str) -> None:
    contender = CASES[name].build(int(rows))[int(side)]

    def seconds() -> float:
        began = time.perf_counter()
        own = contender()
        return own if type(own) is float else time.perf_counter() - began

    cold, deadline, warm = seconds(), time.perf_counter() + _PATIENCE, [seconds()]
    while time.perf_counter() < deadline and len(warm) < _MOST_CALLS:
        warm.append(seconds())
    print(cold, statistics.median(warm))


if __name__ == "__main__":
    _cold_and_warm(*sys.argv[1:])
