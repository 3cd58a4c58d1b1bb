"""Prints the API reference, from the docstrings: python scripts/api_reference.py > docs/api.md"""

import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jbayes as jb
from jbayes.inference.importance import Weighted
from jbayes.inference.mapping import Estimate
from jbayes.inference.modes import Laplace
from jbayes.models.averaging.result import Average
from jbayes.models.core.model import CoreModel
from jbayes.models.core.survival import SurvivalModel
from jbayes.models.cross_validation import CrossValidation
from jbayes.models.exact import Exact
from jbayes.models.linear.model import Linear
from jbayes.models.linear.posterior import LinearPosterior
from jbayes.models.markers.model import MarkerModel
from jbayes.models.traits.model import SeveralTraits
from jbayes.studies.calibration import Calibration
from jbayes.studies.result import Study

RESULTS = (Estimate, Exact, Laplace, Weighted, CrossValidation, Study, Calibration)
RESULTS += (LinearPosterior, Average)

# The built-in models and their results have many methods that are not for users.
METHODS = {
    "Mixed models and GLMs": (
        CoreModel,
        "breeding_values selection_index probability_top probability_better genetic_trend "
        "plot_trend h2_along breeding_values_along with_data",
    ),
    "Models of several traits": (SeveralTraits, "trait"),
    "Survival models": (SurvivalModel, "survivor hazard median_time plot plot_kaplan_meier"),
    "Marker models": (MarkerModel, "marker_effects breeding_values plot_manhattan"),
    "Linear models": (Linear, "gibbs"),
}


def signature(item: Any) -> str:
    """Without annotations, whose text differs between versions of Python."""
    try:
        found = inspect.signature(item)
    except (TypeError, ValueError):
        return ""
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(plain))


def as_markdown(docstring: str) -> str:
    """Turns the entries under "Args:" into a list, and "Example:", which comes last, into a block."""
    text, _, example = docstring.partition("\nExample:\n")
    lines, listing = [], False
    for line in text.splitlines():
        if line in ("Args:", "Returns:"):
            listing = line == "Args:"
            lines += [] if listing else ["Returns:"]
        elif listing and line.startswith("    ") and line[4] != " ":
            name, _, text = line.strip().partition(":")
            lines.append(f"- `{name}`:{text}")
        else:
            lines.append("  " * (listing and line.startswith(" ")) + line.strip())
    if example:
        # Not "python": tests/test_manual.py runs those blocks, and these run as doctests.
        lines += ["", "```pycon", textwrap.dedent(example), "```"]
    return "\n".join(lines)


def entry(name: str, item: Any) -> Iterator[str]:
    call = signature(item) if name.startswith("jb.") else ""
    yield f"### `{name}{call}`\n\n{as_markdown(inspect.getdoc(item) or '')}"
    if inspect.isclass(item) and (item is jb.Sampler or not issubclass(item, jb.Sampler)):
        mixins = [base for base in item.__mro__[1:] if base.__name__.startswith("With")]
        for member, value in (pair for own in (item, *mixins) for pair in vars(own).items()):
            function = getattr(value, "__func__", value)
            documented = isinstance(value, property) or (
                inspect.isfunction(function) and function.__doc__
            )
            if documented and not member.startswith("_"):
                yield method(item, member)


def method(owner: type, name: str) -> str:
    member = getattr(owner, name)
    call = "" if isinstance(member, property) else signature(member)
    return f"**`.{name}{call}`** {as_markdown(inspect.getdoc(member) or '')}".strip()


def public(prefix: str, module: ModuleType) -> Iterator[tuple[str, Any]]:
    """A module, its public functions and classes, and then the same for each of its modules."""
    yield prefix, module
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    names = [name for name in getattr(module, "__all__", own) if not name.startswith("_")]
    items = {f"{prefix}.{name}": getattr(module, name) for name in sorted(names, key=str.lower)}
    yield from ((name, item) for name, item in items.items() if callable(item))
    for name, item in items.items():
        if inspect.ismodule(item):
            yield from public(name, item)


if __name__ == "__main__":
    parts = ["# API reference", "Built from the docstrings by `scripts/api_reference.py`."]
    for name, item in public("jb", jb):
        parts += [f"## {name}"] if inspect.ismodule(item) else entry(name, item)
    parts.append("## Methods of the built-in models")
    for title, (owner, names) in METHODS.items():
        parts += [f"### {title}", *(method(owner, name) for name in names.split())]
    parts.append("## Results")
    parts += [part for result in RESULTS for part in entry(result.__name__, result)]
    sys.stdout.buffer.write(("\n\n".join(parts) + "\n").encode())
