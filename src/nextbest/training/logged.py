"""The loop that trains a gradient learner on a log, in compiled rounds of many updates."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import NamedTuple

import jax
import numpy as np

from nextbest.errors import TrainingError
from nextbest.maths.sum_tree import Tree
from nextbest.progress import advance
from nextbest.runs.checkpoints import opened_checkpoint, save_checkpoint
from nextbest.training.feed import BlockFeed
from nextbest.training.gradient import GradientLearner, State
from nextbest.training.learner import Fitted
from nextbest.training.priorities import Prioritised
from nextbest.training.rounds import measure, priority_tree, run_round, schedule_round
from nextbest.training.state import named, restored
from nextbest.training.stopping import ROUND, Progress, fewest_updates, reviewed, runaway
from nextbest.training.task import Task
from nextbest.training.updates import first_state

PROBE_ROWS = 4096
CHECKPOINT_SECONDS = 5.0


class Checkpoint(NamedTuple):
    """A run between two rounds."""

    state: State
    tree: Tree | None  # priorities, for the block whose turn it is
    progress: Progress


def fit_on_log(asked: GradientLearner, task: Task) -> Fitted:
    problem, workspace = task.data.problem, task.workspace
    learner = asked.suited_to(problem).suited_to_log(task.data.log.size.transitions)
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
    limit, probe = runaway(first.done["reward"], problem.gamma), jax.device_put(probe)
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
