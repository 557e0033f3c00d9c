"""Double DQN's updates a second, and one decision's time, beside d3rlpy. Both get one core.

Rates count CPU time. A decision's time is the median by the wall clock.

python -m benchmarks.training_speed [--updates 1000]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import measure, peer, print_table

FEATURES, ACTIONS, ROWS, EPISODE = 32, 8, 100_000, 20
GOALS = {(64, 64): 20, (256, 32): 8, (256, 256): 5}  # by the layers' width and the batch's size
CALLS = 2000


def seconds(work, argument, clock=time.perf_counter):
    started = clock()
    work(argument)
    return clock() - started


def one_call(decide, row):
    return float(np.median([seconds(decide, row) for _ in range(CALLS)]))


def ours(table, width, batch, updates):
    """The whole logged loop, timed by its progress: batches, updates, the probe and checks."""
    import polars as pl

    import nextbest
    from nextbest.learners.dqn import DQN
    from nextbest.progress import listening
    from nextbest.training.dataset import prepare
    from nextbest.training.fit import to_policy
    from nextbest.training.logged import fit_on_log
    from nextbest.training.stopping import ROUND
    from nextbest.training.task import Task

    states = pl.from_numpy(table["states"])
    frame = states.with_columns(action=table["actions"], reward=table["rewards"], end=table["ends"])
    data = prepare(nextbest.read_log(frame, action="action", reward="reward", terminal="end"), 0.99)
    plain = {"dueling": False, "lasso": 0, "loss": "huber"}  # as d3rlpy's is
    learner = DQN(hidden=(width, width), batch_size=batch, updates=updates + 2 * ROUND, **plain)
    marks = []
    with listening(lambda phase, *_: "Training" in phase and marks.append(time.process_time())):
        fitted = fit_on_log(learner, Task(data))
    first, *rounds = np.diff(marks)
    return {
        "rate": ROUND / np.mean(rounds),
        "compile": first - np.mean(rounds),
        "decide": one_call(to_policy(fitted, data).decide, states.row(0, named=True)),
    }


def theirs(table, width, batch, updates):
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    data = d3rlpy.dataset.MDPDataset(*(table[n] for n in ("states", "actions", "rewards", "ends")))
    learner = d3rlpy.algos.DoubleDQNConfig(
        encoder_factory=d3rlpy.models.VectorEncoderFactory([width, width]),
        batch_size=batch,
        learning_rate=1e-3,
        target_update_interval=100,
    ).create()

    def fit(steps):
        silent = d3rlpy.logging.NoopAdapterFactory()
        learner.fit(data, steps, steps, logger_adapter=silent, show_progress=False)

    fit(20)  # to warm up
    return {
        "rate": updates / seconds(fit, updates, time.process_time),
        "decide": one_call(learner.predict, table["states"][:1]),
    }


def compare(updates):
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            path := Path(folder, "table.npz"),
            states=random.normal(size=(ROWS, FEATURES)).astype(np.float32),
            actions=random.integers(ACTIONS, size=ROWS),
            rewards=random.normal(size=ROWS),
            ends=np.arange(ROWS) % EPISODE == EPISODE - 1,
        )
        script = "-m", "benchmarks.training_speed", "--updates", updates, "--table", path, "--side"
        mine = measure(*script, "ours", cores=1).result
        other = measure(*script, "theirs", python=peer("d3rlpy"), cores=1).result
    rates, decisions = [], {}
    for ((width, batch), goal), we, they in zip(GOALS.items(), mine, other, strict=True):
        network, ratio = f"{width}x{width}", we["rate"] / they["rate"]
        figures = f"{we['rate']:,.0f}", f"{they['rate']:,.0f}", f"{ratio:.1f}"
        rates.append([network, batch, *figures, goal, f"{we['compile']:.1f}"])
        times = we["decide"], they["decide"]
        decisions[network] = *(f"{1e6 * each:.0f}" for each in times), f"{np.divide(*times):.2f}"
    print_table(
        ["network", "batch", "updates a second", "d3rlpy", "times", "goal", "compile, s"], rates
    )
    print()
    print_table(
        ["network", "decide on a raw row, µs", "d3rlpy on an array, µs", "share"],
        [[network, *figures] for network, figures in decisions.items()],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1000, help="timed, for each network")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--table", help=argparse.SUPPRESS)
    given = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if given.side:
        side, table = {"ours": ours, "theirs": theirs}[given.side], dict(np.load(given.table))
        print(json.dumps([side(table, *shape, given.updates) for shape in GOALS]))
    else:
        compare(given.updates)
