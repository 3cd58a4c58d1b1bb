"""Names for the types of what users pass. pandas is slow to import, so its types are quoted."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import pandas as pd

# A data frame, or a dict of columns of one length.
Table: TypeAlias = Union["pd.DataFrame", Mapping[str, ArrayLike]]
# An animal or a level of a factor. 7, 7.0 and "7" are the same one.
Id: TypeAlias = str | int | float
# A vector of ids, levels or names.
Labels: TypeAlias = Union[Sequence[Any], np.ndarray, "pd.Series", "pd.Index"]
# (low, high). Each is None, a number, a column's name or an array of shape (row,).
Limits: TypeAlias = tuple[ArrayLike | None, ArrayLike | None]
# (column, the values that mark an event); None if no time is censored; "" if it was not given.
Event: TypeAlias = tuple[str, Id | Sequence[Id]] | str | None
