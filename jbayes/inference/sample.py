"""`sample`: draws from one posterior."""

import os
from collections.abc import Sequence

from numpy.typing import DTypeLike

from jbayes.engine.settings import Seed, Settings
from jbayes.engine.starting.given import GivenInit
from jbayes.inference.fit import Fit
from jbayes.inference.keywords import explaining_keywords
from jbayes.inference.launch import Options, run_one
from jbayes.model.freezing import frozen
from jbayes.model.model import Model, require_model
from jbayes.numerics.devices import DeviceChoice
from jbayes.samplers.protocol import Sampler


@explaining_keywords
def sample(
    model: Model,
    sampler: Sampler | None = None,
    *,
    seed: Seed = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    init: GivenInit = None,
    keep: Sequence[str] | None = None,
    judge: Sequence[str] | None = None,
    keep_warmup: bool = False,
    target_ess: float | None = None,
    max_time: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: DeviceChoice = None,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
) -> Fit:
    """Draw from a model's posterior by MCMC, with many chains at once.

    Whatever is left out is chosen from the model and the device; see docs/how-a-run-works.md.

    Args:
        model: A `Model`.
        sampler: By default the model's own; else `HMC()`, or `AdaptiveMetropolis()` for a density
            with no usable gradient.
        seed: An int or a JAX key. A missing one is drawn, and recorded in `Fit.seed`.
        chains: The number of chains. By default, enough to keep the cores or the accelerator busy.
        warmup: Iterations of adaptation for each chain. By default they go on until the chains mix.
        draws: Kept draws per chain. By default the run goes on until it has converged with
            `target_ess`, or until its budget ends.
        thin: Iterations between kept draws: 1 if `draws` is given, and otherwise chosen.
        init: Starting values on the natural scale, for some or all parameters: a dict of arrays,
            each (*shape) or (chains, *shape); or `init(key, data)`, which is called for each chain.
        keep: The quantities whose draws are stored. The rest get running summaries.
        judge: The quantities, derived ones included, that must converge; by default all. A problem
            of the whole run, such as divergences, still counts.
        keep_warmup: Whether to store every warm-up iteration, in `Fit.warmup_draws`.
        target_ess: The bulk and tail ESS that every judged quantity needs: 1,000 by default, or 400 if
            `draws` is given.
        max_time: Seconds after which the run stops; 1,800 by default if `draws` is not given.
        checkpoint: A folder in which the run is saved as it goes. The same call resumes it.
        device: "cpu", "gpu", "tpu", "gpu:1", a JAX device or a list of them.
        dtype: "float64", the default, or "float32", the default on a TPU.
        progress: True or False; by default a bar shows in terminals and notebooks only.

    Returns:
        A `Fit`. If it has not converged, a `ConvergenceWarning` says why.

    Example:
        >>> import jbayes as jb
        >>> fit = jb.sample(jb.models.dose_response(jb.datasets.beetles()), seed=1)
        >>> fit.converged, round(float(fit.draws["mu"].mean()), 2)
        (True, 1.81)
    """
    require_model(model)
    settings = Settings.checked(
        seed, chains, warmup, draws, thin, keep_warmup, target_ess, max_time, dtype, judge
    )
    options = Options(init, keep, device, progress, checkpoint, seed is not None)
    model = frozen(model)
    return Fit(run_one(model, sampler, settings, options), model).warned()
