"""What the user asked for, checked, and the budgets of a run whose length is left open."""

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.engine import thresholds as limits
from jbayes.errors import InputError, number_between, whole_number
from jbayes.numerics import bits
from jbayes.results.verdict import MINIMUM_ESS

MAX_CHAINS = 2**22
MAX_ITERATIONS = 2**30
# A whole number, a JAX key or its two words. None draws one.
Seed: TypeAlias = int | jax.Array | list[int] | None


@dataclass(frozen=True)
class Settings:
    """None means that the run decides. Every field can be written as JSON."""

    seed: int | list[int]
    chains: int | None
    warmup: int | None
    draws: int | None
    thin: int | None
    keep_warmup: bool
    target_ess: float | None
    max_time: float | None
    dtype: str | None
    # In `sample_many` without `draws`: the draws per chain that every data set keeps.
    common_length: int | None = None
    # The quantities that the verdict rests on, if not all.
    judge: list[str] | None = None

    @staticmethod
    def checked(
        seed: Seed,
        chains: int | None,
        warmup: int | None,
        draws: int | None,
        thin: int | None,
        keep_warmup: bool,
        target_ess: float | None,
        max_time: float | None,
        dtype: DTypeLike | None,
        judge: Sequence[str] | None = None,
    ) -> "Settings":
        settings = Settings(
            seed=checked_seed(seed),
            chains=None if chains is None else whole_number("chains", chains),
            warmup=None if warmup is None else whole_number("warmup", warmup, 0),
            draws=None if draws is None else whole_number("draws", draws),
            thin=None if thin is None else whole_number("thin", thin),
            keep_warmup=bool(keep_warmup),
            target_ess=None if target_ess is None else number_between("target_ess", target_ess),
            max_time=None if max_time is None else number_between("max_time", max_time),
            dtype=None if dtype is None else _checked_dtype(dtype),
            judge=None if judge is None else _checked_names(judge),
        )
        if (settings.chains or 0) > MAX_CHAINS:
            raise InputError(f"chains is at most {MAX_CHAINS:,}, not {settings.chains:,}.")
        if (settings.warmup or 0) + (settings.draws or 1) * (settings.thin or 1) > MAX_ITERATIONS:
            raise InputError(
                f"warmup + draws × thin is at most {MAX_ITERATIONS:,}; use more chains."
            )
        return settings

    @property
    def required_ess(self) -> float:
        return self.target_ess or (MINIMUM_ESS if self.draws else limits.TARGET_ESS)

    @property
    def seconds(self) -> float:
        return self.max_time or (np.inf if self.draws else limits.MAX_SECONDS)

    @property
    def most_evaluations(self) -> float:
        """The density evaluations per chain that an open-ended run may use."""
        return limits.BASE_EVALUATIONS + limits.EVALUATIONS_AN_EFFECTIVE_DRAW * self._ess_a_chain

    @property
    def most_draws(self) -> int:
        """The draws per chain that an open-ended run may keep."""
        return int(max(limits.BASE_DRAWS, limits.DRAWS_AN_EFFECTIVE_DRAW * self._ess_a_chain))

    @property
    def _ess_a_chain(self) -> float:
        return self.required_ess / (self.chains or 1)

    def for_run(self, chains: int, dtype: str, many: bool) -> "Settings":
        """With what the engine has chosen."""
        chosen = replace(self, chains=chains, dtype=dtype)
        if not many or self.draws:
            return chosen
        # A multiple of 8 can be thinned by 2, 4 or 8.
        eighth = math.ceil(limits.DRAWS_KEPT_AN_EFFECTIVE_DRAW * chosen._ess_a_chain / 8)
        return replace(chosen, common_length=max(8 * eighth, limits.FEWEST_DRAWS))


def checked_seed(seed: Any) -> int | list[int]:
    """An int, or the two words of a JAX key. A missing seed is drawn."""
    if seed is None:
        return secrets.randbits(32)
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    if np.shape(seed) == (2,) and (
        isinstance(seed, list) or getattr(seed, "dtype", 0) == np.uint32
    ):
        return [whole_number("seed", word, 0) % 2**32 for word in np.asarray(seed).tolist()]
    if np.shape(seed) != () or whole_number("seed", seed, 0) >= 2**64:
        raise InputError(f"seed must be a whole number below 2**64 or one JAX key, not {seed!r}.")
    return int(seed)


def dataset_keys(seed: int | list[int], datasets: int) -> np.ndarray:
    return bits.derive(key_data(seed), np.arange(datasets))


def key_data(seed: int | list[int]) -> np.ndarray:
    """The words of `jax.random.key(seed)`."""
    return np.array(divmod(seed, 2**32) if isinstance(seed, int) else seed, np.uint32)


def _checked_names(judge: Any) -> list[str]:
    names = (
        [judge] if isinstance(judge, str) else list(judge) if isinstance(judge, Iterable) else []
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f'judge must be a list of names, such as ["mu"], not {judge!r}.')
    return list(dict.fromkeys(names))


def _checked_dtype(dtype: DTypeLike) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in ("float32", "float64"):
        raise InputError(f'dtype must be "float64" or "float32", not {dtype!r}.')
    return name
