"""The behaviour policy for labels, mu(a | s): the rule that made the log.

It is multinomial boosting on the logged actions, cross-fitted and then calibrated. The learners,
the verdict and the diagnostics each fit it to the columns that they may see. Where the rule itself
must be served, `imitate` fits the logged propensities, which say far more than the actions do.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from nextbest import memory
from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.data.actions.choices import availability
from nextbest.data.layout import (
    ACTION,
    AVAILABLE,
    EPISODE,
    EVERY_ACTION,
    PLACE,
    PROPENSITY,
    ROW,
    STEP,
)
from nextbest.data.log import Log
from nextbest.models.boosting import FEWEST_IN_LEAF, BoostedTrees
from nextbest.models.crossfit import FOLDS, CrossFit, cross_fit
from nextbest.models.decisions import Decisions
from nextbest.parallel import INLINE
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.graph import Graph

MOST_MODELLED = 40  # actions with trees of their own; the rarer ones keep their overall odds
# Rounds. A rough model finds gaps and misfits. One that is divided by needs to be closer.
ROUGH_ROUNDS, CLOSE_ROUNDS = 12, 40
# What a cautious model leaves out lines up with what the value model leaves out, and biases the
# estimate. Noise does not. So stumps go on to pick up effects too faint to be sure of.
FAINT_ROUNDS = 20
MOST_SHARPNESS = 2.0  # boosting stops short of certainty, but not by more than this factor
FLOOR_REACHED = 0.02
MOST_NEVER = 0.1  # no action that is likelier than this counts as never tried
# A larger log is cut into more neighbourhoods, which also hold more rows each. Regression in a few
# dimensions is at its best when a neighbourhood holds about this power of the rows.
NEARBY_POWER = 0.6


@dataclass(frozen=True)
class ChoiceLogits:
    """One fold's model: each action's overall log-odds, and trees for the commonest."""

    overall: Floats
    modelled: Indices
    clear: BoostedTrees
    faint: BoostedTrees

    def __call__(self, state: Matrix) -> tuple[Floats, Floats]:
        """The log-odds in two parts: one that stays as it is, and one that calibration scales."""
        fixed = np.tile(self.overall, (len(state), 1))
        clear, shape = np.zeros_like(fixed), (len(state), len(self.modelled))
        fixed[:, self.modelled] += self.faint(state).reshape(shape)
        clear[:, self.modelled] = self.clear(state).reshape(shape)
        return fixed, clear

    def to_onnx(self, graph: Graph, state: str, sharpness: float) -> str:
        trees = graph.op("Mul", self.clear.to_onnx(graph, state), sharpness)
        trees = graph.op("Add", trees, self.faint.to_onnx(graph, state))
        spread = self.modelled[:, None] == np.arange(len(self.overall))
        return graph.op("Gemm", trees, spread, self.overall)


@dataclass(frozen=True)
class ChoiceBehaviour:
    folds: CrossFit[ChoiceLogits]
    sharpness: float = 1.0  # scales the clear trees, as in temperature scaling (Guo, 2017)
    never: float = 0.0  # the edge of support: a less likely action counts as never tried

    def probabilities(self, seen: Decisions, available: Flags) -> Floats:
        """[row, action], each row by the model that did not see its episode."""
        fixed, clear = self._logits(seen, available)
        return np.asarray(softmax(fixed + self.sharpness * clear, axis=1))

    def calibrated(self, seen: Decisions, available: Flags) -> Self:
        """A copy with the sharpness that maximises the logged actions' likelihood, out of fold."""
        fixed, clear = self._logits(seen, available)
        taken, weight = (np.arange(len(seen)), seen.rows[ACTION].to_numpy()), seen.action_weight

        def log_loss(sharpness: float) -> float:
            probabilities = softmax(fixed + sharpness * clear, axis=1)
            return float(-weight @ np.log(probabilities[taken] + 1e-12))

        best = minimize_scalar(log_loss, bounds=(0, MOST_SHARPNESS), options={"xatol": 0.03})
        certain = (
            seen.rows.get_column(PROPENSITY, default=pl.Series(np.zeros(len(seen)))).to_numpy() == 1
        )
        never = never_taken(softmax(fixed + best.x * clear, axis=1), taken[1], certain)
        return replace(self, sharpness=float(best.x), never=never)

    def gains(self, inputs: int) -> Floats:
        """How much each input tells of the action."""
        return np.asarray(np.sum([each.clear.gains(inputs) for each in self.folds.models], axis=0))

    def to_onnx(self, graph: Graph, state: str) -> str:
        """For new rows: each action's log-probability less the likeliest's, by all the folds."""
        each = (model.to_onnx(graph, state, self.sharpness) for model in self.folds.models)
        logits = graph.op("Mean", *each)
        return graph.op("Sub", logits, graph.op("ReduceMax", logits, graph.integers([1])))

    def probabilities_to_onnx(self, graph: Graph, state: str) -> str:
        return graph.op("Softmax", self.to_onnx(graph, state))

    def _logits(self, seen: Decisions, available: Flags) -> tuple[Floats, Floats]:
        fixed, clear = np.empty((2, *available.shape))

        def fill(model: ChoiceLogits, own: Flags) -> None:
            fixed[own], clear[own] = model(seen.state[own])

        self.folds.each(fill, seen.fold)
        return np.where(available, fixed, -np.inf), clear


def never_taken(probabilities: Floats, taken: Indices, certain: Flags) -> float:
    """The probability below which the log all but never took an action, or else 0.

    Boosting only approaches 0, and stops short of it where the behaviour policy was certain. Near
    the edge of such a region it misplaces a few rows, so those that were logged as `certain` count.
    """
    edges = np.append(0, np.geomspace(1e-6, MOST_NEVER, 50))
    expected = np.histogram(probabilities, edges, weights=probabilities)[0]
    seen = np.histogram(probabilities[np.arange(len(taken)), taken], edges)[0]
    # Far fewer were taken than the model expects, both up to a band and within it.
    absent = (seen.cumsum() + 0.5 <= 0.15 * expected.cumsum()) & (seen <= 0.3 * expected + 1)
    # Or none was taken, and not one would be expected among a state's neighbours.
    absent |= (seen.cumsum() == 0) & (edges[1:] < len(taken) ** -NEARBY_POWER)
    # Or it is the floor that boosting stops at, and a third as many were taken as it says.
    absent |= (seen.cumsum() + 0.5 <= 0.3 * expected.cumsum()) & (edges[1:] < FLOOR_REACHED)
    ruled_out, every = (np.histogram(x, edges)[0] for x in (probabilities[certain], probabilities))
    absent |= (ruled_out.cumsum() > 0.9 * every.cumsum()) & (ruled_out >= 0.5 * every)
    return float(edges[1:][absent].max(initial=0))


def fit_choice_behaviour(
    seen: Decisions, actions: int, executor: Executor = INLINE, rough: bool = False
) -> ChoiceBehaviour:
    share = memory.SMALL_SAMPLE * FOLDS / (len(seen) * actions)
    if share < 1:
        groups = seen.groups(10_000)
        seen = seen.where(groups <= np.quantile(groups, share))
    fit = partial(_fit_logits, actions=actions, rough=rough)
    behaviour = ChoiceBehaviour(cross_fit(fit, seen.where, seen.fold, executor))
    return behaviour.calibrated(seen, availability(seen.rows[AVAILABLE], actions))


def _fit_logits(seen: Decisions, actions: int, rough: bool) -> ChoiceLogits:
    available = availability(seen.rows[AVAILABLE], actions)
    taken = seen.rows[ACTION].to_numpy()
    weight = seen.action_weight[:, None]
    counts = np.bincount(taken, weight[:, 0], actions)
    overall = np.zeros(actions)
    for _ in range(5):  # iterative scaling, since actions compete only where they are open
        odds = np.where(available, np.exp(overall), 0.0)
        expected = (weight * odds / odds.sum(axis=1, keepdims=True)).sum(axis=0)
        overall += np.log((counts + 0.5) / (expected + 0.5))
    modelled = np.argsort(-counts, kind="stable")[:MOST_MODELLED]
    modelled = modelled[: max(1, (counts >= FEWEST_IN_LEAF).sum())]
    odds = np.where(available, np.exp(overall), 0.0)
    own, rest = odds[:, modelled], np.delete(odds, modelled, axis=1).sum(axis=1, keepdims=True)

    def boost(rounds: int, **settings: float) -> BoostedTrees:
        state = seen.state if rounds and actions > 1 else seen.state[:0]
        trees = BoostedTrees.start(
            state, seen.categorical, len(modelled), learning_rate=0.3, **settings
        )
        for _ in range(rounds if len(state) else 0):
            probabilities = own * np.exp(trees.fitted).reshape(own.shape)
            probabilities = probabilities / (probabilities.sum(axis=1, keepdims=True) + rest)
            gradient, curvature = (
                weight * (probabilities - (taken[:, None] == modelled)),
                weight * probabilities * (1 - probabilities),
            )
            if not trees.grow(
                *(x.reshape(trees.fitted.shape) for x in (gradient, curvature + 1e-9))
            ):
                break
        if len(state):
            own[:] *= np.exp(trees.fitted).reshape(own.shape)
        return trees.finish()

    clear = boost(
        ROUGH_ROUNDS if rough else CLOSE_ROUNDS, max_delta_step=2.0, lambda_l2=1.0, max_bin=255
    )
    faint = boost(0 if rough else FAINT_ROUNDS, num_leaves=2, min_gain_to_split=1.0, lambda_l2=30.0)
    return ChoiceLogits(overall, modelled, clear, faint)


MOST_FITTED_ROWS = 50_000  # with more, the model gets slower and hardly better

FEWEST_TO_SPLIT = 200  # half of fewer rows would leave the trees hardly a split to make


def as_decisions(rows: pl.DataFrame, encoder: Encoder) -> Decisions:
    return encoded_decisions(rows, encoder.encode(rows)[:, : encoder.plain], encoder.dense)


def encoded_decisions(rows: pl.DataFrame, state: Matrix, dense: int) -> Decisions:
    """Folds go by row, or by unit. Given its state, one row's action says nothing of another's."""
    codes = range(dense, state.shape[1])
    numbers = {EPISODE: pl.col(ROW)}
    if PLACE in rows:
        numbers[PLACE] = pl.col(PLACE) * 2**31 + pl.col(STEP)
    return Decisions(rows.with_columns(**numbers), state, tuple(codes))


def fit_behaviour(log: Log, encoder: Encoder, seed: int, masked: bool) -> ChoiceBehaviour:
    """mu(a | s) on the policy's own columns, for a learner.

    Unless it is `masked`, an action that was closed counts as one that was passed over.
    """
    most = min(MOST_FITTED_ROWS, memory.BLOCK // encoder.width)
    rows = log.sample(most, seed).drop_nulls(ACTION)
    if not masked:
        rows = rows.with_columns(EVERY_ACTION.alias(AVAILABLE))
    if len(rows) < FEWEST_TO_SPLIT:
        # One fold, so that each model sees every row.
        rows = rows.drop(PLACE, strict=False).with_columns(pl.lit(0).alias(ROW))
    return fit_choice_behaviour(as_decisions(rows, encoder), log.actions.count, rough=True)


def propensities(behaviour: ChoiceBehaviour, rows: pl.DataFrame, encoder: Encoder) -> Floats:
    """mu(a | s) of each row's logged action."""
    count = len(behaviour.folds.models[0].overall)
    found = behaviour.probabilities(
        as_decisions(rows, encoder), availability(rows[AVAILABLE], count)
    )
    return np.asarray(found[np.arange(len(rows)), rows[ACTION].to_numpy()])


IMITATION_ROUNDS = 80
RAREST = 0.02  # a rarer action is weighed as if it had this chance, or a few rows would rule
CLOSE = 1e-4  # in divergence a decision; nearer than this, no verdict could tell the two apart


@dataclass(frozen=True)
class Imitation:
    """Each action's overall log-odds, and trees for the commonest."""

    overall: Floats
    modelled: Indices
    trees: BoostedTrees

    def to_onnx(self, graph: Graph, state: str) -> str:
        """Each action's log-probability less the likeliest's."""
        spread = self.modelled[:, None] == np.arange(len(self.overall))
        logits = graph.op("Gemm", self.trees.to_onnx(graph, state), spread, self.overall)
        return graph.op("Sub", logits, graph.op("ReduceMax", logits, graph.integers([1])))


def imitate(
    state: Matrix,
    categorical: Sequence[int],
    available: Flags,
    taken: Indices,
    chance: Floats,
    propensity: Floats,
) -> Imitation:
    """Softmax boosting on the cross-entropy between the taken action's `chance` and the model's.

    Rows are weighed by 1 / propensity, so each action of each state counts alike. Where one state
    had several chances, as in the journal of several policies, that gives their mean.
    """
    rows, count = np.arange(len(taken)), available.shape[1]
    weight, times = 1 / np.maximum(propensity, RAREST), np.bincount(taken, minlength=count)
    overall = np.where(times > 0, 0.0, -np.log(len(taken)))

    def chances(logits: Floats) -> Floats:
        return np.asarray(softmax(np.where(available, logits, -np.inf), axis=1))

    for _ in range(10):  # iterative scaling, since actions compete only where they are open
        fitted = chances(overall)[rows, taken]
        wanted, found = (np.bincount(taken, weight * each, count) for each in (chance, fitted))
        overall += np.log((wanted + 1e-9) / (found + 1e-9))
    modelled = np.argsort(-times, kind="stable")[:MOST_MODELLED]
    trees = BoostedTrees.start(
        state,
        categorical,
        len(modelled),
        learning_rate=0.5,
        min_gain_to_split=0.5,  # the targets hold no noise, unless the rule saw more than the rows
        max_delta_step=2.0,
        lambda_l2=1.0,
        max_bin=255,
    )
    logits = np.tile(overall, (len(taken), 1))
    for _ in range(IMITATION_ROUNDS):
        logits[:, modelled] = overall[modelled] + trees.fitted.reshape(len(taken), -1)
        fitted = chances(logits)
        own = fitted[rows, taken]
        if np.mean(weight * (own - chance) ** 2 / (own + chance)) < CLOSE / 2:
            break
        # What the taken action has too much of, the others lack in proportion.
        shares = fitted / np.maximum(1 - own, 1e-9)[:, None]
        shares[rows, taken] = -1
        gradient = shares * (weight * (chance - own))[:, None]
        curvature = abs(shares) * (weight * np.maximum(own * (1 - own), abs(chance - own)))[:, None]
        if not trees.grow(
            *(x[:, modelled].reshape(trees.fitted.shape) for x in (gradient, curvature))
        ):
            break
    return Imitation(overall, modelled, trees.finish())
