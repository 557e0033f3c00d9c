"""A file, a folder or a glob as the pieces of a table."""

import glob
import gzip
import os
import re
import shutil
import zlib
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

import polars as pl

from nextbest.errors import InputError, suggestion
from nextbest.files import PathLike
from nextbest.sources import text
from nextbest.sources.faults import delimited_fault, json_fault
from nextbest.sources.opening import Opening, is_path, scheme_of, shown
from nextbest.sources.pieces import piece_of
from nextbest.sources.workbooks import scan_workbook
from nextbest.tables.limits import MOST_EXACT
from nextbest.tables.table import Fault, Piece, reading

DELIMITED = {".csv", ".tsv", ".txt", ".psv", ".tab"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
PARQUET = {".parquet", ".pq"}
WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
FOREIGN = {
    ".dta": "a Stata file",
    ".sav": "an SPSS file",
    ".sas7bdat": "a SAS file",
    ".xpt": "a SAS transport file",
    ".duckdb": "a DuckDB database",
    ".orc": "an ORC file",
    ".avro": "an Avro file",
    **dict.fromkeys([".rds", ".rda", ".rdata"], "an R data file"),
    **dict.fromkeys([".feather", ".arrow"], "an Arrow file"),
    **dict.fromkeys([".pkl", ".pickle"], "a pickle"),
    **dict.fromkeys([".zip", ".tar", ".bz2", ".xz", ".zst", ".7z"], "an archive"),
}
DELTA_LOG = "_delta_log"
SPARK_MARKER = "_SUCCESS"  # an empty file beside those that Spark wrote
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
WILDCARD = re.compile(r"[*?[]")


def open_files(source: Any, opening: Opening) -> list[Piece] | None:
    if not is_path(source):
        return None
    if scheme_of(source):
        raise InputError(
            f"{shown(source)} is no source that nextbest reads. Name a file, an s3:// path or a "
            "postgresql:// URL; or export the rows as Parquet, or pass them as a frame."
        )
    whole, paths = Path(source).expanduser(), paths_of(source)
    if not whole.is_file() or opening.several:
        _check_outside_delta(paths)
    root = opening.root or _root(whole)
    return [
        with_folder_columns(open_file(path, str(path), opening), path.absolute().relative_to(root))
        for path in paths
    ]


def _check_outside_delta(paths: list[Path]) -> None:
    for folder in {parent for path in paths for parent in path.absolute().parents}:
        if (folder / DELTA_LOG).is_dir():
            raise InputError(
                f"{folder} is a Delta table, whose files also hold the rows that were removed. "
                "Name that folder itself."
            )


def _root(source: Path) -> Path:
    """The folder below which a source's own folders give columns."""
    if source.exists():
        return (source if source.is_dir() else source.parent).absolute()
    return Path(*takewhile(lambda part: not WILDCARD.search(part), source.parts)).absolute()


def shared_root(sources: list[Path]) -> Path | None:
    """The root of sources that are partitions of one table, as day=1/a.csv and day=2/a.csv are."""
    if len(sources) < 2:
        return None
    roots = list(map(_root, sources))
    shared = Path(os.path.commonpath(roots))
    columns = {tuple(_folder_cells(root.relative_to(shared))) for root in roots}
    return shared if len(columns) == 1 else None


def paths_of(source: PathLike) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [file for file in path.rglob("*") if is_data(file.relative_to(path))]
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        found = [file for file in found if file.name != SPARK_MARKER]
    if found := sorted(file for file in found if file.is_file()):
        return found
    if path.is_dir():
        raise InputError(f"{path} holds no CSV, TSV, Parquet, JSON Lines or Excel file.")
    beside = [file.name for file in path.parent.glob("*") if is_data(Path(file.name))]
    raise InputError(f"{shown(path)}: no such file. {suggestion(path.name, beside)}".strip())


def is_data(path: PurePath) -> bool:
    hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    return not hidden and format_of(path) in DELIMITED | JSON_LINES | PARQUET | WORKBOOKS


def format_of(path: PurePath) -> str:
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def open_file(path: Path, name: str, opening: Opening) -> Piece:
    """`name` says where the file came from, and by its ending, what it holds."""
    kind = format_of(PurePath(name))
    if kind in FOREIGN:
        raise InputError(
            f"{name}: this is {FOREIGN[kind]}, which nextbest does not read. "
            "Save the table as CSV or Parquet, or pass it as a frame."
        )
    if name.lower().endswith(".gz"):
        path = _unpacked(path, name, opening.scratch.file(kind))
    if kind in PARQUET:
        with reading(name):
            return piece_of(name, pl.scan_parquet(path, glob=False))
    fault: Fault | None = None
    if kind in WORKBOOKS:
        sheet = scan_workbook(path, name)
    else:
        text.copy_as_utf8(path, name, opening.encoding, copy := opening.scratch.file(".txt"))
        if path.parent == opening.scratch.folder:
            path.unlink()
        if kind in JSON_LINES:
            with reading(name, {name: partial(json_fault, copy)}):
                return replace(piece_of(name, _scan_json(copy)), sparse=True)
        sheet = text.scan_delimited(copy, name)
        fault = partial(delimited_fault, copy, sheet.separator, sheet.above)
    with reading(name, {name: fault}):
        piece = piece_of(name, sheet.rows, sheet.header)
    if opening.blank_rows and fault:
        piece = replace(piece, gaps=text.empty_lines(copy, sheet))
    return replace(piece, above=sheet.above, typed=False, separator=sheet.separator, fault=fault)


def _unpacked(path: Path, name: str, copy: Path) -> Path:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":  # pandas' users name it so where only the pages are packed
            return path
    try:
        with gzip.open(path) as packed, copy.open("wb") as out:
            shutil.copyfileobj(packed, out, text.CHUNK)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{name} is damaged or cut short ({error}). Export it again.") from None
    return copy


def _scan_json(path: Path) -> pl.LazyFrame:
    """One 1.0 makes floats of a whole column, so one that floats cannot hold is read as text."""
    rows = pl.scan_ndjson(path, infer_schema_length=None)
    schema = rows.collect_schema()
    floats = [pl.nth(at) for at, dtype in enumerate(schema.dtypes()) if dtype.is_float()]
    sizes = rows.select(cell.abs().max() for cell in floats).collect(engine="streaming")
    huge = {each.name: pl.String for each in sizes if (each.item() or 0) >= MOST_EXACT}
    return pl.scan_ndjson(path, schema={**schema, **huge})


def with_folder_columns(piece: Piece, path: PurePath) -> Piece:
    """Spark and its kin move a column into the names of folders, as in day=2025-04-25/.

    Polars' hive_partitioning reads only Parquet and IPC, and would type the names by its own rules.
    """
    own = piece.frame.collect_schema()
    added = {
        name: pl.lit(None if value == NO_PARTITION else value, pl.String)
        for name, value in _folder_cells(path.parent).items()
        if name not in own
    }
    return replace(piece, frame=piece.frame.with_columns(**added))


def _folder_cells(folder: PurePath) -> dict[str, str]:
    pairs = (part.split("=", 1) for part in folder.parts if "=" in part)
    return {unquote(name): unquote(value) for name, value in pairs}
