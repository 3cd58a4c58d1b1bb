"""Normal traits with several dense covariance matrices, each sampled in its own eigenbasis."""
