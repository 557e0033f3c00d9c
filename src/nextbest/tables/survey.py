"""Decide what each column holds, from all of its cells, and how to read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import polars as pl

from nextbest.errors import InputError
from nextbest.tables import spellings
from nextbest.tables.cells import CellReader
from nextbest.tables.counting import MOSTLY, SpellingCounts, Wanted, count_spellings, decimal_mark
from nextbest.tables.labels import labels_in
from nextbest.tables.layout import ROW, Kind
from nextbest.tables.limits import MOST_CELL_BYTES
from nextbest.tables.spellings import (
    ISO,
    NO_VALUE,
    POINT,
    ZONED,
    kind_of,
    spelled,
    tidy,
)
from nextbest.tables.table import Piece, Table

MAP = pl.List(pl.Struct({"key": pl.String, "value": pl.Float64}))


@dataclass(frozen=True)
class Reading:
    kind: Kind
    value: pl.Expr  # in the form that layout.py gives for the kind
    spelling: str | None = None
    warning: str | None = None
    blank: bool = False  # whether text had no value at all


def survey(
    table: Table, wanted: Mapping[str, Wanted], known: Mapping[str, str] | None = None
) -> dict[str, Reading]:
    """How to read each column. `known` spellings, from training, settle what is ambiguous."""
    schema = table.schema
    texts = {
        name: kind
        for name, kind in wanted.items()
        if schema[name] == pl.String and kind not in ("label", "list", "map")
    }
    _check_sizes(table, [name for name in wanted if schema[name] == pl.String])
    known = known or {}
    dialects: dict[tuple[bool, str], list[Piece]] = {}
    for piece in table.pieces:
        dialects.setdefault((piece.typed, piece.separator), []).append(piece)
    if len(dialects) > 1:
        found = _from_dialects(table, list(dialects.values()), texts, known)
    else:
        found = _from_texts(table, table.pieces[0], texts, known)
    readings = {
        name: found[name] if name in texts else _from_type(table, name, schema[name], kind)
        for name, kind in wanted.items()
    }
    return readings | {
        name: _with_zone(table, name, reading, wanted[name] == "date", known.get(name, ""))
        for name, reading in readings.items()
        if reading.kind == "date"
    }


def _from_texts(
    table: Table, piece: Piece, wanted: Mapping[str, Wanted], known: Mapping[str, str]
) -> dict[str, Reading]:
    """For rows that are all in the format of this piece."""
    known = {name: how.removesuffix(ZONED) for name, how in known.items()}
    counts: dict[str, SpellingCounts] = {}
    for part, names in table.in_groups(list(wanted)):
        counts |= count_spellings(part, {name: wanted[name] for name in names}, known)
    asked = table.date_format and spellings.date_spelling(table.date_format)
    # Where the comma marks decimals, spreadsheets separate cells with semicolons.
    usual = {";": (), ",": ("plain", POINT)}.get(piece.separator, ("plain",))
    mark = decimal_mark(counts)
    return {
        name: _from_text(table, name, kind, counts[name], (asked, mark, known.get(name), *usual))
        for name, kind in wanted.items()
    }


def _from_dialects(
    table: Table,
    dialects: list[list[Piece]],
    wanted: Mapping[str, Wanted],
    known: Mapping[str, str],
) -> dict[str, Reading]:
    """Each format is read by its own habits: 1,234 is not one number in all of them."""
    each = []
    for pieces in dialects:
        rows = table.within(pieces)
        try:
            found = _from_texts(
                replace(table, frame=table.frame.filter(rows)), pieces[0], wanted, known
            )
        except InputError as error:
            other = next(others for others in dialects if others is not pieces)[0]
            raise InputError(
                f"{error} {other.name} has another format, and cannot settle it."
            ) from None
        each.append((pieces[0], rows, found))
    readings = {}
    for name, kind in wanted.items():
        filled = [
            (piece, rows, found[name]) for piece, rows, found in each if not found[name].blank
        ]
        homes = {reading.kind: piece for piece, _, reading in reversed(filled)}
        if "label" in homes:  # they all are, or the other files' numbers make them mistakes
            readings[name] = _from_texts(table, homes["label"], {name: kind}, known)[name]
        elif "date" in homes and len(homes) > 1:
            _refuse_unlike(name, homes.pop("date"), "dates", homes.popitem()[1], "numbers")
        elif filled:
            value = pl.coalesce(pl.when(rows).then(reading.value) for _, rows, reading in filled)
            fullest = max(
                (r for *_, r in filled),
                key=lambda r: (r.kind == "number", r.spelling not in ("plain", ISO)),
            )
            readings[name] = replace(fullest, value=value)
        else:
            readings[name] = each[0][2][name]
    return readings


def _refuse_unlike(name: str, one: Piece, holds: str, other: Piece, instead: str) -> NoReturn:
    raise InputError(
        f'"{name}" holds {holds} in {one.name}, but {instead} in {other.name}. '
        "Write it one way in every file."
    )


def _check_pieces_agree(table: Table, name: str, spelling: str) -> None:
    """Refuse files that each hold numbers or dates, but not in one spelling."""
    cell = pl.col(name)
    shares = table.collect(
        table.frame.filter(tidy(cell, NO_VALUE).is_not_null())
        .group_by(table.piece_number.alias("@key"))
        .agg(spelled(cell, spelling).is_not_null().all().alias("@own"), cell.first())
        .sort("@key")
    )
    if shares["@own"].n_unique() == 2:
        (one, _, usual), (other, _, odd) = (
            shares.filter(pl.col("@own") == fits).row(0) for fits in (True, False)
        )
        alone = replace(table, frame=table.frame.filter(table.within([table.pieces[other]])))
        if count_spellings(alone, {name: None}, {})[name].complete:
            first, second = table.pieces[one], table.pieces[other]
            _refuse_unlike(name, first, f'"{usual[:80]}"', second, f'"{odd[:80]}"')


def _with_zone(table: Table, name: str, reading: Reading, served: bool, known: str) -> Reading:
    """Record whether the times have a zone, and say where those with and without one meet."""
    zones = {bool(getattr(table.schema[name], "time_zone", None))}
    if table.schema[name] == pl.String:
        zoned = tidy(pl.col(name), NO_VALUE).str.contains(spellings.ZONE)
        zones = set(table.collect(table.frame.select(zoned).drop_nulls().unique()).to_series())
    warning = None
    if len(zones) > 1:
        warning = (
            f'"{name}" mixes times with and without a time zone. Those with one are moved to UTC, '
            "and the others are taken as they stand. If those are local times, add their zone."
        )
    elif served and known.endswith(ZONED) not in zones:
        warning = spellings.zone_note(name, True in zones)
    spelling = (reading.spelling or ISO) + ZONED if True in zones else reading.spelling
    return replace(reading, spelling=spelling, warning=warning)


def _check_sizes(table: Table, names: list[str]) -> None:
    if not names:
        return
    sizes = table.collect(table.frame.select(pl.col(n).str.len_bytes().max() for n in names))
    for name in names:
        if (sizes[name].item() or 0) > MOST_CELL_BYTES:
            table.forbid(
                table.frame,
                pl.col(name).str.len_bytes() > MOST_CELL_BYTES,
                f'"{name}" is longer than the limit of {MOST_CELL_BYTES:,} bytes for a cell. '
                f"Shorten it, or leave the column out with --ignore.",
            )


def _from_type(table: Table, name: str, dtype: pl.DataType, wanted: Wanted) -> Reading:
    cell = pl.col(name)
    inner = getattr(dtype, "inner", None)
    scalar = not dtype.is_nested() and dtype not in (pl.Binary, pl.Object)
    if dtype == pl.Null and wanted not in ("label", "list"):
        empty = pl.lit(None, MAP if wanted == "map" else pl.Float64)
        return Reading("map" if wanted == "map" else "number", empty)
    if dtype == pl.String and wanted == "map":
        return Reading(
            "map", cell.map_batches(partial(_printed_maps, name), MAP, is_elementwise=True)
        )
    if wanted in (None, "map") and (pairs := _pairs(cell, dtype)) is not None:
        return Reading("map", pairs)
    if (wanted == "list" and scalar) or (
        wanted in (None, "list") and inner and not inner.is_nested()
    ):
        return Reading("list", spellings.items(cell, dtype))
    if wanted in ("number", "boolean", "order") and (codes := _codes(table, name)):
        return Reading("number", cell.cast(pl.String).replace_strict(codes, default=None))
    if dtype == pl.Duration and wanted == "label":
        return Reading("label", cell.dt.to_string())
    if scalar and (wanted == "label" or (wanted is None and dtype in (pl.Categorical, pl.Enum))):
        return Reading("label", labels_in(table, name))
    if dtype in (pl.Date, pl.Datetime) and wanted in (None, "date", "order"):
        return Reading("date", spellings.days(cell))
    if dtype == pl.Boolean and wanted in (None, "number", "boolean"):
        return Reading("boolean", cell.cast(pl.Float64))
    if wanted in (None, "number", "boolean", "order"):
        if dtype.is_numeric():
            return Reading("number", cell.cast(pl.Float64).fill_nan(None))
        if dtype == pl.Duration:
            return Reading("number", cell.dt.total_microseconds() / 1e6)
        if dtype == pl.Time:
            return Reading("number", cell.cast(pl.Int64) / 1e9)
    needed = f"a {wanted} is needed" if wanted else "that cannot be a feature"
    raise InputError(
        f'{table.name}: "{name}" holds {dtype}, but {needed.replace("a order", "an order")}. '
        "Convert the column, or leave it out."
    )


def _codes(table: Table, name: str) -> dict[str, float]:
    """The numbers behind a column's labels, if every file has them and they agree."""
    pairs = {pair for piece in table.pieces for pair in piece.codes.get(name, {}).items()}
    agreed = all(name in piece.codes for piece in table.pieces) and len(dict(pairs)) == len(pairs)
    return dict(pairs) if agreed else {}


def _printed_maps(name: str, texts: pl.Series) -> pl.Series:
    cells = CellReader({name: "map"}, {})
    maps = (cells.read({name: text})[name].items() for text in texts)
    return pl.Series([[{"key": k, "value": v} for k, v in each] for each in maps], dtype=MAP)


def _pairs(cell: pl.Expr, dtype: pl.DataType) -> pl.Expr | None:
    """A map from id to score, however the format stores one."""
    if isinstance(dtype, pl.Map):
        return cell.map.entries().cast(MAP)
    if isinstance(dtype, pl.Struct):
        entries = [
            pl.struct(key=pl.lit(field.name), value=cell.struct[field.name].cast(pl.Float64))
            for field in dtype.fields
        ]
        scored = pl.element().struct["value"].is_not_null()
        return pl.concat_list(entries).list.filter(scored) if entries else pl.lit(None, MAP)
    entry = getattr(dtype, "inner", None)
    if isinstance(entry, pl.Struct) and len(entry.fields) == 2:
        key, value = sorted(entry.fields, key=lambda field: field.dtype != pl.String)
        fields = pl.element().struct
        return cell.list.eval(
            pl.struct(
                key=spellings.label(fields[key.name]),
                value=fields[value.name].cast(pl.Float64, strict=False),
            )
        )
    return None


def _from_text(
    table: Table,
    name: str,
    wanted: Wanted,
    counts: SpellingCounts,
    hints: Sequence[str | None],
) -> Reading:
    """The first of the `hints` that reads every cell settles what is ambiguous."""
    cell, complete = pl.col(name), counts.complete
    if not counts.filled:
        words = table.collect(table.frame.select(spellings.label(cell).count())).item()
        if wanted is None and words:
            return Reading("label", spellings.label(cell))
        return Reading("number", pl.lit(None, pl.Float64), blank=True)
    if complete:
        spelling = complete[0]
        if counts.rivals_differ:
            settled = [hint for hint in hints if hint in complete]
            spelling = settled[0] if settled else _refuse_ambiguous(table, name, complete[0])
        return Reading(kind_of(spelling), spelled(cell, spelling), spelling)
    best = max(counts.read, key=counts.read.__getitem__, default="plain")
    share = counts.read.get(best, 0) / counts.filled
    kind = kind_of(best) if share else wanted
    if share and len(table.pieces) > 1:
        _check_pieces_agree(table, name, best)
    odd = tidy(cell, NO_VALUE).is_not_null() & (spelled(cell, best).is_null() | (not share))
    noun = {"boolean": "yes or no", "date": "a date", "order": "a number or date"}
    needed = noun.get(str(kind), "a number")
    if wanted is not None or (share >= MOSTLY and kind != "boolean"):
        labels = "" if wanted else f', or pass --categorical "{name}" if these are labels'
        message = f'"{name}" is "<cell>", which is not {needed}. Correct the cell{labels}.'
        table.forbid(table.frame, odd, message, cell=cell)
    warning = None
    if (share >= 0.5 and kind != "boolean") or counts.units:
        # Warnings are kept in a run, so this one does not quote the cell.
        row = table.collect(table.frame.filter(odd).select(ROW).head(1)).item()
        warning = (
            f'{table.place(row)}: "{name}" is not {needed}, so the whole column is read as '
            f'labels. Correct such cells, or pass --categorical "{name}".'
        )
    return Reading("label", labels_in(table, name), warning=warning)


def _refuse_ambiguous(table: Table, name: str, spelling: str) -> str:
    if kind_of(spelling) == "date":
        mark = "[/-]"
        cause = "the day or the month could come first. Pass --date-format DD/MM/YYYY or MM/DD/YYYY"
    else:
        mark = "[,.]"
        cause = (
            "the mark could be for thousands or decimals. "
            "Write thousands as 1234, or decimals as 1.2340"
        )
    cell = pl.col(name)
    message = f'"{name}" is "<cell>", which is ambiguous: in this column {cause}.'
    table.forbid(table.frame, cell.str.contains(rf"\d{mark}\d"), message, cell=cell)
    return spelling
