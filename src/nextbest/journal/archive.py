"""Moving a journal's oldest decisions out to Parquet, while a service goes on writing it.

A file is whole on the disk before the one transaction that names it and deletes its rows. So a kill
leaves each decision in the journal or in an archive that the journal names, and never in both. The
next run removes a file that a killed one had not yet named.
"""

import os
import sqlite3
import sys
import time
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from nextbest.data.events import DAY
from nextbest.errors import InputError
from nextbest.files import locked, replacing, sweep_drafts
from nextbest.journal.format import explained, open_to_write
from nextbest.journal.rows import last_archived, last_number, scan, unarchived
from nextbest.journal.sqlite import LockingConnection, create_private, share_like
from nextbest.progress import advance

BY_NUMBER = ("decisions", "rewards", "metrics", "arms", "trials", "capped", "answers", "revisions")
FIRST = "SELECT number, id, time FROM decisions ORDER BY number LIMIT 1"
REVISIONS = """
SELECT number, json_group_array(json_object(
    'time', time, 'mode', mode, 'event', event, 'reward', reward, 'terminal', terminal,
    'clicked', clicked, 'metrics', json(metrics)
)) FROM revisions WHERE number BETWEEN ? AND ? GROUP BY number
"""
PAUSE_SECONDS = 0.02  # between files, so that a service that waits for the lock gets it


def archive_journal(path: Path, before: float) -> int:
    """Move the decisions from before this time, but never the newest of all. Gives how many."""
    path = path.resolve()
    folder = path.with_name(f"{path.stem}-archive")
    with closing(open_to_write(path)) as journal, explained(path):
        try:
            if not folder.is_dir():
                folder.mkdir(0o700)
                share_like(path, folder)
            with locked(folder):
                sweep_drafts(folder)
                return _move(journal, path, folder, _last_before(journal, path, before))
        except OSError as error:
            raise InputError(
                f"{folder} cannot be written: {error.strerror or error}. No decision is lost. "
                "Check that it is a folder, with free space, and run archive again."
            ) from None


def _last_before(journal: sqlite3.Connection, path: Path, before: float) -> int:
    """The number of the last decision to move."""
    archived, last, is_old = last_archived(journal), last_number(journal), pl.col("time") < before
    olds = pl.concat(scan(path, ["time"], archived, last, lambda x: x.filter(is_old).tail(1)))
    return min(max(olds["number"], default=archived), last - 1)


def _move(journal: LockingConnection, path: Path, folder: Path, until: int) -> int:
    moved = 0
    while first := journal.execute(FIRST).fetchone():
        # The time tells its files from those of a journal that had this name before.
        number, name, seconds = first
        file = folder / f"{datetime.fromtimestamp(seconds, UTC):%Y%m%d-%H%M%S-%f}-{number}.parquet"
        _remove_unfinished(file, name)
        if number > until:
            break
        _write(batch := _oldest(journal, until), file, path)
        if _replace_rows(journal, batch, file):
            moved += len(batch)
            advance("Archiving", moved)
        time.sleep(PAUSE_SECONDS)
    return moved


def _remove_unfinished(file: Path, first_id: str) -> None:
    """Remove an earlier attempt at this file, whose decisions are all still in the journal."""
    if not os.path.lexists(file):
        return
    with suppress(OSError, pl.exceptions.PolarsError):
        if pl.read_parquet(file, n_rows=1, glob=False).select("id", "revisions")[0, 0] == first_id:
            file.unlink()
            return
    raise InputError(f"{file} is not this journal's archive, but needs that name. Move it away.")


def _write(batch: pl.DataFrame, file: Path, journal: Path) -> None:
    with replacing(file) as draft:
        create_private(draft)
        share_like(journal, draft)
        with draft.open("wb") as out:
            batch.write_parquet(out)
    _sync(file.parent)


def _oldest(journal: sqlite3.Connection, until: int) -> pl.DataFrame:
    """One file's rows, each with all that was sent for its reward."""
    with journal:
        journal.execute("BEGIN")
        return _with_revisions(journal, unarchived(journal, 0, until))


def _with_revisions(journal: sqlite3.Connection, batch: pl.DataFrame) -> pl.DataFrame:
    found = dict(journal.execute(REVISIONS, (batch["number"][0], batch["number"][-1])))
    return batch.with_columns(pl.Series("revisions", map(found.get, batch["number"]), pl.String))


def _replace_rows(journal: LockingConnection, batch: pl.DataFrame, file: Path) -> bool:
    """Record the file and delete its rows. False if a reward changed while it was written."""
    last = batch["number"][-1]
    with journal.transaction():
        if not _with_revisions(journal, unarchived(journal, 0, last)).equals(batch):
            return False
        own = "SELECT id FROM decisions JOIN answers USING (number) WHERE number <= ?"
        journal.execute(f"DELETE FROM own_ids WHERE id IN ({own})", (last,))
        for table in BY_NUMBER:
            journal.execute(f"DELETE FROM {table} WHERE number <= ?", (last,))
        journal.execute("UPDATE campaigns SET members = NULL, list = NULL WHERE last <= ?", (last,))
        oldest = "SELECT coalesce(min(start), 9e18) FROM campaigns WHERE members IS NOT NULL"
        journal.execute(f"DELETE FROM outcomes WHERE time <= ({oldest}) - {DAY}")  # in any zone
        name = f"{file.parent.name}/{file.name}"
        journal.execute("INSERT INTO archives VALUES (?, ?)", (last, name))
    return True


def _sync(folder: Path) -> None:
    """Flush a folder to disk, so that a new file's name outlives a power cut."""
    if sys.platform != "win32":
        import fcntl

        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
            if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves it in the drive's cache
                with suppress(OSError):  # not every file system has it
                    fcntl.fcntl(handle, fcntl.F_FULLFSYNC)
        finally:
            os.close(handle)
