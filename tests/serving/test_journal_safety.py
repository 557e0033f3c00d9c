"""The journal is private, replaces nothing of a user's, and outlasts a wrong clock."""

import asyncio
import errno
import os
import socket
import sqlite3
import stat
import time
from contextlib import closing

import numpy as np
import polars as pl
import pytest

from harness.shop import Shop
from nextbest import InputError, archive, read_log, retrain
from nextbest.journal import format as journal_format
from nextbest.journal.journal import Journal
from nextbest.journal.records import Question
from nextbest.journal.rows import corrected_times
from nextbest.serving import server
from nextbest.serving.messages import RefusalError, parse
from tests.serving.runs import Step, journal, offers

DAY, YEAR = 86_400, 365 * 86_400
MIDNIGHT = 1_735_516_800


@pytest.fixture
def path(tmp_path):
    """A journal of 20 decisions, one on each of the last 20 days."""
    journal(path := tmp_path / "journal.sqlite", [Step({"x": x}, x) for x in range(20)])
    for table in ("decisions", "rewards"):
        change(path, f"UPDATE {table} SET time = time - (20.5 - number) * {DAY}")
    return path


def change(path, statement):
    with closing(sqlite3.connect(path)) as sql, sql:
        sql.execute(statement)


def modes(folder):
    return {stat.S_IMODE(each.stat().st_mode) for each in folder.rglob("*")}


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def test_a_journal_and_all_its_copies_are_private(path, tmp_path):
    assert modes(tmp_path) == {0o600}
    assert archive(path, "10d") == 10
    for file in contents(tmp_path):  # as the last release left them
        file.chmod(0o644)
    with closing(Journal(path)):
        assert len(contents(tmp_path)) == 5  # with its pin, two side files and an archive
        assert modes(tmp_path) == {0o600, 0o700}
        path.unlink()
    assert len(list(tmp_path.glob("*rescued*"))) == 1
    assert modes(tmp_path) == {0o600, 0o700}


def test_a_journal_that_was_shared_with_a_group_stays_so(path, tmp_path):
    path.chmod(0o640)
    archive(path, "10d")
    assert modes(tmp_path) == {0o640, 0o750}


@pytest.mark.parametrize(
    "name", ["shop.db", "shop.db-wal", "bare.db", "policy.json", "history.json", "blank", "sales"]
)
def test_no_file_of_a_users_becomes_a_journal(tmp_path, command, name):
    offers().save(tmp_path)
    change(tmp_path / "shop.db", "CREATE TABLE orders (n)")
    change(tmp_path / "bare.db", "PRAGMA user_version = 1")
    (tmp_path / "blank").write_text("\n")
    (tmp_path / "sales-journal").write_text("Monday: a good day")
    before = contents(tmp_path)
    assert name in command("serve", ".", "--port", 0, "--journal", name, status=2).stderr
    assert name in command("archive", name, "--older-than", "1d", status=2).stderr
    assert contents(tmp_path) == before


def test_no_commit_is_made_while_another_writer_checkpoints(path):
    """A commit during the start of a checkpoint is what SQLite's WAL-reset bug needs."""
    outcomes = []

    def try_to_commit():
        try:
            with other.transaction():
                other.execute("DELETE FROM rewards")
        except sqlite3.OperationalError as error:
            outcomes.append(str(error))

    with (
        closing(journal_format.open_to_write(path)) as one,
        closing(journal_format.open_to_write(path)) as other,
    ):
        assert one.execute("PRAGMA fullfsync").fetchone() == (1,)
        other.wait_at_most(0)
        with one.transaction():
            one.commit()  # SQLite's own lock is free now, as in the checkpoint after a commit
            try_to_commit()
        one.set_trace_callback(lambda _: try_to_commit())
        one.checkpoint()
        assert outcomes == ["database is locked"] * 2


@pytest.mark.parametrize("step", ["fsync", "rename", "sync"])
def test_an_archive_that_failed_is_finished_by_the_next(path, tmp_path, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (folder := tmp_path / "journal-archive").mkdir()
    foreign = {folder / "notes.parquet": b"mine", folder / ".notes.part": b"mine too"}
    for file, content in foreign.items():
        file.write_bytes(content)
    with monkeypatch.context() as patch:
        places = {"fsync": "os.fsync", "rename": "pathlib.Path.replace"}
        patch.setattr(places.get(step, "nextbest.journal.archive._sync"), full)
        patch.setattr("pathlib.Path.unlink", lambda *_, **__: None)  # as after a kill
        with pytest.raises(InputError, match=r"journal-archive cannot be written: No space"):
            archive(path, "5d")
    assert archive(path, "10d") == 10
    (own,) = contents(folder).keys() - foreign.keys()
    assert len(pl.read_parquet(own)) == 10
    assert foreign.items() <= contents(folder).items()
    assert pl.concat(read_log(path).parts)["x"].to_list() == list(range(20))


def test_a_file_with_an_archives_name_is_not_replaced(path, tmp_path):
    change(path, f"UPDATE decisions SET time = {MIDNIGHT} WHERE number = 1")
    (file := tmp_path / "journal-archive/20241230-000000-000000-1.parquet").parent.mkdir()
    file.write_text("mine")
    with pytest.raises(InputError, match="Move it away"):
        archive(path, "10d")
    assert file.read_text() == "mine"


@pytest.mark.parametrize(("number", "shift"), [(1, YEAR), (4, YEAR), (4, 9 * DAY), (15, -YEAR)])
def test_one_wrong_date_stalls_nothing(path, number, shift):
    change(path, f"UPDATE decisions SET time = time + {shift} WHERE number = {number}")
    assert read_log(path, reward_wait="10d").summary()["rows"] == 10
    assert archive(path, "10d") == 10
    assert read_log(path, reward_wait="7d").summary()["rows"] == 13


def test_nor_does_it_stall_retraining(tmp_path, command):
    command("init", "--actions", "call,email,none", "--out", live := tmp_path / "live")
    Shop(live).week(600)
    for table in ("decisions", "rewards"):
        change(live / "journal.sqlite", f"UPDATE {table} SET time = time - {DAY}")
    change(live / "journal.sqlite", f"UPDATE decisions SET time = time + {YEAR} WHERE number = 9")
    change(live / "journal.sqlite", f"UPDATE rewards SET time = time + {YEAR} WHERE number = 19")
    assert retrain(live, learner="table", features=["member"]).promoted
    Shop(live).week(100)
    assert "Only" not in retrain(live).reason  # the new decisions count as unseen


def test_corrected_times_rise_and_keep_all_that_were_right():
    random = np.random.default_rng(0)
    for _ in range(50):
        true = np.arange(100.0)
        wrong = random.choice(np.arange(5, 95, 5), 4, replace=False)
        stored = true.copy()
        stored[wrong] += random.choice([-500, -20, 20, 500], 4)
        found = corrected_times(pl.Series(stored), now=100).to_numpy()
        assert (np.diff(found) >= 0).all()
        assert (abs(found - true) <= np.isin(true, wrong)).all()


@pytest.mark.parametrize(
    ("moments", "calls"),
    [
        # The clock passes midnight, and is set back ten minutes.
        ([(-900, 20), (60, 4), (-540, 20), (120, 20), (DAY + 60, 20)], [10, 4, 0, 6, 10]),
        ([(-900, 3), (60, 4), (-540, 20), (120, 20)], [3, 4, 3, 3]),
        ([(60, 20), (YEAR, 1), (120, 20), (DAY + 60, 20)], [10, 0, 0, 10]),
        ([(60, 3), (YEAR, 1), (120, 20), (DAY + 60, 20)], [3, 1, 6, 10]),
        ([(60, 20), (-YEAR, 1), (120, 20), (DAY + 60, 20)], [10, 0, 0, 10]),
        ([(60, 20), (YEAR, 20)], [10, 10]),
    ],
)
def test_a_cap_holds_whatever_the_clock_does(tmp_path, monkeypatch, moments, calls):
    async def work(decider):
        found = []
        for seconds, count in moments:
            monkeypatch.setattr(time, "time", lambda seconds=seconds: MIDNIGHT + seconds)
            asked = (decider.answer(Question(features={"x": 130})) for _ in range(count))
            found.append(sum(each["action"] == "call" for each in await asyncio.gather(*asked)))
        return found

    offers().save(tmp_path)
    assert Shop(tmp_path, explore=0, caps=["call=10/1d"]).serve(work) == calls


def test_too_many_keys_are_refused_and_rare_ones_do_not_become_columns(path):
    def ask(features):
        return parse(Question, Question(features=features).model_dump_json().encode())

    texts = {f"k{n}": "a" for n in range(11_000)}
    for features in (texts, {"inner": texts}):
        with pytest.raises(RefusalError, match="11,000 keys, past the limit of 10,000"):
            ask(features)
    assert ask({"likes": dict.fromkeys(texts, 1)})

    journal(path, [Step(dict.fromkeys(texts, 1))])  # as the last release would have stored it
    log = read_log(path)
    assert len(log.features) == 201
    assert any("only 200 are read" in warning for warning in log.warnings)


def test_a_wide_journal_reads_the_same_a_group_of_columns_at_a_time(path, monkeypatch):
    cells = {"city": "Faro", "paid": "1.234,5", "member": "yes", "day": "2025-04-25", "n": "7"}
    journal(path, [Step(cells)] * 20 + [Step({"n": "many"})])
    whole = read_log(path)
    monkeypatch.setattr("nextbest.data.table.WIDE", 2)
    monkeypatch.setattr("nextbest.data.table.GROUP", 2)
    grouped = read_log(path)
    kinds = ["number", "label", "number", "boolean", "date", "label"]
    assert list(grouped.features.values()) == kinds
    assert pl.concat(grouped.parts).equals(pl.concat(whole.parts))


def test_connections_send_at_once_on_any_event_loop():
    with (
        server._listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
