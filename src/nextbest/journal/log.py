"""A journal as a log. It knows the roles of its columns, so it needs no flags.

What a served policy was told about its columns, such as which to ignore, still holds here.

A decision is settled once its reward is known, and lost if it is old enough but has none. A stretch
is a run of an episode's decisions up to and including the first that is neither. The log treats
each stretch as an episode.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import polars as pl

from nextbest.data.columns import Columns, flag
from nextbest.data.features import CellReader, as_given, declared_kinds
from nextbest.data.kinds import KIND_FLAGS, KINDS, Kind, interchangeable
from nextbest.data.layout import ROW
from nextbest.data.log import Log
from nextbest.data.outcomes import default_note, is_young, known_reward, only_successes
from nextbest.data.read import read_table
from nextbest.data.spellings import ZONED
from nextbest.data.survey import survey
from nextbest.data.table import Table, fold
from nextbest.errors import Finding, InputError, NotYetError, counted, listing
from nextbest.journal.format import CONTROL
from nextbest.journal.rows import episode_starts
from nextbest.journal.table import JournalTable

ONLY_SUCCESSES = (
    "No reward is 0 and many decisions have none, so it seems that only successes are reported. "
    "Silence counts as 0. If it means that the reward is unknown, pass --missing-reward skip."
)

# The flags that describe a file's layout. A journal has its own.
ROLES = ("action", "reward", "episode", "time", "propensity", "available", "terminal", "truncated")
LAYOUT = (*ROLES, "clicked", "next_action", "end_marker", "next_prefix", "continuous")
# The other flags that name columns. Those in LASTING are kept even if no request has the columns.
LASTING = ("features", "ignore", "confounders", "protected", "segments", "after")
NAMING = (*LASTING, *KIND_FLAGS, "metrics")
SINGLE = ("weight", "unit", "count", "censored")
COUNTS = ("rows", "waiting", "lost")  # of a settlement, that a log shows


@dataclass(frozen=True)
class Settlement:
    # For each decision, in order: its `reward` if it is settled, whether it is `lost`, whether it
    # is `kept` in the log, and the first row of its `stretch`.
    rows: pl.DataFrame
    counts: dict[str, int]
    notes: list[str]
    warnings: list[str]
    findings: list[Finding]


@dataclass(frozen=True)
class JournalRows:
    """The decisions that have their reward, and the arguments that `read_table` needs for them."""

    journal: JournalTable
    table: Table
    columns: Columns
    kinds: Mapping[str, Kind]
    spellings: dict[str, str]
    items: Table | None
    settled: Settlement
    warnings: list[str]

    def read(self, table: Table, columns: Columns) -> Log:
        """Read a table that holds these rows, with the flags that describe it."""
        columns = _without_absent(columns, self.journal, table, self.items)
        log = read_table(table, columns, self.kinds, self.spellings, self.items)
        return log.with_findings(*self.settled.findings)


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
    log = rows.read(rows.table, columns := rows.columns)
    notes = [*rows.settled.notes, *inherited_notes(log, given, lasting)]
    moved = [r for r in LAYOUT if getattr(given, r) and getattr(given, r) != getattr(columns, r)]
    if moved:
        notes.append(f"A journal has its own columns in place of {', '.join(map(flag, moved))}.")
    return replace(
        log,
        columns=log.columns.model_copy(update={role: getattr(lasting, role) for role in LASTING}),
        counts=log.counts | {name: rows.settled.counts[name] for name in COUNTS},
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
    """Prepare a journal's settled decisions for `read_table`, alone or below a table."""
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
    warnings = [*settled.warnings, *role_warnings, *journal.feature_types.warnings()]
    warnings += [*journal.metrics.warnings(), *odd]
    return JournalRows(journal, table, columns, kinds, known, items, settled, warnings)


def _settled_rows(journal: JournalTable, settled: Settlement) -> Table:
    """Decisions that are settled or lost. A stretch closes with the state that followed it."""
    beside = settled.rows.select(pl.all().name.prefix("@journal "))
    reward = pl.col("@journal reward")
    own = {
        "reward": reward,
        "episode": pl.col("@journal stretch"),
        "action": pl.when(reward.is_not_null() | pl.col("@journal lost")).then(
            journal.column("action")
        ),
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
    elif roles["continuous"] and journal.latest.columns.bound_columns:
        roles["bounds"] = journal.latest.columns.bounds
    roles["step"] = (given.step or journal.latest.columns.step) if roles["continuous"] else None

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
    settled = [
        *declared_kinds(table, columns, strict=False),
        *table.matches((*columns.ignore, *columns.after)),
    ]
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
            if kind or journal.feature_types.features[fold(name)].share("int", "float") >= 0.5:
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


def settle(journal: JournalTable, columns: Columns) -> Settlement:
    """Find which decisions have their reward, and cut the episodes at those that do not."""
    columns.check_wait()
    own = ("time", "episode", "reward", "revised", "terminal", "probability")
    # A control that never explored has no propensity. Arms are random, so dropping it is unbiased.
    certain = journal.column("arm").eq_missing(CONTROL) & journal.column("probability").is_null()
    readable = journal.column("action").is_not_null() & ~certain
    query = journal.table.frame.select(
        ROW, *(journal.column(n).alias(n) for n in own), readable=readable, certain=certain
    )
    rows = journal.table.collect(query).with_columns(
        age=journal.opened - pl.col("time").dt.epoch("us") / 1e6,
        reported=pl.col("reward").is_not_null(),
        listed=journal.listed,
    )
    young = is_young(pl.col("age"), columns.reward_wait)
    young |= pl.col("listed") & ~pl.col("reported")  # `reward` gives all of a campaign's, or none
    default, findings = columns.default_reward, []
    if only_successes(rows.filter("readable", ~pl.col("listed")), columns):
        default, findings = 0.0, [Finding("silence", ONLY_SUCCESSES, None, "decided")]
        young |= pl.col("age") < pl.col("age").filter("reported").min()
    reward = pl.when("readable").then(known_reward(pl.col("reward"), young, default))
    lost = pl.col("readable") & reward.is_null() & ~young & pl.col("probability").is_not_null()
    rows = _in_stretches(rows.with_columns(reward=reward, lost=lost))
    counts = rows.select(
        rows=pl.col("settled").sum(),
        waiting=(pl.col("readable") & ~pl.col("settled")).sum(),
        lost=pl.col("lost").sum(),
        defaulted=(pl.col("settled") & ~pl.col("reported")).sum(),
        unreadable=(~pl.col("readable") & ~pl.col("certain")).sum(),
        certain=pl.col("certain").sum(),
        resumed=pl.col("resumed").sum(),
        ended=(pl.col("settled") & pl.col("terminal")).sum(),
    ).row(0, named=True)
    if not counts["rows"]:
        way_out = "Send rewards to /reward, or pass --default-reward with --reward-wait"
        if rows["listed"].all():
            way_out = "Give them theirs with nextbest reward"
        elif rows["age"].lt(columns.reward_wait or 0).all():
            way_out = "None is as old as --reward-wait; wait, or shorten it"
        raise NotYetError(
            f"{journal.table.name} holds {counted(counts['waiting'], 'decision')}, all still "
            f"waiting for a reward. {way_out}."
        )
    notes = default_note(counts["defaulted"], default)
    if counts["certain"]:
        notes.append(
            f"Left out: {counted(counts['certain'], 'decision')} of a control that never explored."
        )
    kept = rows.select("reward", "lost", "kept", "stretch")
    return Settlement(kept, counts, notes, _warnings(counts, columns), findings)


def _in_stretches(rows: pl.DataFrame) -> pl.DataFrame:
    """Cut each episode off at a decision that is neither settled nor lost, as its last state."""
    rows = rows.with_columns(settled=pl.col("reward").is_not_null()).sort("time", ROW)
    episode = episode_starts(rows["episode"], rows["terminal"])
    stretch = episode_starts(rows["episode"], rows["terminal"] | ~(rows["settled"] | rows["lost"]))
    place = pl.int_range(pl.len())
    return rows.with_columns(
        kept=pl.col("settled") | pl.col("lost") | (place != stretch),
        stretch=pl.col(ROW).gather(stretch),
        resumed=pl.col("settled") & (place == stretch) & (place != episode),
    ).sort(ROW)


def _warnings(counts: dict[str, int], columns: Columns) -> list[str]:
    found = []
    if waiting := counts["waiting"]:
        cause = "with no reward yet"
        if columns.default_reward is not None:
            cause = "younger than --reward-wait"
        elif columns.reward_wait:
            cause += ", or younger than --reward-wait"
        found.append(f"Left out as still waiting: {counted(waiting, 'decision')} {cause}.")
    if counts["resumed"]:
        found.append(
            f"{counted(counts['resumed'], 'decision')} followed a waiting one in the same episode. "
            "The episode is cut off at the gap, and what comes after counts as a new one."
        )
    if not counts["ended"]:
        found.append(
            'No reward said "terminal", so every episode is cut off and its last reward teaches '
            'nothing. Send "terminal": true where one ends, or no "episode" for single decisions.'
        )
    if counts["unreadable"]:
        found.append(
            f"Left out: {counted(counts['unreadable'], 'decision')} of a policy with another kind "
            "of action than the latest one's."
        )
    return found


def inherited_flags(journal: JournalTable, given: Columns) -> Columns:
    """The given flags, completed with those that the served policies were trained under.

    A column that a served policy was not allowed to use stays out, unless a flag names it now. The
    next policy is trained with the result, so these flags pass on whatever the requests hold.
    """
    policies = list(journal.policies.values())
    last, wanted = policies[-1], (*(given.features or ()), *given.confounders)
    features = given.features
    if features is None and (
        told := [p.columns.features for p in policies if p.columns.features is not None]
    ):
        chosen = dict.fromkeys(pattern for patterns in told for pattern in patterns)
        features = (*chosen, *(name for name in last.features if not _covers(tuple(chosen), name)))
    confounders = given.confounders or tuple(
        name for name in last.columns.confounders if not _covers(wanted, name)
    )
    asked = (*wanted, *confounders, *last.features, *last.actions.item_features)
    barred = [name for policy in policies for name in _non_features(policy.columns, journal)]
    barred += [name for policy in policies[:-1] for name in policy.columns.confounders]
    ignore = dict.fromkeys(given.ignore)
    for pattern in barred:
        if not _covers(asked, pattern) and not any(_covers((pattern,), name) for name in asked):
            ignore[pattern] = None
        else:  # some of what it covers is wanted now
            names = journal.table.matches((pattern,))
            ignore |= dict.fromkeys(name for name in names if not _covers(asked, name))
    kept: dict[str, Any] = {
        "features": features,
        "confounders": confounders,
        "ignore": tuple(ignore),
    }
    protected = [*given.protected, *(name for p in policies for name in p.columns.protected)]
    kept |= {"protected": tuple(dict.fromkeys(protected)), "unit": given.unit or last.columns.unit}
    kept |= {"tables": given.tables or last.columns.tables}
    return given.model_copy(update=kept | {"minimize": given.minimize or last.columns.minimize})


def inherited_notes(log: Log, given: Columns, lasting: Columns) -> list[str]:
    """Name the columns that are no features only because of a served policy."""
    table, columns, notes = log.table, log.columns, []
    used = {*log.features, *log.confounders, *columns.metrics, *table.matches(given.ignore)}
    roles = [getattr(columns, role) for role in (*LAYOUT, *SINGLE)]
    used |= {*table.matches(tuple(",".join(r for r in roles if isinstance(r, str)).split(",")))}
    spare = [name for name in table.schema if name not in used and not name.startswith("@")]
    if spare and given.features is None:
        notes.append(
            f"A served policy was kept from {listing(spare)}, so the next one is too. "
            "Name a column in --features to use it."
        )
    if lasting.minimize and not given.minimize:
        notes.append("The served policy was trained with --minimize, so a lower reward is better.")
    for role in SINGLE:
        if (name := getattr(lasting, role)) and not getattr(columns, role):
            notes.append(f'No request held "{name}", so {flag(role)} is unused.')
    return notes


def _non_features(columns: Columns, journal: JournalTable) -> list[str]:
    """The columns that a policy's log had, but for another purpose than as features."""
    roles = [getattr(columns, role) for role in (*ROLES, "clicked", "next_action", *SINGLE)]
    names = [name for role in roles if isinstance(role, str) for name in role.split(",")]
    names = [name for name in names if name not in journal.names.values()]
    twins = [f"{columns.next_prefix}*"] if columns.next_prefix else []
    numbers = {str(columns.propensity)} if str(columns.propensity)[0] in ".0123456789" else set()
    names = [name for name in names if name not in {"all", *numbers}]
    return [*columns.ignore, *columns.after, *columns.metrics, *twins, *names]


def _covers(patterns: tuple[str, ...], name: str) -> bool:
    return any(
        fnmatchcase(fold(name), fold(pattern)) or fold(name).startswith(fold(pattern) + ".")
        for pattern in patterns
    )


def _without_absent(
    columns: Columns, journal: JournalTable, table: Table, items: Table | None
) -> Columns:
    """The flags, less the names of columns that a served policy's log had and this table lacks.

    This lets a run's config.toml work on its journal, while a misspelt name is still refused.
    """
    served = [policy.columns for policy in journal.policies.values()]
    known = {name for own in served for name in _non_features(own, journal)}
    known |= set(journal.table.schema)
    known |= {name for own in served for role in NAMING for name in getattr(own, role) or ()}
    known |= {name for policy in journal.policies.values() for name in policy.features}
    whole = [] if columns.continuous else [columns.action]  # levers are no columns of their own
    tables = [table.flattened(whole), *([items.flattened()] if items else [])]

    def stays(name: str) -> bool:
        return name not in known or any(each.matches((name,)) for each in tables)

    update: dict[str, Any] = {
        role: tuple(filter(stays, names)) for role in NAMING if (names := getattr(columns, role))
    }
    update |= {
        role: None for role in SINGLE if (name := getattr(columns, role)) and not stays(name)
    }
    return columns.model_copy(update=update)
