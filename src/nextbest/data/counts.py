"""--count: a row that stands for several equal cases is repeated, so that all answers agree."""

from dataclasses import replace

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.data.columns import Columns
from nextbest.data.episodes import has_endings
from nextbest.data.layout import MOST_COUNTED, ROW
from nextbest.data.roles import episode_key
from nextbest.data.survey import survey
from nextbest.data.table import Table
from nextbest.errors import InputError


def repeated(table: Table, columns: Columns) -> Table:
    """Return the table with each row as often as it counts. Each copy of an episode is its own."""
    if columns.count is None or any(piece.copies is not None for piece in table.pieces):
        return table
    name = table.need(columns.count, "--count")
    episode = columns.episode and table.need(columns.episode, "--episode")
    if not (counts := _counts(table, name, episode, columns)).any():
        return table
    size, paths, done = max(1, int(memory.BATCH / table.cells_a_row(table.frame))), [], 0
    for batch in table.batches(table.frame, "Repeating rows"):
        own = counts[batch[ROW].to_numpy()]
        ends = own.cumsum()
        for start in range(0, int(own.sum()), size):
            places = np.arange(start, min(start + size, ends[-1]))
            source = ends.searchsorted(places, "right")
            rows = batch[source].with_columns(pl.Series(ROW, done + places))
            if episode:
                copy = pl.lit(pl.Series(places - (ends - own)[source] + 1))
                ids = pl.format("{} #{}", episode_key(table, episode), copy)
                rows = rows.with_columns(ids.alias(episode))
            paths.append(table.scratch.file(".arrow"))
            rows.write_ipc(paths[-1])
        done += int(own.sum())
    copies = [each.cumsum() for each in np.split(counts, table.starts[1:])]
    pieces = (
        replace(piece, rows=int(ends.max(initial=0)), copies=ends)
        for piece, ends in zip(table.pieces, copies, strict=True)
    )
    return replace(table, frame=pl.scan_ipc(paths, glob=False), pieces=tuple(pieces))


def _counts(table: Table, name: str, episode: str | None, columns: Columns) -> np.ndarray:
    """Return the count of each ROW, which is 0 for an empty line."""
    if has_endings(columns) and not episode:
        raise InputError(
            f'{table.name}: --count "{name}" needs --episode beside a column of endings, so that '
            "whole episodes are repeated."
        )
    count = survey(table, {name: "number"})[name].value
    whole = ((count >= 1) & (count % 1 == 0)).fill_null(False)
    message = f'"{name}" is <cell>, but a count (--count) must be a whole number above 0. '
    way_out = "Correct the row or remove it. For a sampling weight, use --weight."
    table.forbid(table.frame, ~whole, message + way_out, cell=pl.col(name))
    if episode:
        message = (
            f'"{name}" changes within an episode, but a count (--count) repeats whole episodes. '
            "Give each different history an id of its own."
        )
        rows = table.frame.select(ROW, count=count, key=episode_key(table, episode))
        table.forbid(table.collect(rows), pl.col("count") != pl.first("count").over("key"), message)
    places, values = table.collect(table.frame.select(ROW, count.alias("count")))
    if (total := values.sum()) > MOST_COUNTED:
        raise InputError(
            f'{table.name}: "{name}" counts {total:,.0f} cases, past the limit of '
            f"{MOST_COUNTED:,}. Divide the counts by a common factor, or take a shorter period."
        )
    counts = np.zeros(table.rows, np.int64)
    counts[places.to_numpy()] = values.to_numpy()
    return counts
