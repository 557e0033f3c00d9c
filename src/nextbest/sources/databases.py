"""The rows of a query, from SQLite or PostgreSQL, copied to disk a batch at a time.

PostgreSQL's come as Arrow batches from the ADBC driver.
"""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import polars as pl

from nextbest import memory
from nextbest.data.layout import MOST_EXACT
from nextbest.data.table import Piece
from nextbest.errors import InputError, listing
from nextbest.journal.sqlite import connect, is_database
from nextbest.plugins import from_extra
from nextbest.progress import advance
from nextbest.sources.pieces import (
    ReadOptions,
    column_of,
    is_path,
    passwords_in,
    piece_of,
    scheme_of,
    shown,
    spooled,
)

POSTGRES = ("postgresql", "postgres")
LOCK_SECONDS = 10  # to wait for a program that is writing to an SQLite file
# All that a SELECT does. Read-only mode alone would let VACUUM INTO and ATTACH write other files.
READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}

# The rest is for PostgreSQL.
# libpq would wait for ever. With these, it gives a server 10 s to answer and 30 s to fall silent.
PATIENCE = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
}
# The driver gives these as they are. Others come as raw bytes, or money as cents, unless cast.
SOUND = re.compile(
    r"(boolean|smallint|integer|bigint|real|double precision|text|character( varying)?|date"
    r"|timestamp with(out)? time zone|time without time zone)(\[\])?"
)
HOSTS = re.compile(r"((\[[^]]*\]|[^:@/?,\[]*)(:\d*)?(,|(?=[/?]|$)))+([/?]|$)")
LOGIN = re.compile(r"((?:(?!/[^/?@]*\?\w+=).)*)@(.*)", re.DOTALL)  # to the last @ before settings
# These may be 'infinity', which is read as missing.
ENDLESS = re.compile(r"(date|timestamp .*|interval|real|double precision|numeric)(\[\])?")
CASTS = {
    "interval": "extract(epoch FROM {})::float8",
    "money": "{}::numeric::text",
    "time without time zone": "({} + interval '0')",  # makes 24:00 midnight
    "numeric[]": "{}::float8[]",
}
DECIMALS = ("numeric", "money")  # fetched as text, since they can hold more digits than a float
WAYS_OUT = {
    "authentication failed|no password": "Correct the user or the password, in the URL or in "
    "PGPASSWORD",
    'database ".*" does not exist': "Correct the database's name, at the end of the URL",
    "permission denied": "Grant this user SELECT on it",
    "read-only|data-modifying|syntax error|multiple commands": "The database is opened read-only, "
    "so --query must be one SELECT",
    "ERROR:": "Correct --query",
}


def is_sql_source(source: Any) -> bool:
    if scheme := scheme_of(source):
        return scheme in (*POSTGRES, "sqlite")
    return is_path(source) and is_database(Path(source).expanduser())


def open_database(source: Any, options: ReadOptions) -> list[Piece] | None:
    if not is_sql_source(source):
        return None
    name = shown(source)
    if scheme_of(source) in POSTGRES:
        batches = postgres_batches(source, options.query)
    else:
        batches = _sqlite_batches(sqlite_path(source), options.query)
    return [piece_of(name, spooled(_counted(name, batches, options), options.scratch))]


def sqlite_path(source: Any) -> Path:
    """Return the file that a path or an sqlite:/// URL names."""
    return Path(re.sub(r"^sqlite(\+\w+)?:///?", "", str(source))).expanduser()


def _counted(
    name: str, batches: Iterable[pl.DataFrame], options: ReadOptions
) -> Iterator[pl.DataFrame]:
    rows, batch = 0, None
    for batch in batches:
        yield batch
        advance("Reading the database", rows := rows + len(batch))
    if not rows and (batch is None or not options.blank_rows):
        raise InputError(f"{name}: the query gave no rows. Check its table and its conditions.")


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


def postgres_batches(url: str, query: str | None) -> Iterator[pl.DataFrame]:
    if not query:
        raise InputError(f'{shown(url)} is a database. Add --query "SELECT * FROM ...".')
    rows = f"(\n{query.strip().rstrip(';')}\n) AS q"
    with postgres(url) as cursor:
        # Nothing is set on the session, which a pooler would hand on to other clients.
        cursor.execute("BEGIN READ ONLY")
        types = _types(cursor, rows, shown(url))
        cursor.execute(f"SELECT {', '.join(_fetched(*each) for each in types.items())} FROM {rows}")
        stream = pl.scan_arrow_c_stream(cursor.fetch_arrow())
        for batch in stream.collect_batches(chunk_size=memory.SMALL_BATCH // len(types)):
            yield batch.with_columns(_number(batch[n]) for n in types if types[n] in DECIMALS)
        cursor.execute("ROLLBACK")


@contextmanager
def postgres(url: str, way_out: str | None = None) -> Iterator[Any]:
    """A cursor whose errors are explained. `way_out` is for a statement that is not a --query."""
    driver, connected = from_extra("adbc_driver_postgresql.dbapi", "postgres", shown(url)), False
    try:
        with driver.connect(_address(url), autocommit=True) as link, link.cursor() as cursor:
            connected = True
            yield cursor
    except (driver.Error, pl.exceptions.PolarsError) as error:
        raise InputError(_explained(url, str(error), connected, way_out)) from None


def _address(url: str) -> str:
    """The URL with our settings. Of a setting that is given twice, libpq takes the last."""
    login, place = _split(url.partition("://")[2])
    parts = (quote(unquote_to_bytes(part), "") for part in login.split(":", 1))
    server, _, given = place.replace("@", "%40").partition("?")
    patience = (f"{key}={value}" for key, value in PATIENCE.items())
    settings = "&".join(filter(None, [*patience, given.strip("&"), "client_encoding=UTF8"]))
    return f"postgresql://{':'.join(parts)}{'@' * bool(login)}{server}?{settings}"


def _split(address: str) -> tuple[str, str]:
    """The user with any password, and the rest.

    For libpq the first ends at an @ that no / precedes. Where that leaves no possible host, the
    password has an unescaped / or @, and libpq would print part of it as the host.
    """
    found = re.fullmatch(r"(?:(?![^:@]*\?\w+=)([^@/]*)@)?(.*)", address, re.DOTALL)
    assert found
    if not HOSTS.match(found[2]):
        found = LOGIN.fullmatch(address) or found
    return found[1] or "", found[2]


def _types(cursor: Any, rows: str, name: str) -> dict[str, str]:
    """Each column's type, from one row of nulls. The query is planned but not run."""
    nulls = (
        f"(SELECT q.* FROM (SELECT) AS one LEFT JOIN (SELECT * FROM {rows} LIMIT 0) q ON true) r"
    )
    cursor.execute(f"SELECT json_object_keys(row_to_json(r.*)) FROM {nulls}")
    names = pl.DataFrame(cursor.fetch_arrow()).to_series()
    for twice in names.filter(names.is_duplicated()):
        raise InputError(f'{name}: the query has two columns named "{twice}". Rename one.')
    listed = ", ".join(f"pg_typeof({quoted(each)})::text" for each in names)
    cursor.execute(f"SELECT unnest(ARRAY[{listed}]) FROM {nulls}")
    return dict(zip(names, pl.DataFrame(cursor.fetch_arrow()).to_series(), strict=True))


def _fetched(name: str, kind: str) -> str:
    usual = "{}" if SOUND.fullmatch(kind) else "{}::text[]" if kind.endswith("[]") else "{}::text"
    cell = CASTS.get(kind, usual).format(quoted(name))
    if ENDLESS.fullmatch(kind):
        blank = "array_replace({}, '{}', NULL)" if kind.endswith("[]") else "nullif({}, '{}')"
        cell = blank.format(blank.format(cell, "Infinity"), "-Infinity")
    return f"{cell} AS {quoted(name)}"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _number(texts: pl.Series) -> pl.Series:
    with suppress(pl.exceptions.InvalidOperationError):
        return texts.cast(pl.Int64)
    floats = texts.cast(pl.Float64)
    return texts if (floats.fill_nan(None).abs() >= MOST_EXACT).any() else floats


def _explained(url: str, error: str, connected: bool, own_way: str | None) -> str:
    cause = re.sub(
        r"^.*(\[libpq\] (Failed to connect: )?|ERROR: +)", "", error.strip().splitlines()[0]
    )
    for password in passwords_in(url):
        # libpq may have taken a piece of it for the host.
        for piece in re.split("[@/]", password)[1:]:
            cause = cause.replace(f'"{piece}"', '"***"')
        cause = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", cause)
    way_out = "Check that the server is running, and its host and port"
    if connected:
        way_out = "The rows did not all arrive, so none is used. Try again"
    way_out = next((way for sign, way in WAYS_OUT.items() if re.search(sign, error)), way_out)
    return f"{shown(url)}: {cause.rstrip('.')}. {(connected and own_way) or way_out}."
