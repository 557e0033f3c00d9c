"""A journal as a log. It knows the roles of its columns, so it needs no flags."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from nextbest.errors import InputError, counted
from nextbest.journal.roles import (
    LASTING,
    LAYOUT,
    NAMING,
    SINGLE,
    inherited_flags,
    inherited_notes,
    without_absent,
)
from nextbest.journal.table import JournalTable
from nextbest.journal.waiting import Settlement, settle
from nextbest.logs.log import Log
from nextbest.logs.read import read_table
from nextbest.tables.cells import CellReader
from nextbest.tables.columns import Columns, flag
from nextbest.tables.features import as_given, declared_kinds
from nextbest.tables.kinds import KIND_FLAGS, KINDS, Kind, interchangeable
from nextbest.tables.spellings import ZONED
from nextbest.tables.survey import survey
from nextbest.tables.table import Table, fold


@dataclass(frozen=True)
class JournalRows:
    """The decisions that have their reward, and the arguments that `read_table` needs for them."""

    table: Table
    columns: Columns
    spellings: dict[str, str]
    items: Table | None
    counts: dict[str, int]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def read_journal(
    journal: JournalTable,
    given: Columns,
    kinds: Mapping[str, Kind],
    spellings: Mapping[str, str],
    items: Table | None,
) -> Log:
    """Read a journal as a log. The other arguments are those of `read_table`."""
    lasting = inherited_flags(journal, given)
    rows = journal_rows(journal, lasting, kinds, spellings, items)
    columns = without_absent(rows.columns, journal, rows.table, rows.items)
    log = read_table(rows.table, columns, kinds, rows.spellings, rows.items)

    notes = [*rows.notes, *inherited_notes(log, given, lasting)]
    moved = [r for r in LAYOUT if getattr(given, r) and getattr(given, r) != getattr(columns, r)]
    if moved:
        notes.append(f"A journal has its own columns in place of {', '.join(map(flag, moved))}.")
    return replace(
        log,
        columns=log.columns.model_copy(update={role: getattr(lasting, role) for role in LASTING}),
        counts=log.counts | rows.counts,
        notes=(*notes, *log.notes),
        warnings=(*rows.warnings, *log.warnings),
    )


def journal_rows(
    journal: JournalTable,
    given: Columns,
    kinds: Mapping[str, Kind],
    spellings: Mapping[str, str],
    items: Table | None,
) -> JournalRows:
    if items is not None:  # the action takes the name of their key
        key = items.find(given.action or journal.names["action"]) or next(iter(items.schema))
        journal = journal.with_action_named(key)
    elif (own := journal.actions.items()) is not None:
        items = Table.of_frame(f"the items of {journal.table.name}", own)
    settled = settle(journal, given)
    table = _with_maps(_settled_rows(journal, settled), kinds)
    roles, role_warnings = _roles(journal, table, given)
    for role, kind in KIND_FLAGS.items():
        served = _served_as(kind, journal, table, given)
        roles[role] = tuple(dict.fromkeys([*getattr(given, role), *served, *roles.get(role, ())]))
    columns = given.model_copy(update=roles)
    table = _without_spare_columns(journal, table, columns, kinds)
    known = {n: how for each in journal.policies.values() for n, how in each.spellings.items()}
    known |= spellings
    table, columns, odd = _with_readable_text(journal, table, columns, kinds, known)
    warnings = [*settled.warnings, *role_warnings, *journal.census.warnings()]
    warnings += [*journal.metrics.warnings(), *odd]
    counts = {name: settled.counts[name] for name in ("rows", "waiting")}
    return JournalRows(table, columns, known, items, counts, (*settled.notes,), (*warnings,))


def _settled_rows(journal: JournalTable, settled: Settlement) -> Table:
    """Decisions that have their reward, each stretch closed by the state that followed it."""
    beside = settled.rows.select(pl.all().name.prefix("@journal "))
    reward = pl.col("@journal reward")
    own = {
        "reward": reward,
        "episode": pl.col("@journal stretch"),
        "action": pl.when(reward.is_not_null()).then(journal.column("action")),
        "clicked": pl.when(reward.is_not_null()).then(journal.column("clicked")),
        "terminal": reward.is_not_null() & journal.column("terminal"),
    }
    frame = (
        pl.concat([journal.table.frame, beside.lazy()], how="horizontal")
        .filter("@journal kept")
        .with_columns(value.alias(journal.names[name]) for name, value in own.items())
        .drop(beside.columns)
    )
    return replace(journal.table, frame=frame)


def _with_maps(table: Table, kinds: Mapping[str, Kind]) -> Table:
    """Rebuild a policy's map feature, if it had so few ids here that they became columns."""
    for name in (name for name, kind in kinds.items() if KINDS[kind].is_scored):
        fields = [field for field in table.schema if fold(field).startswith(fold(name) + ".")]
        if fields:
            entries = pl.struct(pl.col(field).alias(field[len(name) + 1 :]) for field in fields)
            table = replace(table, frame=table.frame.with_columns(entries.alias(name)).drop(fields))
    return table


def _roles(journal: JournalTable, table: Table, given: Columns) -> tuple[dict[str, Any], list[str]]:
    names, warnings = journal.names, []
    roles = {role: getattr(Columns(), role) for role in LAYOUT}
    roles |= {role: names[role] for role in ("action", "reward", "episode", "time", "terminal")}
    roles["metrics"] = given.metrics or tuple(journal.metrics.names.values())
    roles |= {"bounds": None, "propensity": names["probability"], **journal.actions.flags(names)}
    if roles["continuous"] and given.bounds:
        roles["bounds"] = given.bounds

    propensity = journal.column("probability").filter(journal.column("reward").is_not_null())
    certain = propensity.is_null() | ((propensity == 1) & (not roles["continuous"]))
    query = table.frame.select(lacking=propensity.null_count(), certain=certain.all())
    lacking, never_random = table.collect(query).row(0)
    if never_random:
        warnings.append(
            "The service never explored, so this journal cannot judge another policy. "
            "Serve with --explore."
        )
    elif lacking:
        warnings.append(
            f"{counted(lacking, 'decision')} did not explore and so had no density. "
            "Densities are estimated instead, for every decision."
        )
    return roles | ({"propensity": None} if lacking else {}), warnings


def _without_spare_columns(
    journal: JournalTable, table: Table, columns: Columns, kinds: Mapping[str, Kind]
) -> Table:
    """Drop the journal's own columns that have no role, and blank ones that no flag names."""
    flagged = [name for role in NAMING for name in getattr(columns, role) or ()]
    asked = table.matches((*kinds, *flagged, *(getattr(columns, role) or "" for role in SINGLE)))
    spare = {name for name, dtype in table.schema.items() if dtype == pl.Null} - set(asked)
    spare |= {*journal.names.values(), *journal.metrics.names.values()}
    spare -= {*(getattr(columns, role) for role in LAYOUT), *table.matches(columns.metrics)}
    return replace(table, frame=table.frame.drop(spare, strict=False))


def _served_as(kind: Kind, journal: JournalTable, table: Table, given: Columns) -> list[str]:
    """Name the text columns that the latest policy read as this kind, unless a flag differs."""
    declared = declared_kinds(table, given, strict=False)
    return [
        name
        for name, served in journal.latest.features.items()
        if served == declared.get(name, kind) == kind and table.schema.get(name) == pl.String
    ]


def _with_readable_text(
    journal: JournalTable,
    table: Table,
    columns: Columns,
    kinds: Mapping[str, Kind],
    spellings: Mapping[str, str],
) -> tuple[Table, Columns, list[str]]:
    """Make every text column readable, since a journal cannot be corrected as a file can.

    Cells that do not fit their column's kind become missing, or else the column is read as labels.
    """
    settled = [*declared_kinds(table, columns, strict=False), *table.matches(columns.ignore)]
    wanted = {table.find(name): kind for name, kind in kinds.items()}
    if columns.features is not None:
        seen = table.matches((*columns.features, *columns.confounders, *columns.protected, *kinds))
        settled += [name for name in table.schema if name not in seen]
    served = journal.served_features
    warnings = []
    settled += journal.names.values()
    texts = [n for n, dtype in table.schema.items() if dtype == pl.String and n not in settled]
    for part, names in table.in_groups(texts):
        for name in names:
            kind = wanted.get(name) or served.get(name)
            if _reads_as(part, name, wanted.get(name), kind, spellings):
                continue
            if kind or journal.census.features[fold(name)].share("int", "float") >= 0.5:
                table, lost = _read_by_cell(table, name, kind or "number", spellings)
                if not lost:
                    continue
                outcome = f'so they count as missing. Pass --categorical "{name}" if all are labels'
            else:
                columns = columns.model_copy(update={"categorical": (*columns.categorical, name)})
                outcome = "so all are read as labels. Send numbers as JSON numbers"
            warnings.append(f'Some values of "{name}" are unlike the others, {outcome}.')
    return table, columns, warnings


def _reads_as(
    table: Table, name: str, wanted: Kind | None, kind: Kind | None, spellings: Mapping[str, str]
) -> bool:
    """Whether a column can be read whole, and then is what the served policy took it for."""
    try:
        found = survey(table, {name: wanted}, spellings)[name]
    except InputError:
        return False
    if found.blank or kind is None or not KINDS[kind].is_numeric:
        return True
    return interchangeable(found.kind, kind)


def _read_by_cell(
    table: Table, name: str, kind: Kind, spellings: Mapping[str, str]
) -> tuple[Table, bool]:
    """Read a column cell by cell, as the service did. Also says whether any was unreadable."""
    texts = table.collect(table.frame.select(name).drop_nulls().unique()).to_series()
    reader, read = CellReader({name: kind}, spellings), {}
    for text in texts:
        with suppress(InputError):
            read[text] = reader.read({name: text})[name]
    values = pl.DataFrame({name: list(read.values())}, {name: pl.Float64}).fill_nan(None)
    typed = (as_given(values, {name: kind}) if kind == "date" else values).to_series()
    if spellings.get(name, "").endswith(ZONED):
        typed = typed.dt.replace_time_zone("UTC")
    cell = pl.col(name).replace_strict(pl.Series(list(read), dtype=pl.String), typed, default=None)
    return table.with_columns([cell]), len(read) < len(texts)
