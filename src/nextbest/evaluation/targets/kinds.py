"""Make a target policy for a log, whatever its kind of action."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import polars as pl

from nextbest.actions.choices import Levers
from nextbest.errors import InputError
from nextbest.evaluation.targets.amounts import NamedAmounts, ServedAmounts, UniformAmounts
from nextbest.evaluation.targets.choices import (
    NamedChoices,
    ServedChoices,
    StatedChoices,
    UniformChoices,
)
from nextbest.evaluation.targets.items import NamedItems, ServedItems, StatedItems, UniformItems
from nextbest.evaluation.targets.staged import Stage, StagedAmounts, StagedChoices, StagedItems
from nextbest.evaluation.targets.target import Naming, Stating, Target
from nextbest.logs.log import Log
from nextbest.policies.policy import Policy


class Makers(NamedTuple):
    served: Callable[[Any, Log], Target]
    named: Callable[[Naming, Log], Target]
    uniform: Callable[[Log], Target]
    staged: Callable[[Any, Any], Target]
    stated: Callable[[Stating, Log], Target] | None = None


_FOR_ITEMS = Makers(ServedItems, NamedItems, UniformItems, StagedItems, StatedItems)
MAKERS = {
    "choices": Makers(ServedChoices, NamedChoices, UniformChoices, StagedChoices, StatedChoices),
    "amounts": Makers(ServedAmounts, NamedAmounts, UniformAmounts, StagedAmounts),
    "items": _FOR_ITEMS,
    "slates": _FOR_ITEMS,
}


def served(policy: Policy, log: Log) -> Target:
    """A run, exactly as it is served. The log must have its features."""
    kind, own = log.actions.kind, policy.manifest.actions.kind
    if own != kind:
        raise InputError(
            f"{log.table.name} was read with {kind} as its actions, but the run has {own}. "
            "Read the log with the run's columns."
        )
    target = MAKERS[kind].served(policy, log)
    target.policies = [(pl.lit(True), policy)]
    return target


def staged(run: Target, stages: Sequence[tuple[Stage, Target]], log: Log) -> Target:
    return MAKERS[log.actions.kind].staged(run, stages)


def always(action: Any, log: Log, flag: str = "--always") -> Target:
    text = str(action).lower() if isinstance(action, bool) else str(action)
    text = log.actions.text_of(action) if isinstance(log.actions, Levers) else text
    way_out = f"Use {flag.replace('always', 'choice')}, with a column that says what to do there."
    rule = Naming(f'always "{text}"', flag, way_out, text=text)
    target = MAKERS[log.actions.kind].named(rule, log)
    target.is_single = True
    return target


def chosen(column: str, log: Log) -> Target:
    """The log's rows hold the column, read as its actions' `cell_kind`."""
    rule = Naming(
        f'the choices in the column "{column}"', f'"{column}"', "Correct the row.", column
    )
    return MAKERS[log.actions.kind].named(rule, log)


def uniform(log: Log) -> Target:
    return MAKERS[log.actions.kind].uniform(log)
