"""The `jbayes` command: arguments in, library calls out."""

import argparse
import itertools
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jbayes as jb
from jbayes.errors import InputError
from jbayes.inputs.pedigrees import ID_COLUMNS
from jbayes.inputs.placeholders import plain_name
from jbayes.inputs.random_effects import grouping_columns
from jbayes.inputs.relatives import names_sires
from jbayes.inputs.tables import write_csv
from jbayes.models.regression import density
from jbayes.version import __version__

_G_PRIORS: dict[str, Any] = {
    "g": jb.priors.G,
    "zellner-siow": jb.priors.ZellnerSiow,
    "hyper-g": jb.priors.HyperG,
    "hyper-g-n": jb.priors.HyperGOverN,
    "empirical-bayes": jb.priors.EmpiricalBayesG,
}
_PRIORS = {"jeffreys": jb.priors.Jeffreys, "flat": jb.priors.Flat, **_G_PRIORS}
_SAMPLERS: dict[str, Any] = {
    "gibbs": lambda model: model.gibbs(),
    "gibbs-terms": lambda model: model.gibbs("terms"),
    "gibbs-single": lambda model: model.gibbs("single"),
    "nuts": lambda _: jb.NUTS(),
    "hmc": lambda _: jb.HMC(),
    "metropolis": lambda _: jb.AdaptiveMetropolis(),
}
_GENETIC = ("pedigree", "animal", "sire", "breeding_values")
_READING = ("sheet", "decimal", "encoding", "header", "last_line", "quotes")
_LINEAR_ONLY = r"(prior|g|nu)$|censored|truncated"
_PACKAGES = ("jax", "jaxlib", "numpyro", "arviz", "numpy", "scipy", "pandas", "formulaic")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0; 1 if the result has not converged; 2 for an error."""
    try:
        options = _parser().parse_args(arguments)
        # The printed result says so already.
        with warnings.catch_warnings(action="ignore", category=jb.ConvergenceWarning):
            return int(options.run(options))
    except (InputError, OSError) as error:
        message = re.sub(r'\b(missing|errors|method)="(\w+)"', r"--\1 \2", str(error))
        message = message.replace("option last_line", "option --last-line")
        print(f"jbayes: {' '.join(message.split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:
        # Python's own status, 1, would pass for a result that has not converged.
        traceback.print_exc()
        return 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jbayes", description="Bayesian inference on JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    fit = commands.add_parser("fit", help="fit a regression to a table")
    _add_shared(fit, list(_PRIORS), "jeffreys")
    fit.add_argument("--errors", choices=["normal", "t"], default="normal")
    fit.add_argument("--nu", type=float, help="degrees of freedom of t errors; by default learnt")
    for kind in ("censored", "truncated"):
        for side in ("below", "above"):
            fit.add_argument(
                f"--{kind}-{side}",
                metavar="LIMIT",
                type=_number_or_text,
                help="a number or a column",
            )
    fit.add_argument(
        "--sampler",
        choices=["auto", "exact", *_SAMPLERS],
        default="auto",
        help="by default the closed form if there is one, and else the model's own sampler",
    )
    fit.add_argument("--target-ess", type=float)
    related = fit.add_argument_group("random effects, as in y ~ x + (1 | animal)")
    related.add_argument("--pedigree", type=_path, metavar="FILE", help="id, sire and dam")
    related.add_argument(
        "--pedigree-header", type=_line_or_names, metavar="LINE|NAMES", help="as --header"
    )
    role = related.add_mutually_exclusive_group()
    role.add_argument("--animal", metavar="COLUMN", help="the ids of an animal model")
    role.add_argument("--sire", metavar="COLUMN", help="the ids of a sire model")
    related.add_argument("--breeding-values", type=_path, metavar="FILE.csv")
    fit.set_defaults(run=_fit)

    average = commands.add_parser("average", help="average over the subsets of a formula's terms")
    _add_shared(average, list(_G_PRIORS), "zellner-siow")
    average.add_argument(
        "--model-prior",
        type=_number_or_text,
        default="beta-binomial",
        help="beta-binomial (the default), uniform, or each term's probability",
    )
    average.add_argument("--always", action="append", default=[], metavar="TERM")
    average.add_argument("--method", choices=["auto", "enumerate", "mcmc"], default="auto")
    average.set_defaults(run=_average)

    commands.add_parser("info", help="show devices and versions").set_defaults(run=_info)

    demo = commands.add_parser("demo", help="fit the flour-beetle data with each sampler")
    demo.add_argument("--chains", type=int, default=1024)
    demo.add_argument("--draws", type=int, default=1000)
    demo.add_argument("--seed", type=int, default=1)
    demo.add_argument("--device", help="cpu, gpu or tpu; by default the best that JAX finds")
    demo.add_argument("--dtype", choices=("float64", "float32"))
    demo.set_defaults(run=_demo)
    return parser


def _add_shared(command: argparse.ArgumentParser, priors: list[str], default: str) -> None:
    command.add_argument("file", type=_path, help="CSV, TSV, Parquet or xlsx")
    command.add_argument("formula", help='such as "y ~ x + C(group)"')
    command.add_argument("--prior", choices=priors, help=f"by default {default}")
    command.add_argument("--g", type=float, help="for --prior g; by default the number of rows")
    command.add_argument("--seed", type=int)
    command.add_argument("--chains", type=int)
    command.add_argument("--dtype", choices=("float64", "float32"), help="float64 except on a TPU")
    command.add_argument("--max-time", type=float, metavar="SECONDS")
    command.add_argument("--device", help="cpu, gpu or tpu; by default the best that JAX finds")
    reading = command.add_argument_group("reading")
    reading.add_argument(
        "--missing", choices=["error", "drop"], default="error", help="rows that lack a predictor"
    )
    reading.add_argument("--sheet")
    reading.add_argument("--decimal", choices=[".", ","], metavar="MARK", help=". or ,")
    reading.add_argument("--encoding", default="utf-8-sig", help="by default UTF-8")
    reading.add_argument(
        "--header",
        type=_line_or_names,
        metavar="LINE|NAMES",
        help="the line that names the columns; or names such as id,y,x, if none does",
    )
    reading.add_argument("--last-line", type=int, metavar="LINE", help="that of the last record")
    reading.add_argument(
        "--quotes", type=_truth, metavar="True|False", help='whether " encloses cells'
    )
    reading.add_argument(
        "--labels", action="append", default=[], metavar="COLUMN", help="a column of ids or levels"
    )
    writing = command.add_argument_group("writing")
    writing.add_argument("--summary", type=_path, metavar="FILE.csv")
    writing.add_argument("--draws", type=_path, metavar="FILE.nc", help="netCDF, which ArviZ opens")
    writing.add_argument("--plots", type=_path, metavar="FOLDER")


def _fit(options: argparse.Namespace) -> int:
    if grouping_columns(options.formula) or any(vars(options)[name] for name in _GENETIC):
        return _fit_mixed(options)
    model = _model(options, _read(options))
    closed = hasattr(model, "exact") and density.is_plain(model.data)
    if options.sampler == "exact" or (options.sampler == "auto" and closed):
        posterior = jb.exact(model)
        print(posterior)
        _write(options, posterior)
        return 0
    sampler = None if options.sampler == "auto" else _SAMPLERS[options.sampler](model)
    fit = jb.sample(model, sampler, target_ess=options.target_ess, **_running(options))
    print(model, fit, sep="\n\n")
    _write(options, fit)
    return 0 if fit.converged else 1


def _fit_mixed(options: argparse.Namespace) -> int:
    unused = [n for n, v in vars(options).items() if v is not None and re.match(_LINEAR_ONLY, n)]
    unused += ["errors"] * (options.errors != "normal") + ["sampler"] * (options.sampler != "auto")
    if unused:
        raise InputError(f"--{unused[0].replace('_', '-')} does not go with random effects.")
    table, genetic = _read(options), {}
    if any(vars(options)[name] for name in _GENETIC):
        column = options.animal or options.sire or _id_column(grouping_columns(options.formula))
        kind = (
            jb.Sire if options.sire or (not options.animal and names_sires(column)) else jb.Animal
        )
        pedigree = options.pedigree and _read_pedigree(options)
        genetic = {column: kind(pedigree)}
    model = jb.models.mixed(options.formula, table, genetic=genetic, missing=options.missing)
    fit = jb.sample(model, target_ess=options.target_ess, **_running(options))
    print(model, fit, sep="\n\n")
    if options.breeding_values:
        write_csv(model.breeding_values(fit), options.breeding_values)
    _write(options, fit)
    return 0 if fit.converged else 1


def _read_pedigree(options: argparse.Namespace) -> Any:
    reading = {"encoding": options.encoding, "header": options.pedigree_header}
    try:
        return jb.read_table(options.pedigree, labels=True, **reading)
    except InputError as error:
        raise InputError(str(error).replace("option header", "option --pedigree-header")) from error


def _id_column(groups: list[str]) -> str:
    """The grouping column that a pedigree is for, if that is plain."""
    likely = [name for name in groups if plain_name(name) in ID_COLUMNS or names_sires(name)]
    if len(found := likely or groups) != 1:
        raise InputError(
            "Name the column that holds the pedigree's ids with --animal or --sire, "
            "and give it a term such as (1 | animal) in the formula."
        )
    return found[0]


def _model(options: argparse.Namespace, table: Any) -> Any:
    limits = {
        kind: pair
        for kind in ("censored", "truncated")
        if (pair := (vars(options)[f"{kind}_below"], vars(options)[f"{kind}_above"]))
        != (None, None)
    }
    settings = {"errors": options.errors, "nu": options.nu, "missing": options.missing, **limits}
    return jb.models.linear(options.formula, table, prior=_prior(options), **settings)


def _average(options: argparse.Namespace) -> int:
    settings = {
        name: vars(options)[name] for name in ("model_prior", "always", "method", "missing")
    }
    table, prior = _read(options), _prior(options)
    result = jb.average(options.formula, table, prior=prior, **settings, **_running(options))
    print(result)
    _write(options, result)
    return 0 if result.converged else 1


def _read(options: argparse.Namespace) -> Any:
    """The table, once it is clear that the results can be written."""
    named = ("file", "pedigree", "summary", "draws", "breeding_values")
    files = [path.resolve() for path in map(vars(options).get, named) if path]
    pairs = itertools.combinations(files, 2)
    if any(a == b or (a.exists() and b.exists() and a.samefile(b)) for a, b in pairs):
        raise InputError("The tables that are read and written must be different files.")
    for path in files[1 + bool(vars(options).get("pedigree")) :]:
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: its folder does not exist.")
    for path in filter(None, map(vars(options).get, ("summary", "breeding_values"))):
        if path.suffix.lower() in (".xlsx", ".xls", ".parquet"):
            raise InputError(f"{path} would hold CSV text; end its name in .csv.")
    reading = {name: vars(options)[name] for name in _READING}
    factors = re.findall(r"\b(?:C|factor)\(\s*`?([^`,)]+)", options.formula)
    labels = [*options.labels, *factors, *grouping_columns(options.formula)]
    table = jb.read_table(options.file, labels=labels, **reading)
    if options.plots:
        options.plots.mkdir(parents=True, exist_ok=True)
    return table


def _prior(options: argparse.Namespace) -> Any:
    if options.g is None:
        return options.prior and _PRIORS[options.prior]()
    if options.prior not in (None, "g"):
        raise InputError(f"--g goes with --prior g, not with {options.prior}.")
    return jb.priors.G(options.g)


def _running(options: argparse.Namespace) -> dict[str, Any]:
    given = {
        name: vars(options)[name] for name in ("seed", "chains", "max_time", "device", "dtype")
    }
    return {name: value for name, value in given.items() if value is not None}


def _write(options: argparse.Namespace, result: Any) -> None:
    if options.summary:
        write_csv(result.summary().rename_axis("parameter"), options.summary)
    if not (options.draws or options.plots):
        return
    fit = result if isinstance(result, jb.Fit) else result.sample(seed=options.seed)
    if options.draws:
        fit.save(options.draws)
    if options.plots:
        import matplotlib

        matplotlib.use("agg")
        plots = {"density": fit.plot_density}
        if fit is result:
            plots["trace"] = fit.plot_trace
        if fit.model and fit.model.simulate and set(fit.model.params) <= set(fit.draws):
            plots["predictive"] = fit.plot_predictive
        if hasattr(result, "inclusion"):
            plots["inclusion"] = result.plot
        for name, plot in plots.items():
            plot().savefig(options.plots / f"{name}.png", dpi=150)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _line_or_names(text: str) -> int | list[str]:
    return int(text) if text.isdecimal() else text.split(",")


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"write True or False, not {text!r}")
    return text.lower() == "true"


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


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
