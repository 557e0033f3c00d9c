"""Match labels that spell one value in different ways, such as 2.5 and 2.50."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from decimal import Context, Decimal
from functools import cached_property

import polars as pl

from nextbest.data import spellings
from nextbest.data.table import PREVIEW_ROWS, Table

# No leading zeros: 007 is a code, and not the number 7.
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d*|(?=\.\d))(\.\d+)?([eE][+-]?\d{1,3})?", re.ASCII)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d|\d\d:\d\d")
_SPAN = re.compile(r"-?P(T|\d+D)|-?\d+ day")


def meaning(label: str) -> Hashable | None:
    """Return the number, truth, time or word that a label spells, if it has other spellings."""
    if _NUMBER.fullmatch(label):
        return Decimal(label)
    if not label.isascii():  # macOS writes an accent apart from its letter
        return unicodedata.normalize("NFC", label)
    if label.lower() in ("true", "false"):
        return label.lower()
    if _SPAN.match(label):
        with suppress(ValueError):
            return timedelta(seconds=spellings.parse_duration(label))
    if _MOMENT.match(label):
        with suppress(ValueError):
            moment = datetime.fromisoformat(label)
            return moment.replace(tzinfo=moment.tzinfo or UTC)
        with suppress(ValueError):
            return time.fromisoformat(label)
    return None


def loose_forms(label: str) -> list[str]:
    """Return the keys that a label shares with its other spellings, the strictest first."""
    sense = meaning(label)
    if isinstance(sense, Decimal):
        sense = sense.normalize(Context(prec=len(label))) or 0
    elif isinstance(sense, datetime):
        sense = f"1970 + {sense - datetime(1970, 1, 1, tzinfo=UTC)}"
    return [*([] if sense is None else [f"\0{sense}"]), caseless(label)]  # no label holds \0


def caseless(label: str) -> str:
    """Return a label in lower case, with one plain space for each run of white space."""
    return " ".join(unicodedata.normalize("NFC", label.casefold()).split())


def by_loose_form(labels: Iterable[str]) -> dict[str, str]:
    """Map each loose form to its label. Labels that differ only in case get no caseless key."""
    meant: dict[str, str] = {}
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for label in labels:
        *senses, letters = loose_forms(label)
        alike[letters].append(label)
        for sense in senses:
            meant.setdefault(sense, label)
    return meant | {letters: own[0] for letters, own in alike.items() if len(own) == 1}


class KnownLabels:
    """Finds 2.5 among labels that a CSV spelled as 2.50.

    A label's own text comes first, so the versions 1.1 and 1.10 stay apart where both are known.
    """

    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = dict.fromkeys(labels)

    @cached_property
    def _by_meaning(self) -> dict[Hashable | None, str]:
        found = {meaning(label): label for label in reversed(self._labels)}
        found.pop(None, None)
        return found

    def spelling(self, text: str) -> str:
        """Return the known label that a text spells, or else the text itself."""
        if text in self._labels or not self._by_meaning:
            return text
        return self._by_meaning.get(meaning(text), text)

    def respelled(self, texts: pl.Series) -> pl.Series:
        if not self._by_meaning:
            return texts
        distinct = texts.drop_nulls().unique()
        changes = {text: known for text in distinct if (known := self.spelling(text)) != text}
        return texts.replace(changes) if changes else texts

    def read(self, text: pl.Expr) -> pl.Expr:
        if not self._by_meaning:
            return text
        return text.map_batches(self.respelled, pl.String, is_elementwise=True)


def labels_in(table: Table, name: str) -> pl.Expr:
    """Read a column as labels. What one file spells 2.50 and another 2.5 is one label."""
    text = spellings.label(pl.col(name))
    if len(table.pieces) == 1 or table.schema[name] != pl.String:
        return text
    preview = table.collect(table.frame.select(text).head(PREVIEW_ROWS)).to_series().drop_nulls()
    if all(label.isdigit() or meaning(label) is None for label in preview.unique()):
        return text
    pairs = table.frame.select(table.piece_number.alias("@key"), text).drop_nulls().unique()
    by_meaning: defaultdict[Hashable, list[tuple[int, str]]] = defaultdict(list)
    for piece, label in table.collect(pairs).sort(pl.all()).iter_rows():
        by_meaning[meaning(label)].append((piece, label))
    changes = {
        label: uses[0][1]
        for sense, uses in by_meaning.items()
        if sense is not None and len(dict(uses)) == len(uses)  # no file tells them apart
        for _, label in uses
        if label != uses[0][1]
    }
    return text.replace(changes) if changes else text
