"""The `jbayes` command: arguments in, library calls out."""

import argparse
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import jbayes as jb
from jbayes.cli import arguments as parsing
from jbayes.cli import files, modelling
from jbayes.cli.selection import Selection
from jbayes.errors import InputError
from jbayes.models.linear import density
from jbayes.models.linear.model import Linear
from jbayes.version import __version__

_PACKAGES = ("jax", "jaxlib", "numpyro", "arviz", "numpy", "scipy", "pandas", "formulaic")
_QUOTED = "'[^']*'|\"[^\"]*\""
_KEYWORD = re.compile(rf'\b({"|".join(parsing.KEYWORDS)})=("\w+")?(?![\w\[({{])')
# Advice that the library words as Python.
_CALLS = {
    r'event=\("status", 1\)': "--event status=1",
    r"event=None": "--event none",
    r"weights=\{'(.*)': 1\}": r'--index "\1=1"',
    r'correlated=\{"(\w+)": False\}': r"--uncorrelated \1",
    r"jb\.Genotypes\(values, missing=\.\.\.\)": "--missing-genotype",
    r"\bblending=": "--blending ",
    r"\beffect=": "--genetic-effect",
    r"cohorts in by=": "cohorts in --trend-by",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0; 1 if the result has not converged; 2 for an error."""
    commands = {"fit": _fit, "average": _average, "info": _info, "demo": _demo}
    try:
        options = parsing.parser().parse_args(arguments)
        # The printed result says so already.
        with warnings.catch_warnings(action="ignore", category=jb.ConvergenceWarning):
            return commands[options.command](options)
    except (InputError, OSError) as error:
        print(f"jbayes: {_as_options(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:
        # Python's own status, 1, would pass for a result that has not converged.
        traceback.print_exc()
        return 2


def _as_options(message: str) -> str:
    """One line, with the library's keywords spelt as options."""

    def option(found: re.Match[str]) -> str:
        return f"--{found[1].replace('_', '-')} {(found[2] or '')[1:-1]}".strip()

    def dropped(found: re.Match[str]) -> str:
        return " ".join(f"--drop {label}" for label in re.findall(_QUOTED, found[0]))

    message = re.sub(rf"drop=\[(?:{_QUOTED}|, )*\]", dropped, message)
    for call, typed in _CALLS.items():
        message = re.sub(call, typed, message)
    message = _KEYWORD.sub(option, message).replace("option last_line", "option --last-line")
    return " ".join(message.split())


def _fit(options: argparse.Namespace) -> int:
    table, candidates = files.read(options), files.candidates(options)
    model = modelling.model(options, table, None if options.genetic_effect else candidates)
    selection = Selection(options, model, candidates)
    result = _posterior(options, model, selection.keep)
    print(*[model] * isinstance(result, jb.Fit), result, sep="\n\n")
    extra = list(_means(options, result))
    print(*(f"\n{each}" for each in extra), sep="\n", end="\n" * bool(extra))
    files.write(options, result, extra, selection.plot_trend if selection.has_trend else None)
    selection.report(result)
    if options.cross_validate:
        running = {"seed": 0} | _running(options)
        checked = jb.cross_validate(model, options.cross_validate, by=options.folds_by, **running)
        print(f"\n{checked}")
        extra.append(checked)
    return 0 if all(each.converged for each in (result, *extra)) else 1


def _posterior(options: argparse.Namespace, model: Any, keep: list[str] | None) -> Any:
    closed = isinstance(model, Linear) and density.is_plain(model.data)
    if options.sampler == "exact" or (options.sampler == "auto" and closed):
        return jb.exact(model)
    if options.sampler.startswith("gibbs") and not isinstance(model, Linear):
        raise InputError(f"--sampler {options.sampler} is for a linear regression. Leave it out.")
    sampler = None if options.sampler == "auto" else parsing.SAMPLERS[options.sampler](model)
    return jb.sample(model, sampler, target_ess=options.target_ess, keep=keep, **_running(options))


def _means(options: argparse.Namespace, result: Any) -> Any:
    if options.marginal_means or options.contrasts:
        fit = result if isinstance(result, jb.Fit) else result.sample(seed=options.seed)
        for names in options.marginal_means:
            yield fit.marginal_means(parsing.names(names), scale=options.scale)
        for names, _, by in (text.partition("|") for text in options.contrasts):
            yield fit.contrasts(parsing.names(names), by=parsing.names(by), scale=options.scale)


def _average(options: argparse.Namespace) -> int:
    settings = {
        name: vars(options)[name] for name in ("model_prior", "always", "method", "missing")
    }
    table, prior = files.read(options), modelling.joint_prior(options.prior, options.g)
    result = jb.average(options.formula[0], table, prior=prior, **settings, **_running(options))
    print(result)
    files.write(options, result)
    return 0 if result.converged else 1


def _running(options: argparse.Namespace) -> dict[str, Any]:
    given = {
        name: vars(options)[name] for name in ("seed", "chains", "max_time", "device", "dtype")
    }
    return {name: value for name, value in given.items() if value is not None}


def _info(_: argparse.Namespace) -> int:
    import platform
    from importlib.metadata import version

    from jbayes.numerics.devices import describe_devices, find_devices

    print(f"jbayes {__version__} on Python {platform.python_version()}, {platform.platform()}")
    print(f"Device: {describe_devices(find_devices(None))}")
    print(", ".join(f"{name} {version(name)}" for name in _PACKAGES))
    return 0


def _demo(options: argparse.Namespace) -> int:
    from jbayes import demo

    return (
        0
        if demo.run(options.chains, options.draws, options.seed, options.device, options.dtype)
        else 1
    )
