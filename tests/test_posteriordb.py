"""The default sampler, with no settings, against published reference posteriors."""

import pytest
from benchmarks.posteriors import POSTERIORDB
from benchmarks.reference import posteriordb_moments
from conftest import needs_reference

import jbayes as jb


@needs_reference
@pytest.mark.parametrize("build", POSTERIORDB, ids=lambda build: build.__name__)
@pytest.mark.slow
def test_five_seeds(build):
    for seed in range(5):
        table = jb.sample(build(), seed=seed, target_ess=4000).summary()
        assert table[["ess_bulk", "ess_tail"]].min(axis=None) >= 4000
        for name, (mean, sd) in posteriordb_moments(POSTERIORDB[build]).items():
            assert abs(table["mean"][name] - mean) < 0.1 * sd, (name, seed)
            assert abs(table["sd"][name] / sd - 1) < 0.1, (name, seed)
