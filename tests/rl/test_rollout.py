import json
import shlex
import subprocess
import sys

import gymnasium
import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest import InputError
from nextbest.data.actions.choices import Choices
from nextbest.data.columns import Columns
from nextbest.policy.features.blocks import Numbers, Scaling
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.graph import ROWS, Graph
from nextbest.policy.loading import assemble
from nextbest.policy.manifest import Manifest
from nextbest.policy.samplers import Sampler
from tests.rl.live.toys import Corridor

ORDER = {"observation": "place,speed,angle,spin", "actions": "west,east"}


def linear(weights, labels):
    """A policy whose scores are its columns times these weights."""
    numbers = Numbers(scalings=tuple(Scaling(column=name, factor=1) for name in weights))
    encoder, graph = Encoder(blocks=(numbers,)), Graph()
    scores = graph.op("MatMul", encoder.to_onnx(graph), list(weights.values()))
    manifest = Manifest(
        learner="dqn",
        gamma=1,
        columns=Columns(),
        features=dict.fromkeys(weights, "number"),
        actions=Choices(labels=labels),
        sampler=Sampler(),
        encoder=encoder,
    )
    return assemble(manifest, graph.model({"scores": (scores, (ROWS, "actions"))}))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Pushes the way that the pole spins. Neither its columns nor its actions are in order."""
    folder = tmp_path_factory.mktemp("run")
    linear({"pole.spin": [1, -1], "pole.angle": [0, 0]}, ("east", "west")).save(folder)
    return folder


def by_hand(seed):
    env, total, over = gymnasium.make("CartPole-v1"), 0, False
    seen, _ = env.reset(seed=seed)
    while not over:
        seen, reward, fell, cut, _ = env.step(int(seen[3] > 0))
        total, over = total + reward, fell or cut
    return total


def test_returns_are_those_of_playing_by_hand_and_need_no_jax(run):
    flags = ["--observation", ORDER["observation"], "--actions", ORDER["actions"]]
    script = "import sys; sys.modules['jax'] = None; from nextbest.cli import main; main()"
    arguments = ["rollout", run, "CartPole-v1", *flags, "--episodes", "2", "--seed", "7", "--json"]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments])
    returns = [by_hand(7), by_hand(8)]
    assert json.loads(printed) == {"mean_return": np.mean(returns), "returns": returns}


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "log.jsonl"])
def test_the_log_has_true_probabilities_and_its_cut_offs(run, tmp_path, name):
    path = tmp_path / name
    played = nextbest.rollout(run, "CartPole-v1", **ORDER, explore=0.2, max_steps=7, log=path)
    log = nextbest.read_log(path, **played.columns)
    assert [log.summary()[key] for key in ("transitions", "terminal", "cut_off")] == [70, 0, 10]
    rows = log.sample(100).filter("@learned")
    greedy = (rows["pole.spin"] > 0) == (rows["@action"] == 0)
    assert rows["@propensity"].to_numpy() == pytest.approx(np.where(greedy, 0.9, 0.1))
    assert not greedy.all()


def test_masks_bind_and_the_printed_flags_read_the_log(command, tmp_path):
    linear({"state": [0, 1, 2]}, (5, 6, 7)).save(tmp_path / "run")
    env = f"{Corridor.__module__}:Corridor"
    played = command("rollout", "run", env, "--explore", 0.5, "--log", "log.csv")
    rows = pl.read_csv(tmp_path / "log.csv").drop_nulls("action")
    assert set(rows["action", "probability", "available"].rows()) == {
        (6, 0.75, "5|6"),
        (5, 0.25, "5|6"),
    }
    flags = shlex.split(played.stderr.splitlines()[-1])
    summary = json.loads(command("inspect", "log.csv", *flags, "--json").stdout)
    assert (summary["transitions"], summary["features"]) == (len(rows), {"state": "label"})


def test_an_observation_may_be_named_like_a_role(tmp_path):
    policy = linear({"step": [0, 1, 0]}, (5, 6, 7))
    played = nextbest.rollout(policy, Corridor, observation=["step"], log=tmp_path / "log.csv")
    assert list(nextbest.read_log(tmp_path / "log.csv", **played.columns).features) == ["step"]


def test_a_fault_names_its_step_and_writes_no_log(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "step 2")
    with pytest.raises(InputError, match=r"step 2 of the episode with seed 0: .* belt snapped"):
        nextbest.rollout(linear({"state": [0, 1, 0]}, (5, 6, 7)), Corridor, log=tmp_path / "a.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("env", "given", "message"),
    [
        ("CartPole-v1", {}, "List its 4 columns with --observation"),
        ("CartPole-v1", {"observation": "angle,spin"}, "lists 2 different columns, but .* gives 4"),
        ("CartPole-v1", {"observation": "a,b,angle,spun"}, 'reads "pole.spin"'),
        ("CartPole-v1", {"observation": ORDER["observation"]}, "--actions"),
        ("Pendulum-v1", {"observation": "a,angle,spin"}, "takes amounts"),
        ("CartPole-v1", {**ORDER, "episodes": 0}, "episodes = 0"),
        ("CartPole-v1", {**ORDER, "explore": 2}, "--explore is 2"),
        ("CartPole-v1", {**ORDER, "log": "log.doc"}, "cannot be written"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(run, env, given, message):
    with pytest.raises(InputError, match=message):
        nextbest.rollout(run, env, **given)
