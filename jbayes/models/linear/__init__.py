"""Linear regression: a canonical form, with its density, Gibbs samplers and exact posterior."""
