"""Files that could be misread are refused by line, and ordinary ones that resemble them are not."""

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook
from test_tables import read

import jbayes as jb
from jbayes.cli import main

RNG = np.random.default_rng(0)
TRIAL = pd.DataFrame({"plot": [f"p{i}" for i in range(12)], "x": np.arange(1, 13)})
TRIAL["y"] = (1.9 * TRIAL.x + RNG.normal(size=12)).round(1)
TEXT = TRIAL.to_csv(index=False)
SUMS, MEANS, SDS = (
    "{:.6g},{:.6g}".format(*TRIAL[["x", "y"]].agg(how).round(2)) for how in ("sum", "mean", "std")
)


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
@pytest.mark.parametrize("last", ["NA", "7"])
@pytest.mark.parametrize("names", ["123", "bca"])
def test_the_first_column_of_rs_write_table_is_the_row_names(tmp_path, separator, last, names):
    rows = [['"y"', '"x"', '"z"']]
    rows += [[f'"{name}"', f"{i}.5", str(10 * i), last] for i, name in enumerate(names)]
    text = "\n".join(map(separator.join, rows))
    for written in (text, text.replace('"', ""))[: 1 + (separator != ",")]:
        table = read(tmp_path, written)
        assert table.y.tolist() == [0.5, 1.5, 2.5] and table.x.tolist() == [0, 10, 20]
        assert "".join(table["column 1"].astype(str)) == names


def test_rs_write_table_of_one_column(tmp_path):
    assert read(tmp_path, '"y"\n"1" 1.5\n"2" 2.5\n"3" 4\n').y.tolist() == [1.5, 2.5, 4]


def test_a_surplus_cell_is_not_always_a_row_name(tmp_path):
    assert read(tmp_path, "id,y\n1,2.5,\n2,3.5,\n").to_dict("list") == {
        "id": [1, 2],
        "y": [2.5, 3.5],
    }
    for text in (
        "id,y\n1,2,5\n2,3,5\n",
        "y\tx\n1.5\t2\t3\n2.5\t4\t5\n",
        '"y","z"\n"1",2.5,\n"2",3.5,\n',
    ):
        with pytest.raises(jb.InputError, match=r"lines? 2.*row names"):
            read(tmp_path, text)


@pytest.mark.parametrize("separator", [",", "\t", " "])
@pytest.mark.parametrize("place", [0, 2, 3])
@pytest.mark.parametrize("marked", [(3, 8), (3, 4), (250, 255)])
def test_ditto_marks_do_not_swallow_rows(tmp_path, separator, place, marked):
    rows = [[f"p{i}", str(i), f"{i}.5"] for i in range(marked[1] + 4)]
    for number, row in enumerate(rows):
        row.insert(place, '"' if number in marked else "dry")
    names = ["plot", "x", "y"]
    names.insert(place, "note")
    text = "\n".join(map(separator.join, [names, *rows]))
    with pytest.raises(jb.InputError, match=rf"line {marked[0] + 2} .*quotes to False"):
        read(tmp_path, text)
    assert read(tmp_path, text, quotes=False).x.tolist() == list(range(len(rows)))


def test_a_note_may_run_over_lines_and_later_rows_keep_their_own(tmp_path):
    table = read(tmp_path, 'x,note,y\n1,"wet,\ncold, late\n\nand windy",2\n3,dry,4\n')
    assert table.y.to_dict() == {2: 2, 6: 4}
    text = 'x,note\n1,"counts:\n2, then 3"\n4,dry\n'
    with pytest.raises(jb.InputError, match="set it to True"):
        read(tmp_path, text)
    assert read(tmp_path, text, quotes=True).x.tolist() == [1, 4]


@pytest.mark.parametrize(
    "footer",
    [
        f"Mean,{MEANS}\nSD,{SDS}",
        f"\nStd. dev.,{SDS}",
        f"Moyenne,{MEANS}\nÉcart type,{SDS}",
        f",{MEANS}",
        "Min,1,2\nMax,12,23",
        "Mean (n = 12),6,12\nn,12,12",
        f"Total,{SUMS}\nSource: field book",
        "Total:,80,150\n\nSource: field book,,\nPrinted in May",
        f",{SUMS}",
        f"Итого,{SUMS}",
        f",,{TRIAL.y.sum():.1f}",
        f"Block A total,{SUMS}\n" + "\n".join(f"q{i},{i},{i}.5" for i in range(20)),
    ],
)
def test_summaries_below_the_records_are_refused(tmp_path, footer):
    text, line = TEXT + footer, 14 + footer.startswith("\n")
    with pytest.raises(jb.InputError, match=f"line {line} looks like a total.*last_line to 13"):
        read(tmp_path, text)
    assert read(tmp_path, text, last_line=13).to_dict("list") == TRIAL.to_dict("list")
    assert len(read(tmp_path, text, last_line=text.count("\n") + 1)) > 12


def test_totals_among_numbers_alone_or_above_the_records_are_refused(tmp_path):
    numbers = TRIAL[["x", "y"]].to_csv(index=False)
    for text in (numbers + SUMS, numbers + MEANS, TEXT.replace("\n", f"\nTotal,{SUMS}\n", 1)):
        with pytest.raises(jb.InputError, match="looks like a total"):
            read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "state,y\nND,4.1\nNE,3.2\nSD,5.5",
        "name,y\nAnn,4\nBo,7\nMax,7",
        "y,rating\n4,good\n7,poor\n6.5,average",
        "a,b,y\n-1,-1,3\n1,-1,5\n-1,1,4\n1,1,9\n0,0,5",
        "x,y\n1,2.1\n2,3.9\n3,6.2\n4,8.1\n10,",
        "dose,y\n1,3\n1,4\n2,3\n4,6\n8,7\n16,9\n32,9\n64,12",
        "country,2019,2020\nChad,1.5,1.7\nMali,2.5,2.4",
        "id,0,5,10\na,1.5,2,3\nb,2,2,4",
        "male,y\nmale,1\nfemale,2",
        "x1,x2,x3\n1,2,3\n4,5,7",
    ],
)
def test_records_and_headers_that_only_resemble_them_are_read(tmp_path, text):
    assert len(read(tmp_path, text)) == text.count("\n")


def test_tables_of_chance_numbers_are_read(tmp_path):
    rng = np.random.default_rng(1)
    for _ in range(60):
        rows = rng.integers(5, 30)
        kinds = {
            "count": rng.poisson(2, rows),
            "sign": rng.choice([-1, 1], rows),
            "y": rng.normal(0, 3, rows).round(1),
            "size": rng.lognormal(2, 1, rows).round(),
            "group": rng.choice(list("abc"), rows),
        }
        table = pd.DataFrame(kinds).sample(rng.integers(2, 6), axis=1, random_state=rng)
        assert len(read(tmp_path, table.to_csv(index=False))) == rows


@pytest.mark.parametrize("line", [3, 260])
def test_a_blank_cell_between_spaces_is_refused(tmp_path, line):
    lines = ["   y    x    z"] + [f"{i:4} {i % 7:4} {i % 5:4}" for i in range(300)]
    lines[line - 1] = "   1         3"
    with pytest.raises(jb.InputError, match=f"line {line} has 2 cells for 3 columns"):
        read(tmp_path, "\n".join(lines))


@pytest.mark.parametrize("values", [[1, 2.5, True], [True, 2.5, 1], [0, 3, False]])
def test_true_among_numbers_is_not_one(tmp_path, values):
    book = Workbook()
    for row in [("x", "sown"), *((value, True) for value in values)]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    line = 2 + [type(value) for value in values].index(bool)
    with pytest.raises(jb.InputError, match=f"x has TRUE or FALSE among numbers, in line {line}"):
        jb.read_table(tmp_path / "t.xlsx")
    table = jb.read_table(tmp_path / "t.xlsx", labels=["x"])
    assert table.x[line] in ("TRUE", "FALSE") and table.sown.dtype == bool
    with pytest.raises(jb.InputError, match="should hold numbers"):
        jb.models.linear(
            "y ~ x", pd.DataFrame({"y": [1, 2, 4], "x": pd.Series(values, dtype=object)})
        )


@pytest.mark.parametrize(
    "text",
    [
        "F1 a1 0 0 1 -9\nF1 a2 0 0 2 -9\nF1 a3 a1 a2 1 -9",
        "cow1,1,0.5,0\ncow2,0.5,1,0.25\ncow3,0,0.25,1",
        "0,NA,2\n1,1,0\n2,0,1",
        "Ann,0,0\nBo,0,0\nCid,Ann,Bo",
        "Ann,NA,NA\nBo,NA,NA\nCid,Ann,Bo",
        "R12,S1,D4\nR13,S2,D5\nR14,S3,D6",
        "north,3.5\nsouth,2.5\neast,4",
    ],
)
def test_a_first_record_is_not_taken_for_the_header(tmp_path, text):
    with pytest.raises(jb.InputError, match=r"line 1 looks like a record.*set header to 1"):
        read(tmp_path, text)
    width = len(text.split("\n")[0].replace(",", " ").split())
    assert read(tmp_path, text, header=list("abcdef")[:width]).index.tolist() == [1, 2, 3]
    assert read(tmp_path, text, header=1).index.tolist() == [2, 3]


def test_the_command_line_takes_each_declaration(tmp_path, capsys):
    body = TEXT.partition("\n")[2].replace("p3", '"').replace("p7", '"')
    (tmp_path / "t.csv").write_text(f"{body}Total,{SUMS}\n")
    command = ["fit", str(tmp_path / "t.csv"), "y ~ x", "--summary", str(tmp_path / "out.csv")]
    for option in (["--header", "plot,x,y"], ["--quotes", "False"], ["--last-line", "12"]):
        assert main(command) == 2 and option[0][2:] in capsys.readouterr().err
        command += option
    assert main(command) == 0
    slope = pd.read_csv(tmp_path / "out.csv", index_col=0)["mean"]["beta[x]"]
    np.testing.assert_allclose(slope, np.polyfit(TRIAL.x, TRIAL.y, 1)[0])


@pytest.mark.parametrize("label", ["All sites", "UK", ""])
def test_a_first_row_of_totals_under_any_label(tmp_path, label):
    with pytest.raises(jb.InputError, match="line 2 looks like a total"):
        read(tmp_path, TEXT.replace("\n", f"\n{label},{SUMS}\n", 1))


@pytest.mark.parametrize("mark", ['"', "''", "”", "Ditto", "do."])
def test_a_ditto_mark_is_no_level(mark):
    table = TRIAL.assign(site=["north", mark, mark, "south", mark, mark] * 2)
    for build, formula in (jb.models.linear, "y ~ site"), (jb.models.mixed, "y ~ (1 | site)"):
        with pytest.raises(jb.InputError, match="ditto mark"):
            build(formula, table)
    assert jb.models.linear("y ~ C(site)", table).size == 4
