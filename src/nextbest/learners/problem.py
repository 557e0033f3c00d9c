"""What learners learn from: arrays of transitions, and what is known of the task beforehand.

The arrays are NumPy's or JAX's. Items are each encoded once, and a state holds the indices of a few
candidates, with the one that was taken first.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.catalogue import Listed, taken_first
from nextbest.data.actions.items import Described
from nextbest.data.actions.kinds import Actions
from nextbest.data.layout import ACTION, AVAILABLE, CLICKED, PLACE, ROW
from nextbest.data.log import Log
from nextbest.models.behaviour import ChoiceBehaviour
from nextbest.models.returns import scaled_reward
from nextbest.models.support import AmountSupport
from nextbest.policy.features.encoder import Encoder, fit_item_encoder
from nextbest.policy.features.graph import Graph
from nextbest.policy.samplers import Sampler

Rows = Any


class Transitions(NamedTuple):
    state: Rows  # [row, slot]
    action: Rows  # an index into `available`, or [row, amount]
    reward: Rows
    discount: Rows  # 0 after a true ending, and gamma^k after k steps
    next_state: Rows
    available: Rows = None  # [row, action]; None for amounts
    next_available: Rows = None
    weight: Rows = 1.0
    propensity: Rows = None  # NaN where the log has none
    returns: Rows = None  # the discounted sum from here to where the episode's record stops
    episode: Rows = None
    step: Rows = None
    candidates: Rows = None  # [row, action, slot]: where actions are items, each one encoded
    next_candidates: Rows = None
    clicked: Rows = None  # slates: the place of the item taken, or -1
    shown: Rows = None  # slates: how many of the first candidates were shown
    ranges: Rows = None  # [row, 2, amount]: the lowest and the highest that such states were given
    next_ranges: Rows = None


class Block(NamedTuple):
    """Transitions that hold each state once."""

    states: dict[str, Rows]  # for each state: "state", and the other fields that have a next_
    steps: dict[str, Rows]  # for each transition: the other fields of Transitions
    here: Rows  # for each transition, its row of `states`
    there: Rows  # and that of its next state
    items: Rows = None  # [item, slot], which states["candidates"] indexes

    @property
    def size(self) -> int:
        return len(self.here)

    def take(self, picks: Any = slice(None)) -> Transitions:
        here, there = self.here[picks], self.there[picks]
        batch = Transitions(
            **{name: rows[here] for name, rows in self.states.items()},
            **{f"next_{name}": rows[there] for name, rows in self.states.items()},
            **{name: rows[picks] for name, rows in self.steps.items()},
        )
        if self.items is None:
            return batch
        now, then = self.items[batch.candidates], self.items[batch.next_candidates]
        return batch._replace(candidates=now, next_candidates=then)

    def select(self, picks: Any) -> "Block":
        steps = {name: rows[picks] for name, rows in self.steps.items()}
        return Block(self.states, steps, self.here[picks], self.there[picks], self.items)


MOST_CANDIDATES = 64  # of a row that has more, targets look at a sample


@dataclass(frozen=True, eq=False)
class EncodedItems:
    encoder: Encoder
    matrix: NDArray[np.float32]
    width: int  # candidates held for each state
    served: int  # items in a decision


def encode_items(log: Log, sampler: Sampler | None) -> EncodedItems:
    actions = log.actions
    assert isinstance(actions, Described)
    assert log.items is not None
    taken = log.parts.times_taken(len(log.items))
    encoder = fit_item_encoder(log.items, actions.key, actions.features, taken)
    encoder = encoder.for_log(log.size.transitions)
    offered = pl.col(AVAILABLE).list.len().fill_null(len(log.items))
    longest = log.parts.select(offered.filter(pl.col(ACTION).is_not_null()).max()).max().item()
    logged = actions.shown
    served = (sampler and sampler.k) or logged
    width = max(logged, min(longest, max(MOST_CANDIDATES, 2 * logged, 2 * served)))
    return EncodedItems(encoder, encoder.encode(log.items), width, served)


def with_candidates(block: Block, rows: pl.DataFrame, items: EncodedItems) -> Block:
    """The block of these rows, where what was taken stands first among the candidates."""
    random = np.random.default_rng(rows[PLACE if PLACE in rows else ROW].head(1).to_list())
    taken = Listed.taken(rows[ACTION])
    shown = taken.first(taken.lengths.max(initial=1))
    others = Listed(rows[AVAILABLE], len(items.matrix)).sample(items.width, random)
    places = taken_first(shown, others)
    states = {"candidates": np.maximum(places, 0), "available": places >= 0}
    steps = {"action": np.zeros(block.size, np.int32)}
    if CLICKED in rows.columns:
        hit = shown == rows[CLICKED].fill_null(-2).to_numpy()[:, None]
        clicked = np.where(hit.any(axis=1), hit.argmax(axis=1), -1)
        steps |= {"shown": taken.lengths[block.here], "clicked": clicked[block.here]}
    return block._replace(
        states=block.states | states, steps=block.steps | steps, items=items.matrix
    )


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
        steps = dict(block.steps)
        steps["reward"] = scaled_reward(steps["reward"], steps["discount"], self.offset, self.scale)
        steps["returns"] = (steps["returns"] - self.offset) / self.scale
        steps["action"] = self.actions.scaled(steps["action"])
        return block._replace(steps=steps)

    def unscaled_to_onnx(self, graph: Graph, values: str) -> str:
        """Scaled values, back in the reward's units."""
        return graph.op("Add", graph.op("Mul", values, self.scale), self.offset - self.base)

    def untried_last_to_onnx(self, graph: Graph, scores: str) -> str:
        """Nothing is known of an action that was never taken, so it is a last resort."""
        if self.tried is None:
            return scores
        floor = self.lowest - self.base - UNTRIED * self.scale
        return graph.op("Where", graph.constant(self.tried, np.bool_), scores, floor)
