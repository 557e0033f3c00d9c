"""A policy's answers for a whole table, with the checks that a table needs."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import polars as pl

from nextbest.errors import InputError, suggestion
from nextbest.logs.past import recalled
from nextbest.policies.likeness import checked
from nextbest.tables.columns import Columns
from nextbest.tables.features import noting_blanks, typed_features
from nextbest.tables.layout import AVAILABLE
from nextbest.tables.table import Table, fold

if TYPE_CHECKING:
    from nextbest.policies.policy import Chooser, Policy


def predictions(
    policy: "Policy",
    source: Table,
    keep: Sequence[str] = (),
    *,
    explain: bool = False,
    scores: bool = False,
    allocate: bool | None = None,
    available: str | None = None,
    drifting: str | Sequence[str] = (),
    **limits: Any,
) -> Iterator[pl.DataFrame]:
    """`Policy.predict`, a batch at a time. There is always a first batch, if only an empty one."""
    policy, own = _with_available(policy, source, available), policy.manifest
    policy = policy.with_limits(source, **limits)
    moving = Columns.parse({"ignore": drifting}, "--drifting").ignore
    moving = tuple(n for n in own.features if any(fnmatchcase(fold(n), fold(p)) for p in moving))
    kept = source.matching([keep] if isinstance(keep, str) else keep, "--keep")
    # The table's own "action" is the logged one.
    answered = ["action", "probability", *["explanation"] * explain]
    shown = {name: name for name in kept}
    for name in (n for n in kept if n in answered or (scores and n.startswith("score."))):
        while shown[name] in kept:
            shown[name] = f"logged_{shown[name]}"
    source = source.with_columns(pl.col(name).alias(f"@keep {name}") for name in kept)
    table, query, choose = typed_query(policy, source)
    batches = checked(table.batches(query, "Predicting"), table.name, own, moving)
    choose = policy.list_chooser(table.batches(query, "Scoring"), scores, allocate) or choose
    for batch in noting_blanks(batches, table, own.features):
        beside = (batch[f"@keep {name}"].alias(alias) for name, alias in shown.items())
        yield pl.DataFrame([*beside, *choose(batch, explain)])


def _with_available(policy: "Policy", table: Table, column: str | None) -> "Policy":
    if column is None:
        return policy
    named = table.need(column, "--available") if column else None
    return policy.revised(columns=policy.manifest.columns.model_copy(update={"available": named}))


def typed_query(policy: "Policy", source: Table) -> tuple[Table, pl.LazyFrame, "Chooser"]:
    """A table's rows as its chooser takes them."""
    table, features = typed_features(
        source, policy.manifest.features, policy.manifest.spellings, policy.available_in(source)
    )
    available, choose = policy.chooser(table)
    if policy.closes_actions and not table.origin and not policy.available_in(table):
        listed = str(policy.manifest.columns.available)
        spare = [n for n in table.schema if n not in policy.manifest.features and n[0] != "@"]
        hint = suggestion(listed, spare)
        raise InputError(
            f'{table.name} lacks "{listed}", which lists the open actions in each row. '
            + f"{hint} " * hint.startswith("Did")
            + 'Name that column with --available, or pass --available "" if all are open.'
        )
    kept = pl.col("^@(keep (?s:.*)|row)$")
    query = table.frame.select(kept, *features, available.alias(AVAILABLE))
    if (own := policy.manifest).history:
        columns = recalled(own.history, source, own.columns, own.actions)
        query = pl.concat([query, *(each.to_frame().lazy() for each in columns)], how="horizontal")
    return table, query, choose
