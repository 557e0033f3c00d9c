"""The loop that trains a gradient learner on a log, in compiled rounds of many updates."""

import math
import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nextbest.errors import TrainingError
from nextbest.learners.gradient import GradientLearner, State
from nextbest.learners.learner import Fitted
from nextbest.learners.transitions import Block, Transitions
from nextbest.progress import advance
from nextbest.training.checkpoints import load_checkpoint, save_checkpoint
from nextbest.training.feed import Feed
from nextbest.training.stopping import MOST_UPDATES, converged
from nextbest.training.task import Task

ROUND = 250  # updates
PROBE_ROWS = 4096
CHECKPOINT_SECONDS = 5.0
RUNAWAY = 1e6  # scaled values are near 1


@dataclass(frozen=True)
class Progress:
    """With the learner's state, all that a run needs to go on exactly."""

    done: int = 0
    total: int | None = None  # unknown until the run has converged
    stopped: str = ""
    values: list[float] = field(default_factory=list)  # on the probe, after each round
    losses: list[float] = field(default_factory=list)


@partial(jax.jit, static_argnames=("learner", "length"))
def run_round(
    learner: GradientLearner,
    state: State,
    block: Block,
    rows: tuple[int, int],
    seed: int,
    done: int,
    total: float,
    length: int = ROUND,
) -> tuple[State, Float[Array, ""]]:
    """`length` updates on batches drawn from a range of the block's rows, and their mean loss."""
    draws, noise = jax.random.split(jax.random.fold_in(jax.random.key(seed), done))
    picks = jax.random.randint(draws, (length, learner.batch_size), *rows)
    left = 1 - (done + jnp.arange(length)) / total
    paces = jnp.minimum(1, left / max(learner.decay, 1e-9))

    def step(state: State, inputs: Any) -> tuple[State, Float[Array, ""]]:
        picked, pace, key = inputs
        state, stats = learner.update(state, block.take(picked), pace, key)
        return state, stats.loss

    state, losses = jax.lax.scan(step, state, (picks, paces, jax.random.split(noise, length)))
    return state, losses.mean()


@partial(jax.jit, static_argnames="learner")
def measure(learner: GradientLearner, state: State, batch: Transitions) -> tuple[Array, Array]:
    """The mean value and the loss. The compiler drops the unused step."""
    _, stats = learner.update(state, batch, jnp.zeros(()), jax.random.key(0))
    return stats.value, stats.loss


def fit_on_log(learner: GradientLearner, task: Task) -> Fitted:
    problem, workspace, seed = task.data.problem, task.workspace, task.seed
    asked, learner = (
        learner,
        learner.suited_to(problem).suited_to_log(task.data.log.size.transitions),
    )
    feed = Feed(task.data, learner.n_step, seed)
    probe, held_back = _probe(feed)
    rounds_a_turn = max(1, max(feed.sizes) // (ROUND * learner.batch_size))
    state = jax.jit(partial(learner.init, problem))(jax.random.key(seed))
    progress = Progress()
    if learner.updates:
        reason = f"Made the {learner.updates:,} updates that the settings ask for."
        progress = Progress(total=learner.updates, stopped=reason)
    if (path := workspace.checkpoint()) and path.exists():
        state, note = load_checkpoint(path, state)
        progress = Progress(**note)
    device = jax.devices()[0].device_kind
    settings = learner.model_dump(mode="json")
    workspace.record("start", device=device, settings=settings, updates=progress.done)

    good, saved = (state, progress), -math.inf
    try:
        while progress.done != progress.total:
            advance(f"Training {learner.name} on {device}", progress.done, progress.total)
            turn = progress.done // ROUND // rounds_a_turn
            block, size = feed.at(turn)
            # The probe's rows are learned from too, once they have told when to stop.
            first = held_back if progress.total is None and feed.shard_at(turn) == 0 else 0
            total = progress.total or math.inf
            length = int(min(ROUND, total - progress.done))
            state, loss = run_round(
                learner, state, block, (first, size), seed, progress.done, float(total), length
            )
            value, probe_loss = map(float, measure(learner, state, probe))
            if not (abs(value) < RUNAWAY and math.isfinite(probe_loss + float(loss))):
                raise TrainingError(
                    f"Training diverged between updates {progress.done:,} and "
                    f"{progress.done + length:,}; the last good checkpoint is kept. Lower "
                    "learning_rate or --gamma, or raise conservative, and train with --overwrite."
                )
            progress = _after_round(progress, length, value, probe_loss, learner.decay, task)
            good = state, progress
            workspace.record(
                "update",
                updates=progress.done,
                loss=float(loss),
                probe_loss=probe_loss,
                value=problem.offset + problem.scale * value,
            )
            if path and time.monotonic() - saved > CHECKPOINT_SECONDS:
                save_checkpoint(path, state, asdict(progress))
                saved = time.monotonic()
    finally:
        if path:
            save_checkpoint(path, good[0], asdict(good[1]))
    fitted = learner.export(state, problem)
    details = {"updates": progress.done, "device": device, **fitted.details}
    return replace(fitted, learner=asked, stopped=progress.stopped, details=details)


def _probe(feed: Feed) -> tuple[Transitions, int]:
    """Rows to watch convergence on, and how many of them training holds back."""
    block, size = jax.device_get(feed.load(0))
    held_back = min(PROBE_ROWS, size // 10) if size >= 500 else 0
    picks = np.arange(PROBE_ROWS) % (held_back or size)
    return jax.device_put(block.take(picks)), held_back


def _after_round(
    progress: Progress, length: int, value: float, loss: float, decay: float, task: Task
) -> Progress:
    done, values, losses = (
        progress.done + length,
        [*progress.values, value],
        [*progress.losses, loss],
    )
    progress = replace(progress, done=done, values=values, losses=losses)
    if progress.total is not None:
        return progress
    if converged(values, losses):
        reason = f"Converged after {done:,} updates: values settled and the loss stopped falling."
    elif done >= MOST_UPDATES:
        reason = f"Stopped at the limit of {done:,} updates, before values had settled."
    elif time.monotonic() > task.deadline:
        reason = f"Ran out of time after {done:,} updates, before values had settled."
    else:
        return progress
    cooling = math.ceil(done * decay / max(1 - decay, 0.25) / ROUND) * ROUND
    return replace(progress, total=done + cooling, stopped=reason)
