"""Delimited text and workbooks as people save them: find the header and the separator.

When Polars cannot parse a text file, this also finds the row at fault, which Polars does not name.
"""

import codecs
import csv
import io
import json
import logging
import mmap
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from nextbest.data.layout import MOST_LINE_BYTES
from nextbest.errors import InputError
from nextbest.files import replacing

SEPARATORS = ",;\t|"
PREVIEW_ROWS = 60
CHUNK = 1 << 20
TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
DEFUSED = re.compile(r"^'(?=[=+\-@])")  # the apostrophe that write.py puts before a formula

Grid = Sequence[Sequence[str]]

QUOTE = 'has a quote that is not closed. Put quotes around the cell, and write one inside it as "".'

# A time of day is stored as a share of a day, and so is read as a moment on the calendar's day 0.
# Workbooks have two calendars. For each: day 0, and how far past it a time such as 24:00 may be.
DAY_ZERO = {datetime(1899, 12, 31): timedelta(days=59), datetime(1904, 1, 1): timedelta(days=1)}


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


def scan_workbook(path: Path, name: str) -> Sheet:
    import fastexcel

    logging.getLogger("fastexcel").setLevel(logging.ERROR)  # it warns of each blank column
    try:
        book = fastexcel.read_excel(path)
        sheets = (
            book.load_sheet(n, header_row=None, skip_rows=0, dtypes="string")
            for n in book.sheet_names
        )
        if (sheet := next((each for each in sheets if each.visible == "visible"), None)) is None:
            raise InputError(f"{name} has no visible sheet. Unhide the one that holds the table.")
        top = pl.DataFrame(sheet).head(PREVIEW_ROWS).cast(pl.String).fill_null("").rows()
        above = header_row(top, name) + 1
        texts = _below(book, sheet.name, above, dtypes="string")
        typed = _typed(name, book, sheet, above, {})
    except fastexcel.FastExcelError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{name} is not a readable workbook ({cause}). Save it again.") from None
    rows = pl.DataFrame([_with_words(_as_time(a), b) for a, b in zip(typed, texts, strict=True)])
    printable = rows.tail(1).select(~pl.selectors.duration())
    for last in printable.cast(pl.String).fill_null("").rows():
        refuse_total(name, top[above:], last)
    return Sheet(rows.lazy(), list(top[above - 1]), above)


def _below(book: Any, sheet: str, above: int, **options: Any) -> pl.DataFrame:
    return pl.DataFrame(
        book.load_sheet(sheet, header_row=None, skip_rows=above, schema_sample_rows=None, **options)
    )


def _typed(name: str, book: Any, sheet: Any, above: int, dtypes: dict[str, str]) -> pl.DataFrame:
    """`dtypes` settles the columns that fastexcel could not type by itself."""
    import fastexcel

    load = partial(_below, book, sheet.name, above, dtypes=dtypes or None)
    try:
        return load()
    except fastexcel.FastExcelError as error:
        if not (column := re.search(r"__UNNAMED__(\d+)", str(error))) or column[0] in dtypes:
            raise
        if re.search(r"\{(Duration, String|String, Duration)\}", str(error)):
            return _typed(name, book, sheet, above, dtypes | {column[0]: "duration"})
        letters = _letters(sheet.selected_columns[int(column[1])].absolute_index)
        row = above + _rows_until(error, load, sheet.height - above)
        fault = "holds another kind of value than the cells above it"
        if formula := re.search(r"cell error: (.*)", str(error)):
            fault = f"is {formula[1]}, a formula's error"
        raise InputError(f"{name}, row {row:,}: cell {letters}{row} {fault}. Correct it.") from None


def _rows_until(error: Exception, load: Callable[..., object], most: int) -> int:
    """The fewest rows that give this error. fastexcel names only the column."""

    def fails(rows: int) -> bool:
        try:
            load(n_rows=rows)
        except type(error) as found:
            return str(found).splitlines()[-1] == str(error).splitlines()[-1]
        return False

    return bisect_left(range(most), True, 1, key=fails)


def _letters(column: int) -> str:
    """A for 0, and AA for 26."""
    return (_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


def _as_time(cells: pl.Series) -> pl.Series:
    """Times of day as such, and not as moments in 1899."""
    if cells.dtype == pl.String:
        return cells.str.replace(r"^(1899-12-31|1904-01-01) (\d\d:)", "${2}")
    if cells.dtype == pl.Datetime and cells.count():
        for zero, reach in DAY_ZERO.items():
            since = (cells - zero).drop_nulls()
            today = since.is_between(timedelta(0), timedelta(days=1), closed="left")
            if today.all():
                return cells.dt.time()
            if today.any() and (since <= reach).all():
                return cells - zero
    return cells


def _with_words(typed: pl.Series, texts: pl.Series) -> pl.Series:
    """Among numbers, fastexcel drops words such as None, which may be labels. Its text rounds."""
    if typed.null_count() <= texts.null_count():
        return typed
    if typed.dtype == pl.Duration:
        typed = typed.dt.total_milliseconds() / 1000
    return pl.select(pl.coalesce(typed.cast(pl.String), texts)).to_series()
