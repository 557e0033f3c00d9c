"""Arrange typed rows into episodes, and apply the rules about how they end.

A table that is too large for memory is first hash-partitioned by episode, so that each part holds
whole episodes.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import polars as pl

from nextbest import memory
from nextbest.data.columns import Columns
from nextbest.data.layout import (
    ACTION,
    AVAILABLE,
    CLICKED,
    EPISODE,
    LEARNED,
    LOST,
    METRIC,
    REWARD,
    ROW,
    STEP,
    TERMINAL,
    TIME,
    UNIT,
)
from nextbest.data.log import Parts
from nextbest.data.outcomes import WAITING
from nextbest.data.roles import CUT, ENDS, EVERY_EPISODE, KEY, NAMED, NEXT, TAKEN, check_rows
from nextbest.data.table import Table
from nextbest.files import Scratch
from nextbest.progress import advance

_acted = pl.col(ACTION).is_not_null()
_waiting = pl.col(WAITING)
_decided = _acted & ~_waiting
_last = pl.col(EPISODE).ne_missing(pl.col(EPISODE).shift(-1))
_first = pl.col(EPISODE).ne_missing(pl.col(EPISODE).shift(1))
_BROKEN, _ENDED = "@broken", "@ended"

MOST_PILES = 128  # with more, each batch would be cut into crumbs


@dataclass
class RowCounts:
    """How many rows are of each sort, such as "waiting", and the ROW of the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, int] = field(default_factory=dict)
    gapped: list[pl.Series] = field(default_factory=list)  # the ROWs of episodes with a LOST reward

    def add(self, rows: pl.DataFrame, /, **sorts: pl.Expr) -> None:
        for sort, condition in sorts.items():
            matching = rows.lazy().filter(condition).select(ROW).collect().to_series()
            if len(matching):
                self.counts[sort] += len(matching)
                row = int(matching.to_numpy().min())
                self.first[sort] = min(row, self.first.get(sort, row))


def in_episodes(table: Table, columns: Columns, rows: pl.LazyFrame) -> tuple[Parts, RowCounts]:
    """Check typed rows and arrange them, a part at a time. A log of several parts waits on disk."""
    rows, counts = keyed(rows, columns), RowCounts()
    count = math.ceil(table.rows * table.cells_a_row(rows) / memory.PART)
    if count <= 1:
        return Parts((arrange(table, columns, table.collect(rows), counts).lazy(),)), counts
    batches = table.batches(rows, "Partitioning by episode")
    queries = []
    for done, part in enumerate(_partitions(batches, count, table.scratch)):
        advance("Arranging episodes", done, count)
        path = table.scratch.file(".arrow")
        arrange(table, columns, part, counts).write_ipc(path)
        queries.append(pl.scan_ipc(path))
    return Parts(tuple(queries)), counts


def has_endings(columns: Columns) -> bool:
    marked = columns.truncated and columns.truncated != EVERY_EPISODE
    return bool(columns.terminal or columns.next_action or marked)


def keyed(rows: pl.LazyFrame, columns: Columns) -> pl.LazyFrame:
    """Give rows that name no episode a KEY: endings split them in order, or each stands alone."""
    if columns.episode:
        return rows
    if not has_endings(columns):
        return rows.with_columns(pl.col(ROW).alias(KEY))
    if columns.time:
        rows = rows.sort(TIME, ROW)
    return rows.with_columns(_follows_an_ending().cum_sum().alias(KEY))


def _follows_an_ending() -> pl.Expr:
    # A closing row still belongs to the episode whose last decision was marked.
    return (pl.col(ENDS) | pl.col(CUT)).shift(1, fill_value=False) & _acted


def arrange(table: Table, columns: Columns, rows: pl.DataFrame, counts: RowCounts) -> pl.DataFrame:
    """Check the rows of some whole episodes, and put them in the form that layout.py describes."""
    check_rows(table, columns, rows)
    rows = _numbered_and_sorted(rows, counts)
    stray = ~_acted & (~_last if columns.episode or has_endings(columns) else pl.lit(True))
    table.forbid(
        rows,
        stray,
        f'"{columns.action}" is blank, but only the closing row of an episode may have no action. '
        'Correct the row; if doing nothing was the decision, give it a name such as "none".',
    )
    counts.add(rows, rows=~_waiting, waiting=_waiting, undecided=_first & ~_acted)
    rows = _with_endings(rows.filter(_acted | ~_first), columns)
    if rows[WAITING].any():
        counts.gapped.append(rows.filter(pl.col(LOST).any().over(EPISODE))[ROW])
        rows = _without_waiting(rows, counts)
    if columns.unit:
        rows = _with_whole_units(table, columns.unit, rows)
    rows = _with_successors(_with_own_action(rows, counts))
    counts.add(
        rows,
        episodes=_first,
        transitions=pl.col(LEARNED),
        terminal=pl.col(TERMINAL),
        broken_links=pl.col(_BROKEN),
        overlong=pl.col(STEP).eq(columns.max_steps or -1) & _acted,
    )
    return rows.drop(KEY, WAITING, LOST, ENDS, CUT, NAMED, TAKEN, _BROKEN, _ENDED, strict=False)


def _with_whole_units(table: Table, name: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Refuse an episode that spans two units, and give closing rows their unit."""
    unit = pl.col(UNIT).first().over(EPISODE)
    table.forbid(
        rows,
        _acted & (pl.col(UNIT) != unit),
        f'"{name}" changes within an episode, but a unit must hold whole episodes. '
        "Name a wider column with --unit, or leave it out.",
    )
    return rows.with_columns(unit)


def _numbered_and_sorted(rows: pl.DataFrame, counts: RowCounts) -> pl.DataFrame:
    """Add EPISODE and sort by it. An id that recurs after an ending starts anew."""
    rows = rows.with_columns(pl.col(ROW).min().over(KEY).alias(EPISODE))
    order = rows.select(pl.arg_sort_by(EPISODE, TIME, ~_acted, ROW)).to_series()
    if not order.is_sorted():
        rows = rows[order]
    counts.add(rows, restarts=~_first & _follows_an_ending())
    number = (_first | _follows_an_ending()).cum_sum()
    return rows.with_columns(pl.col(ROW).min().over(number).alias(EPISODE))


def _step() -> pl.Expr:
    position = pl.int_range(pl.len(), dtype=pl.Int32)
    return (position - pl.when(_first).then(position).forward_fill()).alias(STEP)


def _without_waiting(rows: pl.DataFrame, counts: RowCounts) -> pl.DataFrame:
    """Cut each episode off at a waiting decision, which is kept only as the last state."""
    follows = ~_first & _decided.shift(1, fill_value=False)
    counts.add(rows, resumed=_decided & ~_first & ~follows)
    outcomes = [name for name in rows.columns if name == REWARD or name.startswith(METRIC)]
    rows = rows.with_columns(
        pl.col(ROW).min().over((~follows).cum_sum()).alias(EPISODE),
        *(pl.when(_decided).then(name).alias(name) for name in (ACTION, CLICKED) if name in rows),
        *(pl.when(_decided).then(name).otherwise(0).alias(name) for name in outcomes),
        pl.col(TERMINAL, LEARNED, _BROKEN) & _decided,
        (_decided | follows).alias("@own"),
    )
    return rows.filter("@own").drop("@own").with_columns(_step())


def _with_endings(rows: pl.DataFrame, columns: Columns) -> pl.DataFrame:
    """Add STEP, TERMINAL and LEARNED, and move a closing row's outcomes to its decision.

    A closing row has no action: it holds the state in which an episode ended or was cut off.
    """

    def marked(name: str) -> pl.Expr:
        """On an episode's last row: whether it, or the decision that it closes, has the mark."""
        return pl.col(name) | (~_acted & pl.col(name).shift(1, fill_value=False))

    rows = rows.with_columns(_step())
    ended = marked(ENDS) if columns.terminal or columns.next_action else ~marked(CUT)
    if columns.truncated == EVERY_EPISODE:
        ended = pl.lit(False)
    if columns.max_steps:
        ended &= pl.col(STEP) + _acted < columns.max_steps
    rows = rows.with_columns((_last & ended).alias(_ENDED))

    closed = _acted & ~_acted.shift(-1, fill_value=True)
    broken = pl.lit(False)
    if columns.next_action:
        broken = ~_last & ~closed & pl.col(NAMED).ne_missing(pl.col(TAKEN).shift(-1))

    def with_closing(outcome: pl.Expr) -> pl.Expr:
        closing = pl.when(closed).then(outcome.shift(-1)).fill_null(0)
        return pl.when(_acted).then(outcome + closing).otherwise(0)

    def metric(cell: pl.Expr) -> pl.Expr:
        """It stays blank where neither the decision nor its closing row has it."""
        written = cell.is_not_null() | (closed & cell.shift(-1).is_not_null())
        return pl.when(written | ~_acted).then(with_closing(cell.fill_null(0)))

    rows = rows.with_columns(
        with_closing(pl.col(REWARD)).alias(REWARD),
        *(metric(pl.col(METRIC + n)).alias(METRIC + n) for n in columns.metrics),
        (_acted & (pl.col(_ENDED) | (closed & pl.col(_ENDED).shift(-1)))).alias(TERMINAL),
        (_acted & broken).alias(_BROKEN),
    )
    learned = _acted & (pl.col(TERMINAL) | (~_last & ~pl.col(_BROKEN)))
    # The state after a true ending has no value to learn.
    return rows.with_columns(learned.alias(LEARNED)).filter(_acted | ~pl.col(_ENDED))


def _with_own_action(rows: pl.DataFrame, counts: RowCounts) -> pl.DataFrame:
    """Add each logged action to its available ones. A closing row that lists none allows all."""
    listed, action = pl.col(AVAILABLE), pl.col(ACTION)
    if rows[AVAILABLE].null_count() == len(rows):
        return rows
    taken = action if rows.schema[ACTION] == pl.List else pl.concat_list(action)
    lacking = taken.list.set_difference(listed)
    wrong = _acted & (lacking.list.len() > 0)
    counts.add(rows, unavailable=wrong)
    mended = pl.when(wrong).then(pl.concat_list(listed, lacking)).when(listed.list.len() > 0)
    return rows.with_columns(mended.then(listed).alias(AVAILABLE))


def _with_successors(rows: pl.DataFrame) -> pl.DataFrame:
    """Where a row carries a next state that the row below is not, insert it as a row."""
    twins = {name.removeprefix(NEXT): name for name in rows.columns if name.startswith(NEXT)}
    if not twins:
        return rows
    same = pl.all_horizontal(pl.col(t).eq_missing(pl.col(n).shift(-1)) for n, t in twins.items())
    known = pl.any_horizontal(pl.col(twin).is_not_null() for twin in twins.values())
    inserted = _acted & ~pl.col(TERMINAL) & ~pl.col(_BROKEN) & known & (_last | ~same)
    rows = rows.with_columns(pl.col(LEARNED) | inserted, inserted.alias("@own")).with_row_index(
        "@position"
    )
    states = rows.filter("@own").with_columns(
        *(pl.col(twin).alias(name) for name, twin in twins.items()),
        *(pl.lit(None, rows.schema[name]).alias(name) for name in (ACTION, AVAILABLE)),
        pl.col(STEP) + 1,
        pl.lit(0.0).alias(REWARD),
        *(pl.lit(0.0).alias(name) for name in rows.columns if name.startswith(METRIC)),
        pl.lit(False).alias(LEARNED),
    )
    merged = pl.concat([rows, states]).sort("@position", maintain_order=True)
    return merged.drop("@position", "@own", *twins.values())


def _partitions(
    batches: Iterable[pl.DataFrame], count: int, scratch: Scratch
) -> Iterator[pl.DataFrame]:
    """Yield about `count` frames, with all the rows of a key in one.

    Polars' own partitioned sink would buffer a share of the log for every part.
    """
    piles = [_Spill(scratch) for _ in range(count if count <= MOST_PILES else _fan_out(count))]
    pile_of = (pl.col(KEY).hash(seed=count) % len(piles)).alias("@pile")
    for batch in batches:
        pieces = batch.with_columns(pile_of).partition_by("@pile", include_key=False, as_dict=True)
        for (number,), piece in pieces.items():
            piles[number].add(piece)
    for pile in filter(None, piles):
        if len(piles) == count:
            yield pl.concat(pile.drain(), rechunk=True)
        else:
            regrouped = map(pl.concat, _groups(pile.drain(), len(piles)))
            yield from _partitions(regrouped, math.ceil(count / len(piles)), scratch)


def _fan_out(count: int) -> int:
    return min(MOST_PILES, math.ceil(count**0.5))


def _groups(pieces: Iterator[pl.DataFrame], size: int) -> Iterator[list[pl.DataFrame]]:
    return iter(lambda: list(islice(pieces, size)), [])


class _Spill:
    """Frames that are spilled to one file, one after another."""

    def __init__(self, scratch: Scratch) -> None:
        self._path = scratch.file()
        self._sizes: list[int] = []

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, frame: pl.DataFrame) -> None:
        with self._path.open("ab") as file:
            self._sizes.append(file.write(frame.write_ipc(None).getbuffer()))

    def drain(self) -> Iterator[pl.DataFrame]:
        with self._path.open("rb") as file:
            yield from (pl.read_ipc(file.read(size)) for size in self._sizes)
        self._path.unlink()
