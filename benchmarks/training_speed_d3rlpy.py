"""d3rlpy's side of training_speed.py, which runs in d3rlpy's own environment."""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch


def fastest(work, calls, repeats=5):
    """Seconds of CPU for one call, in the best of a few stretches."""
    stretches = []
    for _ in range(repeats):
        started = time.process_time()
        for _ in range(calls):
            work()
        stretches.append((time.process_time() - started) / calls)
    return min(stretches)


def time_one(dataset, width, batch, calls):
    learner = d3rlpy.algos.DoubleDQNConfig(
        encoder_factory=d3rlpy.models.VectorEncoderFactory([width, width]),
        batch_size=batch,
        learning_rate=1e-3,
        target_update_interval=100,
    ).create()
    learner.build_with_dataset(dataset)
    row = dataset.episodes[0].observations[:1]
    return {
        "update": fastest(lambda: learner.update(dataset.sample_transition_batch(batch)), calls),
        "decide": fastest(lambda: learner.predict(row), 5 * calls),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    table, shapes, calls = np.load(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3])
    dataset = d3rlpy.dataset.MDPDataset(
        table["states"], table["actions"], table["rewards"], table["terminals"]
    )
    print(json.dumps([time_one(dataset, width, batch, calls) for width, batch in shapes]))
