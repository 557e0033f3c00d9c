"""What learners learn from. The arrays are NumPy's or JAX's, with one row for each transition."""

from typing import Any, NamedTuple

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

    seen: dict[str, Rows]  # for each state: "state", and the other fields that have a next_
    done: dict[str, Rows]  # for each transition: the other fields of Transitions
    here: Rows  # for each transition, its row of `seen`
    there: Rows  # and that of its next state
    items: Rows = None  # [item, slot], which seen["candidates"] indexes

    @property
    def size(self) -> int:
        return len(self.here)

    def take(self, picks: Any = slice(None)) -> Transitions:
        here, there = self.here[picks], self.there[picks]
        batch = Transitions(
            **{name: rows[here] for name, rows in self.seen.items()},
            **{f"next_{name}": rows[there] for name, rows in self.seen.items()},
            **{name: rows[picks] for name, rows in self.done.items()},
        )
        if self.items is None:
            return batch
        now, then = self.items[batch.candidates], self.items[batch.next_candidates]
        return batch._replace(candidates=now, next_candidates=then)

    def select(self, picks: Any) -> "Block":
        done = {name: rows[picks] for name, rows in self.done.items()}
        return Block(self.seen, done, self.here[picks], self.there[picks], self.items)
