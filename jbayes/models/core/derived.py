"""What is reported beside the parameters: variances, heritabilities and missing responses."""

import jax.numpy as jnp

from jbayes.models.core import density
from jbayes.models.core.records import COVARIATES, OUTCOMES, take, with_records
from jbayes.models.families.times import Weibull
from jbayes.models.predictor.terms import Term, complete, contribution, random_terms
from jbayes.numerics.records import Array, Record, Tree, Values, static

CANDIDATES, GENOMIC = "candidates", "genomic"
# The sum of an animal's genetic effects, and the entry of `data` that says how to form it.
TOTAL, SUMMED = "breeding_value", "summed"
HELD_OUT = ("held_out_prediction", "held_out_density")


class Sum(Record):
    """The total breeding value in one draw.

    For each genetic part it holds the quantity's name, each animal's position in that quantity, and
    with genetic groups the pair (Q, the positions of their effects in β).
    """

    names: tuple[str, ...] = static()
    places: tuple[Array, ...]
    groups: tuple[Tree, ...]
    width: int = static()

    def of(self, p: Values, beta: Array) -> Array:
        total: Array = 0.0
        for name, places, groups in zip(self.names, self.places, self.groups, strict=True):
            own = p[name][places].reshape(len(places), -1)
            if groups is not None:
                own += groups[0] @ jnp.where(groups[1] < 0, 0, beta[groups[1].clip(0)])
            total += jnp.pad(own, ((0, 0), (0, self.width - own.shape[1])))
        return total if self.width > 1 else total[:, 0]


def breeding_values(p: Values, beta: Array, data: Tree) -> dict[str, Array]:
    """The sum and the candidates' values, where they are wanted. `p` has any genomic values."""
    found = {TOTAL: data[SUMMED].of(p, beta)} if SUMMED in data else {}
    if CANDIDATES in data:
        names = [GENOMIC] * ("panel" in data) + [term.u for term in data["terms"] if term.multiple]
        found[CANDIDATES] = (found[TOTAL] if found else p[names[0]])[data[CANDIDATES]]
    return found


def is_wanted(data: Tree) -> bool:
    forecasts = density.count_unseen(data) and not density.draws_unseen(data)
    breeds = CANDIDATES in data or SUMMED in data
    return bool(has_variances(data) or forecasts or breeds or len(data.get("slopes", ())))


def has_variances(data: Tree) -> bool:
    unknown = set(density.scale_supports(data)) - {"cutpoints", "nu"}
    return bool(unknown) or "panel" in data


def derived(p: Values, data: Tree) -> Values:
    if "panel" not in data:
        return given_markers(p, data, 0.0, None)
    of_records = density.genomic_values(p, data)
    individuals = density.of_individuals(of_records[None], p["effect"][:, None], data)[0]
    return given_markers(p, data, of_records, individuals)


def given_markers(p: Values, data: Tree, of_records: Array, individuals: Array) -> dict[str, Array]:
    """`derived`, from the genomic values of the records and of all individuals."""
    beta, p, family = p.get("beta", jnp.zeros(0)), complete(p, data), data["family"]
    if "held_out" in data:
        return held_out(family, p, density.linear_predictor(p, data, of_records), data)
    found = variance_components(p, data, of_records) if has_variances(data) else {}
    if "panel" in data:
        found |= {GENOMIC: individuals} | (
            {"included": 1.0 * (p["effect"] != 0)} if "pi" in p else {}
        )
    found |= breeding_values(p | found, beta, data)
    if len(data.get("slopes", ())):
        found["log_hazard_ratio"] = -beta[data["slopes"]] / p.get("sigma", 1.0)
    if density.count_unseen(data) and not density.draws_unseen(data):
        found[family.missing] = family.forecast(p, *density.unseen(p, data, individuals))
    return found


def held_out(family: Tree, p: Values, eta: Array, data: Tree) -> dict[str, Array]:
    """For a fold of cross-validation, whose records have the weight 0 in `data`.

    "lost" marks for each term the rows whose group has no record left. The density integrates those
    effects out, since draws from their prior would seldom come near a precise record.
    """
    index, weights = data["held_out"]
    each = {n: x for n, x in data.items() if n in (*COVARIATES, *OUTCOMES) and n != "weights"}
    each |= {"weights": weights} if family.precision_weights else {}
    own, eta, variance = with_records(data, take(each, index)), eta[index], 0.0
    forecast = family.forecast(p, eta, own)
    if "lost" not in data:
        log_density = family.log_likelihood(p, eta, own)
    else:
        rows = own["rows"]
        for term, lost, level, Z in zip(
            data["terms"], data["lost"], rows.levels, rows.Z, strict=False
        ):
            eta -= lost * contribution(term.effects(p), level, Z)
            variance += lost * term.prior_variance(p, Z)
        log_density = family.log_likelihood_over(p, eta, variance, own)
    return dict(zip(HELD_OUT, (forecast, jnp.exp(log_density)), strict=True))


def variance_components(p: Values, data: Tree, genomic: Array) -> dict[str, Array]:
    family, terms = data["family"], random_terms(data)
    found, shares = dict(family.reported(p, data)), {term.name: term.variance(p) for term in terms}
    for term in terms:
        found |= term.reported(p)
        if isinstance(family, Weibull) and family.has_sigma and term.width == 1:
            found[f"frailty_sd_{term.name}"] = p[term.sd] / p["sigma"]
    if "panel" in data:
        repeats = family.counted(jnp.ones_like(genomic), data)
        gaps = genomic - repeats @ genomic / repeats.sum()
        found["var_genomic"] = shares[GENOMIC] = repeats @ gaps**2 / repeats.sum()
    for label, genetic in heritabilities(data).items():
        phenotypic = sum(shares.values()) + family.residual_variance(p, data)
        name, multiple = (GENOMIC, 1) if genetic is None else (genetic.name, genetic.multiple)
        if genetic is not None and genetic.roles:
            own = jnp.diagonal(genetic.covariance(p) * genetic.leverage)
            found |= {
                f"h2_{role}": own[c] / phenotypic for c, role in enumerate(genetic.roles) if c
            }
            found[label] = own[0] / phenotypic
            continue
        found[label] = multiple * shares[name] / phenotypic
        if multiple == 1 and f"{name}_pe" in shares:
            lasting = shares[name] + shares[f"{name}_pe"]
            found[label.replace("h2", "repeatability", 1)] = lasting / phenotypic
    for label, (multiple, names, pe) in total_heritabilities(data).items():
        additive = sum(shares[name] for name in names)
        found[label] = multiple * additive / phenotypic
        if multiple == 1 and pe in shares:
            found[label.replace("h2", "repeatability", 1)] = (additive + shares[pe]) / phenotypic
    return found


def total_heritabilities(data: Tree) -> dict[str, tuple[int, list[str], str]]:
    """For each summed h²: its multiple, the parts, and its permanent-environment term."""
    terms = [term for term in data["terms"] if term.multiple and not term.roles]
    if "panel" in data and SUMMED in data:
        summed = [term for term in terms if term.u in data[SUMMED].names]
        if summed and GENOMIC in data[SUMMED].names:
            pe = f"{summed[0].kernel_of or summed[0].name}_pe"
            return {"h2": (1, [*(term.name for term in summed), GENOMIC], pe)}
    found = {}
    for column in dict.fromkeys(term.kernel_of for term in terms if term.kernel_of):
        if len(own := [term for term in terms if term.kernel_of == column]) > 1:
            label = "h2" if len(own) == len(heritabilities(data)) else f"h2_{column}"
            found[label] = own[0].multiple, [term.name for term in own], f"{column}_pe"
    return found


def heritabilities(data: Tree) -> dict[str, Term | None]:
    """The genetic term behind each h², by its label; None for the markers."""
    genetic: dict[str, Term | None] = {term.name: term for term in data["terms"] if term.multiple}
    genetic |= {GENOMIC: None} if "panel" in data else {}
    return {"h2" if len(genetic) == 1 else f"h2_{name}": term for name, term in genetic.items()}
