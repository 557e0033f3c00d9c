"""A learner of your own: fitted Q iteration, with a LightGBM model for each action.

Run this file, or pass --learner own_learner:FittedQ to nextbest train from this folder.
"""

import tempfile

import lightgbm
import numpy as np

import nextbest
from nextbest.worlds import lending


class FittedQ:
    def __init__(self, rounds=3):
        self.rounds = rounds  # a setting under [learner]

    def fit(self, data):
        target, settings = data.reward, {"num_leaves": 4, "verbosity": -1}
        for _ in range(self.rounds):
            taken = (data.action == action for action in range(len(data.actions)))
            tables = (lightgbm.Dataset(data.state[rows], target[rows]) for rows in taken)
            models = [lightgbm.train(settings, table, 40) for table in tables]
            following = np.column_stack([model.predict(data.next_state) for model in models])
            best = np.where(data.next_available, following, -np.inf).max(axis=1)
            target = data.reward + data.discount * best
        return models


if __name__ == "__main__":
    log = nextbest.read_log(lending.simulate(5000), **lending.COLUMNS)
    with tempfile.TemporaryDirectory() as folder:
        print(nextbest.train(log, folder, learner=FittedQ()).evaluation.reason)
