"""How each kind of action becomes the arrays that learners take."""

from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.actions.choices import availability
from nextbest.features.encoder import Encoder
from nextbest.logs.log import Log
from nextbest.models.support import fit_support
from nextbest.policies.samplers import Sampler
from nextbest.tables.layout import ACTION, AVAILABLE, LEARNED
from nextbest.training.behaviour import propensities
from nextbest.training.candidates import encode_items, with_candidates
from nextbest.training.problem import Problem
from nextbest.training.transitions import Block

# An action counts as untried if it was taken fewer times than the first, and the commonest was
# taken more than the second times as often. Its rewards are then an anecdote, however large.
FEWEST_TRIES, RARER = 4, 20


class ActionArrays(Protocol):
    def support(
        self, log: Log, sample: pl.DataFrame, encoder: Encoder, sampler: Sampler | None, /
    ) -> dict[str, Any]:
        """The fields of Problem that say what the log tried."""

    def cells(self, problem: Problem) -> int:
        """What a row's actions take in memory, in numbers of 4 bytes."""

    def with_actions(self, block: Block, rows: pl.DataFrame, problem: Problem) -> Block:
        """The block of these rows, with what was done in each and what could have been."""


class ChoiceArrays:
    def support(self, log: Log, *_: Any) -> dict[str, Any]:
        times = log.parts.where(pl.col(LEARNED)).times_taken(log.actions.count)
        tried = times >= min(FEWEST_TRIES, times.max() / RARER)
        return {} if tried.all() else {"tried": tried}

    def cells(self, problem: Problem) -> int:
        return problem.action_count // 4

    def with_actions(self, block: Block, rows: pl.DataFrame, problem: Problem) -> Block:
        available = availability(rows[AVAILABLE], problem.action_count)
        if problem.tried is not None:
            # Targets must not lean on an action that was never taken, unless no other is open.
            known = available & problem.tried
            available = np.where(known.any(axis=1, keepdims=True), known, available)
        done = {"action": _taken(rows)}
        if problem.behaviour:
            done["propensity"] = propensities(
                problem.behaviour, rows.filter(LEARNED), problem.encoder
            )
        return block._replace(seen=block.seen | {"available": available}, done=block.done | done)


class AmountArrays:
    def support(self, log: Log, sample: pl.DataFrame, encoder: Encoder, *_: Any) -> dict[str, Any]:
        rows, codes = sample.drop_nulls(ACTION), range(encoder.dense, encoder.width)
        amounts = log.actions.scaled(rows[ACTION].to_numpy())
        return {"ranges": fit_support(encoder.encode(rows), amounts, codes)}

    def cells(self, problem: Problem) -> int:
        return 0  # a few, which a row's other fields cover

    def with_actions(self, block: Block, rows: pl.DataFrame, problem: Problem) -> Block:
        assert problem.ranges is not None
        seen = block.seen | {"ranges": problem.ranges.of(block.seen["state"])}
        return block._replace(seen=seen, done=block.done | {"action": _taken(rows)})


class ItemArrays:
    def support(
        self, log: Log, sample: pl.DataFrame, encoder: Encoder, sampler: Sampler | None
    ) -> dict[str, Any]:
        return {"items": encode_items(log, sampler)}

    def cells(self, problem: Problem) -> int:
        assert problem.items is not None
        return problem.items.width * 5 // 4  # an index and a flag for each candidate

    def with_actions(self, block: Block, rows: pl.DataFrame, problem: Problem) -> Block:
        assert problem.items is not None
        return with_candidates(block, rows, problem.items)


def _taken(rows: pl.DataFrame) -> NDArray[Any]:
    return rows[ACTION].filter(rows[LEARNED]).to_numpy()


ARRAYS: dict[str, ActionArrays] = {
    "choices": ChoiceArrays(),
    "amounts": AmountArrays(),
    "items": ItemArrays(),
    "slates": ItemArrays(),
}
