"""Match the roles that a user named to a table's columns, and type each row's cells by them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from nextbest.data import spellings
from nextbest.data.actions.choices import lever_columns
from nextbest.data.columns import Columns, flag
from nextbest.data.features import declared_kinds, find_features
from nextbest.data.kinds import KINDS, Kind
from nextbest.data.layout import (
    ACTION,
    GROUP,
    METRIC,
    MOST_EXACT,
    PROPENSITY,
    REWARD,
    ROW,
    TIME,
    UNIT,
    WEIGHT,
)
from nextbest.data.outcomes import CENSORED, WAITING
from nextbest.data.survey import Reading, Wanted, survey
from nextbest.data.table import Table, fold
from nextbest.errors import InputError, listing

OPTIONAL: tuple[str, ...] = (
    "episode",
    "time",
    "propensity",
    "available",
    "weight",
    "terminal",
    "truncated",
    "unit",
)
OPTIONAL += ("count", "censored")
MAP_FIELDS = 256  # a struct with more numeric fields than this is a map from id to score
EVERY_EPISODE = "all"

# Columns that exist only until the rows are arranged into episodes.
KEY, ENDS, CUT, NAMED, TAKEN, NEXT = "@key", "@ends", "@cut", "@named", "@taken", "@next "


@dataclass(frozen=True)
class Roles:
    """Which of a table's columns has each role."""

    table: Table  # with its structs flattened
    columns: Columns  # spelled as the table spells them, and without the empty ones
    features: list[str]
    confounders: list[str]  # among them the protected columns
    groups: list[str]  # the columns that results are shown by
    successors: dict[str, str]  # the column that holds each feature's next value
    notes: list[str]


def assign_roles(table: Table, given: Columns, needed: Mapping[str, Kind]) -> Roles:
    """Find the column for each flag. The columns that are left over are the features.

    The `needed` columns, which a policy reads, are features whatever the flags say.
    """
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
    named = _find_columns(table, given, several=bool(given.continuous or levers))
    taken = {name for name in named.values() if isinstance(name, str)} | set(levers)
    if named["reward"] in levers:
        raise InputError(f'"{named["reward"]}" cannot be both --action and --reward.')
    if given.continuous:
        taken |= set(table.matching(str(given.action).split(","), "--action"))
    notes = []
    for role in _empty_roles(table, named):
        notes.append(f'"{named[role]}" is empty throughout, so {flag(role)} counts as not given.')
        named[role] = None
    named["metrics"] = _metrics(table, given, needed)
    taken |= set(named["metrics"])
    columns = given.model_copy(update=named)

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
    taken |= set(_after(table, columns, needed))
    unseen = dict.fromkeys(table.matching(columns.confounders, "--confounders") + protected)
    confounders = [name for name in unseen if name not in taken]
    chosen = (
        table.schema if columns.features is None else table.matching(columns.features, "--features")
    )
    features = [name for name in chosen if name not in taken and name not in confounders]
    rims = [table.need(name, "--bounds") for name in columns.bound_columns]
    features += [
        name
        for name in dict.fromkeys([*needed, *rims])
        if name not in features and name not in confounders
    ]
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


def _after(table: Table, given: Columns, needed: Mapping[str, Kind]) -> list[str]:
    after = table.matching(given.after, "--after")
    before = {"a feature": (*(given.features or ()), *needed)}
    before |= {
        flag(role): getattr(given, role) for role in ("confounders", "protected", "segments")
    }
    for role, names in before.items():
        if name := next((name for name in map(table.find, names) if name in after), None):
            raise InputError(
                f'"{name}" is both --after and {role}, but what was recorded after a decision '
                f"cannot bear on it. Leave it out of --after, or train without it as {role}."
            )
    return after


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
    """Name the columns to keep whole: labels that look like JSON, and ignored columns."""
    labels = [name for name in table.matches(given.categorical) if table.schema[name] == pl.String]
    labels += table.matches(given.text)
    named = [*needed, *(given.features or ()), *given.confounders, *given.categorical]
    named += [*given.protected, *given.segments]
    named += [value for value in given.given().values() if isinstance(value, str)]
    ignored = table.matches((*given.ignore, *given.after))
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
    """Map each role to its column. An --action of `several` columns stays as given."""
    named: dict[str, Any] = {}
    for role in ("action", "reward", *OPTIONAL, "next_action", "clicked"):
        name = getattr(given, role)
        if not isinstance(name, str) or (role == "action" and several):
            continue
        if role == "truncated" and name == EVERY_EPISODE:
            continue
        number = _fraction(name) if role == "propensity" and table.find(name) is None else None
        named[role] = table.need(name, flag(role)) if number is None else number
    if named.get("action") == named["reward"]:
        raise InputError(f'"{named["reward"]}" cannot be both --action and --reward.')
    return named


def _fraction(text: str) -> float | None:
    """A number written as 0.25 or 1/4."""
    above, _, below = text.partition("/")
    try:
        return float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        return None


def _empty_roles(table: Table, assigned: dict[str, Any]) -> list[str]:
    """Return the optional roles whose column is blank throughout."""

    def filled(name: str) -> pl.Expr:
        cell, dtype = pl.col(name), table.schema[name]
        if dtype == pl.String:
            return spellings.tidy(cell, spellings.NO_VALUE).count()
        if dtype == pl.List:
            return (cell.list.len() > 0).sum()
        return (cell.fill_nan(None) if dtype.is_float() else cell).count()

    named = {role: assigned[role] for role in OPTIONAL if isinstance(assigned.get(role), str)}
    query = table.frame.select(pl.len(), **{role: filled(name) for role, name in named.items()})
    counts = table.collect(query).row(0, named=True)
    if not counts["len"]:
        raise InputError(f"{table.name} has no rows. A log needs at least one decision.")
    return [role for role in named if not counts[role]]


def type_rows(
    roles: Roles, actions: list[pl.Expr], kinds: Mapping[str, Kind], known: Mapping[str, str]
) -> tuple[pl.LazyFrame, dict[str, Reading]]:
    """Return a query for the typed rows, and how each of the table's columns is read.

    `actions` are the cells of `LoggedActions`. `kinds` and the `known` spellings come from a policy
    that is to see these rows.
    """
    table, columns = roles.table, roles.columns
    state, declared = [*roles.features, *roles.confounders], declared_kinds(table, columns)
    wanted: dict[str, Wanted] = {name: declared.get(name) for name in state}
    wanted |= kinds
    truncated = None if columns.truncated == EVERY_EPISODE else columns.truncated
    numbers = (columns.reward, columns.propensity, columns.weight, *columns.metrics)
    wanted |= {name: "number" for name in numbers if isinstance(name, str)}
    wanted |= {
        name: "boolean"
        for name in (columns.terminal, truncated, columns.censored)
        if name is not None
    }
    if columns.time:
        wanted[columns.time] = "order"
    readings = survey(table, wanted, known)

    def value(name: str | float | None, default: float | None) -> pl.Expr:
        if isinstance(name, str):
            return readings[name].value
        return pl.lit(default if name is None else name, pl.Float64)

    reward = value(columns.reward, None)
    ends, cut = value(columns.terminal, 0), value(truncated, 0)
    cells = {name: readings[name].value for name in state}
    cells |= _successors(roles, readings, state) | _group_cells(
        roles, {n: readings[n] for n in state}
    )
    cells |= {
        REWARD: 0 - reward if columns.minimize else reward,
        PROPENSITY: value(columns.propensity, None),
        WEIGHT: value(columns.weight, 1),
        TIME: time_order(table, columns.time, readings),
        ENDS: ends.fill_null(0) != 0,
        CUT: cut.fill_null(0) != 0,
    }
    for name, mark in ((columns.terminal, ends), (truncated, cut)):
        if name:
            message = f'"{name}" is <cell>, but an ending is true or false. Correct the row.'
            table.forbid(table.frame, ~mark.is_in([0.0, 1.0]), message, cell=pl.col(name))
    if columns.censored:
        cells[CENSORED] = readings[columns.censored].value
    if columns.episode:
        cells[KEY] = episode_key(table, columns.episode)
    cells |= {METRIC + name: readings[name].value for name in columns.metrics}
    if columns.unit:
        cells[UNIT] = _unit_number(table, columns.unit)
    if columns.next_action:
        cells[NAMED], cells[TAKEN] = (
            _comparable(table, name) for name in (columns.next_action, str(columns.action))
        )
        marker = spellings.label_of(columns.end_marker)
        cells[ENDS] |= cells[NAMED].eq_missing(marker or None)
    return table.frame.select(ROW, *actions, *(e.alias(n) for n, e in cells.items())), readings


def _group_cells(roles: Roles, known: Mapping[str, Reading]) -> dict[str, pl.Expr]:
    labels = roles.table.matches(roles.columns.categorical)
    others = [name for name in roles.groups if name not in known]
    wanted: dict[str, Wanted] = {name: "label" if name in labels else None for name in others}
    readings = {**known, **(survey(roles.table, wanted) if wanted else {})}
    if worded := [name for name in roles.groups if readings[name].kind == "text"]:
        readings |= survey(roles.table, dict.fromkeys(worded, "label"))
    if name := next((n for n in roles.groups if KINDS[readings[n].kind].is_nested), None):
        raise InputError(
            f'{roles.table.name}: "{name}" holds lists, but --segments and --protected need one '
            "value in a row. To keep it from the policy, pass it to --ignore."
        )
    return {GROUP + n: KINDS[readings[n].kind].native(readings[n].value) for n in roles.groups}


def _successors(roles: Roles, readings: dict[str, Reading], state: list[str]) -> dict[str, pl.Expr]:
    """Return the next state's cells, each read as the same feature of this state is."""
    twins = {twin: name for name, twin in roles.successors.items() if name in state}
    known = {twin: how for twin, name in twins.items() if (how := readings[name].spelling)}
    next_readings = survey(
        roles.table, {twin: readings[name].kind for twin, name in twins.items()}, known
    )
    return {NEXT + name: next_readings[twin].value for twin, name in twins.items()}


def time_order(table: Table, name: str | None, readings: dict[str, Reading]) -> pl.Expr:
    """Return values that sort the rows by this column, or else by their place in the source."""
    if name is None:
        return pl.col(ROW)
    # Counters and timestamps in nanoseconds are too fine for a float.
    cell, dtype, value = pl.col(name), table.schema[name], readings[name].value
    if (dtype.is_integer() and dtype != pl.Int128) or dtype == pl.Datetime:
        return cell.to_physical()
    if dtype.is_float() or readings[name].kind == "date":
        return value
    if (table.collect(table.frame.select(value.abs().max())).item() or 0) < MOST_EXACT:
        return value
    whole = spellings.label(cell).cast(pl.Int64, strict=False)
    message = (
        f'"{name}" is <cell>, in a column whose numbers are too long to order unless all are '
        "whole, with up to 19 digits. Write every time in the same unit, with all its digits."
    )
    table.forbid(table.frame, value.is_not_null() & whole.is_null(), message, cell=cell)
    return whole


def episode_key(table: Table, name: str) -> pl.Expr:
    """Return a column's ids as they were written: 007 is not 7, and a long id stays exact.

    But 5.0 is 5, since one blank makes pandas write a whole file's ids as floats.
    """
    cell, dtype = pl.col(name), table.schema[name]
    if dtype == pl.String:
        return spellings.label(cell).replace("nan", None)
    return cell.fill_nan(None) if dtype.is_float() else cell


def _unit_number(table: Table, name: str) -> pl.Expr:
    """Number each unit by its first row, alike in every part. A blank stays blank."""
    if table.schema[name].is_nested():
        raise InputError(f'{table.name}: "{name}" holds lists, but --unit needs one id in a row.')
    key = episode_key(table, name)
    firsts = table.frame.group_by(key.alias(KEY)).agg(pl.col(ROW).min()).drop_nulls()
    keys, rows = table.collect(firsts)
    return key.replace_strict(keys, rows, default=None, return_dtype=pl.Int64)


def _comparable(table: Table, name: str) -> pl.Expr:
    if name not in table.schema or table.schema[name].is_nested():
        raise InputError(f"{table.name}: --next-action needs actions that are single labels.")
    return spellings.label(pl.col(name))


def check_rows(table: Table, columns: Columns, rows: pl.DataFrame) -> None:
    """Refuse the first reward, propensity, weight, time or id that cannot be right."""
    acted = pl.col(ACTION).is_not_null()

    def demand(name: object, cell: str, sound: pl.Expr, rule: str, where: pl.Expr = acted) -> None:
        if isinstance(name, str):
            wrong = where & ~sound.fill_null(False)
            shown = pl.col(cell).cast(pl.String).str.strip_suffix(".0")
            table.forbid(rows, wrong, f'"{name}" is <cell>, but {rule}.', cell=shown)

    reward, propensity, weight = pl.col(REWARD), pl.col(PROPENSITY), pl.col(WEIGHT)
    rule = (
        "a decision needs its reward. If it is not known, pass --missing-reward skip, and "
        "like rows will stand in for it; if a blank means that nothing was earned, write 0"
    )
    demand(columns.reward, REWARD, reward.is_not_null(), rule, acted & ~pl.col(WAITING))
    rule = "a reward must be a finite number. Correct the row"
    demand(columns.reward, REWARD, reward.abs() < 1e30, rule, reward.is_not_null())
    most = float("inf") if columns.continuous else 1 + 1e-6
    needed = "a density above 0" if columns.continuous else "a probability above 0 and at most 1"
    if isinstance(columns.propensity, float) and not 0 < columns.propensity < most:
        raise InputError(f"--propensity is {columns.propensity:g}, but it must be {needed}.")
    rule = (
        f"a logged action needs {needed}"
        + ("" if columns.continuous else ", and not a percentage or a weight such as 1 / p")
        + ". Correct the row, or leave out --propensity to have the probabilities estimated"
    )
    demand(columns.propensity, PROPENSITY, (propensity > 0) & (propensity < most), rule)
    rule = "a weight must be a finite number, 0 or more. Correct the row"
    demand(columns.weight, WEIGHT, (weight >= 0) & weight.is_finite(), rule)
    everywhere = pl.lit(True)
    rule = "every row needs its place in time. Correct the row, or leave out --time"
    demand(columns.time, TIME, pl.col(TIME).is_not_null(), rule, everywhere)
    rule = "every row needs its episode. Correct the row"
    demand(columns.episode, KEY, pl.col(KEY).is_not_null(), rule, everywhere)
    rule = "every decision needs its unit. Correct the row, or leave out --unit"
    demand(columns.unit, UNIT, pl.col(UNIT).is_not_null(), rule)
    rule = "a metric must be a finite number. Correct the row"
    for name in columns.metrics:
        demand(
            name, METRIC + name, pl.col(METRIC + name).fill_null(0).abs() < 1e30, rule, everywhere
        )
