"""From the pilot fit to coordinates in which the posterior is nearly standard normal."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jbayes.model.data import as_arrays
from jbayes.model.scale_priors import HalfT
from jbayes.model.space import Space
from jbayes.model.supports import Positive
from jbayes.models.predictor.coefficients import SPREAD
from jbayes.models.predictor.structures import Unrelated
from jbayes.models.predictor.term_priors import Built
from jbayes.models.predictor.terms import (
    Rows,
    Softened,
    Term,
    fixed_term,
    misfit_of,
    offset_of,
    rows_of,
)
from jbayes.models.whitened import nesting
from jbayes.models.whitened.blocks import Block, times, turned_by
from jbayes.models.whitened.conditionals import block_of
from jbayes.models.whitened.nesting import Information, Node, weighted
from jbayes.models.whitened.newton import Problem
from jbayes.models.whitened.pilot import Pilot, pilot
from jbayes.numerics.elimination import rows_of as looked_up
from jbayes.numerics.least_squares import triangle
from jbayes.numerics.listed import Vector, add
from jbayes.numerics.records import Array, Record, Tree, static
from jbayes.numerics.threads import single_threaded_blas

# A softened sd is 4 at this share of its unit, where its log rises with this slope.
_SOFT_SHARE, _SOFT_SLOPE = math.expm1(math.log1p(math.exp(4)) / 10), 0.297


class Link(Record):
    """A term's block, and how its effects reach the records: directly, or through a nested term."""

    block: Block
    terms: tuple[int, ...] = static()
    finer: int = static()
    of_finer: Array
    loading: Array
    # If it acts on the records: minus the regression of the standardised fixed effects on its
    # effects, as (coefficient, column, level).
    coupling: Array
    intercepts_only: bool = static()
    # The (coefficient, trait) of each of its columns.
    columns: tuple[tuple[int, int], ...] = static()
    # If its information follows the residual covariance: 1 for each pair of coefficients that are
    # the same but for their traits.
    twins: Array = None

    def effects(
        self, z: Array, root: Array, weight: Array, coarser: list[tuple[Vector, Array]], turn: Array
    ) -> tuple[Vector, Vector, Array]:
        """Its own effects, their sum with those above, and its block's log density.

        `coarser` has the effects that act through it, each with the level there of each of its own.
        `turn` is that of the traits.
        """
        if self.twins is None:
            turn = None
        else:
            traits = np.array([trait for _, trait in self.columns])
            turn = self.twins[..., None, None] * turn[traits][:, traits]
            root, coarser = times(turn, root), [(turned_by(turn, x), at) for x, at in coarser]
        each = [[looked_up(x, level) for x in effects] for effects, level in coarser]
        above = functools.reduce(add, each) if each else None
        own, total = self.block.effects(z, root, weight, above, turn)
        both = own, own if above is None else add(own, above)
        own, sums = both if turn is None else (turned_by(turn, x, back=True) for x in both)
        return own, sums, total


class Whitening(Record):
    # The variances and the family's parameters, which are origin + scale × z when unconstrained.
    space: Space
    origin: Array
    scale: Array
    # The fixed effects, after any location, are centre + basis × (z − the links' couplings).
    centre: Array
    basis: Array
    inverse: Array
    # The shift of each trait's large fixed factor when the other effects are 0.
    shift: Array
    # The family's `precision` in the pilot fit.
    precision: Array
    links: tuple[Link, ...]
    # With markers: each record's working weight and working response.
    working: Array = None
    # The traits that have a large fixed factor, each with its number of levels.
    large: tuple[tuple[int, int], ...] = static(default=())
    # With several traits: how far each pair is recorded together, from 0 to 1, and the root of the
    # pilot's residual covariance times that.
    overlap: Array = None
    residual: Array = None

    @property
    def size(self) -> int:
        return self.space.size + len(self.centre) + sum(link.block.size for link in self.links)


@single_threaded_blas()
def whitening(data: Tree, built: Sequence[Built]) -> Whitening:
    from scipy.linalg import block_diag

    with np.errstate(all="ignore"):
        problem, axes = _problem(data, built)
        found = pilot(data, _with_markers(problem) if "panel" in data else problem)
    terms, X, weights = problem.terms, problem.rows.X, found.weights
    fixed, traits = weighted(weights, X).T @ X + problem.precision, len(problem.units)
    whitener = np.linalg.inv(np.linalg.cholesky(fixed)).T
    # Beside a large factor, the other terms are confounded with its mean, which acts as a column.
    sizes = getattr(terms[-1], "sizes", [terms[-1].structure.size]) if fixed_term(data) else []
    cells = tuple((trait, size) for trait, size in enumerate(sizes) if size)
    means = 1.0 * (np.arange(len(X))[:, None] % traits == [trait for trait, _ in cells])
    large, units = len(cells), (means * weighted(weights, means)).sum(0) ** -0.5
    columns = np.column_stack([means * units, X @ whitener])
    gram = np.eye(columns.shape[1])
    gram[:large] = weighted(weights, columns[:, :large]).T @ columns
    gram[:, :large] = gram[:large].T
    # The pilot's stand-in for markers is no term of the sampler's.
    nodes = nesting.nodes_of(terms, built, problem.rows, traits) if "panel" in data else found.nodes
    precisions = [block_diag(*(found.precisions[t] for t in node.terms)) for node in nodes]
    information = nesting.information(nodes, precisions, weights, columns, gram)
    # The traits' means are adjusted jointly, since a record's traits are correlated.
    regression = units[:, None] * np.linalg.inv(gram[:large, :large])

    links, expected = list[Link](), np.zeros(columns.shape[1])
    above: list[Any] = [None] * len(nodes)
    holds_large = [large > 0 and len(terms) - 1 in node.terms for node in nodes]
    for index, node in reversed(list(enumerate(nodes))):
        effects, (own, cross, below) = (
            np.hstack([found.effects[t] for t in node.terms]),
            information[index],
        )
        first, coupling = large * holds_large[index], None
        known = Information(own, cross[..., first:] * node.has_one_level, below[first:, first:])
        twins = _twins(node) if traits > 1 and data["family"].residual.supports() else None
        block = block_of(node, known, precisions[index], effects, above[index], twins is not None)
        block = block.replace(has_prior=not terms[node.terms[0]].is_fixed)
        total = effects if above[index] is None else effects + above[index]
        if node.finer >= 0:
            passed, earlier = (total @ node.loading.T)[node.of_finer], above[node.finer]
            above[node.finer] = passed if earlier is None else earlier + passed
            holds_large[node.finer] |= holds_large[index]
        else:
            coupling = cross.T.reshape(len(gram), total.size).copy()
            coupling[:large] = regression @ coupling[:large] * (not holds_large[index])
            expected += coupling @ total.T.ravel()
            coupling = coupling.reshape(len(gram), *total.T.shape).swapaxes(0, 1).copy()
        route = node.finer, node.of_finer, node.loading
        ones = all((column.z == 1).all() for column in node.columns)
        acts = tuple((column.coefficient, column.trait) for column in node.columns)
        links.insert(0, Link(block, node.terms, *route, coupling, ones, acts, twins))

    space, origin, scale, values = _scales(data, found)
    basis = axes @ whitener
    return Whitening(
        space,
        origin,
        scale,
        axes @ found.coefficients + basis @ expected[large:],
        basis,
        np.linalg.inv(basis),
        expected[:large] if large else 0.0,
        np.exp(-2 * np.log(values.get("sigma", 1.0)).mean())
        if data["family"].scales_errors
        else 1.0,
        tuple(links),
        np.stack([weights.ravel(), found.eta + found.scores / weights.ravel()])
        if "panel" in data
        else None,
        cells,
        *(_residual(data, values) if traits > 1 else ()),
    )


def _twins(node: Node) -> np.ndarray | None:
    """`Link.twins`; None unless the node acts on the records, with each coefficient in one trait."""
    if node.finer >= 0 or [c.coefficient for c in node.columns] != [*range(node.Z.shape[1])]:
        return None
    found = np.eye(len(node.columns))
    for a, b in itertools.combinations(node.columns, 2):
        both = (a.z != 0) & (b.z != 0)
        same = both.any() and ((a.level == b.level) & np.isclose(a.z, b.z))[both].all()
        found[b.coefficient, a.coefficient] = same and a.trait < b.trait
    return found


def _residual(data: Tree, values: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """A correlation matters to the information only as far as its traits are recorded together."""
    seen = 1.0 * (data["weights"] > 0).reshape(-1, data["family"].width)
    seen /= np.linalg.norm(seen, axis=0)
    overlap = seen.T @ seen
    return overlap, np.linalg.cholesky(
        overlap * np.asarray(data["family"].residual.covariance(values))
    )


def _problem(data: Tree, built: Sequence[Built]) -> tuple[Problem, np.ndarray]:
    """The pilot fit's problem, and the matrix that takes its coefficients to the model's."""
    family, rows, prior = data["family"], rows_of(data), data["beta_prior"]
    X, offset, first = rows.X, offset_of(data), int(family.has_location)
    if "beta" in data["known"]:
        X, offset = X[:, :0], offset + X @ data["known"]["beta"]
    X = np.column_stack([*[np.ones(len(X))] * first, X])
    axes = np.linalg.inv(triangle(X)) * math.sqrt(len(X))
    if "pattern" in data:
        units = family.units
    elif family.precision_weights:
        units = np.array([float(misfit_of(data)) or float(data["known"]["sigma"])])
    else:
        units = np.array([family.unit(data)])
    # A faint ridge keeps a flat prior's equations solvable under separation.
    X, pull = X @ axes, np.zeros(len(axes))
    precision = np.diag(np.resize(1e-8 / units**2, len(X)) @ X**2 / len(X))
    if prior is not None:
        root = prior.inverse @ axes[first:]
        precision, pull = precision + root.T @ root, prior.inverse @ prior.mean @ root
    if first and data["cutpoint_prior"] is not None:
        precision[0, 0] += SPREAD**-2
    rows = rows.replace(X=X)
    return Problem(data["terms"], built, rows, offset, precision, pull, units), axes


def _with_markers(problem: Problem) -> Problem:
    """An effect for each record stands in for the genomic values."""
    from scipy import sparse

    rows, count = problem.rows, len(problem.rows.X)
    term = Term("marker", 1, Unrelated(count), (HalfT(problem.units[0]),), 1.0, np.ones((1, 1)))
    built = Built(as_arrays(term), sparse.eye_array(count), None, None)  # type: ignore[arg-type]
    rows = Rows(rows.X, (*rows.levels, np.arange(count)), (*rows.Z, np.ones((count, 1))))
    return problem._replace(
        terms=[*problem.terms, built.term], built=[*problem.built, built], rows=rows
    )


def _scales(data: Tree, found: Pilot) -> tuple[Space, np.ndarray, np.ndarray, dict[str, Any]]:
    """The variances' space with `Softened` sds, their origin and scale, and their pilot or known values."""
    origin, scale, supports, values = found.free.copy(), found.sds.copy(), [], dict(data["known"])
    for (name, support), place in zip(
        found.space.items(), found.space.slices().values(), strict=True
    ):
        if isinstance(support, Positive) and name != "gaps":
            values[name] = np.exp(origin[place]).reshape(support.shape)
            if name == "sd_marker":
                prior = data["marker_prior"]
                share = 1 if prior.pi is None else prior.pi[0] / prior.pi.sum()
                values[name] /= np.sqrt(prior.spread * share)
            support = Softened(support.shape, values[name] / _SOFT_SHARE)
            origin[place], scale[place] = 4, (scale[place] / _SOFT_SLOPE).clip(0, 2)
        elif name == "partial_residual":
            values[name] = np.tanh(origin[place] / 2).reshape(support.shape)
        supports.append(support)
    return found.space.replace(supports=tuple(supports)), origin, scale, values
