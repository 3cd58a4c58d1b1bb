"""PyMC models, evaluated through PyTensor's JAX backend. Importing these modules needs PyMC."""
