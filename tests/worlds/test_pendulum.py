import numpy as np
import polars as pl
from scipy.integrate import solve_ivp

from nextbest.worlds import pendulum


def test_a_step_follows_the_equations_of_a_cart_and_pole(monkeypatch):
    def change(_, state):
        angle, speed = state
        cart = (50 + 2 * 0.5 * speed**2 * np.sin(angle)) / 10
        inertia = 0.5 * (4 / 3 - 2 * np.cos(angle) ** 2 / 10)
        return speed, (9.8 * np.sin(angle) - np.cos(angle) * cart) / inertia

    monkeypatch.setattr(pendulum, "NOISE", 0)
    expected = solve_ivp(change, (0, 0.1), [0.4, -1.5], rtol=1e-9).y[:, -1]
    found = pendulum.pushed(np.array([0.4, -1.5]), 2, np.random.default_rng(0))
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_each_logged_trial_ends_with_its_one_fall():
    trials = (
        pendulum.simulate(50)
        .group_by("trial")
        .agg(
            total=pl.col("reward").sum(),
            last=pl.col("reward").last(),
            most=pl.col("angle").abs().max(),
        )
    )
    assert trials["total"].to_list() == trials["last"].to_list() == [-1] * 50
    assert trials["most"].max() <= np.pi / 2
