"""A service's journal as a source, alone or below other tables.

A run folder stands for its journal. To read last year's table with this month's journal, the flags
describe the table, and the journal's rows are rewritten in the table's layout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from nextbest.data import spellings
from nextbest.data.actions.choices import survey_levers
from nextbest.data.actions.items import holds_records
from nextbest.data.columns import Columns
from nextbest.data.episodes import has_endings
from nextbest.data.kinds import KIND_FLAGS, MAP, Kind
from nextbest.data.layout import PROPENSITY, ROW
from nextbest.data.log import Log
from nextbest.data.roles import EVERY_EPISODE, assign_roles, episode_key, time_order
from nextbest.data.survey import survey
from nextbest.data.table import Table, fold, reading
from nextbest.errors import InputError, listing
from nextbest.journal.format import FILE_NAME, is_journal
from nextbest.journal.log import (
    LASTING,
    LAYOUT,
    JournalRows,
    inherited_flags,
    inherited_notes,
    journal_rows,
)
from nextbest.journal.sqlite import SIDE_FILES
from nextbest.journal.table import JournalTable, open_journals
from nextbest.sources.files import paths_of
from nextbest.sources.formats import DELTA_LOG
from nextbest.sources.pieces import alike, is_path, scheme_of

OWN = "@journal "  # the prefix of a column for a role that the table has no column for
Cells = dict[str, tuple[pl.Expr, pl.Expr]]  # for a role, the table's cells and the journal's


@dataclass(frozen=True)
class JournalOrigin:
    """What a table that holds a journal's rows was made from."""

    journal: JournalTable
    beside: Table | None = None  # the other sources, whose rows come first

    @property
    def roles(self) -> Mapping[str, str]:
        return self.journal.names


def origin_of(table: Table) -> JournalOrigin | None:
    return table.origin if isinstance(table.origin, JournalOrigin) else None


def journal_paths(source: Any) -> list[Path]:
    """The journals that a source names, or none if it is any other table."""
    if not is_path(source) or scheme_of(source):
        return []
    folder = Path(source).expanduser()
    if (folder / DELTA_LOG).is_dir() or (folder.is_dir() and not (folder / FILE_NAME).is_file()):
        return []
    paths = paths_of(folder / FILE_NAME if folder.is_dir() else source)
    journals = [path for path in paths if is_journal(path)]
    beside = {f"{path}{suffix}" for path in journals for suffix in ("", *SIDE_FILES)}
    if journals and (others := [path for path in paths if str(path) not in beside]):
        raise InputError(
            f"{journals[0]} is a journal, but {others[0]} is not. Name them as two sources."
        )
    return journals


def journal_table(
    name: str, paths: Sequence[Path], date_format: str | None, beside: Table | None
) -> Table:
    """Open journals as one table, below the rows of any other sources."""
    journal = open_journals(name, paths)
    journal = replace(journal, table=replace(journal.table, date_format=date_format))
    table = journal.table if beside is None else below(beside.flattened(), journal.table)
    return replace(table, origin=JournalOrigin(journal, beside))


def read_joined(
    journal: JournalTable,
    table: Table,
    given: Columns,
    kinds: Mapping[str, Kind],
    known: Mapping[str, str],
    items: Table | None,
) -> Log:
    """Read a table and a journal as one log. The other arguments are those of `read_table`."""
    given = inherited_flags(journal, asked := _with_layout(journal, table, given))
    table, layout = _resolved(journal, table, given, kinds)
    later = journal_rows(journal, given, kinds, known, items)
    both, inner = in_one_layout(table, layout, later)
    log = later.read(both, given.model_copy(update=inner))
    if layout.propensity is None and later.columns.propensity:
        log = _with_propensities(log, later, table.rows)
    lost = isinstance(layout.propensity, str) and not log.columns.propensity
    outer = {role: getattr(layout, role) for role in LAYOUT if role != "propensity" or not lost}
    outer |= {role: getattr(given, role) for role in (*LASTING, "reward_wait")}
    ignored = [name for name in given.ignore if name not in outer.values()]
    outer["ignore"] = tuple(dict.fromkeys([*ignored, *[layout.propensity] * lost]))
    return replace(
        log,
        columns=log.columns.model_copy(update=outer),
        counts=log.counts | _counts(log, later),
        notes=(*later.settled.notes, *inherited_notes(log, asked, given), *log.notes),
        warnings=(*later.warnings, *_differences(log, table, layout, later), *log.warnings),
    )


def _with_layout(journal: JournalTable, table: Table, given: Columns) -> Columns:
    """If the flags do not fit the table, take the layout of a served policy that does."""
    flat = table.flattened()

    def fits(columns: Columns) -> bool:
        named = [columns.reward, columns.episode, columns.time, columns.terminal]
        return bool(columns.reward) and all(flat.find(name) for name in named if name)

    journals = given.reward in ("reward", journal.names["reward"])
    if fits(given) or (given.reward and not journals):
        return given
    for policy in reversed(journal.policies.values()):
        if fits(own := policy.columns):
            layout = {role: getattr(own, role) for role in (*LAYOUT, "missing_reward")}
            flags = {} if given.reward else given.model_dump(exclude_defaults=True)
            return given.model_copy(update=layout | flags)
    return given


def _resolved(
    journal: JournalTable, table: Table, given: Columns, kinds: Mapping[str, Kind]
) -> tuple[Table, Columns]:
    """The table with its structs flattened, and its roles as it spells them."""
    whole = {role: tuple(table.matches(getattr(given, role))) for role in KIND_FLAGS}
    layout = Columns().model_copy(update={r: getattr(given, r) for r in LAYOUT} | whole)
    present = {n: k for n, k in (journal.served_features | dict(kinds)).items() if table.find(n)}
    roles = assign_roles(table, layout, present)
    return roles.table, roles.columns


def _with_propensities(log: Log, later: JournalRows, start: int) -> Log:
    """Give the journal's rows their logged propensities, although the table has none."""
    own = {ROW: pl.col(ROW) + start, PROPENSITY: pl.col(str(later.columns.propensity))}
    rows, logged = later.table.collect(later.table.frame.select(**own))
    known = pl.col(ROW).replace_strict(rows, logged, default=None).alias(PROPENSITY)
    return log.with_parts(lambda part: part.with_columns(known))


def _counts(log: Log, later: JournalRows) -> dict[str, int]:
    """Count rows and waiting decisions. One that is kept only as a last state is no row."""
    own = later.settled.counts  # the log has counted its `lost` decisions as waiting too
    states = later.table.collect(later.table.frame.select(pl.len())).item() - own["rows"]
    waiting = log.counts.get("waiting", 0) + own["waiting"] - own["lost"]
    return {"rows": log.counts["rows"] - states + own["lost"], "waiting": waiting}


def _differences(log: Log, table: Table, layout: Columns, later: JournalRows) -> list[str]:
    found = []
    if (layout.propensity is None) != (later.columns.propensity is None):
        lacking = table if layout.propensity is None else later.table
        found.append(
            f"{lacking.name} has no logged probabilities, so wherever its rows are used, they are "
            "estimated for every row."
        )
    for side in (table, later.table):
        if names := [name for name in log.features if not side.find(name)]:
            found.append(f"{side.name} lacks {listing(names)}, which are missing in its rows.")
    return found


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
    """Return a table and a journal as one table, with the flags that read it."""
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
    used = {getattr(own, role) for role in LAYOUT}
    used |= {*journal.matches(tuple(str(own.action).split(",")))}
    used |= table.schema.keys() & {layout.terminal, layout.truncated, layout.propensity}
    kept = [name for name in journal.schema if name not in {*used, *names.values(), *actions}]
    frame = journal.frame.select(ROW, *kept, *rewritten, *(c.alias(n) for n, c in actions.items()))

    shared = (name for name in kept if name in table.schema)
    maps: dict[str, Kind] = {name: "map" for name in shared if journal.schema[name] == MAP}
    entries = [each.value.alias(name) for name, each in survey(table, maps).items()]
    table = table.with_columns([*(x.alias(names[r]) for r, (x, _) in cells.items()), *entries])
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
        cut = pl.col(layout.truncated) if layout.truncated else pl.lit(False)
        cells["truncated"] = cut, last & ~ended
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
        source, name = side, str(columns.action)
        if later.items is not None:
            source, name = later.items, later.items.need(str(layout.action), "--action")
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
