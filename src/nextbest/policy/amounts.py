"""A policy that sets one or several amounts, in the user's units."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.data.actions.amounts import Amounts
from nextbest.errors import InputError
from nextbest.policy.features.blocks import Cells
from nextbest.policy.features.graph import ROWS, Feed, Graph, Outputs
from nextbest.policy.policy import Decision, Policy
from nextbest.policy.reasons.explainer import EXPLANATION, Explanation, cells_of

# A fixed amount has no density, so a policy that explores spreads even its own choice this wide.
NUDGE = 0.04  # of the bounds

ROW_BOUNDS = "row bounds"  # beside a model's outputs, as `Amounts.row_bounds` gives them
STEADY_DEVIATION = 0.2  # of an actor that learned none, under the softmax sampler
# Amounts that round to an end of their range would have no density.
FARTHEST_MEAN, EDGE = 10.0, 1 - 1e-15


def amounts_to_onnx(
    graph: Graph,
    actions: Amounts,
    mean: str,
    deviation: str,
    ends: tuple[str, str] | None = None,
    gaps: Iterable[Floats] = (),
) -> Outputs:
    """The outputs of every policy for amounts. "action" is tanh(mean), placed from low to high.

    `ends` are each row's lowest and highest amounts, where -1 and 1 stand for the bounds. In the
    same scale, `gaps` are stretches from which the action moves to the nearer side.
    """
    shape = graph.op("Shape", mean)
    bounds = np.array([actions.low, actions.high])

    def in_units(scaled: str | float) -> str:
        stretched = graph.op("Mul", scaled, (bounds[1] - bounds[0]) / 2)
        return graph.op("Expand", graph.op("Add", stretched, bounds.mean(axis=0)), shape)

    low, high = map(in_units, ends or (-1.0, 1.0))
    share = graph.op("Sigmoid", graph.op("Add", mean, mean))  # (tanh + 1) / 2
    action = graph.op("Add", low, graph.op("Mul", graph.op("Sub", high, low), share))
    action = graph.op("Min", action, high)
    for gap in gaps:
        start, stop = bounds.mean(axis=0) + gap * (bounds[1] - bounds[0]) / 2
        within = graph.op("And", graph.op("Greater", action, start), graph.op("Less", action, stop))
        nearer = graph.op("Where", graph.op("Less", action, (start + stop) / 2), start, stop)
        action = graph.op("Where", within, nearer, action)
    tensors = {
        "action": action,
        "low": low,
        "high": high,
        "mean": mean,
        "deviation": graph.op("Expand", deviation, shape),
    }
    return {name: (tensor, (ROWS, len(actions.names))) for name, tensor in tensors.items()}


def plain_amounts_to_onnx(graph: Graph, actions: Amounts, amounts: str) -> Outputs:
    """As `amounts_to_onnx`, for a model that gives amounts in the user's units."""
    low, high = np.array([actions.low, actions.high])
    centred = graph.op("Sub", amounts, (low + high) / 2)
    position = graph.op("Div", centred, np.where(high > low, (high - low) / 2, 1))
    mean = graph.op("Atanh", graph.op("Clip", position, 1e-7 - 1, 1 - 1e-7))
    return amounts_to_onnx(graph, actions, mean, graph.constant(STEADY_DEVIATION))


class AmountPolicy(Policy):
    """An action is a number, or a mapping where the log had several amounts or a struct.

    Its probability is a density, and None unless the sampler is random. Softmax draws from the
    actor's squashed Gaussian. Epsilon is the share of draws that are uniform within the bounds.
    """

    explained_output = "action"

    @cached_property
    def amounts(self) -> Amounts:
        assert isinstance(self.manifest.actions, Amounts)
        return self.manifest.actions

    @cached_property
    def bounds(self) -> Floats:
        return np.array([self.amounts.low, self.amounts.high])

    def beside(self, outputs: Feed, cells: Any) -> Feed:
        if self.amounts.rims:
            self.amounts.check_rims(cells)
        return self._bounded(outputs, cells)

    def outputs(self, rows: pl.DataFrame) -> Feed:
        """Rows that are made up to probe the policy come here too, so none is refused."""
        return self._bounded(super().outputs(rows), rows)

    def _bounded(self, outputs: Feed, cells: Any) -> Feed:
        amounts = self.amounts
        is_plain = not (amounts.step or amounts.rims)
        return outputs if is_plain else outputs | {ROW_BOUNDS: amounts.row_bounds(cells)}

    def _bounds(self, outputs: Feed) -> Floats:
        return outputs.get(ROW_BOUNDS, self.bounds)

    def _own(self, outputs: Feed) -> Floats:
        """The policy's amounts, before any exploring."""
        return np.clip(self.amounts.stepped(outputs["action"]), *self._bounds(outputs))

    def select(self, outputs: Feed, available: Any) -> Decision:
        if available is not None:
            raise InputError('This policy sets amounts, so it takes no "available". Leave it out.')
        amounts, density = self.sample(outputs, self.random)
        values = amounts[0].tolist()
        action = (
            dict(zip(self.amounts.names, values, strict=True)) if self.amounts.named else values[0]
        )
        return Decision(action, None if density is None else float(density[0]), {})

    def choose(self, rows: pl.DataFrame, explain: bool = False) -> pl.DataFrame:
        self.amounts.check_rims(rows)
        amounts, density = self.sample(outputs := self.outputs(rows), self.random)
        named = pl.DataFrame(dict(zip(self.amounts.names, amounts.T, strict=True)))
        action = named.to_struct() if self.amounts.named else named.to_series()
        probability = pl.lit(None if density is None else pl.Series(density), pl.Float64)
        answers = action.to_frame("action").with_columns(probability=probability)
        return answers.with_columns(self._texts(rows, outputs)) if explain else answers

    def explanation(
        self, cells: Cells, feed: Feed, outputs: Feed, decision: Decision
    ) -> dict[str, Any]:
        """Like the action, it is a mapping where there are several amounts."""
        [found] = self._explained(feed, outputs)
        each = [one.to_dict(cells, self.manifest.inputs) for one in found]
        return dict(zip(self.amounts.names, each, strict=True)) if self.amounts.named else each[0]

    def _texts(self, rows: pl.DataFrame, outputs: Feed) -> pl.Series:
        kinds, names = self.manifest.inputs, self.amounts.names
        found = self._explained(self.manifest.encoder.pack(rows), outputs)
        texts = [
            " ".join(one.to_text(cells, kinds, name) for name, one in zip(names, each, strict=True))
            for each, cells in zip(found, cells_of(rows, kinds), strict=True)
        ]
        return pl.Series(EXPLANATION, texts, pl.String)

    def _explained(self, feed: Feed, outputs: Feed) -> list[list[Explanation]]:
        return self.explainer.of_amounts(feed, self._own(outputs), self.manifest.sampler.explores)

    def sample(self, outputs: Feed, random: np.random.Generator) -> tuple[Floats, Floats | None]:
        """Amounts for each row of the model's outputs, and their densities if they are random."""
        sampler = self.manifest.sampler
        if not sampler.explores:
            return self._own(outputs), None
        if sampler.name == "softmax":
            low, high, mean, deviation = self._gaussian(outputs)
            position = np.tanh(mean + deviation * random.standard_normal(mean.shape))
            amounts = np.clip(low + (high - low) * (position + 1) / 2, low, high)
        else:
            amounts = random.uniform(*self._nudged(outputs))
        if share := sampler.random_share:
            anywhere = random.uniform(*self._span(outputs), amounts.shape)
            amounts = np.where(random.random((len(amounts), 1)) < share, anywhere, amounts)
        amounts = np.clip(self.amounts.stepped(amounts), *self._bounds(outputs))
        return amounts, self.density(outputs, amounts)

    def density(self, outputs: Feed, amounts: Floats) -> Floats:
        """Return the joint density with which a random sampler serves these amounts."""
        sampler = self.manifest.sampler
        if sampler.name == "softmax":
            low, high, mean, deviation = self._gaussian(outputs)
            position = np.clip(2 * (amounts - low) * _flat(amounts, low, high) - 1, -EDGE, EDGE)
            gaussian = np.exp(-0.5 * ((np.arctanh(position) - mean) / deviation) ** 2)
            squashed = 2 * gaussian / (deviation * np.sqrt(2 * np.pi) * (1 - position**2))
            own = _flat(amounts, low, high) * np.where(high > low, squashed, 1)
        else:
            own = _flat(amounts, *self._nudged(outputs))
        anywhere, share = _flat(amounts, *self._span(outputs)), sampler.random_share
        return np.asarray((1 - share) * own.prod(axis=1) + share * anywhere.prod(axis=1))

    def _gaussian(self, outputs: Feed) -> tuple[Floats, Floats, Floats, Floats]:
        low, high = (np.clip(outputs[end], *self.bounds) for end in ("low", "high"))
        deviation = outputs["deviation"] * np.sqrt(self.manifest.sampler.temperature)
        mean = np.clip(outputs["mean"], -FARTHEST_MEAN, FARTHEST_MEAN).astype(np.float64)
        return low, high, mean, deviation

    def random_density(self, rows: pl.DataFrame) -> Floats:
        """That of an amount which --explore draws, in each row."""
        low, high = self._span(self._bounded({}, rows))
        return np.broadcast_to(_flat(low, low, high).prod(axis=-1), len(rows))

    def _span(self, outputs: Feed) -> tuple[Floats, Floats]:
        """Where random amounts fall. A step stands for all that rounds to it."""
        low, high = self._bounds(outputs)
        return low - self.amounts.step / 2, high + self.amounts.step / 2

    def _nudged(self, outputs: Feed) -> tuple[Floats, Floats]:
        """The narrow window around the policy's own amount, moved inside the bounds."""
        if half := self.amounts.step / 2:
            return self._own(outputs) - half, self._own(outputs) + half
        low, high = self._bounds(outputs)
        half = NUDGE * (high - low) / 2
        middle = np.clip(outputs["action"], low + half, high - half)
        return np.maximum(middle - half, low), np.minimum(middle + half, high)


def _flat(amounts: Floats, low: Floats, high: Floats) -> Floats:
    """The uniform density of each amount. One that cannot vary counts as certain."""
    return ((amounts >= low) & (amounts <= high)) / np.where(high > low, high - low, 1)
