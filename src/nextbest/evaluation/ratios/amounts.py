"""Kernel ratios for amounts (Kallus and Zhou, 2018). Rows near the target's amount stand in.

Amounts are scaled here, so that the bounds are -1 and 1.
"""

from concurrent.futures import Executor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from nextbest.actions.amounts import Amounts
from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.evaluation.ratios.model import (
    MOST_OPTIONS,
    RatioModel,
    TargetActions,
    mean_advantages,
    sample_mean,
)
from nextbest.evaluation.targets.amounts import NamedAmounts
from nextbest.evaluation.targets.target import AmountTarget, Naming
from nextbest.logs.log import Log
from nextbest.maths import kernels
from nextbest.models.crossfit import CrossFit, cross_fit
from nextbest.models.decisions import Decisions
from nextbest.models.support import AmountSupport, fit_support
from nextbest.tables.layout import ACTION, PROPENSITY

BARS = 12  # in the report
POINT = 1e-5  # amounts this close are the same
EXTREME = 0.002  # the share at each end of the logged amounts that no window enters
RESCALING = (0.8, 1.25)  # weights further than this from averaging 1 are a fault, and must show
FARTHEST = (
    1.5  # of a target from the middle of its window, in half-widths, before it is unsupported
)
HALVINGS = 3  # of a window, to show its bias; an eighth of one holds too few rows to halve again
COARSE = 0.005  # amounts in steps this large are spread over their step, to give them a density
MISFIT = (0.5, 1.15)  # logged densities may be this far from the log's own


class Tried(NamedTuple):
    """For each decision and amount, by the model that did not see the episode."""

    taken: Floats
    low: Floats
    high: Floats
    extremes: Floats  # a thinner tail at each end, which a window enters only after a target
    density: Floats  # of the logged amounts together, by the model

    def holds(self, amounts: Floats) -> Flags:
        return np.asarray(((amounts > self.low - POINT) & (amounts < self.high + POINT)).all(-1))

    def described(self, amounts: Floats, target: Floats) -> Matrix:
        """For the value model: the amounts, their place in the range, and the way to the target."""
        width = np.maximum(self.high - self.low, POINT)
        parts = [amounts, (amounts - self.low) / width, (amounts - target) / width]
        return np.concatenate(parts, axis=-1, dtype=np.float32)


class AmountRatios(RatioModel[AmountTarget]):
    assumptions = (
        "Rewards change smoothly with the amount, so decisions that were logged near the policy's "
        "amount show what it would earn. The interval allows for the bends that the log can show.",
    )
    discrete = False

    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        super().__init__(log, sample)
        assert isinstance(log.actions, Amounts)
        self.actions, self.size = log.actions, log.size.decisions
        self.halves = np.subtract(self.actions.high, self.actions.low) / 2
        self.levels = [np.unique(amount) for amount in self._taken(sample).T]
        steps = np.array([np.median(np.diff(each)) if len(each) > 1 else 0 for each in self.levels])
        repeated = np.array([len(each) for each in self.levels]) <= len(sample) / 5
        self.steps = steps * (repeated & (steps > COARSE))
        edges = np.linspace(self.actions.low[0], self.actions.high[0], BARS + 1)
        self.bars = [f"{self.actions.names[0]} {a:.4g} to {b:.4g}" for a, b in pairwise(edges)]

    def marks(self, rows: pl.DataFrame) -> Matrix:
        return self._taken(rows).astype(np.float32)

    def fit(self, sample: Decisions, executor: Executor) -> None:
        taken = self._spread(sample)

        def subset(kept: Flags) -> tuple[Matrix, Floats, tuple[int, ...]]:
            return sample.state[kept], taken[kept], sample.categorical

        folds = cross_fit(_fit_support, subset, sample.fold, executor).out_of_fold(sample.fold)
        self.support = CrossFit(
            tuple(each.calibrated(sample.state[own], taken[own]) for each, own in folds)
        )
        if not self.estimated:
            self.misfit = self._misfit(sample)

    def _misfit(self, sample: Decisions) -> str | None:
        tried = self._tried(sample)
        found = sample_mean(sample, tried.holds(tried.taken) * tried.density / self._logged(sample))
        if found.low is None or found.high is None:
            return None
        if found.high > MISFIT[0] and found.low < MISFIT[1]:
            return None
        return (
            f"The logged densities do not fit the log: its amounts fell about {found.value:.2g} "
            "times as densely as they say. A propensity must be a density in the amount's units. "
            "Check --propensity, or leave it out to have the densities estimated."
        )

    def target_actions(self, seen: Decisions, policy: AmountTarget) -> TargetActions:
        """The options are the target, and points of its window that the value model smooths."""
        tried, random = self._tried(seen), _random(seen, 1)
        # A random policy is judged on one sample a decision, which biases no mean.
        amounts = policy.amounts(seen.rows, random)
        flat, target = amounts is None, np.zeros_like(tried.taken)
        if amounts is not None:
            target = np.clip(self.actions.scaled(amounts), -1e6, 1e6)
        points = kernels.scattered(len(seen), MOST_OPTIONS - 1, target.shape[1], random)
        middle, half = (target, target + (self.halves > 0)) if flat else self._window(tried, target)
        density = tried.density if self.estimated else self._logged(seen)
        ratio, aim, place = _kernel(tried.taken, target, middle, half, density)
        narrower = np.zeros((len(seen), 1 + HALVINGS))
        nodes = middle + half * points.swapaxes(0, 1)
        if flat:
            tilt, probability = np.ones(len(seen)), np.ones(points.shape[:2])
            unsupported = (~tried.holds(nodes)).mean(axis=0) - ratio * ~tried.holds(tried.taken)
        else:
            supported = self._supported(target, middle, half)
            ratio, unsupported = ratio * supported, 1.0 - supported
            tilt = kernels.tilt(aim, place, half > POINT) * (ratio > 0)
            tilt /= _excess(seen, ratio * tilt, supported)
            narrower = self._narrower(seen, tried, target, density, ratio * tilt, supported)
            probability = (
                kernels.tilt(aim[:, None], points, half[:, None] > POINT) * supported[:, None]
            )
        probability = probability / points.shape[1]
        options = np.concatenate([target[None], nodes])
        shown = options if flat else np.broadcast_to(target, options.shape)
        return TargetActions(
            row=np.repeat(np.arange(len(seen)), MOST_OPTIONS),
            probability=np.column_stack([1 - probability.sum(axis=1), probability]).ravel(),
            options=np.concatenate(tried.described(options, target).swapaxes(0, 1)),
            bar=_bar(shown).T.ravel(),
            taken=tried.described(self._taken(seen.rows), target),
            taken_bar=_bar(self._taken(seen.rows)),
            ratio=ratio,
            unsupported=unsupported,
            tilt=tilt,
            narrower=narrower,
        )

    def propensities(self, seen: Decisions) -> Floats:
        return self._tried(seen).density if self.estimated else self._logged(seen)

    def best_single(
        self, log: Log, seen: Decisions, advantage: Floats
    ) -> tuple[str, AmountTarget] | None:
        """The middle amount of the best bar. Several amounts have too many bars to search."""
        if self.actions.count > 1:
            return None
        bar = _bar(self._taken(seen.rows))
        best = mean_advantages(seen, bar, BARS, advantage, self.propensities(seen)).argmax()
        amounts = seen.rows[ACTION].to_numpy()[bar == best]
        if not len(amounts):
            return None
        low, high = self.actions.low[0], self.actions.high[0]
        digits = 2 - int(np.floor(np.log10(high - low or 1)))
        text = f"{round(float(np.median(amounts)), digits):.15g}"
        return text, NamedAmounts(Naming(f'always "{text}"', "", "", text=text), log)

    def _narrower(
        self,
        seen: Decisions,
        tried: Tried,
        target: Floats,
        density: Floats,
        widest: Floats,
        supported: Flags,
    ) -> Floats:
        """A row whose target a narrower window cannot reach keeps the weight that it had."""
        weights = [widest]
        for halvings in range(1, 1 + HALVINGS):
            middle, half = self._window(tried, target, 0.5 ** (halvings / target.shape[1]))
            ratio, aim, place = _kernel(tried.taken, target, middle, half, density)
            own = ratio * kernels.tilt(aim, place, half > POINT)
            own = np.where(supported & self._supported(target, middle, half), own, weights[-1])
            weights.append(own / _excess(seen, own, supported))
        return np.column_stack(weights) - widest[:, None]

    def _window(self, tried: Tried, target: Floats, share: float = 1) -> tuple[Floats, Floats]:
        """Its middle and half-width. It slides so as to stay within what was tried."""
        width = tried.high - tried.low
        half = share * kernels.half_widths(width, self.size)
        half = np.minimum(np.maximum(half, self.steps), width / 2)
        wanted = np.clip(target, *tried.extremes)
        low, high = np.minimum(tried.low, wanted), np.maximum(tried.high, wanted)
        return np.clip(target, low + half, high - half), half

    def _supported(self, target: Floats, middle: Floats, half: Floats) -> Flags:
        """Whether the target is by its window, and not in a gap that the whole log leaves."""
        gaps = np.column_stack(
            [_distance(*pair) for pair in zip(target.T, self.levels, strict=True)]
        )
        near = (np.abs(target - middle) <= FARTHEST * half + POINT) & (gaps <= half + POINT)
        return np.asarray(near.all(axis=1))

    def _taken(self, rows: pl.DataFrame) -> Floats:
        return self.actions.scaled(rows[ACTION].to_numpy())

    def _spread(self, seen: Decisions) -> Floats:
        taken = self._taken(seen.rows)
        return np.asarray(taken + self.steps * _random(seen, 0).uniform(-0.5, 0.5, taken.shape))

    def _logged(self, seen: Decisions) -> Floats:
        return np.asarray(seen.rows[PROPENSITY].to_numpy() * self.halves[self.halves > 0].prod())

    def _tried(self, seen: Decisions) -> Tried:
        taken = self._spread(seen)
        ends, density = np.empty((4, *taken.shape)), np.empty(taken.shape)
        for ranges, own in self.support.out_of_fold(seen.fold):
            if own.any():
                found = ranges.of(seen.state[own]), ranges.of(seen.state[own], EXTREME)
                ends[:, own] = np.hstack(found).swapaxes(0, 1)
                for index, behaviour in enumerate(ranges.behaviours):
                    density[own, index] = behaviour.density(seen.state[own], taken[own, index])
        density = np.where(ends[1] - ends[0] > 2 * POINT, density, 1).prod(axis=1)
        return Tried(taken, ends[0], ends[1], ends[2:], density)


def _kernel(
    taken: Floats, target: Floats, middle: Floats, half: Floats, density: Floats
) -> tuple[Floats, Floats, Floats]:
    """The ratio of a flat window, and where the target and the logged amount lie in it."""
    unit = np.where(half > POINT, half, np.inf)
    # Open at the ends, where a rule that was clipped has piled up its amounts.
    inside = (np.abs(taken - middle) < np.maximum(half - POINT / 2, POINT)).all(axis=1)
    volume = np.where(half > POINT, 2 * half, 1).prod(axis=1)
    return inside / volume / density, (target - middle) / unit, (taken - middle) / unit


def _excess(seen: Decisions, weights: Floats, supported: Flags) -> float:
    """Weights should average 1. Making them so cancels what the value model misses overall."""
    return float(np.clip(seen.weight @ weights / (seen.weight @ supported or 1), *RESCALING))


def _fit_support(task: tuple[Matrix, Floats, tuple[int, ...]]) -> AmountSupport:
    return fit_support(*task)


def _random(seen: Decisions, purpose: int) -> np.random.Generator:
    return np.random.default_rng([purpose, int(seen.uniforms[0] * 2**53)])


def _distance(amounts: Floats, levels: Floats) -> Floats:
    """To the nearest of the sorted levels."""
    above = np.searchsorted(levels, amounts)
    return np.asarray(np.abs(levels.take([above - 1, above], mode="clip") - amounts).min(axis=0))


def _bar(amounts: Floats) -> Indices:
    return np.clip((amounts[..., 0] + 1) / 2 * BARS, 0, BARS - 1).astype(np.intp)
