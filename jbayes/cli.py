"""The `jbayes` command: arguments in, library calls out."""

import argparse
import sys
from collections.abc import Sequence

from jbayes.errors import InputError
from jbayes.version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except (InputError, OSError) as error:
        print(f"jbayes: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jbayes", description="Bayesian inference on JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="fit the flour-beetle data with each sampler")
    demo.add_argument("--chains", type=int, default=1024)
    demo.add_argument("--draws", type=int, default=1000)
    demo.add_argument("--seed", type=int, default=1)
    demo.add_argument("--device", help="cpu, gpu or tpu; by default the best that JAX finds")
    demo.set_defaults(run=_demo)
    return parser


def _demo(options: argparse.Namespace) -> int:
    from jbayes import demo

    return 0 if demo.run(options.chains, options.draws, options.seed, options.device) else 1
