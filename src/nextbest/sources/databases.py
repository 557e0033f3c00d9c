"""The rows of a query, from SQLite or PostgreSQL. They are copied to disk a batch at a time."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from nextbest import memory
from nextbest.errors import InputError, listing
from nextbest.journal.sqlite import connect, is_database
from nextbest.progress import advance
from nextbest.sources.opening import Opening, is_path, scheme_of, shown
from nextbest.sources.pieces import piece_of
from nextbest.sources.postgres import postgres_batches
from nextbest.sources.types import alike, column_of
from nextbest.tables.table import Piece

POSTGRES = ("postgresql", "postgres")
LOCK_SECONDS = 10  # to wait for a program that is writing to an SQLite file
# All that a SELECT does. Read-only mode alone would let VACUUM INTO and ATTACH write other files.
READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}


def is_sql_source(source: Any) -> bool:
    if scheme := scheme_of(source):
        return scheme in (*POSTGRES, "sqlite")
    return is_path(source) and is_database(Path(source).expanduser())


def open_database(source: Any, opening: Opening) -> list[Piece] | None:
    if not is_sql_source(source):
        return None
    name = shown(source)
    if scheme_of(source) in POSTGRES:
        batches = postgres_batches(source, opening.query)
    else:
        batches = _sqlite_batches(sqlite_path(source), opening.query)
    return [piece_of(name, _copied(name, batches, opening))]


def sqlite_path(source: Any) -> Path:
    """From a path or an sqlite:/// URL."""
    return Path(re.sub(r"^sqlite(\+\w+)?:///?", "", str(source))).expanduser()


def _copied(name: str, batches: Iterable[pl.DataFrame], opening: Opening) -> pl.LazyFrame:
    """Nothing is returned until the last batch has come, so a part never passes for the whole."""
    copies, rows = [], 0
    for batch in batches:
        batch.write_ipc(path := opening.scratch.file(".arrow"), compression="lz4")
        copies.append(pl.scan_ipc(path, glob=False))
        advance("Reading the database", rows := rows + len(batch))
    if not rows and not (opening.blank_rows and copies):
        raise InputError(f"{name}: the query gave no rows. Check its table and its conditions.")
    return pl.concat(alike(copies), how="vertical_relaxed")


@contextmanager
def _left_as_found(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection for reading, after which the file's folder holds what it held before.

    To read a database in WAL mode that no program has open, SQLite makes two side files. Only a
    connection that may write removes them again. Without that right, no lock is taken.
    """
    options, before = "mode=ro", path.stat().st_mtime_ns
    if not Path(f"{path}-wal").exists() and _is_in_wal_mode(path):
        writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
        options = "mode=rw" if writable else "immutable=1"
    with closing(connect(path, options, LOCK_SECONDS)) as database:
        yield database
    if options == "immutable=1" and path.stat().st_mtime_ns != before:
        raise InputError(f"{path} was written to while it was read. Try again.")


def _is_in_wal_mode(path: Path) -> bool:
    """Without locks, SQLite refuses such a database before it makes any file."""
    try:
        with closing(connect(path, "mode=ro&nolock=1")) as database:
            database.execute("PRAGMA user_version")
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_CANTOPEN
    return False


def _sqlite_batches(path: Path, query: str | None) -> Iterator[pl.DataFrame]:
    """SQLite types each cell rather than each column, so this goes by the cells."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Write a URL as sqlite:////full/path.db.")
    tables = []
    try:
        with _left_as_found(path.resolve()) as database:
            listed = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
            tables = [name for (name,) in database.execute(listed)]
            if not query:
                raise InputError(
                    f"{path} is an SQLite database, but not a nextbest journal. Select its rows "
                    f'with --query "SELECT * FROM ...". Its tables are {listing(tables)}.'
                )
            database.execute("SELECT * FROM json_each('[]'), json_tree('[]')")  # declares these
            database.set_authorizer(lambda act, *_: sqlite3.SQLITE_DENY * (act not in READING))
            cursor = database.execute(query)
            names = [column[0] for column in cursor.description or ()]
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(
                    f'{path}: the query has two columns named "{twice[0]}". Rename one.'
                )
            while rows := cursor.fetchmany(memory.SMALL_BATCH // max(len(names), 1)):
                yield pl.DataFrame(map(column_of, names, zip(*rows, strict=True)))
    except sqlite3.Error as error:
        way_out = f"Correct --query. The tables are {listing(tables)}"
        if "authoriz" in str(error):
            way_out = "The database is opened read-only, so --query must be one SELECT"
        elif "locked" in str(error):
            way_out = "Close the program that is writing to it, or try again"
        elif not tables or "malformed" in str(error):
            way_out = "Check its permissions, or restore it from a copy"
        raise InputError(f"{path}: {str(error).rstrip('.')}. {way_out}.") from None
