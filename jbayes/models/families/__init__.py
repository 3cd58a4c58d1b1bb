"""Response distributions: the likelihood of a record given its linear predictor."""
