"""NumPyro models of every kind that `from_numpyro` carries over. Each takes `y` last."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import reparam

RNG = np.random.default_rng(0)
X, GROUP, SEEN = RNG.normal(size=6), np.arange(6) % 3, np.arange(6) % 4 != 1
Y, COUNTS = 1 + X + RNG.normal(size=6), np.array([0, 3, 1, 2, 0, 5])
ZOO = {}


def case(*args):
    def register(model):
        ZOO[model.__name__] = model, args
        return model

    return register


def location(name="mu"):
    return sample(name, dist.Normal(0, 1))


def spread(name="sigma"):
    return sample(name, dist.LogNormal(0, 0.3))


@case(X, Y)
def regression(x, y=None):
    sample("y", dist.Normal(deterministic("mean", location() * x), spread()), obs=y)


@case(GROUP, COUNTS)
def plates(group, y=None):
    with plate("groups", 3):
        u = location("u")
    with plate("rows", len(group)):
        sample("y", dist.Poisson(jnp.exp(u[group])), obs=y)


@case(Y.reshape(2, 3))
def nested_plates(y=None):
    with plate("columns", 3):
        mu = location()
        with plate("rows", 2):
            sample("y", dist.Normal(mu + location("cell"), 1), obs=y)


@case(Y.reshape(3, 2))
def multivariate(y=None):
    root = sample("root", dist.LKJCholesky(2))
    with plate("rows", 3):
        sample("y", dist.MultivariateNormal(jnp.zeros(2), scale_tril=root), obs=y)


@case(Y.reshape(3, 2))
def events(y=None):
    mu = sample("mu", dist.Normal().expand([2]).to_event(1))
    sample(
        "y",
        dist.Gamma(2.0, jnp.exp(mu)).expand([3, 2]).to_event(1),
        obs=None if y is None else y**2,
    )


@case(GROUP)
def categorical(y=None):
    shares = sample("shares", dist.Dirichlet(jnp.ones(3)))
    with plate("rows", 6):
        sample("y", dist.Categorical(shares), obs=y)


@case(X, GROUP)
def ordinal(x, y=None):
    ordered = dist.TransformedDistribution(
        dist.Normal().expand([2]), dist.transforms.OrderedTransform()
    )
    sample("y", dist.OrderedLogistic(location() * x, sample("cuts", ordered)), obs=y)


@case(Y)
def mixture(y=None):
    parts = dist.Normal(sample("mu", dist.Normal().expand([2])), 1)
    law = dist.MixtureSameFamily(dist.Categorical(jnp.array([0.3, 0.7])), parts)
    sample("y", law.expand([6]), obs=y)


@case(COUNTS)
def zero_inflated(y=None):
    law = dist.ZeroInflatedPoisson(sample("gate", dist.Beta(2, 2)), spread("rate"))
    sample("y", law.expand([6]), obs=y)


@case(Y)
def improper(y=None):
    sigma = sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
    sample("y", dist.Normal(0, sigma).expand([6]), obs=y)


@case(Y)
def scoped(y=None):
    with handlers.scope(prefix="level"):
        mu = location()
    sample("y", dist.Normal(mu, 1).expand([6]), obs=y)


@case(Y)
def state_space(y=None):
    def step(last, seen):
        state = sample("state", dist.Normal(last, 1))
        sample("y", dist.Normal(state, 0.5), obs=seen)
        return state, None

    scan(step, location(), y, length=6)


@case(Y.reshape(3, 2))
def plate_in_scan(y=None):
    def step(last, seen):
        with plate("series", 2):
            state = sample("state", dist.Normal(last, 1))
            sample("y", dist.Normal(state, 0.5), obs=seen)
        return state, None

    scan(step, jnp.zeros(2), y, length=3)


@case(Y)
def conditioned_scan(y=None):
    slope = sample("slope", dist.Uniform(-1, 1))

    def step(last, _):
        return sample("y", dist.Normal(slope * last, 1)), None

    with handlers.condition(data={} if y is None else {"y": jnp.asarray(y)}):
        scan(step, 1.0, None, length=6)


@case(Y)
def conditioned(y=None):
    with handlers.condition(data={} if y is None else {"y": jnp.asarray(y)}):
        sample("y", dist.StudentT(9, location(), 1).expand([6]))


@case(Y)
def branches(y=None):
    def branch(sd):
        return lambda _: sample("nu", dist.Normal(0, sd))

    sample(
        "y", dist.Normal(cond(location() > 0, branch(1.0), branch(2.0), None)).expand([6]), obs=y
    )


@case(SEEN, COUNTS)
def masked_distribution(seen, y=None):
    y = None if y is None else jnp.where(seen, y, -1)
    sample("y", dist.Poisson(spread("rate")).mask(seen), obs=y)


@case(SEEN, Y)
def mask_handler(seen, y=None):
    mu = location()
    with plate("rows", 6), handlers.mask(mask=seen):
        sample("y", dist.Normal(mu, 1), obs=y)


@case(SEEN, Y)
def obs_mask(seen, y=None):
    mu = location()
    with plate("rows", 6):
        sample("y", dist.Normal(mu, 1), obs=y, obs_mask=seen)


@case(Y)
def like_obs_mask(y=None):
    hidden = sample("x_unobserved", dist.Normal().mask(False))
    sample("prior", dist.Normal(hidden, 1), obs=None if y is None else 0.0)
    deterministic("x", hidden + sample("x_observed", dist.Normal().expand([6]), obs=y))


@case(1.0 + COUNTS, Y)
def weighted(weight, y=None):
    mu = location()
    with handlers.scale(scale=weight):
        sample("y", dist.Normal(mu, 1).expand([6]), obs=y)


@case(X, Y)
def censored(limit, y=None):
    law = dist.Normal(location(), spread())
    factor("beyond", jnp.log1p(-law.cdf(limit)))
    sample("y", law.expand([6]), obs=y)


@case(Y)
def penalised(y=None):
    mu = location()
    factor("penalty", -(mu**4))
    sample("y", dist.Laplace(mu, 1).expand([6]), obs=y)


@case(GROUP, Y)
def decentred(group, y=None):
    tau = spread("tau")
    with handlers.reparam(config={"u": reparam.LocScaleReparam(0)}), plate("groups", 3):
        u = sample("u", dist.Normal(1, tau))
    sample("y", dist.Normal(u[group], 1), obs=y)


@case(Y)
def transformed(y=None):
    law = dist.TransformedDistribution(dist.Normal(), dist.transforms.ExpTransform())
    with handlers.reparam(config={"sigma": reparam.TransformReparam()}):
        sigma = sample("sigma", law)
    sample("y", dist.Normal(0, sigma).expand([6]), obs=y)


@case(Y)
def decentred_in_scan(y=None):
    def step(last, seen):
        with handlers.reparam(config={"state": reparam.LocScaleReparam(0)}):
            state = sample("state", dist.Normal(last, 0.5))
        sample("y", dist.Normal(state, 1), obs=seen)
        return state, None

    scan(step, 0.0, y, length=6)


@case(Y)
def moving_bound(y=None):
    inside = sample("inside", dist.Uniform(0, spread("upper")))
    sample("y", dist.TruncatedNormal(inside, 1, low=inside - 9).expand([6]), obs=y)


@case(Y)
def moving_in_scan(y=None):
    def step(last, seen):
        state = sample("state", dist.Uniform(last - 1, last + 1))
        sample("y", dist.Normal(state, 0.3), obs=seen)
        return state, None

    scan(step, location(), y, length=6)


@case(Y)
def moved_by_a_later_site(y=None):
    def step(width, seen):
        sample("y", dist.Normal(sample("state", dist.Uniform(0, width)), 1), obs=seen)
        return spread("width"), None

    scan(step, 1.0, y, length=6)


@case(X, Y, Y**2)
def mediated(x, m=None, y=None):
    m = sample("m", dist.Normal(location("a") * x, 1), obs=m)
    sample("y", dist.Normal(location("b") * m, 1), obs=y)


@case(Y, COUNTS[:4])
def two_responses(z=None, y=None):
    mu = location()
    sample("z", dist.Normal(mu, 1).expand([6]), obs=z)
    sample("y", dist.Poisson(jnp.exp(mu)).expand([4]), obs=y)


def in_a_scan(step, **options):
    return lambda: scan(lambda carry, _: (step(carry), None), 1.0, None, length=3, **options)


def subsampled():
    with plate("rows", 10, subsample_size=5):
        location()


def bounds_in_a_circle(last):
    return sample("b", dist.Uniform(0, sample("a", dist.Uniform(0, last))))


# The name that each refusal must hold.
REFUSED = {
    "site w is a numpyro.param": lambda: numpyro.param("w", 1.0),
    "plate rows subsamples": subsampled,
    "site mu is latent in a scan with reverse": in_a_scan(lambda _: location(), reverse=True),
    "sites a, b move each other": in_a_scan(bounds_in_a_circle),
    "3 steps, but 2 observations of mu": handlers.condition(
        in_a_scan(lambda _: location()), {"mu": jnp.ones(2)}
    ),
    "replaces the site mu": handlers.scope(in_a_scan(lambda _: location()), "outer"),
}
