"""Read one raw row, as survey.py reads a table.

Polars is never called here: that is far quicker for one cell, and works in a forked process.
"""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from typing import Any

import numpy as np

from nextbest.errors import InputError
from nextbest.tables import spellings
from nextbest.tables.layout import Kind
from nextbest.tables.limits import MOST_COLUMNS, MOST_NESTING
from nextbest.tables.table import fold

PLAIN = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
ZONE = re.compile(spellings.ZONE)
CLOCK = re.compile(
    r"(?:^| )(\d\d?):([0-5]?\d)(?::([0-5]\d(?:\.\d+)?))? ?([AP]M)? ?(?:([+-])(\d\d):?(\d\d)?)?$",
    re.ASCII | re.IGNORECASE,
)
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
        folded = Counter(map(fold, kinds))
        # Where x and X are both features, neither stands in for the other.
        self._twins = {name for name in kinds if folded[fold(name)] > 1}
        self._keys = {name: "@" + name if name in self._twins else fold(name) for name in kinds}
        self._zoned = {
            name: spelled.get(name, "").endswith(spellings.ZONED)
            for name, kind in kinds.items()
            if kind == "date"
        }
        spelled = {name: how.removesuffix(spellings.ZONED) for name, how in spelled.items()}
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
                flat = self._flat(row) if flat is None else flat
                value = flat.get(self._keys[name])
            try:
                cells[name] = read(value)
            except (TypeError, ValueError, OverflowError, RecursionError):
                needed = NEEDED[self._kinds[name]]
                raise InputError(f'"{name}" is {value!r:.80}, but it must be {needed}.') from None
        return cells

    def _flat(self, row: Mapping[str, Any]) -> dict[str, Any]:
        exact = flattened(row, str, "@") if self._twins else {}
        return flattened(row) | exact

    def lacks_all(self, row: Mapping[str, Any]) -> bool:
        """Whether a row names none of the features, not even as blank."""
        if not self._kinds or not self._kinds.keys().isdisjoint(row.keys()):
            return False
        flat = self._flat(row)
        return not any(key in flat or key.partition(".")[0] in flat for key in self._keys.values())

    def zone_notes(self, row: Mapping[str, Any]) -> list[str]:
        notes = []
        for name, expected in self._zoned.items():
            value = row[name] if name in row else self._flat(row).get(self._keys[name])
            if not _absent(value) and bool(ZONE.search(str(value))) != expected:
                notes.append(spellings.zone_note(name, not expected))
        return notes


def flattened(
    row: Mapping[str, Any], named: Callable[[str], str] = fold, prefix: str = "", depth: int = 0
) -> dict[str, Any]:
    """Every value, structs' fields and vectors' places included, by its folded name."""
    flat = {}
    for key, value in row.items():
        name = prefix + named(str(key))
        flat[name] = value
        inner = unprinted(value) if isinstance(value, str) else value
        if isinstance(inner, Mapping):
            if depth < MOST_NESTING:
                flat |= flattened(inner, named, name + ".", depth + 1)
        elif _is_sequence(inner) and len(inner) <= MOST_COLUMNS:
            flat |= {f"{name}.{place}": item for place, item in enumerate(inner)}
    return flat


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or len(getattr(value, "shape", ())) == 1


def unprinted(text: str) -> Any:
    """The struct or the vector that text holds: as JSON, as NumPy prints it, or as 0.5|1.5."""
    text = text.strip()
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        if text[0] == "[":
            return re.split(r"[\s,]+", text.strip("[] \n"))
    return text.removeprefix("'").split("|") if "|" in text else text


def _absent(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in spellings.NO_VALUE
    return value is None or type(value).__name__ in ("NAType", "NaTType") or value != value


def _number(spelling: str | None, value: Any) -> float:
    if isinstance(value, float | int):
        return float(value)
    if _absent(value):
        return math.nan
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if isinstance(value, np.datetime64):
        raise TypeError(value)
    if not isinstance(value, str):
        return float(value)
    text = value.strip()
    if spelling in (None, "plain") and PLAIN.fullmatch(text):
        return float(text)
    if (truth := spellings.TRUTHS.get(text.lower())) is not None:
        return truth
    for way in (spelling, *NUMBERS):
        if way in NUMBERS:
            with suppress(ValueError):
                return NUMBERS[way](text)
    raise ValueError(text)


def _plain(text: str) -> float:
    if "_" in text or not text.isascii():  # Python alone takes these
        raise ValueError(text)
    return float(text)


def _dressed(spelling: str, text: str) -> float:
    group, whole = spellings.grouping(spelling)
    bare = re.sub(spellings.ORNAMENT, "", unicodedata.normalize("NFKC", text))
    bare = re.sub(spellings.IN_ACCOUNTS, r"-\1\2", bare.replace("\u2212", "-"))
    if not re.match(whole, bare):
        raise ValueError(text)
    return _plain(re.sub(group, "", bare).replace(",", ".")) / (100 if text.endswith("%") else 1)


def _clock(text: str) -> float:
    """Seconds since midnight, as the clock stands."""
    if not (found := CLOCK.fullmatch(text)) or int(found[1]) > (12 if found[4] else 23):
        raise ValueError(text)
    hour, minute, second, half = found.groups("0")[:4]
    hours_in = int(hour) % 12 + 12 * (half.upper() == "PM") if found[4] else int(hour)
    return 3600 * hours_in + 60 * int(minute) + float(second)


def _in_utc(clock: re.Match[str]) -> float:
    sign, hours, minutes = clock.groups("0")[4:]
    offset = (3600 * int(hours) + 60 * int(minutes)) * (-1 if sign == "-" else 1)
    return _clock(clock[0].strip()) - offset


def _duration(text: str) -> float:
    for pattern in spellings.DURATIONS:
        if (found := re.match(pattern, text)) and any(found.groups()[1:]):
            parts = zip(found.groups("0")[1:], spellings.SECONDS_IN, strict=True)
            return sum(float(part) * unit for part, unit in parts) * (-1 if found[1] else 1)
    raise ValueError(text)


# The spellings of numbers, by their names in spellings.py.
NUMBERS: dict[str | None, Callable[[str], float]] = {
    "plain": _plain,
    **{marks: partial(_dressed, marks) for marks in spellings.MARKS},
    "12:30": _clock,
    "duration": _duration,
}


def _date(spelling: str | None, value: Any) -> float:
    if _absent(value):
        return math.nan
    if isinstance(value, date):
        return _days(value if isinstance(value, datetime) else datetime.combine(value, time()))
    text = str(value).strip()
    if spelling not in (None, spellings.ISO) and (own := _day(text, str(spelling))) is not None:
        return own
    with suppress(ValueError):
        return _days(datetime.fromisoformat(text))
    # As in a table, any other spelling will do, unless it could be read two ways.
    (found,) = {_day(text, way) for way in (*spellings.DAYS, *spellings.BARE_DAYS)} - {None}
    return float(found or 0)


def _day(text: str, spelling: str) -> float | None:
    with suppress(ValueError):
        if spelling == "spreadsheet days":
            low, high = spellings.SPREADSHEET_DAYS
            return float(text) - spellings.SPREADSHEET_1970 if low <= float(text) <= high else None
        if re.search("%[HIT]", spelling):
            return _days(datetime.strptime(text, spelling.replace("%T", "%H:%M:%S")))
        for pattern, tidied in spellings.DATE_TIDYING:
            text = re.sub(pattern, re.sub(r"\$\{(\d)\}", r"\\g<\1>", tidied), text, count=1)
        clock = CLOCK.search(text)
        day = datetime.strptime(text[: clock.start()] if clock else text, spelling)
        if spelling != "%Y%m%d" or len(text.split()[0]) == 8:
            return _days(day + timedelta(seconds=_in_utc(clock) if clock else 0))
    return None


def _days(moment: datetime) -> float:
    return float(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400)


def _label(value: Any) -> str:
    if isinstance(value, str):
        return spellings.label_of(value)
    if isinstance(value, list | dict | tuple | set):
        raise TypeError(value)
    if isinstance(value, np.timedelta64):
        value = value.astype("m8[us]").item()
    if isinstance(value, timedelta):
        return f"PT{value.total_seconds():f}S".replace("PT-", "-PT")
    return "" if _absent(value) else spellings.label_of(value)


def _list(value: Any) -> list[str]:
    if isinstance(value, dict):
        raise TypeError(value)
    if isinstance(value, str):
        return spellings.items_of(value)
    items = value if hasattr(value, "__iter__") else [value]
    return [text for item in items if (text := _label(item))]


def _map(value: Any) -> dict[str, float]:
    if (isinstance(value, str) or not hasattr(value, "__iter__")) and _absent(value):
        return {}
    value = json.loads(value) if isinstance(value, str) else value
    if isinstance(value, dict):
        pairs: Any = value.items()
    else:
        entries = (entry.values() if isinstance(entry, dict) else entry for entry in value)
        pairs = (sorted(entry, key=lambda part: not isinstance(part, str)) for entry in entries)
    return {_label(key): _number(None, score) for key, score in pairs if score is not None}
