"""PLINK 1 files. bed-reader reads the .bed; its reading of .bim and .fam is stricter than PLINK's."""

import os
from pathlib import Path

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs.placeholders import plain_name

_FIELDS = 6
_PER_BYTE = 4


def bed_file(path: str | os.PathLike[str]) -> Path:
    bed = Path(path) if Path(path).suffix.lower() == ".bed" else Path(f"{os.fspath(path)}.bed")
    if absent := [p for p in (bed, *map(bed.with_suffix, (".bim", ".fam"))) if not p.is_file()]:
        raise InputError(f"There is no file {listing(absent)}. PLINK data are .bed, .bim and .fam.")
    return bed


def individuals(fam: Path) -> np.ndarray:
    """The individuals' own ids or, if those repeat, family_id."""
    family, own, father, *_ = _fields(fam, "#FID").T
    if plain_name(own[0]) in ("iid", "id", "individualid") or plain_name(father[0]) in (
        "pat",
        "pid",
        "father",
        "sire",
    ):
        raise ValueError(f"{fam.name} begins with a header, and a .fam has none. Remove it.")
    return own if len(set(own)) == len(own) else np.char.add(np.char.add(family, "_"), own)


def variants(bim: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The variants' names, chromosomes, positions, and alleles 1 and 2."""
    fields = _fields(bim, "#")
    chromosome, names, _, position = fields.T[:4]
    if len(set(names)) < len(names):
        # Unnamed variants are all called ".".
        names = np.char.add(names, [f"#{number + 1}" for number in range(len(names))])
    # R may have written a position as 1e+05.
    if (broken := (position := position.astype(float)) % 1 != 0).any():
        raise ValueError(f"the position of {names[broken][0]} in {bim.name} is no whole number.")
    return names, chromosome, position.astype(int), fields[:, 4:]


def counts(bed: Path, count: int, width: int) -> np.ndarray:
    """The counts of allele 1, as (individual, marker)."""
    from bed_reader import open_bed

    # The file's size tells the number of individuals only to a multiple of four.
    room = -(-count // _PER_BYTE) * _PER_BYTE
    with open_bed(bed, iid_count=room, sid_count=width) as file:
        if bed.stat().st_size != 3 + width * room // _PER_BYTE:
            raise ValueError(
                f"the size of {bed.name} is not that of {count:,} individuals at {width:,} markers."
            )
        values = file.read(dtype="int8", order="F")
    if room > count and len(np.unique(values[count])) > 1:
        raise ValueError(f"{bed.name} has more than the {count:,} individuals of the .fam.")
    return values[:count]


def _fields(path: Path, comment: str) -> np.ndarray:
    """The first six fields of each line. Any white space separates them, and nothing is quoted."""
    rows: list[list[str]] = []
    width = 0
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not (fields := line.split()) or fields[0].startswith(comment):
                continue
            if len(fields) > _FIELDS and line.strip().count("\t") == _FIELDS - 1:
                fields = [field.strip() for field in line.strip().split("\t")]
            width = width or max(len(fields), _FIELDS)
            if len(fields) != width:
                raise ValueError(
                    f"line {number} of {path.name} has {len(fields)} fields, not {width}."
                )
            rows.append(fields[:_FIELDS])
    if not rows:
        raise ValueError(f"{path.name} is empty.")
    return np.array(rows)
