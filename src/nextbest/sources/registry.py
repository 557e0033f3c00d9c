"""Open any source, or several as one, as a Table, and read that as a Log."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nextbest.data.columns import Columns
from nextbest.data.counts import repeated
from nextbest.data.kinds import Kind
from nextbest.data.log import Log
from nextbest.data.read import read_table
from nextbest.data.spellings import date_spelling
from nextbest.data.table import Piece, Table
from nextbest.errors import InputError
from nextbest.forks import check_polars_runs
from nextbest.journal.log import read_journal
from nextbest.sources.buckets import open_bucket
from nextbest.sources.databases import is_sql_source, open_database, sqlite_path
from nextbest.sources.files import open_delta, open_files, shared_root
from nextbest.sources.journals import journal_paths, journal_table, origin_of, read_joined
from nextbest.sources.pieces import (
    NAME,
    ReadOptions,
    is_path,
    open_frame,
    scheme_of,
    shown,
    stacked,
)

Source = Callable[[Any, ReadOptions], list[Piece] | None]

# Each gives None for what is not its own. They are asked in this order.
SOURCES: tuple[Source, ...] = (open_database, open_bucket, open_delta, open_files, open_frame)


def open_table(
    source: Any,
    encoding: str = "utf-8",
    *,
    query: str | None = None,
    date_format: str | None = None,
    blank_rows: bool = False,
    completed: Callable[[Table], Table] = lambda table: table,
) -> Table:
    """Open a source, or a list of them. The rows of any journals come last.

    `blank_rows` keeps rows in which every cell is blank, as `predict` must. `completed` adds
    columns to the rows that are no journal's.
    """
    if isinstance(source, Table):
        return source
    check_polars_runs()
    if date_format:
        date_spelling(date_format)  # a wrong one is refused before a long read
    sources = each_of(source)
    journal_files = [journal_paths(each) for each in sources]
    journals = [each for each, paths in zip(sources, journal_files, strict=True) if paths]
    others = [each for each, paths in zip(sources, journal_files, strict=True) if not paths]
    # A run's config.toml keeps its query, and must work on its journal too.
    if query and not journals and not any(map(is_sql_source, others)):
        _pieces(others[0], ReadOptions(encoding))  # a wrong path is the likelier mistake
        raise InputError(
            f"--query selects from a database, but {_name(others)} is not one. Name an SQLite file "
            'or a postgresql:// URL, or pass --query "" to read all the rows.'
        )
    local = [Path(each).expanduser() for each in others if is_path(each) and not scheme_of(each)]
    options = ReadOptions(encoding, query, blank_rows, len(others) > 1, shared_root(local))
    pieces = [piece for each in others for piece in _pieces(each, options)]
    _check_each_once([piece.name for piece in pieces if piece.name != NAME])
    table = None
    if others:
        table = stacked(_name(others), pieces, options)
        table = completed(replace(table, date_format=date_format))
        if not journals:
            return table
    paths = {_identity(str(path)): path for each in journal_files for path in each}
    return journal_table(_name(journals), list(paths.values()), date_format, table)


def log_of(
    table: Table,
    given: Columns,
    kinds: Mapping[str, Kind],
    spellings: Mapping[str, str],
    items: Table | None,
) -> Log:
    """Read what `open_table` gave as a log. The arguments are those of `read_table`."""
    if (origin := origin_of(table)) is None:
        return read_table(repeated(table, given), given, kinds, spellings, items)
    if origin.beside is None:
        log = read_journal(origin.journal, given, kinds, spellings, items)
    else:
        log = read_joined(
            origin.journal, repeated(origin.beside, given), given, kinds, spellings, items
        )
    return replace(log, table=replace(log.table, origin=origin))


def each_of(source: Any) -> list[Any]:
    """Return a list or a tuple as several sources, and anything else as one."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("The list of sources is empty. Name at least one table.")
    _check_each_once([str(each) for each in sources if is_path(each)])
    return sources


def _check_each_once(names: list[str]) -> None:
    seen: dict[object, str] = {}
    for name in names:
        if (place := _identity(name)) in seen:
            also = "" if seen[place] == name else f", also as {shown(seen[place])}"
            raise InputError(f"{shown(name)} is named twice{also}, which would double its rows.")
        seen[place] = name


def _identity(name: str) -> object:
    """Return a key that is equal for all the names of one file, even links."""
    if scheme_of(name) and scheme_of(name) != "sqlite":
        return name.rstrip("/")
    path = sqlite_path(name)
    with suppress(OSError, ValueError):
        if (found := path.stat()).st_ino:
            return found.st_dev, found.st_ino
    return path.absolute()


def _pieces(source: Any, options: ReadOptions) -> list[Piece]:
    for open_source in SOURCES:
        if (pieces := open_source(source, options)) is not None:
            return pieces
    raise InputError(
        f"A table is a path, a URL, or a Polars or pandas frame, not a {type(source).__name__}."
    )


def _name(sources: list[Any]) -> str:
    first, *rest = (shown(each) if is_path(each) else NAME for each in sources)
    return f"{first} and {rest[0] if len(rest) == 1 else f'{len(rest)} more'}" if rest else first
