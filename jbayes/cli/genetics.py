"""From the options on pedigrees, matrices and genotypes to `genetic=`."""

import argparse
import re
from pathlib import Path
from typing import Any

import jbayes as jb
from jbayes.cli import files, values
from jbayes.cli.arguments import names
from jbayes.errors import InputError
from jbayes.inputs.pedigrees import ID_COLUMNS
from jbayes.inputs.placeholders import plain_name
from jbayes.inputs.relatives import names_sires


def has_markers(options: argparse.Namespace) -> bool:
    """Whether the genotypes are for a regression on them."""
    return bool(options.genotypes) and not (options.single_step or options.gblup)


def genetic(options: argparse.Namespace) -> dict[Any, Any]:
    """Several kernels of one column are named pedigree, genomic, or after their files."""
    kernels: dict[Any, list[tuple[str, Any]]] = {}
    named = options.animal or options.sire or options.maternal
    wanted = files.asks_for_values(options) and not options.genotypes
    if options.pedigree or options.matrix or options.gblup or named or wanted:
        column = options.animal or options.sire or _id_column(options)
        kind = (
            jb.Sire if options.sire or (not options.animal and names_sires(column)) else jb.Animal
        )
        key = (column, options.maternal) if options.maternal else column
        kernels[key] = [(name, kind(**given)) for name, given in _sources(options)]
    for column, path in options.kernel:
        own = (_name(path), jb.Kernel(files.by_id(path, options))) if path else ("own", jb.Kernel())
        kernels.setdefault(column, []).append(own)
    if any(len(dict(own)) < len(own) for own in kernels.values()):
        raise InputError("Two kernels would have one name, which is that of the file. Rename one.")
    found = {key: own[0][1] if len(own) == 1 else dict(own) for key, own in kernels.items()}
    return found | {term: names(text) for term, text in map(values.named, options.interaction)}


def _name(path: Path) -> str:
    return re.sub(r"\W|^(?=\d)", "_", path.stem)


def _sources(options: argparse.Namespace) -> list[tuple[str, dict[str, Any]]]:
    """The name and arguments of each `Animal`."""
    found = []
    if options.pedigree:
        given = {"pedigree": files.pedigree(options), "groups": options.groups}
        if options.single_step:
            given |= {"blending": options.blending, "tuning": options.tuning}
            given["genotypes"] = files.genotypes(options)
        found.append(("pedigree", given))
    if options.gblup:
        found.append(("genomic", {"matrix": jb.genomic_relationship(files.genotypes(options))}))
    found += [(_name(path), {"matrix": files.by_id(path, options)}) for path in options.matrix]
    return found or [("unrelated", {})]


def _id_column(options: argparse.Namespace) -> str:
    """The grouping column that a pedigree is for, if that is plain."""
    taken = {options.maternal, *(column for column, _ in options.kernel)}
    groups = files.grouping_columns(options)
    if options.id in groups and not has_markers(options):
        return options.id
    likely = [name for name in groups if plain_name(name) in ID_COLUMNS or names_sires(name)]
    if len(found := likely or [name for name in groups if name not in taken] or groups) != 1:
        raise InputError(
            "Name the column that holds the pedigree's ids with --animal or --sire, "
            "and give it a term such as (1 | animal) in the formula."
        )
    return found[0]
