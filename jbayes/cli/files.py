"""The tables that a command reads, and the files that it writes."""

import argparse
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jbayes as jb
from jbayes.cli import arguments as parsing
from jbayes.errors import InputError, listing
from jbayes.inputs import columns, numerals, random_effects
from jbayes.inputs.pedigrees import ID_COLUMNS
from jbayes.inputs.placeholders import plain_name
from jbayes.inputs.tables import write_csv
from jbayes.results.headline import is_effect

_READING = ("sheet", "decimal", "encoding", "header", "last_line", "quotes")
_OF_VALUES = ("breeding_values", "ranking", "trend")
_TABLES = ("summary", "effects", "curves", *_OF_VALUES)
_PLINK = (".bed", ".bim", ".fam")


def read(options: argparse.Namespace) -> Any:
    """The table, once it is clear that the results can be written."""
    given = vars(options)
    sources = [path.resolve() for path in _sources(options)]
    targets = [path.resolve() for path in map(given.get, (*_TABLES, "draws")) if path]
    pairs = [*itertools.product(sources, targets), *itertools.combinations(targets, 2)]
    if any(a == b or (a.exists() and b.exists() and a.samefile(b)) for a, b in pairs):
        raise InputError("The tables that are read and written must be different files.")
    for path in targets:
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: its folder does not exist.")
    for path in filter(None, map(given.get, _TABLES)):
        if path.suffix.lower() in (".xlsx", ".xls", ".parquet"):
            raise InputError(f"{path} would hold CSV text; end its name in .csv.")
    factors = re.findall(r"\b(?:C|factor)\(\s*`?([^`,)]+)", " ".join(options.formula))
    labels = [*options.labels, *factors, *grouping_columns(options)]
    labels += filter(None, map(given.get, ("id", "residual_by", "folds_by")))
    table = jb.read_table(options.file, labels=labels, **{name: given[name] for name in _READING})
    if options.plots:
        options.plots.mkdir(parents=True, exist_ok=True)
    return table


def grouping_columns(options: argparse.Namespace) -> list[str]:
    each = map(random_effects.grouping_columns, options.formula)
    return list(dict.fromkeys(itertools.chain(*each)))


def asks_for_values(options: argparse.Namespace) -> bool:
    """Whether anything is asked of breeding values."""
    asking = (*_OF_VALUES, "index", "top", "candidates", "trend_by", "trend_base")
    return any(vars(options)[name] is not None for name in asking)


def is_path(text: str) -> bool:
    """Whether it names a file, and is no number or matrix."""
    return bool(re.search(r"\.[A-Za-z]+$", text))


def pedigree(options: argparse.Namespace) -> Any:
    reading = {"encoding": options.encoding, "header": options.pedigree_header}
    try:
        return jb.read_table(options.pedigree, labels=True, **reading)
    except InputError as error:
        raise InputError(str(error).replace("option header", "option --pedigree-header")) from error


def by_id(path: Any, options: argparse.Namespace) -> Any:
    """A table of numbers under a header, with ids in its first column."""
    reading = {"encoding": options.encoding, "decimal": options.decimal, "header": 1}
    table = jb.read_table(path, labels=True, **reading)
    table = table.set_index(table.columns[0])
    try:
        return table.apply(columns.numeric)
    except InputError:
        # Decimal commas take far longer to look for, in a table with thousands of columns.
        return _parsed(table, options).apply(columns.numeric)


def genotypes(options: argparse.Namespace) -> jb.Genotypes:
    if _plink_files(path := options.genotypes):
        return jb.read_plink(path)
    return jb.Genotypes(by_id(path, options), missing=options.missing_genotype)


def candidates(options: argparse.Namespace) -> list[str] | None:
    """Their column is told by its heading, so that no first id can pass for one."""
    if not (path := options.candidates):
        return None
    table = jb.read_table(path, labels=True, encoding=options.encoding)
    own = [options.animal or options.sire or options.id, *grouping_columns(options)]
    known = [name for name in table if plain_name(name) in ID_COLUMNS] or [
        name for name in table if name in own
    ]
    if len(known) != 1:
        raise InputError(f"{path} needs one column named id; it has {listing(table.columns)}.")
    return list(table[known[0]].dropna())


def cohorts(options: argparse.Namespace, records: Any) -> Any:
    """A column of the pedigree, which has every animal; or else the name of one of the records."""
    import pandas as pd

    name, table = options.trend_by, pedigree(options) if options.pedigree else pd.DataFrame()
    if name is None or name not in table:
        return None if name == "generation" and name not in records else name
    ids = next((column for column in table if plain_name(column) in ID_COLUMNS), table.columns[0])
    found = _parsed(table[[name]], options)[name].dropna()
    if 2 * pd.to_numeric(found, errors="coerce").notna().sum() > len(found):
        found = pd.to_numeric(columns.numeric(found), downcast="integer")
    return found.set_axis(table[ids][found.index])


def write(
    options: argparse.Namespace, result: Any, more: Sequence[Any] = (), trend: Any = None
) -> None:
    """`more` are fits whose rows follow the summary's, and `trend` plots that of a posterior."""
    import pandas as pd

    given, model = vars(options), getattr(result, "model", None)
    if options.summary or given.get("effects"):
        table = result.summary().rename_axis("parameter")
        names = table.index.str.partition("[").get_level_values(0)
        effects = names.isin(
            [name for name in getattr(model, "dims", ()) if _is_effect(name, model)]
        )
        if options.summary:
            rows = [table[~effects], *(each.summary() for each in more)]
            write_csv(pd.concat(rows).rename_axis("parameter"), options.summary)
        if given.get("effects"):
            write_csv(table[effects], options.effects)
    if not (options.draws or options.plots):
        return
    fit = result if isinstance(result, jb.Fit) else result.sample(seed=options.seed)
    if options.draws:
        fit.save(options.draws)
    if options.plots:
        import matplotlib

        matplotlib.use("agg")
        own = {"trend": functools.partial(trend, result)} if trend else {}
        for name, plot in (_plots(options, result, fit) | own).items():
            plot().figure.savefig(options.plots / f"{name}.png", dpi=150)


def _parsed(table: Any, options: argparse.Namespace) -> Any:
    try:
        return numerals.parsed(table, options.decimal, "", [])
    except ValueError as error:
        raise InputError(f"Cannot read the numbers: {error}") from error


def _sources(options: argparse.Namespace) -> list[Path]:
    given = vars(options)
    found = [given.get(name) for name in ("file", "pedigree", "genotypes", "candidates")]
    found += [*given.get("matrix", ()), *(path for _, path in given.get("kernel", ()))]
    variances = (text.rpartition("=")[2].strip() for text in given.get("variance", ()))
    found += map(Path, filter(is_path, variances))
    return [*filter(None, found), *_plink_files(given.get("genotypes"))]


def _plink_files(path: Path | None) -> list[Path]:
    """If it is a .bed file, or the name that PLINK's three files share."""
    if path is None or (path.is_file() and path.suffix.lower() != ".bed"):
        return []
    stem = path.with_suffix("") if path.suffix.lower() == ".bed" else path
    found = [Path(f"{stem}{ending}") for ending in _PLINK]
    return found if stem != path or found[0].is_file() else []


def _is_effect(name: str, model: Any) -> bool:
    """Predictions of missing responses stay in the summary."""
    return is_effect(name, model.dims) and not name.endswith("_missing")


def _plots(options: argparse.Namespace, result: Any, fit: Any) -> dict[str, Any]:
    plots, model = {"density": fit.plot_density}, fit.model
    if fit is result:
        plots["trace"] = fit.plot_trace
    stored = model and model.simulate and set(model.params) <= set(fit.draws)
    if stored and not getattr(model, "is_incomplete", False):
        plots["predictive"] = fit.plot_predictive
    if hasattr(result, "inclusion"):
        return plots | {"inclusion": result.plot}
    plots["effects"] = fit.plot_effects
    if hasattr(model, "plot_manhattan"):
        plots["manhattan"] = functools.partial(model.plot_manhattan, fit)
    elif hasattr(model, "plot_kaplan_meier") and not options.upper:
        plots["kaplan_meier"] = functools.partial(model.plot_kaplan_meier, fit)
    for index, (first, *others) in enumerate(map(parsing.names, options.marginal_means), 1):
        draw = functools.partial(fit.plot_marginal, first, others, scale=options.scale)
        plots[f"marginal_{index}"] = draw
    return plots
