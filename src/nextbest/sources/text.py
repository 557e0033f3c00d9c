"""Delimited text and workbooks as people save them: find the header and the separator."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import polars as pl

from nextbest.errors import InputError
from nextbest.sources.faults import long_cells
from nextbest.tables.limits import MOST_LINE_BYTES

SEPARATORS = ",;\t|"
PREVIEW_ROWS = 60
CHUNK = 1 << 20
TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)

Grid = Sequence[Sequence[str]]


def copy_as_utf8(path: Path, encoding: str, copy: Path) -> None:
    """Unpack and decode once, since Polars streams only plain UTF-8."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"
        with opener(path, "rt", encoding=encoding) as text, copy.open("wb") as out:
            line = 0
            while chunk := text.read(CHUNK):
                line = len(chunk) - chunk.rfind("\n") + (0 if "\n" in chunk else line)
                if line > MOST_LINE_BYTES:
                    raise InputError(
                        f"{path}: a line is longer than the limit of {MOST_LINE_BYTES:,} "
                        "characters. Check that this is a table, with one row on each line."
                    )
                if "\0" in chunk:
                    raise UnicodeError("it holds zero bytes")
                out.write(chunk.encode())
    except LookupError:
        raise InputError(f'--encoding "{encoding}" is unknown. Try cp1252 or utf-16.') from None
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16, or save it as UTF-8."
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Export it again.") from None


class Sheet(NamedTuple):
    rows: pl.LazyFrame
    header: list[str]
    above: int  # rows before the first, the header among them
    separator: str = ""


def scan_delimited(path: Path, name: str) -> Sheet:
    """Every cell is text."""
    with path.open(encoding="utf-8") as file:
        start = "".join(islice(file, 4 * PREVIEW_ROWS))
    grids = {separator: _preview(start, separator, name) for separator in SEPARATORS}
    separator = max(grids, key=lambda separator: _regularity(grids[separator]))
    grid = grids[separator]
    above = _header_row(grid, name) + 1
    header = grid[above - 1]
    lines = sum(1 + "".join(row).count("\n") for row in grid[:above])
    rows = pl.scan_csv(
        path,
        separator=separator,
        has_header=False,
        skip_lines=lines,
        schema={str(index): pl.String for index in range(len(header))},
        raise_if_empty=False,
        missing_columns="insert",
        glob=False,
    )
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - CHUNK // 16))
        last = file.read().rstrip(f"{separator} \n".encode()).rpartition(b"\n")[2]
    _refuse_total(name, grid[above:], last.decode(errors="replace").split(separator))
    return Sheet(rows, header, above, separator)


def scan_workbook(path: Path) -> Sheet:
    """The first sheet, as `scan_delimited` gives a text file."""
    import fastexcel

    try:
        sheet = fastexcel.read_excel(path).load_sheet(0, header_row=None, skip_rows=0)
        top = pl.DataFrame(sheet).head(PREVIEW_ROWS).cast(pl.String).fill_null("").rows()
        above = _header_row(top, str(path)) + 1
        sheet = fastexcel.read_excel(path).load_sheet(
            0, header_row=None, skip_rows=above, schema_sample_rows=None
        )
    except fastexcel.FastExcelError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} is not a readable workbook ({cause}). Save it again.") from None
    rows = pl.DataFrame(sheet)
    for last in rows.tail(1).cast(pl.String).fill_null("").rows():
        _refuse_total(str(path), top[above:], last)
    return Sheet(rows.lazy(), list(top[above - 1]), above)


def _refuse_total(name: str, first: Grid, last: Sequence[str]) -> None:
    """A row of sums would pass for one huge decision. A word that other rows use is a label."""
    word = next((cell.strip('" ') for cell in last if cell.strip('" ')), "")
    if TOTAL.fullmatch(word) and not any(word in row for row in [*filter(any, first)][:-1]):
        raise InputError(f'{name}: the last row, "{word}", sums up the others. Remove it.')


def _preview(start: str, separator: str, name: str) -> list[list[str]]:
    try:
        with long_cells():
            return list(islice(csv.reader(io.StringIO(start), delimiter=separator), PREVIEW_ROWS))
    except csv.Error as error:
        raise InputError(f"{name} is not a readable table ({error}). Export it again.") from None


def _usual_width(grid: Grid) -> int:
    widths = Counter(len(row) for row in grid if any(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regularity(grid: Grid) -> tuple[bool, int, int]:
    """The right separator cuts the header and the rows alike, into several cells."""
    width = _usual_width(grid)
    return width > 1, sum(len(row) == width for row in grid), width


def _header_row(grid: Grid, name: str) -> int:
    """The first row that names most of the columns; a title fills only a cell or two."""
    width = max((sum(map(bool, row)) for row in grid), default=0)
    usual = _usual_width(grid)
    for index, row in enumerate(grid):
        full = 2 * sum(bool(cell.strip()) for cell in row) > width and 2 * len(row) > usual
        below = next(filter(any, grid[index + 1 :]), [])
        # A title can hold separators too, but then the wider row below has no number in it.
        title = len(row) < len(below) == usual and all(c and not c[0].isdigit() for c in below)
        if full and not title and row != ["sep=", ""] and not row[0].startswith("# "):
            return index
    raise InputError(f"{name} is empty. A table needs a header and at least one row.")
