"""New arguments for a fitted NumPyro model, and which observations they hold."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.model.data import as_arrays, is_list_of_numbers
from jbayes.model.numpyro_bridge.arguments import SITES, Call, Path, arrays, flat, nested, spelt
from jbayes.model.numpyro_bridge.dependence import names
from jbayes.model.numpyro_bridge.outline import Outline, feeds_another, outline, outline_of_fit
from jbayes.numerics.records import Tree, Values

Arguments = dict[Path, Any]
# What NumPyro's reparameterisers and `obs_mask` add to the name of a site that they replace.
_ENDINGS = ("decentered", "base", "normal", "unwrapped", "unobserved", "observed")


class Request:
    """What a prediction is asked for. `values` is one posterior draw of the latent sites.

    An observed site is `passed` if the new arguments hold its observations. Any site is `named` if
    `redraw` asks for it afresh.
    """

    def __init__(
        self, call: Call, data: Tree, values: Values, new: Any, redraw: Collection[str]
    ) -> None:
        self.call, self.data, self.values = call.replacing(data), data, values
        self.fitted = outline_of_fit(call, data, values)
        self.responses = {n: node for n, node in self.fitted.items() if node.kind == "observed"}
        self.old = flat(self.call.arguments)
        self.given = self._converted(new)
        self.arguments = flat(self.call.replacing(nested(self.given)).arguments)
        self.changed = {path for path in self.given if self.differs(path, self.arguments)}
        self.named = {site for name in redraw for site in self._sites_called(name)}
        try:
            self.as_given = self.outline(self.arguments, self.named)
        except InputError:
            # The fitted observations do not go with the new rows.
            self.as_given = {}
        self.passed = {name for name in self.responses if self._is_passed(name)} - self.named

    def require_mask(self, name: str) -> None:
        """The fitted mask would hide some of the observations that are passed."""
        node = self.responses[name]
        masks = names(node.mask, "argument") - self.given.keys()
        if masks and node.sources & self.changed:
            raise InputError(
                f"new holds observations of {node.masked_as or name}, so it must hold their mask "
                f"too: {listing(map(spelt, masks))}."
            )

    def require_rows(self, factor: str) -> None:
        """A factor does not say which of its arguments are observations, so all are needed."""
        paths = names(self.fitted[factor].law, "argument") & arrays(self.old).keys()
        if lacking := paths - self.given.keys():
            raise InputError(
                f"new must hold the rows whose density is wanted; {spelt(min(lacking))} is absent."
            )

    def differs(self, path: Path, arguments: Arguments) -> bool:
        old, new = self.old.get(path), arguments.get(path)
        if len(both := arrays({(0,): old, (1,): new})) == 2:
            return not np.array_equal(both[0,], both[1,], equal_nan=True)
        return not (old is new or (np.isscalar(old) and np.isscalar(new) and old == new))

    def bound(self, arguments: Arguments) -> tuple[Call, Tree]:
        traced = flat(self.data).keys() | {path for path in arguments if path[0] == SITES}
        data = {path: x for path, x in arguments.items() if path in traced and x is not None}
        return self.call.replacing(nested(arguments)), nested(data)

    def kept(self, arguments: Arguments, redraw: Collection[str]) -> Values:
        return {
            name: value
            for name, value in self.values.items()
            if name not in redraw and (SITES, self.fitted[name].numpyro_name) not in arguments
        }

    def outline(
        self, arguments: Arguments, redraw: set[str], blank: Collection[str] = ()
    ) -> Outline:
        values = self.kept(arguments, redraw | set(blank))
        return outline(*self.bound(arguments), values, redraw, blank)

    def _converted(self, new: Any) -> Arguments:
        if hasattr(new, "columns"):
            new = {column: new[column] for column in new.columns}
        if not isinstance(new, Mapping):
            raise InputError('new must be a dict of the model\'s arguments, such as {"x": [1, 2]}.')
        random = [n for n, node in self.fitted.items() if node.kind in ("latent", "observed")]
        known_names("new", new, [*self.call.arguments, *random])
        given = flat({name: x for name, x in new.items() if name in self.call.arguments})
        for path, value in given.items():
            old = self.old.get(path)
            untyped = is_list_of_numbers(value) and not isinstance(old, list)
            if value is not None and (untyped or path in flat(self.data)):
                array = as_arrays(value, f"new[{spelt(path)!r}]")
                real = getattr(old, "dtype", np.dtype(int)).kind == "f"
                given[path] = np.asarray(array, float if real else None)
        # A handler that observes a site would overrule the argument of the same name.
        unused = {
            n for n in self.responses if self.old.get((n,), 0) is None and new.get(n) is not None
        }
        for name in new.keys() - self.call.arguments.keys() | unused:
            given[SITES, self.fitted[name].numpyro_name] = as_arrays(new[name], f"new[{name!r}]")
        return given

    def _sites_called(self, name: str) -> list[str]:
        """The sites that a name in `redraw` means: their own, their argument's or their former."""
        random = {n: node for n, node in self.fitted.items() if node.kind in ("latent", "observed")}
        former = [f"{name}_{ending}" for ending in _ENDINGS]
        found = [n for n, node in random.items() if n in former or (name,) in node.sources]
        if name in random or not found:
            known_names("redraw", [name], random)
            return [name]
        return found

    def _is_passed(self, name: str) -> bool:
        node = self.responses[name]
        if (SITES, node.numpyro_name) in self.given:
            return True
        if not node.sources:
            now = self.as_given.get(name, node)
            return names(now.holders, "constant") != names(node.holders, "constant")
        held = {path for path in node.sources if self.given.get(path) is not None}
        lacking = node.sources - self.given.keys()
        if held and lacking and name not in self.named and feeds_another(self.fitted, name):
            raise InputError(
                f"The observations of {name} are made from {listing(map(spelt, node.sources))}. "
                f"Pass all of those in new, or draw it afresh with redraw=[{name!r}]."
            )
        return held == node.sources
