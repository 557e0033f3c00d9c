from concurrent.futures import Executor
from datetime import date, timedelta
from pickle import dumps, loads

import numpy as np
import polars as pl
import pytest

from benchmarks.worlds.control import balanced, pushes_of
from nextbest import InputError, memory, read_log
from nextbest.learners import dataset
from nextbest.learners.learner import Task, to_policy
from nextbest.parallel import INLINE
from nextbest.rl.lspi.learner import LSPI
from nextbest.worlds import chain, lending, pendulum

ROLES = {"action": "action", "reward": "reward"}


def learn(rows, columns=ROLES, gamma=0.9, executor=INLINE, **settings):
    data = dataset.prepare(read_log(pl.DataFrame(rows), **columns), gamma, executor)
    fitted = LSPI(**settings).fit(Task(data))
    return to_policy(fitted, data), fitted.details


def scores(policy, **row):
    return policy.decide(row).scores


@pytest.mark.parametrize("noise", [{}, {"x": np.random.default_rng(0).normal(size=2000)}])
def test_a_rare_large_reward_counts_by_its_mean(noise):
    rows = {"action": ["risky", "safe"] * 1000, "reward": ([100, 6] + [0, 6] * 9) * 100, **noise}
    found = scores(learn(rows)[0], x=0.3)
    assert found == pytest.approx({"risky": 10, "safe": 6}, abs=0.5)


@pytest.mark.parametrize("basis", ["auto", "polynomial", "radial", "tiles"])
def test_a_state_that_pays_for_ever_is_worth_ten(basis):
    rows = {"piece": np.arange(60) // 3, "x": np.arange(60.0), "action": "wait", "reward": 1}
    policy, _ = learn(rows, ROLES | {"episode": "piece", "truncated": "all"}, basis=basis)
    assert scores(policy, x=5) == pytest.approx({"wait": 10})


def test_labels_count_jointly_and_the_untried_comes_last():
    rows = {
        "a": list("xxyyxxy"),
        "b": list("pqpqpqp"),
        "action": ["go"] * 4 + ["stay"] * 3,
        "reward": [-1, -5, -5, -1, -2, -3, -4],
    }
    policy, details = learn(rows)
    assert scores(policy, a="x", b="q") == pytest.approx({"go": -5, "stay": -3})
    assert scores(policy, a="y", b="q")["stay"] < -100
    assert scores(policy, a="new", b="q") == pytest.approx({"go": -3, "stay": -3})
    assert details["weights"]["a = y, b = q"] == {"go": -1}


def test_a_target_does_not_lean_on_an_action_untried_in_the_next_state():
    rows = {"id": [1, 1, 2], "at": list("aba"), "action": [0, 0, 1], "reward": [0, -10, 50]}
    policy, _ = learn(rows, ROLES | {"episode": "id"})
    assert scores(policy, at="a") == pytest.approx({0: -9, 1: 50})


def test_many_labels_and_gamma_one_are_exact():
    steps = np.tile(np.arange(100), 2)
    rows = {"id": np.arange(200) // 100, "at": [f"s{n}" for n in steps], "action": 0, "reward": 1}
    policy, _ = learn(rows, ROLES | {"episode": "id"}, gamma=1)
    assert [scores(policy, at=f"s{n}")[0] for n in (0, 99)] == pytest.approx([100, 1])


def counted_values(rows, gamma):
    """Value iteration on the chain's log."""
    rows = rows.with_columns(then=pl.col("position").shift(-1).over("walk")).drop_nulls()
    position, move, reward, then = rows["position", "move", "reward", "then"].to_numpy().T
    pair, values = (2 * position + move - 2).astype(int), np.zeros((20, 2))
    for _ in range(250):
        target = reward + gamma * values.max(axis=1)[then.astype(int) - 1]
        values = (np.bincount(pair, target) / np.bincount(pair)).reshape(20, 2)
    return values


class Pickling(Executor):
    """Like a cluster, shares nothing with the caller."""

    tasks = 0

    def submit(self, *task):
        self.tasks += 1
        return INLINE.submit(*loads(dumps(task)))


@pytest.mark.parametrize("large", [False, True])
def test_the_chain_is_exact_in_memory_and_in_blocks_on_a_cluster(large, monkeypatch):
    rows, executor = chain.simulate(100), Pickling() if large else INLINE
    if large:
        monkeypatch.setattr(memory, "BLOCK", 1)
    policy, details = learn(rows, chain.COLUMNS, executor=executor)
    found = [list(scores(policy, position=n).values()) for n in range(1, 21)]
    np.testing.assert_allclose(found, counted_values(rows, 0.9), rtol=1e-5)
    assert list(details["weights"]) == [f"position = {n}" for n in range(1, 21)]
    assert not large or executor.tasks > 10


@pytest.mark.parametrize("basis", ["polynomial", "radial", "tiles"])
def test_each_basis_learns_the_chain(basis):
    policy, details = learn(chain.simulate(200), chain.COLUMNS, basis=basis, degree=4)
    assert [policy.decide({"position": n}).action for n in (2, 6, 15, 19)] == [0, 0, 1, 1]
    assert scores(policy, position=1)[0] == pytest.approx(9.02, abs=0.6)
    assert details["basis"] == basis


def test_the_default_finds_a_bend_a_product_and_a_label_among_noise():
    random = np.random.default_rng(0)
    x, y, noise = random.normal(size=(3, 4000))
    shop, action = random.integers(100, size=4000), random.integers(2, size=4000)
    reward = action * (np.abs(x) - 1 + x * y + 2 * (shop % 2)) + random.normal(0, 0.3, 4000)
    rows = {"x": x, "y": y, "noise": noise, "shop": shop, "action": action, "reward": reward}
    policy, details = learn(rows, ROLES | {"categorical": "shop"})
    for row, expected in [((1, 1, 0), 1), ((1, -1, 0), -1), ((0, 0, 2), -1), ((0, 0, 7), 1)]:
        found = scores(policy, **dict(zip(("x", "y", "shop"), row, strict=True)), noise=0)
        assert found == pytest.approx({0: 0, 1: expected}, abs=0.5)
    assert details["weights"]["x * y"]["1"] == pytest.approx(1, abs=0.2)


def test_dates_that_repeat_still_say_something_of_later_ones():
    days = [date(2025, 3, 3) + timedelta(n // 20) for n in range(560)]  # from a Monday
    policy, _ = learn({"day": days, "action": 0, "reward": [day.weekday() == 0 for day in days]})
    found = [scores(policy, day=date(2025, 4, day))[0] for day in (7, 8)]
    assert found == pytest.approx([1, 0], abs=0.05)


def test_the_defaults_gain_on_lending_and_repeat_exactly():
    rows = lending.simulate(2000)
    first, second = (learn(rows, lending.COLUMNS, 0.99, workers=n)[0] for n in (1, 2))
    assert first.model == second.model
    assert lending.gain(lending.rule_of(first)) > 0.85


def test_the_defaults_balance_the_pendulum():
    policy, _ = learn(pendulum.simulate(700), pendulum.COLUMNS, 0.99)
    assert balanced(pushes_of(policy), trials=10, steps=300).mean() >= 250


def test_rmax_on_a_log():
    rows = {"id": 1, "at": ["a", "b"], "action": ["x", "x"], "reward": 0.5, "open": "x|y"}
    columns = ROLES | {"episode": "id", "available": "open"}
    policy, _ = learn(rows, columns, rmax=1, visits=1)
    assert scores(policy, at="a") == pytest.approx({"x": 9.5, "y": 10})
    with pytest.raises(InputError, match=r"Set rmax to at least 0\.5"):
        learn(rows, columns, rmax=0.1)
    with pytest.raises(InputError, match="gamma of 1"):
        learn(rows, columns, gamma=1, rmax=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"basis": "tiles", "resolution": 10_000}, "8,000,000,000,000 features would take"),
        ({"basis": "one-hot"}, "needs states that repeat"),
        ({"basis": "tiles", "damping": 0}, "Raise damping"),
    ],
)
def test_settings_that_cannot_work_are_explained(settings, message, capfd):
    x, y, z = np.random.default_rng(0).random((3, 2000))
    with pytest.raises(InputError, match=message):
        learn({"x": x, "y": y, "z": z, "action": 0, "reward": x}, **settings)
    assert capfd.readouterr() == ("", "")
