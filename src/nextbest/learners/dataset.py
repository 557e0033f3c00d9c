"""A log as transitions: a sample for models that need them in memory, or all of it in blocks.

`ARRAYS` says how each kind of action becomes the arrays that learners take.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest import memory
from nextbest.data import layout
from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import availability
from nextbest.data.layout import ACTION, AVAILABLE, LEARNED
from nextbest.data.log import EPISODE_NUMBER, Log
from nextbest.data.privacy import FEWEST_CUSTOMERS, rounded
from nextbest.errors import InputError
from nextbest.learners.problem import Block, Problem, Transitions, encode_items, with_candidates
from nextbest.models.behaviour import fit_behaviour, propensities
from nextbest.models.returns import n_step_transitions, returns_to_go, scaled_reward
from nextbest.models.support import fit_support
from nextbest.parallel import INLINE, stream
from nextbest.policy.features.encoder import Encoder, fit_encoder
from nextbest.policy.samplers import Sampler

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
        steps = {"action": _taken(rows)}
        if problem.behaviour:
            steps["propensity"] = propensities(
                problem.behaviour, rows.filter(LEARNED), problem.encoder
            )
        return block._replace(
            states=block.states | {"available": available}, steps=block.steps | steps
        )


class AmountArrays:
    def support(self, log: Log, sample: pl.DataFrame, encoder: Encoder, *_: Any) -> dict[str, Any]:
        rows, codes = sample.drop_nulls(ACTION), range(encoder.dense, encoder.width)
        amounts = log.actions.scaled(rows[ACTION].to_numpy())
        return {"ranges": fit_support(encoder.encode(rows), amounts, codes)}

    def cells(self, problem: Problem) -> int:
        return 0  # a few, which a row's other fields cover

    def with_actions(self, block: Block, rows: pl.DataFrame, problem: Problem) -> Block:
        assert problem.ranges is not None
        states = block.states | {"ranges": problem.ranges.of(block.states["state"])}
        return block._replace(states=states, steps=block.steps | {"action": _taken(rows)})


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


# Unfinished runs fit their encoder again on this sample, so its size is part of their format.
ENCODER_CELLS = 5_000_000
ROUNDING = 1e-12  # of the returns' level; a smaller spread is only that of double precision
# The mean of so few rewards is at most two standard errors from none, however large they are.
MOST_OUTLIERS = 4
FEWEST_USUAL = 100  # rewards; of fewer, those at the ends are an ordinary part


@dataclass(frozen=True)
class Dataset:
    """Rewards and amounts come in the user's units."""

    log: Log
    problem: Problem
    executor: Executor = INLINE

    @property
    def block_rows(self) -> int:
        """How many rows are held at a time."""
        masks = ARRAYS[self.problem.actions.kind].cells(self.problem)
        return max(1_000, memory.BLOCK // (self.problem.encoder.width + masks + 12))

    def sample(self, rows: int | None = None, steps: int = 1, seed: int = 0) -> Block:
        """Whole episodes in order: all of them, or about this many rows, or a block's worth."""
        return to_block(self.log.sample(rows or self.block_rows, seed), self.problem, steps)

    def transitions(self, rows: int | None = None, steps: int = 1, seed: int = 0) -> Transitions:
        return self.sample(rows, steps, seed).take()

    def blocks(self, steps: int = 1) -> Iterator[Block]:
        """Every transition once. Each block is a random share of the episodes."""
        encode = partial(to_block, problem=self.problem, steps=steps)
        blocks = stream(self.executor, encode, self.log.chunks(self.block_rows))
        return (block for block in blocks if block.size)

    def on(self, log: Log) -> "Dataset":
        """Other episodes of the same log, encoded alike."""
        return replace(self, log=log)

    def with_propensities(self, seed: int) -> "Dataset":
        """For labels: where the log has no propensities, its transitions get estimated ones."""
        if self.log.columns.propensity is not None:
            return self
        behaviour = fit_behaviour(self.log, self.problem.encoder, seed, masked=True)
        return replace(self, problem=replace(self.problem, behaviour=behaviour))


def check_learnable(log: Log, gamma: float, sampler: Sampler | None) -> None:
    if not log.size.transitions:
        raise InputError(
            f"{log.table.name} has nothing to learn from: no row ends an episode or leads to "
            "another. Check --episode, --terminal and --truncated."
        )
    if gamma == 1 and not log.size.terminal:
        raise InputError(
            "--gamma is 1, but no episode ends, so values would grow for ever. "
            "Use a gamma below 1, such as 0.99."
        )
    if sampler and sampler.name == "softmax" and (log.columns.step or log.columns.bound_columns):
        raise InputError('[sampler] softmax keeps no --step or row\'s --bounds. Use "epsilon".')
    if sampler and (sampler.k or sampler.name == "top-k") and not log.columns.clicked:
        raise InputError("[sampler] top-k and k are for slates. Pass --clicked, or leave them out.")


def prepare(
    log: Log, gamma: float, executor: Executor = INLINE, sampler: Sampler | None = None
) -> Dataset:
    check_learnable(log, gamma, sampler)
    rows = _encoder_sample(log)
    encoder = fit_encoder(rows, log.features).concealed(log.common_labels)
    encoder = encoder.for_log(log.size.transitions)
    problem = Problem(
        encoder=encoder,
        actions=log.actions,
        rounded=_rounded_bounds(log),
        gamma=gamma,
        one_step=gamma == 0 or log.size.terminal == log.size.transitions,
        **ARRAYS[log.actions.kind].support(log, rows, encoder, sampler),
        **_reward_scale(rows, gamma),
    )
    return Dataset(log, problem, executor)


def _rounded_bounds(log: Log) -> Amounts | None:
    """The least and the largest amount may be one customer's, and are then rounded inwards."""
    if not isinstance(actions := log.actions, Amounts) or (
        log.columns.bounds and not log.columns.bound_columns
    ):
        return None
    fine = np.subtract(actions.high, actions.low) / 10  # a policy may well choose a bound

    def stored(ends: tuple[float, ...], how: Any) -> tuple[float, ...]:
        amount, episode = pl.col(layout.ACTION).arr, pl.col(layout.EPISODE)
        counts = (episode.filter(amount.get(n) == end).n_unique() for n, end in enumerate(ends))
        shared = log.parts.select(pl.concat_list(counts)).to_series().to_list()
        kept = np.sum(shared, axis=0) >= FEWEST_CUSTOMERS
        return tuple(np.where(kept, ends, rounded(ends, fine, how)).tolist())

    bounds = {"low": stored(actions.low, np.ceil), "high": stored(actions.high, np.floor)}
    return actions.model_copy(update=bounds)


def winsorised(data: Dataset) -> tuple[Dataset, int]:
    """The data with a few outlying rewards clipped, which would drown the rest, and their count.

    An outlier lies further from the other rewards than their whole range.
    """
    if data.log.size.transitions < FEWEST_USUAL:
        return data, 0
    reward, kept = pl.col(layout.REWARD), MOST_OUTLIERS + 1
    own = reward.filter(layout.LEARNED)
    ends = data.log.parts.select(own.bottom_k(kept).alias("low"), own.top_k(kept).alias("high"))
    lowest, highest = np.sort(ends["low"])[:kept], np.sort(ends["high"])[-kept:]
    spread = highest[0] - lowest[-1]
    low, high = lowest[-1] - spread, highest[0] + spread
    if not (spread > 0 and (outliers := int((lowest < low).sum() + (highest > high).sum()))):
        return data, 0
    log = data.log.with_parts(lambda part: part.with_columns(reward.clip(low, high)))
    problem = replace(data.problem, **_reward_scale(_encoder_sample(log), data.problem.gamma))
    return replace(data, log=log, problem=problem), outliers


def _encoder_sample(log: Log) -> pl.DataFrame:
    return log.sample(ENCODER_CELLS // (len(log.features) + 10))


def _reward_scale(rows: pl.DataFrame, gamma: float) -> dict[str, Any]:
    reward, terminal, learned = _flow(rows)
    if not learned.any():
        return {}
    discount = gamma * (learned & ~terminal)
    # The one value that fits every transition best on average.
    offset = reward[learned].mean() / max(1 - discount[learned].mean(), 1e-6)
    centred = returns_to_go(learned * scaled_reward(reward, discount, offset, 1.0), discount)[
        learned
    ]
    spread = centred.std()
    return {
        "offset": float(offset),
        "scale": float(spread if spread > ROUNDING * abs(offset) else abs(offset) / 10 or 1),
        "lowest": float(rounded(offset + centred.min(), spread)),
        "highest": float(rounded(offset + centred.max(), spread)),
    }


def _flow(rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    reward, terminal, learned = rows[layout.REWARD, layout.TERMINAL, layout.LEARNED]
    return reward.to_numpy(), terminal.to_numpy(), learned.to_numpy()


def to_block(rows: pl.DataFrame, problem: Problem, steps: int = 1) -> Block:
    """Whole episodes of a Log, as transitions of up to `steps` steps."""
    reward, terminal, learned = _flow(rows)
    summed, discount, there = n_step_transitions(reward, terminal, learned, problem.gamma, steps)
    here = np.flatnonzero(learned)
    taken = rows.select(
        each.filter(layout.LEARNED)
        for each in (pl.col("^@(weight|propensity|step)$"), EPISODE_NUMBER)
    )
    fields = {name.removeprefix("@"): taken[name].to_numpy() for name in taken.columns}
    fields["reward"], fields["discount"] = summed, discount
    fields["returns"] = returns_to_go(reward, problem.gamma * (learned & ~terminal))[here]
    block = Block({"state": problem.encoder.encode(rows)}, fields, here, there)
    return ARRAYS[problem.actions.kind].with_actions(block, rows, problem)
