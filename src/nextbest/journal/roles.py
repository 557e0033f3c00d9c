"""What a served policy was told about its columns still holds when its journal is read."""

from fnmatch import fnmatchcase
from typing import Any

from nextbest.errors import listing
from nextbest.journal.table import JournalTable
from nextbest.logs.log import Log
from nextbest.tables.columns import Columns, flag
from nextbest.tables.kinds import KIND_FLAGS
from nextbest.tables.table import Table, fold

# The flags that describe a file's layout. A journal has its own.
ROLES = ("action", "reward", "episode", "time", "propensity", "available", "terminal", "truncated")
LAYOUT = (*ROLES, "clicked", "next_action", "end_marker", "next_prefix", "continuous")
# The other flags that name columns. Those in LASTING are kept even if no request has the columns.
LASTING = ("features", "ignore", "confounders", "protected", "segments")
NAMING = (*LASTING, *KIND_FLAGS, "metrics")
SINGLE = ("weight", "unit")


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
    return [
        *columns.ignore,
        *columns.metrics,
        *twins,
        *(n for n in names if n not in {"all", *numbers}),
    ]


def _covers(patterns: tuple[str, ...], name: str) -> bool:
    return any(
        fnmatchcase(fold(name), fold(pattern)) or fold(name).startswith(fold(pattern) + ".")
        for pattern in patterns
    )


def without_absent(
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
