"""The statistical families. Each function returns a `Model`."""

from jbayes.models.dose_response import dose_response
from jbayes.models.glm import glm
from jbayes.models.markers import markers
from jbayes.models.mixed import mixed
from jbayes.models.regression.model import linear
from jbayes.models.survival import survival

__all__ = ["dose_response", "glm", "linear", "markers", "mixed", "survival"]
