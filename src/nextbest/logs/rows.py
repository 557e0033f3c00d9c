"""Type each row's cells by their roles, and refuse the values that cannot be right."""

from collections.abc import Mapping

import polars as pl

from nextbest.errors import InputError
from nextbest.logs.roles import EVERY_EPISODE, Roles
from nextbest.logs.waiting import WAITING
from nextbest.tables import spellings
from nextbest.tables.columns import Columns
from nextbest.tables.counting import Wanted
from nextbest.tables.features import declared_kinds
from nextbest.tables.kinds import KINDS, Kind
from nextbest.tables.layout import (
    ACTION,
    GROUP,
    METRIC,
    PROPENSITY,
    REWARD,
    ROW,
    TIME,
    UNIT,
    WEIGHT,
)
from nextbest.tables.limits import MOST_EXACT
from nextbest.tables.survey import Reading, survey
from nextbest.tables.table import Table

# Columns that exist only until the rows are arranged into episodes.
KEY, ENDS, CUT, NAMED, TAKEN, NEXT = "@key", "@ends", "@cut", "@named", "@taken", "@next "


def type_rows(
    roles: Roles, actions: list[pl.Expr], kinds: Mapping[str, Kind], known: Mapping[str, str]
) -> tuple[pl.LazyFrame, dict[str, Reading]]:
    """Return a query for the typed rows, and how each of the table's columns is read.

    `actions` are the cells of `LoggedActions`. `kinds` and the `known` spellings come from a policy
    that is to see these rows.
    """
    table, columns = roles.table, roles.columns
    seen, declared = [*roles.features, *roles.confounders], declared_kinds(table, columns)
    wanted: dict[str, Wanted] = {name: declared.get(name) for name in seen}
    wanted |= kinds
    truncated = None if columns.truncated == EVERY_EPISODE else columns.truncated
    numbers = (columns.reward, columns.propensity, columns.weight, *columns.metrics)
    wanted |= {name: "number" for name in numbers if isinstance(name, str)}
    wanted |= {name: "boolean" for name in (columns.terminal, truncated) if name is not None}
    if columns.time:
        wanted[columns.time] = "order"
    readings = survey(table, wanted, known)

    def value(name: str | float | None, default: float | None) -> pl.Expr:
        if isinstance(name, str):
            return readings[name].value
        return pl.lit(default if name is None else name, pl.Float64)

    reward = value(columns.reward, None)
    ends, cut = value(columns.terminal, 0), value(truncated, 0)
    cells = {name: readings[name].value for name in seen}
    cells |= _successors(roles, readings, seen) | _groups(roles, {n: readings[n] for n in seen})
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


def _groups(roles: Roles, known: Mapping[str, Reading]) -> dict[str, pl.Expr]:
    labels = roles.table.matches(roles.columns.categorical)
    others = [name for name in roles.groups if name not in known]
    wanted: dict[str, Wanted] = {name: "label" if name in labels else None for name in others}
    readings = {**known, **(survey(roles.table, wanted) if wanted else {})}
    if name := next((n for n in roles.groups if KINDS[readings[n].kind].is_nested), None):
        raise InputError(
            f'{roles.table.name}: "{name}" holds lists, but --segments and --protected need one '
            "value in a row. To keep it from the policy, pass it to --ignore."
        )
    return {GROUP + n: KINDS[readings[n].kind].native(readings[n].value) for n in roles.groups}


def _successors(roles: Roles, readings: dict[str, Reading], seen: list[str]) -> dict[str, pl.Expr]:
    """The next state's cells, each read as its twin is."""
    twins = {twin: name for name, twin in roles.successors.items() if name in seen}
    known = {twin: how for twin, name in twins.items() if (how := readings[name].spelling)}
    found = survey(roles.table, {twin: readings[name].kind for twin, name in twins.items()}, known)
    return {NEXT + name: found[twin].value for twin, name in twins.items()}


def time_order(table: Table, name: str | None, readings: dict[str, Reading]) -> pl.Expr:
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
    """Ids stay as they were written: 007 is not 7, and a long id keeps its last digit.

    But 5.0 is 5, as one blank makes pandas write a whole file's ids.
    """
    cell, dtype = pl.col(name), table.schema[name]
    if dtype == pl.String:
        return spellings.label(cell).replace("nan", None)
    return cell.fill_nan(None) if dtype.is_float() else cell


def _unit_number(table: Table, name: str) -> pl.Expr:
    """The same in every part of the log. A blank stays blank."""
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
    acted = pl.col(ACTION).is_not_null()

    def demand(name: object, cell: str, sound: pl.Expr, rule: str, where: pl.Expr = acted) -> None:
        if isinstance(name, str):
            wrong = where & ~sound.fill_null(False)
            shown = pl.col(cell).cast(pl.String).str.strip_suffix(".0")
            table.forbid(rows, wrong, f'"{name}" is <cell>, but {rule}.', cell=shown)

    reward, propensity, weight = pl.col(REWARD), pl.col(PROPENSITY), pl.col(WEIGHT)
    rule = (
        "a decision needs its reward. If it is not known, pass --missing-reward skip to leave "
        "such rows out; if a blank means that nothing was earned, write 0"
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
