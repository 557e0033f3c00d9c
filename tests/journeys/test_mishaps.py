"""Interruptions, copies and odd settings leave nothing mixed up."""

import os
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import polars as pl
import pytest

from harness.service import Server
from nextbest import InputError, evaluate, load, open_run, read_log, train
from nextbest.evaluation.result import Estimate, figure
from nextbest.policy.learned import content_digest
from nextbest.progress import listening
from nextbest.rl.live.environment import Environment, opened
from nextbest.rl.live.play import _observed
from tests.serving.runs import OFFERS, at_random, offers, shop

RANDOM = np.random.default_rng(0)
ROWS = pl.DataFrame(
    {"x": RANDOM.normal(size=200), "a": ["p", "q"] * 100, "r": RANDOM.integers(2, size=200)}
).with_columns(other=pl.col("r") * pl.Series(RANDOM.integers(1, 9, 200)))
FLAGS = {"action": "a", "reward": "r", "propensity": 0.5, "ignore": "other", "learner": "single"}


@pytest.fixture
def run(tmp_path):
    return train(ROWS, tmp_path / "run", holdout=0.3, **FLAGS).folder


def test_an_interrupted_overwrite_leaves_the_run_before(run):
    def interrupt(phase, *_):
        if phase == "Preparing the verdict":
            raise KeyboardInterrupt

    before = open_run(run)
    with pytest.raises(KeyboardInterrupt), listening(interrupt):
        train(ROWS.with_columns(x=pl.col("x") + 1), run, overwrite=True, **FLAGS)
    after = open_run(run)
    assert (after.policy.id, after.evaluation) == (before.policy.id, before.evaluation)


def test_a_corrected_log_cannot_be_resumed(run):
    with pytest.raises(InputError, match=r"log contents.*cannot be resumed"):
        train(ROWS.with_columns(x=pl.col("x").reverse()), run, resume=True, **FLAGS)
    train(ROWS, run, resume=True, **FLAGS)


def test_any_corrected_cell_changes_the_digest():
    cells = {
        "n": 1.0,
        "c": "u",
        "ids": [["u"]],
        "map": [[{"key": "u", "value": 1.0}]],
        "a": "p",
        "r": 1,
        "p": 0.5,
    }
    changes = {
        "n": 1 + 1e-12,
        "c": "v",
        "ids": [["v"]],
        "map": [[{"key": "u", "value": 2.0}]],
        "a": "q",
        "p": 0.4,
    }
    logs = (
        pl.DataFrame(cells | dict(change)) for change in [[], *([each] for each in changes.items())]
    )
    digests = {
        content_digest(read_log(rows, action="a", reward="r", propensity="p")) for rows in logs
    }
    assert len(digests) == 1 + len(changes)


def test_a_run_knows_its_log_under_another_reward_and_a_damaged_metrics_file(run):
    (run / "metrics.jsonl").write_bytes(b"\xff\xfe{}\n[1]\n")
    for rows in (ROWS, ROWS.reverse()):
        found = evaluate(rows, run, reward="other", report=run / "again.html")
        assert found.episodes == round(0.3 * len(ROWS))


def test_weights_that_are_all_0_are_refused(tmp_path):
    with pytest.raises(InputError, match='"w"'):
        train(ROWS.with_columns(w=0), tmp_path, weight="w", **FLAGS)


def test_a_tiny_lift_is_not_worded_as_0():
    assert figure(2e-13, Estimate(2e-13, 1e-13, 3e-13)) == "2e-13"


def test_a_pickled_policy_goes_on_with_its_seed_if_it_has_one(tmp_path):
    def draws(policy):
        return [policy.decide({}).action for _ in range(60)]

    at_random().save(tmp_path)
    seeded, free = load(tmp_path, seed=3), load(tmp_path)
    assert draws(pickle.loads(pickle.dumps(seeded))) == draws(seeded)
    assert draws(pickle.loads(pickle.dumps(free))) != draws(free)


FORKING = """
import os, signal, nextbest, polars as pl
import nextbest.forks
nextbest.forks.PROBE_SECONDS = 1
assert os.environ.get("ORT_DISABLE_TELEMETRY") is None
offers, shop = nextbest.load("offers", seed=0), nextbest.load("shop")
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
rows = pl.DataFrame({"x": [1]})
nextbest.load("shop").predict(rows)
for child in range(2):
    if not (pid := os.fork()):
        signal.alarm(60)
        row = {"x": "$1,200", "joined": "3 Jan 2025", "tags": "['new']"}
        print("".join(offers.decide(row).action[0] for _ in range(40)), flush=True)
        assert shop.decide({"x": 1}).action == 3
        assert shop.decide({}, candidates=[{"sku": 1}, {"sku": 9, "price": 99}]).action == 9
        try:
            shop.predict(rows)
        except nextbest.InputError as error:
            assert "spawn" in str(error)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_forked_children_draw_differently_and_never_hang(tmp_path, monkeypatch):
    offers().exploring(1).save(tmp_path / "offers")
    shop().save(tmp_path / "shop")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    done = subprocess.run(
        [sys.executable, "-c", FORKING], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(set(done.stdout.split())) == 2


def test_the_service_tells_what_it_passed_over_and_stops_cleanly(tmp_path):
    offers().save(tmp_path)
    row = {name: cells[0] for name, cells in OFFERS.items()}
    with Server(tmp_path) as server:
        assert "warnings" not in server.decide(row, available=["call"])
        answer = server.decide({"y": 1}, available=["call", "fax"])
        assert (answer["action"], len(answer["warnings"])) == ("call", 2)
        for kind in ("unknown_action", "no_features"):
            assert f'nextbest_warnings_total{{kind="{kind}"}} 1' in server.ok("/metrics")
        assert '"fax"' in server.said
    assert server.process.returncode == 0


def test_max_steps_may_pass_the_environments_own_limit():
    with opened("MountainCar-v0", max_steps=250) as environment:
        environment.reset(0)
        assert [environment.step(1).last for _ in range(250)] == [False] * 249 + [True]


def test_observations_that_differ_only_in_case():
    env = gymnasium.Env()
    env.action_space = gymnasium.spaces.Discrete(2)
    env.observation_space = gymnasium.spaces.Dict(dict.fromkeys("Vv", env.action_space))
    assert _observed(["V", "v"], Environment(env, "twins"), ()) == ["V", "v"]


def test_sac_learns_where_jax_counts_in_64_bits(tmp_path):
    import jax

    rows = ROWS.with_columns(a=pl.Series(RANDOM.random(200)))
    learner = {"name": "sac", "updates": 4, "hidden": [4]}
    with jax.enable_x64(True):
        run = train(
            rows, tmp_path, action="a", reward="r", continuous=True, holdout=0, learner=learner
        )
    assert 0 <= run.policy.decide({"x": 0}).action <= 1
