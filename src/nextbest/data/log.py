"""A log of decisions, held as parts that each fit in memory."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest import memory
from nextbest.data.actions.kinds import Actions
from nextbest.data.columns import Columns
from nextbest.data.groups import Proxy
from nextbest.data.history import History
from nextbest.data.kinds import Kind
from nextbest.data.layout import (
    ACTION,
    EPISODE,
    GROUP,
    ITEM,
    LEARNED,
    PLACE,
    PROPENSITY,
    REWARD,
    ROW,
    STEP,
    TERMINAL,
    TIME,
    UNIT,
)
from nextbest.data.privacy import CommonLabels, common_labels, common_offers, holds_labels
from nextbest.data.table import Table, fold
from nextbest.errors import Decided, Finding, in_rows

NAMING_ROLES = {"action", "reward", "episode", "time", "propensity", "available", "weight", "unit"}
NAMING_ROLES |= {"count", "censored", "terminal", "truncated", "next_action", "clicked"}
MOST_IDS = 20  # ignored columns, and numbers, that are tried as customers' ids; it bounds the time
TEXTS = (pl.String, pl.Categorical, pl.Enum)
# What an episode is drawn and ordered by. Until a log is diagnosed, that is its first row.
EPISODE_NUMBER = pl.coalesce(pl.col(f"^{PLACE}$"), EPISODE).alias(EPISODE)


@dataclass(frozen=True)
class Parts:
    """Frames of whole episodes in the form of layout.py, read one at a time."""

    queries: tuple[pl.LazyFrame, ...]

    def __len__(self) -> int:
        return len(self.queries)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for query in self.queries:
            if len(part := query.collect()):
                yield part

    def where(self, episodes: pl.Expr) -> "Parts":
        return Parts(tuple(query.filter(episodes) for query in self.queries))

    def select(self, *columns: pl.Expr | str) -> pl.DataFrame:
        """Run the same query on every part, and stack the results."""
        return pl.concat(query.select(*columns).collect() for query in self.queries)

    def extremes(self, values: pl.Expr) -> tuple[float, float]:
        """Return the lowest and the highest value, over all parts."""
        ends = self.select(values.min().alias("low"), values.max().alias("high"))
        low, high = ends.select(pl.min("low"), pl.max("high")).row(0)
        return low, high

    def times_taken(self, count: int) -> NDArray[np.int64]:
        """Count how often each of this many labels or items was chosen, or shown."""
        taken = pl.concat_list(ACTION).explode().drop_nulls()
        each = (query.select(taken).collect().to_series().to_numpy() for query in self.queries)
        return sum((np.bincount(part, minlength=count) for part in each), np.zeros(count, np.int64))


@dataclass(frozen=True)
class Size:
    rows: int  # decisions, and rows that are only a state
    decisions: int
    episodes: int
    transitions: int
    terminal: int
    longest: int  # decisions in the longest episode


@dataclass(frozen=True)
class Diagnosis:
    """What seems to be wrong with a log, whatever policy is judged on it."""

    findings: tuple[Finding, ...] = ()
    proxies: tuple[Proxy, ...] = ()
    # Columns of the rows that no model sees, and that may have guided the old rule.
    unasked: dict[str, Kind] = field(default_factory=dict)

    def first(self, kind: str) -> Finding | None:
        return next((each for each in self.findings if each.kind == kind), None)

    @property
    def decided(self) -> list[Decided]:
        acted = (each for each in self.findings if each.effect == "decided")
        return [Decided(each.kind, each.column, each.message) for each in acted]

    @property
    def doubts(self) -> list[Finding]:
        return [each for each in self.findings if each.effect == "doubt"]

    @property
    def warnings(self) -> list[str]:
        messages = [each.message for each in self.findings if each.effect != "decided"]
        return messages + [each.warning for each in self.proxies]


@dataclass(frozen=True, repr=False)
class Log:
    """Typed rows in whole episodes, with the roles of their columns."""

    table: Table
    columns: Columns
    actions: Actions
    features: dict[str, Kind]
    confounders: dict[str, Kind]
    parts: Parts
    items: pl.DataFrame | None = None  # what is known about each action, by index
    item_table: Table | None = None  # the source of that, from --action-features
    spellings: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of the source's rows, by sort
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    history: History | None = None  # which of the features were worked out from earlier rows
    # Until the rest are weighted for them: the decisions whose reward went unseen, and the ROWs of
    # the episodes that they cut.
    lost: pl.LazyFrame | None = None
    gapped: Sequence[pl.Series] = ()
    diagnosis: Diagnosis = Diagnosis()  # from reading, and then `diagnosed`; subsets keep it

    def __repr__(self) -> str:
        return f"<Log of {self.table.name}: {self.size.episodes:,} episodes>"

    @cached_property
    def size(self) -> Size:
        acted = pl.col(ACTION).is_not_null()
        each = self.parts.select(
            pl.len().alias("rows"),
            acted.sum().alias("decisions"),
            (pl.col(STEP) == 0).sum().alias("episodes"),
            pl.col(LEARNED).sum().alias("transitions"),
            pl.col(TERMINAL).sum().alias("terminal"),
            (pl.col(STEP) + acted).max().fill_null(0).alias("longest"),
        )
        total = each.select(pl.exclude("longest").cast(pl.Int64).sum(), pl.col("longest").max())
        return Size(**total.row(0, named=True))

    @cached_property
    def ends_alike(self) -> bool:
        """Whether all episodes that end earn one total other than 0, as if each ends in a fall."""
        totals = pl.col(REWARD).sum().over(EPISODE).filter(TERMINAL)
        low, high = self.parts.extremes(totals)
        return bool(low) and math.isclose(low, high)

    @property
    def sign(self) -> int:
        """REWARD times this is in the user's own sign."""
        return -1 if self.columns.minimize else 1

    @property
    def time(self) -> str | None:
        """The column that tells when a decision was made: that of --time, or one that was found."""
        return self.columns.time or self._found("time")

    @property
    def unit(self) -> str | None:
        """The column that names each unit, likewise. A unit that was found may have none."""
        return self.columns.unit or self._found("unit")

    def _found(self, kind: str) -> str | None:
        return finding.column if (finding := self.diagnosis.first(kind)) else None

    @cached_property
    def has_propensities(self) -> bool:
        """A journal's episodes have theirs, even where they were read beside a table with none."""
        if self.columns.propensity is not None:
            return True
        lacking = pl.col(PROPENSITY).is_null() & pl.col(ACTION).is_not_null()
        return not self.parts.select(lacking.any()).to_series().any()

    @cached_property
    def has_units(self) -> bool:
        return UNIT in self.parts.queries[0].collect_schema()

    @cached_property
    def units(self) -> int:
        """The number of independent samples: the units if the log has any, or else its episodes."""
        if not self.has_units:
            return self.size.episodes
        return self.parts.select(pl.col(UNIT).unique()).n_unique()

    @cached_property
    def common_labels(self) -> CommonLabels:
        """For each column that holds labels, those that a run may store as text."""
        return self._common_labels(())

    @cached_property
    def named_labels(self) -> CommonLabels:
        """The labels that rules and segments may show.

        These are the common ones, and the large groups of any column that a flag names. On a
        journal, nextbest sets --features and --categorical itself, so those two do not count.
        """
        given = self.columns
        flags = () if self.table.origin else (*(given.features or ()), *given.categorical)
        named = set(map(fold, (*flags, *given.segments, *given.protected)))
        vouched = [n for n in self.common_labels if fold(n.removeprefix(GROUP)) in named]
        return self._common_labels(vouched) if vouched else self.common_labels

    def _common_labels(self, vouched: Sequence[str]) -> CommonLabels:
        schema, source = self.parts.queries[0].collect_schema(), self.table.schema
        if not (names := [name for name, dtype in schema.items() if holds_labels(dtype)]):
            return {}
        # A customer's id is often ignored, or a whole number.
        numbers = [n for n, kind in (self.features | self.confounders).items() if kind == "number"]
        numbers = [n for n in numbers if n in source and not source[n].is_float()][:MOST_IDS]
        ignored = [n for n in self.table.matches(self.columns.ignore) if n not in schema]
        ignored = [n for n in ignored if source[n].is_numeric() or source[n] in TEXTS][:MOST_IDS]
        kept = [name for name in (ROW, UNIT, EPISODE, PLACE, *names, *numbers) if name in schema]
        narrow = Parts(tuple(query.select(kept) for query in self.parts.queries))
        rows = self._sample(narrow, memory.SMALL_SAMPLE // (len(kept) + 10), 0)
        ids = [cells for cells in rows.select(numbers) if not (cells % 1 != 0).any()]
        return common_labels(rows, [*ids, *(self.cells(ignored, rows) if ignored else ())], vouched)

    @cached_property
    def item_names(self) -> pl.Series:
        """What each item is called. An item with no key is its record, which may be one row's."""
        assert self.items is not None
        names = self.items.to_series()
        if names.name != ITEM:
            return names
        unnamed = pl.format("(rare item {})", pl.int_range(1, len(names) + 1))
        return pl.select(pl.when(self.common_items).then(names).otherwise(unnamed)).to_series()

    @cached_property
    def common_items(self) -> pl.Series:
        """Whether many customers were offered each item, where rows describe their own."""
        assert self.items is not None
        rows = self.sample(memory.SMALL_SAMPLE // (len(self.features) + 10))
        return common_offers(rows, len(self.items))

    def with_findings(self, *findings: Finding) -> Self:
        """Return the log with these among its findings."""
        every = tuple(dict.fromkeys((*self.diagnosis.findings, *findings)))
        return replace(self, diagnosis=replace(self.diagnosis, findings=every))

    def without_features(self, names: Collection[str]) -> Self:
        """Return the log without these features. Its rows keep them, for a run that reads them."""
        return replace(
            self,
            features={name: kind for name, kind in self.features.items() if name not in names},
            spellings={name: how for name, how in self.spellings.items() if name not in names},
        )

    @property
    def worded(self) -> Callable[[str], str]:
        """What puts a message into the words of this log's user."""
        return in_rows if self.size.longest == 1 else str

    def is_rate(self, outcome: str) -> bool:
        """Whether a column of its rows is only ever 0 or 1, whatever its sign."""
        if self.size.longest != 1:
            return False
        is_flag = self.parts.select(pl.col(outcome).abs().is_in([0.0, 1.0]).all()).to_series().all()
        return bool(is_flag and np.ptp(self.parts.extremes(pl.col(outcome))) == 1)

    def with_cells(self, cells: Mapping[str, pl.Expr]) -> "Log":
        """Return the log with more columns in its rows, which are read from the source's."""
        if not cells:
            return self
        read = self.table.collect(self.table.frame.select(ROW, **cells))
        return self.with_parts(lambda part: part.join(read, ROW, "left", maintain_order="left"))

    def cells(self, names: Sequence[str], rows: pl.DataFrame) -> pl.DataFrame:
        """Return the source's own cells for some rows of the log, even of unused columns."""
        source = self.table.frame.select(ROW, *names).filter(pl.col(ROW).is_in(rows[ROW].implode()))
        return (
            rows.select(ROW)
            .join(self.table.collect(source), ROW, "left", maintain_order="left")
            .drop(ROW)
        )

    def roles(self) -> dict[str, str]:
        """Return the role of each of the source's columns, or "left out"."""
        flags = self.columns
        roles = {n: "left out" for n in self.table.schema if not n.startswith("@")}
        prefix = flags.next_prefix
        twins = (self.table.find(prefix + name) for name in self.features) if prefix else ()
        roles |= {twin: "next state" for twin in twins if twin}
        for role, given in flags.given().items():
            named = str(given).split(",") if role == "action" else [given]
            if role in NAMING_ROLES:
                roles |= {name: role for name in (given, *named) if name in roles}
        roles |= dict.fromkeys(self.table.matches(flags.after), "after")
        roles |= dict.fromkeys(flags.metrics, "metric") | dict.fromkeys(
            self.confounders, "confounder"
        )
        roles |= dict.fromkeys(self.grouped("protected"), "protected")
        return roles | dict.fromkeys(self.features, "feature")

    def grouped(self, role: Literal["segments", "protected"]) -> list[str]:
        """Return the columns with this role that the log holds."""
        held = self.parts.queries[0].collect_schema()
        return [n for n in self.table.matches(getattr(self.columns, role)) if GROUP + n in held]

    def sample(self, rows: int, seed: int = 0) -> pl.DataFrame:
        """Draw whole episodes at random, about this many rows of them, or all there are."""
        return self._sample(self.parts, rows, seed)

    def _sample(self, parts: Parts, rows: int, seed: int) -> pl.DataFrame:
        if rows < self.size.rows:
            draws = self._per_episode(episode_uniform(seed))
            wanted = max(1, len(draws) * rows // self.size.rows)
            parts = parts.where(
                episode_uniform(seed) <= np.partition(draws, wanted - 1)[wanted - 1]
            )
        frame = pl.concat(query.collect() for query in parts.queries)
        # In one order, so that the sample does not depend on how the log was cut.
        return frame.sort(EPISODE_NUMBER, maintain_order=True) if len(parts) > 1 else frame

    def chunks(self, rows: int) -> Iterator[pl.DataFrame]:
        """Yield every episode once, in random shares of at most about this many rows."""
        for part in self.parts:
            if (count := -(-len(part) // rows)) == 1:
                yield part
                continue
            share = part.select((episode_uniform(0, purpose=2) * count).floor()).to_series()
            yield from (part.filter(share == index) for index in share.unique().sort())

    def split(
        self, share: float, by: Literal["random", "time"] = "random", seed: int = 0
    ) -> tuple["Log", "Log"]:
        """Return the episodes to learn from, and the `share` to hold out. Units stay whole."""
        held = self.last(share, by, seed)
        return self.where(~held), self.where(held)

    def last(
        self, share: float, by: Literal["random", "time"] = "random", seed: int = 0
    ) -> pl.Expr:
        """Whether a row is among the last `share` of the episodes, or of the units if any."""
        rank = unit_uniform(seed, purpose=1)
        if by == "time":
            rank = pl.when(pl.col(STEP) == 0).then(TIME).forward_fill()
        if self.has_units:
            starts = self.parts.select(pl.col(UNIT), rank.alias("rank"))
            units = starts.group_by(UNIT).min().sort("rank", UNIT)[UNIT]
            held = min(max(round(share * len(units)), 1), len(units) - 1)
            return pl.col(UNIT).is_in(units.tail(held).implode())
        ranks, episodes = self._per_episode(rank), self._per_episode(EPISODE_NUMBER)
        kept = len(ranks) - round(share * len(ranks))
        last = np.lexsort((episodes, ranks))[max(kept, 1) - 1]
        tied = rank.eq(ranks[last]) & EPISODE_NUMBER.gt(episodes[last])
        return rank.gt(ranks[last]) | tied

    def where(self, episodes: pl.Expr) -> "Log":
        """Return the log of the episodes whose rows meet the condition."""
        parts = self.parts.where(episodes)
        if len(parts) == 1:
            parts = Parts((parts.queries[0].collect().lazy(),))
        return replace(self, parts=parts)

    def with_parts(self, change: Callable[[pl.DataFrame], pl.DataFrame]) -> "Log":
        """Apply a function to each part, now. Only one part is in memory at a time."""
        queries = []
        for part in map(change, self.parts):
            if len(self.parts) > 1:
                part.write_ipc(path := self.table.scratch.file(".arrow"))
            queries.append(pl.scan_ipc(path) if len(self.parts) > 1 else part.lazy())
        return replace(self, parts=Parts(tuple(queries)))

    def _per_episode(self, value: pl.Expr) -> np.ndarray:
        return self.parts.select(value.filter(pl.col(STEP) == 0)).to_series().to_numpy()


def episode_uniform(seed: int, purpose: int = 0) -> pl.Expr:
    """Return a uniform draw in [0, 1) for each episode, as a hash of its number.

    Draws with another seed or purpose are independent.
    """
    return _uniform(EPISODE_NUMBER, seed, purpose)


def unit_uniform(seed: int, purpose: int = 0) -> pl.Expr:
    """As `episode_uniform`, for each unit. Without a UNIT column, each episode is one."""
    return _uniform(pl.coalesce(pl.col(f"^{UNIT}$"), EPISODE_NUMBER), seed, purpose)


def _uniform(number: pl.Expr, seed: int, purpose: int) -> pl.Expr:
    """SplitMix64 rather than Polars' hash, whose values change between versions."""

    def word(value: int) -> pl.Expr:
        return pl.lit(value % 2**64, pl.UInt64)

    start = int(np.random.SeedSequence([seed, purpose]).generate_state(1, np.uint64)[0])
    mixed = number.cast(pl.UInt64) * word(0x9E3779B97F4A7C15) + word(start)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = mixed.xor(mixed // word(2**shift)) * word(factor)
    return (mixed // word(2**11)).cast(pl.Float64) / 2.0**53
