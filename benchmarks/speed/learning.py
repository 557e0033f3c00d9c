"""The rates of learners. With --peers, each is set beside a peer's in the same job."""

import json
import os
import re
import time
from functools import partial
from pathlib import Path

import numpy as np

import nextbest
from benchmarks.jobs import Case
from benchmarks.peer_models import Live, median_seconds
from benchmarks.processes import Worker, clocked, environment
from benchmarks.worlds import ROLES, control, frame
from nextbest import lspi
from nextbest.worlds.chain import Chain

FEATURES, ACTIONS, ROWS, EPISODE = 32, 8, 100_000, 20  # of the log that networks learn from


def updates(width, batch, job, folder):
    """Double DQN for `size` updates on one core, and then one decision on a raw row."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # which the workers inherit
    random = np.random.default_rng(0)
    table = (
        random.standard_normal((ROWS, FEATURES), np.float32),
        random.integers(ACTIONS, size=ROWS),
        random.normal(size=ROWS),
        np.arange(ROWS) % EPISODE == EPISODE - 1,
    )
    with Worker(one_thread=True) as own:
        rate, seconds = own.call(f"{__name__}:time_dqn", table, width, batch, job.size, folder)
    found = {"updates a second": rate, "µs for a decision": 1e6 * seconds}
    if job.peers:
        with Worker(environment("d3rlpy"), one_thread=True) as peer:
            theirs = peer.call("benchmarks.peer_models:time_d3rlpy", table, width, batch, job.size)
        found |= {"times d3rlpy's rate": rate / theirs[0], "d3rlpy's µs": 1e6 * theirs[1]}
    return found


def time_dqn(table, width, batch, count, folder):
    """The run's own records give the rate, from after it has compiled."""
    states, action, reward, end = table
    rows = frame(states).with_columns(action=action, reward=reward, end=end)
    plain = {"dueling": False, "lasso": 0, "loss": "huber"}  # as d3rlpy's is
    learner = {"name": "dqn", "hidden": [width] * 2, "batch_size": batch, "updates": count + 500}
    log = nextbest.read_log(rows, terminal="end", **ROLES)
    policy = nextbest.train(log, folder, learner=learner | plain, holdout=0).policy
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    _, first, *_, last = (each for each in records if each["event"] == "update")
    rate = (last["updates"] - first["updates"]) / (last["seconds"] - first["seconds"])
    return rate, median_seconds(partial(policy.decide, frame(states[:1]).row(0, named=True)))


def live(settings, job, folder):
    """`size` steps are timed."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # as the command does
    learner = {"name": settings.learner, "hidden": [settings.width] * 2}
    learner |= {"batch_size": settings.batch, "learning_rate": 3e-4, "n_step": 1}
    if settings.learner == "dqn":
        learner |= {"double": False, "dueling": False, "loss": "huber"}
    else:
        learner |= {"critics": 2, "delay": 1, "tau": 0.005}

    def learn(env, steps):
        loop = {"warmup": settings.warmup, "train_every": settings.every}
        loop |= {"updates_per_step": 1 / settings.every}
        loop |= {"evaluate_every": steps, "evaluate_episodes": 1}
        exploring = {"start": 1, "end": 0.05, "steps": steps // 10}
        nextbest.online(env, folder, learner=learner, live=loop, exploration=exploring, steps=steps)

    found = {"steps a second": (rate := settings.steps_a_second(learn, job.size))}
    for library in ("stable_baselines3", "sbx") if job.peers else ():
        with Worker(environment("sb3")) as peer:
            theirs = peer.call("benchmarks.peer_models:time_baselines", library, settings, job.size)
        found[f"times {library}"] = rate / theirs
    return found


def lspi_fits(job, _):
    """MushroomRL adds a next state's features even after an ending, so its pendulum differs."""
    tiles, found = lspi.Tiles([0, 0], [1, 1], count=8, tilings=4), {}
    lows = -tiles.shifts / tiles.scale
    shapes = {"lows": lows, "highs": lows + 8 / tiles.scale, "counts": tiles.counts}
    shapes["centres"] = control.PENDULUM_BASIS.centres
    for name, samples, basis in [
        ("chain", control.chain_samples(Chain(), 5000, 0), control.CHAIN_BASIS),
        ("pendulum", control.pendulum_samples(1000, 0), control.PENDULUM_BASIS),
        ("tiles", control.square_samples(10_000, 2), tiles),
    ]:
        fit = partial(lspi.fit, samples, basis, int(samples.action.max()) + 1)
        found[f"{name}: seconds"] = seconds = median_seconds(fit, 5)
        if not job.peers:
            continue
        given = {key: value for key, value in vars(samples).items() if value is not None}
        if name == "chain":  # the peer's polynomial does not scale its input
            given |= {key: (given[key][:, None] - 10.5) / 9.5 for key in ("state", "next_state")}
        given = {key: np.asarray(value).tolist() for key, value in (given | shapes).items()}
        with Worker(environment("mushroom")) as peer:
            theirs, choices = peer.call("benchmarks.peer_models:time_mushroom", name, given)
        found[f"{name}: times as fast as MushroomRL"] = theirs / seconds
        found[f"{name}: share of like choices"] = np.mean(fit().act(samples.state[:500]) == choices)
    return found


def lspi_large(job, _):
    """Summing LSPI's system over `size` samples of 100,000 features."""
    found = {}
    for workers in (1, 2):
        with Worker() as own:
            seconds = own.call(f"{__name__}:time_sums", job.size, workers)
            status = Path(f"/proc/{own.process.pid}/status").read_text()
        peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
        found |= {f"{workers} at work: seconds": seconds, f"{workers} at work: peak MB": peak}
    return found | {"speed-up": found["1 at work: seconds"] / found["2 at work: seconds"]}


def time_sums(count, workers, actions=5):
    """For the policy that steps along whichever side of the square is shorter."""
    from nextbest.learners.lspi.batch import split, summed
    from nextbest.learners.lspi.samples import worker_pool

    basis = lspi.Tiles([0, 0], [1, 1], count=50, tilings=8)
    states = np.random.default_rng(1).random((100_000, 2))
    weights = (basis(states).T @ np.eye(actions)[states.argmin(axis=1)]).T
    parts = split(control.square_samples(count, actions), basis, actions)
    with worker_pool(None, workers) as pool:
        return clocked(lambda: summed(parts(), pool, weights), time.perf_counter)[1]


CASES = {
    **{
        f"updates/{width}x{width}-{batch}": Case(partial(updates, width, batch), 1000)
        for width, batch in [(64, 64), (256, 32), (256, 256)]
    },
    # The first two are Stable-Baselines3's defaults.
    "live/dqn": Case(partial(live, Live("dqn", "CartPole-v1", 64, 32, 4)), 4000),
    "live/sac-256": Case(partial(live, Live("sac", "Pendulum-v1", 256, 256, 1)), 200),
    "live/sac-64": Case(partial(live, Live("sac", "Pendulum-v1", 64, 128, 1)), 400),
    "lspi/fits": Case(lspi_fits),
    "lspi/large": Case(lspi_large, 5_000_000),
}
