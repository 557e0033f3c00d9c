"""Cut a table into parts that fit in memory, keeping each episode whole."""

import math
from collections.abc import Callable, Iterator

import polars as pl

from nextbest.logs.log import Parts
from nextbest.logs.rows import KEY
from nextbest.logs.table import Table, reading
from nextbest.progress import advance

PART_CELLS = 8_000_000  # about 64 MB of numbers


def in_parts(
    table: Table, rows: pl.LazyFrame, arrange: Callable[[pl.DataFrame], pl.DataFrame]
) -> Parts:
    """Arrange the rows, one part at a time. A log of several parts waits on disk."""
    count = math.ceil(table.rows * len(rows.collect_schema()) / PART_CELLS)
    if count <= 1:
        return Parts((arrange(table.collect(rows)).lazy(),))
    queries = []
    for done, part in enumerate(_scatter(table, rows, count)):
        advance("Arranging episodes", done, count)
        path = table.scratch.file(".arrow")
        arrange(part).write_ipc(path)
        queries.append(pl.scan_ipc(path))
    return Parts(tuple(queries))


def _scatter(table: Table, rows: pl.LazyFrame, count: int) -> Iterator[pl.DataFrame]:
    advance("Partitioning by episode")
    folder = table.scratch.file()
    target = pl.PartitionBy(folder, key={"part": pl.col(KEY).hash() % count}, include_key=False)
    with reading(table.name):
        rows.sink_ipc(target, mkdir=True)
    for part in sorted(folder.iterdir()):
        files = sorted(part.iterdir())
        yield pl.concat(pl.read_ipc(file.read_bytes()) for file in files)
        for file in files:
            file.unlink()
