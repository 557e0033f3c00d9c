"""Actions that are labels: one column of them, or the combinations of several levers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from nextbest.arrays import Flags, Indices
from nextbest.data import spellings
from nextbest.data.actions.space import (
    ActionSpace,
    Label,
    LoggedActions,
    Schema,
    TimesTaken,
    counts_by_name,
)
from nextbest.data.columns import Columns
from nextbest.data.labels import KnownLabels, labels_in
from nextbest.data.layout import ACTION, AVAILABLE, EVERY_ACTION, MOST_ACTIONS
from nextbest.data.spellings import label_of
from nextbest.data.table import Table
from nextbest.errors import InputError, listing, suggestion

OFF = {"0", "false", "f", "no", "n", "none", "off"}  # a lever that is set to one is not pulled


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
    """Collect the labels that the action column holds, and any that --available adds."""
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
    """Return the distinct actions that a column lists, in their known spelling if any."""
    listed = spellings.items(pl.col(column), table.schema[column])
    offered = table.frame.select(listed.explode()).drop_nulls().unique().head(MOST_ACTIONS + 1)
    return known.respelled(table.collect(offered).to_series()).unique()


def _case_twins(name: str, texts: pl.Series) -> tuple[str, ...]:
    plain = texts.str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".")
    twins = texts.filter(plain.is_duplicated()).sort()
    advice = "They count as different actions; spell them alike if they are one."
    return (f'"{name}" has {listing(twins)}, which are nearly alike. {advice}',) * bool(len(twins))


def typed_labels(texts: pl.Series, dtype: pl.DataType, typed: bool) -> list[Label]:
    """Give labels the type that the log had. In a text file, 7 is a number but 007 is not."""
    if dtype == pl.Boolean:
        return list(texts == "true")
    if dtype.is_numeric() or not typed:
        for kind in (pl.Float64,) if typed and dtype.is_float() else (pl.Int64, pl.Float64):
            numbers = texts.cast(kind, strict=False).to_list()
            if [spellings.label_of(number) for number in numbers] == texts.to_list():
                return numbers if np.isfinite(numbers).all() else texts.to_list()
    return texts.to_list()


def index_of(text: pl.Expr, labels: Sequence[Label]) -> pl.Expr:
    """Return each label's index, and null for one that is not among them."""
    texts = [spellings.label_of(label) for label in labels]
    return (
        KnownLabels(texts)
        .read(text)
        .replace_strict(texts, range(len(texts)), default=None, return_dtype=pl.Int32)
    )


def listed_indices(name: str, dtype: pl.DataType, labels: Sequence[Label]) -> pl.Expr:
    """Return the indices of the known actions that a cell lists. A blank lists none."""
    listed = spellings.items(pl.col(name), dtype).fill_null([])
    return listed.list.eval(index_of(pl.element(), labels)).list.drop_nulls()


def availability(listed: pl.Series, count: int) -> NDArray[np.bool_]:
    """Convert an AVAILABLE column to a mask with one column for each action."""
    mask = np.zeros((len(listed), count), bool)
    mask[listed.is_null().to_numpy()] = True
    if listed.null_count() < len(listed):
        rows = np.repeat(np.arange(len(listed)), listed.list.len().fill_null(0).to_numpy())
        mask[rows, listed.explode(empty_as_null=False, keep_nulls=False).to_numpy()] = True
    return mask


def combination(levers: Sequence[str], levels: Sequence[Any]) -> str:
    """An action's label, as in sms:yes+coupon:10. It holds nothing that separates a list."""
    return "+".join(f"{name}:{label_of(level)}" for name, level in zip(levers, levels, strict=True))


def _combination(levers: Sequence[str], cells: Sequence[pl.Expr]) -> pl.Expr:
    """`combination`, of columns. It is null if any of them is."""
    parts = (pl.lit(f"{n}:") + spellings.label(c) for n, c in zip(levers, cells, strict=True))
    return pl.concat_str(parts, separator="+")


class Levers(Choices):
    """Learners and estimators see labels. Users see a mapping from each lever to its level."""

    levers: tuple[str, ...]
    levels: tuple[tuple[Label, ...], ...]  # for each action, each lever's

    noun = "several levers at once"

    @property
    def parts(self) -> tuple[str, ...]:
        return self.levers

    def is_like(self, other: Any) -> bool:
        return isinstance(other, Levers) and self.levers == other.levers

    def column_in(self, action: str | None) -> str | None:
        return None

    def served(self, index: int) -> Any:
        return dict(zip(self.levers, self.levels[index], strict=True))

    def served_series(self) -> pl.Series:
        return pl.DataFrame(self.levels, self.levers, orient="row").to_struct()

    def text_of(self, action: Any) -> str:
        """Take a mapping, or text such as sms=yes,coupon=10. A yes may have any spelling."""
        if isinstance(action, str) and "=" in action:
            pairs = (part.partition("=") for part in action.split(","))
            action = {name.strip(): level for name, _, level in pairs}
        if not isinstance(action, Mapping) or set(action) != set(self.levers):
            return label_of(action)
        levels = [self._spelled(at, action[name]) for at, name in enumerate(self.levers)]
        return combination(self.levers, levels)

    def metric_names(self, action: Any) -> list[str]:
        return [self.text_of(action)]

    def cells_of(self, answers: pl.DataFrame) -> pl.Series:
        answers = answers.unnest(pl.selectors.struct())
        if set(answers.columns) != set(self.levers):
            return answers.to_series()
        distinct = answers.unique()
        texts = distinct.with_columns(pl.Series("@text", map(self.text_of, distinct.to_dicts())))
        joined = answers.join(texts, self.levers, "left", nulls_equal=True, maintain_order="left")
        return joined["@text"]

    def including(self, other: ActionSpace) -> Choices:
        if not (isinstance(other, Levers) and self.is_like(other)):
            return self
        levels = (*self.levels, *(other.levels[index] for index in self._only_in(other)))
        return Levers(labels=super().including(other).labels, levers=self.levers, levels=levels)

    def named(self, name: str, subject: str) -> Flags:
        """A lever's name stands for its being pulled, and lever:level for one of its levels."""
        with suppress(InputError):
            return super().named(name, subject)
        return np.asarray(np.all([self._set(part, subject) for part in name.split("+")], axis=0))

    def action_schema(self) -> Schema:
        each = {n: {"enum": self.levels_of(at)} for at, n in enumerate(self.levers)}
        return {"type": "object", "properties": each, "required": list(each)}

    def levels_of(self, lever: int) -> list[Label]:
        return sorted({levels[lever] for levels in self.levels})

    def groupings(self) -> list[Indices]:
        levels = (np.unique(texts, return_inverse=True)[1] for texts in self._texts.T)
        return [*levels, *super().groupings()]

    def design(self) -> Flags:
        """[action, level of a lever]: which levels each action sets."""
        return np.hstack([texts[:, None] == np.unique(texts) for texts in self._texts.T])

    @property
    def _texts(self) -> np.ndarray:
        return np.array([list(map(label_of, levels)) for levels in self.levels])

    def _spelled(self, lever: int, level: Any) -> str:
        text, known = label_of(level), list(map(label_of, self.levels_of(lever)))
        truth = spellings.TRUTHS.get(text.lower())
        alike = [own for own in known if spellings.TRUTHS.get(own.lower(), -1) == truth]
        return text if text in known or len(alike) != 1 else alike[0]

    def _set(self, part: str, subject: str) -> Flags:
        lever, _, level = (each.strip() for each in part.replace("=", ":", 1).partition(":"))
        if lever not in self.levers:
            hint = suggestion(lever, self.levers)
            raise InputError(f'{subject} names "{lever[:80]}", which is not a lever. {hint}')
        texts = self._texts[:, at := self.levers.index(lever)]
        off = np.isin(np.char.lower(texts), list(OFF))
        found = texts == self._spelled(at, level) if level else ~off & off.any()
        if not found.any():
            known = listing(f"{lever}:{text}" for text in np.unique(texts))
            raise InputError(f'{subject} names "{part[:80]}". Name one of its levels: {known}.')
        return np.asarray(found)


def lever_columns(table: Table, action: str) -> list[str]:
    """The columns that --action lists, or none if it names one, which may have a comma in it."""
    if "," not in action or table.find(action):
        return []
    names = (name.strip() for name in action.split(",") if name.strip())
    return list(dict.fromkeys(table.need(name, "--action") for name in names))


def survey_levers(table: Table, columns: Columns) -> LoggedActions[Levers] | None:
    """Collect the combinations of several columns, or of a struct's fields.

    Returns None if the action is one plain column.
    """
    action = str(columns.action)
    if names := lever_columns(table, action):
        cells = [pl.col(name) for name in names]
    elif isinstance(dtype := table.schema[action], pl.Struct):
        names = [field.name for field in dtype.fields]
        cells = [pl.col(action).struct[name] for name in names]
    else:
        return None
    dtypes = table.frame.select(cells).collect_schema()
    for name in names:
        if (held := dtypes[name]).is_nested():
            raise InputError(f'{table.name}: the lever "{name}" holds {held}, not one level.')
    texts = [spellings.label(cell).alias(name) for name, cell in zip(names, cells, strict=True)]
    acted = pl.any_horizontal(text.is_not_null() for text in texts)
    for name, text in zip(names, texts, strict=True):
        message = (
            f'"{name}" is blank, but another lever is set. Write 0 or "none" where it was off. If '
            "these are stages that follow one another, reshape the table to one row for each "
            "stage, with one --action column and the person as --episode."
        )
        table.forbid(table.frame, acted & text.is_null(), message)
    combinations = table.collect(
        table.frame.select(texts).drop_nulls().unique().head(MOST_ACTIONS + 1)
    )
    if combinations.is_empty():
        raise InputError(f'{table.name}: "{action}" is empty. Name the columns of actions.')
    if len(combinations) > MOST_ACTIONS:
        raise InputError(
            f"{table.name}: {listing(names)} have more than {MOST_ACTIONS:,} combinations, the "
            "limit. Pass --continuous if they are amounts, or group their levels."
        )
    typed = (typed_labels(combinations[name], dtypes[name], table.typed) for name in names)
    levels = tuple(sorted(zip(*typed, strict=True)))
    labels = tuple(combination(names, each) for each in levels)
    available = EVERY_ACTION
    if name := columns.available or "":
        available = listed_indices(name, table.schema[name], labels)
        if not table.collect(table.frame.select(available.list.len().sum())).item():
            raise InputError(
                f'{table.name}: "{name}" (--available) lists no combination of the levers. '
                f"Write them as {listing(labels, 3)}, and separate them with |."
            )
    actions = Levers(labels=labels, levers=tuple(names), levels=levels)
    taken = index_of(_combination(names, cells), labels)
    return LoggedActions(actions, [taken.alias(ACTION), available.alias(AVAILABLE)])
