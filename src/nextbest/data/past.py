"""The past of every row of a log, or of a table that a policy is to decide on."""

from dataclasses import replace

import numpy as np
import polars as pl

from nextbest.data import spellings
from nextbest.data.actions.kinds import Actions
from nextbest.data.columns import Columns, flag
from nextbest.data.history import History, Past
from nextbest.data.kinds import Kind
from nextbest.data.layout import ACTION, REWARD, ROW, STEP, TIME
from nextbest.data.log import Log
from nextbest.data.roles import CUT, ENDS, EVERY_EPISODE, KEY, episode_key, time_order
from nextbest.data.survey import Wanted, survey
from nextbest.data.table import Table
from nextbest.errors import InputError

ROLES = ("episode", "time", "action", "reward", "terminal")  # those that a journal names itself


def with_history(log: Log, history: History) -> Log:
    """Return the log with a feature for each summary of the history."""
    if history.recalls:
        log = log.with_parts(lambda part: part.with_columns(history.columns(past_of(log, part))))
    return replace(log, features=log.features | history.kinds, history=history)


def succeeding(history: History, earlier: History, its: Columns, own: Columns) -> History:
    """Keep an earlier run's column names, so that its tables also serve its successor."""
    flags = {*ROLES, "truncated", "date_format"}
    named, names = (each.model_dump(include=flags, exclude_none=True) for each in (its, own))
    former = earlier.former or named
    return history if former == names else history.model_copy(update={"former": former})


def own_features(log: Log) -> dict[str, Kind]:
    """Return the features that are columns of the table, and not computed from history."""
    recalled = log.history.kinds if log.history else {}
    return {name: kind for name, kind in log.features.items() if name not in recalled}


def past_of(log: Log, rows: pl.DataFrame) -> Past:
    """Collect the past of whole episodes of a log. A row that is only a state has one too."""
    acted, actions = rows[ACTION].is_not_null().to_numpy(), log.actions
    taken, labels, amounts = rows[ACTION].drop_nulls().to_numpy(), np.empty(0, object), {}
    if actions.is_continuous:
        amounts = dict(zip(actions.parts, taken.T, strict=True))
    else:
        known = actions.by_index(log.items)
        labels = np.array([spellings.label_of(label) for label in known], object)[taken]
    reward = log.sign * rows[REWARD].to_numpy()[acted]
    return Past(labels, amounts, reward, acted.cumsum() - acted, rows[STEP].to_numpy())


def recalled(history: History, table: Table, columns: Columns, actions: Actions) -> list[pl.Series]:
    """Compute the history's columns for a table that a policy is to decide on, in its order."""
    if table.origin:
        own = {role: table.origin.roles[role] for role in ROLES}
        columns = Columns.model_validate(own)
    elif history.former and not _has_roles(table, columns):
        former = Columns.model_validate(history.former)
        columns = former if _has_roles(table, former) else columns
    rows = _in_episodes(table, columns, actions)
    labels, amounts = np.empty(0, object), {}
    if actions.is_continuous:
        amounts = {name: rows[ACTION].struct[name].to_numpy() for name in actions.parts}
    else:
        labels = rows[ACTION].to_numpy()
    past = Past(
        labels, amounts, rows[REWARD].to_numpy(), np.arange(len(rows)), rows[STEP].to_numpy()
    )
    order = rows[ROW].arg_sort()
    return [column[order] for column in history.columns(past)]


def _has_roles(table: Table, columns: Columns) -> bool:
    """The action is left out, as it may be spread over several columns."""
    names = columns.episode, columns.time, columns.reward
    return all(table.flattened().find(name) for name in names if name)


def _in_episodes(table: Table, columns: Columns, actions: Actions) -> pl.DataFrame:
    """Sort a table's rows as a log's. A blank action is a step of which nothing is known."""
    table = replace(table, date_format=table.date_format or columns.date_format).flattened()
    sources = _action_columns(table, columns, actions)
    names = {role: _needed(table, columns, role) for role in ("episode", "time", "reward")}
    marks = {ENDS: "terminal", CUT: "truncated"}
    if columns.truncated == EVERY_EPISODE:
        del marks[CUT]
    # Beside an episode's id, endings only matter where the id is used again.
    endings = {
        mark: table.find(name) if columns.episode else _needed(table, columns, role)
        for mark, role in marks.items()
        if (name := getattr(columns, role))
    }
    wanted: dict[str | None, Wanted] = {names["reward"]: "number", names["time"]: "order"}
    wanted |= dict.fromkeys(endings.values(), "boolean")
    wanted |= dict.fromkeys(sources if actions.is_continuous else (), "number")
    readings = survey(table, {name: kind for name, kind in wanted.items() if name}, {})
    if actions.is_continuous:
        pairs = zip(actions.parts, sources, strict=True)
        action = pl.struct(readings[source].value.alias(name) for name, source in pairs)
    else:
        action = _label(table, sources, actions)
    cells = {ENDS: pl.lit(False), CUT: pl.lit(False), KEY: pl.lit(0)}
    cells |= {mark: readings[n].value.fill_null(0) != 0 for mark, n in endings.items() if n}
    cells |= {KEY: episode_key(table, names["episode"])} if names["episode"] else {}
    cells |= {ACTION: action, REWARD: readings[str(names["reward"])].value}
    cells |= {TIME: time_order(table, names["time"], readings)}
    rows = table.collect(table.frame.select(ROW, **cells))
    alone = pl.col(KEY).is_null()  # as a request without an episode is
    message = f'"{names["time"]}" is blank, but a run with history needs it. Correct the row.'
    table.forbid(rows, pl.col(TIME).is_null() & ~alone, message)
    rows = rows.sort(KEY, TIME, ROW)
    ended = (pl.col(ENDS) | pl.col(CUT)).shift(1, fill_value=False)
    first = pl.col(KEY).ne_missing(pl.col(KEY).shift(1)) | ended | alone
    place = pl.int_range(pl.len())
    return rows.with_columns((place - pl.when(first).then(place).forward_fill()).alias(STEP))


def _needed(table: Table, columns: Columns, role: str) -> str | None:
    name = getattr(columns, role)
    return name and _column(table, name, role)


def _column(table: Table, name: str, role: str) -> str:
    if found := table.find(name):
        return found
    blanks = "; a row that is still to be decided may leave it blank" * (
        role in ("action", "reward")
    )
    raise InputError(
        f'{table.name} has no column "{name}" ({flag(role)}), from which a run with history reads '
        f"each row's past. Add it{blanks}."
    )


def _action_columns(table: Table, columns: Columns, actions: Actions) -> list[str]:
    """One column, or one for each amount or lever."""
    parts = actions.parts
    action = str(columns.action)
    if not parts or (len(parts) == 1 and table.find(action)):
        return [_column(table, action, "action")]
    return [table.find(f"{action}.{part}") or _column(table, part, "action") for part in parts]


def _label(table: Table, sources: list[str], actions: Actions) -> pl.Expr:
    """The action as text. Each distinct one is spelled once, as `decide` would spell it."""
    for name in sources:
        if (dtype := table.schema[name]).is_nested():
            raise InputError(f'{table.name}: "{name}" holds {dtype}, not one action.')
    texts = [spellings.label(pl.col(name)).fill_null("") for name in sources]
    if not (levers := actions.parts):
        return texts[0]
    key = pl.concat_str(texts, separator="\0")
    found = table.collect(table.frame.select(key).unique()).to_series()
    spelled = [actions.text_of(dict(zip(levers, k.split("\0"), strict=True))) for k in found]
    return key.replace_strict(found, spelled, return_dtype=pl.String)
