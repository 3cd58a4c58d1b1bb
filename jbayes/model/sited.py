"""What a model with named sites offers to prediction and model comparison."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jbayes.numerics.records import Array, Tree, Values

# NumPyro keeps one stack of handlers for all threads. Hold this while running code that uses them.
numpyro_turn = threading.RLock()


class Mapped(NamedTuple):
    """`function(key, p, data)` for each draw."""

    function: Callable[[Array, Values, Tree], Tree]
    data: Tree
    # Arrays that the function captures, which are to be checked as data are.
    codes: Sequence[Array] = ()


@runtime_checkable
class Sited(Protocol):
    """`draw` is one posterior draw, and `var_name` is a site's name, a list of them, or None."""

    def predictor(self, draw: Values, new: Any, redraw: Sequence[str]) -> Mapped:
        """Predictions by name."""

    def density_of(self, draw: Values, new: Any, redraw: Sequence[str], var_name: Any) -> Mapped:
        """The log density of each observation in `new`."""

    def likelihood_of(self, var_name: Any, pooled: bool) -> Callable[[Values, Tree], Array]:
        """Pointwise terms as they enter the posterior. `pooled` says that only their sum matters."""

    def site_likelihoods(self) -> Callable[[Values, Tree], Values] | None:
        """The pointwise log likelihood of each site, if there is any."""
