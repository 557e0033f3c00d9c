"""Count the cells of a text column that each spelling can read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import polars as pl

from nextbest.tables import spellings
from nextbest.tables.kinds import Kind
from nextbest.tables.spellings import (
    BARE_DAYS,
    COMMA,
    ISO,
    NO_VALUE,
    POINT,
    SPELLINGS,
    kind_of,
    spelled,
    tidy,
)
from nextbest.tables.table import Table

PREVIEW_CELLS = 300
MOSTLY = 0.9  # with this share of numbers, the other cells are mistakes rather than labels
DATE_LIKE = r"\d+\D+\w+\W+\d|[A-Za-z]+ \d+\w*,? \d|^\d{4}-\d\d$"
WITH_UNIT = r"^\s*-?\d[\d.,]* ?[^\d\s]{1,8}\s*$"

# What a column must hold: one kind, a number or a date ("order"), or whatever it does (None).
Wanted = Kind | Literal["order"] | None


@dataclass(frozen=True)
class SpellingCounts:
    filled: int
    read: dict[str, int]  # cells that each likely spelling can read
    rivals_differ: bool  # whether the first two that read everything disagree
    units: bool = False  # whether the cells are many different numbers, each with a unit

    @property
    def complete(self) -> list[str]:
        return [spelling for spelling, count in self.read.items() if count == self.filled]


def count_spellings(
    table: Table, wanted: Mapping[str, Wanted], known: Mapping[str, str]
) -> dict[str, SpellingCounts]:
    """A preview proposes spellings, and all the cells decide."""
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
    for name, found in plain.items():
        if (
            found["plain"] == found["filled"]
            and wanted[name] != "date"
            and not (wanted[name] == "order" and table.date_format)
        ):
            doubtful = 0 < found["pointed"] == found["grouped"]
            read = {"plain": found["plain"], POINT: found["plain"]}
            if doubtful or not found["pointed"]:
                read[COMMA] = found["plain"]
            counts[name] = SpellingCounts(found["filled"], read, doubtful)
        else:
            counts[name] = _count_slowly(
                table, name, wanted[name], found["filled"], known.get(name)
            )
    return counts


def _count_slowly(
    table: Table, name: str, wanted: Wanted, filled: int, known: str | None
) -> SpellingCounts:
    cell = pl.col(name)
    cells = table.frame.select(name).filter(tidy(cell, NO_VALUE).is_not_null())
    preview = table.collect(cells.head(PREVIEW_CELLS))
    kinds = {"order": ("number", "date"), "date": ("date",), None: ("number", "boolean", "date")}
    allowed = set(kinds.get(wanted, ("number", "boolean")))
    own = [table.date_format and spellings.date_spelling(table.date_format), known]
    formats = [s for s in own if s and kind_of(s) == "date" and "date" in allowed]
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
    """The decimal mark that the file's unambiguous columns use, if they agree."""
    marks = [{POINT, COMMA} & set(count.complete) for count in counts.values()]
    used = {next(iter(mark)) for mark in marks if len(mark) == 1}
    return used.pop() if len(used) == 1 else None
