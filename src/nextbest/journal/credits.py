"""The rewards of campaigns, from a table of outcomes that may overlap earlier ones, or be partial.

An id's rows, in one campaign or at one moment, replace what was stored for it, unless they may be
only a part of that. So no row counts twice, and a part of a table takes nothing away.

A frame of outcomes has KEY, `reward`, `terminal`, `clicked`, and a column for each metric.
"""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Sequence

import polars as pl

from nextbest.data.events import DAY, KEY, credited
from nextbest.data.layout import METRIC, ROW, TIME
from nextbest.errors import InputError
from nextbest.journal.campaigns import Campaign, campaigns, insert, keep_members, members
from nextbest.journal.format import json_cells
from nextbest.journal.journal import FIRST
from nextbest.journal.rows import last_archived, selected

EARNED = {"reward": pl.Float64, "terminal": pl.Int8, "clicked": pl.String, "metrics": pl.String}
_metrics = pl.selectors.starts_with(METRIC)
_SUMS = (
    pl.sum("rows", "reward"),
    pl.max("terminal"),
    pl.col("clicked").drop_nulls().last(),
    _metrics.sum(),
)
UNIT = "unit"  # what each of some like rows earned
TELLING_ROWS = 20  # a table with so many shows by its first row from when it is complete
_UPSERT = """ON CONFLICT DO UPDATE SET rows = excluded.rows, reward = excluded.reward,
terminal = coalesce(excluded.terminal, terminal), clicked = coalesce(excluded.clicked, clicked),
metrics = coalesce(json_patch(metrics, excluded.metrics), excluded.metrics, metrics)
WHERE excluded.rows >= rows"""


def summed(outcomes: pl.DataFrame, *by: str) -> pl.DataFrame:
    """Each group's totals, with the number of its `rows`."""
    filled = pl.col("reward").is_not_null().cast(pl.Int64)
    rows = outcomes if "rows" in outcomes.columns else outcomes.with_columns(rows=filled)
    return rows.group_by(by).agg(_SUMS)


def credit_campaign(
    sql: sqlite3.Connection, campaign: Campaign, outcomes: pl.DataFrame
) -> Counter[str]:
    """Give each id the sum of its rows, or 0 if it has none and no reward. Returns the counts."""
    own, totals = members(sql, campaign).rename({"rows": "before"}), summed(outcomes, KEY)
    stored = _stored(sql, campaign)
    rows = own.join(totals, KEY, "left").join(stored, "number", "left", suffix=" stored")
    has_rows, was = pl.col("rows").is_not_null(), pl.col("reward stored")
    is_part = (pl.col("rows") < pl.col("before")) & (pl.col("reward").abs() <= was.abs())
    is_part = is_part.fill_null(False)
    is_set = (has_rows & ~is_part) | was.is_null()
    counts = _store(sql, campaign, rows.filter(is_set).drop(pl.selectors.ends_with(" stored")))
    kept = pl.when(is_set).then(pl.col("rows").fill_null(0)).otherwise("before")
    keep_members(sql, campaign, rows.select("number", KEY, TIME, rows=kept))
    return counts + Counter(
        rows.select(matched=pl.sum("rows"), kept=is_part.sum()).row(0, named=True)
    )


def credit_by_time(
    sql: sqlite3.Connection,
    outcomes: pl.DataFrame,
    within: int,
    until: int,
    shift: Callable[[Campaign], int],
) -> Counter[str]:
    """Credit each row to its id's latest decision before it, and return the counts.

    Decisions whose window is closed get the sum of all that was ever credited to them. `shift`
    moves a campaign's times to the clock that the outcomes go by.
    """
    rows = outcomes.filter(pl.col(TIME) <= until).with_columns(unit=pl.col("reward").fill_null(0))
    events, counts = summed(rows, TIME, KEY, UNIT), Counter[str]()
    earliest, known = events.select(pl.min(TIME)).item() or until, campaigns(sql, unarchived=True)
    known = [x._replace(start=x.start + shift(x), stop=x.stop + shift(x)) for x in known]
    for campaign in known:
        is_before = campaign.stop + within < earliest
        if is_before and not _unrewarded(sql, campaign):
            continue
        stored = _events(sql, campaign, within)
        if is_before and stored.is_empty() and len(rows) >= TELLING_ROWS:
            continue  # its outcomes are in a table that has yet to come
        near = [x for x in known if x.stop >= campaign.start and x.start <= campaign.stop + within]
        each = (members(sql, x).with_columns(pl.col(TIME) + shift(x)) for x in near)
        decisions = pl.concat(each).rename({"number": ROW})
        is_own = pl.col(ROW).is_between(campaign.first, campaign.last)
        span = pl.col(TIME).is_between(campaign.start + 1, campaign.stop + within)
        new = credited(decisions, events.filter(span), within).filter(is_own)
        _keep_events(sql, new, stored, earliest)

        blank = new.select(_metrics).clear()
        every = pl.concat([_events(sql, campaign, within), blank], how="diagonal")
        # A reward that was given by --campaign stands.
        own = decisions.filter(is_own, pl.col("rows").is_null()).select(ROW, TIME)
        totals = summed(credited(decisions, every, within), ROW)
        own = own.join(totals, ROW, "left").rename({ROW: "number"})
        is_rewarded = pl.col("number").is_in(_stored(sql, campaign)["number"].implode())
        closed = own.filter((pl.col(TIME) + within <= until) | is_rewarded)
        counts += _store(sql, campaign, closed) + Counter(matched=int(new["rows"].sum()))
    return counts


def _keep_events(
    sql: sqlite3.Connection, new: pl.DataFrame, stored: pl.DataFrame, earliest: int
) -> None:
    """An id's rows at a moment correct the stored ones, or join them if they may be only a part.

    They may be where they are fewer, or on the first day of a table that has only days.
    """
    now, was = (each.group_by(TIME, KEY).agg(pl.sum("rows")) for each in (new, stored))
    is_whole = (pl.col(TIME) > earliest) | (pl.col(TIME) % DAY > 0)
    corrected = now.join(was, [TIME, KEY]).filter(is_whole, pl.col("rows") >= pl.col("rows_right"))
    gone = stored.join(corrected, [TIME, KEY], "semi").join(new, [TIME, KEY, UNIT], "anti")
    query = "DELETE FROM outcomes WHERE time = ? AND key = ? AND unit = ?"
    sql.executemany(query, gone.select(TIME, KEY, UNIT).iter_rows())
    rows = _encoded(new).select(TIME, KEY, UNIT, "rows", *EARNED).sort(TIME, KEY)
    insert(sql, "outcomes", rows, _UPSERT)


def waiting(sql: sqlite3.Connection) -> int:
    """How many of the campaigns' decisions have no reward."""
    return sum(_unrewarded(sql, each) for each in campaigns(sql, unarchived=True))


def _unrewarded(sql: sqlite3.Connection, campaign: Campaign) -> int:
    first = max(campaign.first, last_archived(sql) + 1)
    query = "SELECT count(*) FROM rewards WHERE number BETWEEN ? AND ?"
    return int(campaign.last + 1 - first - sql.execute(query, (first, campaign.last)).fetchone()[0])


def _events(sql: sqlite3.Connection, campaign: Campaign, within: int) -> pl.DataFrame:
    """The stored outcomes that may be the campaign's."""
    kinds = {"time": pl.Int64, "key": pl.String, UNIT: pl.Float64, "rows": pl.Int64, **EARNED}
    span = campaign.start, campaign.stop + within
    rows = selected(sql, kinds, "outcomes WHERE time > ? AND time <= ?", span)
    rows = rows.rename({"time": TIME, "key": KEY})
    metrics = rows["metrics"].fill_null("{}").str.json_decode(infer_schema_length=None)
    fields = metrics.struct.unnest() if rows["metrics"].count() else pl.DataFrame()
    return rows.drop("metrics").hstack(fields.select(pl.all().cast(float).name.prefix(METRIC)))


def _encoded(rows: pl.DataFrame) -> pl.DataFrame:
    """With its metrics as one column of JSON. What has no rows earned 0."""
    names: Sequence[str] = sorted(rows.select(_metrics).columns)
    each = [pl.col(name).fill_null(0).alias(name.removeprefix(METRIC)) for name in names]
    metrics = json_cells(pl.struct(each)) if names else pl.lit(None, pl.String)
    return rows.with_columns(pl.col("reward").fill_null(0), metrics=metrics)


def _stored(sql: sqlite3.Connection, campaign: Campaign) -> pl.DataFrame:
    source = "rewards LEFT JOIN metrics USING (number) WHERE number BETWEEN ? AND ?"
    return selected(sql, {"number": pl.Int64, **EARNED}, source, (campaign.first, campaign.last))


def _store(sql: sqlite3.Connection, campaign: Campaign, rows: pl.DataFrame) -> Counter[str]:
    """Write these decisions' outcomes. One that differs from the stored one is a revision."""
    rows = _encoded(rows.filter(pl.col("number") > last_archived(sql))).select("number", *EARNED)
    rows = rows.join(_stored(sql, campaign), "number", "left", suffix=" stored").sort("number")
    rows = rows.with_columns(pl.coalesce(name, f"{name} stored") for name in EARNED)
    if campaign.single:
        rows = rows.with_columns(terminal=None, **{"terminal stored": None})
    _check_clicks(sql, campaign, rows.drop_nulls("clicked"))
    now = pl.lit(time.time() - campaign.lag)
    is_new = pl.col("reward stored").is_null()
    new, old = rows.filter(is_new), rows.filter(~is_new)
    insert(sql, "rewards", new.select("number", now, "reward", "terminal", "clicked"))
    is_revised = ~pl.col("reward").is_close(pl.col("reward stored"), rel_tol=1e-12)
    for number, *earned in old.filter(is_revised).select("number", *EARNED).iter_rows():
        sql.execute(
            "INSERT INTO revisions SELECT number, time, ?, NULL, reward, terminal, clicked, "
            "metrics FROM rewards LEFT JOIN metrics USING (number) WHERE number = ?2 "
            "AND NOT EXISTS (SELECT 1 FROM revisions WHERE number = ?2)",
            (FIRST, number),
        )
        revision = number, time.time() - campaign.lag, *earned
        sql.execute("INSERT INTO revisions VALUES (?, ?, 'replace', NULL, ?, ?, ?, ?)", revision)
    differs = {name: pl.col(name).ne_missing(pl.col(f"{name} stored")) for name in EARNED}
    changed = old.filter(is_revised | differs["terminal"] | differs["clicked"])
    sql.executemany(
        "UPDATE rewards SET reward = ?, terminal = ?, clicked = ? WHERE number = ?",
        changed.select("reward", "terminal", "clicked", "number").iter_rows(),
    )
    patch = "ON CONFLICT DO UPDATE SET metrics = json_patch(metrics, excluded.metrics)"
    insert(sql, "metrics", rows.filter(differs["metrics"]).select("number", "metrics"), patch)
    return Counter(rewarded=len(new), revised=len(old.filter(is_revised)))


def _check_clicks(sql: sqlite3.Connection, campaign: Campaign, rows: pl.DataFrame) -> None:
    if rows.is_empty():
        return
    kinds, span = {"number": pl.Int64, "action": pl.String}, (campaign.first, campaign.last)
    slates = selected(sql, kinds, "decisions WHERE number BETWEEN ? AND ?", span)
    if not slates["action"].str.starts_with("[").all():
        raise InputError(f'--clicked is for slates, but "{campaign.name}" gave single actions.')
    shown = pl.col("action").str.json_decode(pl.List(pl.String))
    wrong = rows.join(slates, "number").filter(~shown.list.contains(pl.col("clicked")))
    for number, clicked in wrong.select("number", "clicked").iter_rows():
        key = members(sql, campaign).filter(number=number)[KEY].item()
        raise InputError(
            f'--clicked is "{clicked[:80]}" for the id "{key}", whose slate in "{campaign.name}" '
            "did not show it. Correct the row, or leave that cell blank."
        )
