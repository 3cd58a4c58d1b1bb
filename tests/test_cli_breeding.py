"""A breeder's evaluation from the command line, against the library's."""

import bed_reader
import numpy as np
import pandas as pd
import pytest
from breeding import herd, tabular, with_groups

import jbayes as jb
from jbayes.cli import files, main, modelling
from jbayes.cli.arguments import parser
from jbayes.cli.selection import Selection

RNG, PLAIN = np.random.default_rng(1), herd(60)
PEDIGREE = with_groups(PLAIN)[0].assign(born=1998 + PLAIN.id // 15)
TABLE = PLAIN[(PLAIN.dam > 0)].drop(columns="sire").reset_index(drop=True)
TABLE[["milk", "fat", "dim"]] = RNG.normal(size=(len(TABLE), 3)).round(3)
TABLE["ease"] = RNG.choice(["easy", "pull", "hard"], len(TABLE))
TABLE["env"], TABLE["w"] = RNG.choice(list("abc"), len(TABLE)), RNG.integers(1, 4, len(TABLE))
COUNTS = pd.DataFrame(RNG.binomial(2, 0.4, (60, 30)), PLAIN.id).add_prefix("snp")
MATRIX = pd.DataFrame(tabular(PLAIN), PLAIN.id, PLAIN.id)
ENVIRONMENTS = pd.DataFrame(np.eye(3) + 0.5, list("abc"), list("abc"))
TWO, GROUPS = ["milk ~ (1 | id)", "fat ~ (1 | id)"], ["g1", "g2", "g3"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, table in {"data": TABLE, "grouped": PEDIGREE, "plain": PLAIN}.items():
        table.to_csv(f"{name}.csv", index=False)
    for name, table in {"snps": COUNTS, "A": MATRIX, "E": ENVIRONMENTS}.items():
        table.to_csv(f"{name}.csv")
    young = COUNTS[30:]
    bed_reader.to_bed("young.bed", np.array(young, float), {"iid": list(map(str, young.index))})
    (tmp_path / "young.csv").write_text("id\n" + "\n".join(map(str, range(51, 61))))
    (tmp_path / "R.csv").write_text(";fat;milk\nfat;2;0,3\nmilk;0,3;1\n")
    return tmp_path


def test_from_files_to_a_ranked_list(folder, capsys):
    relatives = "--pedigree grouped.csv --groups g1,g2,g3 --genotypes young --single-step"
    known = "--blending 0.1 --sampler exact --variance residual=R.csv --variance id=1,0.4,0.4,2"
    asked = "--index fat=3,milk=1 --candidates young.csv --top 2 --trend-by born --trend-base 1998"
    written = "--ranking r.csv --trend t.csv --breeding-values b.csv --plots p"
    assert main(["fit", "data.csv", *TWO, *f"{relatives} {known} {asked} {written}".split()]) == 0
    genetic = {"id": jb.Animal(PEDIGREE, groups=GROUPS, genotypes=COUNTS[30:], blending=0.1)}
    variances = {"id": [[1, 0.4], [0.4, 2]], "residual": [[1, 0.3], [0.3, 2]]}
    exact = jb.exact(model := jb.models.mixed(TWO, TABLE, genetic=genetic, variances=variances))
    expected = {
        "b": model.breeding_values(exact),
        "r": model.selection_index(exact, [1, 3], range(51, 61), top=2),
        "t": model.genetic_trend(exact, PEDIGREE.set_index("id").born, [1, 3], base=1998),
    }
    for name, table in expected.items():
        found = pd.read_csv(f"{name}.csv", index_col=table.index.names)
        assert list(map(str, found.index.get_level_values(0))) == list(
            map(str, table.index.get_level_values(0))
        )
        np.testing.assert_allclose(found[table.columns], table, atol=1e-9)
    out = capsys.readouterr().out
    assert "0.9 G + 0.1 A22" in out and "The best 10 of 10" in out
    assert (folder / "p" / "trend.png").stat().st_size > 5000


def built(formulas, arguments):
    options = parser().parse_args(["fit", "data.csv", *formulas, *arguments.split()])
    return options, modelling.model(options, files.read(options))


@pytest.mark.parametrize(
    ("formulas", "arguments", "options"),
    [
        (
            TWO,
            "--pedigree plain.csv --prior id=inverse-wishart(3,2,1,1,2) --uncorrelated residual "
            "--weights fat=w",
            lambda: {
                "genetic": {"id": jb.Animal(PLAIN)},
                "priors": {"id": jb.priors.InverseWishart(3, [[2, 1], [1, 2]])},
                "correlated": {"residual": False},
                "weights": {"fat": "w"},
            },
        ),
        (
            [TWO[0], "ease ~ (1 | id)"],
            "--pedigree plain.csv --family normal,ordinal --categories ease=easy,pull,hard",
            lambda: {
                "genetic": {"id": jb.Animal(PLAIN)},
                "family": ["normal", "ordinal"],
                "categories": {"ease": ["easy", "pull", "hard"]},
            },
        ),
        (
            ["milk ~ (1 | id) + (1 | dam)"],
            "--pedigree plain.csv --maternal dam",
            lambda: {"genetic": {("id", "dam"): jb.Animal(PLAIN)}},
        ),
        (
            ["milk ~ dim + (legendre(dim, 1) | id)"],
            "--matrix A.csv --variance id=2,1,1,2",
            lambda: {
                "genetic": {"id": jb.Animal(matrix=MATRIX)},
                "variances": {"id": [[2, 1], [1, 2]]},
            },
        ),
        (
            ["milk ~ (1 | id) + (1 | env) + (1 | id:env)"],
            "--pedigree plain.csv --genotypes snps.csv --gblup --kernel env=E.csv --weights w "
            "--interaction id:env=genomic",
            lambda: {
                "genetic": {
                    "id": {
                        "pedigree": jb.Animal(PLAIN),
                        "genomic": jb.Animal(matrix=jb.genomic_relationship(COUNTS)),
                    },
                    "env": jb.Kernel(ENVIRONMENTS),
                    "id:env": "genomic",
                },
                "weights": "w",
            },
        ),
    ],
)
def test_options_build_the_librarys_model(formulas, arguments, options):
    expected = jb.models.mixed(formulas, TABLE, **options())
    found = built(formulas, arguments)[1]
    assert str(found) == str(expected) and list(found.params) == list(expected.params)


def test_the_top_k_of_a_marker_model_keeps_the_genomic_values():
    options, model = built(["milk ~ 1"], "--genotypes snps.csv --id id --top 3")
    assert "genomic" in Selection(options, model, None).keep


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--top 3", '--index "milk=1"'),
        ("--index mlk=1", "Did you mean 'milk'"),
        ("--index 1,1 --top 61", "from 1 to the 60 candidates"),
        ("--index 1,1 --candidates E.csv", "one column named id"),
        ("--trend-by year", "names 'year'"),
        ("--variance id=1,0,1", "no square matrix"),
        ("--variance id=1,2,2,1", "not positive definite"),
        ("--genotypes young.bed", "--single-step or --gblup"),
        ("--genotypes young.bed --single-step --summary young.fam", "different files"),
        ("--tuning False", "--tuning goes with --single-step"),
        ("--family normal,normal,normal", "one for each formula"),
        ("--contrasts env", "take one formula"),
    ],
)
def test_errors_come_before_the_fit(capsys, arguments, message):
    assert main(["fit", "data.csv", *TWO, "--pedigree", "plain.csv", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err


def test_breeding_values_along_a_curve():
    known = "--pedigree plain.csv --sampler exact --variance residual=1 --variance id=1,0.4,0.4,2"
    command = ["fit", "data.csv", "milk ~ (dim | id)", *known.split(), "--breeding-values", "b.csv"]
    assert main([*command, "--along", "dim=-1,2", "--curves", "c.csv"]) == 0
    coefficients, curves = (
        pd.read_csv(name).ebv.to_numpy().reshape(-1, 2) for name in ("b.csv", "c.csv")
    )
    np.testing.assert_allclose(curves, coefficients @ [[1, 1], [-1, 2]], atol=1e-9)
    assert main([*command, "--along", "age=1"]) == 2
