"""What a model of several traits reports beside its parameters, and its labels and priors in words."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbayes.inputs.formulas import INTERCEPT
from jbayes.models.core import derived as of_one_trait
from jbayes.models.core import wording
from jbayes.models.predictor.terms import complete, random_terms
from jbayes.models.traits.parts import RESIDUAL
from jbayes.models.traits.stacking import Stack
from jbayes.models.traits.terms import matrices
from jbayes.numerics.records import Array, Tree, Values

_RATIOS = ("h2", "repeatability")


def derived(p: Values, data: Tree) -> Values:
    family, terms = data["family"], random_terms(data)
    found = of_one_trait.breeding_values(p, p.get("beta"), data)
    if len(family.gaps):
        ordinal = (each for each in family.thresholds if len(each.categories) > 2)
        found["cutpoints"] = jnp.concatenate([each.cutpoints(p)[1:] for each in ordinal])
    if not (family.residual.supports() or any(term.priors for term in terms)):
        return found
    ratios, p = ratios_of_traits(p, data), complete(p, data)
    for term in terms:
        found |= term.reported(p)
    found |= matrices(RESIDUAL, family.residual.covariance(p), family.residual.linked)
    return found | {name: jnp.stack(list(own.values())) for name, own in ratios.items()}


def ratios_of_traits(p: Values, data: Tree) -> dict[str, dict[int, Array]]:
    """Heritabilities and repeatabilities, each by trait. They are those of the trait's own model."""
    found: dict[str, dict[int, Array]] = {}
    for share in data["traits"]:
        own = {"family": share.family, "terms": share.terms}
        for name, x in of_one_trait.variance_components(share.values(p, data), own, 0.0).items():
            if name.startswith(_RATIOS):
                found.setdefault(name, {})[share.trait] = x
    return found


def labels(stack: Stack, data: Tree, ratios: dict[str, list[int]]) -> tuple[dict, dict]:
    """`ratios` has the traits of each heritability. Some dims may be of quantities that are absent."""
    names = [trait.name for trait in stack.reading.traits]
    dims: dict[str, list[str]] = {"beta": ["term"], "gaps": ["cutpoint"], "cutpoints": ["cutpoint"]}
    coords: dict[str, Any] = {"term": [], "cutpoint": []}

    def axis(own: list[str], name: str) -> str:
        coords[name := "trait" if own == names else name] = own
        return name

    def square(name: str, own: list[str], centred: list[str], prefix: str) -> str:
        along = axis(own, f"{name}_trait" if set(own) <= set(names) else f"{name}_coefficient")
        coords[f"other_{along}"] = own
        coords[pair := f"{prefix}{name}_pair"] = [
            f"{centred[b]} & {centred[a]}"
            for a, b in zip(*np.tril_indices(len(own), -1), strict=True)
        ]
        dims.update({f"{kind}_{name}": [along] for kind in ("sd", "var")})
        dims.update({f"{kind}_{name}": [along, f"other_{along}"] for kind in ("cov", "corr")})
        dims.update({f"{prefix}partial_{name}": [pair]} if len(own) > 2 else {})
        dims.update({f"{prefix}sd_{name}": [axis(centred, prefix + along)]} if prefix else {})
        return along

    for name, part in zip(names, stack.parts, strict=True):
        own = [INTERCEPT] * part.spec.family.has_location + part.spec.labels
        coords["term"] += [f"{name}: {label}" for label in own]
        coords["cutpoint"] += [f"{name}: {label}" for label in part.coords.get("cutpoint", ())[1:]]
    for (name, grouping), built in zip(stack.reading.groupings.items(), stack.built, strict=False):
        term, level = built.term, f"{name}_level"
        coords[level], dims[term.u] = grouping.ids, [level]
        if term.width > 1:
            dims[term.u].append(
                square(name, stack.joints[name].labels, built.columns.labels, term.prefix)
            )
    square(RESIDUAL, names, names, "")
    dims["sigma"] = [
        axis(list(itertools.compress(names, data["family"].residual.normal)), "normal_trait")
    ]
    for name, traits in ratios.items():
        dims[name] = [axis([names[t] for t in traits], f"{name}_trait")]
    return dims, coords


def priors(stack: Stack, data: Tree) -> dict[str, str]:
    found, residual = dict[str, str](), data["family"].residual
    names = [trait.name for trait in stack.reading.traits]
    for name, part in zip(names, stack.parts, strict=True):
        fixed = (n for n in part.priors if n.startswith(("beta", "cutpoints", "each level")))
        found |= {f"{name}: {quantity}": part.priors[quantity] for quantity in fixed}
    for built, term in zip(stack.built, random_terms(data), strict=False):
        found |= wording.of_covariance(term, built.columns.labels, data["known"], term.prefix)
    normal = list(itertools.compress(names, residual.normal))
    return found | wording.of_covariance(residual, normal, data["known"])


def remarks(stack: Stack) -> list[str]:
    traits, found = stack.reading.traits, []
    for trait, part in zip(traits, stack.parts, strict=True):
        kind = "normal" if part.spec.family.has_sigma else "threshold"
        found.append(f"{trait.spec.formula} ({kind}, {len(trait.records):,} records)")
        found += [f"  {remark}" for remark in part.remarks]
        found += [
            "  Its first cut-point is 0, and it has an intercept."
        ] * part.spec.family.has_location
    for name, linked in stack.links.items():
        own = stack.joints[name].labels
        found += [
            f"{own[a]} and {own[b]} share no {'record' if name == RESIDUAL else name}, so their "
            f"{name} correlation is not estimated, and is shown as 0."
            for a, b in zip(*np.nonzero(np.triu(linked == 0)), strict=True)
        ]
    return found
