import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed
from benchmarks.reference import FOLDER
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import jbayes as jb
from jbayes.inputs.genotypes import MISSING

COUNTS = np.array([[0, 1, 2], [2, np.nan, 2], [1, 0, 2], [1, 2, 2]])


def plain(genotypes):
    return np.where(genotypes.codes == MISSING, np.nan, genotypes.codes).T


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    arrays(
        float,
        array_shapes(min_dims=2, max_dims=2, max_side=9),
        elements=st.sampled_from([0, 1, 2, np.nan]),
    )
)
def test_arrays_frames_and_plink_files_give_the_same_bytes(tmp_path_factory, counts):
    path, names = (
        tmp_path_factory.mktemp("plink") / "a.b.bed",
        [f"i{i}" for i in range(len(counts))],
    )
    to_bed(path, counts, properties={"iid": names})
    frame = pd.DataFrame(counts, names)
    every = [
        jb.read_plink(path),
        jb.read_plink(path.with_suffix("")),
        jb.Genotypes(frame.astype("Int64")),
        jb.Genotypes(frame.reset_index(names="line")),
        jb.Genotypes(np.nan_to_num(counts, nan=5), names, missing=5),
        jb.Genotypes(np.ma.masked_invalid(counts), names),
    ]
    for genotypes in every:
        assert genotypes.codes.dtype == np.int8
        assert list(genotypes.ids) == names
        np.testing.assert_array_equal(plain(genotypes), counts)


def test_the_plink_sample_matches_its_text_form():
    folder = FOLDER / "plink_sample"
    if not folder.exists():
        pytest.skip(f"{folder} is absent")
    alleles = np.loadtxt(folder / "sample.ped", str)[:, 6:].reshape(120, 20, 2)
    counts = (alleles == np.loadtxt(folder / "sample.bim", str)[:, 4, None]).sum(2)
    expected = np.where((alleles == "0").any(2), np.nan, counts)
    np.testing.assert_array_equal(plain(jb.read_plink(folder / "sample")), expected)


def test_dosages_keep_their_fractions():
    np.testing.assert_allclose(plain(jb.Genotypes(COUNTS * 0.9)), COUNTS * 0.9, rtol=1e-7)


@pytest.mark.parametrize("shift", [0, -1])
def test_the_genomic_relationship_is_vanradens(shift):
    p = np.nanmean(COUNTS, 0) / 2
    W = np.nan_to_num(COUNTS - 2 * p)
    G = jb.genomic_relationship(pd.DataFrame(COUNTS + shift, list("abcd")))
    np.testing.assert_allclose(G, W @ W.T / (2 * p @ (1 - p)))
    assert list(G.index) == list(G.columns) == list("abcd")


def test_gblup_with_a_singular_matrix_is_ridge_regression():
    rng = np.random.default_rng(0)
    X, y = rng.binomial(2, 0.5, (12, 5)), rng.normal(size=12)
    G, W, p = jb.genomic_relationship(X), X - X.mean(0), X.mean(0) / 2
    options = {"variances": {"id": 2 * p @ (1 - p), "residual": 2}, "mean": 0}
    genetic = {"id": jb.Animal(matrix=G.rename(index=str, columns=str)[::-1])}
    model = jb.models.mixed(
        "y ~ (1 | id)", {"id": range(9), "y": y[:9]}, genetic=genetic, **options
    )
    ridge = np.linalg.solve(W[:9].T @ W[:9] + 2 * np.eye(5), W[:9].T @ y[:9])
    np.testing.assert_allclose(model.breeding_values(jb.exact(model)).ebv, W @ ridge, atol=1e-7)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.nan_to_num(COUNTS, nan=-9), r"from -9 \(marker 1\)"),
        (np.nan_to_num(COUNTS, nan=3), "code for a missing"),
        (np.nan_to_num(COUNTS, nan=np.inf), "to inf"),
        ([["AA", "AB"]], "counts of an allele"),
        (COUNTS[0], "individuals × markers"),
        (pd.DataFrame(COUNTS, columns=list("aab")), "Several markers are named a"),
        (np.broadcast_to(np.int8(0), (10**6, 10**5)), "Thin the markers"),
    ],
)
def test_bad_genotypes_are_refused(values, message):
    with pytest.raises(jb.InputError, match=message):
        jb.Genotypes(values)


def test_broken_plink_files_are_refused(tmp_path):
    path = tmp_path / "x.bed"
    to_bed(path, COUNTS)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(jb.InputError, match="cannot be read as PLINK"):
        jb.read_plink(path)
    path.with_suffix(".fam").unlink()
    with pytest.raises(jb.InputError, match=r"no file .*x\.fam"):
        jb.read_plink(path)


def plink_files(path, counts, first, second):
    names = {"iid": [f"i{i}" for i in range(len(counts))], "allele_1": first, "allele_2": second}
    to_bed(path, counts, properties=names)
    return path


def test_new_genotypes_are_aligned_by_their_alleles(tmp_path):
    rng = np.random.default_rng(0)
    X, effects = rng.binomial(2, 0.3, (40, 50)).astype(float), rng.normal(size=50)
    X[35, :20], X[30:, 20] = np.nan, 2
    first, second, turned = np.full(50, "A"), np.full(50, "G"), np.arange(50) % 10 < 3
    old = plink_files(tmp_path / "old.bed", X[:30], first, second)
    model = jb.models.markers("y ~ 1", {"y": rng.normal(size=30)}, old, prior="ridge")
    fit = jb.Fit.of_independent({"effect": np.repeat(effects[:, None], 4, 1)}, model, "draws")
    assert set(model.marker_effects(fit).allele) == {"A"}

    first, second = np.where(turned, second, first), np.where(turned, first, second)
    first[20] = "0"  # As PLINK writes an allele that no individual has.
    new = plink_files(tmp_path / "new.bed", np.where(turned, 2 - X, X)[30:], first, second)
    expected = np.nan_to_num(X[30:] - X[:30].mean(0)) @ effects
    np.testing.assert_allclose(model.breeding_values(fit, new).ebv, expected)
    panel = model.data_for(({"row": range(10)}, new))["panel"]
    np.testing.assert_allclose(panel.times(effects[:, None])[0], expected)

    first[7], second[7] = "T", "C"
    with pytest.raises(jb.InputError, match=r"other alleles .* sid8: T/C for A/G"):
        model.breeding_values(fit, plink_files(new, X[30:], first, second))


@pytest.mark.parametrize("start", [None, 0, 1])
def test_line_and_row_numbers_are_not_ids(tmp_path, start):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (9, 4)), columns=list("abcd"))
    frame.set_axis(frame.index + (start or 0)).to_csv(tmp_path / "g.csv", index=start is not None)
    records = {"line": range(2, 8), "y": [1.0, 3, 2, 5, 4, 7]}
    for read in (jb.read_table, pd.read_csv):
        with pytest.raises(jb.InputError, match="no ids to join by"):
            jb.models.markers("y ~ 1", records, read(tmp_path / "g.csv"), id="line")
    by_line = jb.read_table(tmp_path / "g.csv").assign(line=range(2, 11)).set_index("line")
    assert list(jb.Genotypes(by_line).ids) == [str(i) for i in range(2, 11)]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\t", " "),
        lambda text: text.replace("\t", " ").replace(" ", " \t "),
        lambda text: text + "\n \n",
        str.rstrip,
        lambda text: "\ufeff" + text.replace("\n", " \r\n"),
    ],
)
def test_bim_and_fam_are_read_as_plink_reads_them(tmp_path, change):
    names = {
        "iid": ["a#1", "#2", 'c"', "NA"],
        "sid": ["s#1", "s#2", "s3"],
        "bp_position": [5, 6, 7],
    }
    to_bed(path := tmp_path / "x.bed", COUNTS, properties=names)
    for file in map(path.with_suffix, (".bim", ".fam")):
        file.write_bytes(change(file.read_text()).encode())
    found = jb.read_plink(path)
    assert [list(each) for each in (found.ids, found.markers, found.position)] == [*names.values()]
    np.testing.assert_array_equal(plain(found), COUNTS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: ["FID IID PAT MAT SEX PHENOTYPE", *lines], "begins with a header"),
        (lambda lines: lines[1:], "more than the 2 individuals"),
        (lambda lines: [lines[0], lines[1][2:], lines[2]], "line 2 of x.fam has 5 fields"),
    ],
)
def test_a_fam_that_would_shift_the_ids_is_refused(tmp_path, change, message):
    to_bed(tmp_path / "x.bed", COUNTS[:3])
    fam = tmp_path / "x.fam"
    fam.write_text("\n".join(change(fam.read_text().splitlines())))
    with pytest.raises(jb.InputError, match=message):
        jb.read_plink(tmp_path / "x")
