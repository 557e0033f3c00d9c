"""A log as transitions: a sample for models that need memory, or all of it in blocks."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.actions.amounts import Amounts
from nextbest.errors import InputError
from nextbest.features.encoder import fit_encoder
from nextbest.logs.log import Log
from nextbest.logs.privacy import FEWEST_CUSTOMERS, rounded
from nextbest.maths.returns import n_step_transitions, returns_to_go, scaled_reward
from nextbest.parallel import INLINE, stream
from nextbest.policies.samplers import Sampler
from nextbest.tables import layout
from nextbest.training.behaviour import fit_behaviour
from nextbest.training.kinds import ARRAYS
from nextbest.training.problem import Problem
from nextbest.training.transitions import Block, Transitions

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
    if not isinstance(actions := log.actions, Amounts) or log.columns.bounds is not None:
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
    """With a few outlying rewards drawn in, which would drown every other row, and how many.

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
    """Whole episodes in the form of tables/layout.py, as transitions of up to `steps` steps."""
    reward, terminal, learned = _flow(rows)
    summed, discount, there = n_step_transitions(reward, terminal, learned, problem.gamma, steps)
    here = np.flatnonzero(learned)
    taken = rows.select(pl.col("^@(weight|propensity|episode|step)$").filter(layout.LEARNED))
    done = {name.removeprefix("@"): taken[name].to_numpy() for name in taken.columns}
    done["reward"], done["discount"] = summed, discount
    done["returns"] = returns_to_go(reward, problem.gamma * (learned & ~terminal))[here]
    block = Block({"state": problem.encoder.encode(rows)}, done, here, there)
    return ARRAYS[problem.actions.kind].with_actions(block, rows, problem)
