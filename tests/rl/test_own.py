import sys

import equinox as eqx
import jax
import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest import InputError
from nextbest.rl.dqn import DQN


def smooth(inputs, outputs, key):
    return eqx.nn.MLP(inputs, outputs, 16, 1, jax.nn.tanh, key=key)


def halved(prediction, target):
    return (prediction - target / 2) ** 2


def test_a_learner_trains_a_users_module_on_a_users_loss_and_serves_without_them(tmp_path):
    x, action = np.tile([0, 0, 1, 1], 8), np.tile([0, 1], 16)
    table = pl.DataFrame({"x": x, "action": action, "reward": np.where(x == action, 4, -4)})
    log = nextbest.read_log(table, action="action", reward="reward")
    learner = {"name": "dqn", "module": smooth, "loss": halved, "updates": 750}
    nextbest.train(log, tmp_path, learner=learner, holdout=0)
    policy = nextbest.load(tmp_path)
    assert policy.decide({"x": 1}).scores == pytest.approx({0: -2, 1: 2}, abs=0.1)
    assert policy.predict(table)["action"].to_list() == x.tolist()
    assert "test_own:smooth" in (tmp_path / "config.toml").read_text()
    assert "smooth" not in (tmp_path / "policy.json").read_text()


def test_no_other_fit_runs_while_a_users_module_may_be_exported():
    """The exporter swaps JAX's functions, and a fit on another thread then dies of recursion."""
    assert DQN.parse({"module": smooth}).likely_stage_learner(None) is None
    assert DQN().likely_stage_learner(None) == DQN()


def test_a_config_file_names_code_by_its_module():
    assert DQN.parse({"module": "equinox.nn:Linear"}).module is eqx.nn.Linear


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"module": "equinox.nn:Absent"}, "cannot be imported"),
        ({"module": eqx.nn.Identity()}, "a class or a function"),
        ({"module": smooth, "lasso": 0.1}, "built-in network"),
    ],
)
def test_unusable_code_is_refused_before_training(settings, message):
    with pytest.raises(InputError, match=message):
        DQN.parse(settings)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(InputError, match='Run: pip install "jax2onnx'):
        DQN.parse({"module": smooth})
