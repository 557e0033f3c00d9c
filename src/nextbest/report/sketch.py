"""A sketch of a policy: its nearest small tree, the columns that drive it, and what it changes."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.data.layout import ACTION
from nextbest.data.log import Log
from nextbest.evaluation.breakdowns import action_shares
from nextbest.evaluation.kinds.kind import Imitator
from nextbest.evaluation.kinds.registry import kind_of
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.target import Target
from nextbest.evaluation.verdict import Assessment
from nextbest.policy.manifest import rules_of_run
from nextbest.policy.reasons.tree import Rule

IMITATED_ROWS = 3_000  # place a threshold to within about a hundredth of the rows
FAITHFUL = 0.85  # a tree of two levels that agrees less often gets a third
SHUFFLED_ROWS, SHUFFLED_CELLS = 400, 6_000  # for each column at most, and for all together
MOST_SHUFFLED = 400  # columns; of a wider table, only those in the tree are tried
MOST_DRIVERS, LEAST_DRIVE = 8, 0.005
MOST_MOVES = 5  # that a reader can take in
RATIO_EDGES = (1e-12, 0.5, 2, 5, 10, 20, 50)


@dataclass(frozen=True)
class Sketch:
    rules: list[Rule]
    exact: bool  # whether the rules are the policy itself
    # The share of decisions that the rules make alike, or of the amounts' variance that they give.
    agreement: float
    drivers: dict[str, float]  # how much changes when each column is shuffled, largest first
    discrete: bool  # whether that is a share of the decisions, and not of the amounts' range
    lift: Estimate | None = None  # of the rules, on the episodes that judged the policy
    kept: float | None = None  # that, as a share of the policy's lift


def sketch(log: Log, target: Target, assessment: Assessment | None = None) -> Sketch:
    """Imitate the policy with a small tree. If the policy is `better`, judge the tree too.

    Where stages stand for the policy in its verdict, the tree is fitted again to each.
    """
    served, policy = target.served, target.policy
    kinds = policy.manifest.inputs if policy else log.features
    rows = log.sample(min(IMITATED_ROWS, memory.SMALL_SAMPLE // (len(kinds) + 10)))
    imitator = kind_of(log).imitator(log, rows.drop_nulls(ACTION), kinds)
    choices = imitator.choices(served, imitator.rows)
    if policy and policy.manifest.rules:
        drivers = _drivers(imitator, served, policy.manifest.rules.columns)
        return Sketch(rules_of_run(policy.manifest), True, 1.0, drivers, imitator.discrete)
    tree = imitator.tree(choices, 2)
    if (agreement := imitator.agreement(tree, choices)) < FAITHFUL:
        tree = imitator.tree(choices, 3)
        agreement = imitator.agreement(tree, choices)
    shuffled = list(kinds) if len(kinds) <= MOST_SHUFFLED else tree.columns
    drivers = _drivers(imitator, served, shuffled) if policy else {}
    unjudged = Sketch(imitator.rules(tree), False, agreement, drivers, imitator.discrete)
    if assessment is None or assessment.verdict != "better":
        return unjudged
    small = imitator.target(tree)
    if target.stages:
        trees = (imitator.tree(imitator.choices(x, imitator.rows), tree) for _, x in target.stages)
        small = target.with_stages(list(map(imitator.target, trees)))
    lift = Assessment(assessment.scores.of(small)).lift
    whole = assessment.measurement("lift").mean.value * assessment.scores.log.sign  # of the stages
    if lift.low is None or lift.value is None or not whole:
        return unjudged
    return replace(unjudged, lift=lift, kept=lift.value / whole)


def _drivers(imitator: Imitator, target: Target, columns: list[str]) -> dict[str, float]:
    """Return the permutation importance (Breiman, 2001), of the choices rather than of a loss."""
    if not columns:
        return {}
    count = min(SHUFFLED_ROWS, max(50, SHUFFLED_CELLS // len(columns)), len(imitator.rows))
    rows = imitator.rows.sample(count, shuffle=True, seed=0)
    before, moved = imitator.choices(target, rows), {}
    for name in columns:
        others = rows.with_columns(pl.col(name).gather(np.roll(np.arange(count), 1)))
        moved[name] = imitator.moved(before, imitator.choices(target, others))
    ranked = sorted(moved, key=lambda name: -moved[name])[:MOST_DRIVERS]
    return {name: moved[name] for name in ranked if moved[name] >= LEAST_DRIVE}


@dataclass(frozen=True)
class Contrast:
    """Shares of decisions, in the states that the log met."""

    bars: list[str]
    old: list[float]
    new: list[float]
    changed: float
    moves: list[tuple[str, str, float]]  # the commonest changes: from, to, share
    ratio_rows: list[float]  # the share of decisions between each pair of RATIO_EDGES
    ratio_weight: list[float]  # and their share of the weight

    @property
    def other_moves(self) -> float:
        return self.changed - sum(share for *_, share in self.moves)


def contrast(scores: Scores) -> Contrast:
    """Return where the policy departs from its baseline, in the sample."""
    policy, sampling = scores.served.actions, scores.sample.weight
    other = scores.tables["against"].actions if scores.baseline else None
    names, old, new = action_shares(scores.nuisances.ratios.bars, policy, other)
    count, sampling = len(old), sampling[:, None] / sampling.mean()
    old, new = old * sampling, new * sampling
    # Two rules that are alike but random have not changed anything, so only the excess moves.
    lost, gained = np.maximum(old - new, 0), np.maximum(new - old, 0)
    flows = lost.T @ (gained / np.maximum(gained.sum(axis=1, keepdims=True), 1e-12)) / count
    largest = np.unravel_index(np.argsort(-flows, axis=None)[:MOST_MOVES], flows.shape)
    moves = [(names[a], names[b], float(flows[a, b])) for a, b in zip(*largest, strict=True)]
    band = np.searchsorted(RATIO_EDGES, policy.ratio, side="right")
    weight = np.bincount(band, policy.ratio, len(RATIO_EDGES) + 1)
    return Contrast(
        bars=names,
        old=old.mean(axis=0).tolist(),
        new=new.mean(axis=0).tolist(),
        changed=float(flows.sum()),
        moves=[move for move in moves if move[2] > 0],
        ratio_rows=(np.bincount(band, minlength=len(weight)) / count).tolist(),
        ratio_weight=(weight / (weight.sum() or 1)).tolist(),
    )
