"""Judging actions that are labels.

A target's `act(rows, available)` gives a probability for each of the log's labels. What a row lacks
of 1 goes to actions that the log does not have.
"""

from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.data import spellings
from nextbest.data.actions.choices import Choices, availability, index_of
from nextbest.data.labels import KnownLabels
from nextbest.data.layout import ACTION, AVAILABLE, PROPENSITY, ROW
from nextbest.data.log import Log
from nextbest.data.spellings import label_of
from nextbest.errors import InputError, listing, suggestion
from nextbest.evaluation.estimators import DecisionTable
from nextbest.evaluation.kinds.kind import (
    AT_RANDOM,
    BEST_SINGLE,
    MOST_EXCESS,
    MOST_OPTIONS,
    NEAREST_TREE,
    NONE_AVAILABLE,
    UNTARGETED,
    ActionKind,
    Imitator,
    NamedActions,
    RatioModel,
    Shape,
    StatedProbabilities,
    decisions_of,
    mean_advantages,
    sample_mean,
)
from nextbest.evaluation.target import Target, TargetActions, describe, joined
from nextbest.models.behaviour import fit_choice_behaviour
from nextbest.models.decisions import Decisions
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.reasons.tree import Rule, Tree
from nextbest.significance import ROUNDED_PROPENSITY

MOST_MARKED = 10  # actions that a history counts one by one
MOST_MASKED = 32  # actions whose availability the models see
# As shares of an even chance. Below the edge of support or below RARE, see whether the log really
# took the action there; a small gap goes unseen without the latter, as a test shows. FLOOR trims
# estimated propensities, so that none near 0 is divided by.
RARE, FLOOR = 0.2, 0.05
UNKNOWN = "(not in the log)"


def probabilities(target: Target, rows: pl.DataFrame, available: Flags) -> Floats:
    """Return the target's probability of each label in each row."""
    chances = np.zeros(available.shape)
    for places, part, stage in target.deal(rows):
        chances[places] = stage.act(part, available[places])
    return chances


def volumes(table: DecisionTable, count: int) -> Floats:
    """Return how often the policy would take each of the log's labels, in the table's episodes."""
    actions = table.actions
    taken = table.visits[actions.row] * actions.probability
    return np.bincount(actions.bar, taken, count + 1)[:count].astype(float)


def served(policy: ChoicePolicy, log: Log) -> Target:
    labels, known = _labels(log), [label_of(label) for label in policy.labels]
    known = list(map(KnownLabels(labels).spelling, known))
    if not set(known) & set(labels):
        raise InputError(
            f'{log.table.name}: "{log.columns.action}" holds {listing(labels, 5)}, '
            f"but the run chooses among {listing(known, 5)}. Check --action."
        )
    indices = {label: index for index, label in enumerate(labels)}
    places = np.array([indices.get(label, -1) for label in known])
    return Target(describe(policy), partial(_by_run, policy, places), policy)


def _by_run(policy: ChoicePolicy, places: Indices, rows: pl.DataFrame, available: Flags) -> Floats:
    """An action that the log lacks has the place -1, and is open wherever a row lists none."""
    unlisted = rows[AVAILABLE].is_null().to_numpy()
    by_run = policy.probabilities(rows, np.column_stack([available, unlisted])[:, places])
    chances = np.zeros(available.shape)
    chances[:, places[places >= 0]] = by_run[:, places >= 0]
    return chances


def uniform(log: Log) -> Target:
    return Target(AT_RANDOM, partial(in_proportion, np.ones(1)), is_uniform=True)


def untargeted(target: Target, table: DecisionTable, log: Log) -> Target:
    return Target(UNTARGETED, partial(in_proportion, volumes(table, log.actions.count)))


def in_proportion(shares: Floats, rows: pl.DataFrame, available: Flags) -> Floats:
    """Share each row among its open actions, and evenly if none of those has a share."""
    odds = available * shares
    odds = np.where(odds.any(axis=1, keepdims=True), odds, available)
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def stated(rule: StatedProbabilities, log: Log) -> Target:
    places = rule.places(_labels(log), log)
    for rows in decisions_of(log):
        chances = rule.of(rows, places) * availability(rows[AVAILABLE], len(places))
        log.table.forbid(rows.filter(chances.sum(axis=1) == 0), pl.lit(True), NONE_AVAILABLE)
    return Target(rule.description, partial(_as_stated, rule, places))


def _as_stated(
    rule: StatedProbabilities, places: Indices, rows: pl.DataFrame, available: Flags
) -> Floats:
    return in_proportion(rule.of(rows, places), rows, available)


def named(rule: NamedActions, log: Log) -> Target:
    index = index_of(spellings.label(rule.cell), _labels(log))
    _check_named(rule, index, log)
    is_logged = rule.column == log.columns.action
    return Target(rule.description, partial(_as_named, index), is_logged=is_logged)


def _as_named(index: pl.Expr, rows: pl.DataFrame, available: Flags) -> Floats:
    return _certainly(rows.select(ROW, pick=index)["pick"].to_numpy(), available)


def _check_named(rule: NamedActions, index: pl.Expr, log: Log) -> None:
    taken = log.parts.select(pl.col(ACTION).drop_nulls().unique()).to_series().unique().sort()
    labels = _labels(log)
    text = KnownLabels(labels).read(spellings.label(rule.cell))
    logged = [labels[action] for action in taken]
    closed = ~pl.col(AVAILABLE).list.contains(index).fill_null(True)
    wrong = pl.col(ACTION).is_not_null() & (~text.is_in(logged).fill_null(False) | closed)
    faults = log.parts.where(wrong).select(ROW, text.alias("text"))
    for row, label in faults.bottom_k(1, by=ROW).iter_rows():
        if label is None:
            fault = "is blank, but every decision needs a choice. Fill it."
        elif label in logged:
            fault = f'is "{label}", which is not available here. {rule.way_out}'
        else:
            fault = f'is "{label[:80]}", which the log never took, so it cannot be judged. '
            fault += suggestion(label[:80], logged)
            if rule.column is None:
                raise InputError(f"{log.table.name}: {rule.subject} {fault}")
        log.table.refuse(row, f"{rule.subject} {fault}")


def greedy(scores: Floats, rows: pl.DataFrame, available: Flags) -> Floats:
    return _certainly(np.where(available, scores, -np.inf).argmax(axis=1), available)


def _by_tree(tree: Tree, rows: pl.DataFrame, available: Flags) -> Floats:
    return greedy(tree.scored(rows), rows, available)


def _certainly(actions: Indices, available: Flags) -> Floats:
    return np.asarray(actions[:, None] == np.arange(available.shape[1]), np.float64)


def _labels(log: Log) -> list[str]:
    assert isinstance(log.actions, Choices)
    return [label_of(label) for label in log.actions.labels]


class ChoiceRatios(RatioModel):
    categorical = (0,)

    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        super().__init__(log, sample)
        self.labels = _labels(log)
        self.bars = [*self.labels, UNKNOWN]
        self.masked, self.sequential = log.columns.available is not None, log.size.longest > 1
        counts = np.bincount(sample[ACTION].to_numpy(), minlength=len(self.labels))
        self.common = np.argsort(-counts, kind="stable")
        self.inflation = np.ones(len(self.labels))

    def context(self, rows: pl.DataFrame) -> Matrix:
        if not self.masked:
            return super().context(rows)
        listed = pl.col(AVAILABLE).list
        flags = (listed.contains(int(a)).alias(str(a)) for a in self.common[:MOST_MASKED])
        return rows.select(listed.len(), *flags).cast(pl.Float32).to_numpy()

    def marks(self, rows: pl.DataFrame) -> Matrix:
        taken = rows.select(ACTION).to_numpy()
        flags = taken == self.common[:MOST_MARKED]
        many = len(self.labels) > MOST_MARKED
        return np.hstack([flags, taken + 1] if many else [flags], dtype=np.float32)

    def fit(self, sample: Decisions, executor: Executor) -> None:
        self.behaviour = fit_choice_behaviour(
            sample, len(self.labels), executor, rough=not self.estimated
        )
        if not self.estimated:
            self.misfit = self._misfit(sample)
            return
        # Noise in an estimated propensity inflates its inverse, on average. That is taken back.
        count, weight = len(self.labels), sample.weight
        weighed = np.bincount(
            sample.rows[ACTION].to_numpy(), weight / self.propensities(sample), count
        )
        offered = sum(part.weight @ self._available(part) for part in self._cut(sample))
        self.inflation = np.clip(weighed / np.maximum(offered, 1e-9), 1, 1 + MOST_EXCESS)

    def _misfit(self, sample: Decisions) -> str | None:
        """Under true propensities, no rule's ratios average above 1, its own model's included."""
        behaviour = np.concatenate(
            [self._taken(part, self._behaviour(part)) for part in self._cut(sample)]
        )
        mean = sample_mean(sample, behaviour / sample.rows[PROPENSITY].to_numpy())
        if mean.low is None or mean.low < 1 + ROUNDED_PROPENSITY:
            return None
        return (
            "The logged propensities do not fit the logged actions: actions were taken about "
            f"{mean.value:.2f} times as often as they say. Check --propensity, or leave it out "
            "to have the probabilities estimated. A column that was recorded after the action has "
            "the same effect; name that in --after."
        )

    def target_actions(self, decisions: Decisions, target: Target) -> TargetActions:
        policies, done = [], 0
        for part in self._cut(decisions):
            uniforms = decisions.uniforms[done : (done := done + len(part))]
            policies.append(self._actions(part, target).thinned(MOST_OPTIONS, uniforms))
        policy = joined(policies)
        if (self.estimated or target.is_logged) and (policy.taken[:, 1] == 1).all():
            # This is the log's own rule, and no model's error may pass for a difference.
            policy = replace(
                policy, ratio=np.ones(len(decisions)), unsupported=np.zeros(len(decisions))
            )
        if not self.sequential or decisions.markov:
            return policy
        each = np.arange(len(decisions))
        options = np.hstack([policy.options, repeats(decisions, policy.row, policy.bar)])
        taken = np.hstack([policy.taken, repeats(decisions, each, policy.taken_bar)])
        return replace(policy, options=options, taken=taken)

    def _actions(self, decisions: Decisions, target: Target) -> TargetActions:
        available = self._available(decisions)
        known, behaviour = (
            probabilities(target, decisions.rows, available),
            self._behaviour(decisions),
        )
        unknown = (1 - known.sum(axis=1)).round(9).clip(0)
        chances = np.column_stack([known, unknown])
        even = 1 / available.sum(axis=1, keepdims=True)
        taken_chance = self._taken(decisions, chances)
        rare = behaviour < np.maximum(self.behaviour.never, RARE * even)
        row, action = np.nonzero(chances)
        taken = decisions.rows[ACTION].to_numpy().astype(np.intp)
        if self.estimated:
            ratio = taken_chance / self._floored(decisions, behaviour)
        else:
            ratio = taken_chance / (logged := decisions.rows[PROPENSITY].to_numpy())
            # Where the logged action was certain, no model need tell that no other was tried.
            rare |= (logged == 1)[:, None] & (taken[:, None] != np.arange(len(self.labels)))
        options, done = as_options(action, chances[row, action]), as_options(taken, taken_chance)
        if self.sequential:
            # With mu(a | s), one split finds what it costs to leave a good old rule, in all states.
            usual = np.pad(behaviour, ((0, 0), (0, 1))).astype(np.float32)
            options = np.column_stack([options, usual[row, action]])
            done = np.column_stack([done, usual[np.arange(len(taken)), taken]])
        return TargetActions(
            row=row,
            probability=chances[row, action],
            options=options,
            bar=action,
            taken=done,
            taken_bar=taken,
            ratio=ratio,
            unsupported=unknown + (known * rare).sum(axis=1) - ratio * self._taken(decisions, rare),
        )

    def propensities(self, decisions: Decisions) -> Floats:
        if not self.estimated:
            return decisions.rows[PROPENSITY].to_numpy()
        parts = self._cut(decisions)
        return np.concatenate([self._floored(part, self._behaviour(part)) for part in parts])

    def best_single(self, log: Log, decisions: Decisions, advantage: Floats) -> tuple[str, Target]:
        taken = decisions.rows[ACTION].to_numpy()
        scores = mean_advantages(
            decisions, taken, len(self.labels), advantage, self.propensities(decisions)
        )
        return self.labels[scores.argmax()], Target(BEST_SINGLE, partial(greedy, scores))

    def _floored(self, decisions: Decisions, behaviour: Floats) -> Floats:
        propensity = self._taken(decisions, behaviour).clip(
            FLOOR / self._available(decisions).sum(axis=1)
        )
        return np.asarray(propensity * self.inflation[decisions.rows[ACTION].to_numpy()]).clip(
            max=1
        )

    def _cut(self, decisions: Decisions) -> list[Decisions]:
        size = max(1, memory.SMALL_BATCH // len(self.labels))
        if len(decisions) <= size:
            return [decisions]
        return [
            Decisions(
                decisions.rows[at : at + size], decisions.state[at : at + size], seed=decisions.seed
            )
            for at in range(0, len(decisions), size)
        ]

    def _available(self, decisions: Decisions) -> Flags:
        return availability(decisions.rows[AVAILABLE], len(self.labels))

    def _behaviour(self, decisions: Decisions) -> Floats:
        return self.behaviour.probabilities(decisions, self._available(decisions))

    @staticmethod
    def _taken(decisions: Decisions, values: Floats | Flags) -> Floats:
        return np.asarray(
            values[np.arange(len(decisions)), decisions.rows[ACTION].to_numpy()], np.float64
        )


def as_options(action: Indices, probability: Floats) -> Matrix:
    """Describe actions to the value model. Their chance lets one split find the policy's own."""
    return np.column_stack([action, probability]).astype(np.float32)


def repeats(decisions: Decisions, row: Indices, action: Indices) -> Matrix:
    """Return how often each row's episode had taken the action before, and 1 / the steps since."""
    rows = len(decisions)
    done = np.sort(decisions.rows[ACTION].to_numpy().astype(np.int64) * rows + np.arange(rows))
    now = action * rows + row
    until = np.searchsorted(done, now)
    times = until - np.searchsorted(done, now - decisions.step[row])
    since = np.where(times > 0, now - done[until - 1], np.inf)
    return np.column_stack([times, 1 / since]).astype(np.float32)


class ChoiceImitator(Imitator):
    def choices(self, target: Target, rows: pl.DataFrame) -> Floats:
        return probabilities(target, rows, self._available(rows))

    def moved(self, before: Floats, after: Floats) -> float:
        return float(np.abs(before - after).sum(axis=1).mean() / 2)

    def tree(self, choices: Floats, shape: Shape) -> Tree:
        return self._ranked(choices, self._available(self.rows), shape)

    def target(self, tree: Tree) -> Target:
        return Target(NEAREST_TREE, partial(_by_tree, tree))

    def rules(self, tree: Tree) -> list[Rule]:
        return self._worded(tree, _labels(self.log), not self._available(self.rows).all())

    def _available(self, rows: pl.DataFrame) -> Flags:
        return availability(rows[AVAILABLE], self.log.actions.count)


CHOICES = ActionKind(ChoiceRatios, ChoiceImitator, served, uniform, named, stated, untargeted)
