"""What to write for a keyword of another library's sampler."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jbayes.errors import InputError, known_names

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_INSTEAD = {
    "target_accept target_accept_prob adapt_delta": (
        "Give it to the sampler, as in jb.sample(model, jb.HMC(target_accept=0.95)). The default "
        "shortens its steps by itself if it meets divergences."
    ),
    "max_tree_depth max_treedepth max_depth": "Write jb.sample(model, jb.NUTS(max_depth=12)).",
    "dense_mass dense": "Write jb.sample(model, jb.HMC(dense=True)); the default up to 128 parameters.",
    "num_warmup tune burnin burn_in": "Write warmup=, or leave it out.",
    "num_samples samples n_iter iter": "Write draws=, for each chain, or leave it out.",
    "num_chains n_chains": "Write chains=, or leave it out.",
    "thinning": "Write thin=, or leave it out.",
    "random_seed rng_key key random_state": "Write seed=.",
    "initvals init_params init_strategy start": "Write init=, with a dict of starting values.",
    "progressbar progress_bar": "Write progress=.",
    "var_names": "Write keep=.",
    "step kernel nuts_sampler": "Write sampler=, such as jb.NUTS(), or leave it out.",
    "cores chain_method": "Leave it out: all cores or devices are used.",
    "idata_kwargs return_inferencedata": "Leave it out, and call fit.to_arviz() on the result.",
    "data args kwargs": "Data belong to the model, as in jb.from_numpyro(fn, (x, y)).",
}


def explaining_keywords(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        for name in options.keys() - known:
            for names, advice in _INSTEAD.items():
                if name in names.split():
                    raise InputError(f"jb.{function.__name__} has no {name}. {advice}")
        known_names(f"The call to jb.{function.__name__}", options, known)
        return function(*args, **options)

    return checked
