"""MushroomRL's LSPI on the samples in a file. It runs in the peer's environment."""

import json
import sys
import time

import numpy as np
from mushroom_rl.algorithms.value import LSPI
from mushroom_rl.core import MDPInfo
from mushroom_rl.features import Features
from mushroom_rl.features.basis import GaussianRBF, PolynomialBasis
from mushroom_rl.features.tiles import Tiles
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils.spaces import Box, Discrete


def features_for(task, given):
    if task == "chain":
        return Features(basis_list=PolynomialBasis.generate(4, 1))
    if task == "pendulum":
        bumps = [GaussianRBF(centre, np.full(2, 2.0)) for centre in given["centres"]]
        return Features(basis_list=[PolynomialBasis(), *bumps])
    corners = zip(given["lows"], given["highs"], strict=True)
    grids = [Tiles(np.array(corner).T.tolist(), given["counts"].tolist()) for corner in corners]
    return Features(tilings=grids)


def fitted(task, given):
    features, actions = features_for(task, given), int(given["action"].max()) + 1
    ended = given["discount"] == 0
    columns = given["state"], given["action"][:, None], given["reward"], given["next_state"]
    dataset = list(zip(*columns, ended, ended, strict=True))
    space = Box(-np.inf, np.inf, given["state"].shape[1:])
    info = MDPInfo(space, Discrete(actions), given["discount"].max(), np.inf)
    shapes = {"input_shape": (features.size,), "output_shape": (actions,), "n_actions": actions}
    agent = LSPI(info, EpsGreedy(0.0), shapes, features=features)
    started, cpu = time.perf_counter(), time.process_time()
    agent.fit(dataset)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    values = agent.approximator.predict(features(given["state"][:500]))
    return {"seconds": seconds, "cpu": cpu, "choices": values.argmax(axis=1).tolist()}


if __name__ == "__main__":
    tasks = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    print(json.dumps({task: fitted(task, dict(np.load(path))) for task, path in tasks.items()}))
