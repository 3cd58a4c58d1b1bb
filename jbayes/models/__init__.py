"""The statistical families. Each function returns a `Model`."""

from jbayes.models.dose_response import dose_response
from jbayes.models.regression.model import linear

__all__ = ["dose_response", "linear"]
