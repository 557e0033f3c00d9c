"""When Polars cannot parse a text file, find the row at fault, which it does not name."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nextbest.tables.limits import MOST_LINE_BYTES

QUOTE = 'has a quote that is not closed. Put quotes around the cell, and write one inside it as "".'


def delimited_fault(path: Path, separator: str, above: int) -> str | None:
    """`above` is the header's row."""
    number, width, stray = 0, 0, None
    with path.open(encoding="utf-8", newline="") as file, long_cells():
        try:
            for number, cells in enumerate(csv.reader(file, delimiter=separator, strict=True), 1):
                if number <= above:
                    width = len(cells)
                elif len(cells) > width:
                    return (
                        f"row {number:,} has {len(cells)} cells, but the header has {width}. "
                        f"Put quotes around a cell that holds {separator!r}."
                    )
                elif stray is None and "".join(cells).count('"') % 2:
                    stray = number
        except csv.Error:
            stray = number + 1
    return None if stray is None else f"row {stray:,} {QUOTE}"


def json_fault(path: Path) -> str | None:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON; write null")

    with path.open(encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip() and not line.lstrip().startswith("{"):
                    raise ValueError("JSON Lines has one object on each line")
                json.loads(line.strip() or "{}", parse_constant=refuse)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                return f"row {number:,} is damaged or cut short ({cause}). Correct the row."
    return None


@contextmanager
def long_cells() -> Iterator[None]:
    """The csv module's limit on a cell is one for the whole process, so it is put back."""
    before = csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_BYTES))
    try:
        yield
    finally:
        csv.field_size_limit(before)
