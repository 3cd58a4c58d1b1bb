"""Benchmarks of jbayes beside its peers. `scripts/benchmark.py` runs them."""
