"""The numbers that decide how a run goes, each with its reason. Those of the verdict are beside it."""

# --- What a run aims at, and its budgets

# The Monte Carlo error of a mean is then about 3% of the posterior sd.
TARGET_ESS = 1000
MAX_SECONDS = 1800.0
# Density evaluations a chain: a fixed allowance, and more for each effective draw that it owes.
BASE_EVALUATIONS, EVALUATIONS_AN_EFFECTIVE_DRAW = 300_000, 500
# Kept draws a chain, likewise. Chains that need more were thinned too little to be worth storing.
BASE_DRAWS, DRAWS_AN_EFFECTIVE_DRAW = 2000, 100

# --- Warm-up

# Each window is this much longer than the last, so that early, poor tuning is soon replaced.
WINDOW_GROWTH = 1.5
# The first windows begin far from the posterior, and say little of how the chains mix.
WINDOWS_BEFORE_MIXING_COUNTS = 2
# A window shows mixing if each chain forgets its place several times, and chains roughly agree.
ESS_A_CHAIN, WINDOW_R_HAT = 3.5, 1.5
# From this window on, chains that each mix this well but stay apart gain nothing from more warm-up.
WINDOWS_BEFORE_STAYING_APART, ESS_A_CHAIN_APART = 7, 8.0
# Another window is worth running while it adds less than this share to the draws' cost.
CHEAP_WARMUP_SHARE = 0.1
# The share of the evaluations after which no window is added, so that there is room to draw.
WARMUP_BUDGET_SHARE = 0.2
# Data sets that have mixed leave the others when they are this share, or after this many windows
# more. Each split costs about as much as a window.
READY_SHARE, WINDOWS_OF_WAITING = 0.8, 2
# A chain that has not moved in a window this long, while the others did, is restarted.
IMMOBILE_AFTER = 30
# Until this window, a chain that is far below the others may still be climbing.
WINDOWS_BEFORE_RESTART = 4
# From this one on, a chain has shown how wide its region is. One with e^-12 of the mass is left.
WINDOWS_BEFORE_WIDTHS_COUNT, NEGLIGIBLE_GAP = 5, 12.0
# A normal law's log density has a variance of half its size, and exponential tails double that.
# Beyond this ratio, or the second in many dimensions, the density is searched for funnels.
FUNNEL_SIGN, FUNNEL_SIGN_IF_LARGE, WINDOWS_BETWEEN_SEARCHES = 2.0, 1.4, 3
# With few entries that sign is faint, so it is also searched if trajectories take this many steps.
FEW_ENTRIES, LONG_TRAJECTORY = 12, 24
# Among many data sets, all warm up again on straightened posteriors if this share need it.
STRAIGHTENING_SHARE = 0.01
# Funnels that were found before the chains had arrived may be the wrong ones.
MOST_STRAIGHTENINGS = 2

# --- Checking the step size with all tuning frozen

# Enough transitions, over all chains, to see divergences at the rate that the verdict allows.
CHECK_TRANSITIONS = 1024
# The share of trajectories with a large energy error at which divergences are likely to follow.
UNSTABLE_SHARE = 0.01
# Five cuts make the step size a quarter; a posterior that needs more has a funnel.
STEP_SIZE_CUT, MOST_STEP_SIZE_CUTS = 0.75, 5
# Two cuts nearly halve it, which frees a chain that is only in a sharp part of the posterior.
CUTS_BEFORE_LEARNING_AGAIN = 2
# Among many data sets, the check is repeated only if this share of them failed it.
RECHECK_SHARE = 0.25
# Fewer chains than this reach no useful ESS unless each is long enough to be judged alone.
MANY_CHAINS, LONG_CHAIN_ESS = 64, 6

# --- Drawing

# The checks for drift and separation need eighths of a chain.
FEWEST_DRAWS = 64
# Draws closer than this share of the autocorrelation time cost space and add nothing.
DRAW_SPACING = 0.25
# Many data sets keep this many draws for each effective one; one that needs more is thinned.
# At 2, the noise in an ESS estimate does not fail draws that are nearly independent.
DRAWS_KEPT_AN_EFFECTIVE_DRAW = 2
# Their spacing starts at this share of the autocorrelation time, which about gives that ratio.
COMMON_LENGTH_SPACING, MOST_FURTHER_THINNING = 0.6, 64
# The most by which one check lengthens a run. Where more than ESS failed, the estimate is poor.
MOST_GROWTH, MOST_GROWTH_IN_DOUBT = 16, 3
# Among many scalars, some entries of each quantity are looked at first. Below this share of the
# target ESS, the run goes on without a look at the rest.
MANY_SCALARS, ENTRIES_LOOKED_AT, PLAINLY_SHORT = 400, 64, 0.9
# With this many draws a chain, disagreement is no longer explained by a small ESS.
AMPLE_DRAWS = 500
# A run is hopeless if it would need this many times what is left of its budget or its time, or if
# its ESS has grown by less than this factor while it ran on, so many times in a row.
HOPELESS_SHORTFALL, STAGNANT_GROWTH, STAGNANT_CHECKS = 4.0, 1.3, 2
# The clock gives up on no run before this share of its time, in which tuning may still improve.
PATIENCE = 0.05
# A converged default run on a CPU goes on until split R-hat, which ArviZ reports, is under 1.01,
# if that is foreseen to take at most so many seconds in all.
R_HAT_LIMIT, R_HAT_AIM, SECONDS_FOR_R_HAT = 1.0095, 1.007, 1.0
# The time of an operation as `numerics.operations` counts them, and of checking a draw of a scalar.
# No clock is read, so that a seed gives the same draws on a busy machine.
SECONDS_AN_OPERATION, SECONDS_A_CHECKED_DRAW = 1e-10, 3e-8
# Returns to warm-up after divergences or lasting disagreement.
MOST_RETURNS_TO_WARMUP = 4
