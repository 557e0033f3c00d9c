"""Steps a second of live DQN and SAC, beside Stable-Baselines3 and SBX at the same settings.

The environment holds the clock, which starts once learning is under way. So the figures leave out
imports, compiling and evaluation episodes. Memory is each library's peak over all the cases.
"""

import argparse
import json
import sys
import time
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import NamedTuple

import gymnasium

WARMUP, UNTIMED = 100, 150


class Case(NamedTuple):
    learner: str
    env: str
    width: int  # of both hidden layers
    batch: int
    every: int  # steps for each update
    steps: int  # that are timed


# The first two are Stable-Baselines3's defaults.
CASES = [
    Case("dqn", "CartPole-v1", 64, 32, 4, 4000),
    Case("sac", "Pendulum-v1", 256, 256, 1, 200),
    Case("sac", "Pendulum-v1", 64, 128, 1, 400),
]
LIBRARIES = {"nextbest": "nextbest", "stable_baselines3": "Stable-Baselines3", "sbx": "SBX"}


class Clocked(gymnasium.Wrapper):
    def __init__(self, env, clock):
        super().__init__(env)
        self.clock, self.times = clock, []

    def step(self, action):
        self.times.append(self.clock())
        return self.env.step(action)


def run_nextbest(case, env, steps):
    import jax

    import nextbest

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # as the command does
    learner = {"name": case.learner, "hidden": [case.width] * 2, "batch_size": case.batch}
    learner |= {"learning_rate": 3e-4, "n_step": 1}
    if case.learner == "dqn":
        learner |= {"double": False, "dueling": False, "loss": "huber"}
    else:
        learner |= {"critics": 2, "delay": 1, "tau": 0.005}
    live = {"warmup": WARMUP, "train_every": case.every, "updates_per_step": 1 / case.every}
    live |= {"evaluate_every": steps, "evaluate_episodes": 1}
    exploration = {"start": 1, "end": 0.05, "steps": steps // 10}
    with TemporaryDirectory() as out:
        nextbest.online(env, out, learner=learner, live=live, exploration=exploration, steps=steps)


def run_peer(library, case, env, steps):
    kind = getattr(import_module(library), case.learner.upper())
    kind(
        "MlpPolicy",
        env,
        learning_rate=3e-4,
        learning_starts=WARMUP,
        batch_size=case.batch,
        train_freq=case.every,
        gradient_steps=1,
        policy_kwargs={"net_arch": [case.width] * 2},
        seed=0,
    ).learn(steps)


def rates(library, scale, clock):
    for case in CASES:
        timed = max(1, round(case.steps * scale))
        env, steps = Clocked(gymnasium.make(case.env), clock), UNTIMED + timed + 1
        if library == "nextbest":
            run_nextbest(case, env, steps)
        else:
            run_peer(library, case, env, steps)
        yield timed / (env.times[UNTIMED + timed] - env.times[UNTIMED])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the number of timed steps")
    parser.add_argument("--cores", type=int, help="by default, all")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    parser.add_argument("--only", choices=LIBRARIES, help="print one library's rates as JSON")
    given = parser.parse_args()
    if given.only:
        print(json.dumps(list(rates(given.only, given.scale, getattr(time, given.clock)))))
        return

    from benchmarks.common import measure, peer, print_table

    found = []
    for library in LIBRARIES:
        python = sys.executable if library == "nextbest" else peer("sb3")
        flags = "--only", library, "--scale", given.scale, "--clock", given.clock
        found.append(
            measure("-m", "benchmarks.live_speed", *flags, python=python, cores=given.cores)
        )
    rows = [
        [
            f"{case.learner}, {case.width}x{case.width}, batch {case.batch}",
            *(f"{rate:,.0f}" for rate in (ours, *theirs)),
            *(f"{ours / rate:.1f}" for rate in theirs),
        ]
        for case, ours, *theirs in zip(CASES, *(each.result for each in found), strict=True)
    ]
    rows.append(["peak MB", *(f"{each.megabytes:,.0f}" for each in found), "", ""])
    print_table(["steps a second", *LIBRARIES.values(), "times SB3", "times SBX"], rows)


if __name__ == "__main__":
    main()
