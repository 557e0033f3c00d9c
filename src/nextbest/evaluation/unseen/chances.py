"""Each outcome's chance of being seen, given the features and the action.

A censored duration is lost at its own time, and a blank is lost before any time, so one estimate
serves both. A cross-fitted regression ranks each action's rows by their risk of being lost, and
isotonic regression cuts that ranking into classes (the response classes of Little, 1986). Within a
class, the chance is Kaplan and Meier's estimate, which for blanks is just the share that was seen.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy.optimize import isotonic_regression

from nextbest import memory
from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.kinds import KINDS, Kind
from nextbest.data.layout import ACTION, LOST, PROPENSITY, REWARD, ROW, TERMINAL, WEIGHT
from nextbest.evaluation.unseen.bounds import arms_of
from nextbest.models.crossfit import FOLDS
from nextbest.models.decisions import Describer
from nextbest.models.outcome import Sample, cross_fit_outcome
from nextbest.policy.learned import mixed
from nextbest.significance import CHEAP_FALSE_ALARMS, FEWEST_EFFECTIVE, is_positive

MOST_FITTED = 100_000  # rows
MOST_GROUPS = 50  # of equal size, that a ranking is cut into before any are pooled
# Rows in a group. A duration needs more, since its chance rests on those still followed at the end.
FEWEST_FOR_BLANKS, FEWEST_FOR_DURATIONS = 40, 150


@dataclass(frozen=True)
class Losses:
    """Decisions whose outcome was either seen or LOST. They are read a frame at a time."""

    frames: Callable[[], Iterable[pl.DataFrame]]
    kinds: Mapping[str, Kind]  # of the columns that the chance may go by
    duration: pl.Expr | None = None  # how long each row was followed, where rows are censored

    @cached_property
    def rows(self) -> pl.DataFrame:
        """All the rows, without their features."""
        plain = [name for name, kind in self.kinds.items() if not KINDS[kind].is_nested]
        followed = pl.lit(0.0) if self.duration is None else self.duration
        time = pl.when(LOST).then(followed if self.duration is not None else None)
        own = {
            "time": time.otherwise(followed).fill_null(-np.inf),
            "content": pl.struct(*plain, REWARD, LOST, pl.col(ACTION).hash()).hash(),
        }
        names = pl.selectors.by_name(
            ROW, ACTION, REWARD, WEIGHT, PROPENSITY, LOST, TERMINAL, require_all=False
        )
        return pl.concat(frame.select(names, **own) for frame in self.frames())

    @cached_property
    def lost(self) -> Flags:
        return self.rows[LOST].to_numpy()

    @cached_property
    def weight(self) -> Floats:
        return self.rows[WEIGHT].to_numpy()

    @cached_property
    def arm(self) -> Indices:
        return arms_of(self.rows[ACTION])

    @cached_property
    def chance(self) -> Floats:
        """For a row that was seen, the chance that it would be."""
        return np.asarray(self._within(self.classes)[0])

    @property
    def goes_by_features(self) -> bool:
        return self.classes is not self.arm

    @cached_property
    def classes(self) -> Indices:
        """Rows of one class have one chance. They are the arms, unless the features tell more."""
        if not self.kinds or min(self.lost.sum(), (~self.lost).sum()) < FEWEST_EFFECTIVE:
            return self.arm
        residual = self.lost - self._within(self.arm)[1]  # the martingale residual
        risk = self._risk(residual)
        centred = risk - (np.bincount(self.arm, risk) / np.bincount(self.arm).clip(1))[self.arm]
        if not is_positive(self.weight * centred * residual, CHEAP_FALSE_ALARMS):
            return self.arm
        fewest = FEWEST_FOR_BLANKS if self.duration is None else FEWEST_FOR_DURATIONS
        classes = np.empty(len(risk), np.intp)
        for arm in np.unique(self.arm):
            own = self.arm == arm
            blocks = _isotonic_blocks(risk[own], residual[own], self.weight[own], fewest)
            classes[own] = arm * MOST_GROUPS + blocks
        return classes

    def _within(self, classes: Indices) -> Floats:
        """Return each row's chance of not being lost before its time, and its cumulative hazard."""
        time, found = self.rows["time"].to_numpy(), np.empty((2, len(classes)))
        for each in np.unique(classes):
            own = classes == each
            found[:, own] = kaplan_meier(time[own], self.lost[own], self.weight[own])
        return found

    def _risk(self, residual: Floats) -> Floats:
        """Predict the residual out of fold. The draws follow the rows' contents alone."""
        place = self.rows["content"].rank("ordinal").to_numpy().astype(np.uint64)
        draw = mixed(place)
        fold, most = (draw % FOLDS).astype(np.intp), memory.SMALL_SAMPLE // (len(self.kinds) + 10)
        at = np.argsort(draw)[: min(MOST_FITTED, most)]
        drawn = pl.col(ROW).is_in(self.rows[ROW].gather(at).implode())
        rows = pl.concat(each.filter(drawn).select(*self.kinds) for each in self.frames())
        rows = rows[np.argsort(at).argsort()]
        describer, none = Describer(rows, self.kinds, False), np.empty(0, np.float32)

        def state_of(frame: pl.DataFrame) -> np.ndarray:
            return describer(frame, np.empty((len(frame), 0), np.float32), none, 0).state

        weight, arms = self.weight[at] / self.weight[at].mean(), [np.arange(self.arm.max() + 1)]
        sample = Sample(
            state_of(rows), tuple(describer.common), weight, fold[at], self.arm[at], arms
        )
        models, risks, start = cross_fit_outcome(sample, residual[at]), [], 0
        for frame in self.frames():
            own = slice(start, start := start + len(frame))
            state, risk = state_of(frame), np.empty(len(frame))
            for model, held in models.out_of_fold(fold[own]):
                risk[held] = model(state[held], self.arm[own][held])
            risks.append(risk)
        return np.concatenate(risks)


def kaplan_meier(time: Floats, lost: Flags, weight: Floats) -> tuple[Floats, Floats]:
    """Return each row's chance of not being lost before its time, and its cumulative hazard.

    A row that is seen at a time was not at risk of being lost at that same time.
    """
    place = np.unique(time, return_inverse=True)[1]
    ending, losses = np.bincount(place, weight), np.bincount(place, weight * lost)
    later = (weight.sum() - ending.cumsum()).clip(0)
    hazard = losses / np.maximum(losses + later, 1e-300)
    kept = np.append(1, np.cumprod(1 - hazard))[place]
    return kept, np.append(0, hazard.cumsum())[place + lost]


def _isotonic_blocks(risk: Floats, residual: Floats, weight: Floats, fewest: int) -> Indices:
    """Number the runs of rising risk within which the isotonic fit of the residual is level."""
    count = int(np.clip(len(risk) // fewest, 1, MOST_GROUPS))
    group = np.unique(np.sort(risk).searchsorted(risk) * count // len(risk), return_inverse=True)[1]
    totals = np.bincount(group, weight)
    fit = isotonic_regression(np.bincount(group, weight * residual) / totals, weights=totals)
    return np.asarray(fit.blocks[1:].searchsorted(group, "right"))
