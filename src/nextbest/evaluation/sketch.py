"""A sketch of any policy for a reader: its nearest small tree, and the columns that drive it."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Estimate, Evaluation
from nextbest.evaluation.targets import kinds as targets
from nextbest.evaluation.targets.staged import Staged
from nextbest.evaluation.targets.target import Target
from nextbest.evaluation.targets.trees import IMITATORS, Imitator
from nextbest.logs.log import Log
from nextbest.policies.manifest import rules_of_run
from nextbest.reasons.tree import Rule
from nextbest.tables.layout import ACTION

IMITATED_ROWS = 3_000  # place a threshold to within about a hundredth of the rows
FAITHFUL = 0.85  # a tree of two levels that agrees less often gets a third
SHUFFLED_ROWS, SHUFFLED_CELLS = 400, 6_000  # for each column at most, and for all together
MOST_SHUFFLED = 400  # columns; of a wider table, only those in the tree are tried
MOST_DRIVERS, LEAST_DRIVE = 8, 0.005


@dataclass(frozen=True)
class Sketch:
    rules: list[Rule]
    exact: bool  # whether the rules are the policy itself
    # The share of decisions that the rules make alike, or of the amounts' variance that they give.
    agreement: float
    drivers: dict[str, float]  # how much changes when each column is shuffled, largest first
    lift: Estimate | None = None  # of the rules, on the episodes that judged the policy
    kept: float | None = None  # that, as a share of the policy's lift


def sketch(
    log: Log,
    target: Target,
    judged: tuple[Nuisances, Evaluation] | None = None,
    against: Target | None = None,
) -> Sketch:
    """Where stages stand for the policy in its verdict, the tree is fitted again to each."""
    served = target.served if isinstance(target, Staged) else target
    policy = served.policies[0][1] if served.policies else None
    kinds = policy.manifest.inputs if policy else log.features
    rows = log.sample(min(IMITATED_ROWS, memory.SMALL_SAMPLE // (len(kinds) + 10)))
    imitator = IMITATORS[log.actions.kind](log, rows.drop_nulls(ACTION), kinds)
    choices = imitator.choices(served, imitator.rows)
    if policy and policy.manifest.rules:
        drivers = _drivers(imitator, served, policy.manifest.rules.columns)
        return Sketch(rules_of_run(policy.manifest), True, 1.0, drivers)
    tree = imitator.tree(choices, 2)
    if (agreement := imitator.agreement(tree, choices)) < FAITHFUL:
        tree = imitator.tree(choices, 3)
        agreement = imitator.agreement(tree, choices)
    shuffled = list(kinds) if len(kinds) <= MOST_SHUFFLED else tree.columns
    drivers = _drivers(imitator, served, shuffled) if policy else {}
    found = Sketch(imitator.rules(tree), False, agreement, drivers)
    if judged is None or judged[1].verdict != "better":
        return found
    (nuisances, evaluation), small = judged, imitator.target(tree)
    if isinstance(target, Staged):
        trees = (
            imitator.tree(imitator.choices(own, imitator.rows), tree) for _, own in target.stages
        )
        stages = [
            (stage, imitator.target(t)) for (stage, _), t in zip(target.stages, trees, strict=True)
        ]
        small = targets.staged(small, stages, log)
    nuisances.lend(target, small)
    lift = nuisances.evaluate(small, against).lift
    if lift.low is None or lift.value is None or not evaluation.lift.value:
        return found
    return replace(found, lift=lift, kept=lift.value / evaluation.lift.value)


def _drivers(imitator: Imitator, target: Target, columns: list[str]) -> dict[str, float]:
    """Permutation importance (Breiman, 2001), of the choices rather than of a loss."""
    if not columns:
        return {}
    count = min(SHUFFLED_ROWS, max(50, SHUFFLED_CELLS // len(columns)), len(imitator.rows))
    rows = imitator.rows.sample(count, shuffle=True, seed=0)
    before, found = imitator.choices(target, rows), {}
    for name in columns:
        others = rows.with_columns(pl.col(name).gather(np.roll(np.arange(count), 1)))
        found[name] = imitator.moved(before, imitator.choices(target, others))
    ranked = sorted(found, key=lambda name: -found[name])[:MOST_DRIVERS]
    return {name: found[name] for name in ranked if found[name] >= LEAST_DRIVE}
