"""For each check behind a verdict, what to tell the user when it fails."""

_NARROW = (
    "The posterior is narrower there than the sampler can follow, as when the data allow a scale "
    "to be near 0 or a correlation near ±1. The default sampler allows for most such funnels. "
    "Where it fails, try another seed or a prior that keeps away from that end."
)

SENTENCES = {
    "undefined": (
        "Some predictions of {names} are NaN. Look for NaN in the new data. For a forecast, leave "
        "the future observations out; a NaN that pads them is taken as observed."
    ),
    "finite": (
        "Some draws of {names} are NaN or infinite. Look for an improper posterior, or for a "
        "conditional or derived quantity that is undefined there."
    ),
    "frozen": "{names} never moved. Check that the proposal or conditional can change it.",
    "stuck": (
        "{stuck:.0f} of the chains never moved in {names} while the others did. "
        "Try a longer warm-up, another start or another sampler."
    ),
    "disagree": (
        "Chains disagree on {names} (nested R-hat {r_hat:.3f}, limit {limit:.3f}). Try a longer "
        "warm-up. If that fails, the posterior has several modes or is improper in that parameter."
    ),
    "separate": (
        "Chains stay in separate regions of {names}, so the weight of each is unknown. "
        "If these are modes, jb.Tempering() can weigh them."
    ),
    "drift": (
        "Late draws of {names} differ from early ones. Try a longer warm-up. "
        "If that fails, the posterior may be improper in that parameter."
    ),
    "unsettled": (
        "Late in warm-up the chains were still spreading out in {names}, or hardly moving. Try a "
        "longer warm-up. If that fails, the posterior is improper in that parameter."
    ),
    "stragglers": (
        "{number:,} of the chains stayed where the density is far lower than the others found. Try "
        "a longer warm-up. If that fails, they may be in a minor mode; pass an init near the "
        "main one."
    ),
    "ess": (
        "The effective sample size of {names} is too small ({ess:,.0f}; {required:,.0f} needed). "
        "Draw more. If that hardly helps, the data may not identify it, or its "
        "prior may be improper."
    ),
    "divergences": (
        "{count} transitions diverged{place}, so part of the posterior may be missing. " + _NARROW
    ),
    "neck": (
        "{share:.0%} of the trajectories from the draws of highest density had a large energy "
        "error{place}, so a tail is probably missing. " + _NARROW
    ),
    "limits": (
        "Draws of {names} lie against the limits of floating point, so the mass beyond is missing. "
        "The posterior is improper there, as under a prior of 1/x on a scale, or its density is "
        "infinite at a bound. Use a proper prior with less mass at the extremes."
    ),
    "plateau": (
        "The density of log {names} stays level as {names} goes to {place}, further than the draws "
        "reach. The posterior is improper or nearly so, as under a prior of 1/x or a very vague "
        "gamma on the scale of random effects. Use a prior such as a half-normal on their sd."
    ),
    "ladder": (
        "Two neighbouring rungs hardly ever swap, so the modes' weights are unreliable. Give "
        "Tempering more rungs, or a longer warm-up."
    ),
    "labels": (
        "The posterior has more modes than can be weighed, and they differ only by labels. Judge "
        "quantities that do not depend on the labels, such as sorted means, with judge= or "
        "fit.derive; or order one parameter."
    ),
    "search": (
        "The search for modes ended at its budget while it was still finding new ones, so the "
        "best may be missing. Narrow the prior, pass an init near the main mode, or try "
        "jb.Tempering()."
    ),
    "parent": "The fit that these come from has not converged in some other quantities.",
    "few divergences": "{count} transitions diverged, which is within the limit of 1 in 1,000.",
    "invalid": (
        "The log density was NaN or +inf at {count} proposals. They were rejected, as if the "
        "density were zero there; check that this is what the model means."
    ),
    "modes": "The posterior has several modes, which one chain cannot weigh. Run more chains.",
    "budget": (
        "The run ended after {number:,} iterations without converging, with its budget of draws or "
        "of new warm-ups spent. To go on regardless, set warmup and draws, or call extend."
    ),
    "hopeless": (
        "The run was stopped after {number:,} iterations, since its budget would not have been "
        "enough. To go on regardless, set warmup and draws, or call extend."
    ),
    "time": "The run reached its limit of {seconds:g} s; raise max_time.",
    "interrupt": "The run was interrupted; extend continues it.",
    "not reached": "The run was interrupted before this data set had any draws; extend continues it.",
    "outside": "{count} exact draws of {names} lay outside its support. Check that conditional.",
}
