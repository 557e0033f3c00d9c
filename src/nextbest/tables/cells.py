"""Read one raw row, as survey.py reads a table.

Polars is never called here: that is far quicker for one cell, and works in a forked process.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from nextbest.errors import InputError
from nextbest.tables import spellings
from nextbest.tables.kinds import KINDS, UNREADABLE, Kind
from nextbest.tables.limits import MOST_COLUMNS, MOST_NESTING
from nextbest.tables.table import fold

ZONE = re.compile(spellings.ZONE)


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
        self._parsers = {n: partial(KINDS[kind].parse, spelled.get(n)) for n, kind in kinds.items()}

    def read(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A column that the row lacks is a missing value."""
        if not hasattr(row, "keys"):
            raise InputError(
                f"A row maps column names to values; it is not a {type(row).__name__}."
            )
        cells, flat = {}, None
        for name, parse in self._parsers.items():
            if name in row:
                value = row[name]
            else:
                flat = self._flat(row) if flat is None else flat
                value = flat.get(self._keys[name])
            try:
                cells[name] = parse(value)
            except UNREADABLE:
                raise KINDS[self._kinds[name]].refusal(name, value) from None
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
            if not spellings.is_blank(value) and bool(ZONE.search(str(value))) != expected:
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
