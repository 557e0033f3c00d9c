"""Importance ratios for actions that are labels."""

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.actions.choices import Choices, availability
from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.evaluation.ratios.model import (
    MOST_OPTIONS,
    RatioModel,
    TargetActions,
    joined,
    mean_advantages,
    sample_mean,
)
from nextbest.evaluation.targets.choices import RankedChoices
from nextbest.evaluation.targets.target import ChoiceTarget
from nextbest.logs.log import Log
from nextbest.models.behaviour.choices import fit_choice_behaviour
from nextbest.models.decisions import Decisions
from nextbest.tables.layout import ACTION, AVAILABLE, PROPENSITY
from nextbest.tables.spellings import label_of

MOST_MARKED = 10  # actions that a history counts one by one
MOST_MASKED = 32  # actions whose availability the models see
# As shares of an even chance: below RARE, see whether the log really took the action there.
# Below FLOOR, an estimated propensity is too rough to divide by.
RARE, FLOOR = 0.2, 0.05

MOST_INFLATION = 1.1  # weights that average more are a fault, and must show
MISFIT = 1.02  # ratios may average this much, since logged propensities are often rounded
UNKNOWN = "(not in the log)"


class ChoiceRatios(RatioModel[ChoiceTarget]):
    categorical = (0,)

    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        super().__init__(log, sample)
        assert isinstance(log.actions, Choices)
        self.labels = [label_of(label) for label in log.actions.labels]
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
        self.inflation = np.clip(weighed / np.maximum(offered, 1e-9), 1, MOST_INFLATION)

    def _misfit(self, sample: Decisions) -> str | None:
        """Under true propensities, no rule's ratios average above 1, its own model's included."""
        usual = np.concatenate([self._taken(part, self._usual(part)) for part in self._cut(sample)])
        found = sample_mean(sample, usual / sample.rows[PROPENSITY].to_numpy())
        if found.low is None or found.low < MISFIT:
            return None
        return (
            "The logged propensities do not fit the logged actions: actions were taken about "
            f"{found.value:.2f} times as often as they say. Check --propensity, or leave it out "
            "to have the probabilities estimated. A column that was recorded after the action has "
            "the same effect; leave that out with --ignore."
        )

    def target_actions(self, seen: Decisions, target: ChoiceTarget) -> TargetActions:
        policies, done = [], 0
        for part in self._cut(seen):
            uniforms = seen.uniforms[done : (done := done + len(part))]
            policies.append(self._actions(part, target).thinned(MOST_OPTIONS, uniforms))
        policy = joined(policies)
        if (self.estimated or target.is_logged) and (policy.taken[:, 1] == 1).all():
            # This is the log's own rule, and no model's error may pass for a difference.
            policy = replace(policy, ratio=np.ones(len(seen)), unsupported=np.zeros(len(seen)))
        if not self.sequential or seen.markov:
            return policy
        each = np.arange(len(seen))
        options = np.hstack([policy.options, repeats(seen, policy.row, policy.bar)])
        taken = np.hstack([policy.taken, repeats(seen, each, policy.taken_bar)])
        return replace(policy, options=options, taken=taken)

    def _actions(self, seen: Decisions, target: ChoiceTarget) -> TargetActions:
        available = self._available(seen)
        known, usual = target.probabilities(seen.rows, available), self._usual(seen)
        unknown = (1 - known.sum(axis=1)).round(9).clip(0)
        probabilities = np.column_stack([known, unknown])
        even = 1 / available.sum(axis=1, keepdims=True)
        own, rare = self._taken(seen, probabilities), usual < RARE * even
        if self.estimated:
            ratio = own / self._floored(seen, usual)
        else:
            ratio = own / seen.rows[PROPENSITY].to_numpy()
        row, action = np.nonzero(probabilities)
        taken = seen.rows[ACTION].to_numpy().astype(np.intp)
        return TargetActions(
            row=row,
            probability=probabilities[row, action],
            options=as_options(action, probabilities[row, action]),
            bar=action,
            taken=as_options(taken, own),
            taken_bar=taken,
            ratio=ratio,
            unsupported=unknown + (known * rare).sum(axis=1) - ratio * self._taken(seen, rare),
        )

    def propensities(self, seen: Decisions) -> Floats:
        if not self.estimated:
            return seen.rows[PROPENSITY].to_numpy()
        parts = self._cut(seen)
        return np.concatenate([self._floored(part, self._usual(part)) for part in parts])

    def best_single(self, log: Log, seen: Decisions, advantage: Floats) -> tuple[str, ChoiceTarget]:
        taken = seen.rows[ACTION].to_numpy()
        scores = mean_advantages(seen, taken, len(self.labels), advantage, self.propensities(seen))
        return self.labels[scores.argmax()], RankedChoices(scores)

    def _floored(self, seen: Decisions, usual: Floats) -> Floats:
        own = self._taken(seen, usual).clip(FLOOR / self._available(seen).sum(axis=1))
        return np.asarray(own * self.inflation[seen.rows[ACTION].to_numpy()]).clip(max=1)

    def _cut(self, seen: Decisions) -> list[Decisions]:
        size = max(1, memory.SMALL_BATCH // len(self.labels))
        if len(seen) <= size:
            return [seen]
        return [
            Decisions(seen.rows[at : at + size], seen.state[at : at + size], seed=seen.seed)
            for at in range(0, len(seen), size)
        ]

    def _available(self, seen: Decisions) -> Flags:
        return availability(seen.rows[AVAILABLE], len(self.labels))

    def _usual(self, seen: Decisions) -> Floats:
        return self.behaviour.probabilities(seen, self._available(seen))

    @staticmethod
    def _taken(seen: Decisions, values: Floats | Flags) -> Floats:
        return np.asarray(values[np.arange(len(seen)), seen.rows[ACTION].to_numpy()], np.float64)


def as_options(action: Indices, probability: Floats) -> Matrix:
    """With the policy's own chance, one split tells its actions from the others."""
    return np.column_stack([action, probability]).astype(np.float32)


def repeats(seen: Decisions, row: Indices, action: Indices) -> Matrix:
    """How often each row's episode had taken the action before, and 1 / the steps since."""
    rows = len(seen)
    done = np.sort(seen.rows[ACTION].to_numpy().astype(np.int64) * rows + np.arange(rows))
    now = action * rows + row
    until = np.searchsorted(done, now)
    times = until - np.searchsorted(done, now - seen.step[row])
    since = np.where(times > 0, now - done[until - 1], np.inf)
    return np.column_stack([times, 1 / since]).astype(np.float32)
