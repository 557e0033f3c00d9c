"""The journal as SQLite stores it. Every later release must open what this writes."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from pydantic import BaseModel
from pydantic_core import from_json, to_json

from nextbest.data.actions.kinds import Actions
from nextbest.data.columns import Columns
from nextbest.data.kinds import Kind
from nextbest.errors import InputError
from nextbest.files import check_version
from nextbest.journal.sqlite import (
    PATIENCE,
    LockingConnection,
    application_id,
    close_to_others,
    connect,
    create_private,
    is_locked,
    is_side_file,
)

FORMAT_VERSION = 2  # kept as SQLite's user_version
APPLICATION_ID = int.from_bytes(b"NXBT")
FILE_NAME = "journal.sqlite"

POLICY, CONTROL = "policy", "control"  # the arms of an experiment
CALLER = "caller"  # as a control: the rule of whoever sends the requests

# Times are seconds since 1970, UTC.
TABLES = (
    """CREATE TABLE policies (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL, -- JSON: its actions, features and columns
    items TEXT NOT NULL        -- its catalogue as Parquet in base64, or empty
)""",
    """CREATE TABLE decisions (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL,          -- the caller's own, or the number, a dash and random digits
    time REAL NOT NULL,
    policy TEXT NOT NULL,
    episode TEXT,
    action TEXT NOT NULL,      -- JSON
    probability REAL,          -- for amounts a density, and null if they were not random
    available TEXT,            -- JSON; null if the request ruled nothing out
    features TEXT NOT NULL,    -- JSON, as sent
    candidates TEXT            -- JSON, as sent
)""",
    """CREATE TABLE rewards (
    number INTEGER PRIMARY KEY, -- of the decision
    time REAL NOT NULL,         -- when the first came
    reward REAL NOT NULL,       -- as it stands, after any revisions
    terminal INTEGER,           -- null if it was not stated
    clicked TEXT
)""",
)
# Version 2 only adds these, so a journal of any size migrates in one short transaction.
SIDE_TABLES = {
    "own_ids": "(id TEXT PRIMARY KEY, number INTEGER NOT NULL) WITHOUT ROWID",
    "answers": """(                -- for a repeat of a request with the caller's own id
    number INTEGER PRIMARY KEY,
    available TEXT NOT NULL,    -- JSON, as sent
    answer TEXT NOT NULL        -- JSON
)""",
    "arms": """(
    number INTEGER PRIMARY KEY,
    arm TEXT NOT NULL,          -- policy or control
    control TEXT NOT NULL,      -- the id of the control's policy, or caller
    share REAL NOT NULL,        -- of episodes that the control gets
    other REAL                  -- the other arm's probability of this action, if it is known
)""",
    "trials": """(                 -- for decisions that were made while a candidate was on trial
    number INTEGER PRIMARY KEY,
    trial_share REAL NOT NULL,  -- of the policy's episodes, that the candidate gets
    live REAL,                  -- the live policy's probability of this action
    tried REAL                  -- and the candidate's
)""",
    "metrics": """(
    number INTEGER PRIMARY KEY,
    metrics TEXT NOT NULL       -- JSON: names and numbers, as they stand
)""",
    "revisions": """(              -- all that was sent for a reward that was replaced or added to
    number INTEGER NOT NULL,
    time REAL NOT NULL,
    mode TEXT NOT NULL,         -- first, replace or add
    event TEXT,
    reward REAL NOT NULL,
    terminal INTEGER,
    clicked TEXT,
    metrics TEXT,
    UNIQUE (number, event)
)""",
    "caps": """(                   -- how much of each --cap is used, counted from the decisions
    cap TEXT PRIMARY KEY,       -- its actions and its period in seconds; then a start, if past
    start REAL NOT NULL,        -- of the period
    number INTEGER NOT NULL,    -- of the last decision that was counted
    used INTEGER NOT NULL
) WITHOUT ROWID""",
    "capped": """(                 -- the decisions that were made while a --cap was full
    number INTEGER PRIMARY KEY
)""",
    "campaigns": """(              -- lists, whose decisions were all stored at once
    name TEXT PRIMARY KEY,
    first INTEGER NOT NULL,     -- the numbers of its decisions run from this to the next
    last INTEGER NOT NULL,
    single INTEGER NOT NULL,    -- whether each decision is a whole episode
    start INTEGER NOT NULL,     -- the earliest and the latest time that a row was decided as of,
    stop INTEGER NOT NULL,      -- in microseconds
    zoned INTEGER NOT NULL,     -- whether those are in UTC, or else as a user's clock had them
    lag REAL NOT NULL,          -- seconds by which the decisions' time is before their storing
    digest TEXT NOT NULL,       -- of the rows that it was asked for
    members BLOB,               -- Parquet: each decision's number, id and time, and the rows behind
    list BLOB                   -- its reward; and the list itself. Null once it is all archived
)""",
    "outcomes": """(               -- such as orders, that were credited to campaigns by their time
    time INTEGER NOT NULL,      -- in microseconds
    key TEXT NOT NULL,          -- the id in the lists
    unit REAL NOT NULL,         -- what each of them earned
    rows INTEGER NOT NULL,      -- of that id, time and amount, which are summed here
    reward REAL NOT NULL,
    terminal INTEGER,
    clicked TEXT,
    metrics TEXT,               -- JSON
    PRIMARY KEY (time, key, unit)
) WITHOUT ROWID""",
    "archives": """(               -- the oldest decisions, moved out to Parquet
    last INTEGER PRIMARY KEY,   -- the number of the last that the file holds
    file TEXT NOT NULL          -- from the journal's folder
)""",
}


class ServedId(NamedTuple):
    """The id that a decision is stored under: RUN, RUN-explore-SHARE or RUN-trial-CANDIDATE."""

    run: str  # the id of the policy in the live or control folder, as its report gives it
    explore: float = 0.0  # the share of --explore
    candidate: str | None = None  # the policy that decided in that run's place, on trial

    def __str__(self) -> str:
        if self.candidate:
            return f"{self.run}-trial-{self.candidate}"
        return f"{self.run}-explore-{self.explore:g}" if self.explore else self.run

    @classmethod
    def parse(cls, text: str) -> "ServedId":
        served, _, candidate = text.partition("-trial-")
        run, _, explore = served.partition("-explore-")
        return cls(run, float(explore or 0), candidate or None)


def decided_by(run: str, known: Iterable[str], ids: pl.Expr) -> pl.Expr:
    """Whether this run decided, and no candidate in its place. `known` are all that `ids` hold."""
    served = {text: ServedId.parse(text) for text in known}
    return ids.is_in([text for text, x in served.items() if x.run == run and not x.candidate])


class Description(BaseModel):
    """The part of a policy's manifest that its decisions are read back with."""

    learner: str
    actions: Actions
    columns: Columns
    features: dict[str, Kind]
    spellings: dict[str, str]

    @property
    def action_column(self) -> str | None:
        return self.actions.column_in(self.columns.action)


def as_json(value: Any) -> str:
    return to_json(value, inf_nan_mode="null").decode()


def json_cells(cells: pl.Expr) -> pl.Expr:
    """`as_json`, for a column. A null stays null."""
    text = pl.struct(cells.alias("x")).struct.json_encode().str.slice(len('{"x":')).str.head(-1)
    return pl.when(cells.is_not_null()).then(text)


def parsed(texts: pl.Series) -> list[Any]:
    """Parse a column of JSON texts, in one call."""
    return list(from_json("[" + texts.fill_null("null").str.join(",").item() + "]"))


def is_journal(path: Path) -> bool:
    return application_id(path) == APPLICATION_ID


def open_to_write(path: Path) -> LockingConnection:
    """Start a journal, or go on with one. Any other file is refused and left as it is."""
    _refuse_foreign(path := path.resolve())
    path.parent.mkdir(parents=True, exist_ok=True)
    create_private(path)  # SQLite gives its side files the same permissions
    with explained(path):
        journal = sqlite3.connect(path, isolation_level=None, factory=LockingConnection)
        try:
            _prepare(journal, path)
        except BaseException:
            journal.close()
            raise
    return journal


def _refuse_foreign(path: Path) -> None:
    """Refuse other files before SQLite can lock them, or delete them as stale side files."""
    if (_is_filled(path) and not is_journal(path)) or is_side_file(path):
        raise _not_a_journal(path)
    for side in (Path(f"{path}-wal"), Path(f"{path}-journal")):
        if _is_filled(side) and not path.exists():
            raise InputError(
                f"A new journal at {path} would overwrite {side}. Move that file away, with the "
                "database that it belongs to if there is one, or name another --journal."
            )


def _is_filled(path: Path) -> bool:
    return path.exists() and (not path.is_file() or path.stat().st_size > 0)


def _prepare(journal: LockingConnection, path: Path) -> None:
    journal.wait_at_most(PATIENCE)
    # A commit outlives a power cut. On macOS only a full fsync empties the drive's cache.
    journal.execute("PRAGMA synchronous = FULL")
    journal.execute("PRAGMA fullfsync = ON")
    if not _tables(journal):
        with journal.transaction():
            if not _tables(journal):  # another service may have been first
                _create(journal)
    _check(journal, path)
    for ending in ("", "-wal", "-shm"):
        close_to_others(Path(f"{path}{ending}"))
    # In this mode readers never hold up the service.
    if journal.execute("PRAGMA journal_mode = WAL").fetchone()[0] != "wal":
        raise InputError(
            f"{path} is on a disk where SQLite cannot keep a write-ahead log. "
            "Name a file on a local disk with --journal."
        )
    journal.join(path)
    with journal.transaction():
        _migrate(journal)
    for (file,) in journal.execute("SELECT file FROM archives").fetchall():
        close_to_others(path.parent / file)


@contextmanager
def opened_to_read(path: Path) -> Iterator[sqlite3.Connection]:
    with explained(path):
        try:
            journal = _checked(path, "mode=rw")
        except sqlite3.OperationalError:
            # In a read-only folder SQLite cannot make its side files. Without them no service is
            # running, so the file cannot change.
            if Path(f"{path.resolve()}-wal").exists():
                raise
            journal = _checked(path, "immutable=1")
        with closing(journal):
            # Reading changes nothing: what an older journal lacks is empty, and only in memory.
            journal.execute("PRAGMA temp_store = MEMORY")
            _add_side_tables(journal, "TEMP")
            yield journal


def _checked(path: Path, options: str) -> sqlite3.Connection:
    journal = connect(path, options, PATIENCE)
    try:
        _check(journal, path)
    except BaseException:
        journal.close()
        raise
    return journal


def _create(journal: sqlite3.Connection) -> None:
    for table in TABLES:
        journal.execute(table)
    journal.execute(f"PRAGMA application_id = {APPLICATION_ID}")


def _migrate(journal: sqlite3.Connection) -> None:
    _add_side_tables(journal)
    if journal.execute("PRAGMA user_version").fetchone()[0] < FORMAT_VERSION:
        journal.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _tables(journal: sqlite3.Connection) -> set[str]:
    return {name for (name,) in journal.execute("SELECT name FROM sqlite_master")}


def _add_side_tables(journal: sqlite3.Connection, kind: str = "") -> None:
    held = _tables(journal)
    for name in (name for name in SIDE_TABLES if name not in held):
        journal.execute(f"CREATE {kind} TABLE {name} {SIDE_TABLES[name]}")


def _check(journal: sqlite3.Connection, path: Path) -> None:
    if journal.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise _not_a_journal(path)
    version = journal.execute("PRAGMA user_version").fetchone()[0]
    check_version(path, version or 1, FORMAT_VERSION)  # a new file has none until it is migrated


def _not_a_journal(path: Path) -> InputError:
    return InputError(
        f"{path} is not a nextbest journal, so it is left as it is. Name another file, or if "
        "this was a journal, restore it from a copy."
    )


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into an `InputError` with a way out."""
    try:
        yield
    except sqlite3.Error as error:
        if is_locked(error):
            way_out = "Close the program that holds it."
        elif isinstance(error, sqlite3.OperationalError):
            way_out = "Check the path, its permissions and the free space."
        else:
            way_out = "Restore it from a copy, or name another file."
        raise InputError(f"{path} cannot be used as a journal: {error}. {way_out}") from None
