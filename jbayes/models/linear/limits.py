"""When censoring, truncation and t errors leave a linear model a proper posterior."""

import numpy as np

from jbayes import priors
from jbayes.errors import InputError
from jbayes.inputs.formulas import Design
from jbayes.models.families.continuous import LOWEST_NU, censored_side
from jbayes.models.linear import reduction
from jbayes.numerics.records import Data


def weak_prior(data: Data, design: Design) -> priors.G:
    """For truncated data: proper, centred on least squares, and ten times as wide as one record."""
    y, first, weights = data["y"], int(design.has_intercept), data.get("weights")
    form = reduction.reduce(data["X"], y, priors.Jeffreys(), design, weights)
    typical = 1 if weights is None else weights.sum() / form.rows
    return priors.G(
        100 * int(form.rows),
        mean=(form.from_z @ form.target)[first:],
        intercept=(np.average(y, weights=weights), 100 / typical) if first else None,
        precision=(1, float(form.residual / form.df)),
    )


def require_proper(data: Data, prior: priors.Prior, design: Design) -> None:
    """Refuse the improper posteriors that the checks for complete normal data do not catch."""
    form, counts = data["canonical"], data["family"].repeats(data) > 0
    y = data["y"][counts]
    if isinstance(prior, priors.EmpiricalBayesG):
        raise InputError("EmpiricalBayesG needs normal errors and no limits. Use ZellnerSiow.")
    if form.rate > 0 and form.proper == len(form.gain):
        return
    if "truncated" in data:
        raise InputError(
            "With a truncated response the likelihood does not vanish as sigma grows, so an "
            "improper prior gives an improper posterior. Leave prior out, or give a proper one."
        )
    if "censored" in data:
        exact = counts & (censored_side(data["y"], data) == 0)
        y, column_prior = data["y"][exact], reduction.column_prior_of(prior, design, len(y))
        joint = np.zeros((len(form.gain) + 1,) * 2)
        if len(y):
            joint = reduction.joint_triangle(data["X"][exact], y, design.has_intercept)
        try:
            reduction.require_proper(joint, len(y), prior, design, column_prior._replace(g=None))
        except InputError as error:
            raise InputError(f"Among the responses that are not censored: {error}") from None
    if {"nu", "nu_prior"} & set(data) and form.rate == 0:
        ties = np.unique(y, return_counts=True)[1].max()
        room = (form.rows - ties) * data.get("nu", LOWEST_NU)
        if room <= ties - len(form.gain) + form.scaled * form.proper + 2 * form.shape:
            raise InputError(
                f"{ties:,} of the {len(y):,} responses are equal. t errors can fit those exactly, "
                "which makes the posterior of sigma improper. Fix a larger nu, or give the prior "
                "a proper precision."
            )
