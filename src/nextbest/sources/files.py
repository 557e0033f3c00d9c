"""A file, a folder, a glob or a Delta table on this machine, as the pieces of a table.

In the files of Stata, SPSS and SAS, every kind of missing value, such as Stata's .a, is missing.
"""

import glob
import lzma
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

import polars as pl

from nextbest import memory
from nextbest.data.layout import MOST_EXACT
from nextbest.data.table import Fault, Piece, reading
from nextbest.errors import InputError, suggestion
from nextbest.files import PathLike
from nextbest.journal.sqlite import is_database, is_side_file
from nextbest.plugins import from_extra
from nextbest.sources.formats import (
    DELTA_LOG,
    FOREIGN,
    JSON_LINES,
    PACKINGS,
    PARQUET,
    PARQUET_START,
    READABLE,
    STATISTICAL,
    WORKBOOKS,
    check_one_copy,
    check_unversioned,
    content_of,
    is_bookkeeping,
    table_files,
    unmatched_folder,
)
from nextbest.sources.pieces import (
    ReadOptions,
    column_of,
    is_path,
    piece_of,
    scheme_of,
    shown,
    spooled,
)
from nextbest.sources.text import (
    CHUNK,
    copy_as_utf8,
    delimited_fault,
    empty_lines,
    is_blank,
    json_fault,
    scan_delimited,
    scan_workbook,
)

NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
WILDCARD = re.compile(r"[*?[]")

# How the display formats of dates and of times start. pyreadstat knows only their plainest forms.
DATES = ("%td", "%-td", "%d", "%-d", "YYMMDD", "DDMMYY", "MMDDYY", "MONYY", "WORDDAT", "WEEKDAT")
MOMENTS = ("%tc", "%-tc", "%tC", "%-tC")


def open_files(source: Any, options: ReadOptions) -> list[Piece] | None:
    if not is_path(source):
        return None
    if scheme_of(source):
        raise InputError(
            f"{shown(source)} is no source that nextbest reads. Name a file, an s3:// path or a "
            "postgresql:// URL; or export the rows as Parquet, or pass them as a frame."
        )
    whole, paths = Path(source).expanduser(), paths_of(source)
    for path in filter(_belongs_to_sqlite, paths):
        raise InputError(
            f"{path} belongs to an SQLite database, which cannot be read as one of several files. "
            "Name the database itself, with --query."
        )
    if not whole.is_file() or options.several:
        _check_unversioned(paths)
        check_one_copy(str(whole), [p.absolute().relative_to(_root(whole)) for p in paths])
    root = options.root or _root(whole)
    return [
        with_folder_columns(open_file(path, str(path), options), path.absolute().relative_to(root))
        for path in paths
    ]


def _belongs_to_sqlite(path: Path) -> bool:
    """Such a file is never opened: that would drop this process's locks on the database."""
    return is_database(path) or is_side_file(path)


def _check_unversioned(paths: list[Path]) -> None:
    for folder in sorted({parent for path in paths for parent in path.absolute().parents}):
        check_unversioned(str(folder), partial(_names_in, folder))


def _names_in(folder: Path, subfolder: str) -> list[str]:
    """With an empty name for the subfolder itself."""
    inner = folder / subfolder
    return ["", *(path.name for path in inner.glob("*"))] if inner.is_dir() else []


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
    """The files that a file, a folder or a glob stands for."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if found := _in_folder(path) if path.is_dir() else _matching(path):
        return found
    if path.is_dir():
        raise InputError(f"{path} holds no CSV, TSV, Parquet, JSON Lines or Excel file.")
    beside = [file.name for file in path.parent.glob("*") if content_of(file) in READABLE]
    raise InputError(f"{shown(path)}: no such file. {suggestion(path.name, beside)}".strip())


def _in_folder(folder: Path) -> list[Path]:
    def is_part(name: Path) -> bool:
        if not (file := folder / name).is_file() or _belongs_to_sqlite(file):
            return False
        return _start_of(file) in (PARQUET_START, b"")

    files = list(_files_below(folder))
    _check_unversioned([folder / "any", *files])
    names = table_files(str(folder), (file.relative_to(folder) for file in files), is_part)
    return [folder / name for name in names]


def _files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Unlike Path.rglob, this follows links, and raises for a folder that it may not list."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder that holds it. Remove the link.")
    for path in folder.iterdir():
        # A folder is passed over only if a table in it would be.
        if is_bookkeeping(PurePath(path.name, "any.csv" if path.is_dir() else "")):
            continue
        if path.is_dir():
            yield from _files_below(path, (*above, real))
        else:
            yield path


def _matching(pattern: Path) -> list[Path]:
    root, fixed = _root(pattern), not WILDCARD.search(pattern.name)
    found = {Path(name) for name in glob.glob(str(pattern), recursive=True)}  # noqa: PTH207
    found = {
        path for path in found if fixed or not is_bookkeeping(path.absolute().relative_to(root))
    }
    for folder in sorted(filter(Path.is_dir, found)):
        if not found.issuperset(_files_below(folder)):
            raise unmatched_folder(str(pattern), folder)
    return sorted(path for path in found if not path.is_dir())


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(PARQUET_START))


def open_file(path: Path, name: str, options: ReadOptions) -> Piece:
    """`name` says where the file came from, and by its ending, what it holds."""
    kind = content_of(PurePath(name))
    if not path.is_file():
        raise InputError(f"{name} is a broken link, or no ordinary file. Mend it or remove it.")
    if kind in FOREIGN:
        raise InputError(
            f"{name}: this is {FOREIGN[kind]}, which nextbest does not read. "
            "Save the table as CSV or Parquet, or pass it as a frame."
        )
    # pandas' users name Parquet .gz where only its pages are packed.
    if PurePath(name).suffix.lower() in PACKINGS and _start_of(path) != PARQUET_START:
        path = _unpacked(path, name, options.scratch.file(kind))
    if kind in STATISTICAL:
        return statistical_piece(path, name, kind, options)
    if kind in PARQUET or (kind not in READABLE and _start_of(path) == PARQUET_START):
        with reading(name):
            return piece_of(name, pl.scan_parquet(path, glob=False))
    fault: Fault | None = None
    if kind in WORKBOOKS:
        sheet = scan_workbook(path, name)
    else:
        copy_as_utf8(path, name, options.encoding, copy := options.scratch.file(".txt"))
        if path.parent == options.scratch.folder:
            path.unlink()
        if is_blank(copy):
            return Piece(name, pl.LazyFrame(), 0, empty=True)
        if kind in JSON_LINES:
            with reading(name, {name: partial(json_fault, copy)}):
                return replace(piece_of(name, _scan_json(copy)), sparse=True)
        sheet = scan_delimited(copy, name)
        fault = partial(delimited_fault, copy, sheet.separator, sheet.above)
    with reading(name, {name: fault}):
        piece = piece_of(name, sheet.rows, sheet.header)
    if options.blank_rows and fault:
        piece = replace(piece, gaps=empty_lines(copy, sheet))
    return replace(piece, above=sheet.above, typed=False, separator=sheet.separator, fault=fault)


def _unpacked(path: Path, name: str, copy: Path) -> Path:
    unpack = PACKINGS[PurePath(name).suffix.lower()]
    try:
        with unpack(path) as packed, copy.open("wb") as out:
            shutil.copyfileobj(packed, out, CHUNK)
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # a fault of the disk rather than of the content
            raise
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


def statistical_piece(path: Path, name: str, kind: str, options: ReadOptions) -> Piece:
    """`kind` is the file's ending."""
    library = from_extra("pyreadstat", "stats", name)
    read = getattr(library, STATISTICAL[kind])
    keywords: dict[str, Any] = {"output_format": "dict"}
    if options.encoding != "utf-8" and kind != ".por":  # otherwise, the file's own is used
        keywords["encoding"] = options.encoding
    try:
        _, about = read(path, metadataonly=True, **keywords)
        rows = spooled(_batches(read, path, about, keywords), options.scratch)
    except (library.ReadstatError, library.PyreadstatError, UnicodeError, OverflowError) as error:
        raise InputError(
            f"{name} cannot be read: {str(error).rstrip('.')}. Save it again, or if its text is "
            "not UTF-8, name the encoding, as in --encoding cp1252."
        ) from None
    return _labelled(piece_of(name, rows), about.variable_value_labels)


def _batches(read: Any, path: Path, about: Any, keywords: dict[str, Any]) -> Iterator[pl.DataFrame]:
    formats = set(filter(None, about.original_variable_types.values()))
    keywords = keywords | {
        "extra_date_formats": [each for each in formats if each.startswith(DATES)],
        "extra_datetime_formats": [each for each in formats if each.startswith(MOMENTS)],
        "row_limit": (size := max(1, memory.BATCH // max(len(about.column_names), 1))),
    }
    singles = [name for name, kind in about.readstat_variable_types.items() if kind == "float"]
    done = 0
    while True:
        cells, _ = read(path, row_offset=done, **keywords)
        batch = pl.DataFrame([column_of(name, column) for name, column in cells.items()])
        if len(batch) or not done:
            numbers = pl.selectors.float()
            batch = batch.with_columns(numbers.fill_nan(None))
            yield batch.with_columns((numbers & pl.selectors.by_name(singles)).cast(pl.Float32))
        done += len(batch)
        if len(batch) < size:
            return


def _labelled(piece: Piece, value_labels: Mapping[str, Mapping[Any, str]]) -> Piece:
    """A column of codes becomes their labels, if each has one of its own.

    Where only some have, as in an income whose top code is "100,000 or more", it stays numbers.
    """
    frame, schema, codes = piece.frame, piece.frame.collect_schema(), {}
    for name, labels in value_labels.items():
        if name not in schema or not schema[name].is_numeric():
            continue
        texts = {float(code): text for code, text in labels.items() if not isinstance(code, str)}
        cell = pl.col(name).cast(pl.Float64)
        held = piece.frame.select(cell.drop_nulls().unique()).collect().to_series()
        own = {texts[code]: code for code in held if texts.get(code, "").strip()}
        if len(own) == len(held) > 0:
            label = cell.replace_strict(list(own.values()), list(own), return_dtype=pl.String)
            frame, codes[name] = frame.with_columns(label.cast(pl.Categorical)), own
    return replace(piece, frame=frame, codes=codes)


def open_delta(source: Any, options: ReadOptions) -> list[Piece] | None:
    if not is_path(source) or not ((folder := Path(source).expanduser()) / DELTA_LOG).is_dir():
        return None
    return [delta_piece(str(folder), options)]


def delta_piece(place: str, options: ReadOptions, storage: dict[str, str] | None = None) -> Piece:
    """Copied once, so that every pass sees one version, whatever is written meanwhile."""
    delta = from_extra("deltalake.exceptions", "delta", place)
    copy = options.scratch.file(".parquet")
    try:
        pl.scan_delta(place, storage_options=storage, credential_provider=None).sink_parquet(copy)
    except (delta.DeltaError, pl.exceptions.PolarsError, OSError) as error:
        cause = str(error).strip().splitlines()[0][:200]
        raise InputError(
            f"{place} cannot be read as a Delta table: {cause}. Check that it was copied whole."
        ) from None
    return piece_of(place, pl.scan_parquet(copy))
