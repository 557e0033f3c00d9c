"""Complete a table from a company's others, as [[tables]] and [outcome] say.

A column that the table has already is never replaced. Large tables of events are joined a share of
the keys at a time.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import polars as pl

from nextbest import memory
from nextbest.data import spellings
from nextbest.data.columns import Columns
from nextbest.data.dates import dates_decisions
from nextbest.data.events import DAY, KEY, credited, summaries, summary_names
from nextbest.data.kinds import KINDS, Kind
from nextbest.data.layout import ROW, TIME
from nextbest.data.recipe import Joined, Keyed, Outcome, microseconds_in
from nextbest.data.spellings import ZONED
from nextbest.data.survey import survey
from nextbest.data.table import Table
from nextbest.errors import InputError, listing
from nextbest.progress import advance, note
from nextbest.sources import keyed
from nextbest.sources.registry import open_table

ID = re.compile(r"(?i:(^|[\W_])(id|key|no|number|code))$|[a-z]I[dD]$")  # no quantity to be summed


def with_company(table: Table, columns: Columns) -> Table:
    """A log's table, with its features and its reward. That is blank while its window is open."""
    company = Company(table, columns)
    for entry in columns.tables:
        company = company.joined(entry)
    if columns.outcome and not table.find(str(columns.reward)):
        return company.rewarded(columns.outcome)
    return company.table


def with_features(table: Table, columns: Columns, kinds: Mapping[str, Kind], at: Any) -> Table:
    """Rows to decide on, with those of a policy's features that they lack.

    They are as of `at`, or else of each row's time, or else of now.
    """
    company = Company(table, columns, kinds, None if at is None else keyed.moment(at, "--at"))
    for entry in () if table.origin else columns.tables:
        if not all(map(company.table.find, kinds)):
            company = company.joined(entry)
    return company.table


def dated(
    table: Table, columns: Columns, kinds: Mapping[str, Kind], spelt: Mapping[str, str], at: Any
) -> Table:
    """Rows to decide on, as of `at` or now, if they lack the one feature that dates a decision."""
    dates = [name for name, kind in kinds.items() if kind == "date"]
    names = [name for name in dates if name == columns.time or dates_decisions(name)]
    if len(names) != 1 or "time" in columns.overrule or table.origin:
        return table
    if table.flattened().find(name := names[0]):
        return table
    zone = "UTC" if spelt.get(name, "").endswith(ZONED) else None
    moment = keyed.moment(datetime.now(UTC if zone else None) if at is None else at, "--at")
    note(
        f'note: {table.name} lacks "{name}", the time of each decision, so that is taken to be '
        f"{keyed.shown_time(moment)}. Set it with --at."
    )
    return table.with_columns([pl.lit(moment).cast(pl.Datetime("us", zone)).alias(name)])


def time_column(table: Table, columns: Columns) -> str | None:
    """The column that says when each row is decided, if the table has one."""
    names = (columns.time, *(each.as_of for each in (*columns.tables, columns.outcome) if each))
    return next(filter(None, (table.find(name) for name in names if name)), None)


@dataclass(frozen=True)
class Company:
    table: Table
    columns: Columns
    kinds: Mapping[str, Kind] | None = None  # a policy's features; None where one is to be learned
    at: int | None = None

    def joined(self, entry: Joined) -> "Company":
        other = self._opened(entry)
        advance(f"Joining {other.name}")
        new = self._summarised(entry, other) if entry.time else self._looked_up(entry, other)
        return self if new is None else replace(self, table=self._beside(new))

    def rewarded(self, entry: Outcome) -> Table:
        other, within = self._opened(entry), microseconds_in(entry.within)
        advance(f"Summing {other.name}")
        names = [other.need(entry.value, "value, under [outcome]")] if entry.value else []
        pairing = self._paired(entry, entry.time, other, keyed.values(other, names))
        until = keyed.moment(entry.until, "[outcome] until") if entry.until else pairing.last
        total = (pl.col(names[0]).sum() if names else pl.len()).cast(pl.Float64).alias("@total")
        reward = pl.when(pl.col(TIME) + within <= until).then(pl.col("@total").fill_null(0))

        def summed(decisions: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
            totals = credited(decisions, events, within).group_by(ROW).agg(total)
            return decisions.join(totals, ROW, "left").select(ROW, reward.alias(str(entry.name)))

        return self._beside(pairing.mapped(summed))

    def _looked_up(self, entry: Joined, other: Table) -> pl.LazyFrame | None:
        key, own = keyed.keys(other, entry.key, "key"), self._keys(entry, other)
        if not (names := self._new(_chosen(entry, other))):
            return None
        rows = other.collect(other.frame.select(ROW, key, *self._typed(other, names)))
        rows = rows.drop_nulls(KEY)
        message = (
            f'"{entry.key}" is "<cell>" again, but a table with no time needs one row for each '
            "key. Remove the repeats, or give the table its time."
        )
        other.forbid(rows, ~pl.col(KEY).is_first_distinct(), message, cell=pl.col(KEY))
        distinct = self._checked(entry, other, own[KEY], rows[KEY], keyed.FEWEST_MATCHED)
        if lacking := (~distinct.is_in(rows[KEY].implode())).sum():
            count = f"{lacking:,} of the {len(distinct):,}"
            note(f'warning: {other.name} lacks {count} ids in "{entry.key}", so those get blanks.')
        return own.join(rows.drop(ROW), KEY, "left", maintain_order="left").drop(KEY).lazy()

    def _typed(self, other: Table, names: Sequence[str]) -> list[pl.Expr]:
        """Numbers and dates are read here, where their own file's way to write them is known."""
        flags = self.columns
        patterns = *flags.categorical, *flags.lists, *flags.text, *flags.ignore, *flags.after
        kept = set(other.matches(patterns))
        kept |= {name for name, kind in (self.kinds or {}).items() if not KINDS[kind].is_numeric}
        texts = [name for name in names if other.schema[name] == pl.String and name not in kept]
        typed = {
            name: KINDS[reading.kind].native(reading.value)
            for name, reading in survey(other, dict.fromkeys(texts)).items()
            if KINDS[reading.kind].is_numeric
        }
        return [typed.get(name, pl.col(name)).alias(name) for name in names]

    def _summarised(self, entry: Joined, other: Table) -> pl.LazyFrame | None:
        names, windows = self._quantities(entry, other), entry.windows or ("",)
        title = entry.title
        if not (new := self._new(summary_names(title, names, windows))):
            return None
        pairing = self._paired(entry, str(entry.time), other, keyed.values(other, names))
        lengths = {window: microseconds_in(window) if window else None for window in windows}
        shortest = min(filter(None, lengths.values()), default=None)
        if shortest and pairing.latest_decision - pairing.last > shortest / 2 + DAY:
            note(
                f"warning: {other.name} ends at {keyed.shown_time(pairing.last)}, but some rows "
                f"are decided as of {keyed.shown_time(pairing.latest_decision)}. Bring it up to "
                "date, or pass --at."
            )
        return pairing.mapped(
            lambda rows, events: summaries(rows, events, title, names, lengths).select(ROW, *new)
        )

    def _quantities(self, entry: Joined, other: Table) -> list[str]:
        """Those that it names, or else every column of numbers that is no id."""
        if entry.columns is not None:
            return _chosen(entry, other)
        names = [name for name in _chosen(entry, other) if not ID.search(name)]
        plain = [n for n in names if other.schema[n] == pl.String or other.schema[n].is_numeric()]
        plain += [name for name in names if other.schema[name] == pl.Boolean]
        readings = survey(other, dict.fromkeys(plain))
        return [name for name in names if name in plain and KINDS[readings[name].kind].is_quantity]

    def _new(self, names: Sequence[str]) -> list[str]:
        """Those that the table lacks. In a log, two tables may not both claim a name."""
        new = [name for name in names if not self.table.find(name)]
        if self.kinds is None and (held := [name for name in names if name not in new]):
            note(
                f"note: {self.table.name} has {listing(held, 5)} already, which stay as they are. "
                "To keep two tables' summaries apart, give each a name."
            )
        return new

    def _opened(self, entry: Keyed) -> Table:
        other = open_table(
            entry.source,
            entry.encoding or self.columns.encoding,
            query=entry.query,
            date_format=entry.date_format or self.columns.date_format,
        )
        frame = other.frame
        for name, value in entry.where.items():
            cell = spellings.label(pl.col(other.need(name, "where")))
            frame = frame.filter(cell == spellings.label_of(value))
        return replace(other, frame=frame)

    def _keys(self, entry: Keyed, other: Table) -> pl.DataFrame:
        purpose = f"the key of {other.name}; if it has another name here, give that as `on`"
        key = keyed.keys(self.table, entry.on or entry.key, purpose)
        return self.table.collect(self.table.frame.select(ROW, key))

    def _checked(
        self, entry: Keyed, other: Table, own: pl.Series, theirs: pl.Series, least: float
    ) -> pl.Series:
        """The table's distinct keys."""
        own, name = own.drop_nulls().unique(), entry.on or entry.key
        subject = f'"{name}" in {self.table.name} and "{entry.key}" in {other.name}'
        keyed.check_matches(own, theirs, subject, least, strict=self.kinds is None)
        return own

    def _times(self, other: Table) -> keyed.Times | None:
        """None where every row is decided at one moment."""
        if self.at is None and (name := time_column(self.table, self.columns)):
            return keyed.times(self.table, name, "--time")
        if self.kinds is None:
            if self.columns.time:
                self.table.need(self.columns.time, "--time")
            raise InputError(
                f"{other.name} has times, so {self.table.name} needs --time, the column that says "
                "when each decision was made."
            )
        return None

    def _paired(self, entry: Keyed, time: str, other: Table, values: list[pl.Expr]) -> "Pairing":
        own, theirs = self._times(other), keyed.times(other, time, "time")
        is_daily = other.collect(other.frame.select((theirs.cells % DAY == 0).all())).item()
        if own is None:
            # Times with no zone may be ahead of UTC, so "now" is read off this machine's clock.
            is_local = not (theirs.zoned or entry.zone)
            now = keyed.moment(datetime.now(), "now") if is_local else keyed.now()
            own = keyed.Times(pl.lit(self.at or now, pl.Int64).alias(TIME), not self.at)
        elif own.zoned != theirs.zoned and not (entry.zone or (is_daily and own.zoned)):
            zoned, plain = (self.table, other) if own.zoned else (other, self.table)
            raise InputError(
                f"The times of {zoned.name} have a zone, and those of {plain.name} have none, so "
                "what came first is unknown. Say which zone the latter are in, beside the table's "
                'source: zone = "Europe/Lisbon", or "UTC".'
            )
        if is_daily and not theirs.zoned:  # the day's own events may have come before or after
            moments, cells = own.days(entry.zone), theirs.cells
        else:
            moments, cells = own.in_zone(entry.zone).cells, theirs.in_zone(entry.zone).cells
        decisions = self._keys(entry, other).hstack(
            self.table.collect(self.table.frame.select(ROW, moments)).drop(ROW)
        )
        key = keyed.keys(other, entry.key, "key")
        known = other.collect(other.frame.select(key).drop_nulls().unique()).to_series()
        self._checked(entry, other, decisions[KEY], known, keyed.FEWEST_MATCHED_EVENTS)
        return Pairing(decisions, other, other.frame.select(key, cells, *values))

    def _beside(self, new: pl.LazyFrame) -> Table:
        """`new` has the table's rows in order."""
        new.drop(ROW).sink_ipc(path := self.table.scratch.file(".arrow"))
        frame = pl.concat([self.table.frame, pl.scan_ipc(path, glob=False)], how="horizontal")
        return replace(self.table, frame=frame)


@dataclass(frozen=True)
class Pairing:
    """Decisions, and a query for another table's events."""

    decisions: pl.DataFrame
    other: Table
    events: pl.LazyFrame

    @cached_property
    def last(self) -> int:
        """The time of the latest event."""
        return int(self.other.collect(self.events.select(pl.max(TIME))).item() or 0)

    @property
    def latest_decision(self) -> int:
        return int(self.decisions.select(pl.max(TIME)).item() or 0)

    def mapped(self, work: Callable[[pl.DataFrame, pl.DataFrame], pl.DataFrame]) -> pl.LazyFrame:
        """The rows that `work` gives for each share of the keys, in the order of their ROW."""
        return pl.concat(work(*both) for both in self._shares()).sort(ROW).lazy()

    def _shares(self) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Keys become numbers, which take less room. A blank one matches nothing."""
        numbers = self.decisions.select(pl.col(KEY).drop_nulls().unique()).with_row_index("@number")

        def numbered(rows: pl.LazyFrame, how: Any) -> pl.LazyFrame:
            joined = rows.join(numbers.lazy(), KEY, how, maintain_order="left")
            return joined.with_columns(pl.col("@number").alias(KEY)).drop("@number")

        decisions = numbered(self.decisions.lazy(), "left").collect()
        decisions = decisions.with_columns(pl.col(KEY).fill_null(len(numbers)))
        events, width = numbered(self.events, "inner"), len(self.events.collect_schema())
        count = self.other.rows * width // memory.PART + 1
        files: list[list[Any]] = [[] for _ in range(count)]
        share = (pl.col(KEY) % count).alias("@share")
        for batch in self.other.batches(events, f"Reading {self.other.name}"):
            parts = batch.with_columns(share).partition_by(
                "@share", as_dict=True, include_key=False
            )
            for (at,), part in parts.items():
                files[at].append(self.other.scratch.file(".arrow"))
                part.write_ipc(files[at][-1])
        for at, own in enumerate(files):
            advance(f"Joining {self.other.name}", at, count)
            found = pl.scan_ipc(own, glob=False) if own else events.clear()
            yield decisions.filter(share == at), found.collect()


def _chosen(entry: Joined, other: Table) -> list[str]:
    if entry.columns is not None:
        return other.matching(entry.columns, "columns")
    used = set(map(other.find, (entry.key, entry.time or "", *entry.where)))
    return [name for name in other.schema if name not in used]
