"""Marginal means, predictions and cross-validation, against the same computed by hand."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from benchmarks.genomic import load
from breeding import reference
from conftest import by_default, ignoring_convergence, needs_reference
from scipy import special, stats

import jbayes as jb
from jbayes.cli import main
from jbayes.models import glm, linear, mixed, survival
from jbayes.models.core.survival import kaplan_meier

RNG, ROWS = np.random.default_rng(1), 90
TABLE = pd.DataFrame({"a": RNG.choice(list("pqr"), ROWS, p=[0.6, 0.25, 0.15])})
TABLE["b"] = np.where(RNG.random(ROWS) < np.where(TABLE.a == "p", 0.2, 0.6), "v", "u")
TABLE = TABLE.assign(x=RNG.lognormal(size=ROWS), g=np.arange(ROWS) % 9)
TABLE["y"] = (TABLE.a == "q") + 0.3 * TABLE.x + RNG.normal(size=9)[TABLE.g] + RNG.normal(size=ROWS)
TABLE["won"] = TABLE.y > 0.7


def made_up(model):
    """A fit of draws from no posterior, which serve as well for arithmetic."""
    shapes = {name: (4, 500, *support.shape) for name, support in model.params.items()}
    draws = {name: RNG.uniform(-1, 1, shape) for name, shape in shapes.items()}
    draws |= {name: 1.5 + draws[name] for name in draws if name.startswith(("sd_", "sigma"))}
    with ignoring_convergence():
        return jb.Fit.from_draws(draws, model=model)


@pytest.fixture(scope="module")
def fit():
    return made_up(glm("won ~ a * b + x + (1 | g)", TABLE))


def cell(fit, a, b, x):
    beta = dict(zip(fit.model.design.labels, np.moveaxis(fit.draws["beta"], -1, 0), strict=True))
    labels = "Intercept", f"a[T.{a}]", f"b[T.{b}]", f"a[T.{a}]:b[T.{b}]"
    return sum(beta.get(label, 0) for label in labels) + x * beta["x"]


def test_marginal_means_and_contrasts_on_unbalanced_data_with_an_interaction(fit):
    cells = np.stack([np.dstack([cell(fit, a, b, TABLE.x.mean()) for b in "uv"]) for a in "pqr"], 2)
    p, q, r = np.moveaxis(means := cells.mean(-1), -1, 0)
    rest = {"p - rest": {"p": 1, "q": -0.5, "r": -0.5}}
    pairs = [
        (fit.marginal_means("a"), means),
        (fit.marginal_means("a", scale="response"), special.expit(means)),
        (fit.marginal_means(["a", "b"]), cells.reshape(4, 500, 6)),
        (
            fit.marginal_means("x", at={"x": 3, "a": "r", "b": "v"}),
            cell(fit, "r", "v", 3)[..., None],
        ),
        (fit.contrasts("a"), np.dstack([q - p, r - p, r - q])),
        (fit.contrasts("a", "q"), np.dstack([p - q, r - q])),
        (fit.contrasts("a", rest), (p - q / 2 - r / 2)[..., None]),
        (fit.contrasts("b", by="a"), cells[..., 1] - cells[..., 0]),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(*found.draws.values(), expected, atol=1e-12)
    assert list(pairs[-1][0].summary().index) == [f"contrast[v - u | {a}]" for a in "pqr"]


def test_a_mean_over_an_empty_cell_is_refused():
    table = TABLE[(TABLE.a != "r") | (TABLE.b != "v")]
    fit = jb.exact(linear("y ~ a * b", table, drop=["a[T.r]:b[T.v]"])).sample(seed=1)
    with pytest.raises(jb.InputError, match="marginal mean of r cannot be estimated"):
        fit.marginal_means("a")
    found = fit.marginal_means("a", at={"a": ["p", "q"]}).summary()
    expected = table.groupby(["a", "b"]).y.mean().groupby("a").mean()[:2].to_numpy()
    assert (abs(found["mean"] - expected) < 4 * found.mcse).all()


def test_predictions_for_a_given_group_a_typical_one_and_the_population(fit):
    new, typical = {"a": ["q"], "b": ["v"], "x": [2.0]}, cell(fit, "q", "v", 2)[..., None]
    nodes, masses = special.roots_hermitenorm(80)
    population = (
        special.expit(typical + fit.draws["sd_g"][..., None] * nodes) @ masses / sum(masses)
    )
    given = fit.predict(new | {"g": [4]}, of="link").draws["link"]
    np.testing.assert_allclose(given, typical + fit.draws["u_g"][..., 4:5])
    for groups, expected in ("typical", special.expit(typical[..., 0])), ("population", population):
        found = fit.predict(new, of="mean", groups=groups).draws["mean"][..., 0]
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    records = fit.predict(pd.DataFrame(new).loc[[0] * 50], groups="population").draws["y"]
    assert records.mean() == pytest.approx(population.mean(), abs=4 * 0.5 / records.size**0.5)
    with pytest.raises(jb.InputError, match=r'lack the column g.*groups="population"'):
        fit.predict(new)


def test_what_is_printed_and_plotted_counts_the_random_effects(fit):
    assert "u_g[" not in str(fit) and "sd_g" in str(fit) and "u_g (9)" in str(fit)
    titles = [ax.get_title() for ax in fit.plot_density().axes]
    assert "sd_g" in titles and not any(title.startswith("u_g") for title in titles)
    labels = [label.get_text() for label in fit.plot_effects().axes[0].get_yticklabels()]
    assert len(labels) == 6 and "beta[x]" in labels
    x, curve = fit.plot_marginal("x", "a", at={"b": "u"}).axes[0].lines[1].get_data()
    assert curve[-1] == pytest.approx(np.median(special.expit(cell(fit, "q", "u", x[-1]))))
    plt.close("all")


def test_kaplan_meier_is_scipys():
    time, event = np.ceil(4 * TABLE.x.to_numpy()), TABLE.won.to_numpy()
    times, survivor = kaplan_meier(time, event, np.zeros(ROWS), np.ones(ROWS))
    expected = stats.ecdf(stats.CensoredData.right_censored(time, ~event)).sf
    np.testing.assert_allclose(survivor, expected.evaluate(times))
    model = survival("x ~ b + (1 | g)", TABLE, event=("won", True))
    assert len(model.plot_kaplan_meier(made_up(model), "b").axes[0].lines) == 4
    late = survival(
        "x ~ 1", TABLE.assign(x=TABLE.x + 2, entry=2), event=("won", True), entry="entry"
    )
    times, curve = made_up(late).plot_predictive().axes[0].lines[0].get_data()
    assert (curve[times <= 2] == 1).all() and (curve[times > 2] < 1).all()
    plt.close("all")


@pytest.mark.parametrize("by", by_default(["g"], ["g", None]))
def test_cross_validation_is_the_normal_law_of_each_fold_given_the_rest(by):
    # Against so small a residual, draws of a new group's effect would not do.
    known = {"g": 0.8, "residual": 1e-4 if by else 1}
    model = mixed("y ~ x + (1 | g)", TABLE, variances=known, beta_prior=(0, 2))
    result = jb.cross_validate(model, 3, by=by, target_ess=4000)
    X, found = np.column_stack([np.ones(ROWS), TABLE.x]), result.predictions
    V = (
        4 * X @ X.T
        + 0.8 * np.equal.outer(*[TABLE.g.to_numpy()] * 2)
        + known["residual"] * np.eye(ROWS)
    )
    assert (found.fold.groupby(TABLE.g).nunique() == 1).all() == bool(by)
    for out in (found.fold.to_numpy() == fold for fold in (1, 2, 3)):
        gain = np.linalg.solve(V[~out][:, ~out], V[~out][:, out]).T
        mean, variance = gain @ TABLE.y[~out], (V[out][:, out] - gain @ V[~out][:, out]).diagonal()
        assert (abs(found.predicted[out] - mean) < 4.5 * found.mcse[out]).all()
        expected = stats.norm.logpdf(TABLE.y[out], mean, variance**0.5)
        np.testing.assert_allclose(found.log_density[out], expected, rtol=0.05)
    assert result.correlation == pytest.approx(np.corrcoef(found.predicted, TABLE.y)[0, 1])
    assert result.elpd.value == pytest.approx(found.log_density.sum())


def test_folds_of_a_weighted_gblup_are_right_and_keep_sparse_equations():
    rng = np.random.default_rng(3)
    W, weights = rng.normal(size=(60, 80)), rng.uniform(0.5, 3, ROWS)
    K, line = W @ W.T / 80, np.arange(ROWS) % 60
    model = mixed(
        "y ~ 1 + (1 | line)",
        TABLE.assign(line=line, w=weights),
        genetic={"line": jb.Animal(matrix=K, ids=range(60))},
        weights="w",
        variances={"line": 0.8, "residual": 1},
        beta_prior=(0, 2),
    )
    found = jb.cross_validate(model, 3, target_ess=4000).predictions
    V = 4 + 0.8 * K[line][:, line] + np.diag(1 / weights)
    for out in (found.fold.to_numpy() == fold for fold in (1, 2, 3)):
        mean = V[out][:, ~out] @ np.linalg.solve(V[~out][:, ~out], TABLE.y[~out])
        assert (abs(found.predicted[out] - mean) < 4.5 * found.mcse[out]).all()
        # Only the intercept and the response are left to factorise densely.
        assert model.fold(1.0 * out, np.flatnonzero(out)).data["system"].elimination.core == 2


@pytest.mark.slow
def test_a_fold_of_a_glm_is_the_fit_without_it():
    formula, out = "won ~ x + (1 | g)", TABLE.index % 2 == 0
    found = jb.cross_validate(glm(formula, TABLE), 1 * out, target_ess=2000).predictions[out]
    alone = jb.sample(glm(formula, TABLE[~out]), seed=1).predict(TABLE[out], of="mean").summary()
    error = np.hypot(found.mcse, alone.mcse.to_numpy())
    assert (abs(found.predicted - alone["mean"].to_numpy()) < 4.5 * error).all()


@pytest.mark.slow
def test_folds_share_out_the_records_that_a_row_stands_for():
    cells = {"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [800, 200, 300, 700]}
    result = jb.cross_validate(glm("y ~ x", cells, weights="n"), 4)
    expected = np.log([0.8, 0.2, 0.3, 0.7]) @ cells["n"] - 2
    assert result.elpd.value == pytest.approx(expected, abs=4)
    assert result.summary().records["all"] == 2000


@pytest.mark.slow
@needs_reference
def test_the_accuracy_on_wheat():
    (records, X), folds = load("wheat"), reference("wheat/sets.csv").iloc[:, -1] % 5
    matrix = jb.genomic_relationship(jb.Genotypes(X, ids=records.index + 1))
    table, genetic = records.assign(id=records.index + 1), {"id": jb.Animal(matrix=matrix)}
    result = jb.cross_validate(mixed("y ~ (1 | id)", table, genetic=genetic), folds)
    assert result.correlation == pytest.approx(0.51, abs=0.01)


@pytest.mark.slow
def test_every_posterior_answers_the_same_questions():
    prior = jb.priors.ConjugateNormal(scale=3, precision=(2, 2))
    model = linear("y ~ x", TABLE, prior=prior)
    exact = jb.exact(model)
    others = jb.sample(model, seed=1), jb.laplace(model), jb.importance_sample(model, seed=1)
    for posterior in exact, *others, jb.average("y ~ x + a", TABLE):
        assert isinstance(posterior, jb.Posterior) and posterior.converged
        assert posterior.summary().loc["beta[x]", "sd"] > 0
        assert posterior.sample(50, seed=1).draws["sigma"].size == 50
        assert posterior.predict(TABLE[:2]) is not None
    for posterior in others:
        assert float(posterior.log_evidence) == pytest.approx(exact.log_evidence, abs=0.1)


@pytest.mark.slow
def test_the_command_writes_means_effects_and_plots(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("data.csv", index=False)
    asked = "--contrasts b --marginal-means a --cross-validate 3 --folds-by g"
    files = "--summary s.csv --effects e.csv --plots p --seed 1"
    model = ["x ~ a + b + (1 | g)", "--family", "weibull", "--event", "won=True"]
    assert main(["fit", "data.csv", *model, *asked.split(), *files.split()]) == 0
    summary, effects = (pd.read_csv(name, index_col=0)["mean"] for name in ("s.csv", "e.csv"))
    assert summary["contrast[v - u]"] == pytest.approx(summary["beta[b[T.v]]"])
    assert len(effects) == 9 and summary.index.intersection(effects.index).empty
    assert {"effects", "kaplan_meier", "marginal_1"} < {p.stem for p in tmp_path.glob("p/*")}
    assert "Cross-validation in 3 folds" in capsys.readouterr().out
