"""The full conditionals of a linear model, and the sweeps that are made of them."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.model.supports import positive
from jbayes.model.target import Target
from jbayes.models.families.continuous import censored_side
from jbayes.models.linear import density
from jbayes.models.linear.canonical import Canonical
from jbayes.models.linear.host_gibbs import JointSweeps
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Data, Tree, Values
from jbayes.samplers.gibbs import Gibbs, Update
from jbayes.samplers.protocol import Clock, Cost, Info, Sampler, chains_a_core
from jbayes.samplers.random_walk import RandomWalk


class JointGibbs(Sampler):
    """(beta, sigma) together, then g. The conditionals take all chains at once, on a first axis.

    That is several times faster than lifting them by `vmap`, with a key for each chain.
    """

    def cost(self, target: Target) -> Cost:
        return Cost("nothing", target.size, chains_a_core(target.size), first_window=10)

    def init(self, key: Array, theta: Array, target: Target) -> Values:
        return target.constrain(theta)

    def step(
        self, key: Array, state: Values, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[Values, Info]:
        p, data = {name: value.T for name, value in state.items()}, target.data
        p |= draw_jointly(bits.fold_in(key, 0), p, data)
        if "g" in p:
            p["g"] = draw_g(bits.fold_in(key, 1), p, data)
        if "y_missing" in p:
            noise = random.normal(bits.fold_in(key, 2), p["y_missing"].shape)
            noise *= data.get("weights_missing", 1.0) ** -0.5
            p["y_missing"] = p["beta"] @ data["X_missing"].T + p["sigma"][:, None] * noise
        return {name: value.T for name, value in p.items()}, {}

    def emit(self, key: Array, state: Values, target: Target) -> Values:
        return state

    def host_sweeps(self, data: Data, chains: int) -> JointSweeps:
        return JointSweeps(data["canonical"], chains)


def sweep(data: Data, blocks: Sequence[Sequence[int]] | None = None) -> Sampler | None:
    """A Gibbs sampler; None where the full conditionals are not known. `blocks` partitions beta."""
    form, latent = data["canonical"], {}
    if "truncated" in data or {"censored", "nu_prior"} <= set(data):
        return None
    updates: list[tuple[str | tuple[str, ...], Update]]
    if {"censored", "nu"} <= set(data):
        latent = {"w": positive(len(data["y"]))}
        updates = [(("beta", "sigma", "w"), draw_augmented)]
    elif not density.is_plain(data):
        updates = [(("beta", "sigma"), draw_augmented)]
    elif blocks is not None:
        updates = [("beta", functools.partial(draw_blocks, blocks)), ("sigma", draw_sigma)]
    elif form.scaled:
        return JointGibbs()
    else:
        updates = [("beta", draw_beta), ("sigma", draw_sigma)]
    if form.mixing is not None:
        updates.append(("g", draw_g))
    # The draws above integrate the missing responses out, so these come before nu, which does not.
    if "X_missing" in data:
        updates.append(("y_missing", density.draw_missing))
    if "nu_prior" in data:
        updates.append(("nu", RandomWalk()))
    return Gibbs(updates, latent)


@jax.jit
def start(key: Array, data: Data) -> Values:
    """A start that is overdispersed around the posterior under normal errors."""
    form, keys = data["canonical"], random.split(key, 4)
    noise, p = random.normal(keys[0], 3), {}
    if form.mixing is not None:
        p["g"] = form.rough_g() * jnp.exp(noise[0])
    if "nu_prior" in data:
        p["nu"] = density.LOWEST_NU + 5 * jnp.exp(noise[1])
    if form.scaled:
        squares = form.given(form.strength(None, p.get("g")))[2] + 2 * form.rate
        sigma = jnp.sqrt(squares / (form.df + 1))
    else:
        # Where prior and data conflict there are two modes, and no sweep crosses between them.
        low, high = form.sigma_range(jnp)
        grid = jnp.exp(jnp.linspace(low, high, 2048))
        sigma = grid[jax.random.categorical(keys[1], form.log_marginal(grid, None, jnp))]
    p["sigma"] = sigma * jnp.exp(noise[2] / jnp.sqrt(form.df + 1))
    mean, precision, _ = form.given(form.strength(p["sigma"], p.get("g")))
    p["beta"] = _coefficients(keys[2], form, mean, precision, 2 * p["sigma"])
    return p | (
        {"y_missing": density.draw_missing(keys[3], p, data)} if "X_missing" in data else {}
    )


def draw_jointly(key: Array, p: Values, data: Data) -> Values:
    """sigma with beta integrated out, then beta: independent draws when g is fixed."""
    form, (first, second) = data["canonical"], random.split(key, 2)
    mean, precision, squares = form.given(form.strength(None, p.get("g")))
    rate = form.rate + squares / 2
    sigma = jax.lax.rsqrt(random.gamma(first, form.df / 2, rate, jnp.shape(p["sigma"])))
    return {"beta": _coefficients(second, form, mean, precision, sigma), "sigma": sigma}


def draw_beta(key: Array, p: Values, data: Data) -> Array:
    form = data["canonical"]
    mean, precision, _ = form.given(form.strength(p["sigma"], p.get("g")))
    return _coefficients(key, form, mean, precision, p["sigma"])


def draw_blocks(blocks: Sequence[Sequence[int]], key: Array, p: Values, data: Data) -> Array:
    """Each block given the others, as a regression of what they leave unexplained."""
    form, sigma, beta = data["canonical"], p["sigma"], jnp.asarray(p["beta"])
    mean, precision, _ = form.given(form.strength(sigma, p.get("g")))
    precision, gap = precision / sigma**2, mean - form.to_z @ beta
    if all(len(block) == 1 for block in blocks):

        def one(gap: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            column, noise = pair
            own = precision @ column**2
            step = (precision * column) @ gap / own + noise * jax.lax.rsqrt(own)
            return gap - step * column, step

        order = np.ravel(blocks)
        steps = jax.lax.scan(one, gap, (form.to_z.T[order], random.normal(key, len(order))))[1]
        return beta + steps[np.argsort(order)]
    for block, block_key in zip(blocks, random.split(key, len(blocks)), strict=True):
        columns = form.to_z[:, np.array(block)]
        weighted = columns.T * precision
        step = random.normal_from_precision(block_key, weighted @ columns, weighted @ gap)
        beta, gap = beta.at[np.array(block)].add(step), gap - columns @ step
    return beta


def draw_sigma(key: Array, p: Values, data: Data) -> Array:
    form = data["canonical"]
    z = form.to_z @ p["beta"]
    return _sigma_given(key, form, z, form.squares(z), p.get("g"))


def draw_g(key: Array, p: Values, data: Data) -> Array:
    """1/g is gamma; under hyper-g, once the rate of its own gamma prior has been drawn."""
    form, (first, second) = data["canonical"], random.split(key, 2)
    law = form.mixing
    rate = random.gamma(first, law.shape + 1, 1 + law.scale / p["g"]) if law.hyper else 0.5
    squares = ((p["beta"] @ form.to_z.T - form.centre) ** 2 * form.mixed).sum(-1) / p["sigma"] ** 2
    shape = law.shape + form.mixed.sum() / 2
    return 1 / random.gamma(second, shape, law.scale * rate + squares / 2)


def draw_augmented(key: Array, p: Values, data: Data) -> Values:
    """Censored responses and the weights of t errors are drawn, then beta and sigma given them."""
    form, Z, y, sigma = data["canonical"], data["Z"], data["y"], p["sigma"]
    keys, nu, w = random.split(key, 4), density.nu_of(p, data), p.get("w", 1.0)
    fitted, given = Z @ (form.to_z @ p["beta"]), data.get("weights", 1.0)
    if "censored" in data:
        side = censored_side(y, data)
        low, high = jnp.where(side > 0, y, -jnp.inf), jnp.where(side < 0, y, jnp.inf)
        sd = sigma * jax.lax.rsqrt(w * jnp.where(given > 0, given, 1.0))
        hidden = random.truncated_normal(keys[0], fitted, sd, low, high)
        y = jnp.where(side == 0, y, hidden)
    strength = form.strength(sigma, p.get("g"))
    if nu is None:
        mean, precision, _ = form.given(strength)
        mean += given * (y - data["y"]) @ Z / precision
        z = mean + sigma * random.normal(keys[2], mean.shape) * jax.lax.rsqrt(precision)
    else:
        w = random.gamma(keys[1], (nu + 1) / 2, (nu + given * ((y - fitted) / sigma) ** 2) / 2)
        precision = ((Z.T * (given * w)) @ Z + jnp.diag(strength)) / sigma**2
        information = ((given * w * y) @ Z + strength * form.centre) / sigma**2
        z = random.normal_from_precision(keys[2], precision, information)
    sigma = _sigma_given(keys[3], form, z, (given * w * (y - Z @ z) ** 2).sum(), p.get("g"))
    return {"beta": form.from_z @ z, "sigma": sigma} | ({"w": w} if "w" in p else {})


def _coefficients(
    key: Array, form: Canonical, mean: Array, precision: Array, sigma: Array
) -> Array:
    noise = random.normal(key, (len(form.gain), *jnp.shape(sigma))) * sigma
    return (mean + noise.T * jax.lax.rsqrt(precision)) @ form.from_z.T


def _sigma_given(key: Array, form: Canonical, z: Array, squares: Array, g: Array) -> Array:
    count = form.rows
    if form.scaled:
        count, squares = (
            count + form.proper,
            squares + form.strength(None, g) @ (z - form.centre) ** 2,
        )
    return jax.lax.rsqrt(random.gamma(key, form.shape + count / 2, form.rate + squares / 2))
