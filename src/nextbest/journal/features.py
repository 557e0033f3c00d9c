"""Typed columns for features and metrics, from JSON objects whose keys and types come and go.

A journal cannot be corrected as a file can, so no request may make it unreadable: a value that does
not fit its column is missing, and a warning says so.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import polars as pl

from nextbest.data.features import unprinted
from nextbest.data.kinds import KINDS, MAP, Kind
from nextbest.data.layout import MOST_CELL_BYTES, MOST_COLUMNS, RESERVED
from nextbest.data.roles import MAP_FIELDS
from nextbest.data.spellings import items_of, label_of
from nextbest.data.survey import MOSTLY
from nextbest.data.table import fold
from nextbest.errors import counted, listing
from nextbest.journal.format import parsed

Cells = dict[int, Any]  # one feature's values, by their rows' places in a batch
Rows = Sequence[Mapping[str, Any]]

NUMBERS = {"bool", "int", "float"}
SCALARS = NUMBERS | {"str"}
TEXTS = pl.List(pl.String)
HUGE = 2**63
MOST_FEATURES = MOST_COLUMNS - 20  # leaves room for the roles
# Each column has a fixed cost, so past this many, a key that no policy reads must be sent often.
MOST_RARE, OFTEN = 200, 20

MOST_METRICS = 50  # of a decision, and of a log; each is a column that the verdict judges


@dataclass(frozen=True)
class Form:
    """How a column is held, and which sorts of JSON value fit it."""

    dtype: Any
    fits: set[str]
    convert: Callable[[Any], Any] | None = None


def _entries(value: Any) -> list[dict[str, Any]]:
    pairs = value.items() if isinstance(value, dict) else filter(None, map(_pair, value))
    return [
        {"key": label_of(key), "value": float(score)}
        for key, score in pairs
        if _sort(score) in NUMBERS
    ]


def _beside_text(value: Any) -> str:
    """A value as text. 1.234 becomes "1.2340", so that its dot cannot be read as thousands."""
    text = value if isinstance(value, str) else label_of(value)
    return text + "0" * (type(value) is float and text[-4:-3] == "." and "e" not in text)


FORMS = {
    "blank": Form(pl.Null, set()),
    "boolean": Form(pl.Boolean, {"bool"}),
    "integer": Form(pl.Int64, {"int"}),
    "number": Form(pl.Float64, NUMBERS, float),
    "text": Form(pl.String, SCALARS, lambda v: v if isinstance(v, str) else label_of(v)),
    "spelled": Form(pl.String, SCALARS, _beside_text),
    "list": Form(TEXTS, SCALARS | {"list", "empty"}, items_of),
    "map": Form(MAP, {"dict", "pairs", "empty"}, _entries),
}


@dataclass
class SeenFeature:
    name: str
    sorts: Counter[str] = field(default_factory=Counter)

    def share(self, *sorts: str) -> float:
        """The share of its values that have these types, not counting empty lists."""
        telling = self.sorts.total() - self.sorts["empty"]
        return sum(self.sorts[sort] for sort in sorts) / max(telling, 1)


class FeatureTypes:
    """Infers a column for each key. Pass every row to `count`, then each batch to `columns`.

    A struct becomes its fields, and a vector its places. Names match as they do in serving:
    whatever their case, unless a policy or a request has both.
    """

    def __init__(self, known: Mapping[str, Kind]) -> None:
        """`known` are the features of the policies that were served."""
        self.features: dict[str, SeenFeature] = {}
        self._twins: set[str] = set()  # names that differ only in case from another feature's
        for name in known:
            if fold(name) in self.features:
                self._twins.add(name)
            self.features[self._key(name)] = SeenFeature(name)
        self._known = {self._key(name): kind for name, kind in known.items()}
        self._structs = {fold(name).rpartition(".")[0] for name in known} - {"", *self._known}
        self._vectors = {key for key in self._structs if f"{key}.0" in self._known}
        self._maps = {key for key, kind in self._known.items() if KINDS[kind].is_scored}
        self._fields: defaultdict[str, set[str]] = defaultdict(set)
        self._truncated = False

    def count(self, rows: Rows) -> None:
        leaves = list(_leaves(dict(enumerate(rows)), self._becomes_map, self._count_and_expand))
        self._find_twins(leaves)
        for name, cells in leaves:
            self.features.setdefault(self._key(name), SeenFeature(name)).sorts.update(_sorts(cells))
        within = tuple(key + "." for key in self._maps)
        kept = [key for key in self.features if key in self._known or not key.startswith(within)]
        if len(kept) > MOST_FEATURES:
            kept.sort(key=lambda key: (key not in self._known, -self.features[key].sorts.total()))
            self._truncated = True
        self.features = {key: self.features[key] for key in kept[:MOST_FEATURES]}

    def _key(self, name: str) -> str:
        return f"{fold(name)} {name}" if name in self._twins else fold(name)

    def _find_twins(self, leaves: list[tuple[str, Cells]]) -> None:
        firsts: dict[str, tuple[str, Cells]] = {}
        for name, cells in leaves:
            first, others = firsts.setdefault(key := self._key(name), (name, cells))
            if first != name and not others.keys().isdisjoint(cells):
                kept = self.features.setdefault(key, SeenFeature(first))
                self._twins.add(twin := first if name == kept.name else name)
                # Until now it may have been counted with the other.
                self.features[self._key(twin)] = SeenFeature(twin, kept.sorts.copy())

    def _count_and_expand(self, key: str, cells: Cells) -> Cells:
        """Note whether the key holds vectors, which are lists of floats, and then expand it."""
        if key not in self._vectors and key not in self._known:
            lists = [cell for cell in cells.values() if type(cell) is list and cell]
            if lists and 2 * sum(float in map(type, cell) for cell in lists) >= len(lists):
                self._vectors.add(key)
        return self._expanded(key, cells)

    def _expanded(self, key: str, cells: Cells) -> Cells:
        """Turn vectors into structs, and parse JSON text where a served policy would."""
        if key in self._structs or (key in self._known and KINDS[self._known[key]].is_scored):
            cells = {at: unprinted(c) if type(c) is str else c for at, c in cells.items()}
        return {at: _places(c) for at, c in cells.items()} if key in self._vectors else cells

    def _becomes_map(self, key: str, structs: Cells) -> bool:
        """As in a file, a struct with very many fields, all numbers, is a map from id to score."""
        if key not in self._maps | self._vectors and len(fields := self._fields[key]) <= MAP_FIELDS:
            fields.update(chain.from_iterable(structs.values()))
            values = chain.from_iterable(struct.values() for struct in structs.values())
            if (
                len(fields) > MAP_FIELDS
                and all(value is None or _sort(value) in NUMBERS for value in values)
                and not any(known.startswith(key + ".") for known in self._known)
            ):
                self._maps.add(key)
        return key in self._maps

    def forms(self) -> dict[str, Form]:
        """The form of each feature that can be a column."""
        rare = self._too_rare()
        chosen = {key: self._form(key, f) for key, f in self.features.items() if key not in rare}
        return {key: FORMS[form] for key, form in chosen.items() if form}

    def _too_rare(self) -> set[str]:
        """The keys that are left out so that reading takes time in proportion to the journal."""
        counts = {
            key: f.sorts.total() for key, f in self.features.items() if key not in self._known
        }
        rare = [key for key, count in counts.items() if count < OFTEN]
        return set(sorted(rare, key=lambda key: -counts[key])[MOST_RARE:])

    def _form(self, key: str, feature: SeenFeature) -> str | None:
        name, sorts, known = feature.name, set(feature.sorts), self._known.get(key)
        special = name in ("", "*") or name[0] == "@" or name[0] + name[-1] == "^$"
        if (special or "\0" in name) and not known:
            return None
        if key in self._maps or feature.share("pairs") >= 0.5:
            return "map"
        if feature.share("dict", "nested") >= 0.5:
            return None
        if known == "list" or feature.share("list") > 1 - MOSTLY or sorts == {"empty"}:
            return "list"
        if known == "number" and "str" in sorts:
            return "spelled"
        if (known and KINDS[known].is_categorical) or known == "text" or "str" in sorts:
            return "text"
        alone = {(): "blank", ("bool",): "boolean", ("int",): "integer"}
        return alone.get(tuple(sorts & NUMBERS), "number")

    def columns(self, rows: Rows, forms: Mapping[str, Form]) -> list[pl.Series]:
        found: defaultdict[str, Cells] = defaultdict(dict)
        for name, cells in _leaves(
            dict(enumerate(rows)), lambda key, _: key in self._maps, self._expanded
        ):
            found[self._key(name)].update(cells)
        return [
            _series(self.features[key], form, found[key], len(rows)) for key, form in forms.items()
        ]

    def warnings(self) -> list[str]:
        forms, rare, found = self.forms(), self._too_rare(), []
        unusable = [
            feature.name
            for key, feature in self.features.items()
            if key not in forms and key not in rare and feature.share("dict") < 0.5
        ]
        if unusable:
            found.append(
                f"{listing(unusable)} cannot be read as features, and are left out. A feature is a "
                "number, text, a list of ids or an object, and its name does not start with @."
            )
        for key, form in forms.items():
            feature = self.features[key]
            if odd := sum(n for sort, n in feature.sorts.items() if sort not in form.fits):
                found.append(
                    f'"{feature.name}" was of another type than usual in '
                    f"{counted(odd, 'decision')}, where it counts as missing."
                )
        if rare:
            found.append(
                f"Left out: {counted(len(rare), 'rare key')}. Of those that fewer than {OFTEN} "
                f"decisions have, only {MOST_RARE} are read."
            )
        if self._truncated:
            found.append(f"Only the {MOST_FEATURES:,} commonest features are read.")
        return found


def _leaves(
    rows: Cells,
    is_map: Callable[[str, Cells], bool],
    expand: Callable[[str, Cells], Cells],
    prefix: str = "",
) -> Iterator[tuple[str, Cells]]:
    """The cells under each name, and then under each of its fields if it is a struct."""
    by_key: defaultdict[str, Cells] = defaultdict(dict)
    for place, row in rows.items():
        for key, value in row.items():
            by_key[key][place] = value
    for key, cells in by_key.items():
        name = prefix + key.strip()
        cells = expand(fold(name), cells)
        yield name, cells
        if dict in set(map(type, cells.values())):
            structs = {place: cell for place, cell in cells.items() if type(cell) is dict}
            if not is_map(fold(name), structs):
                yield from _leaves(structs, is_map, expand, name + ".")


def _places(value: Any) -> Any:
    if type(value) is list and len(value) <= MOST_COLUMNS:
        with suppress(TypeError, ValueError, OverflowError):
            return {str(at): None if item is None else float(item) for at, item in enumerate(value)}
    return value


def _sorts(cells: Cells) -> Counter[str]:
    values = [value for value in cells.values() if value is not None]
    types = Counter(map(type, values))
    if types.keys() == {list} and _is_ready(values, TEXTS):
        return +Counter(empty=values.count([]), list=sum(map(bool, values)))
    if list in types or (int in types and (len(types) > 1 or max(map(abs, values)) >= HUGE)):
        return Counter(map(_sort, values))
    return Counter({kind.__name__: count for kind, count in types.items()})


def _sort(value: Any) -> str:
    """A value's type, told apart further where that decides which column it fits."""
    if type(value) is int and abs(value) >= HUGE:
        return "str"  # only text keeps every digit
    if type(value) is not list:
        return type(value).__name__
    if any(type(item) in (list, dict) for item in value):
        return "pairs" if all(map(_pair, value)) else "nested"
    return "list" if value else "empty"


def _pair(entry: Any) -> tuple[str, Any] | None:
    """An id and its score, from an entry such as {"key": "a", "value": 2}."""
    if type(entry) is not dict or len(entry) != 2:
        return None
    key, score = sorted(entry.values(), key=lambda part: not isinstance(part, str))
    return (key, score) if isinstance(key, str) and _sort(score) in NUMBERS else None


def _series(feature: SeenFeature, form: Form, cells: Cells, rows: int) -> pl.Series:
    values = list(map(cells.get, range(rows)))
    if not feature.sorts.keys() <= form.fits:
        values = [value if _sort(value) in form.fits else None for value in values]
    if form.convert and not _is_ready(values, form.dtype):
        values = [None if value is None else form.convert(value) for value in values]
    series = pl.Series(feature.name, values, form.dtype)
    if form.dtype == pl.String:
        return series.set((series.str.len_bytes() > MOST_CELL_BYTES).fill_null(False), None)
    return series


def _is_ready(values: list[Any], dtype: Any) -> bool:
    """Whether Polars can take the values without conversion, which is usual and much quicker."""
    types = set(map(type, values)) - {type(None)}
    if dtype == TEXTS and types == {list}:
        return set(map(type, chain.from_iterable(filter(None, values)))) <= {str}
    return (dtype, types) in ((pl.String, {str}), (pl.Float64, {float}))


@dataclass
class MetricCells:
    """Sees every batch of stored rows with `count`, and then converts each with `columns`."""

    seen: Counter[str] = field(default_factory=Counter)
    names: dict[str, str] = field(default_factory=dict)  # what the table calls each

    def count(self, batch: pl.DataFrame) -> None:
        self.seen.update(name for each in parsed(batch["metrics"].drop_nulls()) for name in each)

    def settle_names(self, feature_types: FeatureTypes, own: Iterable[str]) -> None:
        """Name each metric's column, with a prefix if another column has its name."""
        taken = {*map(fold, own), *(fold(each.name) for each in feature_types.features.values())}
        for name, _ in self.seen.most_common(MOST_METRICS):
            column = name.replace("\0", "").strip()
            while not column or fold(column) in taken or RESERVED.fullmatch(column):
                column = "metric_" + column
            taken.add(fold(column))
            self.names[name] = column

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        rows = [each or {} for each in parsed(batch["metrics"])] if self.names else []
        return [
            pl.Series(column, [row.get(name) for row in rows], pl.Float64)
            for name, column in self.names.items()
        ]

    def warnings(self) -> list[str]:
        found = [
            f'The metric "{name}" is read as "{column}", since another column has its name.'
            for name, column in self.names.items()
            if name != column
        ]
        if rare := [name for name in self.seen if name not in self.names]:
            found.append(
                f"Only the {MOST_METRICS} commonest metrics are read, not {listing(rare)}."
            )
        return found
