"""A log as transitions: a sample for models that need memory, or all of it in blocks."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from nextbest.actions.choices import availability
from nextbest.actions.spaces import Amounts, Choices
from nextbest.errors import InputError
from nextbest.features.encoder import Encoder, fit_encoder
from nextbest.logs.log import Log
from nextbest.maths.returns import n_step, returns_to_go
from nextbest.parallel import INLINE, stream
from nextbest.policies.samplers import Sampler
from nextbest.tables import layout
from nextbest.training.candidates import encode_items, with_candidates
from nextbest.training.problem import Problem
from nextbest.training.transitions import Block, Transitions

if TYPE_CHECKING:
    from nextbest.models.support import AmountSupport

ENCODER_CELLS = 5_000_000  # the encoder and the reward's scale are fitted on a sample this large
BLOCK_CELLS = 16_000_000  # 64 MB of encoded states


@dataclass(frozen=True)
class Dataset:
    """Rewards and amounts come in the user's units."""

    log: Log
    problem: Problem
    executor: Executor = INLINE

    @property
    def block_rows(self) -> int:
        """How many rows are held at a time."""
        masks = self.problem.action_count // 4 if isinstance(self.log.actions, Choices) else 0
        if self.problem.items:
            masks = self.problem.items.width * 5 // 4
        return max(1_000, BLOCK_CELLS // (self.problem.encoder.width + masks + 12))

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


def prepare(
    log: Log, gamma: float, executor: Executor = INLINE, sampler: Sampler | None = None
) -> Dataset:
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
    rows = log.sample(ENCODER_CELLS // (len(log.features) + 10))
    encoder = fit_encoder(rows, log.features).for_log(log.size.transitions)
    problem = Problem(
        encoder=encoder,
        actions=log.actions,
        gamma=gamma,
        one_step=gamma == 0 or log.size.terminal == log.size.transitions,
        tried=_tried(log),
        ranges=_ranges(rows, encoder, log),
        items=encode_items(log, sampler),
        **_reward_scale(rows, gamma),
    )
    return Dataset(log, problem, executor)


def _tried(log: Log) -> np.ndarray | None:
    if not isinstance(log.actions, Choices):
        return None
    taken = log.parts.select(pl.col(layout.ACTION).filter(layout.LEARNED).unique()).to_series()
    tried = np.isin(np.arange(len(log.actions.labels)), taken.to_numpy())
    return None if tried.all() else tried


def _ranges(rows: pl.DataFrame, encoder: Encoder, log: Log) -> "AmountSupport | None":
    if not isinstance(log.actions, Amounts):
        return None
    from nextbest.models.support import fit_support

    rows = rows.drop_nulls(layout.ACTION)
    amounts = log.actions.scaled(rows[layout.ACTION].to_numpy())
    return fit_support(encoder.encode(rows), amounts, range(encoder.dense, encoder.width))


def _reward_scale(rows: pl.DataFrame, gamma: float) -> dict[str, float]:
    reward, terminal, learned = _flow(rows)
    if not learned.any():
        return {}
    discount = gamma * (learned & ~terminal)
    # The one value that fits every transition best on average.
    offset = reward[learned].mean() / max(1 - discount[learned].mean(), 1e-6)
    centred = returns_to_go(learned * (reward - (1 - discount) * offset), discount)[learned]
    spread = centred.std()
    return {
        "offset": float(offset),
        "scale": float(spread if spread > 1e-6 * abs(offset) else abs(offset) / 10 or 1),
        "lowest": float(offset + centred.min()),
        "highest": float(offset + centred.max()),
    }


def _flow(rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    reward, terminal, learned = rows[layout.REWARD, layout.TERMINAL, layout.LEARNED]
    return reward.to_numpy(), terminal.to_numpy(), learned.to_numpy()


def to_block(rows: pl.DataFrame, problem: Problem, steps: int = 1) -> Block:
    """Whole episodes in the form of logs/layout.py, as transitions of up to `steps` steps."""
    reward, terminal, learned = _flow(rows)
    summed, discount, there = n_step(reward, terminal, learned, problem.gamma, steps)
    here = np.flatnonzero(learned)
    taken = rows.select(pl.col("^@(action|weight|propensity|episode|step)$").filter(layout.LEARNED))
    if problem.items:
        taken = taken.drop(layout.ACTION)
    done = {name.removeprefix("@"): taken[name].to_numpy() for name in taken.columns}
    done["reward"], done["discount"] = summed, discount
    done["returns"] = returns_to_go(reward, problem.gamma * (learned & ~terminal))[here]
    seen = {"state": problem.encoder.encode(rows)}
    if problem.items:
        return with_candidates(Block(seen, done, here, there), rows, problem.items)
    if not isinstance(problem.actions, Amounts):
        seen["available"] = _known_choices(rows, problem)
    elif problem.ranges:
        seen["available"] = problem.ranges.of(seen["state"])
    return Block(seen, done, here, there)


def _known_choices(rows: pl.DataFrame, problem: Problem) -> np.ndarray:
    """Targets must not lean on an action that was never taken, unless no other is open."""
    available = availability(rows[layout.AVAILABLE], problem.action_count)
    if problem.tried is None:
        return available
    known = available & problem.tried
    return np.where(known.any(axis=1, keepdims=True), known, available)
