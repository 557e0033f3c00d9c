"""The kinds of action, and which of them a table holds."""

from typing import Annotated, Protocol

import polars as pl
from pydantic import Field

from nextbest.actions.amounts import Amounts, survey_amounts
from nextbest.actions.candidates import holds_records
from nextbest.actions.choices import Choices, survey_choices
from nextbest.actions.items import Items, Slates, survey_items
from nextbest.errors import InputError
from nextbest.tables.columns import Columns
from nextbest.tables.table import Table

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


def action_reader(table: Table, columns: Columns, items: Table | None = None) -> ActionReader:
    """`items` is the table of --action-features."""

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
