"""From a table and the roles of its columns to a Log."""

from collections.abc import Mapping

import polars as pl

from nextbest.data.actions.catalogue import PATTERNS
from nextbest.data.actions.items import for_the_log
from nextbest.data.actions.kinds import survey_actions
from nextbest.data.columns import Columns
from nextbest.data.episodes import RowCounts, has_endings, in_episodes
from nextbest.data.exclusions import without_copies, without_rare_fields
from nextbest.data.kinds import Kind
from nextbest.data.layout import ACTION, EPISODE, LOGGED, WEIGHT
from nextbest.data.log import Log, Parts
from nextbest.data.outcomes import mark_waiting, settle_blanks
from nextbest.data.roles import assign_roles, type_rows
from nextbest.data.table import Table
from nextbest.errors import InputError, counted

WORDS = (
    '"{}" is free text, and is read as words. If it was written after the decision, name it in '
    "--after; if its cells are labels, in --categorical."
)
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
    kinds: Mapping[str, Kind],
    spellings: Mapping[str, str],
    items: Table | None,
) -> Log:
    """Assign the columns' roles, type the rows, and arrange them into episodes.

    Args:
        table: The source's cells.
        given: The column flags.
        kinds: The features of a policy that is to see the log, if there is one.
        spellings: How that policy's log spelled them, which settles ambiguous text.
        items: The table of --action-features.
    """
    roles = assign_roles(table, for_the_log(given, table, items), kinds)
    table = roles.table
    columns = roles.columns.model_copy(update={role: getattr(given, role) for role in PATTERNS})
    actions = survey_actions(table, columns, items)
    rows, readings = type_rows(roles, actions.cells, kinds, spellings)
    dated = columns.time is not None and readings[columns.time].kind == "date"
    rows, lost, waiting_notes, waiting_warnings = mark_waiting(table, columns, rows, dated)
    parts, counts = in_episodes(table, columns, rows)
    parts = _without_weightless(table, columns, parts)
    parts, blanks = settle_blanks(table, columns.metrics, parts)

    if (catalogue := actions.items) is not None:
        catalogue = catalogue.with_columns(pl.Series(LOGGED, parts.times_taken(len(catalogue))))
    spelled = {name: readings[name].spelling for name in (*roles.features, *roles.confounders)}
    misread = [reading.warning for reading in readings.values() if reading.warning]
    found = set(roles.features) - {*kinds, *table.matches(columns.text)}
    texts = [name for name in roles.features if name in found and readings[name].kind == "text"]
    log = Log(
        table=table,
        columns=columns,
        actions=actions.space,
        features={name: readings[name].kind for name in roles.features},
        confounders={name: readings[name].kind for name in roles.confounders},
        parts=parts,
        items=catalogue,
        item_table=items,
        lost=lost,
        gapped=counts.gapped,
        spellings={name: how for name, how in spelled.items() if how and how != "plain"},
        counts=({"waiting": 0} if columns.may_wait else {}) | counts.counts,
        notes=(*roles.notes, *waiting_notes, *_assumptions(columns), *map(WORDS.format, texts)),
        warnings=(
            *waiting_warnings,
            *misread,
            *actions.warnings,
            *blanks,
            *_findings(table, counts),
        ),
    )
    kept = [*kinds, *(columns.features or ())]
    return without_copies(without_rare_fields(log, kept), kept)


def _without_weightless(table: Table, columns: Columns, parts: Parts) -> Parts:
    """Drop the episodes of weight 0, so that not even a scale or a range is taken from them."""
    weights = pl.col(WEIGHT).filter(pl.col(ACTION).is_not_null())
    least, most = parts.extremes(weights) if columns.weight else (1, 1)
    if not most:
        raise InputError(
            f'{table.name}: "{columns.weight}" is 0 for every decision, so none would count. '
            "Correct the column, or leave out --weight."
        )
    return parts if least else parts.where(weights.max().over(EPISODE) > 0)


def _assumptions(columns: Columns) -> list[str]:
    """Say what is assumed about endings where no flag marks them."""
    if has_endings(columns) or columns.truncated:
        return []
    if columns.episode:
        limit = " unless it reaches --max-steps" if columns.max_steps else ""
        notes = [f"No column marks endings, so each episode's last row is terminal{limit}."]
    else:
        notes = ["Each row is taken as a decision by itself, since no column links it to others."]
    if columns.next_prefix:
        notes.append("A terminal row's next state is unused; pass --truncated all if none ended.")
    return notes


def _findings(table: Table, counts: RowCounts) -> list[str]:
    """Warn of each sort of irregular row that arranging the episodes met."""
    return [
        message.format(
            rows=counted(counts.counts[sort], "row"), place=table.place(counts.first[sort])
        )
        for sort, message in FINDINGS.items()
        if counts.counts[sort]
    ]
