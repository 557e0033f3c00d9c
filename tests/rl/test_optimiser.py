import numpy as np
import pytest

from nextbest.rl.optimiser import Adam
from tests.hasty import jit


def test_adam_clips_and_then_steps_at_its_share_of_the_rate():
    adam, weights = Adam(learning_rate=0.2, betas=(0.5, 0.5), max_gradient_norm=5), np.zeros(2)
    weights, moments = jit(adam.descend)(weights, np.array([30.0, 40]), adam.moments(weights), 0.5)
    assert np.asarray(weights) == pytest.approx([-0.1, -0.1])
    # Clipped to (3, 4), and now (0, 4): the means are (1, 4), and those of the squares (3, 16).
    weights, _ = jit(adam.descend)(weights, np.array([0.0, 4]), moments, 1.0)
    assert np.asarray(weights) == pytest.approx([-0.1 - 0.2 / 3**0.5, -0.3])
