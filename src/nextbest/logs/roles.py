"""Match the roles that a user named to the columns that a table has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from nextbest.actions.levers import lever_columns
from nextbest.errors import InputError, listing
from nextbest.tables import spellings
from nextbest.tables.columns import Columns, flag
from nextbest.tables.features import find_features
from nextbest.tables.kinds import Kind
from nextbest.tables.table import Table, fold

OPTIONAL = ("episode", "time", "propensity", "available", "weight", "terminal", "truncated", "unit")
MAP_FIELDS = 256  # a struct with more numeric fields than this is a map from id to score
EVERY_EPISODE = "all"


@dataclass(frozen=True)
class Roles:
    table: Table  # with its structs flattened
    columns: Columns  # spelled as the table spells them, and without the empty ones
    features: list[str]
    confounders: list[str]  # among them the protected columns
    groups: list[str]  # the columns that results are shown by
    successors: dict[str, str]  # the column that holds each feature's next value
    notes: list[str]


def assign_roles(table: Table, given: Columns, needed: Mapping[str, Kind]) -> Roles:
    """The `needed` columns are features whatever else the flags say."""
    for role in ("action", "reward"):
        if getattr(given, role) is None:
            raise InputError(
                f"{table.name}: {flag(role)} is missing. Name one of {listing(table.schema)}."
            )
    whole = [given.available, given.next_action, given.clicked, *given.lists]
    whole += [None if given.continuous else given.action]
    whole += _untouched(table, given, needed)
    table = find_features(table, needed, *whole, *_maps(table))
    levers = [] if given.continuous else lever_columns(table, str(given.action))
    found = _find_columns(table, given, several=bool(given.continuous or levers))
    taken = {name for name in found.values() if isinstance(name, str)} | set(levers)
    if found["reward"] in levers:
        raise InputError(f'"{found["reward"]}" cannot be both --action and --reward.')
    if given.continuous:
        taken |= set(table.matching(str(given.action).split(","), "--action"))
    notes = []
    for role in _empty_roles(table, found):
        notes.append(f'"{found[role]}" is empty throughout, so {flag(role)} counts as not given.')
        found[role] = None
    found["metrics"] = _metrics(table, given, needed)
    taken |= set(found["metrics"])
    columns = given.model_copy(update=found)

    prefix = columns.next_prefix
    twins = {name: table.find(prefix + name) for name in table.schema} if prefix else {}
    successors = {name: twin for name, twin in twins.items() if twin}
    if prefix and not successors:
        raise InputError(
            f'{table.name}: no column has a twin that starts with "{prefix}" (--next-prefix). '
            f"Name them as {prefix}x beside x."
        )
    protected = _groups(table, columns, "protected")
    groups = list(dict.fromkeys(_groups(table, columns, "segments") + protected))
    taken |= {*successors.values(), *set(table.matching(columns.ignore, "--ignore")) - {*protected}}
    unseen = dict.fromkeys(table.matching(columns.confounders, "--confounders") + protected)
    confounders = [name for name in unseen if name not in taken]
    chosen = (
        table.schema if columns.features is None else table.matching(columns.features, "--features")
    )
    features = [name for name in chosen if name not in taken and name not in confounders]
    features += [name for name in needed if name not in features and name not in confounders]
    if both := [name for name in protected if columns.features and name in chosen]:
        notes.append(f"--protected keeps {listing(both)} out of the features.")
    return Roles(table, columns, features, confounders, groups, successors, notes)


def _groups(table: Table, columns: Columns, role: str) -> list[str]:
    names = table.matching(getattr(columns, role), flag(role))
    outcomes = (*str(columns.action).split(","), columns.reward, columns.clicked, *columns.metrics)
    if name := next((name for name in names if name in outcomes), None):
        raise InputError(
            f'{flag(role)} names "{name}", which is known only after the decision. Its groups '
            "would show a lift that the policy cannot have. Name a column that came before."
        )
    return names


def _metrics(table: Table, given: Columns, needed: Mapping[str, Kind]) -> tuple[str, ...]:
    metrics = table.matching(given.metrics, "--metrics")
    # A pattern such as x* passes over columns that have a role, but a name is a contradiction.
    named = {table.find(name) for name in (*(given.features or ()), *given.confounders, *needed)}
    if name := next((name for name in metrics if name in named), None):
        raise InputError(
            f'"{name}" is both a metric and a feature. A metric is an outcome, which nothing may '
            "see before the decision. Leave it out of --metrics, or train without it as a feature."
        )
    return tuple(metrics)


def _untouched(table: Table, given: Columns, needed: Mapping[str, Kind]) -> list[str]:
    """Columns not to take apart: labels that look like JSON, and those that nothing is to see."""
    labels = [name for name in table.matches(given.categorical) if table.schema[name] == pl.String]
    named = [*needed, *(given.features or ()), *given.confounders, *given.categorical]
    named += [*given.protected, *given.segments]
    named += [value for value in given.given().values() if isinstance(value, str)]
    ignored = table.matches(given.ignore)
    return labels + [n for n in ignored if not any(fold(n) + "." in fold(own) for own in named)]


def _maps(table: Table) -> list[str]:
    return [
        name
        for name, dtype in table.schema.items()
        if isinstance(dtype, pl.Struct)
        and len(dtype.fields) > MAP_FIELDS
        and all(field.dtype.is_numeric() for field in dtype.fields)
    ]


def _find_columns(table: Table, given: Columns, several: bool) -> dict[str, Any]:
    """Where --action names `several` columns, it stays as it was given."""
    found: dict[str, Any] = {}
    for role in ("action", "reward", *OPTIONAL, "next_action", "clicked"):
        name = getattr(given, role)
        if not isinstance(name, str) or (role == "action" and several):
            continue
        if role == "truncated" and name == EVERY_EPISODE:
            continue
        number = _fraction(name) if role == "propensity" and table.find(name) is None else None
        found[role] = table.need(name, flag(role)) if number is None else number
    if found.get("action") == found["reward"]:
        raise InputError(f'"{found["reward"]}" cannot be both --action and --reward.')
    return found


def _fraction(text: str) -> float | None:
    """A number written as 0.25 or 1/4."""
    above, _, below = text.partition("/")
    try:
        return float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        return None


def _empty_roles(table: Table, found: dict[str, Any]) -> list[str]:
    def filled(name: str) -> pl.Expr:
        cell, dtype = pl.col(name), table.schema[name]
        if dtype == pl.String:
            return spellings.tidy(cell, spellings.NO_VALUE).count()
        if dtype == pl.List:
            return (cell.list.len() > 0).sum()
        return (cell.fill_nan(None) if dtype.is_float() else cell).count()

    named = {role: found[role] for role in OPTIONAL if isinstance(found.get(role), str)}
    query = table.frame.select(pl.len(), **{role: filled(name) for role, name in named.items()})
    counts = table.collect(query).row(0, named=True)
    if not counts["len"]:
        raise InputError(f"{table.name} has no rows. A log needs at least one decision.")
    return [role for role in named if not counts[role]]
