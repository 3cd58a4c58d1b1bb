"""The statistical families. Each function returns a `Model`."""

from jbayes.models.dose_response import dose_response

__all__ = ["dose_response"]
