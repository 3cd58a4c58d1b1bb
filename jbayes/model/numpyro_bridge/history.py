"""Whether a prediction is a forecast, which goes on from the fitted observations."""

import jax
import numpy as np

from jbayes.errors import InputError
from jbayes.model.numpyro_bridge import sites
from jbayes.model.numpyro_bridge.arguments import arrays
from jbayes.model.numpyro_bridge.dependence import evaluated
from jbayes.model.numpyro_bridge.outline import feeds
from jbayes.model.numpyro_bridge.request import Arguments, Request
from jbayes.numerics.records import Tree, Values


def history_of(request: Request) -> set[str]:
    """The observed sites from which a forecast goes on: all that leads up to them is as fitted."""
    nodes = request.as_given
    grown = {name for name, node in nodes.items() if node.extended}
    ahead = bool(grown or nodes.keys() - request.fitted.keys())
    present = [n for n in request.responses if n in nodes and nodes[n].kind == "observed"]
    # With no new step or site, only a deterministic site can look ahead.
    read = {
        name
        for name in present
        if feeds(nodes, name, lambda node: ahead or node.kind == "deterministic")
    }
    wanted = {
        n for n in (read | grown) & set(present) if not request.fitted[n].sources & request.changed
    }
    if not request.changed or not wanted:
        return set()
    before, after = (_terms(request, each, present) for each in (request.old, request.arguments))
    same = {name for name in present if _begins_with(after[name], before[name])}
    if ahead and (doubtful := sorted(wanted & read - same - request.passed)):
        raise InputError(
            f"new looks past the fitted {doubtful[0]}, but changes what led up to it as well. "
            "To forecast, keep the fitted predictors and add to them, or pass a history that "
            f"goes with the new ones. For a new series, use redraw=[{doubtful[0]!r}]."
        )
    return wanted & same if ahead or same == set(present) else set()


def refuse_to_restart(request: Request, drawn: set[str]) -> None:
    """A longer run of a series that feeds on itself may be meant as a forecast."""
    if request.as_given or not _only_extends(request):
        return
    for name in sorted(drawn):
        if request.fitted[name].own & request.fitted[name].law:
            raise InputError(
                f"new goes past the fitted {name}, from which this model cannot go on. To "
                "forecast, observe it with numpyro.handlers.condition around a scan. For a new "
                f"series, use redraw=[{name!r}]."
            )


def _only_extends(request: Request) -> bool:
    """Whether `new` only raises counts and adds rows to the end of the fitted ones."""
    old, new = arrays(request.old), arrays(request.given)
    return all(
        _begins_with(new[path], old[path])
        if path in old and path in new
        else type(request.old.get(path)) is int and request.given[path] > request.old[path]
        for path in request.changed
    )


def _terms(request: Request, arguments: Arguments, chosen: list[str]) -> Values:
    call, data = request.bound(arguments)
    redraw = request.named if arguments is request.arguments else set()

    def terms(values: Values, data: Tree) -> Values:
        run = sites.run(call, data, values, jax.random.key(0), redraw)
        return {name: sites.log_prob(run[name], scaled=False) for name in chosen}

    return evaluated(terms, request.kept(arguments, redraw), data)


def _begins_with(terms: np.ndarray, start: np.ndarray) -> bool:
    if terms.ndim != start.ndim:
        return False
    first = terms[tuple(map(slice, start.shape))]
    return first.shape == start.shape and np.allclose(first, start, 1e-9, 0, equal_nan=True)
