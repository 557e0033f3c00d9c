"""The loop that trains a gradient learner on a log, in compiled rounds of many updates.

`BlockFeed` hands the rounds one block of transitions at a time, however large the log is. Between
rounds, the values of a fixed probe of rows say whether to stop. They come scaled, so that rule does
not depend on the reward's units. `fit_on_log` puts these together.
"""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from jaxtyping import Array, Float

from nextbest.data.layout import LEARNED, WEIGHT
from nextbest.errors import TrainingError
from nextbest.files import Scratch
from nextbest.learners.dataset import Dataset
from nextbest.learners.learner import Fitted, Task
from nextbest.learners.problem import Block, Transitions
from nextbest.policy.run_folder import opened_checkpoint, save_checkpoint
from nextbest.progress import advance
from nextbest.rl.gradient import (
    GradientLearner,
    Schedule,
    State,
    Stats,
    first_state,
    named,
    restored,
    run_updates,
)
from nextbest.rl.priorities import Prioritised, Tree, sum_tree

ALIGNMENT = 64  # bytes


class Loaded(NamedTuple):
    block: Block  # on the device, and padded so that the loop compiles once
    size: int


class BlockFeed:
    """Encodes the log once. One block stays in memory; several wait on disk, and take turns."""

    def __init__(self, data: Dataset, steps: int, seed: int) -> None:
        self._seed, self._scratch = seed, Scratch()
        self._shards: list[Block | Path] = []
        self.sizes: list[int] = []
        self._states, self._items = 0, None
        weight = data.log.parts.select(_mean_weight()).to_numpy().mean() or 1
        for block in data.blocks(steps):
            advance("Encoding", sum(self.sizes), data.log.size.transitions)
            order = np.random.default_rng([seed, len(self.sizes)]).permutation(block.size)
            if self._items is None:
                self._items = jax.device_put(block.items)  # the same in every block
            block = data.problem.scaled(block).select(order)._replace(items=None)
            block.steps["weight"] = block.steps["weight"] / weight
            block = jax.tree.map(_single_precision, block)
            self._layout = jax.tree.structure(block)
            self.sizes.append(block.size)
            self._states = max(self._states, len(block.states["state"]))
            whole = block.size == data.log.size.transitions
            self._shards.append(block if whole else self._stored(block))
        self._loader = ThreadPoolExecutor(1)
        self._loading: dict[int, Future[Loaded]] = {}

    def shard_at(self, turn: int) -> int:
        """Each pass visits every shard once, in an order that a resumed run repeats."""
        epoch, place = divmod(turn, len(self.sizes))
        return int(np.random.default_rng([self._seed, epoch]).permutation(len(self.sizes))[place])

    def at(self, turn: int) -> Loaded:
        """The block for this turn. The next one loads meanwhile."""
        now, then = self.shard_at(turn), self.shard_at(turn + 1)
        self._loading = {
            shard: self._loading.get(shard) or self._loader.submit(self.load, shard)
            for shard in dict.fromkeys((now, then))
        }
        return self._loading[now].result()

    def load(self, shard: int) -> Loaded:
        block = self._shards[shard]
        if isinstance(block, Path):
            leaves = [np.load(path, mmap_mode="r") for path in sorted(block.iterdir())]
            block = jax.tree.unflatten(self._layout, leaves)
        assert isinstance(block, Block)
        padded = jax.tree.map(lambda rows: _padded(rows, _rounded_up(self._states)), block)
        on_device = jax.device_put(padded, may_alias=True)
        return Loaded(on_device._replace(items=self._items), block.size)

    def _stored(self, block: Block) -> Path:
        folder = self._scratch.file()
        folder.mkdir()
        for index, leaf in enumerate(jax.tree.leaves(block)):
            np.save(folder / f"{index:03}.npy", leaf)
        return folder


def _mean_weight() -> pl.Expr:
    return pl.col(WEIGHT).filter(LEARNED).mean().fill_null(1)


def _single_precision(rows: np.ndarray) -> np.ndarray:
    return rows.astype(
        {"f": np.float32, "i": np.int32}.get(rows.dtype.kind, rows.dtype), copy=False
    )


def _rounded_up(rows: int) -> int:
    """To one of few sizes, so that logs of about one size share a compiled loop."""
    unit = max(1024, 1 << max(rows.bit_length() - 2, 0))
    return -(-rows // unit) * unit


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    """Aligned as JAX needs it to take the array without a further copy."""
    size = length * rows[:1].nbytes
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    padded = memory[start : start + size].view(rows.dtype).reshape(length, *rows.shape[1:])
    padded[: len(rows)] = rows
    return padded


SCORED_ROWS = 1024  # at a time; a block is padded to a multiple of this


def schedule_round(
    learner: GradientLearner, rows: range, updates: range, total: float, earliest: int, seed: int
) -> Schedule:
    """A function of the seed and the place in the run, so that a resumed run repeats it.

    Random numbers that NumPy draws cost nothing to compile.
    """
    random = np.random.default_rng([seed, updates.start])
    passes, rest = divmod(len(updates) * learner.batch_size, len(rows))
    # Without replacement, which halves the noise on a small log.
    whole = random.permuted(np.arange(passes * len(rows)).reshape(-1, len(rows)), axis=1)
    picks = rows.start + np.append(whole % len(rows), random.choice(len(rows), rest, replace=False))
    done = np.array(updates)
    return Schedule(
        picks.reshape(len(updates), -1).astype(np.int32),
        np.minimum(1, (1 - done / total) / max(learner.decay, 1e-9)).astype(np.float32),
        np.minimum(1, done / earliest).astype(np.float32),
        random.integers(2**32, size=(len(updates), 2), dtype=np.uint32),
    )


@partial(jax.jit, static_argnames="learner")
def run_round(
    learner: GradientLearner, state: State, tree: Tree | None, block: Block, schedule: Schedule
) -> tuple[State, Tree | None, Float[Array, ""]]:
    """The schedule's updates, and their mean loss."""
    keys = jax.random.wrap_key_data(schedule.key, impl="threefry2x32")
    state, tree, stats = run_updates(learner, state, tree, block.take, schedule._replace(key=keys))
    return state, tree, stats.loss.mean()


def _stats(learner: GradientLearner, state: State, batch: Transitions) -> Stats:
    """The compiler drops the unused step."""
    return learner.update(state, batch, jnp.zeros(()), jax.random.key(0))[1]


@partial(jax.jit, static_argnames="learner")
def measure(learner: GradientLearner, state: State, batch: Transitions) -> tuple[Array, Array]:
    """The mean value and the loss."""
    stats = _stats(learner, state, batch)
    return stats.value, stats.loss


@partial(jax.jit, static_argnames="learner")
def priority_tree(
    learner: GradientLearner, state: State, block: Block, start: int, stop: int
) -> Tree:
    """The priorities that a range of the block's rows have now. Other rows are never drawn."""
    assert isinstance(learner, Prioritised)
    rows = jnp.arange(block.size)
    priority = jax.lax.map(
        lambda picks: _stats(learner, state, block.take(picks)).priority,
        rows.reshape(-1, SCORED_ROWS),
    )
    masses = jnp.where((start <= rows) & (rows < stop), learner.mass(priority.ravel()), 0)
    return sum_tree(masses)


ROUND = 250  # updates between looks at the probe
FEWEST_UPDATES, MOST_UPDATES = 1_500, 100_000
LONGEST_HORIZON = 200  # steps that a run waits for before it looks at the drift
DRIFT = 0.02  # of the spread of returns, or of the lift over the log if that is larger
GAIN = 0.002  # of the loss
# Earlier than so many passes over the log, a growing loss may only mean that values are arriving.
MANY_PASSES = 100
WORSENED, LEAST_WORSE = 1.3, 0.05  # times the lowest loss, and beyond that; chance moves it less


@dataclass(frozen=True)
class Progress:
    """With the learner's state, all that a run needs to go on exactly."""

    done: int = 0
    total: int | None = None  # unknown until the run has converged
    stopped: str = ""
    values: list[float] = field(default_factory=list)  # on the probe, after each round
    losses: list[float] = field(default_factory=list)

    def after(self, updates: int, value: float, loss: float) -> "Progress":
        values, losses = [*self.values, value], [*self.losses, loss]
        return replace(self, done=self.done + updates, values=values, losses=losses)


def fewest_updates(learner: GradientLearner, probe: Transitions, gamma: float, rows: int) -> int:
    """Until then a flat curve proves nothing: rows are unseen, or rewards still on their way."""
    one_pass = rows / learner.batch_size
    # The probe's discounts span n steps, as does each refresh of the targets.
    ending = 1 / max(1 - float(np.mean(probe.discount)), 1e-9)
    longest = min(float(np.quantile(probe.step, 0.99)) + 1, 1 / max(1 - gamma, 1e-9))
    horizon = min(max(ending, longest / learner.n_step), LONGEST_HORIZON)
    return round(max(FEWEST_UPDATES, horizon * learner.lag, one_pass, min(3 * one_pass, 20_000)))


def converged(values: Sequence[float], losses: Sequence[float], slack: float = 0.0) -> bool:
    """Whether the mean value has settled and the loss has stopped falling, on rows held back.

    The last two stretches of the run are compared. They grow with it, so a slow drift counts.
    """
    span = max(2, len(values) // 6)

    def stretches(history: Sequence[float]) -> tuple[float, float]:
        return float(np.mean(history[-2 * span : -span])), float(np.mean(history[-span:]))

    (value_before, value), (loss_before, loss) = stretches(values), stretches(losses)
    settled = abs(value - value_before) < DRIFT * max(1, abs(value))
    return settled and loss_before - loss < GAIN * abs(loss) + 1e-5 + slack


def overfits(losses: Sequence[float], passes: float) -> bool:
    """Whether a log has been seen so often that errors grow, as they feed on their own maxima."""
    return passes >= MANY_PASSES and min(losses[-2:]) > WORSENED * min(losses) + LEAST_WORSE


def reviewed(
    progress: Progress, fewest: int, decay: float, late: bool, slack: float = 0.0, passes: float = 0
) -> Progress:
    """Once there is a reason to stop, a run has only the decay of its learning rate left."""
    done = progress.done
    if progress.total is not None:
        return progress
    if done >= fewest and converged(progress.values, progress.losses, slack):
        reason = f"Converged after {done:,} updates: values settled and the loss stopped falling."
    elif done >= fewest and overfits(progress.losses, passes):
        reason = (
            f"Stopped after {done:,} updates, as errors had begun to grow. The log is small for a "
            "network, so its scores may be too high."
        )
    elif done >= max(MOST_UPDATES, 2 * fewest):
        reason = f"Stopped at the limit of {done:,} updates, before values had settled."
    elif late:
        reason = f"Ran out of time after {done:,} updates, before values had settled."
    else:
        return progress
    cooling = math.ceil(done * decay / max(1 - decay, 0.25) / ROUND) * ROUND
    return replace(progress, total=done + cooling, stopped=reason)


def runaway(reward: np.ndarray, gamma: float) -> float:
    """A mean value that is far beyond anything these scaled rewards could add up to."""
    return 100 + 10 * float(np.abs(reward).max()) / max(1 - gamma, 1e-3)


PROBE_ROWS = 4096
CHECKPOINT_SECONDS = 5.0


class Checkpoint(NamedTuple):
    """A run between two rounds."""

    state: State
    tree: Tree | None  # priorities, for the block whose turn it is
    progress: Progress


def fit_on_log(asked: GradientLearner, task: Task) -> Fitted:
    problem, workspace = task.data.problem, task.workspace
    rows = task.data.log.size.transitions
    learner = asked.suited_to(problem).suited_to_log(rows, problem.one_step)
    feed = BlockFeed(task.data, learner.n_step, task.seed)
    point, path, saved = _start(learner, task, feed), workspace.checkpoint(), -math.inf
    device, settings = jax.devices()[0].device_kind, learner.model_dump(mode="json")
    workspace.record("start", device=device, settings=settings, updates=point.progress.done)

    def save() -> None:
        if path:
            save_checkpoint(path, named((point.state, point.tree)), asdict(point.progress))

    rounds = _rounds(learner, task, feed, point)
    try:
        while (progress := point.progress).done != progress.total:
            advance(f"Training {learner.name} on {device}", progress.done, progress.total)
            point = next(rounds)
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                save()
                saved = time.monotonic()
    finally:
        save()
    fitted = learner.export(point.state, problem)
    details = {"updates": progress.done, "device": device, **fitted.details}
    return replace(fitted, learner=asked, stopped=progress.stopped, details=details)


def _start(learner: GradientLearner, task: Task, feed: BlockFeed) -> Checkpoint:
    state, tree = first_state(learner, task.data.problem, task.seed), None
    if isinstance(learner, Prioritised) and learner.priorities:
        tree = priority_tree(learner, state, feed.at(0).block, 0, 0)  # the first round fills it
    if (path := task.workspace.checkpoint()) and path.exists():
        with opened_checkpoint(path) as (arrays, note):
            state, tree = restored(arrays, (state, tree))
            return Checkpoint(state, tree, Progress(**note))
    if not learner.updates:
        return Checkpoint(state, tree, Progress())
    reason = f"Made the {learner.updates:,} updates that the settings ask for."
    return Checkpoint(state, tree, Progress(total=learner.updates, stopped=reason))


def _rounds(
    learner: GradientLearner, task: Task, feed: BlockFeed, point: Checkpoint
) -> Iterator[Checkpoint]:
    """The point after each round that did not diverge."""
    problem, (state, tree, progress) = task.data.problem, point
    first, size = jax.device_get(feed.load(0))
    held_back = min(PROBE_ROWS, size // 10) if size >= 500 else 0
    probe = first.take(np.arange(PROBE_ROWS) % (held_back or size))
    fewest = fewest_updates(learner, probe, problem.gamma, sum(feed.sizes))
    limit, probe = runaway(first.steps["reward"], problem.gamma), jax.device_put(probe)
    earliest = max(1, round(learner.updates * (1 - learner.decay))) if learner.updates else fewest
    turn_length = ROUND * max(1, max(feed.sizes) // (ROUND * learner.batch_size))
    del first
    while True:
        done, total = progress.done, progress.total or math.inf
        block, size = feed.at(turn := done // turn_length)
        # The probe's rows are learned from too, once they have told when to stop.
        holding = progress.total is None and feed.shard_at(turn) == 0
        rows = range(held_back * holding, size)
        updates = range(done, int(min(done + ROUND, total)))
        if tree is not None and done % turn_length == 0:
            tree = priority_tree(learner, state, block, rows.start, rows.stop)
        schedule = schedule_round(learner, rows, updates, total, earliest, task.seed)
        state, tree, loss = run_round(learner, state, tree, block, schedule)
        value, probe_loss = map(float, measure(learner, state, probe))
        if not (abs(value) < limit and _finite((state, loss, probe_loss))):
            raise TrainingError(
                f"Training diverged between updates {done:,} and {updates.stop:,}; the last good "
                "checkpoint is kept. Lower learning_rate or --gamma, or raise conservative, and "
                "train with --overwrite."
            )
        progress = progress.after(len(updates), value, probe_loss)
        late = time.monotonic() > task.deadline
        passes = progress.done * learner.batch_size / sum(feed.sizes)
        progress = reviewed(progress, fewest, learner.decay, late, learner.loss_slack, passes)
        value = problem.offset + problem.scale * value
        task.workspace.record(
            "update", updates=progress.done, loss=float(loss), probe_loss=probe_loss, value=value
        )
        yield Checkpoint(state, tree, progress)


def _finite(arrays: object) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.device_get(jax.tree.leaves(arrays)))
