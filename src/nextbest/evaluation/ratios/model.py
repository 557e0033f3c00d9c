"""What the estimators need to know of a target policy, whatever its kind of action."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.evaluation.estimators.sums import GROUPS
from nextbest.evaluation.intervals import SURE, interval
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.targets.target import Target
from nextbest.logs.log import Log
from nextbest.models.decisions import Decisions

T = TypeVar("T", bound=Target)

FEWEST_TAKEN = 30  # effective rows, for an action to be judged by itself
MOST_OPTIONS = 8  # a decision with more is judged on a random draw of them


@dataclass(frozen=True)
class TargetActions:
    """What a policy would do in N decisions, as M options with a probability above 0."""

    row: Indices  # [M], ascending: the decision that an option belongs to
    probability: Floats  # [M], summing to 1 in each decision
    options: Matrix  # [M, D]: what the value model sees of an option
    bar: Indices  # [M]: its place among the ratio model's `bars`
    taken: Matrix  # [N, D]: the same of the logged action
    taken_bar: Indices  # [N]
    ratio: Floats  # [N]: pi(a | s) / mu(a | s) of the logged action
    # [N]: pi's probability of what the log did not try in such states. Only its mean counts,
    # so a model may count all that is rare, and take off `ratio` where the log did take it.
    unsupported: Floats
    # [N]: a signed factor of the ratio, kept out of the models' fits; 1 unless a kernel smooths.
    # With one, probabilities may be signed too, and are never thinned.
    tilt: Floats = field(default_factory=lambda: np.ones(0))
    # [N, window]: what ever narrower kernels would add to ratio times tilt. The first adds nothing.
    narrower: Floats = field(default_factory=lambda: np.ones(0))

    def __post_init__(self) -> None:
        if not len(self.narrower):
            object.__setattr__(self, "narrower", np.empty((len(self.ratio), 0)))
        if not len(self.tilt):
            object.__setattr__(self, "tilt", np.ones(len(self.ratio)))

    def expected(self, values: Floats) -> Floats:
        """Each decision's mean of a value for each option."""
        return np.bincount(self.row, self.probability * values, len(self.ratio)).astype(np.float64)

    def corrected(self, values: Floats) -> Floats:
        """`expected`, for probabilities that are themselves a model, which the log can correct."""
        return self.expected(values)

    def where(self, kept: Flags) -> "TargetActions":
        own = self._options(kept[self.row])
        return replace(
            own,
            row=(np.cumsum(kept) - 1)[own.row],
            taken=self.taken[kept],
            taken_bar=self.taken_bar[kept],
            ratio=self.ratio[kept],
            unsupported=self.unsupported[kept],
            tilt=self.tilt[kept],
            narrower=self.narrower[kept],
        )

    def thinned(self, most: int, uniforms: Floats) -> "TargetActions":
        """At most this many options a decision, by systematic sampling, which biases no mean."""
        counts = np.bincount(self.row, minlength=len(self.ratio))
        if counts.max(initial=0) <= most or self.probability.min() < 0:
            return self
        totals = np.concatenate([[0], np.cumsum(self.probability)])
        start = totals[np.cumsum(counts) - counts][self.row] - uniforms[self.row] / most
        draws = np.floor((totals[1:] - start) * most) - np.floor((totals[:-1] - start) * most)
        probability = np.where(counts[self.row] > most, draws / most, self.probability)
        return replace(self, probability=probability)._options(probability > 0)

    def _options(self, kept: Flags) -> "TargetActions":
        return replace(
            self,
            row=self.row[kept],
            probability=self.probability[kept],
            options=self.options[kept],
            bar=self.bar[kept],
        )


def joined(policies: Sequence[TargetActions]) -> TargetActions:
    """The actions in consecutive slices of decisions, as one."""
    offsets = np.cumsum([0, *(len(policy.ratio) for policy in policies)])
    moved = [vars(policy) | {"row": policy.row + offsets[n]} for n, policy in enumerate(policies)]
    return TargetActions(
        **{name: np.concatenate([each[name] for each in moved]) for name in moved[0]}
    )


class RatioModel(ABC, Generic[T]):
    """Gives pi / mu for one kind of action. It travels to workers, so it keeps no Log."""

    categorical: tuple[int, ...] = ()  # the columns of the options that hold codes
    bars: Sequence[str] = ()  # names in the report's chart of old and new actions
    assumptions: Sequence[str] = ()  # sentences, beside those that hold for every kind
    warnings: Sequence[str] = ()
    misfit: str | None = None  # why the logged propensities cannot be right, if they cannot
    discrete = True  # whether a propensity is a probability, and not a density

    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        self.estimated = not log.has_propensities

    @classmethod
    def affordable(cls, log: Log) -> Log:
        """The episodes to judge, where all of them would take too long."""
        return log

    def context(self, rows: pl.DataFrame) -> Matrix:
        """What the models should see of a decision beside its columns, such as what was open."""
        return np.empty((len(rows), 0), np.float32)

    @abstractmethod
    def marks(self, rows: pl.DataFrame) -> Matrix:
        """A few finite numbers for each logged action. Histories hold their lags and sums."""

    @abstractmethod
    def fit(self, sample: Decisions, executor: Executor) -> None:
        """Model the behaviour policy, cross-fitted by `sample.fold`."""

    @abstractmethod
    def target_actions(self, seen: Decisions, target: T) -> TargetActions: ...

    @abstractmethod
    def propensities(self, seen: Decisions) -> Floats | None:
        """Of the logged actions, as the ratios divide by them. None where no one number is."""

    @abstractmethod
    def best_single(self, log: Log, seen: Decisions, advantage: Floats) -> tuple[str, T] | None:
        """The action that seems best for everyone, and a target that takes it where it can."""


def sample_mean(seen: Decisions, values: Floats) -> Estimate:
    """Over decisions, by their sampling weights and units, and sure enough to raise an alarm."""
    groups = seen.groups(GROUPS)
    sums, counts = (np.bincount(groups, seen.weight * each).astype(float) for each in (values, 1))
    return interval(sums, counts, level=SURE)


def mean_advantages(
    seen: Decisions, action: Indices, count: int, advantage: Floats, propensity: Floats
) -> Floats:
    """Of each action, as if every row had been given it. Those seldom taken come last."""
    weight = seen.weight / propensity
    total, squares = (np.bincount(action, weight**n, count) + 1e-300 for n in (1, 2))
    rows = total**2 / squares
    means = np.bincount(action, weight * advantage, count) / total
    return np.asarray(means - 2 * np.ptp(advantage) * np.maximum(1 - rows / FEWEST_TAKEN, 0) ** 0.5)
