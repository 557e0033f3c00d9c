"""Delimited text as people save them: find the header and the separator."""

import codecs
import csv
import io
import mmap
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import polars as pl

from nextbest.errors import InputError
from nextbest.files import replacing
from nextbest.sources.faults import long_cells
from nextbest.tables.limits import MOST_LINE_BYTES

SEPARATORS = ",;\t|"
PREVIEW_ROWS = 60
CHUNK = 1 << 20
TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
DEFUSED = re.compile(r"^'(?=[=+\-@])")  # the apostrophe that write.py puts before a formula

Grid = Sequence[Sequence[str]]


def copy_as_utf8(path: Path, name: str, encoding: str, copy: Path) -> None:
    """Decode once, since Polars streams only plain UTF-8."""
    try:
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"
        with path.open(encoding=encoding) as text, copy.open("wb") as out:
            line = 0
            while chunk := text.read(CHUNK):
                if line + len(chunk.partition("\n")[0]) > MOST_LINE_BYTES:
                    raise InputError(
                        f"{name}: a line is longer than the limit of {MOST_LINE_BYTES:,} "
                        "characters. Check that this is a table, with one row on each line."
                    )
                line = len(chunk) - 1 - chunk.rfind("\n") + (0 if "\n" in chunk else line)
                if "\0" in chunk:
                    raise UnicodeError("it holds zero bytes")
                out.write(chunk.encode())
    except LookupError:
        raise InputError(f'--encoding "{encoding}" is unknown. Try cp1252 or utf-16.') from None
    except UnicodeError:
        raise InputError(
            f"{name} is not {encoding.removesuffix('-sig')} text. Name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16, or save it as UTF-8."
        ) from None


def is_blank(path: Path) -> bool:
    with path.open("rb") as file:
        return not any(line.strip() for line in file)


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
    if _usual_width(grid) == 1 and _is_spaced(start, name):
        _spaces_to_tabs(path)
        return scan_delimited(path, name)
    above = header_row(grid, name) + 1
    header = [DEFUSED.sub("", cell) for cell in grid[above - 1]]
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
    refuse_total(name, grid[above:], last.decode(errors="replace").split(separator))
    return Sheet(rows, header, above, separator)


def empty_lines(path: Path, sheet: Sheet) -> tuple[int, ...]:
    """The rows that are empty lines. Polars gives them as it gives rows of blank cells."""
    with path.open(encoding="utf-8", newline="") as file, long_cells():
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if len(sheet.header) == 1 or not re.search(rb"\n *\n", content):
                return ()  # with one column, an empty line is a missing value
        rows = enumerate(islice(csv.reader(file, delimiter=sheet.separator), sheet.above, None))
        return tuple(at for at, row in rows if len(row) < 2 and not "".join(row).strip())


def _spaced(lines: Iterable[str]) -> Iterator[list[str]]:
    return csv.reader((line.strip(" \n") for line in lines), delimiter=" ", skipinitialspace=True)


def _is_spaced(start: str, name: str) -> bool:
    """Whether spaces separate the cells, rather than the words of a single column."""
    with long_cells():
        header, *rows = [row for row in _spaced(start.splitlines()) if row] or [[]]
    widths = {len(row) for row in rows}
    if len(header) < 2 or not any(map(_has_figures, rows)):
        return False
    if widths == {len(header) + 1}:
        raise InputError(
            f"{name} is separated by spaces, and its rows have one cell more than its header. "
            "Write it without row names, or as CSV."
        )
    return widths == {len(header)} and (len(header) > 2 or ".csv" not in name.lower())


def _spaces_to_tabs(path: Path) -> None:
    with (
        replacing(path) as draft,
        path.open(encoding="utf-8") as file,
        long_cells(),
        draft.open("w", encoding="utf-8", newline="") as out,
    ):
        csv.writer(out, delimiter="\t", lineterminator="\n").writerows(_spaced(file))


def refuse_total(name: str, first: Grid, last: Sequence[str]) -> None:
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


def header_row(grid: Grid, name: str) -> int:
    """The first row that names most of the columns; a title fills only a cell or two."""
    width = max((sum(map(bool, row)) for row in grid), default=0)
    usual = _usual_width(grid)
    for index, row in enumerate(grid):
        full = 2 * sum(bool(cell.strip()) for cell in row) > width and 2 * len(row) > usual
        below, *further = [*filter(any, grid[index + 1 :])] or [[]]
        # A title can hold separators too, but then the wider row below has no number in it.
        title = len(row) < len(below) == usual and all(c and not c[0].isdigit() for c in below)
        if not full or title or row == ["sep=", ""]:
            continue
        # "# of visits" is a name, unless the row below looks more like the header.
        named_below = not _has_figures(below) and any(map(_has_figures, further))
        if not row[0].startswith("# ") or (
            len(row) == usual and below and not named_below and not below[0].startswith("# ")
        ):
            return index
    raise InputError(f"{name} is empty. A table needs a header and at least one row.")


def _has_figures(row: Sequence[str]) -> bool:
    return any(cell.strip(" +-.")[:1].isdigit() for cell in row)
