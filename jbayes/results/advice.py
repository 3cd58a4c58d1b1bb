"""For each check behind a verdict, what to tell the user when it fails."""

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
        "The posterior may have several modes."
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
        "Draw more, or try another sampler or parameterisation."
    ),
    "divergences": (
        "{count} transitions diverged, so part of the posterior may be missing. Write hierarchical "
        "effects in non-centred form, declare any bounds as supports, or raise target_accept."
    ),
    "few divergences": "{count} transitions diverged, which is within the limit of 1 in 1,000.",
    "invalid": (
        "The log density was NaN or +inf at {count} proposals. They were rejected, as if the "
        "density were zero there; check that this is what the model means."
    ),
    "modes": "The posterior has several modes, which one chain cannot weigh. Run more.",
    "budget": (
        "The run ended after {number:,} iterations without converging, at its budget. To go on "
        "regardless, set warmup and draws, or call extend."
    ),
    "time": "The run reached its limit of {seconds:g} s; raise max_time.",
    "interrupt": "The run was interrupted; extend continues it.",
    "not reached": "The run was interrupted before this data set had any draws; extend continues it.",
    "outside": "{count} exact draws of {names} lay outside its support. Check that conditional.",
}
