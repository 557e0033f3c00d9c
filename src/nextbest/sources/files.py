"""Open a file, a folder, a glob or a frame as a Table."""

import glob
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from nextbest.errors import InputError, listing, suggestion
from nextbest.files import PathLike
from nextbest.scratch import Scratch
from nextbest.sources import text
from nextbest.sources.faults import delimited_fault, json_fault
from nextbest.tables.layout import RESERVED, ROW
from nextbest.tables.table import Fault, Piece, Table, check_width, find_name, reading

DELIMITED = {".csv", ".tsv", ".txt", ".psv", ".tab"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
PARQUET = {".parquet", ".pq"}
WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}


def open_table(source: Any, encoding: str = "utf-8") -> Table:
    """Open a file, a folder, a glob, a journal, or a Polars or pandas frame."""
    from nextbest.journal.table import journal_in, open_journals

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
    pairs = (unquote(folder).split("=", 1) for folder in folders if "=" in folder)
    own = piece.frame.collect_schema()
    added = {name: pl.lit(value) for name, value in pairs if name not in own}
    return replace(piece, frame=piece.frame.with_columns(**added))


def _piece(name: str, frame: pl.LazyFrame, header: list[str] | None = None) -> Piece:
    """Tidy the names, and drop columns that have none."""
    check_width(name, len(header or frame.collect_schema()))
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
