import jax
import numpy as np
import optax
import pytest

from nextbest.networks.optimiser import Adam
from tests.hasty import jit


def test_adam_agrees_with_optax_when_it_clips_and_slows():
    adam = Adam(learning_rate=0.2, betas=(0.7, 0.9), max_gradient_norm=3)
    peer = optax.chain(optax.clip_by_global_norm(3), optax.adam(0.1, 0.7, 0.9))
    random = np.random.default_rng(0)
    ours = theirs = {"weight": np.ones((2, 3), np.float32), "bias": np.zeros(3, np.float32)}
    moments, state = adam.moments(ours), peer.init(theirs)
    descend, update = jit(adam.descend), jit(peer.update)
    for size in (0, 0.1, 50, 1, 0.01):
        slopes = {name: size * random.normal(size=array.shape) for name, array in ours.items()}
        ours, moments = descend(ours, slopes, moments, 0.5)
        steps, state = update(slopes, state)
        theirs = jax.tree.map(np.add, theirs, steps)
    for name in ours:
        assert np.asarray(ours[name]) == pytest.approx(theirs[name], abs=1e-5)
