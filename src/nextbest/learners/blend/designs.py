"""The design matrix of each kind of action: a few numbers, in which its effect is linear."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from nextbest.arrays import Flags, Floats
from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import Levers
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import FEWEST_TO_HOLD, Examples
from nextbest.learners.pessimism import Pessimism
from nextbest.models.behaviour import MOST_FITTED_ROWS, encoded_decisions, fit_choice_behaviour
from nextbest.models.effect_error import squared_error
from nextbest.models.effects import FOLDS, Effects, RLoss
from nextbest.models.outcome import Sample, residuals
from nextbest.models.support import TAIL, WIDE_GAP, fit_amount_behaviour
from nextbest.parallel import cached_property
from nextbest.policy.amounts import STEADY_DEVIATION, amounts_to_onnx
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.significance import is_positive

MOST_UNTRIED = 2 / 3  # of the actions beside a row's usual one
COMBINATION = 0.5  # what is expected of a combination of levers, beside what each lever does
# An amount's effect is a sum of Legendre polynomials, of which the wavier are expected to be small.
WAVES = (1.0, 1.0, 0.7, 0.5, 0.35)
POSITIONS = np.linspace(-0.995, 0.995, 81)  # that a policy picks from; -1 and 1 end a row's range
FARTHEST = 1.15  # a logged position beyond this would outweigh the rest in the polynomials
WIDTHS = 0.0125, 0.025, 0.05, 0.1  # of the kernels that may smooth what the polynomials miss
TIE = 1e-6  # where no amount is better than another, the middle one is taken
DETAIL_PRIOR = 3  # rows, which draw a smoothed curve toward 0 where few were logged
CRAMPED = 0.1  # of rows; where fewer are held back, a second fit could gain little
TIED = 10  # rows with one and the same amount, which is then a cap or an entry in a price list
# Beyond this position lie 11% of evenly spread amounts, and 3% of those of a bell curve.
OUTER, THIN = 0.8, 0.07
# Of an effect's error: the chance below which it stops growing, and the share that goes by size.
SELDOM, LARGE, TINY = 0.02, 0.25, 1e-9
COMPARED_ROWS = 3_000
CENTRING_ROWS = 20_000  # for the model of e, whose errors the R-loss forgives


class Tensors(NamedTuple):
    """What the graph has worked out before it turns to the options.

    The old rule earns level + expected . slopes, and an option (option - expected) . effects more.
    """

    state: str
    level: str  # Q where the action's numbers are 0
    slopes: str  # the networks' own effects
    effects: str


class EffectFit(NamedTuple):
    loss: RLoss
    residual: Floats  # out of fold, as the next are
    effects: Floats
    to_onnx: Callable[[Graph, str], str]  # from the state to the effects that are served


ToOutputs = Callable[[Graph, Tensors], Outputs]


@dataclass(frozen=True, eq=False)
class ActionDesign(ABC):
    """`observed` holds what the old rule may have gone by: the state, confounders and time."""

    data: Dataset
    examples: Examples
    observed: Sample

    @property
    @abstractmethod
    def options(self) -> Floats:
        """[option, number]: what a policy picks from."""

    @property
    @abstractmethod
    def taken(self) -> Floats:
        """[row, number]: the logged action."""

    @property
    @abstractmethod
    def expected(self) -> Floats:
        """[row, number]: the mean of `taken` under the old rule."""

    @property
    @abstractmethod
    def allowed(self) -> Flags:
        """[state, option]: those that a target may count on."""

    @abstractmethod
    def estimated_propensity(self) -> Floats | None:
        """The logged action's propensity as `expected` has it, unless that is the logged one."""

    @abstractmethod
    def policy_outputs(self, caution: float, noise: float, residual: Floats) -> ToOutputs:
        """The end of the graph, which turns effects into a decision.

        An action that was tried once nearby loses `caution` times the deviation of the `noise`.
        `residual` is what the effects leave of each row's outcome, out of fold.
        """

    @abstractmethod
    def effect_outputs(self, graph: Graph, tensors: Tensors, fit: EffectFit) -> Outputs:
        """The end of an `EffectModel`."""

    @abstractmethod
    def held_back(self, effects: Floats, noise: float) -> float:
        """The share of rows in which the policy holds back from what these effects prefer."""

    def is_cramped(self, effects: Floats) -> bool:
        """Whether that is common, and comes of the old rule's habit and not of a limit it kept."""
        return False

    def behaviour_effects(self) -> Effects | None:
        """Effects that are in proportion to each action's chance, where those vary by state."""
        return None

    @property
    def combinations(self) -> int:
        """How many of the last numbers each stand for one combination of levers."""
        actions = self.data.problem.actions
        return actions.count if isinstance(actions, Levers) else 0

    @property
    def sees_more(self) -> bool:
        return bool(self.observed.state.shape[1] > self.examples.state.shape[1])


@dataclass(frozen=True, eq=False)
class ChoiceDesign(ActionDesign):
    @cached_property
    def options(self) -> Floats:
        actions = self.data.problem.actions
        if isinstance(actions, Levers):
            return np.hstack([actions.design(), COMBINATION * np.eye(actions.count)])
        return np.eye(2)[:, 1:] if actions.count == 2 else np.eye(actions.count)

    @cached_property
    def taken(self) -> Floats:
        return self.options[self.examples.action]

    @cached_property
    def expected(self) -> Floats:
        return self.probabilities @ self.options

    @cached_property
    def allowed(self) -> Flags:
        available = np.asarray(self.examples.block.states["available"])
        if self.pessimism is None:
            return available
        tried = available & (self._by_state >= self.pessimism.never)
        return np.where(tried.any(axis=1, keepdims=True), tried, available)

    def estimated_propensity(self) -> Floats | None:
        if self._exact is not None:
            return None
        return self.probabilities[np.arange(self.examples.size), self.examples.action]

    def effects_of(self, values: Floats) -> Floats:
        """From a value for each action, in the last axis, to the effect of each number."""
        levelled = np.column_stack([np.ones(len(self.options)), self.options])
        return np.asarray(values @ np.linalg.pinv(levelled)[1:].T)

    def behaviour_effects(self) -> Effects | None:
        if self.pessimism is None:
            return None
        usual, action = self._by_state[self.examples.block.here], self.examples.action
        if not is_positive(np.log(usual / usual.mean(axis=0) + 1e-9)[range(len(action)), action]):
            return None  # the state tells nothing of the action
        behaviour, numbers = self.pessimism.behaviour, self.effects_of(np.eye(len(self.options)))
        width = 1 + self.data.problem.encoder.width

        def to_onnx(graph: Graph, inputs: str) -> str:
            usual = behaviour.probabilities_to_onnx(graph, graph.columns(inputs, 1, width))
            return graph.op("MatMul", usual, numbers)

        return Effects(usual @ numbers, to_onnx)

    @cached_property
    def pessimism(self) -> Pessimism | None:
        """None where every state gave each action the same chance."""
        exact = self._exact
        if exact is not None and np.ptp(exact, axis=0).max() < 1e-6:
            return None
        return Pessimism.of(self.data, self.examples)

    def policy_outputs(self, caution: float, noise: float, residual: Floats) -> ToOutputs:
        problem, table, pessimism = self.data.problem, self.options.T, self._pessimism_at(noise)
        everywhere = self.probabilities[:1].copy()

        def to_onnx(graph: Graph, tensors: Tensors) -> Outputs:
            state, level, slopes, effects = tensors
            slopes, effects = (graph.op("MatMul", each, table) for each in (slopes, effects))
            usual = (
                pessimism.behaviour.probabilities_to_onnx(graph, state)
                if pessimism
                else graph.constant(everywhere)
            )
            gaps = graph.op("Mul", graph.op("Sub", slopes, effects), usual)
            gap = graph.op("ReduceSum", gaps, graph.integers([1]))
            values = graph.op("Add", graph.op("Add", level, gap), effects)
            if pessimism:
                values = pessimism.lowered(graph, state, usual, values, caution * noise)
            scores = problem.untried_last_to_onnx(graph, problem.unscaled_to_onnx(graph, values))
            return {"scores": (scores, (ROWS, "actions"))}

        return to_onnx

    def effect_outputs(self, graph: Graph, tensors: Tensors, fit: EffectFit) -> Outputs:
        """The error goes most to actions that such rows seldom got, and to large effects."""
        problem, pessimism, count = self.data.problem, self.pessimism, len(self.options)
        table = (self.options - self.options.mean(axis=0)).T
        values, known = graph.op("MatMul", tensors.effects, table), fit.effects @ table
        usual = self._by_state if pessimism else self.probabilities[:1]
        chances = (
            pessimism.behaviour.probabilities_to_onnx(graph, tensors.state)
            if pessimism
            else graph.op("Add", graph.zeros(values, count), usual)
        )
        rarity = graph.op("Pow", graph.op("Add", chances, SELDOM), -0.5)
        rarity = graph.op("Div", rarity, np.average((usual + SELDOM) ** -0.5, weights=usual))
        size = graph.op("Pow", graph.op("Sub", values, known.mean(axis=0)), 2.0)
        size = graph.op("Div", graph.op("Add", size, TINY), known.var(axis=0).mean() + TINY)
        shape = graph.op("Mul", rarity, graph.op("Add", graph.op("Mul", size, LARGE), 1 - LARGE))
        each = self._squared_error(fit, table) * (table**2).sum() / (count - 1)
        errors = graph.op("Sqrt", graph.op("Mul", shape, each))
        never = np.where(True if problem.tried is None else problem.tried, 0.0, 2)
        never = never + (pessimism.never if pessimism else 0)
        outputs = {
            "values": graph.op("Mul", values, problem.scale * self.data.log.sign),
            "errors": graph.op("Mul", errors, problem.scale),
            "untried": graph.cast(graph.op("Less", chances, never), np.float32),
        }
        return {name: (tensor, (ROWS, count)) for name, tensor in outputs.items()}

    def _squared_error(self, fit: EffectFit, table: Floats) -> float:
        some = np.arange(0, self.examples.size, self.examples.size // COMPARED_ROWS + 1)
        batches = self.examples.outputs(fit.to_onnx, self.examples.block.here[some])
        moved = sum((((own - fit.effects[some[at]]) @ table) ** 2).sum() for at, own in batches)
        return squared_error(
            fit.loss, fit.residual, fit.effects, moved / len(some) / (table**2).sum()
        )

    def held_back(self, effects: Floats, noise: float) -> float:
        if not (pessimism := self._pessimism_at(noise)):
            return 0
        usual, values = self._by_state[self.examples.block.here], effects @ self.options.T
        return pessimism.overrules(self.examples.state, usual, values, self.examples.available)

    def _pessimism_at(self, noise: float) -> Pessimism | None:
        """It is lenient only for a single step, in a log that compared actions widely.

        Stated propensities would show that a gap was meant, and labels' codes have no range.
        """
        problem, strict = self.data.problem, self.pessimism
        is_plain = problem.one_step and problem.encoder.dense == problem.encoder.plain
        if not (strict and is_plain) or self.data.log.has_propensities:
            return strict
        untried = (self._by_state < strict.never).sum(axis=1).mean() / (len(self.options) - 1 or 1)
        return strict.within_boxes(self.examples, noise) if 0 < untried < MOST_UNTRIED else strict

    @cached_property
    def _exact(self) -> Floats | None:
        """Every action's probability, where that follows from the logged action's."""
        examples, available = self.examples, self.examples.available
        logged, others = examples.block.steps["propensity"], available.sum(axis=1) - 1
        if not ((others <= 1) | np.isclose(logged * (others + 1), 1, atol=0.02)).all():
            return None
        found = available * ((1 - logged) / np.maximum(others, 1))[:, None]
        found[np.arange(examples.size), examples.action] = np.where(others, logged, 1)
        found = np.where(others[:, None] > 1, available / (others[:, None] + 1), found)
        return None if np.isnan(logged).any() else found

    @cached_property
    def _by_state(self) -> Floats:
        assert self.pessimism is not None
        states, encoder = self.examples.block.states, self.data.problem.encoder
        seen = encoded_decisions(
            self.examples.rows, states["state"][:, : encoder.plain], encoder.dense
        )
        everything = np.ones_like(states["available"])
        return self.pessimism.behaviour.probabilities(seen, everything)

    @cached_property
    def probabilities(self) -> Floats:
        examples, observed = self.examples, self.observed
        if self._exact is not None:
            return self._exact
        if not self.sees_more and examples.available.all():
            return self._by_state[examples.block.here]
        decisions = encoded_decisions(
            examples.rows[examples.block.here], observed.state, len(observed.numeric)
        )
        some = decisions.where(decisions.uniforms < CENTRING_ROWS / examples.size)
        behaviour = fit_choice_behaviour(some, len(self.options), rough=True)
        return behaviour.probabilities(decisions, examples.available)


@dataclass(frozen=True, eq=False)
class AmountDesign(ActionDesign):
    """One amount, as its position within the range that like states were given."""

    @cached_property
    def options(self) -> Floats:
        return _polynomials(POSITIONS)

    @cached_property
    def taken(self) -> Floats:
        return _polynomials(self._position)

    @cached_property
    def _position(self) -> Floats:
        block = self.examples.block
        low, high = block.states["ranges"][block.here, :, 0].T
        position = (2 * self._amount - low - high) / np.where(high > low, high - low, np.inf)
        return np.asarray(position.clip(-FARTHEST, FARTHEST))

    @cached_property
    def expected(self) -> Floats:
        """A position is about alike in all states, but may move with what else the rule saw."""
        observed = self.observed
        if self.sees_more:
            return self.taken - np.column_stack([residuals(observed, t) for t in self.taken.T])
        return np.tile(np.average(self.taken, axis=0, weights=observed.weight), (len(observed), 1))

    @cached_property
    def allowed(self) -> Flags:
        return np.ones((1, len(POSITIONS)), bool)

    def estimated_propensity(self) -> Floats | None:
        """A density, up to a constant factor."""
        state, codes = self.observed.state, self.observed.categorical
        some = np.random.default_rng(self.examples.seed).permutation(len(state))[:MOST_FITTED_ROWS]
        behaviour = fit_amount_behaviour(state[some], self._amount[some], codes)
        return behaviour.density(state, self._amount)

    def policy_outputs(self, caution: float, noise: float, residual: Floats) -> ToOutputs:
        actions, ranges = self.data.problem.served, self.data.problem.ranges
        assert isinstance(actions, Amounts)
        assert ranges is not None
        shared = self._detail(residual) - TIE * np.abs(POSITIONS)

        def to_onnx(graph: Graph, tensors: Tensors) -> Outputs:
            state, effects = tensors.state, tensors.effects
            gains = graph.op("Add", graph.op("MatMul", effects, self.options.T), shared)
            mean = graph.op("Gather", np.arctanh(POSITIONS), graph.op("ArgMax", gains, axis=1))
            ends, deviation = ranges.to_onnx(graph, state), graph.constant(STEADY_DEVIATION)
            return amounts_to_onnx(graph, actions, mean, deviation, ends, ranges.gaps)

        return to_onnx

    def effect_outputs(self, graph: Graph, tensors: Tensors, fit: EffectFit) -> Outputs:
        problem, usual = self.data.problem, self.expected.mean(axis=0)
        assert problem.ranges is not None
        level = graph.op("Add", tensors.level, graph.op("MatMul", tensors.slopes, usual[:, None]))
        gains = graph.op("MatMul", tensors.effects, (self.options - usual).T)
        scaled = graph.op("Sum", level, gains, self._detail(fit.residual))
        curve = graph.op("Add", graph.op("Mul", scaled, problem.scale), problem.offset)
        ends, zeros = problem.ranges.to_onnx(graph, tensors.state), graph.zeros(level, 1)
        assert isinstance(problem.served, Amounts)
        amounts = amounts_to_onnx(graph, problem.served, zeros, zeros, ends)
        curve = graph.op("Mul", curve, float(self.data.log.sign))
        return {"curve": (curve, (ROWS, len(POSITIONS)))} | {n: amounts[n] for n in ("low", "high")}

    def held_back(self, effects: Floats, noise: float) -> float:
        return float(self._stopped(effects).any(axis=1).mean())

    def is_cramped(self, effects: Floats) -> bool:
        """Amounts thin out toward the end of a habit. They crowd against a limit, or sit on it."""
        rows, end = np.nonzero(self._stopped(effects))
        is_listed = np.unique(self._amount, return_counts=True)[1][1:-1].max(initial=0) >= TIED
        if self.data.log.has_propensities or is_listed or len(rows) < CRAMPED * len(effects):
            return False
        return bool(np.mean(self._position[rows] * (2 * end - 1) > OUTER) < THIN)

    def _stopped(self, effects: Floats) -> Flags:
        """[row, end]: whether the best amount is at that end of the row's range, but not of all."""
        best = (effects @ self.options.T - TIE * np.abs(POSITIONS)).argmax(axis=1)
        ranges = self.examples.block.states["ranges"][self.examples.block.here, :, 0]
        ends = np.quantile(self._amount, [TAIL, 1 - TAIL])
        room = np.abs(ranges - ends) > WIDE_GAP * np.ptp(ends)
        known = len(effects) >= FEWEST_TO_HOLD  # with fewer, the ends of a range are mere guesses
        return np.asarray(known & room & (best[:, None] == [0, len(POSITIONS) - 1]))

    def _detail(self, residual: Floats) -> Floats:
        """[option]: a peak or cliff that all rows share, and that polynomials would blur."""
        fold, weight = self.observed.fold, self.observed.weight
        place = np.searchsorted((POSITIONS[1:] + POSITIONS[:-1]) / 2, self._position)
        sums, rows = np.zeros((2, FOLDS, len(POSITIONS)))
        np.add.at(sums, (fold, place), weight * residual)
        np.add.at(rows, (fold, place), weight)

        def smoothed(width: float) -> Floats:
            """[fold, option], each without its own fold."""
            kernel = np.exp(-0.5 * ((POSITIONS[:, None] - POSITIONS) / width) ** 2)
            total, count = ((each.sum(axis=0) - each) @ kernel for each in (sums, rows))
            return np.asarray(total / (count + DETAIL_PRIOR))

        curves = min(map(smoothed, WIDTHS), key=lambda c: weight @ (residual - c[fold, place]) ** 2)
        gained = weight * (residual**2 - (residual - curves[fold, place]) ** 2)
        return np.asarray(curves.mean(axis=0) * is_positive(gained))

    @property
    def _amount(self) -> Floats:
        return np.asarray(self.examples.block.steps["action"][:, 0])


def _polynomials(position: Floats) -> Floats:
    return np.asarray(legvander(position, len(WAVES))[:, 1:] * WAVES)


DESIGNS: dict[str, Callable[[Dataset, Examples, Sample], ActionDesign]] = {
    "choices": ChoiceDesign,
    "amounts": AmountDesign,
}
