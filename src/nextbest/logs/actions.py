"""The kinds of action that a log can have."""

from typing import TYPE_CHECKING, Annotated, Literal, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from nextbest.settings import Settings

if TYPE_CHECKING:
    from nextbest.logs.columns import Columns
    from nextbest.logs.table import Table

Label = bool | int | float | str


class Choices(Settings):
    """One of a fixed set of labels."""

    kind: Literal["choices"] = "choices"
    labels: tuple[Label, ...] = Field(min_length=1)


class Amounts(Settings):
    """One or several numbers, each between bounds."""

    kind: Literal["amounts"] = "amounts"
    names: tuple[str, ...] = Field(min_length=1)
    low: tuple[float, ...]
    high: tuple[float, ...]
    struct: bool = False  # whether the log held them as the fields of one column

    def scaled(self, amounts: NDArray[np.floating]) -> NDArray[np.float64]:
        """With the bounds at -1 and 1. An amount that never varied is 0."""
        low, high = np.array(self.low), np.array(self.high)
        return np.asarray((2 * amounts - low - high) / np.where(high > low, high - low, 1))


Actions = Annotated[Choices | Amounts, Field(discriminator="kind")]


class ActionReader(Protocol):
    """Reads one kind of action. It is made after a pass over the whole table."""

    @property
    def actions(self) -> Actions: ...

    @property
    def items(self) -> pl.DataFrame | None:
        """What is known about each action, in the order of their indices."""

    def read(self) -> list[pl.Expr]:
        """ACTION and AVAILABLE, and CLICKED for slates, from the table's own columns."""


def action_reader(table: "Table", columns: "Columns") -> ActionReader:
    from nextbest.logs.amounts import survey_amounts
    from nextbest.logs.choices import survey_choices

    if columns.continuous:
        return survey_amounts(table, columns)
    return survey_choices(table, columns)
