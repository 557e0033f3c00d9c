"""The outcome model, E[y | state, action]: sparse lines, and boosted trees on their residuals.

Lines alone would miss thresholds, and trees alone would blur a slope. `trees` fits it in each round
of fitted Q iteration. Cross-fitted, it is the baseline of `blend`, the Q of the scores that `rules`
searches, and what `monitor` takes off rewards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.models.boosting import BINNED_ROWS, BoostedTrees
from nextbest.models.crossfit import CrossFit, cross_fit
from nextbest.models.linear import (
    CLIP,
    Gradients,
    LinearTerms,
    NormalEquations,
    score_test,
    screened_rows,
)
from nextbest.policy.features.graph import Graph
from nextbest.significance import critical_square

# Small trees, stopped early on held-out rows. The model only takes noise off, so it may be rough.
BOOSTING: dict[str, Any] = {
    "num_leaves": 12,
    "learning_rate": 0.25,
    "max_bin": 63,
    "bin_construct_sample_cnt": 3 * BINNED_ROWS,
    "early_stopping_round": 4,
}
MOST_ROUNDS = 60
RUNNERS_UP = 4  # columns that are modelled although they fail the score test
MOST_SLOPES = 100  # for each action
MOST_CODES = 64  # trees tell this many actions apart, and take the rarest together


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows of a regression. Their numbers are standardised, as the encoder gives them."""

    state: Matrix
    categorical: Sequence[int]  # the columns of `state` that hold labels' codes
    weight: Floats
    fold: Indices  # rows that are not independent share one
    action: Indices | None = None  # each row's, where the model is to tell actions apart
    # For each way in which actions are alike, each action's group. In the last, none are alike.
    groupings: Sequence[Indices] = (np.zeros(1, np.intp),)
    relevant: Sequence[int] = ()  # the columns that are known to bear on the outcome

    def __len__(self) -> int:
        return len(self.state)

    @cached_property
    def numeric(self) -> Indices:
        return np.setdiff1d(np.arange(self.state.shape[1]), np.array(self.categorical, np.intp))

    @cached_property
    def taken(self) -> Indices:
        """Each row's action, which is 0 where there are none."""
        return np.zeros(len(self), np.intp) if self.action is None else self.action

    @property
    def action_count(self) -> int:
        return len(self.groupings[-1])

    def screened(self, scores: Gradients) -> Indices:
        """The columns worth modelling, since the useless ones would only fit noise.

        They are the labels, the relevant columns, and those on which a slope, a bend, a step or a
        product with another passes the score test.
        """
        rows = screened_rows(len(self))
        numbers = self.state[rows][:, self.numeric].clip(-CLIP, CLIP)
        shapes = numbers, numbers**2, np.sign(numbers)
        strength = np.max([score_test(shape, scores[rows]) for shape in shapes], axis=0)
        kept = strength > critical_square(len(shapes) * strength.size * scores.shape[1])
        terms = LinearTerms(self.numeric[np.argsort(-strength)]).with_products(self.state, scores)
        kept |= np.isin(self.numeric, [*self.relevant, *terms.columns[terms.pairs.ravel()]])
        kept[np.argsort(np.where(kept, -np.inf, -strength))[:RUNNERS_UP]] = True
        return np.union1d(self.numeric[kept], np.array(self.categorical, np.intp))

    def narrowed(self, columns: Indices) -> Self:
        """With only these columns."""
        codes = np.flatnonzero(np.isin(columns, self.categorical)).tolist()
        return replace(self, state=self.state[:, columns], categorical=codes, relevant=())

    def where(self, rows: Flags) -> Self:
        action = None if self.action is None else self.action[rows]
        each = {name: getattr(self, name)[rows] for name in ("state", "weight", "fold")}
        return replace(self, action=action, **each)


@dataclass(frozen=True, eq=False)
class LinearModel:
    terms: LinearTerms
    weights: Floats  # [term, action]

    def __call__(self, state: Matrix, action: Indices) -> Floats:
        """The prediction for each row's action."""
        return np.asarray(np.einsum("rt,rt->r", self.terms(state), self.weights.T[action]))

    def to_onnx(self, graph: Graph, state: str) -> str:
        """A column for each action."""
        return self.terms.to_onnx(graph, state, self.weights)


def fit_linear(
    sample: Sample, target: Floats, sloped: bool = True, sceptical: bool = False
) -> LinearModel:
    """A sparse linear model for each action, shrunk toward what all actions share.

    Unless it is `sloped`, each action has only a level. A `sceptical` one takes actions to be alike
    until they clearly differ.
    """
    action, count = sample.taken, sample.action_count

    def scores(residual: Floats) -> Any:
        """For a slope that all actions share, and for each action's own."""
        shared = (sample.weight * residual).astype(np.float32)[:, None]
        if count == 1:
            return shared
        own = sparse.csr_array((shared[:, 0], action, np.arange(len(action) + 1)))
        return sparse.hstack([sparse.csr_array(shared), own], format="csr")

    means = np.bincount(action, target) / np.maximum(np.bincount(action), 1)
    most = min(MOST_SLOPES, int((1e6 / count) ** 0.5)) * sloped
    terms = LinearTerms.screened(sample.state, sample.numeric, scores(target - means[action]), most)
    model = _solved(sample, terms, target, sceptical)
    terms = terms.with_products(sample.state, scores(target - model(sample.state, action)))
    return _solved(sample, terms, target, sceptical) if terms.pairs.size else model


def _solved(sample: Sample, terms: LinearTerms, target: Floats, sceptical: bool) -> LinearModel:
    """Backfitting: what all actions share, then each lever's levels, then each action's own."""
    inputs, mean = terms(sample.state), sample.weight @ target / (sample.weight.sum() or 1)
    centre = np.append(0, inputs[:, 1:].mean(axis=0)).astype(np.float32)
    inputs -= centre
    *levers, each = sample.groupings
    weights = np.zeros((len(each), inputs.shape[1]))
    equations = NormalEquations.of(inputs, target - mean, sample.weight, sample.taken, len(each))
    for grouping in (0 * each, *levers, each) if len(each) > 1 else [each]:
        # A combination is taken to be the sum of its levers, until it clearly is not.
        doubted = grouping.any() and (sceptical or (grouping is each and len(levers) > 1))
        weights += equations.less(weights).pooled(grouping).sparse_weights(bool(doubted))[grouping]
    weights[:, 0] += mean - weights @ centre
    return LinearModel(terms, weights.T)


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """Where there are several actions, the trees' last input is the action's code."""

    linear: LinearModel
    trees: BoostedTrees
    codes: Indices  # of each action

    @classmethod
    def fit(
        cls,
        sample: Sample,
        target: Floats,
        held: Flags | None,
        linear: LinearModel | None = None,
        rounds: int = MOST_ROUNDS,
        boosting: Mapping[str, Any] = BOOSTING,
    ) -> Self:
        """On all but the `held` rows, which say when boosting stops.

        `linear` may be fitted already. `boosting` holds LightGBM's settings.
        """
        held = held if held is not None and held.any() and not held.all() else None
        if linear is None:
            kept = np.ones(len(sample), bool) if held is None else ~held
            linear = fit_linear(sample.where(kept), target[kept])
        times = np.bincount(sample.taken, minlength=sample.action_count)
        codes = np.minimum(np.argsort(-times, kind="stable").argsort(), MOST_CODES - 1)
        model = cls(linear, BoostedTrees(None), codes)
        inputs = model._inputs(sample.state, sample.taken)
        coded = [*sample.categorical, *range(sample.state.shape[1], inputs.shape[1])]
        residual = target - linear(sample.state, sample.taken)
        trees = BoostedTrees.fit(inputs, residual, rounds, held, coded, sample.weight, **boosting)
        return replace(model, trees=trees)

    def __call__(self, state: Matrix, action: Indices) -> Floats:
        """The prediction for each row's action."""
        return self.linear(state, action) + self.trees(self._inputs(state, action))

    def to_onnx(self, graph: Graph, state: str) -> str:
        """A column for each action."""
        linear = self.linear.to_onnx(graph, state)
        if len(self.codes) == 1:
            return graph.op("Add", linear, self.trees.to_onnx(graph, state))
        assert self.trees.booster is not None
        used, codes = self.trees.gains(self.trees.booster.num_feature()) > 0, self.codes.max() + 1
        used[-1] = True
        # One row for each pair of a state and a code, with only the inputs that a tree asks for.
        columns = graph.integers([[*np.flatnonzero(used[:-1]), 0]])
        inputs = graph.op("Gather", state, columns, axis=1)
        last = graph.constant(np.arange(used.sum()) == used.sum() - 1, bool)
        inputs = graph.op("Where", last, np.arange(codes)[:, None], inputs)
        inputs = graph.op("Reshape", inputs, graph.integers([-1, used.sum()]))
        trees = self.trees.to_onnx(graph, inputs, used.cumsum() - 1)
        trees = graph.op("Reshape", trees, graph.integers([-1, codes]))
        return graph.op(
            "Add", linear, graph.op("Gather", trees, graph.integers(self.codes), axis=1)
        )

    def _inputs(self, state: Matrix, action: Indices) -> Matrix:
        if len(self.codes) == 1:
            return state
        return np.column_stack([state, self.codes[action].astype(np.float32)])


def cross_fit_outcome(sample: Sample, target: Floats) -> CrossFit[OutcomeModel]:
    """A model for each of the sample's folds. That fold only says when its boosting stops."""
    return cross_fit(
        lambda kept: OutcomeModel.fit(sample, target, held=~kept),
        lambda kept: kept,
        sample.fold,
        folds=sample.fold.max() + 1,
    )


def out_of_fold(
    models: CrossFit[OutcomeModel], sample: Sample, action: Indices | None = None
) -> Floats:
    """Each row's prediction for this action or its own, by the model that did not learn from it."""
    action, predicted = sample.taken if action is None else action, np.empty(len(sample))

    def fill(model: OutcomeModel, rows: Flags) -> None:
        predicted[rows] = model(sample.state[rows], action[rows])

    models.each(fill, sample.fold)
    return predicted


def residuals(sample: Sample, target: Floats) -> Floats:
    """The target less its cross-fitted prediction."""
    return target - out_of_fold(cross_fit_outcome(sample, target), sample)
