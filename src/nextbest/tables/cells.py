"""Read one raw row, as logs/survey.py reads a table, without the cost of a frame."""

import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from nextbest.errors import InputError
from nextbest.tables import spellings
from nextbest.tables.layout import Kind
from nextbest.tables.limits import MOST_COLUMNS, MOST_NESTING
from nextbest.tables.table import fold

PLAIN = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
NEEDED = {
    "number": "a number",
    "boolean": "true or false",
    "date": "a date, such as 2025-04-25",
    "label": "a label",
    "list": "a list of labels",
    "map": "a map from id to score",
}


class CellReader:
    """Gives a float (NaN if missing), a label ("" if missing), a list or a dict for each column."""

    def __init__(self, kinds: Mapping[str, Kind], spelled: Mapping[str, str]) -> None:
        self._kinds = kinds
        self._folded = {name: fold(name) for name in kinds}
        nested: dict[str, Callable[[Any], Any]] = {"label": _label, "list": _list, "map": _map}
        self._readers = {
            name: nested.get(kind)
            or partial(_date if kind == "date" else _number, spelled.get(name))
            for name, kind in kinds.items()
        }

    def read(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A column that the row lacks is a missing value."""
        if not hasattr(row, "keys"):
            raise InputError(
                f"A row maps column names to values; it is not a {type(row).__name__}."
            )
        cells, flat = {}, None
        for name, read in self._readers.items():
            if name in row:
                value = row[name]
            else:
                flat = flattened(row) if flat is None else flat
                value = flat.get(self._folded[name])
            try:
                cells[name] = read(value)
            except (TypeError, ValueError, OverflowError):
                needed = NEEDED[self._kinds[name]]
                raise InputError(f'"{name}" is {value!r:.80}, but it must be {needed}.') from None
        return cells


def flattened(row: Mapping[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Every value, structs' fields and vectors' places included, by its folded name."""
    flat = {}
    for key, value in row.items():
        name = prefix + fold(str(key))
        flat[name] = value
        if isinstance(value, list | tuple | np.ndarray) and len(value) <= MOST_COLUMNS:
            flat |= {f"{name}.{place}": item for place, item in enumerate(value)}
        elif isinstance(value, dict) and depth < MOST_NESTING:
            flat |= flattened(value, name + ".", depth + 1)
    return flat


def _absent(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in spellings.NO_VALUE
    return value is None or type(value).__name__ in ("NAType", "NaTType") or value != value


def _number(spelling: str | None, value: Any) -> float:
    if isinstance(value, float | int):
        return float(value)
    if _absent(value):
        return math.nan
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if not isinstance(value, str):
        return float(value)
    if spelling in (None, "plain") and PLAIN.fullmatch(value):
        return float(value)  # as clients that read a CSV send it; the general way is slower
    if (truth := spellings.TRUTHS.get(value.strip().lower())) is not None:
        return truth
    return _spelled(value, [spelling or "plain", "plain", "1,234.5"])


def _date(spelling: str | None, value: Any) -> float:
    if _absent(value):
        return math.nan
    if not isinstance(value, date):
        text = str(value).strip()
        try:
            value = datetime.fromisoformat(text)
        except ValueError:
            return _spelled(text, [spelling or "%Y/%m/%d"])
    if not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return float(value.replace(tzinfo=value.tzinfo or UTC).timestamp() / 86_400)


def _spelled(text: str, ways: list[str]) -> float:
    for way in ways:
        if (value := pl.select(spellings.spelled(pl.lit(text), way)).item()) is not None:
            return float(value)
    raise ValueError(text)


def _label(value: Any) -> str:
    if isinstance(value, list | dict | tuple | set):
        raise TypeError(value)
    return spellings.label_of(value) if isinstance(value, str) or not _absent(value) else ""


def _list(value: Any) -> list[str]:
    if isinstance(value, dict):
        raise TypeError(value)
    if isinstance(value, str):
        return spellings.items_of(value)
    items = value if hasattr(value, "__iter__") else [value]
    return [text for item in items if (text := _label(item))]


def _map(value: Any) -> dict[str, float]:
    if not hasattr(value, "__iter__") and _absent(value):
        return {}
    if isinstance(value, dict):
        pairs: Any = value.items()
    else:
        entries = (entry.values() if isinstance(entry, dict) else entry for entry in value)
        pairs = (sorted(entry, key=lambda part: not isinstance(part, str)) for entry in entries)
    return {_label(key): _number(None, score) for key, score in pairs if score is not None}
