"""Find and read the features that a policy has, in a table or in one row.

Structs and vectors become one column for each field or place, even where a CSV or a database holds
them as text. `CellReader` reads one row by the same rules without Polars, which is far quicker for
a request and works in a forked process.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import polars as pl

from nextbest.data import spellings
from nextbest.data.columns import Columns, flag
from nextbest.data.kinds import KIND_FLAGS, KINDS, UNREADABLE, Kind
from nextbest.data.layout import MOST_COLUMNS, MOST_NESTING, ROW
from nextbest.data.spellings import NO_VALUE, tidy
from nextbest.data.survey import survey
from nextbest.data.table import Table, fold
from nextbest.errors import InputError, counted, listing, suggestion
from nextbest.progress import note

ZONE = re.compile(spellings.ZONE)

PREVIEW_ROWS = 1_000
_NUMBER = r"(-?\d+\.?\d*([eE][+-]?\d+)?|null|nan|NaN|None)"
VECTOR = rf"^\[\s*({_NUMBER}[\s,]*)*\]$"
STRUCT = r'^\{\s*["}]'


class CellReader:
    """Reads one row's features, each as its kind parses it."""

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
        """Return each feature's cell. A column that the row lacks is a missing value."""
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
        """Warn of times that have a zone where the log's had none, or the reverse."""
        notes = []
        for name, expected in self._zoned.items():
            value = row[name] if name in row else self._flat(row).get(self._keys[name])
            if not spellings.is_blank(value) and bool(ZONE.search(str(value))) != expected:
                notes.append(spellings.zone_note(name, not expected))
        return notes


def flattened(
    row: Mapping[str, Any], named: Callable[[str], str] = fold, prefix: str = "", depth: int = 0
) -> dict[str, Any]:
    """Return every value by its folded name, with structs' fields and vectors' places."""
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
    """Parse text that holds a struct or a vector: as JSON, as NumPy prints it, or as 0.5|1.5."""
    text = text.strip()
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        if text[0] == "[":
            return re.split(r"[\s,]+", text.strip("[] \n"))
    return text.removeprefix("'").split("|") if "|" in text else text


def printed_columns(
    table: Table, needed: Iterable[str], whole: set[str | None]
) -> tuple[list[str], list[str]]:
    """Return the text columns that hold vectors, and those that hold JSON objects."""
    needed = set(needed)
    texts = [n for n, t in table.schema.items() if t == pl.String and n not in whole | needed]
    if not texts:
        return [], []
    preview = table.collect(
        table.frame.select(tidy(pl.col(n), NO_VALUE) for n in texts).head(PREVIEW_ROWS)
    )
    vectors, structs = [], []
    for cells in map(pl.Series.drop_nulls, preview):
        if f"{cells.name}.0" in needed:
            vectors.append(cells.name)
        elif cells.is_empty() or cells[0][0] not in "[{":
            continue
        elif cells.str.contains(VECTOR).all() and cells.str.contains(r"\d[.eE]").any():
            vectors.append(cells.name)  # whole numbers are ids, as they are in a list
        elif cells.str.contains(STRUCT).all():
            structs.append(cells.name)
    return vectors, structs


def places(name: str) -> pl.Expr:
    """Split a vector's text into its places, from JSON, from NumPy's print, or from 0.5|1.5."""
    inner = tidy(pl.col(name), NO_VALUE).str.strip_chars("'[] \n")
    return inner.str.replace_all(r"\s*[,|]\s*|\s+", "|").str.split("|")


def decoded(table: Table, name: str) -> pl.Expr:
    """Parse JSON objects into a struct with every field that any of them has."""
    text, shapes = tidy(pl.col(name), NO_VALUE), []
    for batch in table.batches(table.frame.select(text), "Reading JSON"):
        try:
            cells = batch.to_series().str.json_decode(infer_schema_length=None)
        except pl.exceptions.PolarsError:
            raise InputError(
                f'{table.name}: "{name}" holds JSON objects, but not in every row. '
                "Correct the column, or leave it out with --ignore."
            ) from None
        shapes.append(cells.clear().to_frame())
    return text.str.json_decode(pl.concat(shapes, how="vertical_relaxed").schema[name])


def find_features(table: Table, kinds: Mapping[str, Kind], *whole: str | None) -> Table:
    """Flatten a table, and give each of these features the name that the policy knows.

    The columns in `whole` are not taken apart. A feature that the table lacks is refused.
    """
    nested = [name for name, kind in kinds.items() if KINDS[kind].is_nested]
    kept = [name for name in (*nested, *whole) if name]
    table = table.flattened(map(table.find, kept))
    needed = [table.find(name) or name for name in kinds]
    vectors, structs = printed_columns(table, needed, set(map(table.find, kept)))
    table = table.with_columns([*map(places, vectors), *(decoded(table, n) for n in structs)])
    table = table.flattened(map(table.find, kept))
    table = _with_vectors_spread(table, kinds, vectors, set(map(table.find, kept)))
    columns = {name: table.find(name) for name in kinds}
    # Where x and X are both features, neither stands in for the other.
    columns = {
        name: None if column != name and column in kinds else column
        for name, column in columns.items()
    }
    if lacking := [name for name, column in columns.items() if column is None]:
        spare = [n for n in table.schema if n not in columns.values() and not n.startswith("@")]
        hint = suggestion(lacking[0], spare)
        raise InputError(
            f"{table.name} lacks {listing(lacking)}, which the policy uses. "
            + (hint if hint.startswith("Did") else "Add each column; its cells may be blank.")
        )
    return table.with_columns(
        pl.col(str(column)).alias(n) for n, column in columns.items() if column != n
    )


def _with_vectors_spread(
    table: Table, needed: Iterable[str], printed: list[str], whole: set[str | None]
) -> Table:
    """A list of floats is a vector rather than ids: its places are columns, named list.0 and on."""
    for name, dtype in table.schema.items():
        if dtype not in (pl.List, pl.Array) or name in whole:
            continue
        parts = (other.rpartition(".") for other in needed)
        width = max(
            (int(at) + 1 for own, _, at in parts if own == name and at.isdecimal()), default=0
        )
        inner = dtype.inner  # type: ignore[attr-defined]
        if width or name in printed or inner.is_float():
            # Text is left to the survey, which names a cell that is no number.
            cell = pl.col(name).cast(
                pl.List(inner if inner == pl.String else pl.Float64), strict=False
            )
            width = width or table.collect(table.frame.select(cell.list.len().max())).item() or 1
            fields = [str(place) for place in range(min(width, MOST_COLUMNS + 1))]
            table = table.with_columns([cell.list.to_struct(fields=fields)]).flattened(whole)
    return table


def typed_features(
    table: Table, kinds: Mapping[str, Kind], spellings: Mapping[str, str], *whole: str | None
) -> tuple[Table, list[pl.Expr]]:
    """Return the table from `find_features`, and an expression that reads each feature."""
    wholes = {fold(name).partition(".")[0] for name in kinds}
    kept = [
        name
        for name, dtype in table.schema.items()
        if name.startswith("@keep ")
        or (dtype != pl.Struct and fold(name).partition(".")[0] not in wholes)
    ]
    table = find_features(table, kinds, *kept, *whole)
    readings = survey(table, kinds, spellings)
    for reading in readings.values():
        if reading.warning:
            note(f"warning: {reading.warning}")
    return table, [reading.value.alias(name) for name, reading in readings.items()]


def noting_blanks(
    batches: Iterable[pl.DataFrame], table: Table, names: Collection[str]
) -> Iterator[pl.DataFrame]:
    """Pass batches on, and then warn of rows with no feature: a spreadsheet's leftovers."""
    count, first = 0, 0
    for batch in batches:
        if names and all(batch[name].has_nulls() for name in names):
            rows = batch.filter(pl.all_horizontal(pl.col(names).is_null()))[ROW]
            first = rows[0] if len(rows) and not count else first
            count += len(rows)
        yield batch
    if count:
        note(
            f"warning: every feature is blank in {counted(count, 'row')}, first at "
            f"{table.place(first)}. Such rows get an answer too."
        )


def as_given(rows: pl.DataFrame, kinds: Mapping[str, Kind]) -> pl.DataFrame:
    """Convert a Log's features back to the types of a user's frame, such as booleans and dates."""
    others = [name for name in rows.columns if name not in kinds]
    return rows.select(
        *(KINDS[kind].native(pl.col(name)) for name, kind in kinds.items()), *others
    ).drop(others)


def declared_kinds(table: Table, columns: Columns, strict: bool = True) -> dict[str, Kind]:
    """Return the kind of each column that --categorical or another flag of a kind names.

    If `strict`, a pattern that matches no column is refused.
    """
    kinds: dict[str, Kind] = {}
    for role, kind in KIND_FLAGS.items():
        patterns = getattr(columns, role)
        names = table.matching(patterns, flag(role)) if strict else table.matches(patterns)
        kinds |= dict.fromkeys(names, kind)
    return kinds
