"""Every acknowledged decision is in some journal, whatever is done to the file."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from harness.service import Server, until
from tests.serving.runs import offers


def stored(folder, table="decisions", column="id"):
    """What each journal holds, read from a copy without its side files."""
    found = {}
    for path in sorted(folder.rglob("*.sqlite")):
        copy = shutil.copy(path, folder / "copy")
        with closing(sqlite3.connect(copy)) as journal:
            rows = journal.execute(f"SELECT {column} FROM {table}")
            found[path.relative_to(folder).as_posix()] = [value for (value,) in rows]
    return found


def decide(server, count):
    return [server.decide()["id"] for _ in range(count)]


def kill(server):
    server.process.kill()
    server.process.wait()


def stop(server):
    server.process.terminate()
    server.process.wait()


@pytest.fixture
def live(tmp_path):
    offers().save(tmp_path / "live")
    return tmp_path / "live"


def test_a_journal_is_renamed_and_then_its_folder_swapped(live, tmp_path):
    offers().save(tmp_path / "next")
    with Server(live) as server:
        first = decide(server, 50)
        (live / "journal.sqlite").rename(live / "journal-1.sqlite")
        second = decide(server, 50)
        server.reward({"id": first[0]}, 7)
        live.rename(tmp_path / "old")
        second += decide(server, 2)
        assert server.ok("/health")["journal"] == str(tmp_path / "old/journal.sqlite")
        (tmp_path / "next").rename(live)
        third = decide(server, 3)
        server.reward({"id": second[0]}, 8)
        stop(server)
    names = "old/journal-1.sqlite", "old/journal.sqlite", "live/journal.sqlite"
    assert stored(tmp_path) == dict(zip(names, (first, second, third), strict=True))
    assert stored(tmp_path, "rewards", "reward") == dict(zip(names, ([7], [8], []), strict=True))
    assert not list(tmp_path.rglob(".*"))


def test_kills_between_moves_and_deletions_lose_nothing(live, tmp_path):
    with Server(live) as server:
        first = decide(server, 20)
        kill(server)
    (live / "journal.sqlite").rename(tmp_path / "moved.sqlite")
    with Server(live) as server:
        second = decide(server, 20)
        (live / "journal.sqlite").unlink()
        until(lambda: "was deleted" in server.said)  # with no request to prompt it
        assert "was deleted" in server.ok("/health")["journal_notice"]
        third = decide(server, 5)
        kill(server)
    shutil.copytree(live, tmp_path / "copied")
    shutil.rmtree(live)
    with Server(tmp_path / "copied") as server:
        third += decide(server, 1)
        stop(server)
    found = stored(tmp_path)
    assert (found.pop("moved.sqlite"), found.pop("copied/journal.sqlite")) == (first, third)
    assert list(found.values()) == [second]


def test_old_commits_never_overwrite_what_a_moved_journal_gained(live, tmp_path):
    with Server(live) as server:
        first = decide(server, 5)
        kill(server)
    moved = (live / "journal.sqlite").rename(tmp_path / "moved.sqlite")
    os.utime(live / "journal.sqlite-wal", (0, 0))
    with Server(live, "--journal", moved) as server:
        second = decide(server, 3)
        stop(server)
    with Server(live):
        (rescued,) = live.glob("*rescued*.sqlite")
    assert stored(tmp_path)["moved.sqlite"] == second
    with closing(sqlite3.connect(rescued)) as journal:
        assert [name for (name,) in journal.execute("SELECT id FROM decisions")] == first
