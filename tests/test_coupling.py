"""Which discrete sites are summed out is decided from the model's code, for all states at once."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.linalg import solve_triangular
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.ops.indexing import Vindex

import jbayes as jb
from jbayes.numerics import alignment

rng = np.random.default_rng(2)
TABLE = rng.dirichlet(np.ones(3), (2, 2))
ROOTS = np.linalg.cholesky(np.array([np.eye(3) + 0.5, 2 * np.eye(3)]))

# Functions of an array (3, 3, 3), and whether each keeps the entries along its middle axis apart.
FUNCTIONS = {
    "entrywise": (lambda x: jnp.where(x > 1.5, jnp.sin(x), jax.nn.softplus(x)), True),
    "reduced": (lambda x: jax.nn.logsumexp(x, 0).max(-1), True),
    "merged": (lambda x: (x.reshape(9, 3).cumsum(1) ** 2).T.reshape(3, 3, 3), True),
    "multiplied": (lambda x: jnp.einsum("ab,bnc,dnc->dna", ROOTS[0], x, x), True),
    "looked up": (lambda x: jnp.asarray(ROOTS[0])[(x * 9).astype(int) % 3] * x[..., None], True),
    "picked": (lambda x: jnp.take_along_axis(x, np.zeros((3, 3, 1), int), 2)[[0, 2], :], True),
    "joined": (lambda x: jnp.stack([x[0], jnp.pad(x[1, :, 1:], [(0, 0), (1, 0)])], 1), True),
    "looped": (lambda x: jax.lax.scan(lambda a, b: (a * b, a + b), x[0], x)[1], True),
    "solved": (lambda x: solve_triangular(ROOTS[0], x[0].T, lower=True), True),
    "inverted": (lambda x: jnp.linalg.inv(x.swapaxes(0, 1) + 9 * np.eye(3)), True),
    "updated": (lambda x: jnp.asarray(x).at[..., 0].add(x[::-1, :, 1]), True),
    "solved along": (lambda x: solve_triangular(ROOTS[0], x[0], lower=True), False),
    "scattered": (lambda x: jnp.asarray(x).at[:, np.array([1, 2, 0])].add(x), False),
    "summed": (lambda x: x + x.sum(1, keepdims=True), False),
    "accumulated": (lambda x: x.cumsum(1), False),
    "rolled": (lambda x: x * jnp.roll(x, 1, 1), False),
    "reversed": (lambda x: x * x[:, ::-1], False),
    "shifted": (lambda x: x + jax.lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), False),
    "transposed": (lambda x: x + x.swapaxes(1, 2), False),
    "indexed": (lambda x: x + x[:, np.array([0, 0, 2])], False),
    "contracted": (lambda x: ROOTS[0] @ x, False),
    "stepped": (
        lambda x: jax.lax.scan(lambda a, b: (b, a * b), x[:, 0], x.swapaxes(0, 1))[1],
        False,
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_stride_says_what_the_jacobian_does(name):
    (function, apart), x = FUNCTIONS[name], 1 + rng.random((3, 3, 3))
    (stride,) = alignment.results(jax.make_jaxpr(function)(x).jaxpr, [3], 3)
    reads = (np.asarray(jax.jit(jax.jacfwd(function))(x)).reshape(-1, 3, 3, 3) != 0).any((1, 3))
    assert (stride > 0) == apart == (reads.sum(1).max() == 1)
    if apart:
        assert not reads[np.arange(len(reads))[:, None] // stride % 3 != np.arange(3)].any()


def with_states(extra):
    def model():
        mu = sample("mu", dist.Normal())
        with plate("row", 60):
            z = sample("z", dist.Bernoulli(0.5))
            sample("obs", dist.Normal(mu * z + extra(z, mu), 1), obs=np.ones(60))

    return model


def remembering(carry):
    def step(last, observed):
        z = sample("z", dist.Bernoulli(0.3 + 0.4 * (last == 1)))
        sample("obs", dist.Normal(z + sample("noise", dist.Normal()), 1), obs=observed)
        return carry(last, z, observed), z

    def model():
        return scan(step, 0, np.arange(30.0))[1]

    return model


def after_the_scan():
    path = remembering(lambda last, z, _: z)()
    numpyro.factor("rare", 5.0 * (path.sum() == 17))


# All but the last agree with their enumerated forms at nearly every state and parameter.
COUPLED = {
    "one total": with_states(lambda z, mu: 1.0 * (z.sum(-1, keepdims=True) == 23)),
    "a far tail": with_states(lambda z, mu: jnp.where(mu > 8, z.cumsum(-1), 0)),
    "a later site": after_the_scan,
    "a skipped step": remembering(lambda last, z, y: jnp.where(y == 28, last, z)),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_rare_coupling_is_sampled(name):
    model = jb.from_numpyro(COUPLED[name])
    assert "z" in model.params and "rules for enumeration" not in model.remarks[0]


def test_axes_counted_from_the_left_are_caught_by_trial():
    model = jb.from_numpyro(with_states(lambda z, mu: jnp.asarray(TABLE[0])[z].cumsum(1)[..., 2]))
    assert "z" in model.params and "rules for enumeration" in model.remarks[0]


def many_kinds(y):
    """As many rows as dimensions and categories, so that no axis can be told by its length."""
    means = sample("means", dist.Normal().expand((2, 3)).to_event(2))
    with plate("group", 2, dim=-2):
        kind = sample("kind", dist.Bernoulli(0.4))
        with plate("row", 3, dim=-1):
            z = sample("z", dist.Categorical(jnp.asarray([[0.3, 0.7], [0.6, 0.4]])[kind]))
            law = dist.MultivariateNormal(means[z], scale_tril=jnp.asarray(ROOTS)[z])
            sample("vector", law, obs=y)
            chances = Vindex(jnp.asarray(TABLE))[kind, z, :]
            sample("word", dist.Categorical(chances), obs=np.array([0, 2, 1]))
            sample("shares", dist.Dirichlet(5 * chances), obs=TABLE[0, 0])
            sample("grade", dist.OrderedLogistic(means[z] @ y[0, 0], np.arange(2.0)), obs=1)
            sample("count", dist.ZeroInflatedPoisson(0.2, jnp.exp(z)), obs=2)
            sample("time", dist.TruncatedNormal(z, 1, low=0), obs=0.5)


def test_common_laws_and_lookups_are_still_summed():
    assert set(jb.from_numpyro(many_kinds, (rng.normal(size=(2, 3, 3)),)).params) == {"means"}
