"""Linear models that differ in X and y alone, built together: the replicates of a study.

While a `Pending` is open, `linear` only copies the data and returns a `Deferred` model. The
canonical forms are then found at once, for all whose data plainly pass every check. The caller
builds the others again in the ordinary way, so that each refusal is raised where it would have been.
"""

import contextlib
import contextvars
import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from jbayes import priors
from jbayes.errors import InputError
from jbayes.inputs.formulas import Design
from jbayes.models.linear import posterior, reduction
from jbayes.models.linear.canonical import Canonical
from jbayes.models.linear.model import Linear
from jbayes.results.diagnostics import Columns
from jbayes.results.draws import row_labels

# Beyond this many entries of X, the arithmetic costs more than the Python around it.
_LARGEST = 2**14
_SCALARS = (type(None), float, int, bool, str)

open_now: contextvars.ContextVar["Pending | None"] = contextvars.ContextVar("open", default=None)

# Builds a member in the ordinary way, from [X, y] or its design, and the prior.
Afresh = Callable[[Any, Any], Linear]


class ModelStack:
    """Models with the shape, labels and prior of the first."""

    def __init__(
        self,
        afresh: Afresh,
        first: Design | np.ndarray,
        prior: priors.Prior | None,
        finds_ones: bool,
    ) -> None:
        """With `finds_ones`, a first column of ones is the intercept, and otherwise one is added."""
        self._afresh, self._prior, self._finds_ones = afresh, copy.deepcopy(prior), finds_ones
        self.members: list[Any] = []
        self.owners: list[int] = []
        self._form: Canonical | None = None
        self._closed, self._doubtful = False, np.zeros(0, bool)
        self.template = self._built(first)

    def reduce(self) -> list[int]:
        """Find the canonical forms. Returns the owners of the members that need the full checks."""
        self._closed = True
        if len(self.members) == 1:
            return []
        design, doubtful = self.template.design, np.zeros(len(self.members), bool)
        blocks = np.array([_block(m) if isinstance(m, Design) else m for m in self.members])
        added = blocks.shape[2] == len(design.labels)
        if self._finds_ones and blocks.shape[2] > 1:
            doubtful |= (blocks[:, :, 0] == 1).all(axis=1) == added
        if added:
            blocks = np.concatenate([np.ones((*blocks.shape[:2], 1)), blocks], axis=2)
        with np.errstate(all="ignore"):
            joint = reduction.joint_triangles(blocks, design.has_intercept)
            doubtful |= ~reduction.is_plainly_proper(joint)
        self._doubtful = doubtful
        if not doubtful.all():
            joint[doubtful] = joint[doubtful.argmin()]
            self._form = reduction.canonical(joint, blocks.shape[1], self.template.prior, design)
            self._X, self._y = blocks[..., :-1].copy(), blocks[..., -1].copy()
            self._X.flags.writeable = self._y.flags.writeable = False
        return [self.owners[index] for index in np.flatnonzero(doubtful)]

    @property
    def has_table(self) -> bool:
        """Whether it has been reduced, to posteriors that need no quadrature."""
        return self._form is not None and self._form.scaled and not self._form.mixing

    def table(self, prob: float) -> tuple[list[str], Columns]:
        """The exact posteriors' summaries, as (member, scalar)."""
        assert self._form is not None
        model = self.template
        labels = row_labels("beta", model.params["beta"].shape, model.dims, model.coords)
        return [*labels, "sigma"], posterior.stacked_estimates(self._form, prob)

    def model(self, index: int) -> Linear:
        member, template = self.members[index], self.template
        if self._closed and len(self.members) == 1:
            return template
        # An estimated g is part of the printed prior.
        estimated = isinstance(template.prior, priors.EmpiricalBayesG)
        if self._form is None or estimated or self._doubtful[index]:
            return self._built(member)
        X, y, model = self._X[index], self._y[index], object.__new__(Linear)
        if not isinstance(member, Design):
            member = object.__new__(Design)
            vars(member).update(vars(template.design), X=X, y=y)
        form = template.data["canonical"].replace(**{n: x[index, ...] for n, x in self._stacked})
        data = template.data | {"X": X, "y": y, "canonical": form}
        vars(model).update(vars(template), data=data, design=member)
        return model

    @functools.cached_property
    def _stacked(self) -> list[tuple[str, np.ndarray]]:
        """The fields of the canonical form that have an axis of members."""
        one = vars(self.template.data["canonical"])
        return [(n, x) for n, x in vars(self._form).items() if np.ndim(x) > np.ndim(one[n])]

    def _built(self, member: Design | np.ndarray) -> Linear:
        with deferring(None):
            return self._afresh(member, self._prior)


class Deferred(Linear):
    """It becomes a `Linear` as soon as anything but its sampler is read or set."""

    def __getattribute__(self, name: str) -> Any:
        if name == "sampler":
            return place_of(self)[0].template.sampler
        return Deferred if name == "__class__" else getattr(completed(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(completed(self), name, value)


def place_of(model: Deferred) -> tuple[ModelStack, int]:
    return object.__getattribute__(model, "_place")


def completed(model: Any) -> Linear:
    if type(model) is Deferred:
        stack, index = place_of(model)
        object.__setattr__(model, "__dict__", vars(stack.model(index)))
        object.__setattr__(model, "__class__", Linear)
    return model


class Pending:
    """The stacks of one batch. `owner` names the replicate whose models are being built."""

    def __init__(self) -> None:
        self.owner, self._stacks = 0, dict[Hashable, ModelStack]()

    def of_arrays(
        self, X: Any, y: Any, prior: priors.Prior | None, finds_ones: bool, afresh: Afresh
    ) -> Linear | None:
        """None if the model has to be built now."""
        if type(X) is not np.ndarray or type(y) is not np.ndarray or X.ndim not in (1, 2):
            return None
        if y.shape != X.shape[:1] or X.dtype.kind not in "biuf" or y.dtype.kind not in "biuf":
            return None
        X = X[:, None] if X.ndim == 1 else X
        if not _suits(X):
            return None
        block = np.empty((len(y), X.shape[1] + 1))
        block[:, :-1], block[:, -1] = X, y
        return self._deferred((X.shape, finds_ones), block, prior, finds_ones, afresh)

    def of_design(
        self, name: str, design: Design, prior: priors.Prior | None, afresh: Afresh
    ) -> Linear | None:
        if not _suits(design.X):
            return None
        words = name, *design.labels, *design.remarks, str(design.terms)
        return self._deferred((design.X.shape, words), design, prior, False, afresh)

    def reduce(self) -> set[int]:
        """Reduce every stack. Returns the owners of the models that need the full checks."""
        return {owner for stack in self._stacks.values() for owner in stack.reduce()}

    def _deferred(
        self,
        kind: Hashable,
        member: Design | np.ndarray,
        prior: priors.Prior | None,
        finds_ones: bool,
        afresh: Afresh,
    ) -> Linear | None:
        try:
            key: Any = kind, type(prior), prior is None or _frozen(vars(prior))
        except TypeError:
            return None
        if (stack := self._stacks.get(key)) is None:
            if np.isnan(member.y if isinstance(member, Design) else member).any():
                return None
            try:
                stack = self._stacks[key] = ModelStack(afresh, member, prior, finds_ones)
            except InputError:
                return None
        model = object.__new__(Deferred)
        object.__setattr__(model, "_place", (stack, len(stack.members)))
        stack.members.append(member)
        stack.owners.append(self.owner)
        return model


@contextlib.contextmanager
def deferring(pending: Pending | None) -> Iterator[None]:
    token = open_now.set(pending)
    try:
        yield
    finally:
        open_now.reset(token)


def _suits(X: np.ndarray) -> bool:
    return X.size <= _LARGEST and len(X) > X.shape[1] + 2


def _block(design: Design) -> np.ndarray:
    return np.concatenate([design.X, design.y[:, None]], axis=1)


def _frozen(value: Any) -> Hashable:
    """A prior's settings as a key. A `TypeError` says that they are of another kind."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is dict:
        return tuple([(key, _frozen(entry)) for key, entry in value.items()])
    if kind in (tuple, list):
        return kind, *map(_frozen, value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        return value.shape, value.dtype, value.tobytes()
    raise TypeError
