"""Any table's keys, times and values, read so that they can be matched with another's."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import polars as pl

from nextbest.data import spellings
from nextbest.data.events import DAY, KEY
from nextbest.data.layout import TIME
from nextbest.data.recipe import known_zone
from nextbest.data.survey import survey
from nextbest.data.table import Table
from nextbest.errors import InputError, listing
from nextbest.journal.records import MOST_REWARD

# Under this share of the fewer keys, two tables hardly match. Many customers may have no event.
FEWEST_MATCHED, FEWEST_MATCHED_EVENTS = 0.1, 0.02
TELLING_KEYS = 20  # so few may all be new customers


def reading(function: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A function's further keywords, which must be those that a source is opened with."""
    for name in given.keys() - {"query", "encoding", "date_format"}:
        raise InputError(f'{function} takes no "{name}". See help(nextbest.{function}).')
    return {name: value for name, value in given.items() if value is not None}


def keys(table: Table, name: str, purpose: str) -> pl.Expr:
    """A column of ids as text, in which 7 and 7.0 are one, and 007 is another."""
    if (dtype := table.schema[name := table.need(name, purpose)]).is_nested():
        raise InputError(f'{table.name}: "{name}" holds {dtype}, but {purpose} needs one id.')
    cell = pl.col(name)
    return (cell.cast(pl.String) if dtype.is_integer() else spellings.label(cell)).alias(KEY)


class Times(NamedTuple):
    cells: pl.Expr  # in microseconds, of UTC if they are `zoned`
    zoned: bool

    def in_zone(self, zone: str | None) -> "Times":
        """With times that state no zone taken to be of this one."""
        if self.zoned or zone is None:
            return self
        naive = self.cells.cast(pl.Datetime("us"))
        # A time that the clocks skipped is taken to be of the hour after.
        local = (
            each.dt.replace_time_zone(zone, ambiguous="latest", non_existent="null")
            for each in (naive, naive + pl.duration(hours=1))
        )
        return Times(pl.coalesce(local).dt.epoch("us").alias(TIME), True)

    def days(self, zone: str | None) -> pl.Expr:
        """The start of each one's day, as a calendar in that zone has it."""
        moments = self.cells.cast(pl.Datetime("us"))
        if self.zoned and zone:
            moments = moments.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
        return (moments.dt.date().cast(pl.Int64) * DAY).alias(TIME)


def times(table: Table, name: str, purpose: str) -> Times:
    """A column of dates or times, none of which may be blank."""
    name = table.need(name, purpose)
    reading = survey(table, {name: "date"})[name]
    if reading.mixes_zones:
        raise InputError(
            f'{table.name}: "{name}" mixes times with and without a zone, so they cannot be put '
            "in order. Write them all one way."
        )
    cells = (reading.value * DAY).round().cast(pl.Int64, strict=False).alias(TIME)
    message = f'"{name}" is blank, but every row needs its time. Correct the row.'
    table.forbid(table.frame, cells.is_null(), message)
    return Times(cells, (reading.spelling or "").endswith(spellings.ZONED))


def moment(given: Any, purpose: str) -> int:
    """A time that a user gave, in microseconds. One that has a zone is moved to UTC."""
    try:
        days = spellings.parse_date(None, given)
        return round(days * DAY)
    except ValueError:
        raise InputError(
            f"{purpose} is {str(given)[:80]!r}. Write a time such as 2025-03-03 or "
            "2025-03-03T09:00."
        ) from None


def zone_named(name: str | None) -> ZoneInfo | None:
    try:
        return ZoneInfo(known) if (known := known_zone(name)) else None
    except ValueError as error:
        raise InputError(f"--zone is {str(name)[:80]!r}: {error}.") from None


def now() -> int:
    return round(datetime.now(UTC).timestamp() * 1e6)


def shown_time(microseconds: int) -> str:
    when = datetime.fromtimestamp(microseconds / 1e6, UTC)
    return f"{when:%Y-%m-%d %H:%M}".removesuffix(" 00:00")


def values(table: Table, names: Sequence[str]) -> list[pl.Expr]:
    """Columns of finite numbers, which may have blanks."""
    readings = survey(table, dict.fromkeys(names, "number"))
    for name, reading in readings.items():
        message = f'"{name}" is <cell>, but it must be a finite number. Correct the row.'
        table.forbid(table.frame, reading.value.abs() >= MOST_REWARD, message, cell=pl.col(name))
    return [reading.value.alias(name) for name, reading in readings.items()]


def check_matches(
    own: pl.Series, theirs: pl.Series, subject: str, least: float, strict: bool = False
) -> None:
    """Refuse two sets of distinct keys that share almost none. `subject` names both sides.

    Unless it is `strict`, a few keys may match nothing.
    """
    fewer = min(len(own), len(theirs))
    matched = own.is_in(theirs.implode()).sum()
    if fewer >= (1 if strict else TELLING_KEYS) and matched < least * fewer:
        ours, others = (listing(each.bottom_k(3).str.head(40)) for each in (own, theirs))
        raise InputError(
            f"{subject} share only {matched:,} of their {len(own):,} and {len(theirs):,} ids. The "
            f"first has such as {ours}, and the second {others}. Name the right columns, and "
            "write the ids alike in both."
        )
