"""What a file's name says that it holds."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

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


def unpacked_name(path: PurePath) -> PurePath:
    """Without the ending of any compression."""
    return path.with_suffix("") if path.suffix.lower() in PACKINGS else path


def format_of(path: PurePath) -> str:
    """The ending of a file that is to be written, plain or with gzip."""
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def content_of(path: PurePath) -> str:
    """The ending that tells the format, such as ".csv" for a.CSV.bz2."""
    return unpacked_name(path).suffix.lower()
