"""The joint-distribution test (Geweke 2004), with many short independent runs.

A run starts from the prior, then alternates new data and one transition. If the transition is
right, every run stays a draw from the joint law, so any statistic has the same mean at both ends.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import random

LIMIT = 4.0


def largest_z(draw_prior, simulate, transition, statistics, runs=4000, length=10):
    """`draw_prior(key)`, `simulate(key, p)`, `transition(key, p, y)`, `statistics(p, y)`."""

    def run(key):
        def once(p, key):
            first, second = random.split(key)
            y = simulate(first, p)
            new = transition(second, p, y)
            return new, (statistics(p, y), statistics(new, y))

        keys = random.split(key, length + 1)
        before, after = jax.lax.scan(once, draw_prior(keys[0]), keys[1:])[1]
        return after[-1] - before[0]

    change = np.asarray(jax.jit(jax.vmap(run))(random.split(jax.random.key(5), runs)))
    assert np.isfinite(change).all()
    change = change[:, change.any(0)]
    return np.abs(change.mean(0) / change.std(0) * runs**0.5).max()


def bounded(*values):
    """Statistics with light tails: a squashed copy of each value, and its square."""
    squashed = jnp.tanh(jnp.concatenate([jnp.ravel(value) for value in values]))
    return jnp.concatenate([squashed, squashed**2])
