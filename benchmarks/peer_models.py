"""What runs in the peers' environments: untuned learners on arrays, and timings.

Each function imports its own library, as no environment has them all.
"""

import time
import warnings
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from benchmarks.processes import clocked

SMALL_TREES = {"n_estimators": 60, "num_leaves": 12, "min_child_samples": 40, "verbosity": -1}
_kept = {}


class Arrays(NamedTuple):
    x: np.ndarray
    action: np.ndarray  # its place among the labels, or an amount
    reward: np.ndarray
    last: np.ndarray  # whether the row ends its episode; if not, the next row follows it
    available: np.ndarray  # [row, action]
    gamma: float
    amounts: np.ndarray | None  # to choose among, where the action is a number

    @property
    def actions(self):
        return self.available.shape[1]


def fit(name, log):
    """Gives the CPU seconds, and keeps the model for `scores`."""
    warnings.simplefilter("ignore")
    for library in IMPORTS[PEERS[name][0]]:
        import_module(library)
    _kept["scores"], seconds = clocked(lambda: PEERS[name][1](log))
    return seconds


def scores(x):
    """[row, action]"""
    return _kept["scores"](x)


def econml(name, log):
    """These learn each action's effect over the first."""
    from econml import dml, dr, metalearners
    from lightgbm import LGBMClassifier, LGBMRegressor

    outcome = LGBMRegressor(**SMALL_TREES)
    treatment = LGBMClassifier(**SMALL_TREES | {"n_estimators": 25})
    both = {"model_y": outcome, "model_t": treatment, "discrete_treatment": True, "random_state": 0}
    robust = {"model_regression": outcome, "model_propensity": treatment, "model_final": outcome}
    model = {
        "x-learner": lambda: metalearners.XLearner(models=outcome, propensity_model=treatment),
        "causal-forest": lambda: dml.CausalForestDML(**both),
        "linear-dml": lambda: dml.LinearDML(**both),
        "dr-learner": lambda: dr.DRLearner(**robust, random_state=0),
    }[name]()
    model.fit(log.reward, log.action, X=log.x, inference=None)
    return lambda x: np.pad(model.const_marginal_effect(x).reshape(len(x), -1), ((0, 0), (1, 0)))


def lightgbm(log):
    """One model of the reward, from the features and the action."""
    from lightgbm import LGBMRegressor

    options = np.eye(log.actions) if log.amounts is None else log.amounts[:, None]
    taken = options[log.action] if log.amounts is None else log.action[:, None]
    model = LGBMRegressor(verbosity=-1).fit(np.hstack([log.x, taken]), log.reward)
    return lambda x: np.column_stack(
        [model.predict(np.hstack([x, np.tile(each, (len(x), 1))])) for each in options]
    )


def extra_trees(log, target=None, trees=100, leaf=1):
    """A forest for each action (Geurts, Ernst and Wehenkel, 2006)."""
    from sklearn.ensemble import ExtraTreesRegressor

    target = log.reward if target is None else target
    forests = [
        ExtraTreesRegressor(trees, min_samples_leaf=leaf, random_state=0).fit(
            log.x[own], target[own]
        )
        for own in log.action == np.arange(log.actions)[:, None]
    ]
    return lambda x: np.column_stack([forest.predict(x) for forest in forests])


def fitted_q(log, most_rounds=30):
    """Fitted Q iteration with extra trees (Ernst, Geurts and Wehenkel, 2005)."""
    target, longest = log.reward, np.diff(np.flatnonzero(log.last), prepend=-1).max()
    states, state = np.unique(log.x, axis=0, return_inverse=True)
    for _ in range(min(longest, most_rounds)):
        model = extra_trees(log, target, trees=20, leaf=5)
        value = np.where(log.available, model(states)[state], -np.inf).max(axis=1)
        target = log.reward + log.gamma * ~log.last * np.roll(value, -1)
    return model


def d3rlpy(name, log, updates=6000):
    import d3rlpy
    import torch

    settings = {"batch_size": 128, "learning_rate": 3e-4, "target_update_interval": 100}
    config = {
        "double-dqn": d3rlpy.algos.DoubleDQNConfig,
        "bcq": d3rlpy.algos.DiscreteBCQConfig,
        "cql": partial(d3rlpy.algos.DiscreteCQLConfig, alpha=0.1),
    }[name](gamma=log.gamma, **settings)
    reward = log.reward / np.abs(log.reward).max()
    discrete = {"action_space": d3rlpy.ActionSpace.DISCRETE, "action_size": log.actions}
    data = d3rlpy.dataset.MDPDataset(log.x, log.action, reward, log.last, **discrete)
    d3rlpy.seed(0)
    learner = config.create(device="cpu:0")
    learner.build_with_dataset(data)
    for _ in range(updates):
        learner.update(data.sample_transition_batch(config.batch_size))

    @torch.no_grad()
    def scored(x):
        values = learner.impl.q_function[0](torch.as_tensor(x)).q_value.numpy()
        if name != "bcq":
            return values
        logits = learner.impl.modules.imitator(torch.as_tensor(x)).logits.numpy()
        unlikely = logits - logits.max(axis=1, keepdims=True) <= np.log(config.action_flexibility)
        return values - 100 * unlikely

    return scored


# Each peer's environment, and what makes its scores from a log.
PEERS = {
    **{
        name: ("econml", partial(econml, name))
        for name in ("x-learner", "causal-forest", "linear-dml", "dr-learner")
    },
    "lightgbm": ("econml", lightgbm),
    "extra-trees": ("econml", extra_trees),
    "fitted-q": ("econml", fitted_q),
    **{name: ("d3rlpy", partial(d3rlpy, name)) for name in ("double-dqn", "bcq", "cql")},
}
IMPORTS = {
    "econml": ("econml.dml", "econml.dr", "econml.metalearners", "lightgbm"),
    "d3rlpy": ("d3rlpy",),
}


def digits():
    from sklearn.datasets import load_digits

    return [each.tolist() for each in load_digits(return_X_y=True)]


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
