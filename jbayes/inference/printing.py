"""A fit as text."""

import math
import textwrap

import numpy as np

from jbayes.inference.outcome import Outcome
from jbayes.results import tables
from jbayes.results.draws import Draws
from jbayes.results.headline import headline

_MOST_ROWS = 40
_FORMATS = {"ess_bulk": "{:.0f}", "ess_tail": "{:.0f}", "r_hat": "{:.3f}", "mcse": "{:.2g}"}


def report(outcome: Outcome, acceptance: float) -> str:
    draws, verdict = headline(outcome.draws), outcome.verdicts[0]
    columns = {name: column[0] for name, column in tables.summary(draws).items()}
    notes = verdict.notes + tables.missing_moments(draws)
    if verdict.converged and np.any(columns["r_hat"] > 1.01):
        notes.append(_on_short_chains(draws, outcome.continuation is not None))
    lines = [*origin(outcome, acceptance), "", table(draws.labels, columns), ""]
    shapes = {n: s for n, s in outcome.draws.shapes.items() if n not in draws.shapes}
    lines += not_listed({name: math.prod(shape) for name, shape in shapes.items()})
    if not verdict.converged:
        lines.append("NOT CONVERGED: do not use these estimates.")
    elif "source" not in outcome.about:
        lines.append("Converged.")
    lines += [bullet(sentence) for sentence in verdict.failures.values()]
    return "\n".join(lines + [bullet(f"Note: {sentence}") for sentence in notes])


def _on_short_chains(draws: Draws, can_extend: bool) -> str:
    found = draws.diagnostics
    growth = (np.nanmax(found["r_hat"]) ** 2 - 1) / (1.006**2 - 1)
    more = float(f"{draws.length * (growth - 1):.2g}")
    return (
        "r_hat exceeds 1.01 because each chain is short. A report can say: "
        f'"Convergence of the {draws.chains:,} chains was judged by nested R-hat (Margossian et al. '
        f"2024), which was at most {np.nanmax(found['r_hat_nested']):.3f}; bulk and tail effective "
        f'sample sizes were at least {np.nanmin([found["ess_bulk"], found["ess_tail"]]):,.0f}."'
    ) + f" For an r_hat under 1.01, call fit.extend({more:.0f})." * can_extend


def not_listed(counts: dict[str, int]) -> list[str]:
    listed = ", ".join(f"{name} ({count:,})" for name, count in counts.items())
    return [textwrap.fill(f"Not listed: {listed}. summary() has them.", 100)] if counts else []


def origin(outcome: Outcome, acceptance: float) -> list[str]:
    about, draws = outcome.about, outcome.draws
    size = f"{draws.chains:,} chain{'s' * (draws.chains > 1)} × {draws.length:,} draws"
    if "sampler" not in about:
        return [about.get("source", size)]
    chosen = f", chosen because {about['reason']}" if about["reason"] else ""
    thinned = f", one in {about['thin']:,} iterations" if about["thin"] > 1 else ""
    return [
        f"{about['sampler']}{chosen}: {size}{thinned}, after {about['warmup']:,} of warm-up",
        f"{about['device']}, {about['dtype']}, {about['seconds']:.2f} s; seed {about['seed']}; "
        f"acceptance {acceptance:.3f}",
        *about.get("remarks", []),
    ]


def table(labels: list[str], columns: dict[str, np.ndarray]) -> str:
    """Aligned text. It needs no pandas, whose import would slow a short script by a tenth."""
    count = len(labels)
    # Many fixed effects must not push out the variances that follow them.
    coefficients = sum(label.startswith("beta[") for label in labels)
    last = count - coefficients if 10 < count - coefficients <= _MOST_ROWS else 10
    cut = count > max(_MOST_ROWS, 25 + last)
    shown = [*range(25), *range(count - last, count)] if cut else range(count)
    cells = [["", *columns]]
    for row in shown:
        # Enough digits to show the posterior's width, however far from 0 it lies.
        width = columns["q97.5"][row] - columns["q2.5"][row]
        with np.errstate(all="ignore"):
            ratio = np.abs(columns["mean"][row]) / (width if width > 0 else columns["sd"][row])
            digits = int(np.clip(np.nan_to_num(np.log10(ratio), posinf=0) + 3.5, 4, 15))
        formats = _FORMATS | {"sd": "{:.4g}"}
        numbers = (formats.get(n, f"{{:.{digits}g}}").format(c[row]) for n, c in columns.items())
        cells.append([labels[row], *("-" if text == "nan" else text for text in numbers)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    ]
    if cut:
        lines.insert(26, f"... {count - len(shown):,} more rows; summary() has them all")
    return "\n".join(lines)


def bullet(sentence: str) -> str:
    return textwrap.fill(sentence, 100, initial_indent="- ", subsequent_indent="  ")
