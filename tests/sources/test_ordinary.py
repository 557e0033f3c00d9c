"""Files and frames as other tools write them."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from nextbest import InputError, read_log
from nextbest.data import layout
from nextbest.files import Scratch
from nextbest.sources.write import write_table
from tests.serving.runs import indifferent

FLAGS = {"action": "a", "reward": "r"}


def cells(log):
    return pl.concat(log.parts).select(list(log.features)).to_dict(as_series=False)


def read(folder, text, name="log.csv", **flags):
    (folder / name).write_text(text)
    return read_log(folder / name, **FLAGS | flags)


def test_a_glob_keeps_the_column_in_the_names_of_folders(tmp_path):
    for value in ("north", "__HIVE_DEFAULT_PARTITION__"):
        write_table([pl.DataFrame({"a": "p", "r": 1})], tmp_path / f"g/x={value}/0.parquet")
    assert cells(read_log(tmp_path / "g/*/*.parquet", **FLAGS)) == {"x": [None, "north"]}


def test_a_key_that_one_file_of_json_lines_never_has_is_missing(tmp_path):
    for name, more in enumerate(["", ', "x": 2', ""]):
        (tmp_path / f"{name}.jsonl").write_text(f'{{"a": "p", "r": 1{more}}}\n')
    assert cells(read_log(tmp_path, **FLAGS)) == {"x": [None, 2, None]}


def test_packed_parquet(tmp_path):
    rows = pl.DataFrame({"x": 2, "a": "p", "r": 1})
    write_table([rows], tmp_path / "whole.parquet.gz")
    rows.write_parquet(tmp_path / "pages.parquet.gz", compression="gzip")
    assert cells(read_log(tmp_path, **FLAGS)) == {"x": [2, 2]}


def test_a_hidden_sheet_is_passed_over(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "log.xlsx") as book:
        for name in ("hidden", "shown"):
            pl.DataFrame({"x": name, "a": "p", "r": 1}).write_excel(book, name)
        book.worksheets()[1].activate()
        book.worksheets()[0].hide()
    assert cells(read_log(tmp_path / "log.xlsx", **FLAGS)) == {"x": ["shown"]}


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("# of visits,a,r\n3,p,1\n", {"# of visits": [3]}),
        ("# Loans, by funder, 2025\nx,a,r\n3,p,1\n", {"x": [3]}),
        ("# Loans\n# of May\n# of visits,a,r\n3,p,1\n", {"# of visits": [3]}),
        ("'=id,a,r\n3,p,1\n", {"=id": [3]}),
        ("t,a,r\n1970-01-01T23:00-07:00,p,1\n", {"t": [1.25]}),
        ("t,a,r\n1970-01-01 23:00:00 -0700,p,1\n", {"t": [1.25]}),
        (
            'x  city a r\n 3 "New York" p 1\nNA Faro   q 0\n',
            {"x": [3, None], "city": ["New York", "Faro"]},
        ),
        (
            'u,a,r\n"{""age"": 3}",p,1\n"{""zip"": ""N1""}",p,1\n',
            {"u.age": [3, None], "u.zip": [None, "N1"]},
        ),
    ],
)
def test_text(tmp_path, text, found):
    assert cells(read(tmp_path, text)) == found


def test_what_is_not_read_is_named(tmp_path):
    with pytest.raises(InputError, match="this is an R data file"):
        read(tmp_path, "X\n\0", "log.rds")
    with pytest.raises(InputError, match="row names"):
        read(tmp_path, 'a r\n"1" p 1\n', "log.txt")
    with pytest.raises(InputError, match="a line is longer than the limit"):
        read(tmp_path, "a,r\np," + "1" * (layout.MOST_LINE_BYTES + 9) + "\np,1\n")


def test_the_public_trials(public_data):
    trials = public_data / "trials"
    assert read_log(trials / "ACTG175.txt", action="arms", reward="cd420").size.rows == 2139
    flags = {"action": "qsmk", "reward": "wt82_71"}
    with pytest.raises(InputError, match="--missing-reward skip"):
        read_log(trials / "NHEFS.xls", **flags)
    log = read_log(trials / "NHEFS.xls", **flags, missing_reward="skip")
    assert (log.size.rows, log.counts["waiting"]) == (1566, 63)


@pytest.mark.parametrize(
    ("given", "found"),
    [
        (pd.cut([1, 9], [0, 5, 10]), {"x": ["(0, 5]", "(5, 10]"]}),
        (np.array(["1970-01-03", "NaT"], "datetime64[s]"), {"x": [2, None]}),
        (np.array([90, "NaT"], "timedelta64[s]"), {"x": [90, None]}),
        (pd.to_datetime(["1970-01-01 23:00-07:00", None]), {"x": [1.25, None]}),
        (pd.period_range("1970-01", periods=2, freq="M"), {"x": [0, 31]}),
        ([np.array([0.5, 2]), None], {"x.0": [0.5, None], "x.1": [2, None]}),
        ([[1, 0.5], (2, 3)], {"x.0": [1, 2], "x.1": [0.5, 3]}),
        ([1, "N/A"], {"x": [1, None]}),
        (pd.array([True, None], "boolean"), {"x": [1, None]}),
        (pd.Categorical([2, None]), {"x": ["2", None]}),
        (np.array([1, 2], "float16"), {"x": [1, 2]}),
    ],
)
def test_the_columns_of_pandas(given, found):
    assert cells(read_log(pd.DataFrame({"x": given, "a": "p", "r": 1}), **FLAGS)) == found


@pytest.mark.parametrize(
    "odd",
    [
        [1j, 2j],
        [object(), {1}],
        [np.eye(2), None],
        [{"k": 1}, [1]],
        [b"\xff", None],
        [10**50, 1],
        [[0.5] * 10_001] * 2,
    ],
    ids=range(7),
)
def test_an_ignored_column_never_matters(odd):
    rows = pd.DataFrame({"odd": odd, "x": [1, 2], "a": "p", "r": 1})
    assert cells(log := read_log(rows, **FLAGS, ignore="odd")) == {"x": [1, 2]}
    assert len(indifferent(log).predict(rows)) == 2


def test_what_is_no_frame_is_refused():
    with pytest.raises(InputError, match="not a Series"):
        read_log(pd.Series([1]), **FLAGS)
    with pytest.raises(InputError, match='two columns named "1"'):
        read_log(pd.DataFrame({1: [0], "1": [0], "a": "p", "r": 1}), **FLAGS)


@pytest.fixture
def policy():
    return indifferent(read_log(pl.DataFrame({"x": [1], "y": [1], "a": "p", "r": 1}), **FLAGS))


def test_predict_answers_a_row_of_blanks_but_not_an_empty_line(policy, tmp_path, caplog):
    caplog.set_level("INFO", "nextbest")
    (tmp_path / "t.csv").write_text('x,y,note\n1,1,"a\n\nb"\n,,\n\n-1,1,\n\n')
    assert policy.predict(tmp_path / "t.csv", keep="x")["x"].to_list() == ["1", None, "-1"]
    assert "blank in 1 row, first at" in caplog.text
    assert "t.csv, row 3" in caplog.text


def test_any_column_can_be_kept(policy, tmp_path):
    rows = pl.DataFrame(
        {"x": 1, "y": 1, "a\nb": 2, "action": "u", "logged_action": "v", "id": b"\xff"}
    )
    write_table([policy.predict(rows, keep=rows.columns[2:])], tmp_path / "out.csv")
    kept = {"a\nb": 2, "logged_logged_action": "u", "logged_action": "v", "id": "ff"}
    assert kept.items() < pl.read_csv(tmp_path / "out.csv").row(0, named=True).items()


def test_the_scratch_files_of_a_killed_process_are_swept(tmp_path, monkeypatch):
    script = "import os, nextbest.files as s; (kept := s.Scratch()).folder; os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert len(list(tmp_path.iterdir())) == 1
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    living = [Scratch(), Scratch()]
    assert {each.folder for each in living} == set(tmp_path.iterdir())
