import gymnasium
import numpy as np
import pytest

import nextbest
from benchmarks.worlds.control import first_opening
from nextbest import InputError
from nextbest.rl.live.loop import load_live
from nextbest.worlds.chain import Chain

QUICK = {"evaluate_episodes": 1, "max_steps": 30, "warmup": 50}


def test_rmax_opens_the_lock_and_epsilon_greedy_does_not():
    assert first_opening("rmax", seed=0) <= 5000
    assert first_opening("epsilon", seed=0) is None


def test_the_saved_policy_has_no_optimism_left(tmp_path):
    env = gymnasium.wrappers.TimeLimit(Chain(4, paid=(2, 3)), 30)
    run = nextbest.online(env, tmp_path, learner="lspi", steps=600, gamma=0.9, live=QUICK)
    decisions = [run.policy.decide({"position": n}) for n in range(1, 5)]
    assert [each.action for each in decisions] == [1, 1, 0, 0]
    best = [max(each.scores.values()) for each in decisions]
    np.testing.assert_allclose(best, [8.1, 9.1, 9.1, 8.1], atol=0.5)


@pytest.mark.parametrize("env", ["nextbest/Chain4-v0", "nextbest/Pendulum-v0"])
@pytest.mark.parametrize("explore", ["rmax", "epsilon"])
def test_a_resumed_run_goes_on_exactly(env, explore, tmp_path):
    def run(name, steps, **more):
        learner = {"name": "lspi", "explore": explore, "resolution": 3}
        live, schedule = QUICK | {"evaluate_every": 1000}, {"steps": 100}
        given = {"learner": learner, "live": live, "exploration": schedule, **more}
        nextbest.online(env, tmp_path / name, steps=steps, **given)
        return load_live(tmp_path / name / "checkpoints/model.npz").agent

    unbroken = run("whole", 200)
    run("parts", 130)
    resumed = run("parts", 200, resume=True)
    assert len(unbroken["steps"]) == 200
    for name, array in unbroken.items():
        assert np.array_equal(resumed[name], array)


def test_the_command_explains_what_rmax_cannot_take(command, tmp_path):
    start = "online", "nextbest/Chain4-v0", "--learner", "lspi", "--steps", 200
    refusal = command(*start, "--out", "a", "--gamma", 1, status=2)
    assert "rmax / (1 - gamma)" in " ".join(refusal.stderr.split())
    (tmp_path / "low.toml").write_text("[learner]\nrmax = 0.5")
    with pytest.raises(InputError, match="Set rmax to at least 1"):
        nextbest.online(start[1], tmp_path / "b", learner="lspi", config=tmp_path / "low.toml")
