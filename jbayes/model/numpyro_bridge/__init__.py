"""NumPyro models. Importing this imports NumPyro, which takes most of a second."""
