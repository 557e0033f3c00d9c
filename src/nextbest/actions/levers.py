"""Several levers at once. An action is one of the combinations that the log holds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from nextbest.actions.choices import Choices, index_of, listed_indices, typed_labels
from nextbest.actions.space import ActionSpace, Label, LoggedActions, Schema
from nextbest.arrays import Flags, Indices
from nextbest.errors import InputError, listing, suggestion
from nextbest.tables import spellings
from nextbest.tables.columns import Columns
from nextbest.tables.layout import ACTION, AVAILABLE, EVERY_ACTION
from nextbest.tables.limits import MOST_ACTIONS
from nextbest.tables.spellings import label_of
from nextbest.tables.table import Table

OFF = {"0", "false", "f", "no", "n", "none", "off"}  # a lever that is set to one is not pulled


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
        """From a mapping, or text such as sms=yes,coupon=10. A yes may be spelled in any way."""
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
    """For several columns, or a struct of them. None if the action is one plain column."""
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
            f'"{name}" is blank, but another lever is set. Write 0 or "none" where it was off.'
        )
        table.forbid(table.frame, acted & text.is_null(), message)
    found = table.collect(table.frame.select(texts).drop_nulls().unique().head(MOST_ACTIONS + 1))
    if found.is_empty():
        raise InputError(f'{table.name}: "{action}" is empty. Name the columns of actions.')
    if len(found) > MOST_ACTIONS:
        raise InputError(
            f"{table.name}: {listing(names)} have more than {MOST_ACTIONS:,} combinations, the "
            "limit. Pass --continuous if they are amounts, or group their levels."
        )
    typed = (typed_labels(found[name], dtypes[name], table.typed) for name in names)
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
