"""Any source of rows as one lazy frame that can say where each row came from."""

import glob
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import unquote

import polars as pl

from nextbest.errors import InputError, listing, suggestion
from nextbest.files import PathLike
from nextbest.logs import text
from nextbest.logs.faults import delimited_fault, json_fault
from nextbest.logs.layout import RESERVED, ROW
from nextbest.logs.limits import MOST_COLUMNS, MOST_NESTING
from nextbest.progress import advance
from nextbest.scratch import Scratch

if TYPE_CHECKING:
    from nextbest.logs.journal.table import Journal

DELIMITED = {".csv", ".tsv", ".txt", ".psv", ".tab"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
PARQUET = {".parquet", ".pq"}
WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
BATCH_CELLS = 4_000_000
PREVIEW_ROWS = 2_000

Fault = Callable[[], str | None]  # looks for the row that keeps a file from being parsed


@dataclass(frozen=True)
class Piece:
    """One file of a table."""

    name: str
    frame: pl.LazyFrame
    rows: int
    above: int = 0  # the header and any title, so that row numbers are a spreadsheet's
    typed: bool = True  # whether the format tells numbers from text
    separator: str = ""
    fault: Fault | None = None


@dataclass(frozen=True)
class Table:
    name: str
    frame: pl.LazyFrame  # the named columns, and ROW
    pieces: tuple[Piece, ...]
    scratch: Scratch = field(default_factory=Scratch)
    journal: "Journal | None" = None  # where the rows are a service's own, what else it stored

    @cached_property
    def schema(self) -> dict[str, pl.DataType]:
        return {name: kind for name, kind in self.frame.collect_schema().items() if name != ROW}

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def typed(self) -> bool:
        return all(piece.typed for piece in self.pieces)

    def place(self, row: int) -> str:
        """The file and row of a ROW value, as a user would look it up."""
        starts = [0]
        for piece in self.pieces[:-1]:
            starts.append(starts[-1] + piece.rows)
        index = bisect_right(starts, row) - 1
        piece = self.pieces[index]
        return f"{piece.name}, row {row - starts[index] + piece.above + 1:,}"

    def refuse(self, row: int, message: str) -> NoReturn:
        raise InputError(f"{self.place(row)}: {message}")

    def forbid(
        self, frame: pl.DataFrame | pl.LazyFrame, wrong: pl.Expr, message: str, **cells: pl.Expr
    ) -> None:
        """Refuse the first row where `wrong` holds. `<name>` in the message shows a cell."""
        found = self.collect(frame.lazy().filter(wrong).select(ROW, **cells).bottom_k(1, by=ROW))
        for row in found.iter_rows(named=True):
            for name in cells:
                shown = "blank" if row[name] is None else str(row[name])[:80]
                message = message.replace(f"<{name}>", shown)
            self.refuse(row[ROW], message)

    def collect(self, query: pl.LazyFrame) -> pl.DataFrame:
        with self._reading():
            return query.collect(engine="streaming")

    def batches(self, query: pl.LazyFrame, phase: str) -> Iterator[pl.DataFrame]:
        """A query's rows in order. There is always a first batch, if only an empty one."""
        size, done = max(1, int(BATCH_CELLS / self.cells_a_row(query))), 0
        if self.rows <= size:
            yield self.collect(query)
            return
        # Polars queues dozens of its own chunks for each thread, so they must be small.
        queued = max(100, size // (4 * pl.thread_pool_size()))
        with self._reading(), pl.Config(streaming_chunk_size=queued):
            for batch in query.collect_batches(chunk_size=size):
                advance(phase, done := done + len(batch), self.rows)
                yield batch

    def _reading(self) -> AbstractContextManager[None]:
        return reading(self.name, {piece.name: piece.fault for piece in self.pieces})

    def cells_a_row(self, query: pl.LazyFrame) -> float:
        """A row's size in numbers, of which a long list or text counts as many."""
        width = len(query.collect_schema())
        if self.rows <= PREVIEW_ROWS:
            return width
        return max(
            width, self.collect(query.head(PREVIEW_ROWS)).estimated_size() / 8 / PREVIEW_ROWS
        )

    def find(self, name: str) -> str | None:
        """A column by its name, forgiving case and spaces, or a struct's field by its own."""
        return find_name(name, self.schema)

    def need(self, name: str, purpose: str) -> str:
        if (found := self.find(name)) is None:
            hint = suggestion(name, self.schema)
            raise InputError(f'{self.name} has no column "{name}" ({purpose}). {hint}')
        return found

    def matching(self, patterns: Iterable[str], purpose: str) -> list[str]:
        """The columns that names, structs' names and patterns such as x* stand for."""
        names, found = list(self.schema), []
        for pattern in patterns:
            key = fold(pattern)
            hits = [name for name in names if name == pattern] or [
                name
                for name in names
                if fnmatchcase(fold(name), key) or fold(name).startswith(key + ".")
            ]
            found += hits or [self.need(pattern, purpose)]
        return list(dict.fromkeys(found))

    def with_columns(self, columns: Iterable[pl.Expr]) -> "Table":
        return replace(self, frame=self.frame.with_columns(columns))

    def flattened(self, whole: Iterable[str | None] = ()) -> "Table":
        """Each struct as its fields, named struct.field, except the columns in `whole`."""
        frame, kept = self.frame, set(whole)
        for _ in range(MOST_NESTING + 1):
            schema = frame.collect_schema()
            structs = [n for n, t in schema.items() if t == pl.Struct and n not in kept]
            if not structs:
                _check_width(self.name, len(schema) - 1)
                return replace(self, frame=frame)
            with reading(self.name):
                frame = frame.unnest(structs, separator=".")
                frame.collect_schema()
        raise InputError(
            f'{self.name}: "{structs[0][:80]}" is nested deeper than the limit of '
            f"{MOST_NESTING} levels. Flatten it."
        )


def fold(name: str) -> str:
    return "_".join(name.casefold().split())


def find_name(name: str, names: Iterable[str]) -> str | None:
    names = list(names)
    if name in names:
        return name
    key = fold(name)
    alike = [other for other in names if fold(other) == key]
    alike = alike or [other for other in names if fold(other).endswith("." + key)]
    return alike[0] if len(alike) == 1 else None


@contextmanager
def reading(name: str, faults: dict[str, Fault | None] | None = None) -> Iterator[None]:
    """Turn a failure to parse into a message that names the file."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        for file, fault in (faults or {}).items():
            if found := fault and fault():
                raise InputError(f"{file}, {found}") from None
        cause = str(error).strip().splitlines()[0][:200]
        raise InputError(
            f"{name} cannot be read: {cause}. It may be damaged or cut short; export it again."
        ) from None


def open_table(source: Any, encoding: str = "utf-8") -> Table:
    """Open a file, a folder, a glob, a journal, or a Polars or pandas frame."""
    from nextbest.logs.journal.table import journal_in, open_journals

    scratch = Scratch()
    if isinstance(source, str | Path) or hasattr(source, "__fspath__"):
        name, paths = str(source), paths_of(journal_in(source) or source)
        if journals := open_journals(name, paths):
            return journals
        pieces = [_open_file(path, encoding, scratch) for path in paths]
        pieces = [_with_folder_columns(piece, Path(source).expanduser()) for piece in pieces]
    else:
        name = "the frame"
        pieces = [_piece(name, _from_frame(source))]
    with reading(name):
        frame = pl.concat(_aligned(pieces), how="vertical_relaxed").with_row_index(ROW)
        frame = frame.with_columns(pl.col(ROW).cast(pl.Int64))
        frame.collect_schema()
    if not any(piece.typed for piece in pieces) and len(frame.collect_schema()) > 2:
        # An empty line is no row. With one column, it is a missing value.
        frame = frame.filter(pl.any_horizontal(pl.exclude(ROW).cast(pl.String).str.contains(r"\S")))
    return Table(name, frame, tuple(pieces), scratch)


def paths_of(source: PathLike) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [file for file in path.rglob("*") if _is_data(file.relative_to(path))]
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if found := sorted(file for file in found if file.is_file()):
        return found
    if path.is_dir():
        raise InputError(f"{path} holds no CSV, TSV, Parquet, JSON Lines or Excel file.")
    beside = [file.name for file in path.parent.glob("*") if _is_data(Path(file.name))]
    raise InputError(f"{path}: no such file. {suggestion(path.name, beside)}".strip())


def _is_data(path: Path) -> bool:
    hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    return not hidden and format_of(path) in DELIMITED | JSON_LINES | PARQUET | WORKBOOKS


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open_file(path: Path, encoding: str, scratch: Scratch) -> Piece:
    name, kind = str(path), format_of(path)
    fault: Fault | None = None
    if kind in PARQUET:
        with reading(name):
            return _piece(name, pl.scan_parquet(path, glob=False))
    if kind in WORKBOOKS:
        sheet = text.scan_workbook(path)
    else:
        text.copy_as_utf8(path, encoding, copy := scratch.file(".txt"))
        if kind in JSON_LINES:
            with reading(name, {name: partial(json_fault, copy)}):
                return _piece(name, pl.scan_ndjson(copy, infer_schema_length=None))
        sheet = text.scan_delimited(copy, name)
        fault = partial(delimited_fault, copy, sheet.separator, sheet.above)
    with reading(name, {name: fault}):
        piece = _piece(name, sheet.rows, sheet.header)
    return replace(piece, above=sheet.above, typed=False, separator=sheet.separator, fault=fault)


def _with_folder_columns(piece: Piece, root: Path) -> Piece:
    """Spark and its kin move a column into the names of folders, as in day=2025-04-25/."""
    if not root.is_dir():
        return piece
    folders = Path(piece.name).parent.relative_to(root).parts
    pairs = dict(map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    own = piece.frame.collect_schema()
    added = {name: pl.lit(value) for name, value in pairs.items() if name not in own}
    return replace(piece, frame=piece.frame.with_columns(**added))


def _piece(name: str, frame: pl.LazyFrame, header: list[str] | None = None) -> Piece:
    """Tidy the names, and drop columns that have none."""
    _check_width(name, len(header or frame.collect_schema()))
    stored = frame.collect_schema().names()
    names = {old: new.strip() for old, new in zip(stored, header or stored, strict=False)}
    names = {old: new for old, new in names.items() if new and not new.startswith("Unnamed: ")}
    seen: set[str] = set()
    for new in names.values():
        if new in seen:
            raise InputError(f'{name} has two columns named "{new}". Rename one.')
        if RESERVED.fullmatch(new):
            raise InputError(f'{name}: "{new}" cannot be a column\'s name. Rename it.')
        seen.add(new)
    rows = frame.select(pl.len()).collect(engine="streaming").item()
    return Piece(name, frame.select(pl.col(old).alias(new) for old, new in names.items()), rows)


def _check_width(name: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, past the limit of {MOST_COLUMNS:,}. "
            "Put sparse columns into one list or map."
        )


def _aligned(pieces: list[Piece]) -> list[pl.LazyFrame]:
    """Every file with the first one's columns, in its order."""
    first = pieces[0].frame.collect_schema()
    frames = []
    for piece in pieces:
        schema = piece.frame.collect_schema()
        own = {name: find_name(name, schema) for name in first}
        odd = [name for name in first if own[name] is None]
        if odd := odd + [name for name in schema if name not in own.values()]:
            raise InputError(
                f"{piece.name} and {pieces[0].name} disagree about the columns {listing(odd)}. "
                "Give every file the same columns, or read them apart."
            )
        frames.append(piece.frame.select(pl.col(str(own[name])).alias(name) for name in first))
        with reading(f"{piece.name}, beside {pieces[0].name},"):
            pl.concat([frames[0], frames[-1]], how="vertical_relaxed").collect_schema()
    return frames


def _from_frame(source: Any) -> pl.LazyFrame:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy()
    if not hasattr(source, "iloc"):
        raise InputError(
            f"A table is a path, or a Polars or pandas frame, not a {type(source).__name__}."
        )
    if source.columns.has_duplicates:
        raise InputError("the frame has two columns with one name. Rename one.")
    return pl.LazyFrame([_from_pandas(str(name), cells) for name, cells in source.items()])


def _from_pandas(name: str, cells: Any) -> pl.Series:
    """Column by column, because Polars' own conversion needs PyArrow."""
    values = cells.to_numpy()
    if values.dtype != object and cells.dtype.name != "category":
        return pl.Series(name, values, nan_to_null=True)
    series = pl.Series(name, cells.astype(object).where(cells.notna(), None).tolist(), strict=False)
    return series.cast(pl.String).cast(pl.Categorical) if cells.dtype == "category" else series
