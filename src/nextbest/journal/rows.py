"""A journal's stored rows, from its archives and from SQLite, a batch at a time.

Two things are derived as they are read: times that a wrong clock gave are corrected, and the
propensities of the mixture that served are worked out.
"""

import os
import sqlite3
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from nextbest.errors import InputError
from nextbest.journal.format import CONTROL, opened_to_read
from nextbest.parallel import side_by_side

BATCH_ROWS, BATCH_BYTES = 20_000, 8_000_000  # read in one transaction
NARROW_ROWS = 100_000  # the same, where only a few short columns are read
SKEW_SECONDS = 86_400  # how far a reward's date may be ahead of the reader's clock
# The columns of a stored row, which an archive holds too. Most are those of format.py's tables.
STORED: dict[str, Any] = {
    "number": pl.Int64,
    "id": pl.String,
    "time": pl.Float64,
    "policy": pl.String,
    "episode": pl.String,
    "action": pl.String,
    "probability": pl.Float64,
    "available": pl.String,
    "reward": pl.Float64,
    "first": pl.Float64,  # the reward before any revision
    "delay": pl.Float64,  # how long after the decision its first reward came
    "revised": pl.Float64,  # and how long after it that last changed
    "terminal": pl.Int8,
    "clicked": pl.String,
    "metrics": pl.String,
    "arm": pl.String,
    "control": pl.String,
    "share": pl.Float64,
    "other": pl.Float64,
    "trial_share": pl.Float64,
    "live": pl.Float64,
    "tried": pl.Float64,
    "capped": pl.Int8,
    "features": pl.String,
    "candidates": pl.String,
}
SPAN = "WHERE number > ? AND number <= ?"
# What a decision has in the other tables. `delay` and `revised` are still times here.
SIDES = (
    f"SELECT number, time AS delay, reward, terminal, clicked FROM rewards {SPAN}",
    "SELECT number, max(time) AS revised, (SELECT reward FROM revisions WHERE number = own.number "
    f"ORDER BY rowid LIMIT 1) AS first FROM revisions AS own {SPAN} GROUP BY number",
    f"SELECT number, 1 AS capped FROM capped {SPAN}",
    *(f"SELECT * FROM {table} {SPAN}" for table in ("metrics", "arms", "trials")),
)
# The tables that `scan` reads. In an aggregate, SQLite makes even the joins that nothing reads.
NARROW = f"decisions LEFT JOIN rewards USING (number) LEFT JOIN arms USING (number) {SPAN}"
STEADY = ("control", "share")  # only a restart of the service changes these

PROPENSITY_COLUMNS = (
    *("episode", "terminal", "probability", "arm", "control", "share", "other"),
    *("trial_share", "live", "tried"),
)

T = TypeVar("T")


def last_number(journal: sqlite3.Connection) -> int:
    """The newest decision's number, or 0. That one is never archived, so numbers only rise."""
    return int(journal.execute("SELECT max(number) FROM decisions").fetchone()[0] or 0)


def last_archived(journal: sqlite3.Connection) -> int:
    return int(journal.execute("SELECT max(last) FROM archives").fetchone()[0] or 0)


def stored_batches(
    journal: sqlite3.Connection, path: Path, after: int = 0
) -> Iterator[pl.DataFrame]:
    """Every column of the decisions that follow number `after`, with their times corrected.

    Each batch is read in its own transaction, since a long one makes a service's log file grow.
    """
    last = last_number(journal)
    corrections = _time_corrections(path, after, last)
    while after < last:
        with journal:
            journal.execute("BEGIN")  # so that no row is archived between the two looks
            archive = _archive_after(journal, path, after)
            batch = unarchived(journal, after, last) if archive is None else None
        if archive is not None:
            batch = archive.filter(pl.col("number") > after).select(list(STORED)).collect()
        if batch is None or batch.is_empty():
            return
        batch = _retimed(_with_possible_delays(batch), corrections)
        after = batch["number"][-1]
        yield from batch.iter_slices(BATCH_ROWS)


def scan(
    path: Path, names: Sequence[str], after: int, last: int, task: Callable[[pl.DataFrame], T]
) -> list[T]:
    """What `task` gives for each batch of the decisions above number `after` and up to `last`.

    A batch has only `number` and these columns, and may be empty; there is always one. This is
    many times quicker than `stored_batches`, and uses every core.
    """
    corrections = _time_corrections(path, after, last) if "time" in names else pl.DataFrame()
    return _scan(path, names, after, last, lambda batch: task(_retimed(batch, corrections)))


def episode_starts(episodes: pl.Series, terminal: pl.Series) -> pl.Series:
    """For decisions in order, the place of the first decision of each one's episode.

    A decision with no episode id is an episode by itself, and an id that is used again after a
    terminal decision starts a new episode.
    """
    rows = pl.DataFrame({"id": episodes, "terminal": terminal.cast(pl.Boolean).fill_null(False)})
    rows = rows.with_row_index("place").sort("id", maintain_order=True)
    continues = (pl.col("id") == pl.col("id").shift(1)) & ~pl.col("terminal").shift(1)
    start = pl.when(~continues.fill_null(False)).then("place").forward_fill()
    return rows.select(start=start.sort_by("place")).to_series()


def _time_corrections(path: Path, after: int, last: int) -> pl.DataFrame:
    """The `number` and the corrected `time` of each decision that a wrong clock has dated."""

    def telling(batch: pl.DataFrame) -> pl.Series:
        """Of times that are in order, only the ends can be out of order with others."""
        times = batch["time"]
        return times[[0, -1]] if len(times) and times.is_sorted() else times

    times, now = pl.concat(_scan(path, ["time"], after, last, telling)), time.time()
    if times.is_sorted() and not (times > now).any():
        return pl.DataFrame()
    rows = pl.concat(_scan(path, ["time"], after, last, lambda batch: batch))
    right = corrected_times(rows["time"], now)
    return rows.with_columns(right).filter(right != rows["time"])


def corrected_times(times: pl.Series, now: float) -> pl.Series:
    """Correct the times, in seconds since 1970, that a wrong clock gave to decisions in order.

    True times never fall, and none is in the future. The longest sequence of stored times that fits
    this is trusted. Every other time is moved just far enough to lie between trusted neighbours.
    """
    stored = times.to_numpy()
    past = np.flatnonzero(stored <= now)
    # Only the times that are out of order with some other one need the slow search.
    disputed = np.maximum.accumulate(stored[past]) > np.minimum.accumulate(stored[past][::-1])[::-1]
    trusted = np.zeros(len(stored), bool)
    trusted[past[~disputed]] = True
    trusted[past[disputed][_longest_rise(stored[past[disputed]].tolist())]] = True
    next_trusted = np.minimum.accumulate(np.where(trusted, stored, now)[::-1])[::-1]
    return pl.Series(times.name, np.maximum.accumulate(np.minimum(stored, next_trusted)))


def _longest_rise(values: list[float]) -> list[int]:
    """The places of a longest subsequence that never falls, found by patience sorting."""
    ends: list[float] = []  # for each length, the lowest value that such a subsequence ends on
    places: list[int] = []  # where that value is
    previous: list[int] = []  # for each value, the place before it in its subsequence
    for place, value in enumerate(values):
        length = bisect_right(ends, value)
        previous.append(places[length - 1] if length else -1)
        ends[length : length + 1], places[length : length + 1] = [value], [place]
    rise, place = [], places[-1] if places else -1
    while place >= 0:
        rise.append(place)
        place = previous[place]
    return rise


def _retimed(batch: pl.DataFrame, corrections: pl.DataFrame) -> pl.DataFrame:
    return batch.update(corrections, on="number") if len(corrections) else batch


def _with_possible_delays(batch: pl.DataFrame) -> pl.DataFrame:
    """A reward that is dated before its decision, or in the future, counts as immediate."""
    delays = pl.col("delay", "revised")
    impossible = (delays < 0) | (delays + pl.col("time") > time.time() + SKEW_SECONDS)
    return batch.with_columns(pl.when(impossible).then(0.0).otherwise(delays).name.keep())


def _scan(
    path: Path, names: Sequence[str], after: int, last: int, task: Callable[[pl.DataFrame], T]
) -> list[T]:
    """As `scan`, with the times as they are stored."""

    def run(start: int) -> T:
        stop, parts = min(start + NARROW_ROWS, last), []
        with opened_to_read(path) as journal, journal:  # a connection serves one thread
            journal.execute("BEGIN")
            while start < stop and (archive := _archive_after(journal, path, start)) is not None:
                within = archive.filter(pl.col("number").is_between(start + 1, stop))
                parts.append(within.select("number", *names).collect())
                start = archive.select(pl.max("number")).collect().item()
            parts.append(_narrow(journal, names, start, stop))
        return task(pl.concat(parts))

    file = path.stat()
    results = side_by_side(run, range(after, last, NARROW_ROWS) or [last])
    if not os.path.samestat(file, path.stat()):
        raise InputError(f"{path} was replaced while it was being read. Run the command again.")
    return results


def _narrow(
    journal: sqlite3.Connection, names: Sequence[str], after: int, last: int
) -> pl.DataFrame:
    """SQLite's time goes on printing cells. So this first tries without those that it can guess.

    Usually no number is missing, and the STEADY columns hold one value throughout.
    """

    def read(own: Sequence[str], condition: str = "", *values: Any) -> pl.DataFrame:
        cells = ["decisions.time" if name == "time" else name for name in own]
        kinds = {name: STORED[name] for name in own}
        return selected(journal, kinds, NARROW + condition, (after, last, *values), cells)

    query = f"SELECT {', '.join(STEADY)} FROM {NARROW} LIMIT 1"
    first = dict(zip(STEADY, journal.execute(query, (after, last)).fetchone() or (), strict=False))
    usual = {name: value for name, value in first.items() if name in names}
    condition = "".join(f" AND {name} IS ?" for name in usual)
    rows = read([name for name in names if name not in usual], condition, *usual.values())
    if len(rows) != last - after:
        return read(["number", *names])
    guessed = (pl.lit(value, STORED[name]).alias(name) for name, value in usual.items())
    numbers = pl.int_range(after + 1, last + 1)
    return rows.with_columns(*guessed, number=numbers).select("number", *names)


def selected(
    journal: sqlite3.Connection,
    kinds: Mapping[str, Any],
    source: str,
    values: Sequence[Any],
    cells: Sequence[str] = (),
) -> pl.DataFrame:
    """A query's rows, which SQLite gives several times faster as JSON arrays.

    `source` follows FROM, and `cells` is the SQL of the columns if that is not their names.
    """
    arrays = ", ".join(f"json_group_array({cell})" for cell in cells or kinds)
    texts = journal.execute(f"SELECT {arrays} FROM {source}", values).fetchone()
    return pl.DataFrame(
        pl.Series([text]).str.json_decode(pl.List(kind))[0].alias(name)
        for (name, kind), text in zip(kinds.items(), texts, strict=True)
    )


def unarchived(journal: sqlite3.Connection, after: int, last: int) -> pl.DataFrame:
    """One batch of the decisions that follow number `after`. Call it inside a transaction.

    Python pays for every cell, so the tables are read apart: most hold few rows, or none.
    """
    rows, size = [], 0
    cursor = journal.execute(f"SELECT * FROM decisions {SPAN} ORDER BY number", (after, last))
    for row in cursor:
        rows.append(row)
        size += len(row[-2]) + len(row[-1] or "")
        if size > BATCH_BYTES or len(rows) == BATCH_ROWS:
            break
    batch, span = _frame(cursor, rows), (after, rows[-1][0] if rows else after)
    cursor.close()
    for query in SIDES:
        side = _frame(cursor := journal.execute(query, span), cursor.fetchall())
        batch = batch.join(side, "number", "left", maintain_order="left")
    return batch.with_columns(
        pl.col("delay", "revised") - pl.col("time"),
        pl.col("first").fill_null(pl.col("reward")),
        pl.col("capped").fill_null(0),
    ).select(list(STORED))


def _frame(cursor: sqlite3.Cursor, rows: list[Any]) -> pl.DataFrame:
    """Unlike the JSON of `selected`, these rows have every digit of their floats."""
    kinds = {name: STORED[name] for name, *_ in cursor.description}
    return pl.DataFrame(dict(zip(kinds, zip(*rows, strict=True), strict=False)) or None, kinds)


def _archive_after(journal: sqlite3.Connection, path: Path, after: int) -> pl.LazyFrame | None:
    """The archive that holds the decision after this number, if one does."""
    query = "SELECT file FROM archives WHERE last > ? ORDER BY last LIMIT 1"
    if (found := journal.execute(query, (after,)).fetchone()) is None:
        return None
    file = path.resolve().parent / found[0]
    try:
        pl.read_parquet_schema(file)
    except (OSError, pl.exceptions.PolarsError):
        raise InputError(
            f"{path} keeps its older decisions in {file}, which is missing or damaged. Put that "
            "file back: the archive's folder goes wherever the journal does."
        ) from None
    return pl.scan_parquet(file, glob=False)


def mixture_propensities(rows: pl.DataFrame) -> pl.Series:
    """Return the mixture's probability of each action, for stored rows in order.

    A control that never explores gives every other action a propensity of 0, and importance weights
    would then miss that share of the episodes. But the arm was drawn at random, so together the
    arms are one random rule. With the control's share s, an episode's actions up to step t have
    probability

        M_t = s prod_k control(a_k | s_k) + (1 - s) prod_k policy(a_k | s_k)

    and the propensity of step t is M_t / M_t-1. It is above 0 wherever either arm explores. A
    candidate on trial shares the policy's arm with the live policy, and the two mix in the same
    way.

    Customers who return keep their arm, which has by then changed what they are like. So from their
    second episode on, a policy's arm that explores stands alone.

    The result is null for a control that never explored, unless it is mixed with the other arm.
    """
    own, other, share = pl.col("probability"), pl.col("other"), pl.col("share")
    held = pl.col("arm").eq_missing(CONTROL)
    rows = rows.with_columns(start=episode_starts(rows["episode"], rows["terminal"]))
    if "tried" in rows.columns and rows["tried"].count():
        both = _mixed(pl.col("live"), pl.col("tried"), pl.col("trial_share"))
        # After an action that neither would take, their arm has no weight left.
        rows = rows.with_columns(both=both.fill_nan(0)).with_columns(
            probability=pl.coalesce(pl.when(~held).then("both"), own),
            other=pl.coalesce(pl.when(held).then("both"), other),
        )
    certain = own.fill_null(1).eq(1).all().over("arm", "control")
    returns = pl.col("start") != pl.first("start").over("episode", "control")
    explores = (own.filter(~held) < 1).mean().over("control") > 0.5
    is_apart = pl.col("episode").is_not_null() & returns & explores.fill_null(False)
    mixed = (
        pl.when(other.is_not_null() & ~is_apart)
        .then(_mixed(own, other, pl.when(held).then(1 - share).otherwise(share)))
        .when(~(held & certain))
        .then(own)
    )
    return rows.select(probability=mixed).to_series()


def _mixed(own: pl.Expr, other: pl.Expr, share: pl.Expr) -> pl.Expr:
    """M_t / M_t-1 for two rules, of which `other` has this share of the episodes."""
    # The log likelihood ratio of the two rules, over the episode's earlier actions.
    evidence = (other / own).log().fill_null(0).cum_sum().shift(1, fill_value=0)
    # Decisions with no episode id share one group, which is quicker than a group for each.
    start = pl.when(pl.col("episode").is_not_null()).then("start")
    earlier = pl.when(start.is_null()).then(0).otherwise(evidence.over(start))
    return own + (other - own) / (1 + (-(share / (1 - share)).log() - earlier).exp())
