"""A journal as a log. It knows the roles of its columns, so it needs no flags."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from nextbest.actions.catalogue import matches
from nextbest.errors import InputError, counted, listing
from nextbest.journal.table import Journal
from nextbest.journal.waiting import Settlement, settle
from nextbest.logs.log import Log
from nextbest.logs.read import read_table
from nextbest.tables.columns import Columns, flag
from nextbest.tables.layout import Kind
from nextbest.tables.spellings import spelled
from nextbest.tables.survey import survey
from nextbest.tables.table import Table, fold

# The flags that describe a file's layout. A journal has its own.
ROLES = ("action", "reward", "episode", "time", "propensity", "available", "terminal", "truncated")
LAYOUT = (*ROLES, "clicked", "next_action", "end_marker", "next_prefix", "continuous")
GROUPS = ("protected", "segments")


def read_journal(
    journal: Journal,
    given: Columns,
    kinds: Mapping[str, Kind],
    spellings: Mapping[str, str],
    items: Table | None,
) -> Log:
    """Takes what `read_table` does."""
    if items is not None:  # the action takes the name of their key
        key = items.find(given.action or journal.names["action"]) or next(iter(items.schema))
        journal = journal.with_action_named(key)
    elif (own := journal.actions.items()) is not None:
        items = Table.of_frame(f"the items of {journal.table.name}", own)
    settled = settle(journal, given)
    # What any served policy was kept from stays protected, whether or not callers send it.
    earlier = (name for each in journal.policies.values() for name in each.columns.protected)
    given = given.model_copy(
        update={"protected": tuple(dict.fromkeys([*given.protected, *earlier]))}
    )
    table = _with_maps(_settled_rows(journal, settled), kinds)
    roles, role_warnings = _roles(journal, table, given)
    labels = roles.pop("categorical", ())
    table, unseen = _without_spare_columns(journal, table, given, roles, kinds)
    columns = given.model_copy(update=roles | _as_served(journal, table, given, labels))
    known = {n: how for each in journal.policies.values() for n, how in each.spellings.items()}
    table, columns, odd = _with_sound_text(journal, table, columns, kinds, known | dict(spellings))
    log = read_table(table, columns, kinds, known | dict(spellings), items)

    notes = list(settled.notes)
    if unseen:
        notes.append(
            f"{listing(unseen)} had a role or was ignored in a served policy's log, so it is no "
            "feature here. Name it in --features to use it."
        )
    moved = [r for r in LAYOUT if getattr(given, r) and getattr(given, r) != getattr(columns, r)]
    if moved:
        notes.append(
            f"A journal knows its own columns, so {', '.join(map(flag, moved))} is unused."
        )
    return replace(
        log,
        columns=log.columns.model_copy(update={role: getattr(given, role) for role in GROUPS}),
        counts=log.counts | {name: settled.counts[name] for name in ("rows", "waiting")},
        notes=(*notes, *log.notes),
        warnings=(
            *settled.warnings,
            *role_warnings,
            *journal.census.warnings(),
            *journal.metrics.warnings(),
            *odd,
            *log.warnings,
        ),
    )


def _settled_rows(journal: Journal, settled: Settlement) -> Table:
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
    """A policy's map may have had so few ids here that they became columns."""
    for name in (name for name, kind in kinds.items() if kind == "map"):
        fields = [field for field in table.schema if fold(field).startswith(fold(name) + ".")]
        if fields:
            entries = pl.struct(pl.col(field).alias(field[len(name) + 1 :]) for field in fields)
            table = replace(table, frame=table.frame.with_columns(entries.alias(name)).drop(fields))
    return table


def _roles(journal: Journal, table: Table, given: Columns) -> tuple[dict[str, Any], list[str]]:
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
    journal: Journal, table: Table, given: Columns, roles: dict[str, Any], kinds: Mapping[str, Kind]
) -> tuple[Table, list[str]]:
    """Drop what is no feature unless it is asked for, and name what the policies kept out."""
    policies, own = list(journal.policies.values()), set(journal.names.values())
    kept_out = [pattern for policy in policies for pattern in policy.columns.ignore]
    named = {getattr(policy.columns, role) for policy in policies for role in ROLES}
    # A policy that learned from a journal has the journal's own names for its roles.
    kept_out += [name for name in table.schema if name in named and name not in journal.names]
    flagged = (*given.confounders, *given.ignore, *given.categorical, *given.lists)
    flagged += (*given.protected, *given.segments)
    asked = matches(table, (*kinds, *(given.features or ()), *flagged, given.weight or ""))
    blank = [name for name, dtype in table.schema.items() if dtype == pl.Null]
    unseen = [
        name
        for name in dict.fromkeys(matches(table, tuple(kept_out)))
        if name not in (*asked, *own, *blank, *roles["metrics"], *policies[-1].features)
    ]
    spare = {*unseen, *blank} - set(asked) | own - set(roles.values())
    spare = (spare | {*journal.metrics.names.values()}) - set(matches(table, roles["metrics"]))
    return replace(table, frame=table.frame.drop(spare, strict=False)), unseen


def _as_served(
    journal: Journal, table: Table, given: Columns, of_items: tuple[str, ...]
) -> dict[str, Any]:
    """Features are read as the latest policy read them, unless a flag says otherwise."""
    last = list(journal.policies.values())[-1]
    lists = matches(table, given.lists)
    labels = [
        name
        for name, kind in last.features.items()
        if kind == "label" and table.schema.get(name) == pl.String and name not in lists
    ]
    chosen = matches(table, given.features or ())
    confounders = [name for name in matches(table, last.columns.confounders) if name not in chosen]
    return {
        "categorical": tuple(dict.fromkeys([*given.categorical, *labels, *of_items])),
        "confounders": given.confounders or tuple(confounders),
        **{role: tuple(matches(table, getattr(given, role))) for role in GROUPS},
    }


def _with_sound_text(
    journal: Journal,
    table: Table,
    columns: Columns,
    kinds: Mapping[str, Kind],
    spellings: Mapping[str, str],
) -> tuple[Table, Columns, list[str]]:
    """Where a file would be refused for a few odd cells, they are missing, or all are labels."""
    settled = matches(table, (*columns.categorical, *columns.lists, *columns.ignore))
    wanted = {table.find(name): kind for name, kind in kinds.items()}
    served = {n: kind for each in journal.policies.values() for n, kind in each.features.items()}
    warnings = []
    for name, dtype in table.schema.items():
        if dtype != pl.String or name in (*settled, *journal.names.values()):
            continue
        try:
            survey(table, {name: wanted.get(name)}, spellings)
        except InputError:
            kind = wanted.get(name) or served.get(name)
            if kind or journal.census.features[fold(name)].share("int", "float") >= 0.5:
                usual = {"date": "%Y-%m-%d", "boolean": "yes/no"}.get(str(kind), "plain")
                sound = spelled(pl.col(name), spellings.get(name, usual)).is_not_null()
                table = table.with_columns([pl.when(sound).then(pl.col(name)).alias(name)])
                outcome = f'so they count as missing. Pass --categorical "{name}" if all are labels'
            else:
                columns = columns.model_copy(update={"categorical": (*columns.categorical, name)})
                outcome = "so all are read as labels. Send numbers as JSON numbers"
            warnings.append(f'Some values of "{name}" are unlike the others, {outcome}.')
    return table, columns, warnings
