"""What a file's name says that it holds, and which files of a folder make up its table."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, TypeVar

from nextbest.errors import InputError, listing

DELIMITED = {".csv", ".tsv", ".txt", ".psv", ".tab"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
PARQUET = {".parquet", ".pq", ".parq"}
WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
# The files of Stata, SPSS and SAS, each with the function of pyreadstat that reads it.
STATISTICAL = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
READABLE = DELIMITED | JSON_LINES | PARQUET | WORKBOOKS | STATISTICAL.keys()
PACKINGS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FOREIGN = {
    ".duckdb": "a DuckDB database",
    ".orc": "an ORC file",
    ".avro": "an Avro file",
    **dict.fromkeys([".rds", ".rda", ".rdata"], "an R data file"),
    **dict.fromkeys([".feather", ".arrow"], "an Arrow file"),
    **dict.fromkeys([".pkl", ".pickle"], "a pickle"),
    **dict.fromkeys([".zip", ".tar", ".tgz", ".zst", ".7z", ".lz4", ".snappy"], "an archive"),
}
PARQUET_START = b"PAR1"

DELTA_LOG = "_delta_log"
# Formats whose data files also hold old or uncommitted rows. Each is known by a subfolder of the
# table's own, and by a pattern for the names in it.
VERSIONED = {
    "a Delta table": (DELTA_LOG, "*"),
    "a Hudi table": (".hoodie", "*"),
    "an Iceberg table": ("metadata", "[v0-9]*.metadata.json*"),
    "a Paimon table": ("schema", "schema-0"),
    "the output of a Spark stream": ("_spark_metadata", "*"),
}
# Patterns for the lower-case names of files and folders that hold no rows.
BOOKKEEPING = (
    *(".*", "~$*", "thumbs.db", "desktop.ini", "__macosx", "__pycache__", "*_$folder$"),
    *("_success*", "_metadata", "_common_metadata", "_started_*", "_committed*", "manifest"),
    *("*.crc", "*.md5", "*.sha256", "*.csv.metadata", "readme", "readme.*", "licen[cs]e"),
    *("licen[cs]e.*", "*.md", "*.pdf", "*.docx", "*.png", "*.jpg", "*.svg", "*.py", "*.ipynb"),
    *("*.toml", "*.yaml", "*.yml", "*.html", "*.do", "*.sps", "*.sas", "*.sas7bcat"),
    *("*.sql", "*.sh", "*.r", "*.rmd", "*.log", "makefile"),
)

P = TypeVar("P", bound=PurePath)


def unpacked_name(path: PurePath) -> PurePath:
    """Return a path without the ending of any compression."""
    return path.with_suffix("") if path.suffix.lower() in PACKINGS else path


def format_of(path: PurePath) -> str:
    """The ending of a file that is to be written, plain or with gzip."""
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def content_of(path: PurePath) -> str:
    """The ending that tells the format, such as ".csv" for a.CSV.bz2."""
    return unpacked_name(path).suffix.lower()


def is_bookkeeping(path: PurePath) -> bool:
    """`path` starts below the folder that was named. A folder such as kind=a.pdf is a column."""
    names = [part.lower() for part in path.parts if "=" not in part or part.startswith(".")]
    # A table may be called license.csv, or lie in a folder called manifest.
    is_table = content_of(path) in READABLE and content_of(path) != ".txt"
    patterns = [each for each in BOOKKEEPING if not (is_table and each[0].isalpha())]
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def table_files(place: str, files: Iterable[P], is_part: Callable[[P], bool]) -> list[P]:
    """From all the files below a folder, as paths within it.

    Hive and Trino give their files no ending, so `is_part` says whether such a one is Parquet.
    """
    files = sorted(file for file in files if not is_bookkeeping(file))

    def is_readable(file: P) -> bool:
        # Spark and Hive pass over such names, and keep an unfinished write under _temporary.
        if any(part.startswith("_") and "=" not in part for part in file.parts):
            return False
        return content_of(file) in READABLE or (content_of(file) not in FOREIGN and is_part(file))

    if others := [file for file in files if not is_readable(file)]:
        ending = next((file.suffix for file in files if file not in others), ".parquet")
        raise InputError(
            f"{place} holds {listing(others, 5)}, which nextbest cannot take for part of the "
            "table, and will not leave out unasked. Move such files away, or name the ones to "
            f"read, as in '{place.rstrip('/')}/**/*{ending}'."
        )
    return files


def check_one_copy(place: str, files: Sequence[PurePath]) -> None:
    """Refuse a file beside its compressed or converted copy, and files that may repeat rows."""
    firsts: dict[PurePath, PurePath] = {}
    for file in files:
        if file.name.startswith("ducklake-"):
            raise versioned(place, "a DuckLake table")
        if "_temporary" in file.parts:
            raise InputError(
                f'{place} holds "{file}", which is part of an unfinished write. Wait for the '
                "program that writes it, or remove _temporary."
            )
        stem = unpacked_name(file)
        stem = stem.with_suffix("") if content_of(file) in READABLE else stem
        if (first := firsts.setdefault(stem, file)) != file:
            raise InputError(
                f'{place} holds both "{first}" and "{file}", which look like the same rows twice. '
                "Move one away, or rename it if they differ."
            )


def check_unversioned(place: str, names_in: Callable[[str], Sequence[str]]) -> None:
    """`names_in` lists a subfolder of the folder at `place`, and gives nothing if it is absent."""
    for kind, (subfolder, pattern) in VERSIONED.items():
        if any(fnmatchcase(name, pattern) for name in names_in(subfolder)):
            raise versioned(place, kind)


def versioned(place: str, kind: str) -> InputError:
    way_out = "Export its current rows as Parquet, or pass them as a frame"
    return InputError(
        f"{place} is {kind}, whose files also hold rows that were removed or never committed. "
        f"{'Name that folder itself' if 'Delta' in kind else way_out}."
    )


def unmatched_folder(pattern: str, folder: object) -> InputError:
    return InputError(
        f"{pattern} matches the folder {folder}, but not the files in it. Name folders without a "
        "pattern, or write one that matches only files, as in 'logs/**/*.parquet'."
    )
