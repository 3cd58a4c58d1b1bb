"""Each animal's cohort, such as its year of birth, for a genetic trend."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs import columns, ids
from jbayes.inputs.annotations import Id
from jbayes.models.core.merit import Merit

if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse


class Cohorts(NamedTuple):
    name: str
    labels: "pd.Index"
    sizes: np.ndarray
    # The sparse matrix that takes the animals' values to the cohorts' means.
    means: "sparse.csr_array"


def cohorts_of(merit: Merit, records: "pd.DataFrame", by: Any, base: Id | None) -> Cohorts:
    """`by` and `base` are as for `genetic_trend`."""
    import pandas as pd
    from scipy import sparse

    name, animals, own = _generations(merit) if by is None else _given(merit, records, by)
    codes, labels = pd.factorize(own, sort=True)
    sizes = np.bincount(codes)
    means = sparse.csr_array((1 / sizes[codes], (codes, animals)), (len(sizes), len(merit.ids)))
    if base is not None:
        known = list(ids.labels(name, labels))
        known_names("base", [base := ids.labels("base", [base])[0]], known)
        means = means - means[[known.index(base)] * len(sizes)]
    return Cohorts(name, labels, sizes, means)


def _generations(merit: Merit) -> tuple[str, np.ndarray, Any]:
    for part, places in zip(merit.parts, merit.places, strict=True):
        if part.relatives and (pedigree := part.relatives.pedigree):
            return "generation", np.arange(len(places)), pedigree.generation[places]
    raise InputError("Without a pedigree there are no generations. Give the cohorts in by=.")


def _given(merit: Merit, records: "pd.DataFrame", by: Any) -> tuple[str, np.ndarray, Any]:
    """The cohorts' name, the positions of the animals that have a cohort, and their cohorts."""
    import pandas as pd

    if isinstance(by, str) and merit.column in records.columns:
        known_names("by", [by := columns.clean_name(by)], records.columns)
        by = columns.tidy(records[by]).set_axis(records[merit.column])
    elif not hasattr(by, "items") or hasattr(by, "columns"):
        raise InputError("by must be a Series or a dict of cohorts by id.")
    elif hasattr(by, "index") and _is_by_row(by.index):
        raise InputError('by is labelled by row. Label it by id, as set_index("id") does.')
    by = pd.Series(by).dropna()
    keys = pd.Index(ids.keys("the model", ids.labels("by", merit.ids)))
    places = keys.get_indexer(pd.Index(map(ids.key, ids.labels("by", by.index))))
    pairs = pd.DataFrame({"animal": places, "cohort": by.array})[places >= 0].drop_duplicates()
    if pairs.empty:
        raise InputError(f"by has none of the model's ids, which are {listing(merit.ids, 4)}.")
    if len(twice := pairs["animal"][pairs["animal"].duplicated()].unique()):
        raise InputError(
            f"{listing(merit.ids[twice], 4)} would be in several cohorts. Give each animal's own, "
            "such as its year of birth."
        )
    return str(by.name or "cohort"), pairs["animal"].to_numpy(), pairs["cohort"]


def _is_by_row(index: "pd.Index") -> bool:
    """pandas counts rows from 0, which is no animal's id."""
    return columns.is_by_line(index) or (index.name is None and 0 in index)
