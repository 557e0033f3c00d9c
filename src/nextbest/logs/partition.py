"""Cut a table into parts that fit in memory, keeping each episode whole."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import polars as pl

from nextbest import memory
from nextbest.logs.episodes import RowCounts, arrange, keyed
from nextbest.logs.log import Parts
from nextbest.logs.rows import KEY
from nextbest.progress import advance
from nextbest.scratch import Scratch
from nextbest.tables.columns import Columns
from nextbest.tables.table import Table

MOST_PILES = 128  # with more, each batch would be cut into crumbs


def in_episodes(table: Table, columns: Columns, rows: pl.LazyFrame) -> tuple[Parts, RowCounts]:
    """Check typed rows and arrange them, a part at a time. A log of several parts waits on disk."""
    rows, counts = keyed(rows, columns), RowCounts()
    count = math.ceil(table.rows * table.cells_a_row(rows) / memory.PART)
    if count <= 1:
        return Parts((arrange(table, columns, table.collect(rows), counts).lazy(),)), counts
    batches = table.batches(rows, "Partitioning by episode")
    queries = []
    for done, part in enumerate(_dealt(batches, count, table.scratch)):
        advance("Arranging episodes", done, count)
        path = table.scratch.file(".arrow")
        arrange(table, columns, part, counts).write_ipc(path)
        queries.append(pl.scan_ipc(path))
    return Parts(tuple(queries)), counts


def _dealt(batches: Iterable[pl.DataFrame], count: int, scratch: Scratch) -> Iterator[pl.DataFrame]:
    """About `count` frames, with all the rows of a key in one.

    Polars' own partitioned sink would buffer a share of the log for every part.
    """
    piles = [_Pile(scratch) for _ in range(count if count <= MOST_PILES else _fan_out(count))]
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
            yield from _dealt(regrouped, math.ceil(count / len(piles)), scratch)


def _fan_out(count: int) -> int:
    return min(MOST_PILES, math.ceil(count**0.5))


def _groups(pieces: Iterator[pl.DataFrame], size: int) -> Iterator[list[pl.DataFrame]]:
    return iter(lambda: list(islice(pieces, size)), [])


class _Pile:
    """Frames, one after another in a file."""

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
