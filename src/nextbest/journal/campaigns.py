"""Campaigns in the journal: lists whose decisions are stored all at once, and found by a name."""

import io
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import polars as pl

from nextbest.data.events import KEY
from nextbest.data.layout import TIME
from nextbest.errors import InputError, suggestion
from nextbest.journal.format import explained
from nextbest.journal.journal import Journal, store_policy
from nextbest.journal.records import ConflictError, PolicyRecord
from nextbest.journal.rows import last_number

PATIENCE = 120.0  # seconds to wait for the journal, which another large campaign may hold
# The columns of a frame of decisions that go to each table, after the number. A side table takes
# the rows in which its first column is filled.
DECIDED = ("policy", "episode", "action", "probability", "available", "features", "candidates")
SIDES = {
    "arms": ("arm", "control", "share", "other"),
    "trials": ("trial_share", "live", "tried"),
}


class Campaign(NamedTuple):
    """A row of the table `campaigns`, without its Parquet."""

    name: str
    first: int
    last: int
    single: bool
    start: int
    stop: int
    zoned: bool
    lag: float
    digest: str


@contextmanager
def writing(path: Path) -> Iterator[Journal]:
    """The journal, in one transaction."""
    with (
        closing(Journal(path, patience=PATIENCE)) as journal,
        explained(path),
        journal.transaction(),
    ):
        yield journal


def campaigns(sql: sqlite3.Connection, unarchived: bool = False) -> list[Campaign]:
    kept = "WHERE members IS NOT NULL" * unarchived
    query = f"SELECT {', '.join(Campaign._fields)} FROM campaigns {kept} ORDER BY first"
    return [Campaign(*row) for row in sql.execute(query)]


def campaign_named(sql: sqlite3.Connection, name: str) -> Campaign:
    known = {each.name: each for each in campaigns(sql)}
    if name not in known:
        hint = suggestion(name, reversed(known)) or "Make one with nextbest decide."
        raise InputError(f'The journal has no campaign "{name[:80]}". {hint}')
    return known[name]


def in_campaigns(sql: sqlite3.Connection, single: bool = False) -> pl.Expr:
    """Whether a stored row is a campaign's, or else one that is a whole episode."""
    each = (one for one in campaigns(sql) if one.single or not single)
    edges = pl.Series([edge for one in each for edge in (one.first, one.last + 1)], dtype=pl.Int64)
    return pl.lit(edges).search_sorted(pl.col("number"), "right") % 2 == 1


def stored_list(sql: sqlite3.Connection, name: str, digest: str) -> pl.DataFrame | None:
    """The list that was made under this name. Other rows may not take the name again."""
    if not (row := sql.execute("SELECT digest FROM campaigns WHERE name = ?", (name,)).fetchone()):
        return None
    if row[0] != digest:
        raise ConflictError(
            f'The campaign "{name}" was decided for other rows, or as of another --at, and stays '
            "as it is. Repeat that command to get its list, or give this one a new name."
        )
    return _read(sql, name, "list")


def members(sql: sqlite3.Connection, campaign: Campaign) -> pl.DataFrame:
    """Each decision's `number`, KEY and TIME, and the `rows` that `--campaign` gave its reward."""
    return _read(sql, campaign.name, "members")


def keep_members(sql: sqlite3.Connection, campaign: Campaign, rows: pl.DataFrame) -> None:
    sql.execute("UPDATE campaigns SET members = ? WHERE name = ?", (_packed(rows), campaign.name))


def time_for(sql: sqlite3.Connection, at: int) -> float:
    """The time of decisions that are made as of `at`. The journal's never fall or lie ahead."""
    latest = sql.execute("SELECT time FROM decisions ORDER BY number DESC LIMIT 1").fetchone()
    return at / 1e6 if (latest or [0])[0] <= at / 1e6 <= time.time() else time.time()


def add_campaign(
    journal: Journal,
    name: str,
    digest: str,
    listed: pl.DataFrame,
    chosen: pl.DataFrame,
    decisions: Iterable[pl.DataFrame],
    policies: Sequence[PolicyRecord],
    single: bool,
    zoned: bool,
) -> None:
    """Store a campaign, inside a transaction.

    Args:
        journal: Where to store it.
        name: What it is found by.
        digest: Of the rows that it was asked for.
        listed: The list, as its user gets it.
        chosen: The KEY and TIME of each decision, in the order of `decisions`.
        decisions: Batches with the columns DECIDED and `capped`, and any of SIDES.
        policies: Those that decided.
        single: Whether each decision is a whole episode.
        zoned: Whether the times are in UTC, or else as a user's clock had them.
    """
    sql, (start, stop) = journal.sql, chosen.select(a=pl.min(TIME), b=pl.max(TIME)).row(0)
    first, when = last_number(sql) + 1, time_for(sql, stop)
    for policy in policies:
        store_policy(sql, policy)
    number = pl.col("number")
    done = first
    for batch in decisions:
        batch = batch.with_row_index("number", done).cast({"number": pl.Int64})
        named = pl.format("{}-list", number).alias("id")
        insert(sql, "decisions", batch.select(number, named, pl.lit(when).alias("time"), *DECIDED))
        for table, names in SIDES.items():
            if names[0] in batch.columns:
                insert(sql, table, batch.drop_nulls(names[0]).select(number, *names))
        insert(sql, "capped", batch.filter("capped").select(number))
        done += len(batch)
    chosen = chosen.select(KEY, TIME, rows=pl.lit(None, pl.Int64)).with_row_index("number", first)
    campaign = Campaign(
        name, first, done - 1, single, start, stop, zoned, time.time() - when, digest
    )
    row = *campaign, _packed(chosen.cast({"number": pl.Int64})), _packed(listed)
    sql.execute(f"INSERT INTO campaigns VALUES ({', '.join('?' * len(row))})", row)


def insert(sql: sqlite3.Connection, table: str, rows: pl.DataFrame, conflict: str = "") -> None:
    marks = ", ".join("?" * rows.width)
    sql.executemany(f"INSERT INTO {table} VALUES ({marks}) {conflict}", rows.iter_rows())


def _packed(rows: pl.DataFrame) -> bytes:
    rows.write_parquet(content := io.BytesIO(), statistics=False)
    return content.getvalue()


def _read(sql: sqlite3.Connection, name: str, column: str) -> pl.DataFrame:
    [content] = sql.execute(f"SELECT {column} FROM campaigns WHERE name = ?", (name,)).fetchone()
    if content is None:
        raise InputError(
            f'The campaign "{name}" is archived, so it gives no list and takes no more rewards. '
            "Give a new campaign a new name."
        )
    return pl.read_parquet(content)
