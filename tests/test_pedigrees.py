import numpy as np
import pandas as pd
import pytest
from breeding import herd, tabular
from hypothesis import given, settings
from hypothesis import strategies as st

import jbayes as jb


def table(*rows, columns=("id", "sire", "dam")):
    return pd.DataFrame(rows, columns=list(columns))


SPELLINGS = [int, float, str, lambda i: f"{i}.0", lambda i: f" {i} "]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    size=st.integers(7, 40),
    seed=st.integers(0, 1000),
    unknown=st.sampled_from([0, 0.0, "0", "", None, np.nan, "NA", ".", pd.NA]),
    spellings=st.lists(st.sampled_from(SPELLINGS), min_size=3, max_size=3),
    columns=st.permutations(["id", "sire", "dam"]),
)
def test_an_untidy_pedigree_gives_the_tabular_relationships(
    size, seed, unknown, spellings, columns
):
    clean = herd(size, seed)
    is_parent = clean.id.isin([*clean.sire, *clean.dam])
    rows = clean[~(is_parent & (clean.id <= 6))]
    rows = pd.concat([rows, rows[:2]]).sample(frac=1, random_state=seed)
    untidy = {
        column: [spell(i) if i else unknown for i in rows[column]]
        for column, spell in zip(columns, spellings, strict=True)
    }
    pedigree = jb.Pedigree(untidy)
    order = pedigree.ids.astype(int) - 1
    A = tabular(clean)[np.ix_(order, order)]
    assert list(pedigree.ids) == list(jb.Pedigree(clean).ids)
    np.testing.assert_allclose(pedigree.inbreeding, A.diagonal() - 1, atol=1e-12)
    np.testing.assert_allclose(pedigree.inverse() @ A, np.eye(size), atol=1e-9)


def test_inbreeding_with_more_sires_in_a_generation_than_one_batch():
    clean = herd(1500, founders=400)
    found = jb.Pedigree(clean).inbreeding[clean.id.astype(str)]
    np.testing.assert_allclose(found, tabular(clean).diagonal() - 1, atol=1e-12)
    assert found.max() > 0.1


def test_a_file_of_names_with_blank_parents(tmp_path):
    path = tmp_path / "pedigree.csv"
    path.write_text("animal,mother,father\nAnn,,\nBo,,\nCid,Ann,Bo\nDee,Ann,Bo\nEd,Dee,Cid\n")
    assert list(jb.Pedigree(jb.read_table(path)).inbreeding) == [0, 0, 0, 0, 0.25]


def test_selfing_halves_heterozygosity_and_must_be_asked_for():
    line = table(("s1", "s0", "s0"), ("s2", "s1", "s1"), ("s3", "s2", "s2"))
    assert list(jb.Pedigree(line, selfing=True).inbreeding) == [0, 0.5, 0.75, 0.875]
    with pytest.raises(jb.InputError, match="s0, s1, s2 as both a sire and a dam"):
        jb.Pedigree(line)


def test_a_maternal_grandsire_counts_as_an_unlisted_dam_of_his():
    short = table((2, 1, 0), (3, 2, 1), (4, 3, 2), columns=("id", "sire", "mgs"))
    full = table((1, 0, 0), (2, 1, 0), (3, 1, 0), (4, 2, 3), (5, 2, 0), (6, 4, 5))
    A = tabular(full)[np.ix_([0, 1, 3, 5], [0, 1, 3, 5])]
    np.testing.assert_allclose(jb.Pedigree(short).inverse() @ A, np.eye(4), atol=1e-12)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (table((1, 3, 0), (2, 1, 0), (3, 2, 0), (4, 3, 0)), "cycle: 1, 2, 3 would"),
        (table((1, 1, 0)), "cycle: 1 "),
        (table((3, 1, 2), (3, 1, 4)), "different parents for 3"),
        (table((0, 1, 2)), "no id in row 0"),
        (table((3, 99, 99)), "99 as both"),
        (table(("Bo", 0, 0), ("c", "BO", 0)), "the parent BO"),
        (table((3, 1, -9)), "the parent -9"),
        (table(("c", "a", "#REF!")), "the parent #REF!"),
        (table(("007", 0, 0), ("7", 0, 0)), "both 7 and 007"),
        (table((2.0**60, 0, 0)), "Read the ids as text"),
        (table((3, 1, 2), columns=("1", "0", "0.1")), "look like an animal"),
        (table(("c", "x", "y"), columns=("b", "x", "z")), "look like an animal"),
        (table((3, 1, 2, 1), columns="abcd"), "Name them id, sire and dam"),
        (table((3, 1, 1990), columns=("id", "sire", "born")), "Name them id, sire and dam"),
        (table(*((i + 1, i, 0) for i in range(1, 600))), "more than 500 generations"),
        (table(), "needs rows"),
        ("pedigree.csv", "must be a table"),
    ],
)
def test_a_faulty_pedigree_is_refused_by_name(given, message):
    with pytest.raises(jb.InputError, match=message):
        jb.Pedigree(given)


def test_ids_come_from_a_named_index_and_never_from_a_later_column():
    rows = pd.DataFrame({"sire": [1, 1, 3], "dam": [2, 2, 4], "born": [2001, 2002, 2003]})
    assert list(jb.Pedigree(rows.set_axis(pd.Index([3, 4, 5], name="id"))).ids) == list("12345")
    with pytest.raises(jb.InputError, match="not clear which"):
        jb.Pedigree(rows)


def test_a_selfed_parent_is_no_dam():
    pedigree = jb.Pedigree(table(("a", "z", "z"), ("b", "z", "m")), selfing=True)
    assert list(pedigree.ids[pedigree.dams]) == ["m"]


def test_a_genomic_matrix_without_ids_is_not_joined_by_row_number():
    matrix = jb.genomic_relationship(np.random.default_rng(0).integers(0, 3, (8, 20)))
    with pytest.raises(jb.InputError, match="needs ids"):
        jb.Animal(matrix=matrix)
