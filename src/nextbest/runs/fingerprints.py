"""Hashes of a log's content. They are spelled out, as a library's may change with its version."""

import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.logs.log import Log
from nextbest.tables.layout import ACTION, EPISODE, ROW, STEP
from nextbest.tables.spellings import label_of

Hashes = NDArray[np.uint64]


def episode_prints(log: Log, names: Sequence[str]) -> Iterator[tuple[Hashes, Hashes]]:
    """For each part, its episodes' fingerprints by these columns, and their first rows."""
    for part in log.parts:
        columns = [part[name] for name in (STEP, *names)]
        if log.actions.is_labelled:
            columns.append(
                pl.Series([label_of(a) for a in log.actions.by_index(None)])[part[ACTION]]
            )
        hashes = np.zeros(len(part), np.uint64)
        for column in columns:
            hashes = mixed(hashes + _bits(column))
        first = np.flatnonzero(part[EPISODE].is_first_distinct())
        yield np.add.reduceat(hashes, first), part[EPISODE].to_numpy()[first].astype(np.uint64)


def content_digest(log: Log) -> str:
    """Changes with any cell that learning or judging reads, however the log was cut into parts."""
    frames = [] if log.items is None else [log.items.with_row_index(ROW)]
    total = sum(
        _sum(c, f[ROW].to_numpy().astype(np.uint64)) for f in chain(frames, log.parts) for c in f
    )
    return f"{(total + zlib.crc32(log.actions.model_dump_json().encode())) % 2**64:016x}"


def _sum(cells: pl.Series, places: Hashes) -> int:
    places = mixed(places + np.uint64(zlib.crc32(cells.name.encode())))
    if cells.dtype == pl.Struct:
        return sum(_sum(field, places) for field in cells.struct.unnest())
    if cells.dtype.is_nested():
        cells = cells.arr.to_list() if cells.dtype == pl.Array else cells
        lengths = cells.list.len().fill_null(0).to_numpy().astype(np.int64)
        order = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        flat = cells.explode(empty_as_null=False, keep_nulls=False)
        return _sum(flat, np.repeat(places, lengths) + order.astype(np.uint64))
    if cells.dtype == pl.String:
        return int(mixed(places ^ _bits(cells)).sum())
    exact = cells.cast(pl.Float64).fill_null(math.inf).to_numpy().view(np.uint64)
    return int(mixed(places ^ exact).sum())


def _bits(cells: pl.Series) -> Hashes:
    """Numbers count in single precision, which every format keeps."""
    if cells.dtype == pl.String:
        texts = cells.drop_nulls().unique()
        codes = pl.Series([zlib.crc32(text.encode()) for text in texts], dtype=pl.UInt64)
        return cells.replace_strict(texts, codes, default=0, return_dtype=pl.UInt64).to_numpy()
    numbers = cells.cast(pl.Float32).fill_null(math.inf).to_numpy() + np.float32(0)
    return np.asarray(numbers.view(np.uint32), np.uint64)


def mixed(values: Hashes) -> Hashes:
    """SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
