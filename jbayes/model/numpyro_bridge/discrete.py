"""Which discrete latent sites of a NumPyro model are summed out, sampled, or only predicted."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jbayes.errors import InputError, listing
from jbayes.model import supports
from jbayes.model.numpyro_bridge import dependence, sites
from jbayes.model.numpyro_bridge.arguments import Call
from jbayes.model.numpyro_bridge.coupling import Place, first_coupling
from jbayes.model.numpyro_bridge.outline import outline
from jbayes.model.numpyro_bridge.sites import Site
from jbayes.model.space import Dependent, Space
from jbayes.model.supports import Support
from jbayes.numerics import bits, compat
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Array, Tree, Values

if TYPE_CHECKING:
    from jbayes.model.numpyro_bridge.enumeration import Enumeration

# The points at which the enumerated model is compared with the model as written.
_PROBES = 16
SOURCE = "random source"


@dataclasses.dataclass(frozen=True)
class Discrete:
    """A discrete latent site. `states` is 0 if they are unbounded, and None if the data set them."""

    support: Support
    states: int | None
    stepwise: bool
    # The axes that no plate or scan declares independent.
    undeclared: int
    plates: int

    @staticmethod
    def of(site: Site) -> "Discrete":
        law, shape = site["fn"], jnp.shape(site["value"])
        try:
            states = len(law.enumerate_support(expand=False)) if law.has_enumerate_support else 0
        except (NotImplementedError, TypeError):
            states = None
        place = Place.of(site)
        stepwise, in_plates = place.stepwise, set(place.plates.values())
        undeclared = [
            d for d in range(stepwise - len(shape), 0) if d not in in_plates and shape[d] > 1
        ]
        support = _integers(supports.innermost(law.support), shape)
        return Discrete(support, states, stepwise, len(undeclared), len(in_plates))


@dataclasses.dataclass(frozen=True)
class Roles:
    """Latent sites that are in neither `enumeration` nor `predicted` are sampled."""

    enumeration: "Enumeration | None" = None
    predicted: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    @property
    def summed(self) -> tuple[str, ...]:
        return tuple(self.enumeration.summed) if self.enumeration else ()

    @property
    def drawn(self) -> tuple[str, ...]:
        return self.summed + self.predicted


def roles_of(
    call: Call, data: Tree, latent: dict[str, Support], found: dict[str, Discrete]
) -> Roles:
    """`latent` has the supports of all latent sites, each after those that move it."""
    if not found:
        return Roles()
    shapes = {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in latent.items()}
    predicted = _predicted(call, data, shapes, found)
    needed = {name: site for name, site in found.items() if name not in predicted}
    finite = {name: site for name, site in needed.items() if site.states}
    others = {name: each for name, each in latent.items() if name not in (*finite, *predicted)}
    enumeration, why = None, "it has no fixed, finite set of values"
    if finite and (
        fault := _obstacle(call, data, shapes, others, finite)
        or first_coupling(call, data, shapes, finite, predicted)
    ):
        why = fault
    elif finite:
        from jbayes.model.numpyro_bridge.enumeration import Enumeration, Summed

        summed = {
            name: Summed(site.support.shape, site.states or 0, site.stepwise, site.plates)
            for name, site in finite.items()
        }
        enumeration = Enumeration(call, summed, predicted)
        if not _is_faithful(enumeration, Space(tuple(others), tuple(others.values())), data):
            enumeration = None
            why = "the model breaks NumPyro's rules for enumeration, as by counting axes from the left"
    roles = Roles(enumeration, predicted)
    remarks = [f"Summed out and then drawn exactly: {listing(roles.summed)}."] * bool(roles.summed)
    if sampled := [name for name in needed if name not in roles.summed]:
        remarks.append(f"Sampled an entry at a time, which is slow: {listing(sampled)} ({why}).")
    return dataclasses.replace(roles, remarks=tuple(remarks))


def with_source_of_keys(sampled: dict[str, Support], roles: Roles) -> dict[str, Support]:
    """`key_of` needs a continuous parameter. A model with none gets a standard normal one."""
    if roles.drawn and all(isinstance(each, supports.Integer) for each in sampled.values()):
        return sampled | {SOURCE: supports.real()}
    return sampled


def key_of(values: Values) -> Array:
    """A random key made from the digits of continuous parameters.

    So a draw of the discrete sites is a function of a draw of the parameters. A rejected proposal
    repeats both, just as it would in a Metropolis step that proposed both together.
    """
    flat = jnp.concatenate([jnp.ravel(value).astype(float) for value in values.values()])
    words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(flat), np.uint32)
    # A double's last digits differ between machines, and a stored fit is checked on any of them.
    words = (words >> np.array([20, 0], np.uint32) if words.ndim == 2 else words).ravel()
    odd = np.random.default_rng(0).integers(2**31, size=(2, len(words)), dtype=np.uint32) * 2 + 1
    return bits.as_key((odd * jnp.stack([words, words >> 16])).sum(1, dtype=np.uint32))


def _integers(support: constraints.Constraint, shape: tuple[int, ...]) -> Support:
    """Bounds that move are left to the density."""
    if support.event_dim:
        return supports.Integer(shape, math.nan, math.nan)
    default = (0, 1) if support is constraints.boolean else (-math.inf, math.inf)
    low, high = (
        getattr(support, n, x) for n, x in zip(("lower_bound", "upper_bound"), default, strict=True)
    )
    return supports.Integer(
        shape,
        -math.inf if compat.is_tracer(low) else float(np.min(low)),
        math.inf if compat.is_tracer(high) else float(np.max(high)),
    )


def _predicted(
    call: Call, data: Tree, shapes: Values, found: dict[str, Discrete]
) -> tuple[str, ...]:
    """Discrete sites on which no observation depends, and all that follows from them."""
    nodes = outline(call, data, shapes)
    parents = {
        name: dependence.names(node.law | node.mask | node.value, "latent") - {name}
        for name, node in nodes.items()
    }

    def with_ancestors(names: set[str]) -> set[str]:
        wider = names.union(*(parents[name] for name in names))
        return names if wider == names else with_ancestors(wider)

    needed = with_ancestors({n for n, node in nodes.items() if node.kind in ("observed", "factor")})
    for name in needed & found.keys():
        if math.isnan(found[name].support.low):  # type: ignore[attr-defined]
            raise InputError(
                f"The site {name} is a latent vector of counts with a fixed total, which can be "
                "neither summed out nor sampled. Write it as a series of binomial counts."
            )
    return tuple(n for n in shapes if n not in needed and with_ancestors({n}) & found.keys())


def _obstacle(
    call: Call, data: Tree, shapes: Values, others: dict[str, Support], finite: dict[str, Discrete]
) -> str:
    """What keeps the sites from being enumerated, as far as can be seen without trying."""
    if loose := [name for name, site in finite.items() if site.undeclared]:
        return f"{loose[0]} has an axis that is in no numpyro.plate"
    moving = {name: each for name, each in others.items() if isinstance(each, Dependent)}

    def bounds(_: Array, values: Values, data: Tree) -> Tree:
        run = sites.run(call, data, values)
        return {name: jax.tree.leaves(run[name]["fn"].support) for name in moving}

    for name, inputs in dependence.inputs_of(bounds, shapes, data).items() if moving else ():
        if dependence.names(frozenset().union(*inputs), "latent") & finite.keys():
            return f"it moves the bounds of {name}"
    return ""


def _is_faithful(enumeration: "Enumeration", space: Space, data: Tree) -> bool:
    """Enumeration adds leading axes. Code that counts axes from the left then gives another model."""
    generator = np.random.default_rng(0)
    states = {}
    for name, site in enumeration.summed.items():
        # From all entries in the first state, through mixtures, to all in the last.
        chances = np.linspace(0, 1, _PROBES).reshape(-1, *[1] * len(site.shape))
        states[name] = generator.binomial(site.states - 1, chances, (_PROBES, *site.shape))
        generator.shuffle(states[name][1:-1])

    def error(free: Array, states: Values, data: Tree) -> Array:
        return enumeration.error_at(
            space.constrain(free, data)[0] if space.names else {}, data, states
        )

    free = generator.normal(size=(_PROBES, space.size))
    try:
        with precision(np.float64):
            errors = dependence.evaluated(jax.vmap(error, (0, 0, None)), free, states, data)
    except InputError:
        return False
    return bool(np.all(abs(errors) < 1e-6))


def starting_values(
    call: Call, space: Space, density: Callable[[Values, Tree], Array], key: Array, data: Tree
) -> Values:
    """For the sampled integers: their prior's draws, shifted until the data are possible."""
    names = space.discrete
    middle = space.constrain(jnp.zeros(space.size), data)[0]
    continuous = {name: value for name, value in middle.items() if name not in names}
    run = sites.run(call, data, continuous, key)

    def raised(step: Array) -> Values:
        ranges = {name: (space[name].low, space[name].high) for name in names}  # type: ignore[attr-defined]
        return {n: jnp.clip(run[n]["value"] + step, *ranges[n]).astype(int) for n in names}

    steps = jnp.asarray([0, *4 ** np.arange(12), *-(4 ** np.arange(12))])
    possible = (
        jax.lax.map(lambda step: density({**continuous, **raised(step)}, data), steps) > -jnp.inf
    )
    return raised(steps[possible.argmax()])
