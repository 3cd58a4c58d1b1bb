"""Genotypes from arrays, data frames and PLINK files, and the relationships that they imply."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, listing, number_between
from jbayes.inputs import columns, plink
from jbayes.inputs import ids as id_text
from jbayes.inputs.annotations import Labels
from jbayes.inputs.pedigrees import ID_COLUMNS
from jbayes.inputs.placeholders import plain_name

if TYPE_CHECKING:
    import pandas as pd

# Its eigendecomposition then takes some minutes and 6 GB.
LARGEST_MATRIX = 12_000
# bed-reader's code for a missing genotype.
MISSING = -127
# At a byte each.
MOST_GENOTYPES = 2 * 10**10
_PIECE = 2**22
# What pandas and read_table call a first column that has none.
_NO_HEADING = ("unnamed0", "column1")


class Tally(NamedTuple):
    """For each marker: its mean, its number of missing genotypes, and whether it is polymorphic."""

    mean: np.ndarray
    missing: np.ndarray
    varies: np.ndarray


class Coding(NamedTuple):
    """What the numbers stand for."""

    lowest: float
    highest: float
    # (marker, 2): the counted allele and the other, "" where one is not known; or None.
    alleles: np.ndarray | None
    ploidy: float

    def other_count(self, codes: np.ndarray) -> np.ndarray:
        """The counts of the other allele. They may be coded from −1."""
        total = self.ploidy * (self.lowest >= 0)
        return np.where(codes == MISSING, MISSING, total - codes).astype(codes.dtype)


class Genotypes:
    """Allele counts or dosages. Whole numbers take one byte each, and dosages four.

    Args:
        values: An array or data frame, (individual, marker), with NaN where missing. A frame's
            ids are its index, or a first column that holds text or has a name such as id.
        ids: The ids, (individual,), if `values` has none.
        markers: The markers' names, (marker,), if `values` has none.
        missing: A number that stands for a missing genotype, such as −9 or 5.
        ploidy: The widest range of the values. A wider one is refused, since it suggests a code
            for missing genotypes.
        chromosome: Each marker's chromosome, (marker,), for a Manhattan plot.
        position: Each marker's position on it, (marker,).
        alleles: The counted allele and the other, (marker, 2). New genotypes that count the other
            allele are then recoded.

    Example:
        >>> import jbayes as jb
        >>> jb.Genotypes([[0, 1, 2], [2, 5, 0]], ids=["a", "b"], missing=5)
        Genotypes of 2 individuals at 3 markers
    """

    def __init__(
        self,
        values: "ArrayLike | pd.DataFrame",
        ids: Labels | None = None,
        markers: Labels | None = None,
        *,
        missing: float | None = None,
        ploidy: float = 2,
        chromosome: Labels | None = None,
        position: ArrayLike | None = None,
        alleles: ArrayLike | None = None,
    ) -> None:
        if hasattr(values, "columns"):
            values, own_ids = _without_ids(values)
            ids, markers = (
                own_ids if ids is None else ids,
                values.columns if markers is None else markers,
            )
        else:
            values = _array(values)
        count, width = _checked_shape(values.shape)
        self.ids = (
            None if ids is None else id_text.labels("The genotypes", _one_each("ids", ids, count))
        )
        self.named = markers is not None
        self.markers = _one_each("markers", markers if self.named else range(width), width).astype(
            str
        )
        names, counts = np.unique(self.markers, return_counts=True)
        if (counts > 1).any():
            raise InputError(f"Several markers are named {listing(names[counts > 1])}.")
        self.chromosome = None if chromosome is None else _one_each("chromosome", chromosome, width)
        self.position = None if position is None else _one_each("position", position, width)
        # (marker, individual), with MISSING for a gap.
        self.codes, ends = _codes(values, self.markers, missing, number_between("ploidy", ploidy))
        self.span = Coding(*ends, None if alleles is None else _alleles(alleles, width), ploidy)

    def __len__(self) -> int:
        return self.codes.shape[1]

    def __repr__(self) -> str:
        return f"Genotypes of {len(self):,} individuals at {len(self.markers):,} markers"

    def tally(self) -> Tally:
        parts = []
        for piece in pieces(*self.codes.shape):
            codes = self.codes[piece]
            seen = codes != MISSING
            count, highest = seen.sum(1), codes.max(1, keepdims=True)
            mean = (codes * seen).sum(1, dtype=float) / np.maximum(count, 1)
            parts.append((mean, codes.shape[1] - count, (seen & (codes != highest)).any(1)))
        return Tally(*map(np.concatenate, zip(*parts, strict=True)))


# Whatever `as_genotypes` takes: also an array, a data frame or the path of a PLINK .bed file.
GenotypesLike: TypeAlias = Union[Genotypes, ArrayLike, "pd.DataFrame", os.PathLike[str]]


def centred(codes: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """The codes minus each marker's mean; 0 where a genotype is missing."""
    return (codes - mean[..., None]) * (codes != MISSING)


def pieces(count: int, each: int) -> Iterator[slice]:
    """Slices of `count` rows of length `each`, small enough to hold as floats."""
    step = max(_PIECE // max(each, 1), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def as_genotypes(given: GenotypesLike) -> Genotypes:
    if isinstance(given, Genotypes):
        return given
    return read_plink(given) if isinstance(given, str | os.PathLike) else Genotypes(given)


def read_plink(path: str | os.PathLike[str]) -> Genotypes:
    """Read PLINK 1 binary files as counts of allele 1, with their ids, map and alleles.

    Args:
        path: The .bed file, with or without its suffix. The .bim and .fam files lie beside it.

    Example:
        >>> import bed_reader
        >>> import jbayes as jb
        >>> bed_reader.to_bed("herd.bed", [[0.0, 1.0, 2.0], [2.0, 1.0, 0.0]])
        >>> jb.read_plink("herd")
        Genotypes of 2 individuals at 3 markers
    """
    bed = plink.bed_file(path)
    try:
        ids = plink.individuals(bed.with_suffix(".fam"))
        names, chromosome, position, alleles = plink.variants(bed.with_suffix(".bim"))
        values = plink.counts(bed, *_checked_shape((len(ids), len(names))))
    except (ValueError, OSError) as error:
        raise InputError(
            f"{bed} and its .bim and .fam cannot be read as PLINK data: {error}"
        ) from error
    places: dict[str, Any] = {"chromosome": chromosome, "position": position}
    return Genotypes(values, ids, names, missing=MISSING, alleles=alleles, **places)


def swapped(fitted: np.ndarray, new: np.ndarray, markers: np.ndarray) -> np.ndarray:
    """Which markers of new genotypes count the other allele. Both are (marker, 2) of alleles."""

    def agree(pairs: np.ndarray) -> np.ndarray:
        return ((fitted == pairs) | (fitted == "") | (pairs == "")).all(1)

    same, turned = agree(new), agree(new[:, ::-1])
    if (wrong := ~same & ~turned).any():
        first = wrong.argmax()
        raise InputError(
            f"The new genotypes have other alleles than the fitted ones at {listing(markers[wrong], 4)}: "
            f"{'/'.join(new[first])} for {'/'.join(fitted[first])} at the first. Put both sets on "
            "one strand and in one coding, as with plink --flip or --update-alleles."
        )
    return ~same


def genomic_relationship(genotypes: GenotypesLike, ploidy: float = 2) -> "pd.DataFrame":
    """The genomic relationship matrix WW' / Σ 2p(1 − p): the first method of VanRaden (2008).

    W holds the centred allele counts, and p the allele frequencies in these individuals. A missing
    genotype counts as the marker's mean.

    Args:
        genotypes: A `Genotypes`, an array or data frame (individual, marker), or the path of a PLINK
            .bed file.
        ploidy: The largest possible count. It takes the place of the 2 above.

    Returns:
        A data frame (individual, individual), labelled by id.

    Example:
        >>> import jbayes as jb
        >>> genotypes = jb.Genotypes([[0, 1, 2], [2, 1, 0], [1, 2, 0]], ids=["a", "b", "c"])
        >>> print(jb.genomic_relationship(genotypes).round(2))
              a     b     c
        a  2.08 -1.28 -0.80
        b -1.28  1.12  0.16
        c -0.80  0.16  0.64
    """
    import pandas as pd

    genotypes = as_genotypes(genotypes)
    if len(genotypes) > LARGEST_MATRIX:
        raise InputError(
            f"There are {len(genotypes):,} individuals, and a relationship matrix takes at most "
            f"{LARGEST_MATRIX:,}. Use jb.models.markers."
        )
    mean, _, varies = genotypes.tally()
    if not varies.any():
        raise InputError("No marker varies among the individuals.")
    matrix = np.zeros((len(genotypes),) * 2)
    for piece in pieces(len(mean), min(len(genotypes), 2048)):
        W = centred(genotypes.codes[piece], mean[piece])
        matrix += W.T @ W
    # Counts may be coded from −1.
    frequency = (mean[varies] + (genotypes.span.lowest < 0) * ploidy / 2) / number_between(
        "ploidy", ploidy
    )
    if frequency.max() >= 1 or frequency.min() <= 0:
        raise InputError(f"The genotypes must be counts of an allele, from 0 to ploidy={ploidy:g}.")
    matrix /= ploidy * frequency @ (1 - frequency)
    return pd.DataFrame(matrix, genotypes.ids, genotypes.ids)


def _without_ids(frame: "pd.DataFrame") -> tuple[Any, Any]:
    import pandas as pd

    if frame.shape[1] > 1:
        name, first = plain_name(frame.columns[0]), frame.iloc[:, 0]
        if name in _NO_HEADING and _counts_rows(first):
            return _without_ids(frame.iloc[:, 1:])
        is_text = (
            first.dtype.kind not in "biuf" and pd.to_numeric(first, errors="coerce").isna().all()
        )
        if name in (*ID_COLUMNS, *_NO_HEADING) or (is_text and first.is_unique):
            return frame.iloc[:, 1:], first
    counted = frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame)))
    return frame, None if counted or columns.is_by_line(frame.index) else frame.index


def _counts_rows(column: "pd.Series") -> bool:
    """Whether it is the row numbers that pandas and R write for a table that has no ids."""
    return any(list(column) == list(range(start, start + len(column))) for start in (0, 1))


def _alleles(given: Any, width: int) -> np.ndarray:
    pairs = np.char.upper(np.asarray(given).astype(str))
    if pairs.shape != (width, 2):
        raise InputError(
            f"alleles must have a pair for each of {width:,} markers, not the shape {pairs.shape}."
        )
    # PLINK writes 0 or . for an allele that it has not seen.
    return np.where(np.isin(pairs, ["0", "."]), "", pairs)


def _array(values: Any) -> np.ndarray:
    if np.ma.is_masked(values):
        return values.astype(np.float32).filled(np.nan)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"The genotypes must be a table of numbers: {error}") from error


def _checked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"The genotypes must be individuals × markers, not of shape {shape}.")
    if shape[0] * shape[1] > MOST_GENOTYPES:
        raise InputError(
            f"{shape[0]:,} × {shape[1]:,} genotypes are more than the most, {MOST_GENOTYPES:,}. "
            "Thin the markers."
        )
    return shape


def _one_each(name: str, values: Any, count: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != (count,):
        raise InputError(f"{name} must have {count:,} entries, not the shape {array.shape}.")
    return array


def _codes(
    values: Any, markers: np.ndarray, missing: float | None, ploidy: float
) -> tuple[np.ndarray, tuple[float, float]]:
    codes = np.empty(values.shape[::-1], np.int8)
    lows, highs = np.empty(len(codes)), np.empty(len(codes))
    for piece in pieces(*codes.shape):
        part = _numbers(values, piece)
        if missing is not None:
            part[part == missing] = np.nan
        lows[piece] = np.fmin.reduce(part, axis=0, initial=np.inf)
        highs[piece] = np.fmax.reduce(part, axis=0, initial=-np.inf)
        part[np.isnan(part)] = MISSING
        with np.errstate(invalid="ignore"):
            packed = part.astype(codes.dtype)
        if (packed != part).any():
            codes, packed = codes.astype(np.float32), part
        codes[piece] = packed.T
    if not highs.max() - lows.min() <= ploidy * (1 + 1e-6) or lows.min() <= MISSING:
        raise InputError(
            f"The genotypes run from {lows.min():g} (marker {markers[lows.argmin()]}) to "
            f"{highs.max():g} (marker {markers[highs.argmax()]}), which is too wide for counts of "
            "an allele. Pass jb.Genotypes(values, missing=...) if one is a code for a missing "
            "genotype, ids= if it is an id, or ploidy= for polyploids."
        )
    return codes, (lows.min(), highs.max())


def _numbers(values: Any, piece: slice) -> np.ndarray:
    """A copy of some columns."""
    try:
        if hasattr(values, "columns"):
            return values.iloc[:, piece].to_numpy(np.float32, copy=True, na_value=np.nan)
        return np.array(values[:, piece], np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The genotypes must be counts of an allele, such as 0, 1 and 2: {error}"
        ) from error
