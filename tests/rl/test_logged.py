"""The loop that learns from a log. Most tests share one compiled round."""

import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from pytest import approx  # noqa: PT013

import nextbest
from nextbest.errors import TrainingError
from nextbest.learners.auto import parse_learner
from nextbest.learners.dataset import Dataset, prepare
from nextbest.learners.learner import Task, to_policy
from nextbest.policy.run_folder import Workspace, read_metrics
from nextbest.progress import listening
from nextbest.rl import logged
from nextbest.rl.dqn import DQN
from nextbest.rl.logged import Progress, converged, reviewed, schedule_round

SMALL = {"name": "dqn", "hidden": [16], "batch_size": 32, "learning_rate": 0.003, "lasso": 0}


def data_of(table, gamma=0.9, **roles):
    log = nextbest.read_log(pl.DataFrame(table), action="action", reward="reward", **roles)
    return prepare(log, gamma)


def fitted(data, folder=None, **settings):
    learner = parse_learner(SMALL | settings)
    return logged.fit_on_log(learner, Task(data, workspace=Workspace(folder)))


def scores(data, state, **settings):
    return to_policy(fitted(data, **settings), data).decide({"state": state}).scores


def switch(pay=1.0, base=0.0):
    """The action is the next state, and state 1 pays. The log rarely goes there, and never ends."""
    action = (np.random.default_rng(0).random(800) < 0.2).astype(int)
    state = np.roll(action, 1)
    table = {"id": np.arange(800) // 20, "state": state, "action": action}
    return data_of(table | {"reward": base + pay * state}, episode="id", truncated="all")


def gamble(prize, every, sure, rows=2000):
    turn = np.arange(rows)
    reward = np.where(turn % 2, sure, prize * (turn // 2 % every == 0))
    return data_of({"state": turn * 0, "action": turn % 2, "reward": reward})


def test_one_state_that_pays_for_ever_is_worth_ten():
    assert scores(switch(pay=0, base=1), 0) == approx({0: 10, 1: 10}, abs=0.02)


def test_the_scale_of_rewards_changes_neither_the_values_nor_when_training_stops():
    updates = set()
    for pay, base in [(2.0**-20, 0), (2.0**30, -(2.0**33))]:
        result = fitted(data := switch(pay, base))
        found = to_policy(result, data).decide({"state": 0}).scores
        assert [(q - 10 * base) / pay for q in found.values()] == approx([8.1, 9], abs=0.1)
        assert result.stopped.startswith("Converged")
        updates.add(result.details["updates"])
    assert len(updates) == 1


def test_a_rare_reward_travels_down_a_long_chain():
    lengths = [*np.repeat(np.arange(1, 26), 2), 26]  # only the last episode never gives up
    table = pl.DataFrame(
        [
            (number, state, int(state < length - 1), 0.0 if state < length - 1 else 0.1)
            for number, length in enumerate(lengths)
            for state in range(min(length, 25))
        ],
        ["id", "state", "action", "reward"],
        orient="row",
    )
    table[-1, "reward"] = 1
    found = scores(data_of(table, 0.99, episode="id", categorical="state"), 0)
    assert found == approx({0: 0.1, 1: 0.99**24}, abs=0.05)


def test_a_tiny_exact_log_is_fitted_exactly_despite_the_lasso():
    data = data_of({"state": [0, 0, 1, 1], "action": [0, 1, 0, 1], "reward": [1, 0, 0, 5]})
    assert scores(data, 0, lasso=None) == approx({0: 1, 1: 0}, abs=0.05)


def test_on_a_noisy_log_useless_columns_drop_out_and_one_of_many_labels_stays():
    random = np.random.default_rng(0)
    noise = {f"noise {number}": random.normal(size=8000) for number in range(10)}
    state, action = random.integers(100, size=(2, 8000)) % [[100], [2]]
    reward = (state % 2 == action) + random.normal(size=8000)
    table = pl.DataFrame({"state": state, "action": action, "reward": reward, **noise})
    data = data_of(table, categorical="state")
    policy = to_policy(logged.fit_on_log(DQN(), Task(data)), data)
    values = policy.scores(policy.typed(table))
    assert np.abs(values - np.eye(2)[state % 2]).mean() < 0.2
    assert values[state == 0].std(axis=0).max() < 0.02


def test_c51_stops_once_its_values_have_settled():
    result = fitted(data := switch(), name="c51")
    assert result.details["updates"] <= 3000
    assert to_policy(result, data).decide({"state": 0}).action == 1


def test_columns_that_change_nothing_drop_out():
    random = np.random.default_rng(0)
    noise = {f"noise {number}": random.normal(size=2000) for number in range(10)}
    action = np.arange(2000) % 2
    table = pl.DataFrame({"action": action, "reward": action + random.normal(size=2000), **noise})
    policy = to_policy(fitted(data := data_of(table), lasso=None), data)
    # A straight line through these columns would vary by the root of 10 / 1000.
    assert policy.scores(policy.typed(table)).std(axis=0).max() < 0.05


def test_priorities_leave_a_rare_reward_at_its_mean():
    assert scores(gamble(100, 10, 6), 0, priorities=True) == approx({0: 10, 1: 6}, abs=1)


def test_a_cautious_policy_passes_over_a_gamble_whose_quantiles_are_smoothed_in_its_units():
    settings = {"name": "qr-dqn", "quantiles": 2, "threshold": 1, "worst_share": 0.5}
    result = fitted(data := gamble(10, 2, 3), updates=3000, **settings)
    decision = to_policy(result, data).decide({"state": 0})
    quantiles = approx([1 / 3, 29 / 3], abs=0.1)
    assert decision.distributions[0] == {"returns": quantiles, "chances": [0.5, 0.5]}
    assert (decision.action, decision.scores) == (1, approx({0: 1 / 3, 1: 3}, abs=0.1))


@pytest.mark.parametrize(("priorities", "shards"), [(False, 1), (True, 1), (True, 3)])
def test_a_run_goes_on_exactly_after_a_kill_and_after_ctrl_c(
    priorities, shards, tmp_path, monkeypatch
):
    def interrupt(phase, done, total):
        if done == 750 and phase.startswith("Training"):
            shutil.copytree(tmp_path / "stopped", tmp_path / "killed")
            raise KeyboardInterrupt

    data, settings = gamble(100, 10, 6) if priorities else switch(), {"priorities": priorities}
    if shards > 1:
        data = gamble(100, 10, 6, rows=1800 * shards)
        monkeypatch.setattr(Dataset, "block_rows", 1800)
    (tmp_path / "stopped").mkdir()
    with listening(interrupt), pytest.raises(KeyboardInterrupt):
        fitted(data, tmp_path / "stopped", **settings)
    results = [fitted(data, at, **settings) for at in (None, *sorted(tmp_path.iterdir()))]
    assert len({to_policy(result, data).id for result in results}) == 1
    starts = [line for line in read_metrics(tmp_path / "stopped") if line["event"] == "start"]
    assert [line["updates"] for line in starts] == [0, 750]


def test_divergence_stops_with_a_message_and_keeps_the_last_good_checkpoint(tmp_path):
    data = switch()
    growing = replace(data, problem=replace(data.problem, gamma=2.0))  # each target doubles
    with pytest.raises(TrainingError, match=r"diverged between updates [1-9]") as stop:
        fitted(growing, tmp_path)
    with np.load(tmp_path / "checkpoints/model.npz") as stored:
        done = json.loads(stored["note.json"].item())["done"]
        assert all(np.isfinite(stored[name]).all() for name in stored if name != "note.json")
    assert f"updates {done:,} and" in str(stop.value)


def test_a_round_draws_its_rows_evenly_and_slows_over_the_last_share():
    schedule = schedule_round(DQN(batch_size=5), range(10, 17), range(70, 100), 100, 140, seed=0)
    assert set(np.bincount(schedule.picks.ravel())[10:]) == {21, 22}
    assert schedule.picks.min() == 10
    assert schedule.rate_factor[[0, 5, 20, 29]] == approx([1, 1, 0.4, 0.04])
    assert schedule.annealed[0] == 0.5


def test_a_slow_drift_or_a_falling_loss_is_not_convergence():
    flat, slope = np.ones(60), np.linspace(0, 0.5, 60)
    assert converged(flat, flat)
    assert not converged(slope, flat)
    assert not converged(flat, 1 - slope)


@pytest.mark.parametrize(
    ("done", "late", "total", "reason"),
    [(3000, False, None, ""), (3000, True, 4000, "Ran out"), (120_000, False, 160_000, "Stopped")],
)
def test_a_run_that_does_not_settle_says_why_it_stopped(done, late, total, reason):
    progress = Progress(done, values=[0, 1, 2, 3], losses=[1] * 4)
    progress = reviewed(progress, fewest=1500, decay=0.25, late=late)
    assert progress.total == total
    assert progress.stopped.startswith(reason)


@pytest.mark.parametrize(
    ("losses", "passes", "stops"),
    [([1, 1, 2, 3], 150, True), ([1, 1, 2, 3], 20, False), ([1, 1, 1, 3], 150, False)],
)
def test_a_loss_that_grows_after_many_passes_stops_a_run(losses, passes, stops):
    progress = Progress(done=1500, values=[1, 2, 3, 4], losses=losses)
    found = reviewed(progress, fewest=1500, decay=0.25, late=False, passes=passes)
    assert ("errors had begun to grow" in found.stopped) == stops
