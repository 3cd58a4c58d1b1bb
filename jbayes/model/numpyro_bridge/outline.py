"""What each site of a NumPyro model is computed from."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError
from jbayes.model.data import is_list_of_numbers
from jbayes.model.numpyro_bridge import sites
from jbayes.model.numpyro_bridge.arguments import Call, Path, arrays, flat, nested
from jbayes.model.numpyro_bridge.dependence import KEY, Input, Inputs, constant, inputs_of, names
from jbayes.numerics.records import Array, Tree, Values

_PARTS = ("value", "law", "mask")


@dataclasses.dataclass
class Node:
    """A site. `value`, `law` and `mask` hold the inputs of those parts of it."""

    numpyro_name: str
    # "latent", "observed", "factor" or "deterministic".
    kind: str
    shape: tuple[int, ...]
    # For the two sites that `obs_mask` makes of one, its name.
    masked_as: str | None = None
    has_no_prior: bool = False
    # Whether a scan draws steps beyond those that it is given.
    extended: bool = False
    value: Inputs = frozenset()
    law: Inputs = frozenset()
    mask: Inputs = frozenset()
    # Those inputs of its value that are the observations themselves.
    holders: Inputs = frozenset()

    @property
    def sources(self) -> set[Path]:
        """The arguments that hold its observations."""
        return names(self.holders, "argument")

    @property
    def own(self) -> Inputs:
        """Its holders, for comparing within one trace, where equal constants are not the same."""
        return frozenset(each for each in self.holders if each.kind != "constant")


Outline = dict[str, Node]


def outline(
    call: Call,
    data: Tree,
    values: Values,
    redraw: Collection[str] = (),
    blank: Collection[str] = (),
) -> Outline:
    """The sites of a predictive run. It traces the model, and computes nothing."""
    nodes: Outline = {}

    def parts(key: Array, values: Values, data: Tree) -> Tree:
        run, found = sites.run(call, data, values, key, redraw, blank), {}
        for name, site in sites.observed(run).items():
            sites.require_matching_shape(name, site)
        for name, site in run.items():
            if site["type"] in ("sample", "deterministic"):
                nodes[name] = _node(site)
                leaves = [x for x in jax.tree.leaves(site.get("fn")) if hasattr(x, "dtype")]
                masks = [x for x in leaves if x.dtype == bool]
                found[name] = [site["value"]], [x for x in leaves if x.dtype != bool], masks
        return found

    for name, found in inputs_of(parts, values, data).items():
        for part, inputs in zip(_PARTS, found, strict=True):
            setattr(nodes[name], part, frozenset().union(*jax.tree.leaves(inputs)))
        node = nodes[name]
        given = node.kind == "observed" or (name in values and node.shape != np.shape(values[name]))
        node.extended = given and KEY in node.value
    return _with_holders(nodes, call.replacing(data))


def outline_of_fit(call: Call, data: Tree, values: Values) -> Outline:
    """It also finds where the untraced arguments go, by changing each in turn."""
    nodes = outline(call, data, values)
    constants = {name: dataclasses.replace(node) for name, node in nodes.items()}
    for path, value in flat(call.arguments).items():
        if path in flat(data) or not any(map(_has_rows, _leaves(value))):
            continue
        changed = jax.tree.map(_nudged, value, is_leaf=is_list_of_numbers)
        try:
            others = outline(call.replacing(nested({path: changed})), data, values)
        except InputError:
            others = constants
        itself = {constant(array) for array in arrays({path: value}).values()}
        for name in nodes.keys() & others.keys():
            for part in _PARTS:
                before, after = getattr(constants[name], part), getattr(others[name], part)
                if before != after or itself & before:
                    setattr(
                        nodes[name], part, getattr(nodes[name], part) | {Input("argument", path)}
                    )
    return _with_holders(nodes, call.replacing(data))


def feeds(nodes: Outline, name: str, reader: Callable[[Node], bool]) -> bool:
    """Whether the observations of a site reach the distribution or value of a `reader`."""
    site = nodes[name]
    return any(
        site.own & (node.value if node.kind == "deterministic" else node.law)
        for other, node in nodes.items()
        if reader(node) and other != site.masked_as
    )


def feeds_another(nodes: Outline, name: str) -> bool:
    """Whether a response is a predictor of another. Sites that share observations are one."""
    site = nodes[name]

    def another(node: Node) -> bool:
        same = node.own & site.own or (node.masked_as and node.masked_as == site.masked_as)
        return node.kind in ("latent", "observed") and not same

    return feeds(nodes, name, another)


def _node(site: sites.Site) -> Node:
    shape = jnp.shape(jax.tree.leaves(site["value"])[0])
    if site["type"] == "deterministic":
        return Node(site["name"], "deterministic", shape)
    kind = "factor" if sites.is_factor(site) else "observed" if site["is_observed"] else "latent"
    return Node(
        site["name"], kind, shape, site["infer"].get(sites.MASKED_AS), sites.has_no_prior(site)
    )


def _with_holders(nodes: Outline, call: Call) -> Outline:
    """Of the inputs of an observed value, the largest hold it; others index, mask or rescale it."""
    known = arrays(flat(call.arguments))

    def rank(path: Path) -> tuple[float, int]:
        if path not in known:
            return (np.inf if _has_rows(flat(call.arguments)[path]) else 1), 2
        return known[path].size, {"b": 0, "f": 2}.get(known[path].dtype.kind, 1)

    for node in nodes.values():
        if node.kind == "observed":
            paths = names(node.value, "argument")
            captured = {each for each in node.value if each.kind in ("constant", "copy")}
            best = max(map(rank, paths), default=(0, 0))
            largest = max([each.name[0] for each in captured], default=0)
            held = {Input("argument", path) for path in paths if rank(path) == best}
            if not paths or best[0] <= largest or best[0] == np.inf:
                held |= {each for each in captured if each.name[0] == largest}
            node.holders = frozenset(held)
    return nodes


def _leaves(value: Any) -> list[Any]:
    return jax.tree.leaves(value, is_list_of_numbers)


def _has_rows(value: Any) -> bool:
    return is_list_of_numbers(value) or bool(getattr(value, "shape", ()))


def _nudged(value: Any) -> Any:
    """Other numbers, with the same codes, and with missing values in the same places."""
    if hasattr(value, "columns"):
        return value.apply(_nudged)
    if not _has_rows(value) or (array := np.asarray(value)).dtype.kind not in "biuf":
        return value
    changed = 1.01 * array + 0.01 if array.dtype.kind == "f" else np.roll(array, 1)
    return type(value)(changed, value.index) if hasattr(value, "iloc") else changed
