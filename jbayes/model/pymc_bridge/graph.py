"""A PyMC model's variables, and the programs that give their densities, shapes and quantities."""

import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.transforms import ZeroSumTransform
from pymc.logprob.basic import conditional_logp
from pymc.logprob.transforms import LogOddsTransform, LogTransform, SimplexTransform
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, graph_inputs

from jbayes.errors import InputError
from jbayes.model.pymc_bridge import refusals
from jbayes.model.pymc_bridge.cutting import Cutter, Key, uncast
from jbayes.model.pymc_bridge.program import Program
from jbayes.model.pymc_bridge.rewrites import Known

# PyTensor's rewrites are not thread-safe.
_rewriting = threading.RLock()


class Graph:
    """Nothing in it refers to the PyMC model's data, or changes after it is made.

    Args:
        model: The PyMC model.
        renamed: Other names for some of its variables.
        derived: Further Deterministics.
        unrecorded: Deterministics that are not stored with the draws.
    """

    # Without a `__dict__`, the search for a user's code does not walk the graph.
    __slots__ = (
        *("_known", "_made", "advice", "deterministics", "dims", "free", "initial", "keys"),
        *("nodes", "observations", "potentials", "recorded", "sources"),
    )

    def __init__(
        self,
        model: pm.Model,
        renamed: Mapping[str, str] | None = None,
        derived: Mapping[str, Variable] | None = None,
        unrecorded: Collection[str] = (),
    ) -> None:
        refusals.require_supported(model)
        names = {x: (renamed or {}).get(n, n) for n, x in model.named_vars.items()}
        self._made: dict[Any, Any] = {}
        # What to add when new data have a name that the model lacks.
        self.advice = "Only a pm.Data or an observed array can be replaced."
        self.dims = {
            name: tuple(dims)
            for x, name in names.items()
            if (dims := model.named_vars_to_dims.get(x.name)) and len(dims) == x.ndim
        }
        cutter = Cutter(model, names)
        self.keys, self.initial = cutter.keys, cutter.inputs
        self.free = [names[rv] for rv in cutter.order if rv in model.free_RVs]
        self.nodes = {names[rv]: cutter.node(rv) for rv in cutter.order}
        self.observations = {names[rv]: cutter.observation(rv) for rv in model.observed_RVs}
        self.potentials = {names[x]: cutter.cut(x) for x in model.potentials}
        self.deterministics = {name: cutter.cut(x) for name, x in (derived or {}).items()}
        self.deterministics |= {names[x]: cutter.cut(x) for x in model.deterministics}
        self.recorded = [name for name in self.deterministics if name not in unrecorded]
        # The entry of the data that a variable observes as it is.
        self.sources = {
            name: self.keys[source][1]
            for name, x in self.observations.items()
            if (source := uncast(x)) in self.keys
        }
        self._known = Known(
            self._under(LogTransform, LogOddsTransform, SimplexTransform),
            self._under(LogOddsTransform, SimplexTransform),
            self._under(ZeroSumTransform),
            model.check_bounds,
        )

    def program(self, outputs: Mapping[Any, Variable], *others: Variable) -> Program:
        """`others` are further inputs, whose keys are their names."""
        parameters = [*(self.nodes[name].value for name in self.free), *others]
        keys = {**self.keys, **{x: x.name for x in others}}
        return Program(outputs, keys, parameters, self._known)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` returned when it was first asked for under this key."""
        with _rewriting:
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]

    @property
    def terms(self) -> Program:
        """The pointwise log density of each variable, without Jacobians, and each Potential."""
        return self.once("terms", lambda: self.program(self._log_densities() | self.potentials))

    @property
    def quantities(self) -> Program:
        return self.once("quantities", lambda: self.program(self.deterministics))

    @property
    def observed(self) -> Program:
        return self.once("observed", lambda: Program(self.observations, self.keys))

    def shape_of(self, name: str, given: Mapping[Key, Any]) -> tuple[int, ...]:
        """The shape of a variable's distribution."""
        if None not in (shape := self.nodes[name].law.type.shape):
            return shape
        laws = {n: node.law.shape for n, node in self.nodes.items() if None in node.law.type.shape}
        found = self.once("shapes", lambda: self.program(laws))([name], given)[name]
        if not isinstance(found, np.ndarray):
            raise refusals.unknown_shape(name, self._made["shapes"].reads(name))
        return tuple(found.tolist())

    def inputs_of(self, x: Variable) -> set[Key]:
        return {self.keys[each] for each in graph_inputs([x]) if each in self.keys}

    def siblings(self, name: str) -> list[str]:
        """The variables that are drawn jointly with this one, itself included."""
        owner = self.nodes[name].law.owner
        return [other for other, node in self.nodes.items() if node.law.owner is owner]

    @property
    def runs_users_code(self) -> bool:
        """Whether some operation calls a user's function, which may read globals."""

        def found() -> bool:
            laws = [node.law for node in self.nodes.values()]
            outputs = [*laws, *self.potentials.values(), *self.deterministics.values()]
            return any(x.owner and refusals.calls_user(x.owner.op) for x in ancestors(outputs))

        return self.once("users' code", found)

    def _under(self, *kinds: type) -> list[Variable]:
        return [node.value for node in self.nodes.values() if type(node.transform) in kinds]

    def _log_densities(self) -> dict[str, Variable]:
        values = {node.law: node.value for node in self.nodes.values()}
        try:
            with warnings.catch_warnings(action="ignore"):
                terms = conditional_logp(values)
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise InputError(
                "PyMC cannot derive the model's log density. Check that each variable has one, and "
                f"that its parameters and observations agree in shape. It said: {error}"
            ) from error
        return {name: terms[node.value] for name, node in self.nodes.items()}
