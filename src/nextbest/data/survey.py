"""Type inference: decide what each column holds, from all of its cells, and how to read it.

A column that its format has typed goes to the kinds in kinds.py. For a column of text, a preview
proposes spellings of numbers and dates, and the one that reads every cell wins. Text that no
spelling reads is labels, unless nearly all of it is numbers: then the other cells are refused.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

import polars as pl

from nextbest.data import spellings
from nextbest.data.kinds import KINDS, Kind, interchangeable
from nextbest.data.layout import MOST_CELL_BYTES, ROW
from nextbest.data.spellings import (
    BARE_DAYS,
    COMMA,
    ISO,
    NO_VALUE,
    POINT,
    SPELLINGS,
    ZONED,
    kind_of,
    spelled,
    tidy,
)
from nextbest.data.table import Piece, Table
from nextbest.errors import InputError

PREVIEW_CELLS = 300
# With this share of numbers, a column's other cells are refused as mistakes; with less, it is read
# as labels. It only decides between an error and a warning, and --categorical overrules it.
MOSTLY = 0.9
DATE_LIKE = r"\d+\D+\w+\W+\d|[A-Za-z]+ \d+\w*,? \d|^\d{4}-\d\d$"
WITH_UNIT = r"^\s*-?\d[\d.,]* ?[^\d\s]{1,8}\s*$"

# What a column must hold: one kind, a number or a date ("order"), or whatever it does (None).
Wanted = Kind | Literal["order"] | None


@dataclass(frozen=True)
class Reading:
    """How one column is read."""

    kind: Kind
    value: pl.Expr  # as its kind holds it
    spelling: str | None = None
    warning: str | None = None
    blank: bool = False  # whether text had no value at all
    mixes_zones: bool = False  # whether only some of its times state a zone


@dataclass(frozen=True)
class SpellingCounts:
    filled: int
    read: dict[str, int]  # cells that each likely spelling can read
    rivals_differ: bool  # whether the first two that read everything disagree
    units: bool = False  # whether the cells are many different numbers, each with a unit

    @property
    def complete(self) -> list[str]:
        return [spelling for spelling, count in self.read.items() if count == self.filled]


def survey(
    table: Table, wanted: Mapping[str, Wanted], known: Mapping[str, str] | None = None
) -> dict[str, Reading]:
    """Return how to read each of the `wanted` columns.

    `known` are the spellings that a policy's log had. They settle text that two spellings read
    differently, such as 1,234 or 03/04/2025.
    """
    schema = table.schema
    texts = {
        name: kind
        for name, kind in wanted.items()
        if schema[name] == pl.String and any(KINDS[each].is_numeric for each in _allowed(kind))
    }
    _check_sizes(table, [name for name in wanted if schema[name] == pl.String])
    known = known or {}
    dialects: dict[tuple[bool, str], list[Piece]] = {}
    for piece in table.pieces:
        dialects.setdefault((piece.typed, piece.separator), []).append(piece)
    if len(dialects) > 1:
        spelled_texts = _from_dialects(table, list(dialects.values()), texts, known)
    else:
        spelled_texts = _from_texts(table, table.pieces[0], texts, known)
    readings = {
        name: spelled_texts[name] if name in texts else _from_type(table, name, kind)
        for name, kind in wanted.items()
    }
    return readings | {
        name: _with_zone(table, name, reading, wanted[name] == "date", known.get(name, ""))
        for name, reading in readings.items()
        if reading.kind == "date"
    }


def count_spellings(
    table: Table, wanted: Mapping[str, Wanted], known: Mapping[str, str]
) -> dict[str, SpellingCounts]:
    """Count the cells of each text column that each likely spelling can read."""
    if not wanted:
        return {}
    filled = {name: tidy(pl.col(name), NO_VALUE) for name in wanted}
    plain = table.collect(
        table.frame.select(
            pl.struct(
                filled=text.count(),
                plain=spelled(pl.col(name), "plain").count(),
                # Such a column could also be whole thousands, as 1.234 is in much of Europe.
                grouped=text.str.contains(r"^-?[1-9]\d{0,2}\.\d{3}$").sum(),
                pointed=text.str.contains(".", literal=True).sum(),
            ).alias(name)
            for name, text in filled.items()
        )
    ).row(0, named=True)
    counts = {}
    for name, tally in plain.items():
        if (
            tally["plain"] == tally["filled"]
            and wanted[name] != "date"
            and not (wanted[name] == "order" and table.date_format)
        ):
            doubtful = 0 < tally["pointed"] == tally["grouped"]
            read = {"plain": tally["plain"], POINT: tally["plain"]}
            if doubtful or not tally["pointed"]:
                read[COMMA] = tally["plain"]
            counts[name] = SpellingCounts(tally["filled"], read, doubtful)
        else:
            counts[name] = _count_slowly(
                table, name, wanted[name], tally["filled"], known.get(name)
            )
    return counts


def _count_slowly(
    table: Table, name: str, wanted: Wanted, filled: int, known: str | None
) -> SpellingCounts:
    """Try every spelling on a preview of one column, and the promising ones on all of it."""
    cell = pl.col(name)
    cells = table.frame.select(name).filter(tidy(cell, NO_VALUE).is_not_null())
    preview = table.collect(cells.head(PREVIEW_CELLS))
    kinds = {"order": ("number", "date"), "date": ("date",), None: ("number", "boolean", "date")}
    allowed = set(kinds.get(wanted, ("number", "boolean")))
    stated = [table.date_format and spellings.date_spelling(table.date_format), known]
    formats = [s for s in stated if s and kind_of(s) == "date" and "date" in allowed]
    if not preview[name].str.contains(DATE_LIKE).any():
        allowed.discard("date")  # there are many ways to write dates, and trying them is slow
    tried = [s for s, (kind, _) in SPELLINGS.items() if kind in allowed and s not in BARE_DAYS]
    tried = list(dict.fromkeys(formats + tried + BARE_DAYS * (wanted == "date")))
    if ISO in tried and preview[name].str.contains(r"^\d{4}-\d\d-\d\d").all():
        tried = list(dict.fromkeys([*formats, ISO]))  # nothing else could read these
    if not preview[name].str.contains(r"\p{N}").any():
        tried = [s for s in tried if s in ("plain", "yes/no")]  # the others need a digit
    if wanted != "number" and "duration" in tried:
        tried.remove("duration")  # P1M is more often the name of a plan
    hits = preview.select(pl.len(), *(spelled(cell, s).count().alias(s) for s in tried)).row(0)
    likely = [s for s, hit in zip(tried, hits[1:], strict=True) if hit]
    if not likely:
        measured = preview[name].filter(preview[name].str.contains(WITH_UNIT))
        units = len(measured) >= MOSTLY * len(preview) and measured.n_unique() > 10
        return SpellingCounts(filled, {}, False, units)
    read = table.collect(cells.select(spelled(cell, s).count().alias(s) for s in likely))
    counts = SpellingCounts(filled, read.row(0, named=True), False)
    if len(counts.complete) < 2:
        return counts
    first, second = (spelled(cell, spelling) for spelling in counts.complete[:2])
    differ = table.collect(cells.select((first != second).any())).item()
    return SpellingCounts(filled, counts.read, differ)


def decimal_mark(counts: Mapping[str, SpellingCounts]) -> str | None:
    """Return the decimal mark that a file's unambiguous columns use, if they agree."""
    marks = [{POINT, COMMA} & set(count.complete) for count in counts.values()]
    used = {next(iter(mark)) for mark in marks if len(mark) == 1}
    return used.pop() if len(used) == 1 else None


def _from_texts(
    table: Table, piece: Piece, wanted: Mapping[str, Wanted], known: Mapping[str, str]
) -> dict[str, Reading]:
    """Read text columns whose rows are all in the format of this piece."""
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
    """Read the files of each format apart, since 1,234 is not the same number in all."""
    by_dialect = []
    for pieces in dialects:
        rows = table.within(pieces)
        try:
            read = _from_texts(
                replace(table, frame=table.frame.filter(rows)), pieces[0], wanted, known
            )
        except InputError as error:
            other = next(others for others in dialects if others is not pieces)[0]
            raise InputError(
                f"{error} {other.name} has another format, and cannot settle it."
            ) from None
        by_dialect.append((pieces[0], rows, read))
    readings = {}
    for name, kind in wanted.items():
        filled = [
            (piece, rows, read[name]) for piece, rows, read in by_dialect if not read[name].blank
        ]
        homes = {reading.kind: piece for piece, _, reading in reversed(filled)}
        if worded := [piece for held, piece in homes.items() if not KINDS[held].is_numeric]:
            # Either all the files hold words, or the other files' numbers make these mistakes.
            readings[name] = _from_texts(table, worded[0], {name: kind}, known)[name]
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
            readings[name] = by_dialect[0][2][name]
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
    return replace(reading, spelling=spelling, warning=warning, mixes_zones=len(zones) > 1)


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


def _from_type(table: Table, name: str, wanted: Wanted) -> Reading:
    """Read a column as the first of the allowed kinds that takes it."""
    dtype, allowed = table.schema[name], _allowed(wanted)
    if dtype == pl.Null and any(KINDS[kind].is_numeric for kind in allowed):
        return Reading("number", pl.lit(None, pl.Float64))
    for kind in allowed:
        if (value := KINDS[kind].read(table, name, declared=wanted is not None)) is not None:
            return Reading(kind, value)
    needed = f"a {wanted} is needed" if wanted else "that cannot be a feature"
    raise InputError(
        f'{table.name}: "{name}" holds {dtype}, but {needed.replace("a order", "an order")}. '
        "Convert the column, or leave it out."
    )


def _allowed(wanted: Wanted) -> list[Kind]:
    if wanted == "order":
        return ["number", "date"]
    return [kind for kind in KINDS if wanted is None or interchangeable(kind, wanted)]


def _from_text(
    table: Table,
    name: str,
    wanted: Wanted,
    counts: SpellingCounts,
    hints: Sequence[str | None],
) -> Reading:
    """Pick one column's spelling. If several differ, the first `hint` among them wins."""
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
    return replace(_from_type(table, name, None), warning=warning)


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
