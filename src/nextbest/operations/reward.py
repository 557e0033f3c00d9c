"""`reward`: what the decisions of campaigns earned, from a table of outcomes such as orders."""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from nextbest.data import spellings
from nextbest.data.events import KEY
from nextbest.data.layout import METRIC, ROW, TIME
from nextbest.data.recipe import microseconds_in, split_names, window
from nextbest.data.survey import survey
from nextbest.data.table import Table
from nextbest.errors import InputError, counted
from nextbest.files import PathLike
from nextbest.journal import credits
from nextbest.journal.campaigns import Campaign, campaign_named, campaigns, members, writing
from nextbest.journal.features import MOST_METRICS
from nextbest.journal.format import is_journal
from nextbest.operations.deployment import journal_path
from nextbest.progress import advance, note
from nextbest.sources import keyed
from nextbest.sources.registry import open_table

FORMS = "Pass --campaign NAME, or else --time COLUMN with --within, such as 14d."
FEW_ROWS = 5  # so few may all be of customers who were on no list


@dataclass(frozen=True)
class Rewards:
    """What `reward` did, as `--json` prints it."""

    rows: int  # of the table
    matched: int  # of those, that were credited to a decision
    unmatched: int
    later: int  # than `until`, and so left for another time
    rewarded: int  # decisions that got their first reward
    revised: int  # whose reward changed
    kept: int  # whose stored reward stands, since the table has only a part of their rows
    waiting: int  # decisions of any campaign that still have none

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        said = f"Credited {self.matched:,} of {counted(self.rows, 'row')} to a decision."
        if self.unmatched:
            said += f" {self.unmatched:,} matched no decision, by their id or by their time."
        said += f" {self.later:,} came after --until, and are left out." * bool(self.later)
        said += f" {counted(self.rewarded, 'decision')} got a reward, {self.revised:,} had theirs "
        said += f"revised, and {self.waiting:,} still wait."
        stands = f" For {counted(self.kept, 'id')} it has fewer rows than before, so theirs stand."
        return said + stands * bool(self.kept)


def reward(
    live: PathLike,
    rows: Any,
    *,
    id: str,
    reward: str,
    campaign: str | None = None,
    time: str | None = None,
    within: Any = None,
    until: Any = None,
    zone: str | None = None,
    metrics: str | Sequence[str] = (),
    terminal: str | None = None,
    clicked: str | None = None,
    journal: PathLike | None = None,
    **reading: Any,
) -> Rewards:
    """Give the decisions of campaigns their rewards. No row counts twice, however often it comes.

    Args:
        live: The folder whose journal holds the campaigns.
        rows: The outcomes: a source, as `read_log` takes it.
        id: The column that says whose each row is, as the lists' ids do.
        reward: The column of what each row earned.
        campaign: Sums each id's rows as its reward in this campaign. An id with none earned 0.
        time: Or credits each row, by this column, to its id's latest decision before it.
        within: How long after a decision a row still counts for it, such as "14d".
        until: By when the table is complete. A decision waits until its window has closed by
            then. By default it is the table's last time.
        zone: That of times which state none, such as "UTC". By default it is this machine's.
        metrics: Columns of other outcomes, which are summed likewise.
        terminal: Over several steps, the column that is true where an episode has ended.
        clicked: For slates, the column of the item that was taken.
        journal: The journal, if it is not in the live folder.
        **reading: `query`, `encoding` and `date_format`, as `read_log` takes them.

    Returns:
        Counts of the `rows` that were `matched`, `unmatched` or `later`, and of the decisions that
        were `rewarded`, `revised` or `kept`, or are still `waiting`.

    Example:
        >>> customers = pl.DataFrame({"customer": [7, 8], "member": [True, False]})
        >>> _ = nextbest.decide("run", customers, id="customer", campaign="June")
        >>> orders = pl.DataFrame({"customer": [7, 7, 9], "paid": [2, 3, 4]})
        >>> done = nextbest.reward("run", orders, id="customer", reward="paid", campaign="June")
        >>> done.rewarded, done.unmatched
        (2, 1)
    """
    if (campaign is None) == (time is None) or (time is None) != (within is None):
        raise InputError(f"There are two ways to match rows with decisions. {FORMS}")
    if until is not None and time is None:
        raise InputError("--until is for rows with a --time. Leave it out.")
    length = 0 if within is None else _length(within)
    if not is_journal(path := journal_path(Path(live).expanduser(), journal)):
        raise InputError(f"{path} holds no campaign. Make one with nextbest decide.")
    table = open_table(rows, **keyed.reading("reward", reading), blank_rows=True)
    outcomes, zoned = _outcomes(table, id, reward, split_names(metrics), terminal, clicked, time)
    shift = partial(_shift, zoned, keyed.zone_named(zone))
    last = None if until is None else keyed.moment(until, "--until")
    if time and last is None and (last := outcomes.select(pl.max(TIME)).item()) is None:
        raise InputError(f"{table.name} has no rows, so pass --until: by when it is complete.")
    advance("Storing the rewards")
    with writing(path) as opened:
        sql = opened.sql
        if not (known := campaigns(sql, unarchived=True)) and time:
            raise InputError(f"{path} holds no campaign. Make one with nextbest decide.")
        named = None if campaign is None else campaign_named(sql, str(campaign).strip())
        _check_ids(sql, [named] if named else known, table, id, outcomes[KEY])
        if named:
            counts = credits.credit_campaign(sql, named, outcomes)
        else:
            assert last is not None
            counts = credits.credit_by_time(sql, outcomes, length, last, shift)
            counts += Counter(later=int((outcomes[TIME] > last).sum()))
        is_vain = not counts["matched"] and len(outcomes) - counts["later"] >= FEW_ROWS
        if is_vain and counts["rewarded"]:
            raise InputError(
                f"No row of {table.name} matches a decision by its id{' and time' * bool(time)}, "
                "so all would earn 0. Check that it is the right table. If nobody earned anything, "
                "give a table with no rows."
            )
        counts["waiting"] = credits.waiting(sql)
    unmatched = len(outcomes) - counts["matched"] - counts["later"]
    named_counts = ("matched", "later", "rewarded", "revised", "kept", "waiting")
    return Rewards(len(outcomes), unmatched=unmatched, **{n: counts[n] for n in named_counts})


def _shift(zoned: bool, zone: ZoneInfo | None, campaign: Campaign) -> int:
    """From a campaign's times to those of outcomes, where only one of the two states a zone."""
    offset = datetime.fromtimestamp(campaign.stop / 1e6, UTC).astimezone(zone).utcoffset()
    return (campaign.zoned - zoned) * ((offset or timedelta()) // timedelta(microseconds=1))


def _length(within: Any) -> int:
    try:
        return microseconds_in(window(within))
    except ValueError as error:
        raise InputError(f"--within is {str(within)[:80]!r}: {error}.") from None


def _outcomes(
    table: Table,
    id: str,
    reward: str,
    metrics: Sequence[str],
    terminal: str | None,
    clicked: str | None,
    time: str | None,
) -> tuple[pl.DataFrame, bool]:
    """As `credits` takes them, and whether their times state a zone. A blank adds nothing."""
    # A table with no rows is a week with no orders, and so was opened with its blank ones.
    own = pl.col(table.need(id, "--id"), table.need(reward, "--reward"))
    table = replace(table, frame=table.frame.filter(pl.any_horizontal(own.is_not_null())))
    names = table.matching(metrics, "--metrics")
    if len(names) > MOST_METRICS:
        raise InputError(f"--metrics names more than {MOST_METRICS} columns. Name fewer.")
    [earned] = keyed.values(table, [table.need(reward, "--reward")])
    measured = zip(names, keyed.values(table, names), strict=True)
    cells = {"reward": earned, "terminal": pl.lit(None), "clicked": pl.lit(None)}
    cells |= {METRIC + name: each for name, each in measured}
    if terminal:
        name = table.need(terminal, "--terminal")
        cells["terminal"] = survey(table, {name: "boolean"})[name].value != 0
    if clicked:
        cells["clicked"] = spellings.label(pl.col(table.need(clicked, "--clicked")))
    zoned = False
    if time:
        cells[TIME], zoned = keyed.times(table, time, "--time")
    rows = table.collect(table.frame.select(ROW, keyed.keys(table, id, "--id"), **cells))
    if (blanks := rows["reward"].null_count()) == len(rows) >= FEW_ROWS:
        raise InputError(f'{table.name}: "{reward}" is blank in every row. Check --reward.')
    if blanks:
        note(f'warning: "{reward}" is blank in {counted(blanks, "row")}, which add nothing.')
    return rows.drop(ROW).cast({"terminal": pl.Int8, "clicked": pl.String}), zoned


def _check_ids(
    sql: sqlite3.Connection, known: Sequence[Campaign], table: Table, id: str, ids: pl.Series
) -> None:
    """Ids that are written another way would give every decision a reward of 0."""
    ids, listed = ids.drop_nulls().unique(), pl.Series(dtype=pl.String)
    for campaign in reversed(known):
        listed = pl.concat([listed, members(sql, campaign)[KEY]]).unique()
        if ids.is_in(listed.implode()).sum() >= keyed.FEWEST_MATCHED_EVENTS * len(ids):
            return
    subject = f'"{id}" in {table.name} and the ' + ("list" if len(known) == 1 else "lists")
    keyed.check_matches(ids, listed, subject, keyed.FEWEST_MATCHED_EVENTS)
