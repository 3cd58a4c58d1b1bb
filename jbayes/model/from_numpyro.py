"""A NumPyro model as a `Model`."""

from collections.abc import Callable, Mapping, Sequence

from numpy.typing import ArrayLike

from jbayes.errors import InputError
from jbayes.model.labels import Labels
from jbayes.model.model import Model


def from_numpyro(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, ArrayLike] | None = None,
    normalized: bool = False,
) -> Model:
    """Make a `Model` of a NumPyro model and the arguments to call it with.

    Deterministic sites become derived quantities, and observed sites give the pointwise log
    likelihood and predictive draws. Arrays and floats go in `data`, under their arguments' names.
    Plain ints, text, and arrays that set a shape stay fixed. A "/" in a site's name becomes ".".

    Discrete latent sites are summed out by NumPyro's enumeration, and then drawn exactly. Those
    that cannot be enumerated are sampled. `numpyro.param`, mutable state and subsampling are refused.

    Args:
        fn: The NumPyro model.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        dims: Names for all axes of a site, such as `{"beta": ["term"]}`. Plates name their own.
        coords: Labels along a plate or a named axis, such as `{"school": names}`.
        normalized: Declares that every prior is proper and every factor normalised, for evidence.

    Example:
        >>> import jbayes as jb, numpyro, numpyro.distributions as dist
        >>> def coin(tosses, heads):
        ...     p = numpyro.sample("p", dist.Beta(1, 1))
        ...     numpyro.sample("obs", dist.Binomial(tosses, p), obs=heads)
        >>> jb.from_numpyro(coin, (10, 7))
        Model(p: UnitInterval())
    """
    from jbayes.model.numpyro_bridge.arguments import Call
    from jbayes.model.numpyro_bridge.model import NumPyroModel

    if not callable(fn) or not isinstance(args, tuple | list):
        raise InputError("from_numpyro takes a function and a tuple: from_numpyro(model, (x, y)).")
    return NumPyroModel(Call.of(fn, args, kwargs or {}), normalized, Labels(dims, coords))
