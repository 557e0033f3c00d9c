"""Journals over time: the migration from format 1, and archives."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import polars as pl
import pytest

from harness.shop import Shop
from nextbest import InputError, archive, monitor, read_log
from nextbest.journal import archive as archiving
from nextbest.journal import rows as journal_rows
from nextbest.journal.format import open_to_write
from nextbest.journal.records import UnknownIdError
from tests.promises.runs import STORED
from tests.serving.runs import at_random

# SQLite calls the tracer before each statement, so this dies with the migration all but committed.
KILLED = """
import os, sqlite3, sys, pathlib
from nextbest.journal.format import open_to_write
connect = sqlite3.connect
def traced(*arguments, **options):
    sql = connect(*arguments, **options)
    sql.execute("PRAGMA cache_size = 1")
    sql.set_trace_callback(lambda statement: statement == "COMMIT" and os._exit(9))
    return sql
sqlite3.connect = traced
open_to_write(pathlib.Path(sys.argv[1]))
"""


def restored(name, folder):
    with closing(sqlite3.connect(path := folder / "journal.sqlite")) as database:
        database.executescript((STORED / name).read_text())
        database.execute("PRAGMA journal_mode = WAL")
    return path


def content(path):
    with closing(sqlite3.connect(path)) as sql:
        tables = [sql.execute(f"SELECT * FROM {n}").fetchall() for n in ("decisions", "rewards")]
        return sql.execute("PRAGMA user_version").fetchone()[0], tables


def rows_of(source):
    return pl.concat(read_log(source).parts)


def test_a_released_journal_migrates_whole_even_after_a_kill(tmp_path):
    path = restored("journal-1.sql", tmp_path)
    (_, tables), rows = content(path), rows_of(path)
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == 9
    assert content(path) == (1, tables)  # neither reading nor the kill changed it
    open_to_write(path).close()
    assert content(path) == (2, tables)
    assert rows_of(path).equals(rows)

    at_random("call,email,none").save(tmp_path)
    old = {"id": "2-c072af2da0cb346b", "reward": 12.5}
    assert Shop(tmp_path).reward([old, old | {"mode": "add", "event": "e"}]) == [True, False]
    assert rows_of(path)["@reward"].to_list() == [0, 25, -1]


def test_a_journal_of_format_version_2_opens_whole(tmp_path):
    path = restored("journal-2.sql", tmp_path)
    columns = "x", "@reward", "@metric late", "@propensity"
    assert rows_of(path).select(columns).rows() == [(1, 7, 1, 0.75), (2, 3, 0, 0.25)]


@pytest.fixture
def shop(good, monkeypatch):
    """120 decisions, of which the first 100 are ten days old. Files hold 40."""
    monkeypatch.setattr(journal_rows, "BATCH_ROWS", 40)
    shop = Shop(good, control="caller", share=0.5)
    requests = ({"features": {"age": n}, "id": n, "control": "none"} for n in range(120))
    shop.decide(requests)
    shop.reward({"id": n, "reward": n, "metrics": {"sold": n % 2}} for n in range(120))
    shop.reward([{"id": 5, "reward": 50, "mode": "replace"}])
    with closing(sqlite3.connect(good / "journal.sqlite")) as sql, sql:
        sql.execute("UPDATE decisions SET time = time - 864000 WHERE number <= 100")
    return shop


def test_an_archived_journal_reads_as_it_did(shop, command):
    rows, compared = rows_of(shop.live), monitor(shop.live).experiment
    assert command("archive", shop.live, "--older-than", "7d").stdout == "Archived 100 decisions.\n"
    assert len(content(shop.live / "journal.sqlite")[1][0]) == 20
    assert rows_of(shop.live).equals(rows)
    assert vars(monitor(shop.live).experiment) == pytest.approx(vars(compared))
    revisions = pl.read_parquet(shop.live / "journal-archive")["revisions"].drop_nulls()
    assert [each["reward"] for each in json.loads(revisions.item())] == [5, 50]
    with pytest.raises(UnknownIdError, match="Archived decisions take no more"):
        shop.reward([{"id": 5, "reward": 1}])

    assert archive(shop.live, 0) == 19  # the newest stays, so that numbers go on
    shop.week(1, control="none")
    assert rows_of(shop.live).head(120)["@reward"].equals(rows["@reward"])
    min((shop.live / "journal-archive").iterdir()).unlink()
    with pytest.raises(InputError, match="missing or damaged"):
        read_log(shop.live)
    assert "such as" in command("archive", shop.live, "--older-than", "old", status=2).stderr


def test_a_scan_reads_each_cell_across_archives_gaps_and_changes_of_share(shop, monkeypatch):
    monkeypatch.setattr(journal_rows, "NARROW_ROWS", 7)
    with closing(sqlite3.connect(path := shop.live / "journal.sqlite")) as sql, sql:
        sql.execute("DELETE FROM decisions WHERE number = 108")
        sql.execute("DELETE FROM arms WHERE number = 101")
        sql.execute("UPDATE arms SET share = 0.25 WHERE number > 115")
    archive(shop.live, "7d")
    found = pl.concat(journal_rows.scan(path, ["reward", "share"], 3, 120, lambda batch: batch))
    numbers = [number for number in range(4, 121) if number != 108]
    assert found.to_dict(as_series=False) == {
        "number": numbers,
        "reward": [50 if number == 6 else number - 1 for number in numbers],
        "share": [None if n == 101 else 0.25 if n > 115 else 0.5 for n in numbers],
    }


def test_a_journal_that_is_replaced_during_a_scan_gives_no_partial_result(shop):
    path = shop.live / "journal.sqlite"

    def replace(batch):
        shutil.copy(path, other := path.with_name("other.sqlite"))
        other.replace(path)

    with pytest.raises(InputError, match="was replaced while it was being read"):
        journal_rows.scan(path, ["reward"], 0, 120, replace)


def test_an_experiment_starts_anew_in_whichever_batch_its_control_changed(shop, monkeypatch):
    with closing(sqlite3.connect(shop.live / "journal.sqlite")) as sql, sql:
        sql.execute("UPDATE arms SET control = 'another' WHERE number IN (3, 31)")
    for size in (7, 31, 1000):
        monkeypatch.setattr(journal_rows, "NARROW_ROWS", size)
        arms = monitor(shop.live).arms.values()
        assert sum(arm.episodes for arm in arms) == 89
        assert sum(arm.episodes * arm.reward for arm in arms) == pytest.approx(sum(range(31, 120)))


def test_a_reward_or_a_kill_while_a_file_is_written_loses_nothing(shop, monkeypatch):
    def interrupt(_):
        if (step := next(steps)) == "reward":
            shop.reward([{"id": 0, "reward": -7, "mode": "replace"}])
        elif step == "kill":
            raise KeyboardInterrupt

    steps, expected = iter(["reward", "", "kill", "", ""]), [-7, 1, 2, 3, 4, 50, *range(6, 120)]
    monkeypatch.setattr(archiving, "_sync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        archive(shop.live, "7d")
    assert rows_of(shop.live)["@reward"].to_list() == expected
    assert archive(shop.live, "7d") == 60
    assert rows_of(shop.live)["@reward"].to_list() == expected
    assert len(pl.read_parquet(shop.live / "journal-archive")) == 100
