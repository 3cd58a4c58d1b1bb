"""HMC for any family, after a reparameterisation that makes the posterior nearly standard normal.

`pilot` fits a normal approximation on the host. `nesting` orders the terms, `conditionals` turns
each into a block of `blocks` or `descent`, and `coordinates` joins those into the map that `sampler`
uses. For large pedigrees, `preconditioner` and `rotation` go further.
"""
