"""The options of each command."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

import jbayes as jb
from jbayes.errors import InputError
from jbayes.models.families.response import FAMILIES
from jbayes.models.markers.model import TITLES
from jbayes.version import __version__

G_PRIORS: dict[str, Any] = {
    "g": jb.priors.G,
    "zellner-siow": jb.priors.ZellnerSiow,
    "hyper-g": jb.priors.HyperG,
    "hyper-g-n": jb.priors.HyperGOverN,
    "empirical-bayes": jb.priors.EmpiricalBayesG,
}
PRIORS = {"jeffreys": jb.priors.Jeffreys, "flat": jb.priors.Flat, **G_PRIORS}
SAMPLERS: dict[str, Any] = {
    "gibbs": lambda model: model.gibbs(),
    "gibbs-terms": lambda model: model.gibbs("terms"),
    "gibbs-single": lambda model: model.gibbs("single"),
    "nuts": lambda _: jb.NUTS(),
    "hmc": lambda _: jb.HMC(),
    "metropolis": lambda _: jb.AdaptiveMetropolis(),
}
# Options that name a column, and go to the model as they are.
COLUMNS = {
    "trials": "the number of binomial trials",
    "offset": "added to the predictor",
    "exposure": "its log is added to the predictor",
    "weights": "divides a residual variance; in other families, counts repeated records",
    "residual_variance": "known residual variances",
    "residual_by": "a factor with a residual variance for each level",
    "upper": "the upper end of an interval that holds the response",
    "entry": "the time from which a record was at risk",
}
# The library's keywords that have an option of the same name.
KEYWORDS = [*COLUMNS, "missing", "errors", "method", "family", "link", "categories", "nu", "drop"]
KEYWORDS += ["unknown_groups", "event", "id", "prior", "candidates"]
# With several formulas, these may be given for one trait, as TRAIT=VALUE.
BY_TRAIT = ("link", "categories", "offset", "weights", "drop")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jbayes", description="Bayesian inference on JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND"
    )

    fit = commands.add_parser("fit", help="fit a model to a table")
    _add_shared(fit, "+")
    fit.add_argument(
        "--sampler",
        choices=["auto", "exact", *SAMPLERS],
        default="auto",
        help="by default the closed form if there is one, and else the model's own sampler",
    )
    fit.add_argument("--target-ess", type=float)
    _add_response(fit.add_argument_group("the response"))
    _add_terms(fit.add_argument_group("effects, as in y ~ x + (1 | animal)"))
    _add_genomics(fit.add_argument_group("genotypes"))
    _add_priors(fit.add_argument_group("priors"))
    _add_results(fit.add_argument_group("more results"))
    _add_selection(fit.add_argument_group("breeding values"))

    average = commands.add_parser("average", help="average over the subsets of a formula's terms")
    _add_shared(average, 1)
    average.add_argument("--prior", choices=list(G_PRIORS), help="by default zellner-siow")
    average.add_argument(
        "--model-prior",
        type=_number_or_text,
        default="beta-binomial",
        help="beta-binomial (the default), uniform, or each term's probability",
    )
    average.add_argument("--always", action="append", default=[], metavar="TERM")
    average.add_argument("--method", choices=["auto", "enumerate", "mcmc"], default="auto")

    commands.add_parser("info", help="show devices and versions")

    demo = commands.add_parser("demo", help="fit the flour-beetle data with each sampler")
    demo.add_argument("--chains", type=int, default=1024)
    demo.add_argument("--draws", type=int, default=1000)
    demo.add_argument("--seed", type=int, default=1)
    demo.add_argument("--device", help="cpu, gpu or tpu; by default the best that JAX finds")
    demo.add_argument("--dtype", choices=("float64", "float32"))
    return parser


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _add_response(group: Any) -> None:
    several: dict[str, Any] = {"action": "append", "default": []}
    group.add_argument(
        "--family",
        "--errors",
        default="normal",
        help=f"{', '.join(FAMILIES)}; or one for each formula, as normal,ordinal",
    )
    group.add_argument(
        "--link", **several, help="logit, probit or cloglog, for binomial or ordinal"
    )
    group.add_argument("--nu", type=float, help="degrees of freedom of t errors; by default learnt")
    group.add_argument("--categories", **several, metavar="LOW,...,HIGH", help="for ordinal")
    group.add_argument("--event", metavar="COLUMN=VALUE", help="what marks an event; or none")
    for name, meaning in COLUMNS.items():
        own = several if name in BY_TRAIT else {}
        group.add_argument(f"--{name.replace('_', '-')}", **own, metavar="COLUMN", help=meaning)
    for kind in ("censored", "truncated"):
        for side in ("below", "above"):
            group.add_argument(
                f"--{kind}-{side}",
                metavar="LIMIT",
                type=_number_or_text,
                help="a number or a column",
            )


def _add_terms(group: Any) -> None:
    group.add_argument("--drop", action="append", default=[], metavar="LABEL", help="hold at 0")
    group.add_argument(
        "--unknown-groups", choices=["error", "own"], help="own: a blank group is one by itself"
    )
    group.add_argument("--pedigree", type=_path, metavar="FILE", help="id, sire and dam")
    group.add_argument(
        "--pedigree-header", type=_line_or_names, metavar="LINE|NAMES", help="as --header"
    )
    group.add_argument(
        "--groups", type=names, metavar="A,B", help="parents that are genetic groups"
    )
    group.add_argument(
        "--matrix", type=_path, action="append", default=[], metavar="FILE", help="relationships"
    )
    group.add_argument(
        "--kernel",
        type=_column_and_path,
        action="append",
        default=[],
        metavar="COLUMN[=FILE]",
        help="a covariance that is not additive, as between environments; or unrelated levels",
    )
    group.add_argument(
        "--interaction",
        action="append",
        default=[],
        metavar="TERM=KERNELS",
        help="the kernels of an interaction, as in line:env=genomic; by default all",
    )
    role = group.add_mutually_exclusive_group()
    role.add_argument("--animal", metavar="COLUMN", help="the ids of an animal model")
    role.add_argument("--sire", metavar="COLUMN", help="the ids of a sire model")
    group.add_argument("--maternal", metavar="COLUMN", help="dams, for a correlated genetic effect")


def _add_genomics(group: Any) -> None:
    group.add_argument("--genotypes", type=_path, metavar="FILE", help="a PLINK .bed, or a table")
    group.add_argument("--id", metavar="COLUMN", help="the ids of the genotyped individuals")
    group.add_argument("--missing-genotype", type=float, metavar="CODE", help="such as 5 or -9")
    group.add_argument("--marker-prior", choices=list(TITLES), help="by default bayes_c")
    use, flag = group.add_mutually_exclusive_group(), {"action": "store_const", "const": True}
    use.add_argument("--gblup", **flag, help="use the genotypes as a relationship matrix")
    use.add_argument("--single-step", **flag, help="join them with the pedigree")
    group.add_argument(
        "--blending", type=float, metavar="SHARE", help="of A22 in G; by default 0.05"
    )
    group.add_argument("--tuning", type=_truth, metavar="True|False", help="of G to A22")


def _add_priors(group: Any) -> None:
    group.add_argument(
        "--prior",
        action="append",
        default=[],
        metavar="NAME=LAW",
        help='such as "beta=normal(0,10)" or "herd=half-t(2)"; or, for a linear regression, one of '
        + ", ".join(PRIORS),
    )
    group.add_argument(
        "--variance",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help='a known variance; a matrix, as in "id=20 18; 18 40"; or the file of one',
    )
    group.add_argument(
        "--uncorrelated", action="append", default=[], metavar="NAME", help="between the traits"
    )
    group.add_argument("--lkj", type=float, metavar="SHAPE", help="of the prior on correlations")


def _add_results(group: Any) -> None:
    group.add_argument("--marginal-means", action="append", default=[], metavar="A,B")
    group.add_argument("--contrasts", action="append", default=[], metavar="A|BY", help="all pairs")
    group.add_argument("--scale", choices=["link", "response"], default="link", help="of those two")
    group.add_argument("--cross-validate", type=int, metavar="FOLDS")
    group.add_argument("--folds-by", metavar="COLUMN", help="groups that stay in one fold")
    group.add_argument("--effects", type=_path, metavar="FILE.csv", help="random effects, markers")


def _add_selection(group: Any) -> None:
    group.add_argument("--breeding-values", type=_path, metavar="FILE.csv")
    group.add_argument("--genetic-effect", type=names, metavar="A,B", help="by default, their sum")
    group.add_argument("--index", metavar="TRAIT=WEIGHT,...", help="economic weights")
    group.add_argument("--candidates", type=_path, metavar="FILE", help="the ids to rank")
    group.add_argument("--top", type=int, metavar="K", help="the chance of being among the K best")
    group.add_argument("--ranking", type=_path, metavar="FILE.csv")
    group.add_argument("--trend", type=_path, metavar="FILE.csv")
    group.add_argument(
        "--trend-by", metavar="COLUMN", help="of the pedigree or records; by default the generation"
    )
    group.add_argument("--trend-base", metavar="COHORT", help="the one that the trend starts from")
    group.add_argument(
        "--along", metavar="COLUMN=1,2", help="points of a random regression's curve"
    )
    group.add_argument("--curves", type=_path, metavar="FILE.csv", help="breeding values at those")


def _add_shared(command: argparse.ArgumentParser, formulas: int | str) -> None:
    command.add_argument("file", type=_path, help="CSV, TSV, Parquet or xlsx")
    command.add_argument("formula", nargs=formulas, help='such as "y ~ x + C(group)"')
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


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _column_and_path(text: str) -> tuple[str, Path | None]:
    column, _, path = text.partition("=")
    return column.strip(), _path(path) if path else None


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
