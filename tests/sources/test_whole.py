"""A source is read whole and once, or refused by name."""

import bz2
import lzma
import re
from datetime import date, datetime

import pandas
import polars as pl
import pyreadstat
import pytest
import xlsxwriter

from nextbest import InputError, memory, read_log
from nextbest.sources.registry import open_table

CSV = b"a,r\nmail,1\nnone,0\n"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            pl.read_csv(CSV).write_parquet(folder / name)
        else:
            (folder / name).write_bytes(content)
    return folder


def cells(source, **options):
    table = open_table(source, **options)
    return table.collect(table.frame.drop("@row"))


@pytest.mark.parametrize(
    ("files", "rows"),
    [
        ({"a.parquet": None, "000000_0": None, "000001_0": None, "000002_0": b""}, 6),
        ({"a.csv": CSV, "b.csv.bz2": bz2.compress(CSV), "c.CSV.xz": lzma.compress(CSV)}, 6),
        ({"part-00000.json": b"", "part-00001.json": b'{"a": 1}\n', "part-00002.csv": b"\n"}, 1),
        ({"_day=1/a.csv": CSV, "_day=2.pdf/a.csv": CSV}, 4),
        ({"a.csv": CSV, ".a.csv.crc": b"1", "_SUCCESS": b"", "README.txt": b"Sales"}, 2),
    ],
)
def test_a_folder_is_read_whole(tmp_path, files, rows):
    assert open_table(fill(tmp_path, files)).rows == rows
    assert open_table(tmp_path / "**").rows == rows


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, f'holds "{name}"') for name in ("b.csv.zst", "b.orc", "b.dat", "000000_0")),
        *((name, f'holds "{name}"') for name in ("_b.csv", "_temporary/0/b.csv", "old/b.zip")),
        ("a.csv.gz", 'both "a.csv" and "a.csv.gz"'),
        ("a.parquet", 'both "a.csv" and "a.parquet"'),
        (".hoodie/hoodie.properties", "a Hudi table"),
        ("metadata/v1.metadata.json", "an Iceberg table"),
        ("schema/schema-0", "a Paimon table"),
        ("_spark_metadata/0", "a Spark stream"),
        ("ducklake-0197.parquet", "a DuckLake table"),
    ],
)
def test_or_refused_by_name(tmp_path, name, message):
    fill(tmp_path, {"a.csv": CSV, name: CSV})
    with pytest.raises(InputError, match=re.escape(message)):
        open_table(tmp_path)


def test_a_glob_takes_in_no_unfinished_write(tmp_path):
    fill(tmp_path, {"a.csv": CSV, "_temporary/0/a.csv": CSV})
    assert open_table(tmp_path / "*.csv").rows == 2
    with pytest.raises(InputError, match="unfinished write"):
        open_table(tmp_path / "**/*.csv")


def test_links_are_followed_but_no_file_is_read_twice(tmp_path):
    fill(tmp_path, {"log/a.csv": CSV, "far/b.csv": CSV})
    (tmp_path / "log/more").symlink_to(tmp_path / "far")
    assert open_table(tmp_path / "log").rows == 4
    with pytest.raises(InputError, match=r"matches the folder .*more"):
        open_table(tmp_path / "log/*")
    for link in (tmp_path / "log/latest.csv").symlink_to, (tmp_path / "log/latest.csv").hardlink_to:
        link(tmp_path / "log/a.csv")
        with pytest.raises(InputError, match=r"latest\.csv is named twice, also as .*a\.csv"):
            open_table(tmp_path / "log")
        (tmp_path / "log/latest.csv").unlink()
    (tmp_path / "log/gone.csv").symlink_to(tmp_path / "nothing")
    with pytest.raises(InputError, match=r"gone\.csv is a broken link"):
        open_table(tmp_path / "log")


def test_the_index_that_pandas_saved_is_no_feature(tmp_path, mailing):
    mailing.rename({"n": "__index_level_0__"}).write_parquet(tmp_path / "a.parquet")
    assert list(read_log(tmp_path / "a.parquet", action="a", reward="r").features) == ["x", "city"]


def workbook(path, formats, rows, **options):
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        sheet.write_row(1, 1, ["a", "r", *formats])
        for at, row in enumerate(rows, 2):
            sheet.write_row(at, 1, ["mail", 1])
            for column, (shown, cell) in enumerate(zip(formats.values(), row, strict=True), 3):
                if cell == "#NAME?":
                    sheet.write_formula(at, column, "=nothing()", None, cell)
                else:
                    sheet.write(at, column, cell, book.add_format({"num_format": shown}))
    return path


@pytest.mark.parametrize("date_1904", [False, True])
def test_durations_and_times_of_day_in_a_workbook_are_seconds(tmp_path, date_1904):
    formats = {"took": "[h]:mm:ss", "at": "hh:mm", "gap": "[h]:mm", "opens": "h:mm AM/PM"}
    rows = [(1.25, 0.5, "-", "-"), (0.5, 0.75, 2, 0.25)]
    path = workbook(tmp_path / "a.xlsx", formats, rows, date_1904=date_1904)
    found = pl.concat(read_log(path, action="a", reward="r").parts).select(list(formats))
    assert found.rows() == [(108_000, 43_200, None, None), (43_200, 64_800, 172_800, 21_600)]


@pytest.mark.parametrize("at", [0, 3, 6])
def test_a_formula_that_failed_is_named_by_its_cell(tmp_path, at):
    rows = [(1, "#NAME?" if row == at else 2) for row in range(7)]
    with pytest.raises(InputError, match=rf"cell E{at + 3} is #NAME\?"):
        open_table(workbook(tmp_path / "a.xlsx", {"x": "0", "y": "0"}, rows))


@pytest.mark.parametrize(
    ("ending", "write"),
    [("dta", "dta"), ("sav", "sav"), ("zsav", "sav"), ("xpt", "xport"), ("por", "por")],
)
def test_stata_spss_and_sas(tmp_path, ending, write, monkeypatch):
    monkeypatch.setattr(memory, "BATCH", 8)  # two rows at a time
    rows = {"A": ["mail", "none", "mail", "none"], "R": [1.5, None, 3, 4]}
    rows |= {"DAY": [date(2025, 4, 25)] * 4, "AT": [datetime(2025, 4, 25, 9, 30)] * 4}
    path = tmp_path / f"a.{ending}"
    options = {"compress": True} if ending == "zsav" else {}
    getattr(pyreadstat, f"write_{write}")(pandas.DataFrame(rows), path, **options)
    assert cells(path).to_dict(as_series=False) == rows
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=rf"a\.{ending} cannot be read"):
        open_table(path)


def test_missing_values_labels_and_dates_of_stata(tmp_path):
    rows = {"arm": [1, 2, 1], "died": [0, 1, 1], "income": [10, 99, 20], "age": [30, "a", "b"]}
    pyreadstat.write_dta(
        pandas.DataFrame(rows | {"day": [0, 1, 23_856]}),
        tmp_path / "a.dta",
        variable_value_labels={
            "arm": {1: "drug", 2: "placebo"},
            "died": {0: "alive", 1: "dead"},
            "income": {99: "99 or more"},
        },
        missing_user_values={"age": ["a", "b"]},
        variable_format={"day": "%tdDD/NN/CCYY"},
    )
    assert cells(tmp_path / "a.dta")["day"][2] == date(2025, 4, 25)
    log = read_log(tmp_path / "a.dta", action="arm", reward="died")
    assert log.actions.labels == ("drug", "placebo")
    found = pl.concat(log.parts).select("@reward", "income", "age").rows()
    assert found == [(0, 10, 30), (1, 99, None), (1, 20, None)]


def test_a_published_stata_file_is_what_pandas_reads(public_data):
    path = public_data / "trials/nsw_mixtape.dta"
    assert cells(path).to_dict(as_series=False) == pandas.read_stata(path).to_dict("list")


def test_a_table_is_read_whatever_it_is_called_and_scripts_are_not(tmp_path):
    (tmp_path / "manifest").mkdir()
    for name in ("license.csv", "manifest/b.csv", "export.sql", "license.txt"):
        (tmp_path / name).write_text("a,r\nx,1\ny,2\n")
    assert read_log(tmp_path, action="a", reward="r").summary()["rows"] == 4
