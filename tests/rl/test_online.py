import json
from pathlib import Path

import numpy as np
import pytest

import nextbest
from nextbest import InputError
from nextbest.policy.run_folder import read_metrics
from nextbest.spec import to_toml
from tests.rl.live.toys import Corridor, Dial, Pension, Scripted
from tests.serving.runs import row_outputs

CORRIDOR = "tests.rl.live.toys:Corridor"
# Most tests share these, and so one compiled loop. The replay is small enough to turn over.
LEARNER = {
    "hidden": [16],
    "learning_rate": 0.01,
    "priorities": True,
    "target_every": 10,
    "n_step": 1,
}
LIVE = {"warmup": 20, "replay": 40, "train_every": 4, "updates_per_step": 2}
SHARED = {"learner": LEARNER, "live": LIVE, "gamma": 0.9}
FALLING = {"start": 1, "end": 0.1, "steps": 100}


def events(folder, kind):
    return [line for line in read_metrics(folder) if line["event"] == kind]


def stored(folder):
    with np.load(folder / "checkpoints/model.npz") as arrays:
        return {name: arrays[name].tolist() for name in arrays if name.startswith("['agent']")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return nextbest.online(Corridor, out, steps=100, exploration=FALLING, **SHARED)


@pytest.mark.parametrize("prize", [1e-4, 1e6])
def test_it_learns_true_values_at_any_scale_within_the_mask(tmp_path, prize):
    env = Corridor(prize)
    run = nextbest.online(env, tmp_path, steps=400, exploration={"end": 0.5}, **SHARED)
    assert run.mean_return == pytest.approx(prize)
    assert set(env.taken) == {5, 6}
    scores = nextbest.load(tmp_path).decide({"state": 2}, available=[5, 6]).scores
    assert scores == pytest.approx({5: 0.81 * prize, 6: 0.9 * prize}, rel=0.05)


def test_a_time_limit_is_no_ending_and_a_late_reward_sets_the_scale(tmp_path):
    run = nextbest.online(Pension(1e5, wait=30), tmp_path, steps=500, **SHARED)
    assert max(run.policy.decide({"state": 1}).scores.values()) == pytest.approx(1e6, rel=0.03)


def test_returns_that_outgrow_the_scale_widen_it(tmp_path):
    """With no warm-up, the first reward suggests returns of 4 at most. They reach 100."""
    live = LIVE | {"warmup": 0, "train_every": 30, "max_steps": 60, "evaluate_episodes": 1}
    nextbest.online(Scripted(), tmp_path, steps=3, live=live, learner=LEARNER)
    assert stored(tmp_path)["['agent']['scale']"][-1] == 4
    nextbest.online(Scripted(), tmp_path, steps=25, resume=True)
    assert stored(tmp_path)["['agent']['scale']"][-1] > 60


def test_a_random_choice_can_be_held(tmp_path):
    exploration = {"end": 1, "hold": 5}
    nextbest.online(env := Corridor(), tmp_path, steps=100, exploration=exploration, **SHARED)
    held = np.reshape(env.taken[20:100], (-1, 5))
    assert (held == held[:, :1]).all()
    assert set(held[:, 0]) == {5, 6}


def test_a_run_resumed_in_a_new_process_is_the_unbroken_one(
    unbroken, command, installed, tmp_path, monkeypatch
):
    (tmp_path / "run.toml").write_text(to_toml({**SHARED, "exploration": FALLING, "steps": 100}))
    monkeypatch.setenv("FAULT", "step 51")
    stopped = command("online", CORRIDOR, "--out", "run", "--config", "run.toml", status=2)
    assert "step 51: step() raised RuntimeError: the belt snapped" in stopped.stderr
    assert nextbest.load(tmp_path / "run").decide({"state": 1}).action in (5, 6, 7)

    monkeypatch.delenv("FAULT")
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parents[2]}", prepend=":")
    printed = installed("online", CORRIDOR, "--out", "run", "--resume", "--json").stdout
    assert json.loads(printed)["returns"] == unbroken.returns
    reported = {line["steps"]: line["exploration"] for line in events(tmp_path / "run", "update")}
    assert reported[75] == pytest.approx(0.325)
    assert stored(tmp_path / "run") == stored(unbroken.folder)
    assert nextbest.load(tmp_path / "run").model == unbroken.policy.model


@pytest.mark.parametrize("step", [7, 33, 34, 35])
def test_a_nan_stops_the_run_wherever_in_an_episode(unbroken, tmp_path, monkeypatch, step):
    settings = {"steps": 100, "exploration": FALLING, **SHARED}
    monkeypatch.setenv("FAULT", f"nan {step}")
    with pytest.raises(InputError, match=rf"Corridor, step {step}: step\(\) gave the reward nan"):
        nextbest.online(Corridor, tmp_path, **settings)
    monkeypatch.delenv("FAULT")
    nextbest.online(Corridor, tmp_path, resume=True, **settings)
    assert stored(tmp_path) == stored(unbroken.folder)


def test_the_saved_config_reruns_it_and_a_run_can_be_made_longer(unbroken, tmp_path):
    (tmp_path / "evaluation.json").write_text('{"verdict": "better", "logged": null}')
    nextbest.online(Corridor, tmp_path, config=unbroken.folder / "config.toml", overwrite=True)
    assert stored(tmp_path) == stored(unbroken.folder)
    assert not (tmp_path / "evaluation.json").exists()

    assert nextbest.online(Corridor, tmp_path, steps=120, resume=True).steps == 120
    assert [line["steps"] for line in events(tmp_path, "update")] == list(range(21, 121))
    for changed, message in (({"seed": 1}, "seed = 0, not 1"), ({"steps": 50}, "has made 120")):
        with pytest.raises(InputError, match=message):
            nextbest.online(Corridor, tmp_path, resume=True, **changed)
    with pytest.raises(InputError, match="already holds a run"):
        nextbest.online(Corridor, tmp_path)


def test_the_best_policy_is_exported_rather_than_the_last(tmp_path):
    class Fading(Corridor):
        def step(self, action):
            room, reward, *rest = super().step(action)
            return room, reward - self.steps / 1000, *rest

    live = LIVE | {"evaluate_every": 50, "evaluate_episodes": 3}
    run = nextbest.online(Fading, tmp_path, steps=200, **SHARED | {"live": live})
    trials = events(tmp_path, "evaluation")
    assert [trial["episodes"] for trial in trials] == [3] * 4
    assert run.best_step == max(trials, key=lambda trial: trial["mean_return"])["steps"] < 200
    assert nextbest.load(tmp_path).id == run.policy.id


def test_amounts_are_in_the_environments_units(tmp_path):
    learner = {"name": "ddpg", "hidden": [16], "learning_rate": 0.01, "batch_size": 32}
    run = nextbest.online(Dial, tmp_path, learner=learner, steps=600, gamma=0)
    assert run.policy.decide({"x0": 0}).action == pytest.approx(25, abs=1)

    played = nextbest.rollout(tmp_path, Dial, explore=1, log=tmp_path / "log.csv")
    log = nextbest.read_log(tmp_path / "log.csv", **played.columns)
    assert (log.actions.low, log.actions.high) == ((10,), (30,))
    assert log.sample(10)["@propensity"].to_list() == pytest.approx([1 / 20] * 10)


def test_reinforce_learns_live_and_resumes(tmp_path, monkeypatch):
    learner = {"name": "reinforce", "hidden": [16], "learning_rate": 0.03}
    settings = {"learner": learner, "live": {"train_every": 8}, "steps": 500, "gamma": 0.5}
    policy = nextbest.online(env := Corridor(), tmp_path / "whole", **settings).policy
    assert set(env.taken) == {5, 6}
    assert [policy.decide({"state": room}, [5, 6]).action for room in (1, 2, 3)] == [6, 6, 6]
    assert row_outputs(policy, {"state": 2})["value"][0] == pytest.approx(0.5, abs=0.1)

    monkeypatch.setenv("FAULT", "step 203")
    with pytest.raises(InputError, match="step 203"):
        nextbest.online(Corridor, tmp_path / "broken", **settings)
    monkeypatch.delenv("FAULT")
    nextbest.online(Corridor, tmp_path / "broken", resume=True)
    assert stored(tmp_path / "broken") == stored(tmp_path / "whole")


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {"learner": "dqn"}, "Use ddpg, td3 or sac"),
        ("CartPole-v1", {"learner": "sac"}, "Use dqn, c51"),
        ("CartPole-v1", {"learner": "trees"}, "only from logs"),
        ("CartPole-v1", {"learner": "dqm"}, 'Did you mean "dqn"'),
        ("CartPole-v1", {"live": {"warm_up": 5}}, 'Did you mean "warmup"'),
        ("CartPole-v1", {"exploration": {"end": 2}}, r"\[exploration\] end = 2"),
        ("CartPole-v1", {"steps": 0}, "steps = 0"),
    ],
)
def test_bad_settings_name_what_would_work_and_leave_nothing(tmp_path, env, settings, message):
    with pytest.raises(InputError, match=message):
        nextbest.online(env, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
