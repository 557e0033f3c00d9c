"""A Stata, SPSS or SAS file. Every kind of missing value, such as Stata's .a, is missing."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from nextbest import memory
from nextbest.errors import InputError
from nextbest.extras import from_extra
from nextbest.sources.formats import STATISTICAL
from nextbest.sources.opening import Opening
from nextbest.sources.pieces import piece_of
from nextbest.sources.types import alike, column_of
from nextbest.tables.table import Piece

# How the display formats of dates and of times start. pyreadstat knows only their plainest forms.
DATES = ("%td", "%-td", "%d", "%-d", "YYMMDD", "DDMMYY", "MMDDYY", "MONYY", "WORDDAT", "WEEKDAT")
MOMENTS = ("%tc", "%-tc", "%tC", "%-tC")


def statistical_piece(path: Path, name: str, kind: str, opening: Opening) -> Piece:
    """`kind` is the file's ending."""
    library = from_extra("pyreadstat", "stats", name)
    read = getattr(library, STATISTICAL[kind])
    options: dict[str, Any] = {"output_format": "dict"}
    if opening.encoding != "utf-8" and kind != ".por":  # otherwise, the file's own is used
        options["encoding"] = opening.encoding
    try:
        _, about = read(path, metadataonly=True, **options)
        copies = []
        for batch in _batches(read, path, about, options):
            batch.write_ipc(copy := opening.scratch.file(".arrow"), compression="lz4")
            copies.append(pl.scan_ipc(copy, glob=False))
    except (library.ReadstatError, library.PyreadstatError, UnicodeError, OverflowError) as error:
        raise InputError(
            f"{name} cannot be read: {str(error).rstrip('.')}. Save it again, or if its text is "
            "not UTF-8, name the encoding, as in --encoding cp1252."
        ) from None
    rows = pl.concat(alike(copies), how="vertical_relaxed")
    return _labelled(piece_of(name, rows), about.variable_value_labels)


def _batches(read: Any, path: Path, about: Any, options: dict[str, Any]) -> Iterator[pl.DataFrame]:
    formats = set(filter(None, about.original_variable_types.values()))
    options = options | {
        "extra_date_formats": [each for each in formats if each.startswith(DATES)],
        "extra_datetime_formats": [each for each in formats if each.startswith(MOMENTS)],
        "row_limit": (size := max(1, memory.BATCH // max(len(about.column_names), 1))),
    }
    singles = [name for name, kind in about.readstat_variable_types.items() if kind == "float"]
    done = 0
    while True:
        cells, _ = read(path, row_offset=done, **options)
        batch = pl.DataFrame([column_of(name, column) for name, column in cells.items()])
        if len(batch) or not done:
            numbers = pl.selectors.float()
            batch = batch.with_columns(numbers.fill_nan(None))
            yield batch.with_columns((numbers & pl.selectors.by_name(singles)).cast(pl.Float32))
        done += len(batch)
        if len(batch) < size:
            return


def _labelled(piece: Piece, value_labels: Mapping[str, Mapping[Any, str]]) -> Piece:
    """A column of codes becomes their labels, if each has one of its own.

    Where only some have, as in an income whose top code is "100,000 or more", it stays numbers.
    """
    frame, schema, codes = piece.frame, piece.frame.collect_schema(), {}
    for name, labels in value_labels.items():
        if name not in schema or not schema[name].is_numeric():
            continue
        texts = {float(code): text for code, text in labels.items() if not isinstance(code, str)}
        cell = pl.col(name).cast(pl.Float64)
        held = piece.frame.select(cell.drop_nulls().unique()).collect().to_series()
        own = {texts[code]: code for code in held if texts.get(code, "").strip()}
        if len(own) == len(held) > 0:
            label = cell.replace_strict(list(own.values()), list(own), return_dtype=pl.String)
            frame, codes[name] = frame.with_columns(label.cast(pl.Categorical)), own
    return replace(piece, frame=frame, codes=codes)
