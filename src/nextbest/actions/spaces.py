"""The kinds of action that a log can have."""

from typing import TYPE_CHECKING, Annotated, Literal, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from nextbest.errors import InputError
from nextbest.settings import Settings
from nextbest.tables.layout import ITEM, Kind

if TYPE_CHECKING:
    from nextbest.tables.columns import Columns
    from nextbest.tables.table import Table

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


class Described(Settings):
    """Actions that are drawn from a catalogue, whose items can change."""

    key: str | None  # None where an item is nothing but its features
    text_keys: bool = False  # whether the log held even keys such as 7 as text
    features: dict[str, Kind]
    spellings: dict[str, str]

    @property
    def column(self) -> str:
        """The first of a catalogue, which tells its items apart."""
        return self.key or ITEM


class Items(Described):
    """One item."""

    kind: Literal["items"] = "items"


class Slates(Described):
    """Several items in order, of which the user takes one or none."""

    kind: Literal["slates"] = "slates"
    size: int = Field(ge=1)  # of the log's longest


Actions = Annotated[Choices | Amounts | Items | Slates, Field(discriminator="kind")]


class ActionReader(Protocol):
    """Reads one kind of action. It is made after a pass over the whole table."""

    @property
    def actions(self) -> Actions: ...

    @property
    def items(self) -> pl.DataFrame | None:
        """What is known about each action, in the order of their indices."""

    @property
    def warnings(self) -> tuple[str, ...]: ...

    def read(self) -> list[pl.Expr]:
        """ACTION and AVAILABLE, and CLICKED for slates, from the table's own columns."""


def action_reader(table: "Table", columns: "Columns", items: "Table | None" = None) -> ActionReader:
    """`items` is the table of --action-features."""
    from nextbest.actions.amounts import survey_amounts
    from nextbest.actions.candidates import holds_records
    from nextbest.actions.choices import survey_choices
    from nextbest.actions.items import survey_items

    described = items is not None or columns.clicked
    if columns.continuous and described:
        raise InputError(
            "--continuous is for amounts, which have no --action-features or --clicked."
        )
    if columns.continuous:
        return survey_amounts(table, columns)
    if described or holds_records(table, columns.available):
        return survey_items(table, columns, items)
    return survey_choices(table, columns)
