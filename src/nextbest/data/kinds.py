"""The kinds of column that a feature can be. Each is one entry in KINDS.

An entry says how a column of its kind is recognised, read, held in a `Log`, encoded and shown.
Other code asks the entry, so a new kind is a subclass here, with its name in `Kind` and KINDS. If
none of the encoder's blocks suits it, it also needs one in features/encoder.py.
"""

import json
import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import polars as pl

from nextbest.data import spellings
from nextbest.data.labels import labels_in
from nextbest.data.table import Table
from nextbest.errors import InputError

Kind = Literal["number", "boolean", "label", "date", "list", "map", "text"]  # as runs store it
Encoding = Literal["numbers", "date", "bag", "words", "labels"]  # the encoder's blocks

MAP = pl.List(pl.Struct({"key": pl.String, "value": pl.Float64}))
JSON_LABEL = ["string", "number", "boolean"]
# What lies between spaces and the punctuation of any script. Python's \w would part a word at each
# vowel sign of Hindi, and this pattern means the same to Polars.
WORD = re.compile(
    r"[^\x00-/:-@\x5b-`{-\xbf\u0589\u060c\u061b\u061f\u06d4\u0964\u0965\u0f0b-\u0f0d"
    r"\u1361-\u1368\u2000-\u200b\u200e-\u2bff\u3000-\u3003\u3008-\u3011\U0001f000-\U0001faff]+"
)
# Among its first cells, free text has this many words on average, and more different wordings.
PREVIEW_CELLS, FEWEST_WORDS, MOST_WORDINGS = 2_000, 3, 64


class ColumnKind(ABC):
    noun: ClassVar[str]  # in messages: a cell "must be ..."
    dtype: ClassVar[pl.DataType]  # of a column in a `Log`
    encoding: ClassVar[Encoding]
    json_schema: ClassVar[dict[str, Any]]  # of a request's value, in the OpenAPI document
    flag: ClassVar[str | None] = None  # the field of `Columns` that declares columns of this kind

    @property
    def is_numeric(self) -> bool:
        """Whether a cell is held as one float. Every other kind holds labels."""
        return self.dtype == pl.Float64

    @property
    def is_quantity(self) -> bool:
        """Whether cells are compared by size. Dates are not, since new ones are always later."""
        return self.encoding == "numbers"

    @property
    def is_categorical(self) -> bool:
        """Whether a cell holds one label."""
        return self.dtype == pl.String

    @property
    def is_nested(self) -> bool:
        """Whether a cell holds any number of labels."""
        return self.dtype.is_nested()

    @property
    def is_scored(self) -> bool:
        """Whether each of a cell's labels comes with a number."""
        return self.dtype == MAP

    @abstractmethod
    def read(self, table: Table, name: str, declared: bool) -> pl.Expr | None:
        """Return a column as `dtype`, or None if it is not of this kind.

        `declared` says that a flag, a role or a policy asks for this kind. Text that may spell
        numbers or dates has been through survey.py first, and comes here only if it does not.
        """

    @abstractmethod
    def parse(self, spelling: str | None, value: Any) -> Any:
        """Read one value of a request as `read` would, without Polars.

        A value of another kind raises TypeError or ValueError.
        """

    def refusal(self, name: str, value: Any) -> InputError:
        """Return the error for a value that `parse` cannot read."""
        return InputError(f'"{name}" is {value!r:.80}, but it must be {self.noun}.')

    def series(self, name: str, cells: Iterable[Any]) -> pl.Series:
        """Make a column of parsed cells."""
        return pl.Series(name, list(cells), self.dtype)

    def native(self, cell: pl.Expr) -> pl.Expr:
        """Convert a `Log`'s column to the type that a user's own frame would have."""
        return cell

    def to_json(self, cell: Any) -> Any:
        """Convert a filled cell, parsed or from a `Log`, to the value that a reason shows."""
        return cell

    def stratum(self, cell: pl.Expr) -> pl.Expr:
        """Return one number or label for each cell, by which rows can be put into groups."""
        return cell


class Number(ColumnKind):
    """A blank is null in a column, and NaN in a parsed cell. Durations are in seconds."""

    noun = "a number"
    dtype = pl.Float64()
    encoding: ClassVar[Encoding] = "numbers"
    json_schema: ClassVar[dict[str, Any]] = {"type": ["number", "null"]}

    def read(self, table: Table, name: str, declared: bool) -> pl.Expr | None:
        cell, dtype = pl.col(name), table.schema[name]
        if declared and (codes := _value_codes(table, name)):
            return cell.cast(pl.String).replace_strict(codes, default=None)
        if dtype == pl.Duration:
            return cell.dt.total_microseconds() / 1e6
        if dtype == pl.Time:
            return cell.cast(pl.Int64) / 1e9
        return cell.cast(pl.Float64).fill_nan(None) if dtype.is_numeric() else None

    parse = staticmethod(spellings.parse_number)

    def to_json(self, cell: Any) -> Any:
        if not isinstance(cell, float):
            return cell
        if not math.isfinite(cell):
            return None
        return int(cell) if cell.is_integer() and abs(cell) < 1e15 else cell


class Boolean(Number):
    """True is held as 1, and false as 0."""

    noun = "true or false"
    json_schema: ClassVar[dict[str, Any]] = {"type": ["boolean", "null"]}

    def read(self, table: Table, name: str, declared: bool) -> pl.Expr | None:
        return pl.col(name).cast(pl.Float64) if table.schema[name] == pl.Boolean else None

    def native(self, cell: pl.Expr) -> pl.Expr:
        return cell.cast(pl.Boolean)

    def to_json(self, cell: Any) -> Any:
        return bool(cell) if cell in (0, 1) else super().to_json(cell)


class Date(ColumnKind):
    """A date or time is held as days since 1970."""

    noun = "a date, such as 2025-04-25"
    dtype = pl.Float64()
    encoding = "date"
    json_schema: ClassVar[dict[str, Any]] = {
        "anyOf": [
            {"type": "string", "format": "date"},
            {"type": "string", "format": "date-time"},
            {"type": "null"},
        ]
    }

    def read(self, table: Table, name: str, declared: bool) -> pl.Expr | None:
        dated = table.schema[name] in (pl.Date, pl.Datetime)
        return spellings.days(pl.col(name)) if dated else None

    parse = staticmethod(spellings.parse_date)

    def native(self, cell: pl.Expr) -> pl.Expr:
        return (cell * spellings.MICROSECONDS_A_DAY).round().cast(pl.Int64).cast(pl.Datetime("us"))

    def to_json(self, cell: Any) -> Any:
        if not math.isfinite(cell):
            return None
        moment = datetime(1970, 1, 1) + timedelta(seconds=round(cell * 86_400))
        return moment.isoformat().removesuffix("T00:00:00")

    def stratum(self, cell: pl.Expr) -> pl.Expr:
        """Return the day of the week."""
        return cell.floor().cast(pl.Int32, strict=False).cast(pl.Date).dt.strftime("%A")


class Label(ColumnKind):
    """One category. A blank is null in a column, and the empty text in a parsed cell."""

    noun = "a label"
    dtype = pl.String()
    encoding = "labels"
    json_schema: ClassVar[dict[str, Any]] = {"type": [*JSON_LABEL, "null"]}
    flag = "categorical"

    def read(self, table: Table, name: str, declared: bool) -> pl.Expr | None:
        dtype = table.schema[name]
        if declared and dtype == pl.Duration:
            return pl.col(name).dt.to_string()
        fits = _is_scalar(dtype) if declared else dtype in (pl.String, pl.Categorical, pl.Enum)
        return labels_in(table, name) if fits else None

    def parse(self, spelling: str | None, value: Any) -> Any:
        return _parse_label(value)

    def stratum(self, cell: pl.Expr) -> pl.Expr:
        return cell.cast(pl.String)


class List(ColumnKind):
    """Any number of labels, such as the ids of the products in a basket."""

    noun = "a list of labels"
    dtype = pl.List(pl.String)
    encoding: ClassVar[Encoding] = "bag"
    json_schema: ClassVar[dict[str, Any]] = {
        "type": ["array", "null"],
        "items": {"type": JSON_LABEL},
    }
    flag = "lists"

    def read(self, table: Table, name: str, declared: bool) -> pl.Expr | None:
        dtype = table.schema[name]
        inner = getattr(dtype, "inner", None)
        fits = (declared and _is_scalar(dtype)) or (inner is not None and not inner.is_nested())
        return spellings.items(pl.col(name), dtype) if fits else None

    def parse(self, spelling: str | None, value: Any) -> Any:
        if isinstance(value, dict):
            raise TypeError(value)
        if isinstance(value, str):
            return spellings.items_of(value)
        items = value if hasattr(value, "__iter__") else [value]
        return [text for item in items if (text := _parse_label(item))]

    def stratum(self, cell: pl.Expr) -> pl.Expr:
        return _first_labels(cell)


class Text(List):
    """Free text, held as its distinct words in small letters, in the order that they first come."""

    noun = "text"
    encoding = "words"
    json_schema: ClassVar[dict[str, Any]] = {"type": ["string", "null"]}
    flag = "text"

    def read(self, table: Table, name: str, declared: bool) -> pl.Expr | None:
        cell, dtype = pl.col(name), table.schema[name]
        if declared and dtype == pl.List(pl.String):
            cell = cell.list.join(" ")
        elif not (_is_scalar(dtype) if declared else dtype == pl.String and _is_prose(table, name)):
            return None
        plain = cell.cast(pl.String).str.normalize("NFKC").str.to_lowercase()
        return plain.str.extract_all(WORD.pattern).list.unique(maintain_order=True)

    def parse(self, spelling: str | None, value: Any) -> Any:
        text = " ".join(value) if isinstance(value, list | tuple) else value
        text = text if isinstance(text, str) else _parse_label(text)
        return list(dict.fromkeys(WORD.findall(unicodedata.normalize("NFKC", text).lower())))

    def native(self, cell: pl.Expr) -> pl.Expr:
        return cell.list.join(" ")

    def to_json(self, cell: Any) -> Any:
        return " ".join(cell)


class Map(ColumnKind):
    """A score for each of any number of labels. A parsed cell is a dict."""

    noun = "a map from id to score"
    dtype = MAP
    encoding = "bag"
    json_schema: ClassVar[dict[str, Any]] = {
        "type": ["object", "null"],
        "additionalProperties": {"type": "number"},
    }

    def read(self, table: Table, name: str, declared: bool) -> pl.Expr | None:
        cell, dtype = pl.col(name), table.schema[name]
        if declared and dtype == pl.Null:
            return pl.lit(None, MAP)
        if declared and dtype == pl.String:
            return cell.map_batches(partial(self._from_json, name), MAP, is_elementwise=True)
        if isinstance(dtype, pl.Map):
            return cell.map.entries().cast(MAP)
        if isinstance(dtype, pl.Struct):
            entries = [
                pl.struct(key=pl.lit(field.name), value=cell.struct[field.name].cast(pl.Float64))
                for field in dtype.fields
            ]
            scored = pl.element().struct["value"].is_not_null()
            return pl.concat_list(entries).list.filter(scored) if entries else pl.lit(None, MAP)
        entry = getattr(dtype, "inner", None)
        if isinstance(entry, pl.Struct) and len(entry.fields) == 2:
            key, value = sorted(entry.fields, key=lambda field: field.dtype != pl.String)
            fields = pl.element().struct
            return cell.list.eval(
                pl.struct(
                    key=spellings.label(fields[key.name]),
                    value=fields[value.name].cast(pl.Float64, strict=False),
                )
            )
        return None

    def parse(self, spelling: str | None, value: Any) -> Any:
        is_single = isinstance(value, str) or not hasattr(value, "__iter__")
        if is_single and spellings.is_blank(value):
            return {}
        value = json.loads(value) if isinstance(value, str) else value
        if isinstance(value, dict):
            pairs: Any = value.items()
        else:
            entries = (entry.values() if isinstance(entry, dict) else entry for entry in value)
            pairs = (sorted(entry, key=lambda part: not isinstance(part, str)) for entry in entries)
        return {
            _parse_label(key): spellings.parse_number(None, score)
            for key, score in pairs
            if score is not None
        }

    def series(self, name: str, cells: Iterable[Any]) -> pl.Series:
        def entries(cell: Any) -> Any:
            is_parsed = isinstance(cell, dict)
            return [{"key": k, "value": v} for k, v in cell.items()] if is_parsed else cell

        return super().series(name, map(entries, cells))

    def to_json(self, cell: Any) -> Any:
        pairs = cell.items() if isinstance(cell, dict) else (entry.values() for entry in cell)
        return {key: KINDS["number"].to_json(score) for key, score in pairs}

    def stratum(self, cell: pl.Expr) -> pl.Expr:
        return _first_labels(cell.list.eval(pl.element().struct["key"]))

    def _from_json(self, name: str, texts: pl.Series) -> pl.Series:
        def parsed(text: str | None) -> Any:
            try:
                return self.parse(None, text)
            except UNREADABLE:
                raise self.refusal(name, text) from None

        return self.series(name, map(parsed, texts))


UNREADABLE = (TypeError, ValueError, OverflowError, RecursionError)  # what `parse` may raise

# A column whose kind nobody declared gets the first of these that reads it.
KINDS: dict[Kind, ColumnKind] = {
    "map": Map(),
    "list": List(),
    "text": Text(),
    "label": Label(),
    "date": Date(),
    "boolean": Boolean(),
    "number": Number(),
}
# The kind that each flag declares. Where two flags name one column, the later one holds.
KIND_FLAGS: dict[str, Kind] = {
    entry.flag: kind for kind, entry in reversed(KINDS.items()) if entry.flag
}


def interchangeable(one: Kind, other: Kind) -> bool:
    """Whether a column that was read as one kind can stand in for the other."""
    return one == other or (KINDS[one].is_quantity and KINDS[other].is_quantity)


def _is_prose(table: Table, name: str) -> bool:
    """Whether cells have several words, and too many wordings for each to be a label."""
    filled = table.frame.select(pl.col(name).str.head(1_000)).filter(pl.col(name) != "")
    cells = table.collect(filled.head(PREVIEW_CELLS)).to_series()
    words = cells.str.count_matches(r"\p{L}\S*").sum()
    return words >= FEWEST_WORDS * len(cells) and cells.n_unique() > MOST_WORDINGS


def _is_scalar(dtype: pl.DataType) -> bool:
    return not dtype.is_nested() and dtype not in (pl.Binary, pl.Object)


def _value_codes(table: Table, name: str) -> dict[str, float]:
    """Return the numbers behind a Stata or SPSS column's labels, if all files agree on them."""
    pairs = {pair for piece in table.pieces for pair in piece.codes.get(name, {}).items()}
    agreed = all(name in piece.codes for piece in table.pieces) and len(dict(pairs)) == len(pairs)
    return dict(pairs) if agreed else {}


def _parse_label(value: Any) -> str:
    if isinstance(value, str):
        return spellings.label_of(value)
    if isinstance(value, list | dict | tuple | set):
        raise TypeError(value)
    if isinstance(value, np.timedelta64):
        value = value.astype("m8[us]").item()
    if isinstance(value, timedelta):
        return f"PT{value.total_seconds():f}S".replace("PT-", "-PT")
    return "" if spellings.is_blank(value) else spellings.label_of(value)


def _first_labels(lists: pl.Expr) -> pl.Expr:
    return lists.list.sort().list.head(3).list.join(", ")
