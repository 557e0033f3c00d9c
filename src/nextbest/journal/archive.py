"""Moving a journal's oldest decisions out to Parquet, while a service goes on writing it.

A file is whole on the disk before the one transaction that names it and deletes its rows. So a kill
leaves each decision in the journal or in an archive that the journal names, and never in both.
"""

import os
import sqlite3
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from nextbest.files import locked, replacing
from nextbest.journal.format import explained, open_to_write
from nextbest.journal.rows import last_number, unarchived
from nextbest.progress import advance

BY_NUMBER = ("decisions", "rewards", "metrics", "arms", "trials", "capped", "answers", "revisions")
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
    folder, moved = path.with_name(f"{path.stem}-archive"), 0
    with closing(open_to_write(path)) as journal, explained(path):
        folder.mkdir(exist_ok=True)
        with locked(folder):
            while len(batch := _oldest(journal, before)):
                # The time tells its files from those of a journal that had this name before.
                number, first = batch.select("number", "time").row(0)
                file = (
                    folder
                    / f"{datetime.fromtimestamp(first, UTC):%Y%m%d-%H%M%S-%f}-{number}.parquet"
                )
                with replacing(file) as draft:
                    batch.write_parquet(draft)
                _sync(folder)
                if _hand_over(journal, batch, file):
                    moved += len(batch)
                    advance("Archiving", moved)
                else:
                    file.unlink()
                time.sleep(PAUSE_SECONDS)
    return moved


def _oldest(journal: sqlite3.Connection, before: float) -> pl.DataFrame:
    """One file's rows, each with all that was sent for its reward."""
    with journal:
        journal.execute("BEGIN")
        batch = unarchived(journal, 0, last_number(journal) - 1)
        batch = batch.filter(pl.col("time").cum_max() < before)
        return _with_revisions(journal, batch) if len(batch) else batch


def _with_revisions(journal: sqlite3.Connection, batch: pl.DataFrame) -> pl.DataFrame:
    found = dict(journal.execute(REVISIONS, (batch["number"][0], batch["number"][-1])))
    return batch.with_columns(pl.Series("revisions", map(found.get, batch["number"]), pl.String))


def _hand_over(journal: sqlite3.Connection, batch: pl.DataFrame, file: Path) -> bool:
    """False if a reward came for one of them while the file was written."""
    last = batch["number"][-1]
    with journal:
        journal.execute("BEGIN IMMEDIATE")
        if not _with_revisions(journal, unarchived(journal, 0, last)).equals(batch):
            return False
        own = "SELECT id FROM decisions JOIN answers USING (number) WHERE number <= ?"
        journal.execute(f"DELETE FROM own_ids WHERE id IN ({own})", (last,))
        for table in BY_NUMBER:
            journal.execute(f"DELETE FROM {table} WHERE number <= ?", (last,))
        name = f"{file.parent.name}/{file.name}"
        journal.execute("INSERT INTO archives VALUES (?, ?)", (last, name))
    return True


def _sync(folder: Path) -> None:
    """So that the file's name outlives a power cut, as the deletion will."""
    if sys.platform != "win32":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
