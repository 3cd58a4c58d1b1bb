"""A NumPyro model as a `Model`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jbayes.errors import InputError
from jbayes.model.model import Model


def from_numpyro(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    normalized: bool = False,
) -> Model:
    """Make a `Model` of a NumPyro model and the arguments to call it with.

    Deterministic sites become derived quantities, and observed sites give the pointwise log
    likelihood and predictive draws. Arrays and floats go in `data`, under their arguments' names.
    Plain ints, text, and arrays that set a shape stay fixed. A "/" in a site's name becomes ".".

    Discrete latent sites, `numpyro.param`, mutable state and subsampling are refused.

    Args:
        fn: The NumPyro model.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        normalized: Declares that every prior is proper and every factor normalised, for evidence.
    """
    from jbayes.model.numpyro_bridge.arguments import Call
    from jbayes.model.numpyro_bridge.model import NumPyroModel

    if not callable(fn) or not isinstance(args, tuple | list):
        raise InputError("from_numpyro takes a function and a tuple: from_numpyro(model, (x, y)).")
    return NumPyroModel(Call.of(fn, args, kwargs or {}), normalized)
