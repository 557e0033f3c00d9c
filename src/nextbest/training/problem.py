"""What a learner needs to know about a task before it sees the rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nextbest.actions.amounts import Amounts
from nextbest.actions.kinds import Actions
from nextbest.features.encoder import Encoder
from nextbest.features.graph import Graph
from nextbest.maths.returns import scaled_reward
from nextbest.models.behaviour.choices import ChoiceBehaviour
from nextbest.models.support import AmountSupport
from nextbest.training.candidates import EncodedItems
from nextbest.training.transitions import Block

BLURRING = 1e5  # scales from 0, at which single precision has steps of a hundredth of one
UNTRIED = 1e3  # an action that was never taken scores this many scales below the rest


@dataclass(frozen=True, eq=False)
class Problem:
    """Networks learn (Q - offset) / scale, so that their defaults suit any reward."""

    encoder: Encoder
    actions: Actions
    gamma: float
    one_step: bool = False  # every transition ends its episode
    tried: NDArray[np.bool_] | None = None  # which choices the log took often enough; None if all
    ranges: AmountSupport | None = None  # the amounts that a log tried in each state
    items: EncodedItems | None = None  # where actions come from a catalogue
    behaviour: ChoiceBehaviour | None = None  # stands in for propensities that a log lacks
    offset: float = 0.0
    scale: float = 1.0
    lowest: float = -1.0  # the range of returns, in the reward's units
    highest: float = 1.0
    rounded: Amounts | None = None  # where the log's own extremes are the bounds: those, rounded

    @property
    def served(self) -> Actions:
        """The actions as the policy stores and serves them."""
        return self.rounded or self.actions

    @property
    def action_count(self) -> int:
        """How many choices, or how many amounts."""
        return self.actions.count

    @property
    def base(self) -> float:
        """What scores leave out, where single precision would otherwise blur their differences."""
        return self.offset if abs(self.offset) > BLURRING * self.scale else 0.0

    def scaled(self, block: Block) -> Block:
        """A block as networks take it: rewards scaled, and amounts between -1 and 1."""
        done = dict(block.done)
        done["reward"] = scaled_reward(done["reward"], done["discount"], self.offset, self.scale)
        done["returns"] = (done["returns"] - self.offset) / self.scale
        done["action"] = self.actions.scaled(done["action"])
        return block._replace(done=done)

    def unscaled_to_onnx(self, graph: Graph, values: str) -> str:
        """Scaled values, back in the reward's units."""
        return graph.op("Add", graph.op("Mul", values, self.scale), self.offset - self.base)

    def untried_last_to_onnx(self, graph: Graph, scores: str) -> str:
        """Nothing is known of an action that was never taken, so it is a last resort."""
        if self.tried is None:
            return scores
        floor = self.lowest - self.base - UNTRIED * self.scale
        return graph.op("Where", graph.constant(self.tried, np.bool_), scores, floor)
