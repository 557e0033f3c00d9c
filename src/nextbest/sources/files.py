"""A file, a folder or a glob as a table."""

import glob
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from nextbest.errors import InputError, suggestion
from nextbest.files import PathLike
from nextbest.scratch import Scratch
from nextbest.sources import text
from nextbest.sources.faults import delimited_fault, json_fault
from nextbest.sources.pieces import piece_of, stacked
from nextbest.tables.table import Fault, Piece, Table, reading

DELIMITED = {".csv", ".tsv", ".txt", ".psv", ".tab"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
PARQUET = {".parquet", ".pq"}
WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def open_files(source: Any, encoding: str) -> Table | None:
    if not is_path(source):
        return None
    scratch, root = Scratch(), Path(source).expanduser()
    pieces = [_open_file(path, encoding, scratch) for path in paths_of(source)]
    return stacked(str(source), [_with_folder_columns(each, root) for each in pieces], scratch)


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
            return piece_of(name, pl.scan_parquet(path, glob=False))
    if kind in WORKBOOKS:
        sheet = text.scan_workbook(path)
    else:
        text.copy_as_utf8(path, encoding, copy := scratch.file(".txt"))
        if kind in JSON_LINES:
            with reading(name, {name: partial(json_fault, copy)}):
                return piece_of(name, pl.scan_ndjson(copy, infer_schema_length=None))
        sheet = text.scan_delimited(copy, name)
        fault = partial(delimited_fault, copy, sheet.separator, sheet.above)
    with reading(name, {name: fault}):
        piece = piece_of(name, sheet.rows, sheet.header)
    return replace(piece, above=sheet.above, typed=False, separator=sheet.separator, fault=fault)


def _with_folder_columns(piece: Piece, root: Path) -> Piece:
    """Spark and its kin move a column into the names of folders, as in day=2025-04-25/.

    Polars' hive_partitioning reads only Parquet and IPC, and would type the names by its own rules.
    """
    if not root.is_dir():
        return piece
    folders = Path(piece.name).parent.relative_to(root).parts
    pairs = (unquote(folder).split("=", 1) for folder in folders if "=" in folder)
    own = piece.frame.collect_schema()
    added = {name: pl.lit(value) for name, value in pairs if name not in own}
    return replace(piece, frame=piece.frame.with_columns(**added))
