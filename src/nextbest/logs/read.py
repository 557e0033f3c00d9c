"""From a table and the roles of its columns to a Log."""

from collections.abc import Mapping

import polars as pl

from nextbest.actions.catalogue import PATTERNS
from nextbest.actions.items import for_the_log
from nextbest.actions.kinds import action_reader
from nextbest.errors import InputError, counted
from nextbest.logs.episodes import RowCounts, arrange, has_endings, keyed
from nextbest.logs.log import Log
from nextbest.logs.metrics import settle_blanks
from nextbest.logs.partition import in_parts
from nextbest.logs.protected import without_copies
from nextbest.logs.rare_fields import without_rare_fields
from nextbest.logs.roles import assign_roles
from nextbest.logs.rows import check_rows, type_rows
from nextbest.logs.waiting import mark_waiting
from nextbest.tables.columns import Columns
from nextbest.tables.kinds import Kind
from nextbest.tables.layout import ACTION, LOGGED, WEIGHT
from nextbest.tables.table import Table

FINDINGS = {
    "unavailable": "{rows} took an action that was not among the available ones, first at {place}. "
    "It counts as available there; check the --available column.",
    "broken_links": "{rows} named a next action that did not follow, first at {place}. "
    "Such broken links are not learned from.",
    "restarts": "{rows} came after an ending of the same episode, first at {place}. "
    "Each starts a new episode.",
    "undecided": "{rows} closed an episode that had no decision, first at {place}. "
    "They are left out.",
    "resumed": "{rows} followed a waiting decision in the same episode, first at {place}. "
    "The episode is cut off at the gap, and what comes after counts as a new one.",
    "overlong": "{rows} went past --max-steps, first at {place}. Check the limit.",
}


def read_table(
    table: Table,
    given: Columns,
    kinds: Mapping[str, Kind] | None = None,
    spellings: Mapping[str, str] | None = None,
    items: Table | None = None,
) -> Log:
    """`kinds` and `spellings` are those of a policy's features, if one is to see the log.

    `items` is the table of --action-features.
    """
    roles = assign_roles(table, for_the_log(given, table, items), kinds or {})
    table = roles.table
    columns = roles.columns.model_copy(update={role: getattr(given, role) for role in PATTERNS})
    reader = action_reader(table, columns, items)
    rows = type_rows(roles, reader, kinds or {}, spellings or {})
    waiting = mark_waiting(table, columns, rows.frame, rows.dated, reader)
    counts = RowCounts()

    def checked_and_arranged(part: pl.DataFrame) -> pl.DataFrame:
        check_rows(table, columns, part)
        return arrange(table, columns, part, counts)

    parts = in_parts(table, keyed(waiting.rows, columns), checked_and_arranged)
    if (
        columns.weight
        and not parts.extremes(pl.col(WEIGHT).filter(pl.col(ACTION).is_not_null()))[1]
    ):
        raise InputError(
            f'{table.name}: "{columns.weight}" is 0 for every decision, so none would count. '
            "Correct the column, or leave out --weight."
        )
    parts, blanks = settle_blanks(table, columns.metrics, parts, reader.actions.kind == "choices")
    found = (*reader.warnings, *blanks, *_findings(table, counts))
    if (described := reader.items) is not None:
        described = described.with_columns(pl.Series(LOGGED, parts.times_taken(len(described))))
    log = Log(
        table=table,
        columns=columns,
        actions=reader.actions,
        features={name: rows.kinds[name] for name in roles.features},
        confounders={name: rows.kinds[name] for name in roles.confounders},
        parts=parts,
        items=described,
        item_table=items,
        spellings=rows.spellings,
        counts=({"waiting": 0} if columns.may_wait else {}) | counts.counts,
        notes=(*roles.notes, *waiting.notes, *_assumptions(columns)),
        warnings=(*waiting.warnings, *rows.warnings, *found),
    )
    kept = [*(kinds or ()), *(columns.features or ())]
    return without_copies(without_rare_fields(log, kept), kept)


def _assumptions(columns: Columns) -> list[str]:
    if has_endings(columns) or columns.truncated:
        return []
    if columns.episode:
        limit = " unless it reaches --max-steps" if columns.max_steps else ""
        notes = [f"No column marks endings, so each episode's last row is terminal{limit}."]
    else:
        notes = ["With no --episode and no ending column, each row is a terminal one-step episode."]
    if columns.next_prefix:
        notes.append("A terminal row's next state is unused; pass --truncated all if none ended.")
    return notes


def _findings(table: Table, counts: RowCounts) -> list[str]:
    return [
        message.format(
            rows=counted(counts.counts[sort], "row"), place=table.place(counts.first[sort])
        )
        for sort, message in FINDINGS.items()
        if counts.counts[sort]
    ]
