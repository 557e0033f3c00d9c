"""A file as people save it reads as the clean one does, or is refused by name."""

import csv
import gzip
import io
from datetime import date

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from nextbest import InputError, read_log
from nextbest.data import layout
from nextbest.data.features import typed_features
from nextbest.sources.registry import open_table
from nextbest.sources.write import write_table

CLEAN = "amount,day,owner,city,a,r\n1234.5,2025-04-25,true,Évora,p,1.5\n,2025-04-03,false,,q,0\n"
SEMICOLONS = CLEAN.replace(",", ";")
APRIL_25 = (date(2025, 4, 25) - date(1970, 1, 1)).days
EXPECTED = [(1234.5, APRIL_25, 1, "Évora", 0, 1.5), (None, APRIL_25 - 22, 0, None, 1, 0)]


def cells(log):
    return pl.concat(log.parts).select(*log.features, "@action", "@reward").rows()


def dated(first, second):
    return SEMICOLONS.replace("2025-04-25", first).replace("2025-04-03", second)


SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": CLEAN.replace("1234.5", '"1,234.50"'),
    "european thousands": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "currency": CLEAN.replace("1234.5", '"$1,234.50"'),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Loans, by funder\n\n" + CLEAN,
    "padded title": "Loans,,,,,\n,,,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("1.5\n", "1.5\n\n,,,,,\n") + "\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "no last newline": CLEAN.rstrip(),
    "headers": CLEAN.replace(",a,r", ", A , R "),
    "spaces": CLEAN.replace(",", ", "),
    "N/A": CLEAN.replace("\n,", "\nN/A,").replace(",,", ",N/A,"),
    "yes and no": CLEAN.replace("true", "Yes").replace("false", "NO"),
    "day first": dated("25/04/2025", "03/04/2025"),
    "month first": dated("4/25/2025", "4/3/2025"),
    "dotted": dated("25.04.2025", "03.04.2025"),
    "month names": dated("Apr 25, 2025", "Apr 3, 2025"),
    "weekdays": dated("Friday, April 25th, 2025", "Thursday, April 3rd, 2025"),
    "currency code": CLEAN.replace("1234.5", "1234.50 EUR"),
    "title with separators": "Loans, by funder, city, day, 2025\n" + CLEAN,
    "timestamps": dated("2025-04-25T00:00:00Z", "2025-04-03T02:00:00+02:00"),
}


@pytest.mark.parametrize("way", SAVED)
def test_text_as_people_save_it(read, way):
    assert cells(read(SAVED[way])) == EXPECTED


def test_other_formats(read, tmp_path):
    assert cells(read(gzip.compress(CLEAN.encode()), name="log.csv.gz")) == EXPECTED
    rows = pl.read_csv(CLEAN.encode(), try_parse_dates=True)
    for name in ("x.parquet", "x.jsonl", "x.jsonl.gz", "x.tsv"):
        write_table([rows[:1], rows[1:]], tmp_path / name)
        assert cells(read_log(tmp_path / name, action="a", reward="r")) == EXPECTED


def test_a_workbook_with_a_title(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "log.xlsx") as book:
        book.add_worksheet("Loans").write("A1", "Loans by funder")
        rows = pl.read_csv(CLEAN.encode(), try_parse_dates=True)
        rows.write_excel(book, "Loans", position="A3")
    assert cells(read_log(tmp_path / "log.xlsx", action="a", reward="r")) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_never_guessed(read, encoding):
    with pytest.raises(InputError, match="--encoding"):
        read(CLEAN.encode(encoding))
    assert cells(read(CLEAN.encode(encoding), encoding=encoding)) == EXPECTED


def test_an_ambiguous_date_is_named(read):
    with pytest.raises(InputError, match=r'"day" is "03/04/2025".*ambiguous.*day or the month'):
        read("day,a,r\n03/04/2025,p,1\n")


def test_an_ambiguous_comma_is_named(read):
    with pytest.raises(InputError, match="thousands or decimals"):
        read("x;a;r\n1,234;p;1\n")


def test_numbers_never_become_labels_without_a_word(read):
    with pytest.raises(InputError, match=r'row 2,002: "x" is "12O".*--categorical'):
        read("x,a,r\n" + "1,p,1\n" * 2000 + "12O,p,1\n")
    warnings = read("x,a,r\n1,p,1\n2,p,1\nmany,p,1\n").warnings
    assert 'row 4: "x" is not a number' in warnings[0]


def test_a_late_decimal_is_a_number(read):
    assert cells(read("x,a,r\n" + "1,p,1\n" * 2000 + "2.5,p,1\n"))[-1] == (2.5, 0, 1)


def test_a_folder_is_its_files_and_errors_name_the_file(tmp_path):
    (tmp_path / "1.csv").write_text("x,a,r\n1,p,1\n")
    (tmp_path / "2.csv").write_text("r,a,x\n2,q,3\n")
    (tmp_path / "_SUCCESS").touch()
    for source in (tmp_path, tmp_path / "*.csv"):
        assert cells(read_log(source, action="a", reward="r")) == [(1, 0, 1), (3, 1, 2)]
    (tmp_path / "3.csv").write_text("x,a,r\n1,p,1\n1,p,\n")
    with pytest.raises(InputError, match=r"3\.csv, row 3"):
        read_log(tmp_path, action="a", reward="r")
    (tmp_path / "3.csv").write_text("y,a,r\n1,p,1\n")
    with pytest.raises(InputError, match=r'3\.csv and .* disagree about the columns "x", "y"'):
        read_log(tmp_path, action="a", reward="r")


@pytest.mark.parametrize("name", ["b.parquet", "b.csv.gz", "b.jsonl"])
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    rows = pl.DataFrame({"x": range(500), "a": "p", "r": 1})
    write_table([rows], tmp_path / name.replace("b.", "a."))
    write_table([rows], tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-12])
    with pytest.raises(InputError, match=rf"{name}.*cut short"):
        read_log(tmp_path, action="a", reward="r")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wide.csv", "a,r," + ",".join(f"x{n}" for n in range(layout.MOST_COLUMNS)) + "\np,1\n"),
        ("actions.csv", "a,r\n" + "".join(f"p{n},1\n" for n in range(layout.MOST_ACTIONS + 1))),
        ("cell.csv", "a,r,x\np,1," + "y" * (layout.MOST_CELL_BYTES + 1)),
        ("line.csv", "a,r," + "y" * (layout.MOST_LINE_BYTES + 1)),
        ("deep.jsonl", '{"a": 1, "r": 1, "x": ' + '{"y": ' * 20 + "1" + "}" * 21),
        ("lists.jsonl", '{"a": 1, "r": 1, "x": ' + "[" * 100_000 + "]" * 100_000 + "}"),
    ],
    ids=lambda value: value[:12],
)
def test_input_past_a_limit_is_refused(read, name, text):
    with pytest.raises(InputError, match="limit"):
        read(text, name=name)


WORDS = st.text(st.sampled_from("ab é,;|\t\"\n'"), min_size=1).map(lambda text: f"w{text}w")


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_any_separator(tmp_path, rows, separator):
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("u", "v"), *rows])
    assert open_table(tmp_path / "t.csv").frame.select("u", "v").collect().rows() == rows


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,"]),
)
def test_any_amount_survives_any_grouping(read, cents, marks):
    written = (f"{n / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents)
    log = read("x;a;r\n" + "".join(f"{cell};p;1\n" for cell in written))
    assert [row[0] for row in cells(log)] == [n / 100 for n in cents]


@given(st.binary(max_size=60), st.sampled_from(["csv", "jsonl", "parquet", "xlsx", "csv.gz"]))
def test_any_bytes_give_a_log_or_a_message(read, content, kind):
    try:
        outcome = read(b"a,r\np,1\n" * (kind == "csv") + content, name=f"log.{kind}").size.rows
    except InputError as error:
        outcome = f"log.{kind}" in str(error)
    assert outcome


def test_written_csv_keeps_text_as_text(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "+x", "-2+3", "-2.5", "a,b"]
    write_table([pl.DataFrame({"=name": texts, "n": -1})], tmp_path / "out.csv")
    rows = list(csv.reader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert [row[0] for row in rows] == [
        "'=name",
        "'=1+1",
        "'@SUM(A1)",
        "'+x",
        "'-2+3",
        "-2.5",
        "a,b",
    ]
    assert rows[1][1] == "-1"


@pytest.mark.parametrize("last", ["Total,,3", '"Grand total",,3\n,,\n', ",Sum:,3"])
def test_a_row_of_totals_is_refused(read, last):
    with pytest.raises(InputError, match=r"last row.*sums up"):
        read(f"x,a,r\nu,p,1\nv,q,2\n{last}")
    assert read("x,a,r\ntotal,p,1\npartial,p,1\ntotal,q,2\n").size.rows == 3


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("(12.5)", -12.5),
        ("12.5-", -12.5),
        ("9:30", 34_200),
        ("12.5%", 0.125),
        ("\uff11\uff12", 12),
        ('"1,200"', 1200),
    ],
)
def test_dressed_numbers(read, cell, value):
    assert cells(read(f"x,a,r\n{cell},p,1\n"))[0][0] == value


def test_a_point_among_semicolons_needs_another_column_to_settle_it(read):
    with pytest.raises(InputError, match=r'"1\.200".*thousands or decimals'):
        read("x;a;r\n1.200;p;1\n980;p;1\n")
    assert cells(read("x;a;r\n1.200;p;1,5\n"))[0][0] == 1200
    assert cells(read("x;a;r\n1.200;p;1.5\n"))[0][0] == 1.2


def test_a_column_of_dates_takes_bare_numbers_or_refuses_them(tmp_path):
    def read_dates(cell):
        (tmp_path / "t.csv").write_text(f"d\n{cell}\n")
        table, features = typed_features(open_table(tmp_path / "t.csv"), {"d": "date"}, {})
        return table.frame.select(features).collect().item()

    assert read_dates("20250425") == read_dates("45772") == APRIL_25
    with pytest.raises(InputError, match='"7", which is not a date'):
        read_dates("7")


def test_text_that_was_kept_from_a_spreadsheet_reads_back_as_it_was(tmp_path):
    write_table([pl.DataFrame({"a": ["-10% off", "=x"], "r": 1})], tmp_path / "out.csv")
    assert read_log(tmp_path / "out.csv", action="a", reward="r").actions.labels == (
        "-10% off",
        "=x",
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("l.csv", "x,a,r\n1,p,1\n2,q,1,9\n3,p,1\n", "row 3 has 4 cells, but the header has 3"),
        ("l.csv", 'x,a,r\n1,p,1\n"2,q,1\n3,p,1\n', "row 3 has a quote"),
        ("l.csv", 'x,a,r\nu,p,1\n5" nail,p,1\nv,p,1\n', "row 3 has a quote"),
        ("l.jsonl", '{"a": 1, "r": 1}\n{"a": 1, "r": NaN}\n', "row 2 .*write null"),
        ("l.json", '[{"a": 1, "r": 1},\n{"a": 1, "r": 1}]\n', "row 1 .*one object on each line"),
        ("l.csv", "@action,a,r\n1,p,1\n", '"@action" cannot be'),
    ],
)
def test_a_malformed_row_is_named(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(text, name=name)


def test_numbers_with_a_unit_get_a_word(read):
    log = read("x,a,r\n" + "".join(f"{n} kg,p,1\n" for n in range(20)))
    assert 'row 2: "x" is not a number' in log.warnings[0]


def test_a_column_in_the_names_of_folders(tmp_path):
    for action in "pq":
        write_table([pl.DataFrame({"r": [1]})], tmp_path / f"a={action}" / "0.parquet")
    assert read_log(tmp_path, action="a", reward="r").summary()["actions"] == {"p": 1, "q": 1}
