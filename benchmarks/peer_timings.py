"""Timings that run in the peers' environments. Each function imports its own library."""

import time
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from benchmarks.peer_models import econml
from benchmarks.processes import clocked


def median_seconds(call, times=2000):
    return float(np.median([clocked(call, time.perf_counter)[1] for _ in range(times)]))


def time_econml(log):
    """The seconds of each fit: the forest with its defaults, and both as `econml` has them."""
    from econml.dml import CausalForestDML

    def default():
        CausalForestDML(discrete_treatment=True, random_state=0).fit(
            log.reward, log.action, X=log.x
        )

    fits = {name: partial(econml, name, log) for name in ("x-learner", "causal-forest")}
    fits["x-learner"]()  # for the imports
    fits["the default causal-forest"] = default
    return {name: clocked(each, time.perf_counter)[1] for name, each in fits.items()}


def time_d3rlpy(table, width, batch, updates):
    """Double DQN's updates a second, and the seconds of one decision."""
    import d3rlpy

    data = d3rlpy.dataset.MDPDataset(*table)
    learner = d3rlpy.algos.DoubleDQNConfig(
        encoder_factory=d3rlpy.models.VectorEncoderFactory([width, width]),
        batch_size=batch,
        learning_rate=1e-3,
        target_update_interval=100,
    ).create()

    def train(steps):
        silent = d3rlpy.logging.NoopAdapterFactory()
        learner.fit(data, steps, steps, logger_adapter=silent, show_progress=False)

    train(20)  # to warm up
    seconds = clocked(lambda: train(updates), time.perf_counter)[1]
    return updates / seconds, median_seconds(lambda: learner.predict(table[0][:1]))


class Live(NamedTuple):
    """Settings of live learning that every library is given."""

    learner: str
    env: str
    width: int  # of both hidden layers
    batch: int
    every: int  # steps for each update
    warmup: int = 100
    untimed: int = 150  # steps, which leave out compiling

    def steps_a_second(self, learn, timed):
        """The environment holds the clock. `learn` takes it, and a number of steps."""
        import gymnasium

        times = []

        class Clocked(gymnasium.Wrapper):
            def step(self, action):
                times.append(time.perf_counter())
                return self.env.step(action)

        learn(Clocked(gymnasium.make(self.env)), self.untimed + timed + 1)
        return timed / (times[self.untimed + timed] - times[self.untimed])


def time_baselines(library, live, timed):
    """Steps a second of Stable-Baselines3 or SBX."""
    agent = getattr(import_module(library), live.learner.upper())
    settings = {"learning_rate": 3e-4, "learning_starts": live.warmup, "batch_size": live.batch}
    settings |= {"train_freq": live.every, "gradient_steps": 1, "seed": 0}
    settings |= {"policy_kwargs": {"net_arch": [live.width] * 2}}
    return live.steps_a_second(lambda env, n: agent("MlpPolicy", env, **settings).learn(n), timed)


def time_mushroom(task, given):
    """The seconds of MushroomRL's LSPI, and its choices in the first 500 states."""
    from mushroom_rl.algorithms.value import LSPI
    from mushroom_rl.core import MDPInfo
    from mushroom_rl.features import Features
    from mushroom_rl.features.basis import GaussianRBF, PolynomialBasis
    from mushroom_rl.features.tiles import Tiles
    from mushroom_rl.policy import EpsGreedy
    from mushroom_rl.utils.spaces import Box, Discrete

    # They come as lists, since the two environments' NumPy may differ.
    given = {name: np.array(each) for name, each in given.items()}
    if task == "chain":
        features = Features(basis_list=PolynomialBasis.generate(4, 1))
    elif task == "pendulum":
        bumps = [GaussianRBF(centre, np.full(2, 2.0)) for centre in given["centres"]]
        features = Features(basis_list=[PolynomialBasis(), *bumps])
    else:
        corners = zip(given["lows"], given["highs"], strict=True)
        grids = [Tiles(np.array(each).T.tolist(), given["counts"].tolist()) for each in corners]
        features = Features(tilings=grids)
    actions, ended = int(given["action"].max()) + 1, given["discount"] == 0
    columns = given["state"], given["action"][:, None], given["reward"], given["next_state"]
    dataset = list(zip(*columns, ended, ended, strict=True))
    space = Box(-np.inf, np.inf, given["state"].shape[1:])
    info = MDPInfo(space, Discrete(actions), given["discount"].max(), np.inf)
    shapes = {"input_shape": (features.size,), "output_shape": (actions,), "n_actions": actions}
    agent = LSPI(info, EpsGreedy(0.0), shapes, features=features)
    seconds = clocked(lambda: agent.fit(dataset), time.perf_counter)[1]
    values = agent.approximator.predict(features(given["state"][:500]))
    return seconds, values.argmax(axis=1).tolist()
