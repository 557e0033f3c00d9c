"""What runs in the peers' environments: untuned learners on arrays.

Each function imports its own library, as no environment has them all.
"""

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
