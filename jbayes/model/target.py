"""A posterior as samplers see it: a pytree whose methods act on all chains at once."""

import contextlib
import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from jbayes.model.space import Space
from jbayes.numerics.lanes import map_lanes
from jbayes.numerics.records import Array, Record, Tree, Values, static
from jbayes.numerics.shapes import FlatVector, PerChain, Positions
from jbayes.numerics.tracing import Traced
from jbayes.numerics.work import largest_array


def each_chain(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Apply a function of one chain to arguments whose last axis runs over chains."""
    if jax.tree.leaves(args)[0].shape[-1] == 1:
        # Without vmap, a `cond` runs one branch and a loop needs no masks.
        result = function(*jax.tree.map(lambda x: x[..., 0], args))
        return jax.tree.map(lambda x: jnp.asarray(x)[..., None], result)
    return jax.vmap(function, in_axes=-1, out_axes=-1)(*args)


class Target(Record):
    """The distribution of the parameters in `space`, given the data and any other parameters.

    Arrays have chains on their last axis: `theta` is (size, chains), on the unconstrained scale.
    """

    space: Space
    density: Traced | None
    data: Tree
    given: Values
    # Whether chains are vectorised by `numerics.lanes`. Results then cannot be differentiated
    # further.
    in_lanes: bool = static(default=False)
    # False only to find a mode on the natural scale.
    jacobian: bool = static(default=True)

    @property
    def size(self) -> int:
        return self.space.size

    @property
    def work(self) -> int:
        """A measure of cost: the number of elements in the largest array that one chain's density makes."""
        return max(self.size, largest_array(self.density))

    def one_log_density(self, theta: FlatVector, given: Values) -> Array:
        """The log density of one chain, Jacobian included."""
        values, log_jacobian = self.space.constrain(theta, self.data, given)
        return self.natural_log_density({**given, **values}) + (
            log_jacobian if self.jacobian else self.space.radial_log_density(theta)
        )

    def natural_log_density(self, values: Values) -> Array:
        """The user's log density at one chain's values. Latent variables are not passed on."""
        assert self.density is not None
        return self.density.on_subset(values, self.data)

    def log_density(self, theta: Positions) -> PerChain:
        return _evaluate(self, theta, False)

    def value_and_grad(self, theta: Positions) -> tuple[PerChain, Positions]:
        return _evaluate(self, theta, True)

    def over_chains(self, one: Callable[[Array, Values], Tree], theta: Array) -> Tree:
        """`one(theta, given)` for each chain, in lanes if those are in use."""
        if self.in_lanes and theta.shape[-1] > 1:
            # Lanes read JAX's internals. A fault of the density itself is raised again below.
            with contextlib.suppress(Exception):
                return map_lanes(one, theta, self.given)
        return each_chain(one, theta, self.given)

    def constrain(self, theta: Positions) -> dict[str, Array]:
        return each_chain(lambda t, g: self.space.constrain(t, self.data, g)[0], theta, self.given)

    def unconstrain(self, values: Values) -> Positions:
        return each_chain(lambda v: self.space.unconstrain(v, self.data), {**self.given, **values})

    def conditional(self, names: Iterable[str], values: Values) -> "Target":
        """The full conditional of `names`, with everything else held at `values`."""
        space = self.space.subset(names)
        others = {
            name: v for name, v in {**self.given, **values}.items() if name not in space.names
        }
        return self.replace(space=space, given=others)


# Under `jit`, the programs of a run share one trace of the density.
@functools.partial(jax.jit, static_argnums=2)
def _evaluate(target: Target, theta: Array, with_gradient: bool) -> Tree:
    one = jax.value_and_grad(target.one_log_density) if with_gradient else target.one_log_density
    return target.over_chains(one, theta)
