"""Runs the examples in the docstrings, in one process so that they share compiled programs.

python tests/docstrings.py [jbayes.results ...] runs those whose names begin so, or else all.
"""

import contextlib
import doctest
import importlib
import importlib.util
import os
import pkgutil
import sys
import tempfile
import warnings

import jbayes as jb


def examples(prefixes):
    without = () if importlib.util.find_spec("pymc") else ("pymc",)
    for module in pkgutil.walk_packages(jb.__path__, "jbayes."):
        if not any(word in module.name for word in ("__main__", *without)):
            found = doctest.DocTestFinder().find(importlib.import_module(module.name))
            yield from (test for test in found if test.examples and test.name.startswith(prefixes))


if __name__ == "__main__":
    os.environ["MPLBACKEND"] = "agg"
    warnings.simplefilter("error", jb.ConvergenceWarning)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in examples(tuple(sys.argv[1:]) or "jbayes"):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            runner.run(test, out=sys.stderr.write)
    print(f"{runner.failures} of {runner.tries} examples failed.")
    sys.exit(runner.failures > 0 or runner.tries == 0)
