"""The numbers that decide how a run goes, with their reasons. The verdict's are in results/verdict.py."""

# --- What a run aims at, and its budgets

# The Monte Carlo error of a mean is then about 3% of the posterior sd.
TARGET_ESS = 1000
MAX_SECONDS = 1800.0
# Density evaluations per chain: a fixed allowance, and more for each effective draw that it must
# give.
BASE_EVALUATIONS, EVALUATIONS_AN_EFFECTIVE_DRAW = 300_000, 500
# Kept draws per chain, likewise. Any more would be too autocorrelated to be worth storing.
BASE_DRAWS, DRAWS_AN_EFFECTIVE_DRAW = 2000, 100

# --- Warm-up

# Each window is this much longer than the last, so that early, poor tuning is soon replaced.
WINDOW_GROWTH = 1.5
# The first windows begin far from the posterior, and say little of how the chains mix.
WINDOWS_BEFORE_MIXING_COUNTS = 2
# A window shows mixing if the ESS per chain is at least the first, and split R-hat at most the
# second.
ESS_A_CHAIN, WINDOW_R_HAT = 3.5, 1.5
# From this window on, chains that each reach this ESS but still disagree gain nothing from warm-up.
WINDOWS_BEFORE_STAYING_APART, ESS_A_CHAIN_APART = 7, 8.0
# Another window is worth running while it adds less than this share to the draws' cost.
CHEAP_WARMUP_SHARE = 0.1
# The share of the evaluations after which no window is added, so that there is room to draw.
WARMUP_BUDGET_SHARE = 0.2
# In a batch, the data sets that have mixed go on ahead once they are this share of it, or have
# waited this many windows. Each split costs about as much as a window.
READY_SHARE, WINDOWS_OF_WAITING = 0.8, 2
# A chain that has not moved in a window this long, while the others did, is restarted.
IMMOBILE_AFTER = 30
# Until this window, a chain whose log density is far below the others' may still be on its way up.
WINDOWS_BEFORE_RESTART = 4
# From this window on, a chain's own sds measure its region. It restarts if that has e^-12 of the
# mass.
WINDOWS_BEFORE_WIDTHS_COUNT, NEGLIGIBLE_GAP = 5, 12.0
# Under a normal posterior the log density's variance is half the dimension, and exponential tails
# double that. Above this multiple of it (the second from 32 dimensions on), funnels are sought; and
# again after so many windows.
FUNNEL_SIGN, FUNNEL_SIGN_IF_LARGE, WINDOWS_BETWEEN_SEARCHES = 2.0, 1.4, 3
# In so few dimensions that sign is faint, so funnels are also sought if trajectories take so many
# steps.
FEW_ENTRIES, LONG_TRAJECTORY = 12, 24
# With more entries than this, a reparameterisation costs as much as a run, and early windows show
# a funnel wherever there is a scale. So plain HMC first gets so many windows in which to mix.
MANY_ENTRIES, WINDOWS_OF_PLAIN_TRIAL = 500, 4
# A run to this ESS repays a reparameterisation and its compilation.
LONG_RUN_ESS = 10_000
# In a batch, all data sets are reparameterised and warm up again if this share of them need it.
STRAIGHTENING_SHARE = 0.01
# A reparameterisation that was chosen before the chains reached the typical set may need replacing.
MOST_STRAIGHTENINGS = 2

# --- Checking the step size with all tuning frozen

# Enough transitions, over all chains, to see divergences at the rate that the verdict allows.
CHECK_TRANSITIONS = 1024
# The share of trajectories with a large energy error at which divergences are likely to follow.
UNSTABLE_SHARE = 0.01
# Five cuts make the step size a quarter; a posterior that needs more has a funnel.
STEP_SIZE_CUT, MOST_STEP_SIZE_CUTS = 0.75, 5
# Two cuts nearly halve it, which frees a chain that is merely in a region of high curvature.
CUTS_BEFORE_LEARNING_AGAIN = 2
# Among many data sets, the check is repeated only if this share of them failed it.
RECHECK_SHARE = 0.25
# With this many chains, each with a smaller ESS than this, R-hat cannot show that they are still
# drifting apart. The end of warm-up is then checked for that.
MANY_CHAINS, LONG_CHAIN_ESS = 64, 6

# --- Drawing

# The checks for drift and separation need eighths of a chain.
FEWEST_DRAWS = 64
# Draws closer than this share of the autocorrelation time cost space and add nothing.
DRAW_SPACING = 0.25
# In `sample_many`, each data set keeps this many draws per effective draw of the target; one that
# must run longer is thinned more. At 2, noise in the ESS estimate does not fail nearly independent
# draws.
DRAWS_KEPT_AN_EFFECTIVE_DRAW = 2
# Their spacing starts at this share of the autocorrelation time, which about gives that ratio.
COMMON_LENGTH_SPACING, MOST_FURTHER_THINNING = 0.6, 64
# The largest factor by which one check lengthens a run. If more than ESS failed, the ESS is
# unreliable.
MOST_GROWTH, MOST_GROWTH_IN_DOUBT = 16, 3
# Above so many scalars, so many entries of each quantity are checked first. If their ESS is below
# this share of the target, the run goes on without a check of the rest.
MANY_SCALARS, ENTRIES_LOOKED_AT, PLAINLY_SHORT = 400, 64, 0.9
# With this many draws per chain, disagreement is no longer explained by a small ESS.
AMPLE_DRAWS = 500
# A run is hopeless if it would need this many times what is left of its budget or its time, or if
# its ESS has grown by less than this factor while it ran on, so many times in a row.
HOPELESS_SHORTFALL, STAGNANT_GROWTH, STAGNANT_CHECKS = 4.0, 1.3, 2
# No run is stopped as too slow before this share of its time limit, since tuning may still improve.
PATIENCE = 0.05
# A converged default run on a CPU goes on until split R-hat, which ArviZ reports, is under 1.01,
# if that is predicted to take at most so many seconds in all.
R_HAT_LIMIT, R_HAT_AIM, SECONDS_FOR_R_HAT = 1.0095, 1.007, 1.0
# Seconds per operation, as `numerics.operations` counts them, and per draw of a scalar that is
# checked. No clock is read, so that a seed gives the same draws on a busy machine.
SECONDS_AN_OPERATION, SECONDS_A_CHECKED_DRAW = 1e-10, 3e-8
# Returns to warm-up after divergences or lasting disagreement.
MOST_RETURNS_TO_WARMUP = 4
