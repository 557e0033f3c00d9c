"""The kinds of action, and which of them a table holds."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from nextbest.data.actions.amounts import Amounts, survey_amounts
from nextbest.data.actions.choices import Choices, Levers, survey_choices, survey_levers
from nextbest.data.actions.items import Items, Slates, holds_records, survey_items
from nextbest.data.actions.space import LoggedActions
from nextbest.data.columns import Columns
from nextbest.data.table import Table
from nextbest.errors import InputError


def _class_of(given: Any) -> Any:
    """Levers are stored with the kind "choices", and are told apart by their fields."""
    fields = given if isinstance(given, dict) else getattr(given, "__dict__", {})
    return "levers" if "levers" in fields else fields.get("kind")


Actions = Annotated[
    Annotated[Choices, Tag("choices")]
    | Annotated[Levers, Tag("levers")]
    | Annotated[Amounts, Tag("amounts")]
    | Annotated[Items, Tag("items")]
    | Annotated[Slates, Tag("slates")],
    Discriminator(_class_of),
]


def survey_actions(table: Table, columns: Columns, items: Table | None) -> LoggedActions[Actions]:
    """Find which kind of action a table holds. `items` is the table of --action-features."""

    described = items is not None or columns.clicked
    if columns.continuous and described:
        raise InputError(
            "--continuous is for amounts, which have no --action-features or --clicked."
        )
    if columns.continuous:
        return survey_amounts(table, columns)
    if described or holds_records(table, columns.available):
        return survey_items(table, columns, items)
    return survey_levers(table, columns) or survey_choices(table, columns)
