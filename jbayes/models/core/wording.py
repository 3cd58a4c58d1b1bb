"""A model in words: its title, priors and remarks, and the labels of its quantities."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.inputs.formulas import INTERCEPT
from jbayes.inputs.kernels import Cells
from jbayes.model.wishart import matrix_words
from jbayes.models.builtin import row_labels
from jbayes.models.core import density, derived
from jbayes.models.core.priors import FlatScale
from jbayes.models.core.specification import Specification
from jbayes.models.families.continuous import Normal
from jbayes.models.predictor.covariances import Covariance
from jbayes.models.predictor.term_priors import Built
from jbayes.models.predictor.terms import Term, fixed_term, random_terms
from jbayes.numerics.records import Tree

if TYPE_CHECKING:
    from jbayes.models.predictor.grouping import Grouping


def kind(spec: Specification) -> str:
    family = spec.family
    name = "Linear" if type(family) is Normal else family.title
    link = f" with a {family.link} link" * (family.scale == f"the {family.link} link")
    return f"{name} {'mixed model' if spec.groupings else 'regression'}{link}"


def labels(spec: Specification, built: Sequence[Built], data: Tree) -> tuple[dict, dict]:
    has_beta = spec.options.mean is None and bool(spec.labels)
    dims: dict[str, list[str]] = {"beta": ["term"]} if has_beta else {}
    coords: dict[str, Any] = {"term": spec.labels} if has_beta else {}
    for grouping, (term, _, centred, *_) in zip(spec.groupings, built, strict=False):
        name, level = term.name, f"{term.name}_level"
        coords[level], dims[term.u] = grouping.ids, [level]
        if term.width == 1:
            continue
        dims |= {term.u: [level, f"{name}_slope"], f"var_{name}": [f"{name}_slope"]}
        for prefix, names in {term.prefix: centred.labels, "": grouping.effect.labels}.items():
            slope, pair = f"{prefix}{name}_slope", f"{prefix}{name}_pair"
            coords[slope], dims[f"{prefix}sd_{name}"] = names, [slope]
            if term.width > 2:
                below = zip(*np.tril_indices(term.width, -1), strict=True)
                coords[pair] = [f"{names[column]} & {names[row]}" for row, column in below]
        if term.width > 2:
            dims |= {term.partial: [f"{term.prefix}{name}_pair"], f"corr_{name}": [f"{name}_pair"]}
            dims |= {f"cov_{name}": [f"{name}_pair"]} if term.roles else {}
    if "categories" in data:
        names = spec.response.category_labels()
        coords["cutpoint"] = [f"{low}|{high}" for low, high in itertools.pairwise(names)]
        dims["cutpoints"] = ["cutpoint"]
    if "strata" in data:
        coords["residual_level"] = [str(level) for level in spec.response.strata]
        dims |= {
            name: ["residual_level"]
            for name in ("sigma", "var_residual")[: 1 + (type(spec.family) is Normal)]
        }
    if len(data.get("slopes", ())):
        dims["log_hazard_ratio"] = ["slope"]
        coords["slope"] = [spec.labels[column] for column in data["slopes"]]
    if density.count_unseen(data):
        dims[spec.family.missing] = ["missing_row"]
        coords["missing_row"] = row_labels(spec.design, np.isnan(spec.design.y))
    return dims, coords


def priors(spec: Specification, built: Sequence[Built], data: Tree, beta: dict) -> dict[str, str]:
    """`beta` is its prior in words."""
    shown = data["known"].keys() - {"sigma"} if spec.options.residual_variance else data["known"]
    shown = set(shown) - {term.sd for term in data["terms"] if term.width > 1}
    found = {
        name: f"known, {np.round(value, 10)}"
        for name, value in data["known"].items()
        if np.size(value) and name in shown
    }
    found |= beta
    if "cutpoint_prior" in data:
        prior = data["cutpoint_prior"]
        name = "cutpoints" + " − mean X beta" * bool(prior and prior.at.any())
        found[name] = "flat" if prior is None else f"{prior.law.laws()[0]}, in order"
    for each, term in zip(built, random_terms(data), strict=False):
        found |= of_covariance(term, each.columns.labels, data["known"], term.prefix)
    found |= {} if data["sigma_prior"] is None else {"sigma": str(data["sigma_prior"])}
    if "nu_prior" in data:
        found["nu − 1"] = "Gamma(shape {:.6g}, rate {:.6g})".format(*data["nu_prior"])
    return found


def of_covariance(
    term: Covariance, labels: Sequence[str], known: Tree, prefix: str = ""
) -> dict[str, str]:
    """The priors of a covariance matrix, in words. `labels` are those of its unknown sds."""
    matrix = f"{prefix}covariance of {term.name}"
    if term.wishart is not None:
        return {matrix: str(term.wishart)}
    if term.width > 1 and term.sd in known:
        return {matrix: f"known, {matrix_words(term.covariance(known))}"}
    found = {
        term.sd if label == INTERCEPT and term.width == 1 else f"{term.sd}[{label}]": str(prior)
        for label, prior in zip(labels, term.priors, strict=False)
    }
    if term.width > 1:
        law = f"LKJ({term.lkj:g})" if term.has_free_correlations else "held at 0"
        found[f"{prefix}corr_{term.name}"] = law
    return found


def flat_terms(spec: Specification, data: Tree) -> list[str]:
    """The entries of beta whose prior is flat."""
    term = fixed_term(data)
    flat = (
        term.spread is None if term else data["beta_prior"] is None and "beta" not in data["known"]
    )
    return spec.labels * flat


def normalized(spec: Specification, data: Tree) -> bool | str:
    """True, or the name of the improper part of the prior. Models that share it have Bayes factors."""
    names = flat_terms(spec, data) + ["sigma"] * isinstance(data["sigma_prior"], FlatScale)
    names += ["cutpoints"] * (data.get("cutpoint_prior", "") is None)
    return (
        f"flat prior on {', '.join(names)}, on the scale of {spec.family.scale}" if names else True
    )


def remarks(spec: Specification, data: Tree) -> list[str]:
    family, terms, columns = spec.family, random_terms(data), spec.response.columns
    found = [*spec.response.event_counts(data), *spec.design.remarks, *family.remarks(data)]
    for grouping in spec.groupings:
        if grouping.relatives and (genotyped := grouping.relatives.genotyped):
            found.append(f"Single step for {grouping.name}: {genotyped.words}")
    if "weights" in columns:
        meaning = "divides the residual variance" if family.precision_weights else "counts records"
        found.append(f"The weight {columns['weights']} {meaning}.")
    if "residual_variance" in columns:
        found.append(f"Each residual variance is known, as {columns['residual_variance']}.")
    for label, term in derived.heritabilities(data).items():
        residual, scale = family.residual_words(data)
        total = " + ".join([*["var_genomic"] * ("panel" in data), *map(_share, terms), residual])
        if term is not None and term.roles:
            found.append(
                f"{label} = var_{term.name}[{term.roles[0]}] / ({total})"
                + f", on {scale}" * bool(scale)
                + "".join(f"; h2_{role} is the share of {role}" for role in term.roles[1:])
            )
            continue
        share = (
            "var_genomic"
            if term is None
            else f"{term.multiple} × " * (term.multiple > 1) + _share(term)
        )
        found.append(f"{label} = {share} / ({total})" + f", on {scale}" * bool(scale))
    for label, (_, names, _) in derived.total_heritabilities(data).items():
        found.append(f"{label} = {' + '.join(f'h2_{name}' for name in names)}")
    genetic = {g.effect.group: g.name for g in spec.groupings if g.relatives}
    for grouping, term in zip(spec.groupings, terms, strict=True):
        for each in grouping.roles or [grouping]:
            beside = [g for g in spec.groupings if g.effect.group == each.effect.group]
            alone = all(g is grouping or g.effect is grouping.effect for g in beside)
            alone &= not beside or beside[0] is grouping
            repeated = np.bincount(each.level[~np.isnan(spec.design.y)]).max() > 1
            if term.multiple == 1 and term.priors and alone and repeated:
                found.append(
                    f"Some levels of {each.name} have several records, and their permanent "
                    f"environment counts as genetic. A second (1 | {each.kernel_of or each.name}) "
                    "separates it."
                )
        other = genetic.get(grouping.effect.group)
        if other and not grouping.relatives and not grouping.name.endswith("_pe"):
            found.append(f"{grouping.name} is not genetic; the pedigree applies to {other} alone.")
        found += _on_interaction(grouping, [group[0] for group in genetic if len(group) == 1])
    return found


def _on_interaction(grouping: "Grouping", related: list[str]) -> list[str]:
    """`related` are the columns whose own effects have relatives."""
    if isinstance(cells := grouping.relatives, Cells):
        parts = (
            f"{'the relationships' if x else 'the identity'} of {c}"
            for c, x in cells.factors.items()
        )
        return [f"{grouping.name} has the covariance of {' × '.join(parts)}, and is not additive."]
    group = grouping.effect.group
    if grouping.relatives or len(group) == 1 or not set(group) & set(related):
        return []
    other = next((column for column in group if column not in related), group[-1])
    return [
        f"The levels of {grouping.name} are unrelated. For genotype by environment, give "
        f"{other} a jb.Kernel() in genetic=."
    ]


def _share(term: Term) -> str:
    """A term's part of the phenotypic variance."""
    if term.shares is not None:
        return f"variance of {term.u} among the records"
    if term.roles:
        below = zip(*np.tril_indices(term.width, -1), strict=True)
        pairs = [(2 * term.leverage[a, b], term.roles[b], term.roles[a]) for a, b in below]
        parts = [f"var_{term.name}[{role}]" for role in term.roles]
        return " + ".join(
            parts + [f"{share:.3g} × cov({a}, {b})" for share, a, b in pairs if share]
        )
    if term.width > 1:
        return f"mean variance from {term.name}"
    unit = float(term.leverage[0, 0])
    return f"{unit:.4g} × " * (abs(unit - 1) > 1e-9) + f"var_{term.name}"
