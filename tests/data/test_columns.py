from datetime import date

import pandas as pd
import polars as pl
import pytest

from nextbest import InputError, read_log
from nextbest.data.features import CellReader


def test_kinds_of_feature(read):
    text = "n,flag,city,day,zip,tags,a,r\n1.5,yes,Porto,2025-04-25,4000,x|y,p,1\n,no,,,1000,,q,0\n"
    assert read(text, categorical="zip", lists="tags").features == {
        "n": "number",
        "flag": "boolean",
        "city": "label",
        "day": "date",
        "zip": "label",
        "tags": "list",
    }


def test_patterns_choose_columns_and_roles_are_never_features(read):
    text = ",x1,x2,x3,y,z,a,r\n0,1,2,3,4,5,p,1\n"
    assert list(read(text).features) == ["x1", "x2", "x3", "y", "z"]
    log = read(text, features="x*,r", ignore="x2", confounders="x3,z")
    assert (list(log.features), list(log.confounders)) == (["x1"], ["x3", "z"])


def test_a_struct_is_its_fields():
    rows = pl.DataFrame([{"s": {"u": 1.0, "v": {"w": "k"}}, "a": 1, "r": 0}])
    assert read_log(rows, action="a", reward="r").features == {"s.u": "number", "s.v.w": "label"}


@pytest.mark.parametrize(
    ("cells", "labels"), [("2 10", (2, 10)), ("007 7", ("007", "7")), ("0.5 1", (0.5, 1.0))]
)
def test_actions_keep_their_type(read, cells, labels):
    log = read("a,r\n" + "".join(f"{cell},1\n" for cell in cells.split()))
    assert log.actions.labels == labels
    assert type(log.actions.labels[0]) is type(labels[0])


def test_a_pandas_frame_reads_as_a_polars_one():
    cells = {
        "x": [1.0, None],
        "c": ["u", None],
        "d": [date(2025, 1, 1)] * 2,
        "a": [1, 2],
        "r": [0, 1],
    }
    logs = [read_log(kind(cells), action="a", reward="r") for kind in (pd.DataFrame, pl.DataFrame)]
    assert pl.concat(logs[0].parts).equals(pl.concat(logs[1].parts))


@pytest.mark.parametrize("cell", ["0", "", "1.2", "-0.1", "inf"])
def test_a_bad_propensity_is_refused_with_its_row(read, cell):
    with pytest.raises(InputError, match=r'log\.csv, row 3: "p" is .*leave out --propensity'):
        read(f"a,r,p\nu,1,0.5\nu,1,{cell}\n", propensity="p")


@pytest.mark.parametrize(("given", "chance"), [("0.25", 0.25), ("1/4", 0.25), (0.5, 0.5)])
def test_one_propensity_for_all_rows(read, given, chance):
    assert pl.concat(read("a,r\nu,1\n", propensity=given).parts)["@propensity"].item() == chance


@pytest.mark.parametrize("cell", ["", "inf", "nan", "lots"])
def test_a_bad_reward_is_refused_with_its_row(read, cell):
    with pytest.raises(InputError, match=r'row 3: "r" is'):
        read(f"a,r\nu,1\nu,{cell}\n")


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a,margin\nu,1\n", {"reward": "margn"}, 'Did you mean "margin"'),
        ("a,r\nu,1\n", {"ignore": "x*"}, r'no column "x\*" \(--ignore\)'),
        ("a,r\nu,1\n", {"reward": None}, "--reward is missing"),
        ("a,r\nu,1\n", {"episod": "a"}, 'Did you mean "episode"'),
        ("a,r\n", {}, "has no rows"),
        ("", {}, "is empty"),
        ("a,r,r\nu,1,2\n", {}, 'two columns named "r"'),
        ("a,r,d\nu,1,2\n", {"terminal": "d"}, "row 2.*true or false"),
    ],
)
def test_refusals_name_the_cause(read, text, columns, message):
    with pytest.raises(InputError, match=message):
        read(text, **columns)


def test_a_missing_file_suggests_its_neighbour(read, tmp_path):
    read("a,r\nu,1\n", name="loans.csv")
    with pytest.raises(InputError, match=r'Did you mean "loans\.csv"'):
        read_log(tmp_path / "laons.csv", action="a", reward="r")


def test_a_list_of_floats_is_a_vector():
    rows = pl.DataFrame({"v": [[0.5, 1.5], [2.5]], "ids": [[1], [2]], "a": "p", "r": 1})
    log = read_log(rows, action="a", reward="r")
    assert log.features == {"v.0": "number", "v.1": "number", "ids": "list"}
    assert pl.concat(log.parts)["v.1"].to_list() == [1.5, None]
    assert CellReader(log.features, {}).read({"v": [3, 4]}) == {"v.0": 3, "v.1": 4, "ids": []}


def test_available_actions_with_another_separator_are_refused(read):
    with pytest.raises(InputError, match=r'holds "p;q"\. Separate actions with \|'):
        read("a,r,open\np,1,p;q\nq,1,q\n", available="open")


def test_actions_that_differ_only_in_case_get_a_warning(read):
    assert '"Email", "email"' in read("a,r\nEmail,1\nemail,1\ncall,1\n").warnings[0]
