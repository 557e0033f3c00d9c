"""Actions that are amounts, such as prices and doses."""

from collections.abc import Iterable, Iterator, Sequence
from operator import not_
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from nextbest.arrays import Floats
from nextbest.data.actions.space import ActionSpace, LoggedActions, Schema, TimesTaken
from nextbest.data.columns import Columns
from nextbest.data.layout import ACTION, AVAILABLE, EVERY_ACTION, ROW
from nextbest.data.survey import survey
from nextbest.data.table import Table
from nextbest.errors import InputError, counted, listing

FEW_LEVELS = 10  # an amount with no more values than this is probably a list of choices
BOUNDS = (
    "--bounds takes LOW,HIGH with LOW below HIGH, once or for each amount. For a single "
    "amount, either may be a column."
)
METRIC_BINS = 10  # a series for each value would swamp Prometheus


class Amounts(ActionSpace):
    """One or several numbers, each between bounds."""

    kind: Literal["amounts"] = "amounts"
    names: tuple[str, ...] = Field(min_length=1)
    low: tuple[float, ...]
    high: tuple[float, ...]
    struct: bool = False  # whether the log held them as the fields of one column
    # These are left out while they are empty, so a policy without them keeps its id.
    step: float = Field(0, exclude_if=not_)  # that every amount is a multiple of
    # For one amount, where a feature holds either: each row's floor and ceiling.
    rims: tuple[float | str, ...] = Field((), exclude_if=not_)

    noun = "amounts"
    cell_kind = "number"
    is_continuous = True
    request_fields = ()

    @property
    def count(self) -> int:
        return len(self.names)

    @property
    def parts(self) -> tuple[str, ...]:
        return self.names

    @property
    def named(self) -> bool:
        """Whether an action is a mapping, and not a bare number."""
        return self.struct or self.count > 1

    @property
    def bounds(self) -> Iterable[tuple[str, float, float]]:
        return zip(self.names, self.low, self.high, strict=True)

    def is_like(self, other: ActionSpace) -> bool:
        """A lone amount may go by any name."""
        if not isinstance(other, Amounts):
            return False
        return set(self.names) == set(other.names) or self.count == other.count == 1

    def scaled(self, actions: NDArray[Any]) -> Floats:
        """Map the bounds to -1 and 1. An amount that never varied is 0."""
        low, high = np.array(self.low), np.array(self.high)
        return np.asarray((2 * actions - low - high) / np.where(high > low, high - low, 1))

    def row_bounds(self, cells: Any) -> Floats:
        """[2, row, amount]: the least and the most that may be served, for one row or a frame."""
        floor, ceiling = self._rims(cells)
        low, high = np.array([self.low, self.high])
        ends = self.stepped(low, np.ceil), self.stepped(high, np.floor)
        return np.array([np.minimum(np.maximum(end, floor), ceiling) for end in ends])

    def check_rims(self, cells: Any) -> None:
        for at in np.flatnonzero(np.greater(*self._rims(cells)))[:1]:
            low, high = (np.ravel(cells[x])[at] if isinstance(x, str) else x for x in self.rims)
            floor, ceiling = (f' "{x}"' * isinstance(x, str) for x in self.rims)
            cause = "is above" if low > high else f"leaves no step of {self.step:g} below"
            raise InputError(
                f"The floor{floor} of {low:g} {cause} the ceiling{ceiling} of {high:g}. Correct "
                "the row that has them."
            )

    def _rims(self, cells: Any) -> tuple[Floats, Floats]:
        """Each row's own floor and ceiling, drawn in to whole steps. A blank is none."""
        floor, ceiling = (
            np.asarray(cells[end] if isinstance(end, str) else end, float).reshape(-1, 1)
            for end in self.rims or (np.nan, np.nan)
        )
        floor, ceiling = np.fmax(floor, -np.inf), np.fmin(ceiling, np.inf)
        return self.stepped(floor, np.ceil), self.stepped(ceiling, np.floor)

    def stepped(self, amounts: Floats, how: Any = np.round) -> Floats:
        """Round to whole steps, as short decimals: three steps of 0.1 are 0.3."""
        if not self.step:
            return amounts
        return np.asarray(how((amounts.astype(float) / self.step).round(6)) * self.step).round(10)

    def column_in(self, action: str | None) -> str | None:
        if self.struct:
            return action
        return self.names[0] if self.count == 1 else None

    def cells_of(self, answers: pl.DataFrame) -> pl.Series:
        answers = answers.unnest(pl.selectors.struct())
        if answers.width + self.count > 2 and set(answers.columns) != set(self.names):
            raise InputError(
                f"The function gave {listing(answers.columns)}, but the amounts are "
                f"{listing(self.names)}. Give a frame with a column for each."
            )
        amounts = answers.select(self.names) if self.count > 1 else answers
        return pl.Series(amounts.cast(pl.Float64, strict=False).to_numpy())

    def as_served(self, action: Any, subject: str) -> Any:
        given = action if isinstance(action, dict) else {self.names[0]: action}
        for name, low, high in self.bounds:
            if type(given.get(name)) not in (int, float) or not low <= given[name] <= high:
                raise InputError(
                    f'{subject} is {action!r:.80}, but "{name}" must be a number from {low:g} to '
                    f"{high:g}."
                )
        amounts = {name: float(given[name]) for name in self.names}
        return amounts if self.named else amounts[self.names[0]]

    def metric_names(self, action: Any) -> Iterator[str]:
        for name, low, high in self.bounds:
            value, step = action[name] if self.named else action, (high - low) / METRIC_BINS
            start = low + step * min((value - low) // (step or 1), METRIC_BINS - 1)
            yield f"{name} {start:g} to {start + step:g}"

    def summary(self, times_taken: TimesTaken, items: pl.DataFrame | None) -> dict[str, Any]:
        return {name: {"low": low, "high": high} for name, low, high in self.bounds}

    def action_schema(self) -> Schema:
        each = {n: {"type": "number", "minimum": a, "maximum": b} for n, a, b in self.bounds}
        if not self.named:
            return each[self.names[0]]
        return {"type": "object", "properties": each, "required": list(each)}


def survey_amounts(table: Table, columns: Columns) -> LoggedActions[Amounts]:
    """Read the amounts and their bounds. By now, a struct of amounts is several columns."""
    if columns.available:
        raise InputError("--available lists choices, so amounts have none. Use --bounds instead.")
    action = str(columns.action)
    sources = table.matching(action.split(","), "--action")
    struct = all(source.startswith(action + ".") for source in sources)
    names = [source.removeprefix(action + ".") if struct else source for source in sources]
    readings = survey(table, dict.fromkeys(sources, "number"))
    amounts = [readings[source].value.alias(source) for source in sources]
    acted = pl.any_horizontal(amount.is_not_null() for amount in amounts)
    for source, amount in zip(sources, amounts, strict=True):
        table.forbid(
            table.frame,
            acted & ~amount.is_finite().fill_null(False),
            f'"{source}" is <cell>, but an amount must be a finite number. Correct the row.',
            cell=pl.col(source),
        )
    low = table.collect(table.frame.select(amounts).min()).row(0)
    high = table.collect(table.frame.select(amounts).max()).row(0)
    if None in low:
        raise InputError(f'{table.name}: "{action}" is empty. Name the column of actions.')
    rims: tuple[float | str, ...] = ()
    if columns.bounds is not None:
        pairs = columns.bounds * len(names) if len(columns.bounds) == 2 else columns.bounds
        if len(pairs) != 2 * len(names) or (columns.bound_columns and len(names) > 1):
            raise InputError(BOUNDS)
        rims = _rims(table, pairs) if columns.bound_columns else ()
        low, high = (
            tuple(
                own if isinstance(end, str) else end for own, end in zip(logged, ends, strict=True)
            )
            for logged, ends in ((low, pairs[::2]), (high, pairs[1::2]))
        )
        if any(a >= b for a, b in zip(low, high, strict=True)):
            raise InputError(BOUNDS)
    warnings = (_finding(table, *each) for each in zip(amounts, low, high, strict=True))
    actions = Amounts(
        names=tuple(names), low=low, high=high, struct=struct, step=columns.step or 0, rims=rims
    )
    if (actions.stepped(np.array(low), np.ceil) > np.array(high)).any():
        raise InputError(f"--step {actions.step:g} leaves no amount within the bounds. Lower it.")
    taken = pl.when(amounts[0].is_not_null()).then(pl.concat_arr(amounts))
    cells = [taken.alias(ACTION), EVERY_ACTION.alias(AVAILABLE)]
    return LoggedActions(actions, cells, tuple(filter(None, warnings)))


def _rims(table: Table, bounds: Sequence[float | str]) -> tuple[float | str, ...]:
    """The bounds with their columns' own names, once no row's floor is above its ceiling."""
    rims = tuple(table.need(end, "--bounds") if isinstance(end, str) else end for end in bounds)
    readings = survey(table, {end: "number" for end in rims if isinstance(end, str)})
    floor, ceiling = (readings[end].value if isinstance(end, str) else pl.lit(end) for end in rims)
    message = 'the floor "{}" is above the ceiling "{}". Correct the row.'.format(*rims)
    table.forbid(table.frame, floor > ceiling, message)
    return rims


def _finding(table: Table, amount: pl.Expr, low: float, high: float) -> str | None:
    """Warn of an amount that lies outside its bounds, or takes only a few values."""
    name, outside = amount.meta.output_name(), ~amount.is_between(low, high)
    figures = table.frame.select(
        outside=outside.sum(),
        first=pl.col(ROW).filter(outside).min(),
        inside=(~outside).sum(),
        levels=amount.drop_nulls().approx_n_unique(),
    )
    beyond, first, inside, levels = table.collect(figures).row(0)
    if not inside:
        raise InputError(
            f'{table.name}: no value of "{name}" lies within --bounds {low:g},{high:g}. '
            "Give the bounds in the column's units, or leave them out."
        )
    if beyond:
        return (
            f'{counted(beyond, "row")} had a "{name}" outside --bounds {low:g},{high:g}, first at '
            f"{table.place(first)}. They are learned from, but the policy keeps to the bounds."
        )
    if levels == 1:
        return f'"{name}" never varies, so the log cannot show what another amount would earn.'
    if levels <= FEW_LEVELS and inside >= 10 * levels:
        return (
            f'"{name}" takes only {levels} values. If no others are possible, leave out '
            "--continuous: choices are judged more exactly than amounts."
        )
    return None
