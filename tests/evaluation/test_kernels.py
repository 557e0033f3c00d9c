import numpy as np
import pytest

from nextbest.evaluation.kinds import kernels


def test_the_tilt_at_the_middle_is_the_fourth_order_kernel():
    points = np.array([[0.0], [1.0]])
    assert kernels.tilt(np.zeros(1), points, np.array([True])).tolist() == [9 / 4, -3 / 2]


@pytest.mark.parametrize("target", [(0, 0), (1, -1), (0.3, 1.4)])
def test_the_tilt_recovers_any_quadratic_at_the_target(target):
    def quadratic(x, y):
        return 2 + x - 3 * y + 5 * x**2 - y**2 + 4 * x * y

    nodes, weights = np.polynomial.legendre.leggauss(4)
    points = np.stack(np.meshgrid(nodes, nodes), axis=-1)
    tilt = kernels.tilt(np.array(target), points, np.array([True, True]))
    mean = np.sum(np.outer(weights, weights) / 4 * tilt * quadratic(points[..., 0], points[..., 1]))
    assert mean == pytest.approx(quadratic(*target))


def test_an_amount_that_cannot_vary_tilts_nothing():
    assert kernels.tilt(np.zeros(1), np.zeros(1), np.array([False])) == 1


def test_scattered_points_take_one_stratum_each():
    points = kernels.scattered(50, 4, 2, np.random.default_rng(0))
    assert (np.sort(np.floor(2 * (points + 1)), axis=1) == np.arange(4)[:, None]).all()
