"""Under default priors, units, origins, labels and the order of rows change nothing but the units.

Each model is built on a table and on a recoded copy. At parameters that mean the same in both, the
two log densities may differ only by a constant.
"""

import jax
import numpy as np
import pandas as pd
import pytest
from breeding import herd

import jbayes as jb
from jbayes import models

RNG, ROWS = np.random.default_rng(1), 60
TABLE = pd.DataFrame(
    {
        "x": RNG.lognormal(size=ROWS),
        "z": RNG.normal(size=ROWS),
        "f": RNG.choice(list("abc"), ROWS, p=[0.6, 0.3, 0.1]),
        "g": np.arange(ROWS) % 8,
        "id": np.arange(ROWS) + 1,
        "event": 1 * (RNG.random(ROWS) < 0.8),
        "years": RNG.uniform(1, 3, ROWS),
    }
)
TABLE["y"] = TABLE.x + RNG.normal(size=ROWS)
TABLE["time"], TABLE["won"], TABLE["count"] = np.exp(TABLE.y), TABLE.y > 1, RNG.poisson(TABLE.x)
TABLE["grade"], TABLE["w"] = np.digitize(TABLE.y, [0, 1, 2]), TABLE.years
GENOTYPES, PEDIGREE = RNG.binomial(2, 0.3, (ROWS, 80)), herd(ROWS)

UNIT, ORIGIN, X_UNIT, X_ORIGIN = 1000.0, -5e4, 0.01, 20.0
RECODED = TABLE.assign(
    x=X_UNIT * TABLE.x + X_ORIGIN,
    f=TABLE.f.map({"a": "r", "b": "q", "c": "p"}),
    g=7 - TABLE.g,
    grade=10 * TABLE.grade + 5,
    y=UNIT * TABLE.y + ORIGIN,
    time=UNIT * TABLE.time,
    years=UNIT * TABLE.years,
).sample(frac=1, random_state=1)


def limit(table, value):
    return value if table is TABLE else UNIT * value + ORIGIN


def genotypes(table):
    """The recoded ones count the other allele."""
    return GENOTYPES if table is TABLE else 2 - GENOTYPES


def gblup(table):
    counts = genotypes(table) * (1 if table is TABLE else 3)
    relatives = jb.Animal(matrix=counts @ counts.T / 80, ids=TABLE.id)
    return models.mixed("y ~ x + (1 | id)", table, genetic={"id": relatives})


def markers(prior):
    return lambda t: models.markers("y ~ x + (1 | g)", t, genotypes(t)[t.index], prior=prior)


# The response and options of each family, and what recoding does to its X beta.
FAMILIES = {
    "normal": ("y", {"weights": "w", "residual_by": "event"}, ()),
    "t": ("y", {"weights": "w"}, ()),
    "binomial": ("won", {"link": "probit"}, (1, 0)),
    "poisson": ("count", {"exposure": "years"}, (1, -np.log(UNIT))),
    "negative_binomial": ("count", {"exposure": "years"}, (1, -np.log(UNIT))),
    "ordinal": ("grade", {}, (1, 0)),
    "weibull": ("time", {"event": ("event", 1)}, (1, np.log(UNIT))),
    "exponential": ("time", {"event": ("event", 1)}, (1, np.log(UNIT))),
}


def grouped(family):
    response, options, _ = FAMILIES[family]
    return lambda t: models.mixed(f"{response} ~ x + f + (1 | g)", t, family=family, **options)


BUILD = {
    "linear": lambda t: models.linear("y ~ x * f", t),
    "t errors": lambda t: models.linear("y ~ x + f", t, errors="t"),
    "censored": lambda t: models.linear("y ~ x + f", t, censored=(limit(t, 0), None)),
    "truncated": lambda t: models.linear("y ~ x + f", t, truncated=(limit(t, -9), None)),
    **{
        link: lambda t, link=link: models.glm("won ~ x * f", t, link=link)
        for link in ("logit", "probit", "cloglog")
    },
    "poisson": lambda t: models.glm("count ~ x + f", t, "poisson", exposure="years"),
    "weibull": lambda t: models.survival("time ~ x + f", t, event=("event", 1)),
    "exponential": lambda t: models.survival("time ~ x", t, "exponential", event=("event", 1)),
    "intercepts": lambda t: models.mixed("y ~ x + f + (1 | g)", t),
    "animal": lambda t: models.mixed("y ~ x + (1 | id)", t, genetic={"id": jb.Animal(PEDIGREE)}),
    **{prior: markers(prior) for prior in ("ridge", "bayes_a", "lasso")},
    **{f"{name} groups": grouped(name) for name in FAMILIES},
    "censored groups": lambda t: models.mixed("y ~ x + (1 | g)", t, censored=(limit(t, 0), None)),
    "threshold markers": lambda t: models.markers(
        "won ~ x", t, genotypes(t)[t.index], prior="ridge", family="binomial"
    ),
}
# What recoding does to X beta, as a factor and a shift, where that is not as for y.
ON_THE_LINK = dict.fromkeys(["logit", "probit", "cloglog"], (1, 0))
ON_THE_LINK |= dict.fromkeys(["weibull", "exponential"], (1, np.log(UNIT)))
ON_THE_LINK["poisson"] = 1, -np.log(UNIT)
ON_THE_LINK |= {f"{name} groups": case[2] for name, case in FAMILIES.items()}
ON_THE_LINK["threshold markers"] = 1, 0


def translated(p, model, other, factor=UNIT, shift=ORIGIN):
    beta = np.r_[[0] * ("cutpoints" in p), p["beta"]]
    predictor = (factor * model.design.X @ beta + shift)[RECODED.index]
    q = {name: value * (1 if name == "nu" else factor) for name, value in p.items()}
    q["beta"] = np.linalg.lstsq(other.design.X, predictor)[0]
    if "cutpoints" in p:
        q |= {"cutpoints": p["cutpoints"] - q["beta"][0], "beta": q["beta"][1:]}
    q |= {"u_g": q["u_g"][::-1]} if "u_g" in q else {}
    return q | ({"effect": -q["effect"]} if "effect" in q else {})


def differences(model, other, translate):
    points = np.random.default_rng(2).normal(0, 0.3, (4, model.size))
    constrain = jax.jit(model.constrain)
    one, another = (jax.jit(lambda p, m=m: m.log_density(p, m.data)) for m in (model, other))
    values = [jax.tree.map(np.asarray, constrain(point)) for point in points]
    return np.array([one(p) - another(translate(p)) for p in values])


@pytest.mark.parametrize("name", BUILD)
@pytest.mark.slow
def test_the_posterior_is_the_same(name):
    model, other = BUILD[name](TABLE), BUILD[name](RECODED)
    change = ON_THE_LINK.get(name, ())
    assert np.ptp(differences(model, other, lambda p: translated(p, model, other, *change))) < 1e-6


@pytest.mark.parametrize("prior", ["bayes_b", "bayes_c"])
def test_so_are_the_priors_of_the_models_that_have_no_density(prior):
    def drawn(table):
        options = {"prior": prior, "beta_prior": (0, 1)}
        model = models.markers("y ~ 1", table, genotypes(table)[table.index], **options)
        return jax.jit(model.sample_prior)(jax.random.key(1), model.data)

    p, q = drawn(TABLE), drawn(RECODED)
    for name in "sd_marker", "sigma", "effect":
        np.testing.assert_allclose(q[name], UNIT * p[name])


def reversed_partials(partial):
    """Of three variables in the opposite order."""
    a, b, c = partial
    third = a * b + c * np.sqrt((1 - a * a) * (1 - b * b))
    return np.array([third, b, (a - third * b) / np.sqrt((1 - third**2) * (1 - b * b))])


@pytest.mark.parametrize(
    ("term", "units"),
    [
        ("x", [1, X_UNIT]),
        ("x + I(x**2)", [1, X_UNIT, X_UNIT**2]),
        ("x * z", [1, X_UNIT, 1, X_UNIT]),
        ("f", None),
    ],
)
def test_so_is_that_of_random_slopes(term, units):
    model, other = (models.mixed(f"y ~ x + ({term} | g)", t) for t in (TABLE, RECODED))
    Z, recoded = (models.linear(f"y ~ {term}", t).design.X for t in (TABLE, RECODED))
    lengths = np.linalg.norm(recoded, axis=0)
    turn = np.linalg.lstsq(recoded / lengths, Z[RECODED.index])[0] / lengths[:, None]
    shape = "centred_corr_g" if term == "x" else "centred_partial_g"

    def translate(p):
        q = translated(p, model, other) | {shape: p[shape]}
        q["u_g"], sd = q["u_g"] @ turn.T, q["centred_sd_g"]
        if units:
            return q | {"centred_sd_g": sd / units}
        return q | {"centred_sd_g": sd[::-1], shape: reversed_partials(p[shape])}

    def volume(partial):
        """LKJ(1) is flat in the correlations, and this is the Jacobian of the partial ones."""
        return np.log(1 - partial[:2] ** 2).sum() / 2

    found = differences(model, other, translate)
    if not units:
        points = np.random.default_rng(2).normal(0, 0.3, (4, model.size))
        partials = [np.asarray(model.constrain(point)[shape]) for point in points]
        found -= [volume(x) - volume(reversed_partials(x)) for x in partials]
    assert np.ptp(found) < 1e-4


def test_a_relationship_matrix_may_count_either_allele_in_any_unit():
    """Coding moves all effects alike, which the intercept takes up, so the evidence is the same."""
    pair = gblup(TABLE), gblup(RECODED)
    theta = np.random.default_rng(1).normal(0, 0.5, (2, 5))
    moved = theta + np.log([[UNIT / 3], [UNIT]])
    one, other = (m.integrated().log_density(x) for m, x in zip(pair, (theta, moved), strict=True))
    assert np.ptp(one - other) < 1e-6


@pytest.mark.parametrize("killed", [[0, 2, 9, 17, 20], [0, 0, 0, 20, 20], [0, 0, 7, 20, 20]])
def test_a_dose_may_have_any_unit_and_origin(killed):
    dose, killed = np.array([0.0, 3, 4, 5, 7]), np.array(killed)
    model = models.dose_response(dose, killed, 20)
    other = models.dose_response(UNIT * dose[::-1] + ORIGIN, killed[::-1], 20)

    def translate(p):
        return p | {"mu": UNIT * p["mu"] + ORIGIN, "sigma": UNIT * p["sigma"]}

    assert np.ptp(differences(model, other, translate)) < 1e-6
