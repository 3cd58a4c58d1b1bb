"""`Model`: a log density, the supports of its parameters, and its data."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, known_names, listing
from jbayes.model import checks
from jbayes.model.centring import Centred
from jbayes.model.data import as_arrays, cast, non_finite_entries, warn_if_rounded
from jbayes.model.kept import Kept
from jbayes.model.labels import labels_of
from jbayes.model.space import Dependent, Space, check_name
from jbayes.model.supports import Support
from jbayes.model.target import Target
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Array, Key, Numeric, Record, Tree, Values
from jbayes.numerics.shapes import FlatVector
from jbayes.numerics.tracing import Traced, key_shape

FUNCTIONS = ("log_density", "log_likelihood", "derived", "sample_prior", "simulate", "init")


class Observations(NamedTuple):
    values: Array
    # The name that their predictions have.
    predicted_as: str
    # Which of them count, along their first axes, if some are masked.
    mask: np.ndarray | None = None


class Model:
    """A posterior, given by its log density up to a constant.

    Args:
        log_density: `log_density(p, data)` in pure JAX, for one chain, on the natural scale and
            without Jacobians. `p` is a dict of arrays of the declared shapes, and the result is a
            scalar. It may be None when every Gibbs block is an exact draw.
        params: The support of each parameter, such as `{"beta": jb.real(3)}`. The flat
            unconstrained vector follows this order.
        data: Any pytree of arrays and numbers, the priors' hyperparameters included.
        log_likelihood: `log_likelihood(p, data)`, with a term for each observation, for LOO and DIC.
        sample_prior: `sample_prior(key, data)` returns a dict of parameters.
        simulate: `simulate(key, p, data)` returns new observations, as a dict of entries of `data`.
        derived: `derived(p, data)` returns a dict of further quantities to record with each draw.
        dims: Names for the axes of a quantity, such as `{"beta": ["term"]}`.
        coords: Labels along those axes, such as `{"term": ["Intercept", "dose"]}`.
        init: `init(key, data)` returns one chain's starting values, for some or all parameters.
        sampler: The sampler that `jb.sample` uses when it is given none.
        keep: The quantities whose draws `jb.sample` stores when it is not told; by default all.
        normalized: Declares that `log_density` is a proper prior times the likelihood, with every
            constant. Only then does `jb.evidence` mean anything. If the one exception is an improper
            prior, give text that names it; two models with the same text have a Bayes factor.
        tail_index: For a quantity whose posterior is known to have moments only below some
            order, that order: 1 for a Cauchy distribution. Others are judged from their draws.

    Example:
        >>> import jbayes as jb
        >>> from jax.scipy.stats import norm
        >>> def log_density(p, data):
        ...     prior = norm.logpdf(p["mu"], 0, 10) - p["sd"]
        ...     return prior + norm.logpdf(data["y"], p["mu"], p["sd"]).sum()
        >>> jb.Model(log_density, {"mu": jb.real(), "sd": jb.positive()}, {"y": [1.2, 0.4, 2.1]})
        Model(mu: real(), sd: positive())
    """

    # Whether lookups by indices in the data are checked before a run.
    checks_indices = True
    # Whether `derived` includes random draws, which change with the parameters' last digits.
    derives_draws = False
    # Whether its functions trace to the same program in every process.
    traces_alike = True
    # Where a default has changed since a release: the call that builds the model as it was then.
    earlier_defaults = ""

    def __init__(
        self,
        log_density: Callable[[Values, Tree], Numeric] | None,
        params: Mapping[str, Support],
        data: Tree = None,
        *,
        log_likelihood: Callable[[Values, Tree], Array] | None = None,
        sample_prior: Callable[[Key, Tree], Values] | None = None,
        simulate: Callable[[Key, Values, Tree], Tree] | None = None,
        derived: Callable[[Values, Tree], Values] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, ArrayLike] | None = None,
        init: Callable[[Key, Tree], Values] | None = None,
        sampler: Record | None = None,
        keep: Sequence[str] | None = None,
        normalized: bool | str = False,
        tail_index: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.log_density, self.log_likelihood, self.derived = log_density, log_likelihood, derived
        self.sample_prior, self.simulate, self.init = sample_prior, simulate, init
        for name in FUNCTIONS:
            function = getattr(self, name)
            if function is not None and not callable(function):
                raise InputError(f"{name} must be a function, not {type(function).__name__}.")
        self.space = Space.of(params)
        self.data = as_arrays(data)
        self.dims, self.coords = labels_of(dims, coords)
        # A `Sampler`, which this layer cannot import.
        self.sampler: Any = sampler
        self.keep, self.normalized = keep, normalized
        # Sentences for the printed fit, such as a count of missing responses.
        self.remarks: list[str] = []
        self.tail_index = dict(tail_index or {})
        # Names for the axes of entries of the data, and of their predictions and log likelihoods.
        self.data_dims: dict[str, tuple[str, ...]] = {}

    @property
    def params(self) -> dict[str, Support]:
        """The support of each parameter, in the order declared."""
        return dict(self.space.items())

    @property
    def latent_names(self) -> list[str]:
        """The quantities that a prediction needs the draws of."""
        return list(self.space.names)

    @property
    def size(self) -> int:
        """The length of the flat unconstrained vector."""
        return self.space.size

    @property
    def circular_ranges(self) -> dict[str, tuple[float, float]]:
        """The two ends of each circular parameter's range."""
        return {name: (s.low, s.high) for name, s in self.space.circular.items()}

    def with_data(self, data: Tree) -> Self:
        """The same model with other data. Data of the same shapes need no new compilation.

        Example:
            >>> import jbayes as jb
            >>> model = jb.Model(None, {"mu": jb.real()}, {"y": [1.0, 2.0]})
            >>> model.with_data({"y": [3.0, 4.0]}).data["y"].tolist()
            [3.0, 4.0]
        """
        model = copy.copy(self)
        model.data = as_arrays(data)
        return model

    def data_for(self, new: Tree) -> Tree:
        """The data to predict for: `new`, with any entries that it lacks taken from the model's."""
        new = as_arrays(new, "new")
        if isinstance(self.data, dict) and isinstance(new, dict):
            known_names("new", new, self.data)
            return self.data | new
        return new

    def observed(self) -> dict[str, Array]:
        """The entries of the data that `simulate` draws."""
        if self.simulate is None or not isinstance(self.data, dict):
            return {}
        with precision(np.float64):
            shapes, data = self.space.shapes(), cast(self.data, np.float64)
            shapes |= derived.program.results if (derived := self.traced_derived()) else {}
            drawn = checks.trace_checked("simulate", self.simulate, key_shape(), shapes, data)
        names = drawn.program.results if isinstance(drawn.program.results, dict) else ["y"]
        return {name: self.data[name] for name in names if name in self.data}

    def observations(self) -> dict[str, Observations]:
        """For ArviZ's `observed_data`, by the names of their log likelihoods."""
        observed = self.observed()
        if self.simulate is None and isinstance(self.data, dict) and "y" in self.data:
            observed = {"y": self.data["y"]}
        return {name: Observations(values, name) for name, values in observed.items()}

    def held_out_replicates(self) -> Callable[[Array, Values, Tree], Values] | None:
        """Where `log_likelihood` sums latent states out, a matching `simulate` for LOO-PIT."""
        return None

    def joint_prior(self, key: Key, data: Tree) -> Values | None:
        """One joint draw from the prior, for a model whose `derived` conditions on the observations."""
        return None

    def constants(self) -> dict[str, Array]:
        """The other arrays of the data, by name, for ArviZ's `constant_data`."""
        entries = self.data if isinstance(self.data, dict) else {}
        observed = self.observed() | {
            own.predicted_as: own.values for own in self.observations().values()
        }
        return {n: x for n, x in entries.items() if n not in observed and hasattr(x, "shape")}

    def predictive(self, key: Key, p: Values, data: Tree) -> Tree:
        """What `Fit.predict` draws for new rows."""
        assert self.simulate is not None
        return self.simulate(key, p, data)

    def centred(self) -> Centred | None:
        """The same posterior on a scale that suits float32, if the model knows one."""
        return None

    def faults_in_data(self) -> str:
        """Sentences on what in the data may keep the density from being finite, or nothing."""
        return non_finite_entries(self.data)

    def require_evidence(self) -> None:
        """Refuse unless the log density integrates to the marginal likelihood."""
        if isinstance(self.normalized, str):
            raise InputError(
                f"The evidence is meaningless under an improper prior ({self.normalized}). "
                "jb.bayes_factor compares models that share that part."
            )
        if not self.normalized:
            raise InputError(
                "The evidence needs a proper prior and a log density with all its constants. "
                "If this model has both, pass normalized=True where you make it."
            )

    def require_comparable(self, other: "Model") -> None:
        """Refuse unless the ratio of the two models' integrals is a Bayes factor."""
        for model in (self, other):
            if not model.normalized:
                model.require_evidence()
        if self.normalized != other.normalized:
            parts = [
                m.normalized if isinstance(m.normalized, str) else "none" for m in (self, other)
            ]
            raise InputError(
                f"The improper parts of the priors differ ({parts[0]}; {parts[1]}), so the Bayes "
                "factor would be arbitrary."
            )
        mine, theirs = self.observed(), other.observed()
        for name in mine.keys() & theirs.keys():
            if not np.array_equal(mine[name], theirs[name], equal_nan=True):
                raise InputError(f"The two models were fitted to different observations of {name}.")

    def log_posterior(self, theta: FlatVector, data: Tree = None) -> Array:
        """The log density at unconstrained `theta`, (size,), Jacobians included. It is pure JAX.

        Example:
            >>> import jax, jbayes as jb, numpy as np
            >>> model = jb.Model(lambda p, data: -p["x"] ** 2 / 2, {"x": jb.real()})
            >>> jax.grad(model.log_posterior)(np.array([3.0])).tolist()
            [-3.0]
        """
        data = self._given(data)
        values, log_jacobian = self.space.constrain(self._flat(theta), data)
        return self._checked_density(values, data) + log_jacobian

    def constrain(self, theta: FlatVector, data: Tree = None) -> dict[str, Array]:
        """The parameters on their natural scale, by name, for unconstrained `theta`, (size,)."""
        return self.space.constrain(self._flat(theta), self._given(data))[0]

    def unconstrain(self, values: Values, data: Tree = None) -> FlatVector:
        """The flat unconstrained vector, (size,), for a dict of all parameters."""
        if missing := [name for name in self.space.names if name not in values]:
            raise InputError(f"values lacks {listing(missing)}; give every parameter.")
        chosen = {name: values[name] for name in self.space.names}
        checked = checks.new_values("values", chosen, self.space)
        return self.space.unconstrain(checked, self._given(data))

    def target(self) -> Target:
        """The posterior in the form that a sampler's `init` and `step` take. The functions are traced now."""
        dtype = jnp.result_type(float)
        data, space = cast(self.data, dtype), cast(self.traced_space(), dtype)
        density = self.traced_density()
        if dtype == np.float64:
            warn_if_rounded((self.data, density))
        return Target(space, density, data, {})

    def traced(self, label: str, function: Callable[[Values, Any], Tree]) -> Traced:
        """A function of parameters and data, traced for this model's shapes."""

        def ordered(values: Values, data: Tree) -> Tree:
            return function(self.space.in_order(values), data)

        return checks.trace_checked(label, ordered, *self._arguments_like())

    def traced_density(self) -> Traced | None:
        if self.log_density is None:
            return None
        kept = self._kept_trace(self.log_density)
        return kept or self.traced("log_density", self._checked_density)

    def as_stored(self, stored: Mapping[str, Any]) -> Self:
        """With the sampler and quantities of a stored run, if a release has since changed them."""
        return self

    def traced_derived(self) -> Traced | None:
        if self.derived is None:
            return None
        derived = self.derived

        def checked(values: Values, data: Tree) -> Values:
            quantities = derived(values, data)
            if not isinstance(quantities, Mapping):
                raise InputError('derived must return a dict, such as {"ratio": p["a"] / p["b"]}.')
            for name in quantities:
                check_name("derived", name)
                if name in self.space.names:
                    raise InputError(f"derived returns {name!r}, which is a parameter; rename it.")
            return {name: jnp.asarray(value) for name, value in quantities.items()}

        return self._kept_trace(derived) or self.traced("derived", checked)

    def traced_space(self) -> Space:
        supports = list(self.space.supports)
        for index, support in enumerate(supports):
            if isinstance(support, Dependent):
                resolve = jax.tree_util.Partial(Traced.on_subset, self.traced_support(index))
                supports[index] = support.replace(resolve=resolve)
        return self.space.replace(supports=tuple(supports))

    def traced_support(self, index: int) -> Traced:
        """A `Dependent` support as a function of the parameters before it, and the data."""
        support, args = self.space.supports[index], self._arguments_like(index)
        assert isinstance(support, Dependent)
        kept = self._kept_trace(support.resolve, index)
        return kept or checks.trace_checked("The model", support.resolve, *args)

    def require_unchanged(self) -> None:
        """On a fit's model, refuse if the user's code no longer does what it did when sampled.

        Call it before running that code other than through the model's own functions.
        """
        for kept in self._kept():
            kept.require_unchanged()

    def require_intact(self) -> None:
        """On a fit's model, refuse if the traced posterior has changed, as through a callback."""
        for kept in self._kept():
            if kept not in (self.log_likelihood, self.simulate):
                kept.require_intact()

    def __repr__(self) -> str:
        return f"Model({', '.join(f'{name}: {support}' for name, support in self.space.items())})"

    def _checked_density(self, values: Values, data: Tree) -> Array:
        if self.log_density is None:
            raise InputError("This model has no log_density, so only exact Gibbs draws can fit it.")
        return checks.scalar("log_density", self.log_density(values, data))

    def _arguments_like(self, count: int | None = None) -> tuple[Values, Tree]:
        """Stand-ins for the first `count` parameters, and the data in the current precision."""
        shapes = self.space.subset(self.space.names[:count]).shapes()
        return shapes, cast(self.data, jnp.result_type(float))

    def _kept_trace(self, function: Any, count: int | None = None) -> Traced | None:
        if isinstance(function, Kept) and function.traced.program.takes(
            *self._arguments_like(count)
        ):
            function.require_intact()
            return function.traced
        return None

    def _kept(self) -> list[Kept]:
        functions = [getattr(self, name) for name in FUNCTIONS]
        functions += [getattr(support, "resolve", None) for support in self.space.supports]
        return [function for function in functions if isinstance(function, Kept)]

    def _given(self, data: Tree) -> Tree:
        return jax.tree.map(jnp.asarray, self.data if data is None else as_arrays(data))

    def _flat(self, theta: Array) -> Array:
        theta = jnp.asarray(theta, float)
        if theta.shape != (self.size,):
            raise InputError(
                f"theta must have the shape ({self.size},), not {theta.shape}; use vmap for many."
            )
        return theta


def require_model(model: object) -> None:
    """Refuse anything else, and say how to make a `Model` of it."""
    if isinstance(model, Model):
        return
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    advice = ""
    if libraries & {"pymc", "bambi"}:
        advice = " Write jb.from_pymc(model) in its place."
    elif callable(model) or "numpyro" in libraries:
        name = getattr(model, "__name__", "fn")
        advice = (
            f" For a NumPyro model, write jb.from_numpyro({name}, (x, y)) with its arguments. "
            f'For a log density, write jb.Model({name}, {{"mu": jb.real()}}, data).'
        )
    elif isinstance(model, str):
        advice = f" For a formula, write jb.models.linear({model!r}, table), or glm or mixed."
    raise InputError(f"model must be a jb.Model, not {type(model).__name__}.{advice}")
