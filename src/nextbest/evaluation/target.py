"""The target policy of off-policy evaluation, and what it would do in the logged states.

A run, a rule, a user's function and the stages of forward validation are all one `Target`.
`kinds/registry.py` makes them, and the file of each kind of action says what `act` takes and gives.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.policy.policy import Policy
from nextbest.policy.samplers import Sampler


@dataclass(frozen=True, eq=False)
class Target:
    """A policy to judge on one log. It travels to workers, so `act` must pickle and keep no Log."""

    description: str  # for the report
    act: Callable[..., Any]  # from rows to what the policy does in them
    policy: Policy | None = None  # the run, if it is one
    is_single: bool = False  # whether it is one action for everyone
    is_logged: bool = False  # whether it is the log's own column of actions
    is_uniform: bool = False  # whether it chooses evenly among whatever is available
    sampler: Sampler = field(default_factory=Sampler)  # for items: how their scores select them
    size: int = 1  # for items: how many a decision shows
    # Other targets that act in its place, each in the rows that meet its condition.
    stages: tuple[tuple[pl.Expr, "Target"], ...] = ()
    stands_for: "Target | None" = None  # the saved policy, if they are those of forward validation
    picked_from: int = 1  # how many fixed policies the judged episodes chose it from
    # Tells it from every other target of this process, also after it has been sent to a worker.
    key: int = field(default_factory=count().__next__, init=False)

    @property
    def served(self) -> "Target":
        """The policy that the verdict is about."""
        return self.stands_for or self

    @property
    def parts(self) -> Sequence[tuple[pl.Expr, "Target"]]:
        """Each target that acts, with the condition on its rows."""
        return self.stages or [(pl.lit(True), self)]

    def with_stages(self, stages: Sequence["Target"]) -> "Target":
        """Return a target that deals the rows as this one does, to a new target for each part."""
        dealt = tuple((rows, stage) for (rows, _), stage in zip(self.parts, stages, strict=True))
        return replace(stages[0], policy=None, stages=dealt)

    def deal(self, rows: pl.DataFrame) -> Iterator[tuple[Indices, pl.DataFrame, "Target"]]:
        """Yield each target that acts in some of the rows, after their places and those rows."""
        if not self.stages:
            yield np.arange(len(rows)), rows, self
        for condition, stage in self.stages:
            if len(places := np.flatnonzero(meets(rows, condition))):
                yield places, rows[places], stage


def describe(policy: Policy) -> str:
    folder = f' "{policy.folder.resolve().name}"' if policy.folder else ""
    return f"the run{folder} (policy {policy.id}, learned by {policy.manifest.learner})"


def meets(rows: pl.DataFrame, condition: pl.Expr) -> Flags:
    """Return whether each row meets the condition. A blank does not."""
    return rows.with_columns(condition.fill_null(False).alias("@meets"))["@meets"].to_numpy()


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
        """Return each decision's mean of a value for each option."""
        return np.bincount(self.row, self.probability * values, len(self.ratio)).astype(np.float64)

    def corrected(self, values: Floats) -> Floats:
        """Return `expected`, corrected by the log if the probabilities are themselves a model."""
        return self.expected(values)

    def where(self, kept: Flags) -> "TargetActions":
        options = self._options(kept[self.row])
        return replace(
            options,
            row=(np.cumsum(kept) - 1)[options.row],
            taken=self.taken[kept],
            taken_bar=self.taken_bar[kept],
            ratio=self.ratio[kept],
            unsupported=self.unsupported[kept],
            tilt=self.tilt[kept],
            narrower=self.narrower[kept],
        )

    def thinned(self, most: int, uniforms: Floats) -> "TargetActions":
        """Keep at most this many options a decision, by systematic sampling, which is unbiased."""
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
    """Return the actions in consecutive slices of decisions as one."""
    offsets = np.cumsum([0, *(len(policy.ratio) for policy in policies)])
    moved = [vars(policy) | {"row": policy.row + offsets[n]} for n, policy in enumerate(policies)]
    return TargetActions(
        **{name: np.concatenate([each[name] for each in moved]) for name in moved[0]}
    )
