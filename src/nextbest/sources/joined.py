"""Tables and journals as one log: last year's table, say, with this month's journal.

The flags describe the table, and layouts.py makes the journal fit them.
"""

from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from nextbest.errors import listing
from nextbest.journal.log import JournalRows, journal_rows
from nextbest.journal.roles import LASTING, LAYOUT, inherited_flags, inherited_notes, without_absent
from nextbest.journal.table import JournalTable
from nextbest.logs.log import Log
from nextbest.logs.read import read_table
from nextbest.logs.roles import assign_roles
from nextbest.sources.layouts import in_one_layout
from nextbest.tables.columns import Columns
from nextbest.tables.kinds import KIND_FLAGS, Kind
from nextbest.tables.layout import PROPENSITY, ROW
from nextbest.tables.table import Table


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
    columns = without_absent(given.model_copy(update=inner), journal, both, later.items)
    log = read_table(both, columns, kinds, later.spellings, later.items)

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
        notes=(*later.notes, *inherited_notes(log, asked, given), *log.notes),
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
    states = later.table.collect(later.table.frame.select(pl.len())).item() - later.counts["rows"]
    waiting = log.counts.get("waiting", 0) + later.counts["waiting"]
    return {"rows": log.counts["rows"] - states, "waiting": waiting}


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
