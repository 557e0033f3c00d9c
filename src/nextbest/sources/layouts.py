"""Rewrite a journal's rows in the layout of a table, and put them below it."""

from dataclasses import replace
from typing import Any

import polars as pl

from nextbest.actions.candidates import holds_records
from nextbest.actions.levers import survey_levers
from nextbest.errors import InputError, listing
from nextbest.journal.log import JournalRows
from nextbest.journal.roles import LAYOUT
from nextbest.logs.episodes import has_endings
from nextbest.logs.roles import EVERY_EPISODE
from nextbest.logs.rows import episode_key, time_order
from nextbest.sources.types import alike
from nextbest.tables import spellings
from nextbest.tables.columns import Columns
from nextbest.tables.kinds import KIND_FLAGS, MAP, Kind
from nextbest.tables.layout import ROW
from nextbest.tables.survey import survey
from nextbest.tables.table import Table, fold, reading

OWN = "@journal "  # the prefix of a column for a role that the table has no column for
Cells = dict[str, tuple[pl.Expr, pl.Expr]]  # for a role, the table's cells and the journal's


def below(table: Table, journal: Table) -> Table:
    """Put a journal's rows below a table's. A column that one lacks is blank in its rows."""
    spare = {fold(name): name for name in table.schema if name not in journal.schema}
    names = {
        n: spare.pop(fold(n)) for n in journal.schema if n not in table.schema and fold(n) in spare
    }
    frames = [table.frame, journal.frame.rename(names).with_columns(pl.col(ROW) + table.rows)]
    every = list(dict.fromkeys(name for frame in frames for name in frame.collect_schema()))
    blanks = pl.LazyFrame(schema=dict.fromkeys(every, pl.Null))
    name = f"{table.name} and {journal.name}"
    with reading(name):
        padded = [pl.concat([blanks, frame], how="diagonal_relaxed") for frame in frames]
        frame = pl.concat(alike(padded), how="vertical_relaxed")
        frame.collect_schema()
    return replace(table, name=name, frame=frame, pieces=(*table.pieces, *journal.pieces))


def in_one_layout(
    table: Table, layout: Columns, later: JournalRows
) -> tuple[Table, dict[str, Any]]:
    """Both in one table, and the flags that read it."""
    own, journal = later.columns, later.table
    if (layout.continuous, bool(layout.clicked)) != (own.continuous, bool(own.clicked)):
        raise InputError(
            f"{table.name} and {journal.name} hold different kinds of action. Read them apart, "
            "or describe the table's with --continuous or --clicked."
        )
    cells = _episodes(table, layout, own) | _order(table, layout, journal, own)
    cells |= _propensities(table, layout, own) | _available(table, layout, later)
    for role in ("reward", "clicked"):
        if name := getattr(layout, role):
            cells[role] = pl.col(name), pl.col(getattr(own, role))
    names = {role: getattr(layout, role) for role in cells}
    names = {
        r: name if isinstance(name, str) and name in table.schema else OWN + r
        for r, name in names.items()
    }
    actions = _actions(table, layout, journal, own)
    rewritten = [cell.alias(names[role]) for role, (_, cell) in cells.items()]
    used = {
        *(getattr(own, role) for role in LAYOUT),
        *journal.matches(tuple(str(own.action).split(","))),
        *(
            name
            for name in table.schema
            if name in (layout.terminal, layout.truncated, layout.propensity)
        ),
    }
    kept = [name for name in journal.schema if name not in {*used, *names.values(), *actions}]
    frame = journal.frame.select(ROW, *kept, *rewritten, *(c.alias(n) for n, c in actions.items()))

    shared = (name for name in kept if name in table.schema)
    maps: dict[str, Kind] = {name: "map" for name in shared if journal.schema[name] == MAP}
    table = table.with_columns(
        [
            *(cell.alias(names[role]) for role, (cell, _) in cells.items()),
            *(each.value.alias(name) for name, each in survey(table, maps).items()),
        ]
    )
    both = below(table, replace(journal, frame=frame))
    inner: dict[str, Any] = {role: getattr(layout, role) for role in LAYOUT} | names
    inner |= {role: getattr(own, role) for role in (*KIND_FLAGS, "metrics")}
    lists = [name for name in kept if journal.schema[name] == pl.List(pl.String)]
    inner["lists"] = tuple(dict.fromkeys([*own.lists, *lists]))
    if "propensity" not in cells:
        both = replace(both, frame=both.frame.drop(str(layout.propensity), strict=False))
        inner["propensity"] = None
    if layout.truncated == EVERY_EPISODE:
        inner["truncated"] = None
    if not layout.time and own.reward_wait:  # the table does not say how old its rows are
        inner["reward_wait"] = 0.0
    if weight := both.find(own.weight or ""):  # the journal was not thinned out
        cell = pl.when(pl.col(ROW) < table.rows).then(
            survey(both, {weight: "number"})[weight].value
        )
        both = both.with_columns([cell.otherwise(1).alias(weight)])
    if unit := both.find(own.unit or ""):  # where requests named none, each episode is one
        ids = episode_key(both, unit).cast(pl.String)
        later_ids = pl.when(pl.col(ROW) >= table.rows).then(names["episode"])
        both = both.with_columns([ids.fill_null(later_ids)])
    return both, inner


def _actions(table: Table, layout: Columns, journal: Table, own: Columns) -> dict[str, pl.Expr]:
    """The journal's action, for each column that holds the table's."""
    mine, theirs = str(layout.action), str(own.action)
    if mine in table.schema and not (layout.continuous and journal.schema[theirs] == pl.Struct):
        return {mine: pl.col(theirs)}
    parts = {name: pl.col(name) for name in journal.matches(tuple(theirs.split(",")))}
    if isinstance(dtype := journal.schema.get(theirs), pl.Struct):
        parts = {field.name: pl.col(theirs).struct[field.name] for field in dtype.fields}
    ends = {fold(name).rpartition(".")[2]: cell for name, cell in parts.items()}
    columns = table.matching(mine.split(","), "--action")
    if len(columns) == len(ends) == 1:
        return {columns[0]: ends.popitem()[1]}
    if {fold(name).rpartition(".")[2] for name in columns} != set(ends):
        raise InputError(
            f"{table.name} sets {listing(columns)}, but {journal.name} sets {listing(parts)}. "
            "Read them apart."
        )
    return {name: ends[fold(name).rpartition(".")[2]] for name in columns}


def _episodes(table: Table, layout: Columns, own: Columns) -> Cells:
    """Episode ids and endings. No episode runs on from the table into the journal."""
    if not layout.episode and has_endings(layout):
        raise InputError(
            f"{table.name} marks endings, but names no episodes, which it must beside a journal. "
            "Add a column for --episode."
        )
    key = episode_key(table, layout.episode) if layout.episode else pl.col(ROW)
    stretch, ended = pl.col(str(own.episode)), pl.col(str(own.terminal))
    cells = {"episode": (key.cast(pl.String), OWN + stretch.cast(pl.String))}
    if layout.terminal or layout.next_action or layout.truncated == EVERY_EPISODE:
        told = layout.terminal and layout.truncated != EVERY_EPISODE
        cells["terminal"] = pl.col(str(layout.terminal)) if told else pl.lit(False), ended
    else:
        last = pl.col(ROW) == pl.col(ROW).sort_by(str(own.time), ROW).last().over(stretch)
        cells["truncated"] = (
            pl.col(layout.truncated) if layout.truncated else pl.lit(False),
            last & ~ended,
        )
    if layout.next_action:
        following = spellings.label(pl.col(str(own.action))).shift(-1)
        named = following.over(stretch, order_by=[str(own.time), ROW]).fill_null(OWN)
        cells["next_action"] = pl.col(layout.next_action), named
    return cells


def _order(table: Table, layout: Columns, journal: Table, own: Columns) -> Cells:
    """The times. If the table's are numbers, the journal's count on from its highest."""
    readings = survey(table, {layout.time: "order"}) if layout.time else {}
    theirs = pl.col(str(own.time))
    if layout.time and readings[layout.time].kind == "date":
        moment = (readings[layout.time].value * spellings.MICROSECONDS_A_DAY).round().cast(pl.Int64)
        return {"time": (moment.cast(pl.Datetime("us")), theirs)}
    mine = time_order(table, layout.time, readings)
    highest = table.collect(table.frame.select(mine.max())).item() or 0
    return {"time": (mine, theirs.rank("ordinal").cast(pl.Int64) + highest)}


def _propensities(table: Table, layout: Columns, own: Columns) -> Cells:
    """Propensities are logged for every row, or estimated for every row."""
    if layout.propensity is None or own.propensity is None:
        return {}
    mine = layout.propensity
    cell = survey(table, {mine: "number"})[mine].value if isinstance(mine, str) else pl.lit(mine)
    return {"propensity": (cell, pl.col(str(own.propensity)))}


def _available(table: Table, layout: Columns, later: JournalRows) -> Cells:
    """Where only one lists what was available, the other's rows list all its own actions."""
    own, sides = later.columns, ((table, layout), (later.table, later.columns))
    if layout.continuous or (later.items is not None and not (layout.available or own.available)):
        return {}
    if not layout.available and not own.available and "," in str(layout.action):
        return {}

    def taken(side: Table, columns: Columns) -> list[str]:
        plain = columns.model_copy(update={"available": None})
        if later.items is None and (levers := survey_levers(side, plain)):
            return list(map(str, levers.space.labels))
        source, name = (
            (side, str(columns.action))
            if later.items is None
            else (later.items, later.items.need(str(layout.action), "--action"))
        )
        distinct = source.frame.select(spellings.label(pl.col(name))).drop_nulls().unique()
        return sorted(source.collect(distinct).to_series())

    if not layout.available and not own.available and taken(*sides[0]) == taken(*sides[1]):
        return {}

    def listed(side: Table, columns: Columns) -> pl.Expr:
        if not (name := columns.available):
            return pl.lit(taken(side, columns), pl.List(pl.String))
        dtype = side.schema[name]
        return pl.col(name) if holds_records(side, name) else spellings.items(pl.col(name), dtype)

    return {"available": (listed(*sides[0]), listed(*sides[1]))}
