"""Tables as people save them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jbayes as jb
from jbayes.inputs import regular_text
from jbayes.inputs.tables import write_csv

CLEAN = {"größe": [1.5, 1200.25, -3.0], "n": [7, 8, 9], "group": ["a b", "None", "c"]}


def read(folder, text, **options):
    path = folder / "table.csv"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return jb.read_table(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        "größe,n,group\n1.5,7,a b\n1200.25,8,None\n-3,9,c",
        "\ufeffgröße;n;group\r\n1,5;7;a b\r\n1.200,25;8;None\r\n-3;9;c\r\n;;\r\n",
        "größe\tn\tgroup\t\n1,5\t7\ta b\t\n1 200,25\t8\tNone\t\n−3\t9\tc\t\n",
        'Trial 7, spring\n\n gro\u0308ße , n ,group\n1.5, 7,a b \n\n"1,200.25",8,None\n-3,9,c\n',
        "Title,,,\n,,,\n,größe,n,group\n,1.5,7,a b\n,,,\n,1.20025e3,8,None\n,-3,9,c\n",
        '# Made today, by me, here\ngröße,n,group\n"1,5",7,a b\n"1200,25",8,None\n-3,9,c\n',
        "sep=;\ngröße;n;group\n1.5;7;a b\n1200.25;8;None\n-3;9;c\n",
    ],
)
def test_variants_give_the_clean_table(tmp_path, text):
    assert read(tmp_path, text).to_dict("list") == CLEAN


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(-1e12, 1e12, allow_subnormal=False), min_size=1, max_size=6),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
    st.sampled_from(["", "A title\n", "A title, or two\n\n", "\n\n"]),
)
def test_numbers_survive_any_dialect(tmp_path_factory, values, dialect, title):
    table = pd.DataFrame({"x": values, "half": 0.5})
    text = title + table.to_csv(sep=dialect[0], decimal=dialect[1], index=False)
    np.testing.assert_allclose(read(tmp_path_factory.mktemp("t"), text), table, 1e-11, 1e-15)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('x,y\n"1,234",1\n"2,500",2\n', "1,234 in the column x, line 2"),
        ("x;y\n1.234;1\n2.500;2\n", "thousands"),
        ("x,y\n1,2\n1,5,3\n4,5\n", "more cells .* line 3"),
        ("1,2\n3,4\n", "names of the columns"),
        ("id,y\na,1\nb,2\nTotal,3\n", "line 4"),
        ("x,y\n", "no rows"),
        ("\n\n", "empty"),
        ("größe,y\n1,2\n".encode("cp1252"), "not utf-8"),
        ("x,y\n1,2\n".encode("utf-16"), "not utf-8"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, text, message):
    with pytest.raises(jb.InputError, match=message):
        read(tmp_path, text)


def test_options_settle_what_is_ambiguous(tmp_path):
    assert read(tmp_path, "x;y\n1.234;1\n", decimal=",")["x"].tolist() == [1234]
    assert read(tmp_path, "x;y\n1.234;0,5\n")["x"].tolist() == [1234]
    assert "größe" in read(tmp_path, "größe,y\n1,2\n".encode("cp1252"), encoding="cp1252")


def test_a_stray_word_is_reported_with_its_line(tmp_path):
    table = read(tmp_path, "Title\ny;x\n1;1,5\n\n2;n.d.\n3;2,5\n4;NA\n")
    with pytest.raises(jb.InputError, match=r"has 'n\.d\.' in line 5\."):
        jb.models.linear("y ~ x", table, missing="drop")


def test_workbooks_and_parquet(tmp_path):
    table = pd.DataFrame(CLEAN)
    table.set_index("größe").to_parquet(tmp_path / "t.parquet")
    assert jb.read_table(tmp_path / "t.parquet").to_dict("list") == CLEAN
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        typed = table.assign(größe=["1,5", 1200.25, -3])
        typed.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
        book.sheets["data"]["A1"] = "A title"
        table[:1].to_excel(book, sheet_name="other")
        pd.DataFrame({"x": [1, "NA", "#DIV/0!", 2.5], "n": 1}).to_excel(book, sheet_name="gaps")
    assert jb.read_table(tmp_path / "t.xlsx", sheet="data").to_dict("list") == CLEAN
    gaps = jb.read_table(tmp_path / "t.xlsx", sheet="gaps").x
    assert gaps.dtype == float and gaps.dropna().to_dict() == {2: 1, 5: 2.5}
    with pytest.raises(jb.InputError, match="sheets data, other"):
        jb.read_table(tmp_path / "t.xlsx")
    for name in ("bad.xlsx", "bad.parquet"):
        (tmp_path / name).write_text("x,y\n1,2\n")
        with pytest.raises(jb.InputError, match="Cannot read"):
            jb.read_table(tmp_path / name)


def test_exported_text_stays_text(tmp_path):
    write_csv(pd.DataFrame({"@a": [-1.5], "b": ["+1"]}, index=["=1+1"]), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8-sig").split() == [",'@a,b", "'=1+1,-1.5,'+1"]
    pairs = pd.DataFrame({"=id": ["-7"], "trait": ["@a"], "x": [1]}).set_index(["=id", "trait"])
    write_csv(pairs, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8-sig").split() == ["'=id,trait,x", "'-7,'@a,1"]


@pytest.mark.parametrize(
    "text",
    [
        "id,sire,dam\n\nA,NA,NA\nB,,\nC,A,B\nD,A,B\n",
        "id sire  dam\nA NA NA\n B NA NA\nC A B \nD A B\n",
        "Herd 7\n\nid,sire,dam\nA,,\nB,,\nC,A,B\nD,A,B\n",
    ],
)
def test_a_table_of_words_keeps_its_header(tmp_path, text):
    table = read(tmp_path, text)
    assert list(table) == ["id", "sire", "dam"] and list(table["id"]) == list("ABCD")


def test_the_last_row_may_begin_with_a_gap(tmp_path):
    assert read(tmp_path, "y,x\n1,1\n2,3\n,6\n")["x"].tolist() == [1, 3, 6]


def test_labels_that_look_like_numbers_stay_apart(tmp_path):
    long = ["123456789012345678", "123456789012345679"]
    text = f"plot,tag,dose,sire\n1.1,12E4,1.0,{long[0]}\n1.10,7,1,{long[1]}\n1.2,8,2.5,\n"
    table = read(tmp_path, text, labels=["plot", "tag", "dose"])
    assert list(table["plot"]) == ["1.1", "1.10", "1.2"] and table["tag"].iloc[0] == "12E4"
    assert list(table["dose"]) == [1, 1, 2.5] and list(table["sire"][:2]) == long


@pytest.mark.parametrize(
    ("last", "by_arrow"),
    [
        ("1.5,2,a,TRUE,07\n", True),
        ('-1e-3,2.5,"a, b",false,7\r\n', True),
        ("NA,, NA ,TRUE,\n", True),
        ('1.5,2,"1,5",TRUE,7', True),
        ("1.5,0x1F,a,TRUE,7\n", False),
        ("NAN,2,a,TRUE,7\n", False),
        ("1.5,12345678901234567,a,TRUE,7\n", False),
        ("1.5,2,a,,7\n", False),
        ("1.5,2,a\n", False),
        ("1.5,2,a,TRUE,7,8\n", False),
        ('1.5,2, "a",TRUE,7\n', False),
        ('1.5,2,",TRUE,7\n1.5,2,",TRUE,7\n', False),
        ('1.5,2,a,TRUE,"7', False),
        ("\n1.5,2,a,TRUE,7\n", False),
    ],
)
def test_a_large_file_reads_as_a_small_one_does(tmp_path, monkeypatch, last, by_arrow):
    rows = "".join(f"{i / 8},{i % 7},g{i % 3},FALSE,{i % 5}\n" for i in range(250))
    used, original = [], regular_text.read

    def watched(*args):
        used.append((body := original(*args)) is not None)
        return body

    def result():
        try:
            table = read(tmp_path, f"Title\n\nx,n,group,flag,id\n{rows}{last}", labels=["id"])
        except jb.InputError as error:
            return str(error)
        return table.to_csv(), list(table.dtypes)

    monkeypatch.setattr(regular_text, "read", watched)
    small = result()
    monkeypatch.setattr(regular_text, "SMALLEST_BYTES", 0)
    assert result() == small and used == [False, by_arrow]
