"""Actions that are labels, and the sets of them that were available."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from nextbest.actions.space import (
    ActionSpace,
    Label,
    LoggedActions,
    Schema,
    TimesTaken,
    counts_by_name,
)
from nextbest.errors import InputError, listing, suggestion
from nextbest.tables import spellings
from nextbest.tables.columns import Columns
from nextbest.tables.labels import KnownLabels, labels_in
from nextbest.tables.layout import ACTION, AVAILABLE, EVERY_ACTION
from nextbest.tables.limits import MOST_ACTIONS
from nextbest.tables.table import Table


class Choices(ActionSpace):
    """One of a fixed set of labels."""

    kind: Literal["choices"] = "choices"
    labels: tuple[Label, ...] = Field(min_length=1)

    noun = "one of a few actions"
    is_labelled = True
    request_fields = ("available",)

    @property
    def count(self) -> int:
        return len(self.labels)

    @cached_property
    def known(self) -> KnownLabels:
        return KnownLabels(map(spellings.label_of, self.labels))

    def by_index(self, items: pl.DataFrame | None) -> Sequence[Any]:
        return self.labels

    def text_of(self, action: Any) -> str:
        return self.known.spelling(spellings.label_of(action))

    def summary(self, times_taken: TimesTaken, items: pl.DataFrame | None) -> dict[str, Any]:
        return counts_by_name(self.labels, times_taken(self.count))

    def action_schema(self) -> Schema:
        return {"enum": list(self.labels)}

    def served(self, index: int) -> Any:
        """An action as users get it."""
        return self.labels[index]

    def as_served(self, action: Any, subject: str) -> Any:
        texts = [spellings.label_of(label) for label in self.labels]
        if (text := self.text_of(action)) not in texts:
            hint = suggestion(text, texts)
            raise InputError(f'{subject} is "{text[:80]}", which is not an action. {hint}')
        return self.served(texts.index(text))

    def served_series(self) -> pl.Series:
        return pl.Series(self.labels)

    def including(self, other: ActionSpace) -> "Choices":
        if not isinstance(other, Choices):
            return self
        return Choices(labels=(*self.labels, *(other.labels[n] for n in self._only_in(other))))

    def _only_in(self, other: "Choices") -> list[int]:
        texts = set(map(spellings.label_of, self.labels))
        return [n for n, label in enumerate(other.labels) if self.text_of(label) not in texts]

    def named(self, name: str, subject: str) -> NDArray[np.bool_]:
        """The actions that a name in a cost, a limit or a cap stands for."""
        texts = [spellings.label_of(label) for label in self.labels]
        if (text := self.text_of(name)) not in texts:
            hint = suggestion(name, texts)
            raise InputError(f'{subject} names "{name[:80]}", which is not an action. {hint}')
        return np.array([own == text for own in texts])


def survey_choices(table: Table, columns: Columns) -> LoggedActions[Choices]:
    name = str(columns.action)
    if table.schema[name].is_nested():
        raise InputError(
            f'{table.name}: "{name}" holds {table.schema[name]}, not one action. '
            "Pass --continuous for amounts, or --clicked for slates."
        )
    text = labels_in(table, name)
    distinct = table.frame.select(text).drop_nulls().unique().head(MOST_ACTIONS + 1)
    texts = table.collect(distinct).to_series()
    if texts.is_empty():
        raise InputError(f'{table.name}: "{name}" is empty. Name the column of actions.')
    if len(texts) > MOST_ACTIONS:
        raise InputError(
            f'{table.name}: "{name}" has more than {MOST_ACTIONS:,} different actions, the limit. '
            "Pass --continuous for amounts, or describe a catalogue with --action-features."
        )
    texts = texts.sort().filter(texts.sort().str.normalize("NFC").is_last_distinct())
    if columns.available:
        # An action that was open but never taken still matters to a verdict.
        offered_texts = offered_labels(table, columns.available, KnownLabels(texts))
        unknown = offered_texts.filter(~offered_texts.is_in(texts.implode()))
        pieces = unknown.str.replace_all(r"\s*[,;]\s*", "|").str.split("|")
        joined = unknown.filter(pieces.list.eval(pl.element().is_in(texts.implode())).list.all())
        if len(joined) or len(unknown) == len(offered_texts):
            raise InputError(
                f'{table.name}: "{columns.available}" (--available) does not list actions of '
                f'"{name}"; it holds {listing(joined if len(joined) else unknown, 3)}. '
                "Separate actions with |."
            )
        if len(offered_texts) <= MOST_ACTIONS:
            texts = pl.concat([texts, offered_texts]).unique()
    labels = sorted(typed_labels(texts, table.schema[name], table.typed))
    available = EVERY_ACTION
    if columns.available:
        available = listed_indices(columns.available, table.schema[columns.available], labels)
    cells = [index_of(text, labels).alias(ACTION), available.alias(AVAILABLE)]
    return LoggedActions(Choices(labels=tuple(labels)), cells, _case_twins(name, texts))


def offered_labels(table: Table, column: str, known: KnownLabels) -> pl.Series:
    """The different actions that a column lists, each spelled as it is known, if it is."""
    listed = spellings.items(pl.col(column), table.schema[column])
    offered = table.frame.select(listed.explode()).drop_nulls().unique().head(MOST_ACTIONS + 1)
    return known.respelled(table.collect(offered).to_series()).unique()


def _case_twins(name: str, texts: pl.Series) -> tuple[str, ...]:
    plain = texts.str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".")
    twins = texts.filter(plain.is_duplicated()).sort()
    advice = "They count as different actions; spell them alike if they are one."
    return (f'"{name}" has {listing(twins)}, which are nearly alike. {advice}',) * bool(len(twins))


def typed_labels(texts: pl.Series, dtype: pl.DataType, typed: bool) -> list[Label]:
    """Labels with the type that the log gave them. In a text file, 7 is a number but 007 is not."""
    if dtype == pl.Boolean:
        return list(texts == "true")
    if dtype.is_numeric() or not typed:
        for kind in (pl.Float64,) if typed and dtype.is_float() else (pl.Int64, pl.Float64):
            numbers = texts.cast(kind, strict=False).to_list()
            if [spellings.label_of(number) for number in numbers] == texts.to_list():
                return numbers if np.isfinite(numbers).all() else texts.to_list()
    return texts.to_list()


def index_of(text: pl.Expr, labels: Sequence[Label]) -> pl.Expr:
    """Each label's position, and null for one that is not among them."""
    texts = [spellings.label_of(label) for label in labels]
    return (
        KnownLabels(texts)
        .read(text)
        .replace_strict(texts, range(len(texts)), default=None, return_dtype=pl.Int32)
    )


def listed_indices(name: str, dtype: pl.DataType, labels: Sequence[Label]) -> pl.Expr:
    """The known actions that a cell lists. A blank cell lists none."""
    listed = spellings.items(pl.col(name), dtype).fill_null([])
    return listed.list.eval(index_of(pl.element(), labels)).list.drop_nulls()


def availability(listed: pl.Series, count: int) -> NDArray[np.bool_]:
    """An AVAILABLE column as a mask with one column for each action."""
    mask = np.zeros((len(listed), count), bool)
    mask[listed.is_null().to_numpy()] = True
    if listed.null_count() < len(listed):
        rows = np.repeat(np.arange(len(listed)), listed.list.len().fill_null(0).to_numpy())
        mask[rows, listed.explode(empty_as_null=False, keep_nulls=False).to_numpy()] = True
    return mask
