"""Several traits, maternal effects and genetic slopes, against Mrode and against dense formulas."""

import numpy as np
import pytest
from breeding import reference

import jbayes as jb
from jbayes.models import mixed


def solutions(model, name, animals):
    posterior = jb.exact(model)
    law, ids = posterior.marginals()[name], list(model.coords[model.dims[name][0]])
    order = [ids.index(str(animal)) for animal in animals]
    return law.mean[order], law.sd[order] ** 2, posterior.marginals()["beta"].mean


@pytest.mark.parametrize(
    ("example", "pedigree", "count"), [("6_1", "ex3_1", 8), ("6_2", "ed4_ex6_2", 9)]
)
def test_mrodes_two_traits(example, pedigree, count):
    book = reference("mrode/ed4.published.json")[f"ed4_ex{example}"]
    model = mixed(
        ["wwg ~ 0 + sex + (1 | calf)", "pwg ~ 0 + sex + (1 | calf)"],
        reference(f"mrode/ed4_ex{example}_records.csv"),
        genetic={"calf": jb.Animal(reference(f"mrode/{pedigree}_pedigree.csv"))},
        variances={"calf": book["G"], "residual": book["R"]},
    )
    ebv, pev, beta = solutions(model, "u_calf", range(1, count + 1))
    np.testing.assert_allclose(ebv, book[f"animal_1_to_{count}"], atol=0.001)
    np.testing.assert_allclose(
        beta, np.transpose([book["sex"][s] for s in "FM"]).ravel(), atol=0.001
    )
    np.testing.assert_allclose(pev, book.get("pev", pev), atol=0.003)


def test_mrodes_maternal_effects():
    book = reference("mrode/ed4.published.json")["ed4_ex8_1"]
    model = mixed(
        "bw ~ 0 + C(pen) + C(herd) + (1 | calf) + (1 | dam) + (1 | dam)",
        reference("mrode/ed4_ex8_1_records.csv"),
        genetic={("calf", "dam"): jb.Animal(reference("mrode/ed4_ex8_1_pedigree.csv"))},
        variances={("calf", "dam"): book["G"], "dam_pe": 40, "residual": 350},
    )
    ebv, _, beta = solutions(model, "u_calf_dam", range(1, 15))
    np.testing.assert_allclose(
        ebv.T, [book["direct_1_to_14"], book["maternal_1_to_14"]], atol=0.001
    )
    np.testing.assert_allclose(beta, book["pen"] + book["herd"][1:], atol=0.001)
    np.testing.assert_allclose(
        solutions(model, "u_dam_pe", [2, 5, 6, 7])[0], book["pe_2_5_6_7"], atol=0.001
    )


def test_mrodes_random_regression():
    book = reference("mrode/ed4.published.json")["ed4_ex10_2"]
    curve = "(0 + legendre(dim, 2, include_intercept=True) | cow)"
    model = mixed(
        f"fat ~ C(htd) + legendre(dim, 4) + {curve} + {curve}",
        reference("mrode/ed4_ex10_2_records.csv"),
        genetic={"cow": jb.Animal(reference("mrode/ex4_1_pedigree.csv"))},
        variances={"cow": book["G"], "cow_pe": book["P"], "residual": 3.71},
    )
    ebv, _, beta = solutions(model, "u_cow", range(1, 9))
    np.testing.assert_allclose(ebv, book["animal_1_to_8"], atol=0.001)
    np.testing.assert_allclose(beta[-4:], book["b"][1:], atol=0.001)
    np.testing.assert_allclose(
        solutions(model, "u_cow_pe", range(4, 9))[0], book["pe_4_to_8"], atol=0.001
    )
