"""Whether a model and sampler are the ones that a stored run was made with.

Under the same versions their traced programs are compared: floats to within rounding, and all else
exactly. Another version traces to other programs, and a callback hides its code; there the
functions' values at stored points are compared instead.
"""

import functools
import re
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.engine.job import Job
from jbayes.errors import InputError
from jbayes.inference import format_1
from jbayes.model import probes
from jbayes.model.kept import is_built_in
from jbayes.model.model import Model
from jbayes.model.space import Dependent
from jbayes.model.supports import Constrained, HalfLine, Interval
from jbayes.model.target import Target
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Tree
from jbayes.numerics.sketches import Sketch
from jbayes.numerics.tracing import Traced, fingerprint, traced_in
from jbayes.results.draws import Draws
from jbayes.version import __version__

# The supports whose arrays are bounds. In a built-in model's other supports they are changes of
# basis.
BOUNDED = (Interval, HalfLine, Constrained)
# The most numbers in the draws that are stored as points.
_MOST_STORED = 4096
# A built-in model's factorisations magnify rounding, and its inputs have been compared already.
_LOOSER = 1000
_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
_CODE, _SAMPLERS_CODE = "model's code", "sampler's code or settings"


def identity(job: Job, draws: Draws | None) -> dict[str, Any]:
    """JSON to store beside a run's `draws`, of which there may be none yet. It holds no code."""
    return Subject.of_job(job).identity(draws)


def require_same(stored: dict[str, Any], job: Job, what: str, draws: Draws | None = None) -> None:
    """Refuse a job whose `identity` is not among the entries of `stored`.

    `draws` are the stored ones, by which a format 1 file is judged.
    """
    subject = Subject.of_job if "format" in stored["fingerprints"] else Subject.as_run
    subject(job).require_same(stored, what, draws)


def identity_of_model(model: Model, draws: Draws | None) -> dict[str, Any]:
    """`identity` for draws that have no job."""
    return Subject.of_model(model, np.float64).identity(draws)


def require_same_model(
    stored: dict[str, Any], model: Model, what: str, draws: Draws | None
) -> None:
    """`require_same` for the model alone."""
    dtype = "float64" if "format" in stored["fingerprints"] else stored.get("dtype", "float64")
    Subject.of_model(model, dtype).require_same(stored, what, draws)


def versions() -> str:
    return f"jbayes {__version__} and JAX {jax.__version__}"


@dataclass(frozen=True)
class Subject:
    """All that decides a run's draws, but for its settings."""

    model: Model
    target: Target
    derived: Traced | None
    # With a leading axis of data sets.
    data: Tree
    dtype: Any
    sampler: Any = None
    # Of the steps of a sampler class that is the user's.
    digest: str = ""

    @staticmethod
    def of_job(job: Job) -> "Subject":
        """In float64, since an edit can matter though it is below the digits of float32."""
        return Subject.as_run(job if job.dtype == np.float64 else job.uncentred.in_float64)

    @staticmethod
    def as_run(job: Job) -> "Subject":
        """In the run's own precision, as format 1 hashed it."""
        job = job.uncentred
        k = job.kernel
        return Subject(job.model, k.target, k.derived, job.data, job.dtype, k.sampler, k.digest)

    @staticmethod
    def of_model(model: Model, dtype: DTypeLike) -> "Subject":
        with precision(dtype):
            target, derived = model.target(), model.traced_derived()
        data = jax.tree.map(lambda leaf: np.asarray(leaf)[None], target.data)
        return Subject(model, target, derived, data, dtype)

    def identity(self, draws: Draws | None) -> dict[str, Any]:
        found: dict[str, Any] = {name: sketch.to_json() for name, sketch in self._sketches.items()}
        found |= {"format": 2, "parameters": self._parameters, "programs": self._programs}
        found["quantities"] = self._quantities
        found |= {"sampler": str(self.sampler), "steps": self.digest}
        try:
            self.model.require_intact()
        except InputError:
            # The draws are still worth saving, though what the callback gave is lost.
            found["readings"] = None
        else:
            points = [{}, *filter(None, [self._some_of(draws)])]
            found["readings"] = [{"at": at, "values": self._read(at).to_json()} for at in points]
        return {"fingerprints": found, "versions": versions()}

    def require_same(self, stored: dict[str, Any], what: str, draws: Draws | None) -> None:
        found, made_under = stored["fingerprints"], stored["versions"]
        if "format" in found:
            different, unchecked = self._compare(found, made_under)
        else:
            different, unchecked = format_1.compare(self, found, made_under, draws)
        if different:
            advice = f"Pass the same ones. {self.model.earlier_defaults}".strip()
            raise InputError(f"{what} was made with a difference in the {different}. {advice}")
        if unchecked:
            message = (
                f"{what} was made under {made_under}, so the {unchecked} could not be checked."
            )
            warnings.warn(message, stacklevel=5)

    def _compare(self, stored: dict[str, Any], made_under: str) -> tuple[str, str]:
        """A part that differs, and one that cannot be compared; each may be empty."""
        same = {
            name: s.matches(stored[name]) for name, s in self._sketches.items() if name in stored
        }
        same_versions, sampled = made_under == versions(), "settings" in same
        same_jbayes = made_under.startswith(f"jbayes {__version__} ")
        if stored["parameters"] != self._parameters or not same["bounds"]:
            return "parameters or their bounds", ""
        # What a built-in model derives from its inputs, such as eigenvectors, may differ between
        # processors, and another release may store it in another layout. Its density then decides.
        relaid = "inputs" in same and not same_jbayes
        if not (same["data"] or relaid or (same.get("inputs") and same["invariants"])):
            return "data", ""
        if sampled and stored["sampler"] != str(self.sampler):
            return "sampler", ""
        other_code = same_versions and not same["code"]
        if stored["quantities"] != self._quantities or (other_code and self.model.traces_alike):
            return _CODE, ""
        if sampled and same_jbayes and not same["settings"]:
            return _SAMPLERS_CODE, ""
        if sampled and same_versions and not same["updates"]:
            return _SAMPLERS_CODE, ""
        if not (same_versions and same["data"]) or other_code or self._calls_back:
            model, sampler = self._agree(stored["readings"])
            if not model:
                return _CODE if same["data"] else "data", ""
            if sampled and same_jbayes and not sampler:
                return _SAMPLERS_CODE, ""
        if sampled and stored["steps"] != self.digest:
            # The steps' hash takes in the model's constants, to their last digit.
            exact = same_versions and stored["programs"] == self._programs
            return (_SAMPLERS_CODE, "") if exact else ("", _SAMPLERS_CODE)
        return "", _SAMPLERS_CODE * (sampled and not same_jbayes)

    @functools.cached_property
    def _sketches(self) -> dict[str, Sketch]:
        supports = self.target.space.supports
        bounds = [s for s in supports if isinstance(s, BOUNDED)]
        derived = [s for s in supports if s not in bounds and not isinstance(s, Dependent)]
        found = {
            "bounds": Sketch(jax.tree.leaves(bounds), each=True),
            "data": Sketch(np.ravel(leaf) for leaf in jax.tree.leaves((self.data, derived))),
            "code": Sketch.of_tree((self.target.density, self.derived, traced_in(supports))),
        }
        if self._is_built_in:
            arrays = sorted((n, x) for n, x in self.data.items() if isinstance(x, np.ndarray))
            found |= {"inputs": Sketch(arrays), "invariants": _invariants(self.model, self.data)}
        if self.sampler is not None:
            settings = jax.tree.map(_unless_traced, self.sampler, is_leaf=_is_traced)
            found["settings"] = Sketch.of_tree(settings)
            found["updates"] = Sketch(traced_in(self.sampler))
        return found

    @property
    def _is_built_in(self) -> bool:
        return self.target.density is not None and is_built_in(self.model.log_density)

    @property
    def _parameters(self) -> str:
        """Names, shapes and kinds, without the bounds."""
        supports = [s.like if isinstance(s, Dependent) else s for s in self.target.space.supports]
        pairs = zip(self.target.space.names, jax.tree.map(lambda _: 0, supports), strict=True)
        return "; ".join(f"{name}: {support}" for name, support in pairs)

    @property
    def _quantities(self) -> list[str]:
        """What the model's functions return."""
        derived = self.derived.program.results if self.derived else {}
        found = [f"{name}{list(value.shape)}" for name, value in sorted(derived.items())]
        return found + ["log density"] * (self.target.density is not None)

    @property
    def _programs(self) -> str:
        return fingerprint([function.program.digest for function in traced_in(self.target)])

    @property
    def _calls_back(self) -> bool:
        functions = traced_in((self.target, self.derived, self.sampler))
        return any(function.program.outside.calls_back for function in functions)

    @property
    def _of_model(self) -> list[Traced]:
        return traced_in((self.target.density, self.derived))

    def _read(self, at: dict[str, Any]) -> probes.Readings:
        functions = self._of_model + traced_in(self.sampler)
        values, slack = probes.read(self.target.space, functions, self.data, self.dtype, at)
        loose = self._is_built_in and np.dtype(self.dtype) == np.float64
        return probes.Readings(values, slack * (_LOOSER if loose else 1))

    def _agree(self, readings: list[dict[str, Any]] | None) -> tuple[bool, bool]:
        """Whether the model's functions give the stored values, and whether the sampler's do."""
        if readings is None:
            return False, False
        columns = np.all([self._read(r["at"]).agree(r["values"]) for r in readings], axis=0)
        own = 1 + len(self._of_model)
        return bool(columns[:own].all()), bool(columns[own:].all())

    def _some_of(self, draws: Draws | None) -> dict[str, Any]:
        """The last draws of the parameters, each from the data set that it will be read with."""
        if draws is None or not draws.values or not draws.length:
            return {}
        rows, found, room = probes.rows(draws.datasets), {}, _MOST_STORED
        for name in self.target.space.names:
            if name in draws.values:
                values = draws.values[name]
                chains = np.arange(len(rows)) % values.shape[-1]
                points = np.nan_to_num(values[..., -1, :][rows, ..., chains])
                if points.size <= room:
                    # Short numbers serve as well, and halve the file.
                    found[name] = np.char.mod("%.7g", points).astype(float).tolist()
                    room -= points.size
        return found


def _invariants(model: Model, data: Tree) -> Sketch:
    """To five digits: the numbers in the printed priors, and each array's length as a vector."""
    printed = _NUMBER.findall(" ".join(getattr(model, "priors", {}).values()))
    floats = (leaf for leaf in jax.tree.leaves(data) if leaf.dtype.kind == "f")
    numbers = np.array(
        [*map(float, printed), *(np.linalg.norm(np.asarray(x, float)) for x in floats)]
    )
    # What is this small is the rounding of a zero.
    with np.errstate(over="ignore"):
        return Sketch([np.where(abs(numbers) < 1e-9, 0, numbers).astype(np.float32)], each=True)


def _is_traced(node: Any) -> bool:
    return isinstance(node, Traced)


def _unless_traced(node: Any) -> Any:
    return None if _is_traced(node) else node
