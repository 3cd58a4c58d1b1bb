"""Averaging over the subsets of a regression's terms, under g-priors."""
