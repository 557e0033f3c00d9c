"""A value means the same by every way in."""

from datetime import UTC, date, datetime, time, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from nextbest import InputError, evaluate, read_log
from nextbest.data import spellings
from nextbest.data.features import CellReader
from nextbest.sources.write import write_table
from tests.serving.runs import Step, at_random, indifferent, journal, policy_for

FLAGS = {"action": "a", "reward": "r"}


def column(log, name):
    return pl.concat(log.parts).sort("@row")[name].to_list()


def written(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return tmp_path / name


@pytest.fixture
def prices(tmp_path):
    """Prefers the dearest of three prices, which its log spelled with two decimals."""
    log = read_log(written(tmp_path, "l.csv", "x,a,r\n1,9.90,0\n2,14.95,0\n3,19.90,0\n"), **FLAGS)
    worth = [[float(label) for label in log.actions.labels]]
    return policy_for(log, lambda g, state: g.op("Add", g.zeros(state, 3), worth))


def test_an_action_is_found_by_the_number_that_it_spells(prices, tmp_path):
    decision = prices.decide({"x": 1}, [9.90, 14.95, 19.90])
    assert (decision.action, len(decision.scores), decision.warnings) == ("19.90", 3, ())
    rows = pl.DataFrame({"x": [1, 2], "a": [19.9, 9.9], "r": [1, 0], "open": [[9.9, 19.9]] * 2})
    assert evaluate(rows, prices, available="open", propensity=0.5).estimates
    assert evaluate(tmp_path / "l.csv", always=19.9, **FLAGS).episodes == 3
    journal(tmp_path / "j", [Step({"x": 1}, available=[9.9, 14.95])], prices)
    assert read_log(tmp_path / "j").actions.labels == ("14.95", "9.90")


def test_what_was_passed_over_is_said(prices, caplog):
    decision = prices.decide({"y": 1}, iter([9.9, 24.9]))
    assert decision.action == "9.90"
    assert '"24.9"' in decision.warnings[0]
    assert "none of the policy's features" in decision.warnings[1]
    assert len(caplog.records) == 2
    assert not prices.decide({"X": None}).warnings


@pytest.mark.parametrize(
    ("logged", "sent"),
    [
        ("2.50", 2.5),
        ("True", True),
        ("2e-05", 2e-05),
        (2e-05, 2e-05),
        (2.5, "2.50"),
        (datetime(2025, 4, 25, 9), datetime(2025, 4, 25, 9)),
        ("2025-04-25T09:00:00", np.datetime64("2025-04-25T09:00")),
        (date(2025, 4, 25), "2025-04-25"),
        (timedelta(hours=1), np.timedelta64(60, "m")),
    ],
)
def test_a_label_is_found_however_it_comes(logged, sent):
    policy = indifferent(
        read_log(pl.DataFrame({"c": [logged], "a": "p", "r": 0}), **FLAGS, categorical="c")
    )
    encoder = policy.manifest.encoder
    assert encoder.encode_row(policy.cells.read({"c": sent})).tolist() == [1]
    assert encoder.encode(policy.typed(pd.DataFrame({"c": [sent] * 2001})))[-1].tolist() == [1]


def test_labels_that_a_log_told_apart_stay_apart():
    log = read_log(
        pl.DataFrame({"c": ["007", "1.1", "1.10"], "a": "p", "r": 0}), **FLAGS, categorical="c"
    )
    (vocabulary,) = indifferent(log).manifest.encoder.blocks[0].vocabularies
    assert vocabulary.code_each(["007", "7", "1.1", "1.10"]) == [1, 0, 2, 3]


@pytest.mark.parametrize("first", ["a policy that has both", "one that has neither"])
def test_names_that_differ_in_case_stay_two_features(tmp_path, first):
    policy = indifferent(read_log(pl.DataFrame({"x": [1], "X": [2], "a": "p", "r": 0}), **FLAGS))
    assert np.isnan(policy.cells.read({"X": 2})["x"])
    with pytest.raises(InputError, match='lacks "x"'):
        policy.predict(pl.DataFrame({"X": [2]}))
    steps = [Step({"X": 5}), Step({"x": 1, "X": 2})]
    journal(tmp_path / "j", steps, policy if "both" in first else at_random())
    log = read_log(tmp_path / "j")
    assert (column(log, "x"), column(log, "X")) == ([None, 1], [5, 2])


def test_a_vector_comes_back_from_the_journal(tmp_path):
    journal(tmp_path / "j", [Step({"emb": [0.12, -1.3], "ids": [3]}), Step({"emb": [1, 0]})])
    log = read_log(tmp_path / "j")
    assert log.features == {"emb.0": "number", "emb.1": "number", "ids": "list"}
    journal(
        tmp_path / "k", [Step({"emb": v}) for v in ([1, 0], "[0.5, 2]", None)], indifferent(log)
    )
    assert column(read_log(tmp_path / "k"), "emb.1") == [0, 2, None]


def test_numbers_and_text_in_one_journal_read_as_the_service_read_them(tmp_path):
    policy = indifferent(read_log(written(tmp_path, "l.csv", "x;a;r\n1.200,5;p;0\n"), **FLAGS))
    journal(tmp_path / "j", [Step({"x": x}) for x in ("1.200,5", 1.234, "1.234", 7)], policy)
    assert column(read_log(tmp_path / "j"), "x") == [1200.5, 1.234, 1234, 7]


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        ('["Tom\'s offer", "none"]', ["Tom's offer", "none"]),
        ('["10% off, free post"]', ["10% off, free post"]),
        ("[\"Tom's offer\", 'a, b']", ["Tom's offer", "a, b"]),
        ("['p' 'q']", ["p", "q"]),
        ("[9.90, 10, null]", ["9.90", "10"]),
        ("[p, q]", ["p", "q"]),
        ("p|q", ["p", "q"]),
        ("[]", []),
    ],
)
def test_a_list_as_text(text, listed):
    assert spellings.items_of(text) == listed
    cells = pl.DataFrame({"c": [text, None, "z"]}).select(spellings.items(pl.col("c"), pl.String))
    assert cells["c"].to_list() == [listed, None, ["z"]]


@pytest.mark.parametrize(
    ("logged", "sent", "read"),
    [
        ([0.5, 1.5], "[0.12, -1.3]", {"c.0": 0.12, "c.1": -1.3}),
        ([0.5, 1.5], "[ 1.  -1.3]", {"c.0": 1, "c.1": -1.3}),
        ("[0.5, 1.5]", [3, 4], {"c.0": 3, "c.1": 4}),
        ({"age": 1}, '{"age": 30}', {"c.age": 30}),
        (timedelta(1), np.timedelta64(90, "s"), {"c": 90}),
        (timedelta(1), np.timedelta64(90 * 10**9, "ns"), {"c": 90}),
        (timedelta(1), "1 days 00:01:30", {"c": 86_490}),
        (timedelta(1), "-PT1M30S", {"c": -90}),
        (time(9), "14:00:00", {"c": 50_400}),
        ("9:30", time(14), {"c": 50_400}),
        (date(2025, 1, 1), "Jan 3, 1970 6:00 PM", {"c": 2.75}),
        (date(2025, 1, 1), np.datetime64("1970-01-03T06:00:00.000000000"), {"c": 2.25}),
    ],
)
def test_decide_and_predict_agree(logged, sent, read):
    policy = indifferent(read_log(pl.DataFrame({"c": [logged], "a": "p", "r": 0}), **FLAGS))
    assert policy.cells.read({"c": sent}) == read
    assert policy.typed(pd.DataFrame({"c": [sent]})).drop("@row").row(0, named=True) == read


NUMERALS = st.lists(
    st.sampled_from([*"1290.,-(): %$e", "000", "EUR", " PM", "PT", "S"]), max_size=7
)
DAYS = st.tuples(
    st.datetimes(datetime(1971, 1, 1), datetime(2060, 1, 1)),
    st.sampled_from(spellings.DAYS),
    st.sampled_from(["", " %H:%M", "T%H:%M:%S.%fZ", " %H:%M:%S-07:00", "T%H:%M+0530", " %I:%M %p"]),
)


@given(st.lists(NUMERALS.map("".join), min_size=40, max_size=40))
@settings(max_examples=10)
def test_a_cell_and_a_column_spell_numbers_alike(texts):
    for way in ("plain", *spellings.MARKS, "duration"):
        in_column = pl.select(spellings.spelled(pl.lit(pl.Series(texts)), way)).to_series()
        for text, value in zip(texts, in_column, strict=True):
            if value is not None:
                assert CellReader({"c": "number"}, {"c": way}).read({"c": text})["c"] == value


@given(DAYS)
def test_a_cell_and_a_column_spell_dates_alike(drawn):
    moment, day, clock = drawn
    text = moment.strftime(day + clock)
    value = pl.select(spellings.spelled(pl.lit(text), day)).item()
    assert CellReader({"c": "date"}, {"c": day}).read({"c": text})["c"] == pytest.approx(
        value, abs=1e-9
    )
    assert abs(value - moment.replace(tzinfo=UTC).timestamp() / 86_400) < 1


LONG = [1_700_000_000_000_000_003, 1_700_000_000_000_000_001, 1_700_000_000_000_000_002]


def test_long_integers_order_rows_exactly(tmp_path):
    rows = pl.DataFrame({"t": LONG, "e": 1, "a": "p", "r": [3, 1, 2]})
    last = pl.DataFrame({"t": 1.0, "e": 1, "a": "p", "r": 0})
    rows.write_csv(tmp_path / "l.csv")
    written(tmp_path, "l.jsonl", rows.write_ndjson() + last.write_ndjson())
    for source in (tmp_path / "l.csv", tmp_path / "l.jsonl", [rows, last]):
        log = read_log(source, **FLAGS, episode="e", time="t")
        assert pl.concat(log.parts)["@reward"].to_list()[-3:] == [1, 2, 3]
    with pytest.raises(InputError, match=r"row 1: .* too long to order"):
        read_log([rows, last.with_columns(t=1.7e18)], **FLAGS, episode="e", time="t")
    ids = pd.DataFrame({"id": pd.array([*LONG, None], "Int64"), "a": "p", "r": 0})
    assert column(read_log(ids, **FLAGS, categorical="id"), "id") == [*map(str, LONG), None]


def test_an_episode_is_one_across_files_and_never_nan(tmp_path):
    files = [written(tmp_path, f"{n}.csv", f"e,a,r\n{e},p,1\n") for n, e in enumerate(["5.0", 5])]
    assert read_log(files, **FLAGS, episode="e").size.episodes == 1
    for ids in ([1.0, float("nan")], ["1", "nan"]):
        with pytest.raises(InputError, match=r"row 2: .*needs its episode"):
            read_log(pl.DataFrame({"e": ids, "a": "p", "r": 1}), **FLAGS, episode="e")


def test_a_word_among_the_numbers_of_a_workbook_is_kept(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "l.xlsx") as book:
        sheet = book.add_worksheet()
        for at, row in enumerate([("x", "a", "r"), (1e-12, 10, 1), ("NA", 20, 1), (2, "None", 1)]):
            sheet.write_row(at, 0, row)
    log = read_log(tmp_path / "l.xlsx", **FLAGS)
    assert (log.actions.labels, column(log, "x")) == (("10", "20", "None"), [1e-12, None, 2])


def test_times_with_and_without_a_zone(caplog):
    naive = pl.DataFrame({"t": [datetime(1970, 1, 1, 9)], "a": "p", "r": 0})
    zoned = naive.with_columns(pl.col("t").dt.replace_time_zone("Etc/GMT+7"))
    local, world = (indifferent(read_log(rows, **FLAGS)) for rows in (naive, zoned))
    for sent in (
        "1970-01-01T09:00:00-07:00",
        datetime(1970, 1, 1, 9, tzinfo=timezone(-timedelta(hours=7))),
    ):
        assert local.cells.read({"t": sent}) == {"t": 16 / 24}
        assert "expects times without" in local.decide({"t": sent}).warnings[0]
        assert not world.decide({"t": sent}).warnings
    assert "has no time zone" in world.decide({"t": "1970-01-01 09:00"}).warnings[0]
    assert not local.decide({"t": "1970-01-01"}).warnings
    with caplog.at_level("INFO", "nextbest"):
        caplog.clear()
        local.predict(zoned)
    assert "expects times without" in caplog.text
    both = read_log([naive, zoned], **FLAGS)
    assert column(both, "t") == pytest.approx([9 / 24, 16 / 24])
    assert "mixes times" in both.warnings[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x,a,r\n2025-04-25 09:00:00,p,1\n", "x,a,r\n1745571600,p,1\n"),
        ("x,a,r\n1745571600,p,1\n", "x,a,r\n2025-04-25 09:00:00,p,1\n"),
        ('x,a,r\n"1,234",p,1\n', "x;a;r\n1,234;p;1\n"),
        ("x,a,r\n25/04/2025,p,1\n", "x,a,r\n04/25/2025,p,1\n"),
        (datetime(2025, 4, 25), 1745571600),
        (datetime(2025, 4, 25), "x,a,r\n1745571600,p,1\n"),
    ],
)
def test_files_that_write_a_column_two_ways_are_both_named(tmp_path, first, second):
    for name, content in (("first", first), ("second", second)):
        if isinstance(content, str):
            written(tmp_path, f"{name}.csv", content)
        else:
            write_table([pl.DataFrame({"x": content, "a": "p", "r": 1})], tmp_path / f"{name}.pq")
    with pytest.raises(InputError, match=r"(?=.*first\.)(?=.*second\.)"):
        read_log(tmp_path, **FLAGS)
    assert read_log(tmp_path, **FLAGS, ignore="x").size.rows == 2


@pytest.mark.parametrize(
    ("text", "told", "day"),
    [
        ("03/04/1970", "DD/MM/YYYY", 92),
        ("03/04/1970 12:00", "%m/%d/%Y %H:%M", 62.5),
        ("70|04|03", "%y|%m|%d", 92),
    ],
)
def test_a_date_format_settles_it_for_the_log_and_for_requests(text, told, day):
    rows = pl.DataFrame({"d": text, "a": "p", "r": 0})
    log = read_log(rows, **FLAGS, date_format=told)
    policy = indifferent(log)
    assert column(log, "d") == [policy.cells.read({"d": text})["d"]] == [day]
    assert policy.typed(rows)["d"].item() == day
    with pytest.raises(InputError, match="not the format of a date"):
        read_log(rows, **FLAGS, date_format="dayfirst")


def test_an_accent_is_one_however_it_is_stored_and_near_twins_are_named():
    log = read_log(pl.DataFrame({"a": ["caf\u00e9", "cafe\u0301", "tea", "Tea."], "r": 0}), **FLAGS)
    assert log.summary()["actions"] == {"Tea.": 1, "caf\u00e9": 2, "tea": 1}
    assert '"Tea.", "tea"' in log.warnings[0]


def test_a_time_of_day_is_taken_as_it_stands():
    log = read_log(pl.DataFrame({"t": ["14:00:00+02:00"], "a": "p", "r": 1}), **FLAGS)
    sent = CellReader(log.features, log.spellings).read({"t": "14:00:00+02:00"})
    assert column(log, "t") == [sent["t"]] == [14 * 3600]


def test_a_run_that_recorded_no_zones_warns_of_none():
    log = read_log(pl.DataFrame({"t": [datetime(2025, 1, 1)], "a": "p", "r": 1}), **FLAGS)
    policy, row = indifferent(log), {"t": "2025-01-01T09:00Z"}
    assert policy.decide(row).warnings
    assert not policy.revised(profile=None).decide(row).warnings


def test_categories_that_polars_cannot_print():
    odd = {"gap": pd.to_timedelta([1, 2], "s"), "id": [b"\xff", b"a"]}
    rows = pd.DataFrame(odd).astype("category").assign(a="p", r=1)
    assert column(read_log(rows, **FLAGS, ignore="id"), "gap") == [1, 2]
