"""Runs in d3rlpy's environment: fits its learners on prepared arrays, and saves their layers."""

import sys

import d3rlpy
import numpy as np
import structlog
import torch

SETTINGS = {"batch_size": 128, "learning_rate": 3e-4, "target_update_interval": 100}


def layers(module):
    linear = (part for part in module.modules() if isinstance(part, torch.nn.Linear))
    return [each.detach().numpy() for part in linear for each in (part.weight, part.bias)]


def main(path, updates, seed):
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    torch.set_num_threads(1)
    arrays = dict(np.load(path))
    gamma, actions = float(arrays.pop("gamma")), int(arrays.pop("action_size"))
    dataset = d3rlpy.dataset.MDPDataset(
        **arrays, action_space=d3rlpy.ActionSpace.DISCRETE, action_size=actions
    )
    settings = SETTINGS | {"gamma": gamma}
    configs = {
        "DoubleDQN": d3rlpy.algos.DoubleDQNConfig(**settings),
        "BCQ": d3rlpy.algos.DiscreteBCQConfig(**settings),
        "CQL": d3rlpy.algos.DiscreteCQLConfig(**settings, alpha=0.1),
    }
    for name, config in configs.items():
        d3rlpy.seed(int(seed))
        learner = config.create(device="cpu:0")
        learner.build_with_dataset(dataset)
        for _ in range(int(updates)):
            learner.update(dataset.sample_transition_batch(config.batch_size))
        np.savez(f"{path}.{name}.npz", *layers(learner.impl.q_function[0]))
        if name == "BCQ":
            np.savez(f"{path}.imitator.npz", *layers(learner.impl.modules.imitator))


if __name__ == "__main__":
    main(*sys.argv[1:])
