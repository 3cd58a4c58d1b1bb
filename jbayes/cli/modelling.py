"""From the options of `jbayes fit` to a model."""

import argparse
from pathlib import Path
from typing import Any

import jbayes as jb
from jbayes.cli import files, genetics, values
from jbayes.cli.arguments import BY_TRAIT, COLUMNS, PRIORS, names
from jbayes.errors import InputError, known_names, listing
from jbayes.inputs.columns import clean_name
from jbayes.models.families.response import FAMILIES

_AS_GIVEN = (*COLUMNS, "nu", "unknown_groups", "lkj", "missing")
_NEEDS = [
    *((name, "genotypes") for name in ("id", "marker_prior", "single_step", "gblup")),
    *((name, "pedigree") for name in ("groups", "single_step")),
    *((name, "single_step") for name in ("blending", "tuning")),
    ("missing_genotype", "genotypes"),
    ("folds_by", "cross_validate"),
]


def model(options: argparse.Namespace, table: Any, candidates: Any = None) -> Any:
    given, formulas, markers = vars(options), options.formula, genetics.has_markers(options)
    for name, needed in _NEEDS:
        if given[name] is not None and not given[needed]:
            raise InputError(f"--{name} goes with --{needed}.".replace("_", "-"))
    if options.marker_prior and not markers:
        raise InputError("--marker-prior is for a regression on the markers; leave it out.")
    if len(formulas) > 1 and markers:
        raise InputError("Several traits take genotypes with --single-step or --gblup.")
    if len(formulas) > 1 and (
        options.marginal_means or options.contrasts or options.cross_validate
    ):
        raise InputError("Marginal means, contrasts and cross-validation take one formula.")
    settings, family = _settings(options), _family(options)
    settings |= {"candidates": candidates} if candidates else {}
    if len(joint := [text for text in options.prior if "=" not in text]) > 1:
        raise InputError(f"--prior takes one of {listing(joint)}, not several.")
    prior, (formula, *others) = joint_prior(joint[0] if joint else None, options.g), formulas
    if options.uncorrelated and not others:
        raise InputError("--uncorrelated is for several traits. For slopes, write (x || g).")
    terms = others or files.grouping_columns(options) or markers or "genetic" in settings
    if family in ("normal", "t") and not terms:
        return jb.models.linear(formula, table, prior=prior, errors=family, **settings)
    if prior is not None:
        raise InputError(
            f"{f'--prior {joint[0]}' if joint else '--g'} is for a linear regression. Give this "
            'model its priors by name, as in --prior "beta=normal(0,10)" or --prior beta=flat.'
        )
    if not markers:
        return jb.models.mixed(formulas if others else formula, table, family=family, **settings)
    settings |= {"family": family, "id": options.id, "prior": options.marker_prior or "bayes_c"}
    return jb.models.markers(formula, table, files.genotypes(options), **settings)


def joint_prior(name: str | None, g: float | None) -> Any:
    if name is not None and name not in PRIORS:
        raise InputError(f"--prior is NAME=LAW or one of {listing(PRIORS)}, not {name!r}.")
    if g is None:
        return None if name is None else PRIORS[name]()
    if name not in (None, "g"):
        raise InputError(f"--g goes with --prior g, not with {name}.")
    return jb.priors.G(g)


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    given = vars(options)
    found: dict[str, Any] = {name: given[name] for name in _AS_GIVEN} | {
        "priors": values.priors([text for text in options.prior if "=" in text]),
        "variances": {n: _variance(x, options) for n, x in map(values.named, options.variance)},
        "genetic": genetics.genetic(options),
        "correlated": dict.fromkeys(options.uncorrelated, False),
    }
    found |= {name: _by_trait(name, given[name], options.formula) for name in BY_TRAIT}
    for kind in "censored", "truncated":
        pair = given[f"{kind}_below"], given[f"{kind}_above"]
        found[kind] = None if pair == (None, None) else pair
    found = {name: x for name, x in found.items() if x not in (None, [], {})}
    return found | ({"event": _event(options.event)} if options.event else {})


def _family(options: argparse.Namespace) -> Any:
    known_names("--family", families := names(options.family), FAMILIES)
    if len(families) not in (1, len(options.formula)):
        raise InputError("--family takes one family, or one for each formula.")
    return families[0] if len(families) == 1 else families


def _by_trait(option: str, texts: list[str], formulas: list[str]) -> Any:
    """One value for all traits, or with several formulas TRAIT=VALUE for some."""
    read = names if option == "categories" else str
    if len(formulas) > 1 and (option == "categories" or any("=" in text for text in texts)):
        pairs = [(clean_name(trait), read(text)) for trait, text in map(values.named, texts)]
        if option == "drop":
            return {trait: [text for own, text in pairs if own == trait] for trait, _ in pairs}
        return dict(pairs)
    if option == "drop" or not texts:
        return texts
    if len(formulas) > 1 and len(texts) > 1:
        raise InputError(f"Say which trait each --{option} is for, as TRAIT=VALUE.")
    return read(texts[-1])


def _variance(text: str, options: argparse.Namespace) -> Any:
    return files.by_id(Path(text), options) if files.is_path(text) else values.matrix(text)


def _event(text: str) -> Any:
    if text.lower() == "none":
        return None
    column, given = values.named(text)
    return column, names(given) if "," in given else given
