"""Judging actions that are amounts, by kernel ratios (Kallus and Zhou, 2018).

A target's `act(rows, random)` gives [row, amount] in the log's units, and draws them if need be.
Logged rows in a window around that amount stand in for it. The ratio model scales amounts, so that
the bounds are -1 and 1.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.data.actions.amounts import Amounts
from nextbest.data.layout import ACTION, PROPENSITY, ROW
from nextbest.data.log import Log
from nextbest.data.privacy import rounded
from nextbest.errors import InputError, counted, listing
from nextbest.evaluation.estimators import DecisionTable
from nextbest.evaluation.kinds import kernels
from nextbest.evaluation.kinds.kind import (
    AT_RANDOM,
    MOST_OPTIONS,
    NEAREST_TREE,
    UNTARGETED,
    ActionKind,
    DoseResponse,
    Imitator,
    NamedActions,
    RatioModel,
    Shape,
    decisions_of,
    mean_advantages,
    sample_mean,
)
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.target import Target, TargetActions, describe
from nextbest.models.crossfit import CrossFit, cross_fit
from nextbest.models.decisions import Decisions
from nextbest.models.support import AmountSupport, fit_support
from nextbest.policy.amounts import AmountPolicy
from nextbest.policy.reasons.tree import Rule, Tree, number
from nextbest.significance import FEWEST_EFFECTIVE, USUAL_ERRORS

BARS = 12  # in the report
POINT = 1e-5  # amounts this close are the same
EXTREME = 0.002  # the share at each end of the logged amounts that no window enters
RESCALING = (0.8, 1.25)  # weights further than this from averaging 1 are a fault, and must show
FARTHEST = 1.5  # half-widths from its window's middle, beyond which a target is unsupported
HALVINGS = 3  # of a window, to show its bias; an eighth of one holds too few rows to halve again
COARSE = 0.005  # amounts in steps this large are spread over their step, to give them a density
MISFIT = (0.5, 1.15)  # logged densities may be this far from the log's own
SNAPPED = 0.1  # of a row's own range; a modelled end that is so near to one of its ends is that
STRETCHES = 10  # of an amount's range, in the report's curve
TREE_LEVELS = 8  # amounts that a small tree's search picks among, before each leaf gets its mean

Random = np.random.Generator


def amounts_of(target: Target, rows: pl.DataFrame, random: Random) -> Floats:
    """Return the target's amounts in each row."""
    parts = [(places, stage.act(part, random)) for places, part, stage in target.deal(rows)]
    places, amounts = map(np.concatenate, zip(*parts, strict=True))
    return np.asarray(amounts[np.argsort(places)])


def served(policy: AmountPolicy, log: Log) -> Target:
    names, set_by_run = _space(log).names, policy.amounts.names
    if not log.actions.is_like(policy.amounts):
        raise InputError(
            f"{log.table.name} has the amounts {listing(names)}, but the run sets "
            f"{listing(set_by_run)}. Check --action."
        )
    places = [set_by_run.index(name) for name in names] if len(names) > 1 else [0]
    return Target(describe(policy), partial(_by_run, policy, places), policy)


def _by_run(policy: AmountPolicy, places: list[int], rows: pl.DataFrame, random: Random) -> Floats:
    return policy.sample(policy.outputs(rows), random)[0][:, places]


def uniform(log: Log) -> Target:
    return Target(AT_RANDOM, partial(_evenly, _space(log)), is_uniform=True)


def _evenly(space: Amounts, rows: pl.DataFrame, random: Random) -> Floats:
    return random.uniform(space.low, space.high, (len(rows), space.count))


def untargeted(target: Target, table: DecisionTable, log: Log) -> Target:
    amounts = amounts_of(target, table.decisions.rows, np.random.default_rng(0))
    return Target(UNTARGETED, partial(_drawn, amounts, table.visits / table.visits.sum()))


def _drawn(amounts: Floats, chances: Floats, rows: pl.DataFrame, random: Random) -> Floats:
    return random.choice(amounts, len(rows), p=chances)


def named(rule: NamedActions, log: Log) -> Target:
    names = _space(log).names
    cells = pl.concat_arr(pl.col(rule.column) if rule.column else _constant(rule, names))
    for rows in decisions_of(log):
        amounts = _as_named(cells, rows)
        if amounts.shape[1] != len(names):
            raise InputError(
                f"--choice holds one amount, but {log.table.name} has {listing(names)}. "
                "Judge several with --always, --uniform or --run."
            )
        fault = f"{rule.subject} holds no number, but every decision needs a choice. Fill it."
        log.table.forbid(rows.filter(~np.isfinite(amounts.sum(axis=1))), pl.lit(True), fault)
    return Target(rule.description, partial(_as_named, cells))


def _as_named(cells: pl.Expr, rows: pl.DataFrame, random: Random | None = None) -> Floats:
    return rows.select(ROW, amounts=cells)["amounts"].to_numpy()


def _constant(rule: NamedActions, names: Sequence[str]) -> list[pl.Expr]:
    text = rule.text
    amounts = pl.Series(text.split(",")).str.strip_chars().cast(pl.Float64, strict=False).to_numpy()
    if len(amounts) != len(names) or not np.isfinite(amounts).all():
        raise InputError(
            f'{rule.subject} is "{text[:80]}", but the actions are amounts. Give '
            f"{counted(len(names), 'number')}, for {listing(names)}"
            + (", separated by commas." if len(names) > 1 else ".")
        )
    return [pl.lit(amount, pl.Float64) for amount in amounts]


def _by_tree(tree: Tree, rows: pl.DataFrame, random: Random) -> Floats:
    """A leaf's scores are its amounts."""
    return np.array(tree.scored(rows))


def _space(log: Log) -> Amounts:
    assert isinstance(log.actions, Amounts)
    return log.actions


class LoggedRange(NamedTuple):
    """The range that the old rule tried, for each decision and amount, predicted out of fold."""

    taken: Floats
    low: Floats
    high: Floats
    extremes: Floats  # a thinner tail at each end, which a window enters only after a target
    density: Floats  # of the logged amounts together, by the model

    def holds(self, amounts: Floats) -> Flags:
        return np.asarray(((amounts > self.low - POINT) & (amounts < self.high + POINT)).all(-1))

    def described(self, amounts: Floats, target: Floats) -> Matrix:
        """Return the value model's inputs: amounts, their place in the range, and their miss."""
        width = np.maximum(self.high - self.low, POINT)
        parts = [amounts, (amounts - self.low) / width, (amounts - target) / width]
        return np.concatenate(parts, axis=-1, dtype=np.float32)


class AmountRatios(RatioModel):
    assumptions = (
        "Rewards change smoothly with the amount, so decisions that were logged near the policy's "
        "amount show what it would earn. The interval allows for the bends that the log can show.",
    )
    discrete = coded = False

    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        super().__init__(log, sample)
        self.actions, self.size = _space(log), log.size.decisions
        self.halves = np.subtract(self.actions.high, self.actions.low) / 2
        self.levels = [np.unique(amount) for amount in self._taken(sample).T]
        steps = np.array([np.median(np.diff(each)) if len(each) > 1 else 0 for each in self.levels])
        repeated = np.array([len(each) for each in self.levels]) <= len(sample) / 5
        self.steps = steps * (repeated & (steps > COARSE))
        self.is_rimmed = False  # whether the old rule kept to each row's floor and ceiling
        if self.actions.rims:
            low, high = self.actions.row_bounds(sample)
            self.is_rimmed = (
                np.mean(np.clip(own := sample[ACTION].to_numpy(), low, high) == own) > 0.98
            )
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
            tuple(each.calibrated(sample.state[held], taken[held]) for each, held in folds)
        )
        if not self.estimated:
            self.misfit = self._misfit(sample)

    def _misfit(self, sample: Decisions) -> str | None:
        tried = self._tried(sample)
        mean = sample_mean(sample, tried.holds(tried.taken) * tried.density / self._logged(sample))
        if mean.low is None or mean.high is None:
            return None
        if mean.high > MISFIT[0] and mean.low < MISFIT[1]:
            return None
        return (
            f"The logged densities do not fit the log: its amounts fell about {mean.value:.2g} "
            "times as densely as they say. A propensity must be a density in the amount's units. "
            "Check --propensity, or leave it out to have the densities estimated."
        )

    def target_actions(self, decisions: Decisions, policy: Target) -> TargetActions:
        """The options are the target, and points of its window that the value model smooths."""
        tried, random = self._tried(decisions), _random(decisions, 1)
        # A random policy is judged on one sample a decision, which biases no mean.
        flat, target = policy.is_uniform, np.zeros_like(tried.taken)
        if not flat:
            target = np.clip(
                self.actions.scaled(amounts_of(policy, decisions.rows, random)), -1e6, 1e6
            )
        points = kernels.scattered(len(decisions), MOST_OPTIONS - 1, target.shape[1], random)
        middle, half = (target, target + (self.halves > 0)) if flat else self._window(tried, target)
        density = tried.density if self.estimated else self._logged(decisions)
        ratio, aim, place = _kernel(tried.taken, target, middle, half, density)
        narrower = np.zeros((len(decisions), 1 + HALVINGS))
        nodes = middle + half * points.swapaxes(0, 1)
        if flat:
            tilt, probability = np.ones(len(decisions)), np.ones(points.shape[:2])
            unsupported = (~tried.holds(nodes)).mean(axis=0) - ratio * ~tried.holds(tried.taken)
        else:
            supported = self._supported(target, middle, half)
            ratio, unsupported = ratio * supported, 1.0 - supported
            tilt = kernels.tilt(aim, place, half > POINT) * (ratio > 0)
            tilt /= _excess(decisions, ratio * tilt, supported)
            narrower = self._narrower(decisions, tried, target, density, ratio * tilt, supported)
            probability = (
                kernels.tilt(aim[:, None], points, half[:, None] > POINT) * supported[:, None]
            )
        probability = probability / points.shape[1]
        options = np.concatenate([target[None], nodes])
        shown = options if flat else np.broadcast_to(target, options.shape)
        return TargetActions(
            row=np.repeat(np.arange(len(decisions)), MOST_OPTIONS),
            probability=np.column_stack([1 - probability.sum(axis=1), probability]).ravel(),
            options=np.concatenate(tried.described(options, target).swapaxes(0, 1)),
            bar=_bar(shown).T.ravel(),
            taken=tried.described(self._taken(decisions.rows), target),
            taken_bar=_bar(self._taken(decisions.rows)),
            ratio=ratio,
            unsupported=unsupported,
            tilt=tilt,
            narrower=narrower,
        )

    def propensities(self, decisions: Decisions) -> Floats:
        return self._tried(decisions).density if self.estimated else self._logged(decisions)

    def best_single(
        self, log: Log, decisions: Decisions, advantage: Floats
    ) -> tuple[str, Target] | None:
        """Take the median of the best bar. Several amounts have too many bars to search."""
        if self.actions.count > 1:
            return None
        bar = _bar(self._taken(decisions.rows))
        best = mean_advantages(
            decisions, bar, BARS, advantage, self.propensities(decisions)
        ).argmax()
        amounts = decisions.rows[ACTION].to_numpy()[bar == best]
        if not len(amounts):
            return None
        low, high = self.actions.low[0], self.actions.high[0]
        digits = 2 - int(np.floor(np.log10(high - low or 1)))
        text = f"{round(float(np.median(amounts)), digits):.15g}"
        return text, named(NamedActions(f'always "{text}"', "", "", text=text), log)

    def arms(self, rows: pl.DataFrame) -> list[tuple[pl.Series, pl.Series]]:
        """Set high amounts against low ones."""
        first = rows[ACTION].arr.first()
        return [(first > first.median(), first.is_not_null())]

    def responses(self, log: Log, decisions: Decisions, target: Target) -> list[DoseResponse]:
        """Weight the logged decisions as if amounts had been drawn evenly, whatever the state."""
        weight = decisions.weight * self.target_actions(decisions, uniform(log)).ratio
        logged, reward = decisions.rows[ACTION].to_numpy(), decisions.reward * log.sign
        chosen, curves = amounts_of(target, decisions.rows, np.random.default_rng(0)), []
        for at, (name, low, high) in enumerate(self.actions.bounds):
            edges = np.linspace(low, high, STRETCHES + 1)
            before, after = (np.searchsorted(edges[1:-1], x[:, at]) for x in (logged, chosen))
            rewards = [
                _mean(reward, weight * (before == n), decisions.episode) for n in range(STRETCHES)
            ]
            old, new = (np.bincount(x, decisions.weight, STRETCHES) for x in (before, after))
            new = np.ones_like(new) if target.is_uniform else new
            middles = rounded((edges[:-1] + edges[1:]) / 2, high - low).tolist()
            shares = ((x / x.sum()).tolist() for x in (old, new))
            curves.append(DoseResponse(name, middles, rewards, *shares))
        return curves

    def _narrower(
        self,
        decisions: Decisions,
        tried: LoggedRange,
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
            weight = ratio * kernels.tilt(aim, place, half > POINT)
            reached = supported & self._supported(target, middle, half)
            weight = np.where(reached, weight, weights[-1])
            weights.append(weight / _excess(decisions, weight, supported))
        return np.column_stack(weights) - widest[:, None]

    def _window(
        self, tried: LoggedRange, target: Floats, share: float = 1
    ) -> tuple[Floats, Floats]:
        """Return each window's middle and half-width. It slides to stay within what was tried."""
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

    def _spread(self, decisions: Decisions) -> Floats:
        taken = self._taken(decisions.rows)
        return np.asarray(
            taken + self.steps * _random(decisions, 0).uniform(-0.5, 0.5, taken.shape)
        )

    def _logged(self, decisions: Decisions) -> Floats:
        return np.asarray(
            decisions.rows[PROPENSITY].to_numpy() * self.halves[self.halves > 0].prod()
        )

    def _tried(self, decisions: Decisions) -> LoggedRange:
        taken = self._spread(decisions)
        ends, density = np.empty((4, *taken.shape)), np.empty(taken.shape)
        for ranges, held in self.support.out_of_fold(decisions.fold):
            if held.any():
                both = ranges.of(decisions.state[held]), ranges.of(decisions.state[held], EXTREME)
                ends[:, held] = np.hstack(both).swapaxes(0, 1)
                for index, behaviour in enumerate(ranges.behaviours):
                    density[held, index] = behaviour.density(
                        decisions.state[held], taken[held, index]
                    )
        if self.is_rimmed:  # a model only blurs the ends that each row states
            low, high = self.actions.scaled(self.actions.row_bounds(decisions.rows))
            low, high = low - self.steps / 2, high + self.steps / 2
            near = SNAPPED * (high - low)
            ends = np.where(ends < low + near, low, np.where(ends > high - near, high, ends))
        density = np.where(ends[1] - ends[0] > 2 * POINT, density, 1).prod(axis=1)
        return LoggedRange(taken, ends[0], ends[1], ends[2:], density)


def _kernel(
    taken: Floats, target: Floats, middle: Floats, half: Floats, density: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the ratio of a flat window, and where the target and the logged amount lie in it."""
    unit = np.where(half > POINT, half, np.inf)
    # Open at the ends, where a rule that was clipped has piled up its amounts.
    inside = (np.abs(taken - middle) < np.maximum(half - POINT / 2, POINT)).all(axis=1)
    volume = np.where(half > POINT, 2 * half, 1).prod(axis=1)
    return inside / volume / density, (target - middle) / unit, (taken - middle) / unit


def _excess(decisions: Decisions, weights: Floats, supported: Flags) -> float:
    """Weights should average 1. Making them so cancels what the value model misses overall."""
    return float(
        np.clip(decisions.weight @ weights / (decisions.weight @ supported or 1), *RESCALING)
    )


def _fit_support(task: tuple[Matrix, Floats, tuple[int, ...]]) -> AmountSupport:
    return fit_support(*task)


def _random(decisions: Decisions, purpose: int) -> np.random.Generator:
    return np.random.default_rng([purpose, int(decisions.uniforms[0] * 2**53)])


def _distance(amounts: Floats, levels: Floats) -> Floats:
    """Return each amount's distance to the nearest of the sorted levels."""
    above = np.searchsorted(levels, amounts)
    return np.asarray(np.abs(levels.take([above - 1, above], mode="clip") - amounts).min(axis=0))


def _bar(amounts: Floats) -> Indices:
    return np.clip((amounts[..., 0] + 1) / 2 * BARS, 0, BARS - 1).astype(np.intp)


def _mean(values: Floats, weight: Floats, episode: Indices) -> Estimate:
    """Return a weighted mean, with an interval that is clustered by episode."""
    if weight.sum() ** 2 <= FEWEST_EFFECTIVE * (weight @ weight):
        return Estimate()
    mean = float(weight @ values / weight.sum())
    half = USUAL_ERRORS * float(
        np.linalg.norm(np.bincount(episode, weight * (values - mean))) / weight.sum()
    )
    return Estimate(mean, mean - half, mean + half)


class AmountImitator(Imitator):
    discrete = False

    @cached_property
    def _amounts(self) -> Amounts:
        return _space(self.log)

    @cached_property
    def _ranges(self) -> Floats:
        ranges = np.subtract(self._amounts.high, self._amounts.low)
        return np.where(ranges > 0, ranges, 1.0)

    def choices(self, target: Target, rows: pl.DataFrame) -> Floats:
        """A random policy makes the same draws each time."""
        return amounts_of(target, rows, np.random.default_rng(0))

    def moved(self, before: Floats, after: Floats) -> float:
        return float(np.mean(np.abs(before - after) / self._ranges))

    def agreement(self, tree: Tree, choices: Floats) -> float:
        missed = np.mean(((choices - tree.scored(self.rows)) / self._ranges) ** 2)
        spread = np.var(choices / self._ranges, axis=0).mean()
        return 1.0 if spread < 1e-6 else max(0.0, float(1 - missed / spread))

    def tree(self, choices: Floats, shape: Shape) -> Tree:
        scaled = choices / self._ranges
        along = np.linalg.svd(scaled - scaled.mean(axis=0), full_matrices=False)[0][:, 0]
        slices = np.array_split(np.argsort(along), min(TREE_LEVELS, len(along)))
        levels = np.array([scaled[rows].mean(axis=0) for rows in slices])
        scores = -((scaled[:, None] - levels) ** 2).sum(axis=2).round(6)
        tree = self._ranked(scores, np.ones(scores.shape, bool), shape)
        step = 10 ** np.floor(np.log10(self._ranges) - 2)

        def leaf(old: Tree, rows: Flags) -> Tree:
            amounts = (choices[rows].mean(axis=0) / step).round() * step
            low, high = self._amounts.low, self._amounts.high  # either may be one customer's
            fine = self._ranges / 10
            amounts = amounts.clip(rounded(low, fine, np.ceil), rounded(high, fine, np.floor))
            return Tree(scores=[float(f"{each:.12g}") for each in amounts], share=old.share)

        return tree.with_leaves(self.rows, leaf)

    def target(self, tree: Tree) -> Target:
        return Target(NEAREST_TREE, partial(_by_tree, tree))

    def rules(self, tree: Tree) -> list[Rule]:
        names = self._amounts.names
        return [
            replace(rule, actions=[", ".join(map("{} {}".format, names, map(number, leaf.scores)))])
            for rule, (_, leaf) in zip(self._worded(tree, names, False), tree.leaves(), strict=True)
        ]


AMOUNTS = ActionKind(AmountRatios, AmountImitator, served, uniform, named, untargeted=untargeted)
