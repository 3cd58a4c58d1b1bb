"""Which sites of a NumPyro model a prediction keeps, and which it draws."""

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.model.numpyro_bridge import missing
from jbayes.model.numpyro_bridge.arguments import Call, Path, arrays, flat, spelt
from jbayes.model.numpyro_bridge.dependence import KEY, Input, constant, names
from jbayes.model.numpyro_bridge.history import history_of, refuse_to_restart
from jbayes.model.numpyro_bridge.outline import Outline, feeds_another
from jbayes.model.numpyro_bridge.request import Arguments, Request
from jbayes.numerics.records import Array, Tree, Values


@dataclasses.dataclass
class Recipe:
    """A run of the model for new arguments."""

    call: Call
    data: Tree
    nodes: Outline
    # The latent sites that take the posterior's draws, and the sites that are drawn afresh.
    kept: list[str]
    redraw: set[str]
    gaps: dict[str, missing.Gaps]

    def values(self, key: Array, p: Values, data: Tree) -> Values:
        kept = {name: p[name] for name in self.kept}
        return missing.filled(self.call, data, kept, key, self.redraw, self.gaps)


def recipe_for(request: Request, as_arguments: Collection[Path]) -> Recipe:
    """`as_arguments` are those that the model hands straight to `obs`, so may be None."""
    history, errors = history_of(request), []
    drawn = request.responses.keys() - request.passed - history
    refuse_to_restart(request, drawn - request.named)
    for name in request.passed:
        if request.responses[name].masked_as and feeds_another(request.fitted, name):
            request.require_mask(name)
    for arguments in _stand_ins(request, drawn, history, set(as_arguments)):
        try:
            return _recipe(request, arguments, drawn, history)
        except InputError as error:
            errors.append(error)
    # Our own refusals say more than the model's errors do.
    raise min(errors, key=lambda error: error.__cause__ is not None)


def _stand_ins(
    request: Request, drawn: set[str], history: set[str], optional: set[Path]
) -> Iterator[Arguments]:
    """The arguments, with ever less apt stand-ins for the observations that are not needed."""
    old, new = arrays(request.old), arrays(request.given)
    used = [request.fitted[name] for name in request.passed | history]
    sources = set().union(*(request.fitted[name].sources for name in drawn))
    sources -= set(request.given).union(*(node.sources for node in used))
    rows = {len(old[p]): len(new[p]) for p in new if p in old and len(old[p]) != len(new[p])}
    sizes = [(request.old.get(path), value) for path, value in request.given.items()]
    rows = {n: m for n, m in sizes if type(n) is type(m) is int and n != m} | rows
    # Masks, weights and the like go with the rows too. A predictor must be passed.
    masks = names(frozenset().union(*(request.fitted[n].mask for n in drawn)), "argument")
    predictors = [node.law for node in request.fitted.values()]
    predictors += [request.fitted[name].value | request.fitted[name].mask for name in history]
    idle = flat(request.data).keys() - names(frozenset().union(*predictors), "argument") | masks
    idle -= request.given.keys()
    resized = {
        path: np.resize(array, [rows.get(n) or n for n in array.shape])
        for path, array in old.items()
        if path in sources | idle and rows.keys() & set(array.shape)
    }
    unknown = {p: x * np.nan for p, x in resized.items() if p in sources and np.isnan(old[p]).any()}
    absent = dict.fromkeys(sources & optional if request.changed else ())
    for changes in (resized | unknown | absent, resized | unknown, resized, absent, {}):
        yield request.arguments | changes


def _recipe(request: Request, arguments: Arguments, drawn: set[str], history: set[str]) -> Recipe:
    changed = {path for path in request.old if request.differs(path, arguments)}
    filling = {
        latent: name
        for latent, name in missing.hosts(request.fitted).items()
        if names(request.fitted[name].value, "argument") & changed and latent not in request.named
    }
    stems = {request.fitted[name].masked_as for name in request.responses.keys() - history} - {None}
    redraw = (
        {n for n in request.values if request.fitted[n].masked_as in stems} | request.named | drawn
    )
    replaced = {path: array for path, array in arrays(request.old).items() if path in changed}
    redraw |= missing.with_priors(
        request.call, request.data, request.values, request.fitted, replaced
    )
    redraw -= filling.keys()
    # Where every entry stands in as missing, filling the gaps draws the site.
    redraw -= {n for n in filling.values() if _all_missing(request, n, arguments)} - request.named
    nodes = request.outline(arguments, redraw, filling)
    _require_predictors(request, arguments, nodes, drawn & redraw)
    filling = {
        latent: name
        for latent, name in filling.items()
        if latent in nodes and nodes[latent].kind == "latent"
    }
    call, data = request.bound(arguments)
    values = {
        name: value
        for name, value in request.kept(arguments, redraw | filling.keys()).items()
        if name in nodes and nodes[name].kind == "latent"
    }
    gaps = missing.located(call, data, values, redraw - set(filling.values()), nodes, filling)
    return Recipe(call, data, nodes, list(values), redraw, gaps)


def _all_missing(request: Request, name: str, arguments: Arguments) -> bool:
    held = arrays({path: arguments[path] for path in request.fitted[name].sources})
    return bool(held) and all(np.isnan(array).all() for array in held.values())


def _require_predictors(
    request: Request, arguments: Arguments, nodes: Outline, drawn: set[str]
) -> None:
    """Neither a stand-in nor an outdated observation may act as a predictor."""
    stems = {node.masked_as for node in nodes.values()}
    read = frozenset().union(
        *(node.law for node in nodes.values() if KEY in node.value),
        *(x.value for n, x in nodes.items() if x.kind == "deterministic" and n not in stems),
    )
    for path, array in arrays(arguments).items():
        made_up = arguments[path] is not request.arguments[path] and not np.isnan(array).all()
        if made_up and {Input("argument", path), constant(array)} & read:
            raise InputError(f"The model reads {spelt(path)}, so new must hold it for its rows.")
    # A "copy" means nothing outside its own trace.
    holders = {n: {x for x in request.fitted[n].holders if x.kind != "copy"} for n in drawn}
    for name in drawn & nodes.keys():
        node = request.fitted[name]
        others = [nodes[n].law for n in drawn & nodes.keys() if not holders[n] & holders[name]]
        outdated = names(node.law, "argument") & request.changed or name in request.named
        used = any(holders[name] & law for law in others)
        if outdated and used and not _all_missing(request, name, arguments):
            raise InputError(
                f"The model predicts from the argument that holds {name}, not from the value "
                f"that numpyro.sample returns, so redraw cannot reach what follows from it. "
                f"Pass {listing(map(spelt, node.sources)) or name} in new, or use that value."
            )
