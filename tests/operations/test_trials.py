import json
import math
import shutil

import numpy as np
import polars as pl
import pytest

from harness.shop import Shop
from nextbest import load, promote, read_log, retrain, rollback, train
from nextbest.journal.rows import mixture_propensities
from nextbest.operations.live_folder import LiveFolder

STEPS = 3
COLUMNS = {"episode": "visit", "action": "door", "reward": "won", "propensity": 0.5}


def visits(count, good):
    """Three doors in a row, left or right. Each `good` one earns 1."""
    random = np.random.default_rng(0)
    visit, step = np.divmod(np.arange(count * STEPS), STEPS)
    door = random.choice(["left", "right"], len(step))
    won = (door == good) + random.normal(size=len(step))
    return pl.DataFrame({"visit": visit, "step": step, "door": door, "won": won})


def week(shop, number, count, good, prize=3, **fields):
    """An episode's steps are asked for together, since no answer depends on an earlier one."""
    asked = [(f"{number}-{visit}", step) for visit in range(count) for step in range(STEPS)]
    answers = shop.decide({"features": {"step": s}, "episode": e, **fields} for e, s in asked)
    luck = shop.random.normal(size=len(asked)).tolist()
    shop.reward(
        {"id": a["id"], "reward": prize * (a["action"] == good) + x, "terminal": step == STEPS - 1}
        for (_, step), a, x in zip(asked, answers, luck, strict=True)
    )
    return answers


@pytest.fixture(scope="module")
def tried(tmp_path_factory):
    """The live policy goes left, but in service the right doors pay, and a candidate knows it."""
    live = tmp_path_factory.mktemp("trial") / "live"
    train(visits(200, "left"), live, learner="table", **COLUMNS)
    week(Shop(live, explore=0.1), 0, 500, "right")
    result = retrain(live)
    assert (result.promoted, "on trial" in result.reason) == (False, True)
    return live, result


@pytest.fixture
def live(tried, tmp_path):
    return shutil.copytree(tried[0], tmp_path / "live")


def test_a_trial_proves_what_random_exploration_cannot(live, tried):
    first = tried[1]
    answers = week(Shop(live, 0.2, "caller", 0.2), 1, 400, "right", control="left")
    own = [each for each in answers if each["policy"] == f"{first.policy}-trial-{first.candidate}"]
    assert {(each["action"], each["arm"]) for each in own} == {("right", "policy")}
    assert abs(len(own) / STEPS - 400 * 0.8 * 0.4) < 4 * math.sqrt(400 * 0.32 * 0.68)
    assert len(own) % STEPS == 0
    assert (live / "policies" / first.candidate / "report.html").exists()

    # The policy's arm has 0.8 of the episodes, and 0.4 of those follow the candidate.
    chances = pl.concat(read_log(live).parts).tail(400 * STEPS)["@propensity"].to_numpy()
    whole = chances.reshape(-1, STEPS).prod(axis=1)
    rights = np.array([a["action"] == "right" for a in answers]).reshape(-1, STEPS).sum(axis=1)
    explored = 0.48 * 0.1**rights * 0.9 ** (STEPS - rights)
    assert whole == pytest.approx(explored + 0.32 * (rights == STEPS) + 0.2 * (rights == 0))

    result = retrain(live)
    assert result.promoted
    assert result.lift.low < 3 * (1 + 0.99 + 0.99**2) < result.lift.high
    assert json.loads((live / "evaluation.json").read_text())["episodes"] == 400
    assert load(live).decide({"step": 0}).action == "right"
    assert not any("trial" in each["policy"] for each in week(Shop(live), 2, 30, "right"))


def test_a_trial_that_is_lost_ends(live):
    week(Shop(live, explore=0.25), 1, 160, "left", prize=1)
    assert retrain(live, keep_old=True).verdict == "worse"
    assert LiveFolder(live).trials() == []


def test_a_trial_needs_exploration_and_ends_with_its_rival(live, tried):
    def is_tried(explore):
        return any("trial" in each["policy"] for each in week(Shop(live, explore), 1, 30, "left"))

    assert (is_tried(0), is_tried(0.2)) == (False, True)
    assert promote(live / "candidate", live, force=True).promoted
    assert rollback(live).policy == tried[1].policy
    assert not is_tried(0.2)


def test_a_candidate_that_is_damaged_leaves_the_live_policy_serving(live, tried, caplog):
    caplog.set_level("INFO", "nextbest")
    (live / "policies" / tried[1].candidate / "policy.onnx").write_bytes(b"")
    assert {each["policy"] for each in week(Shop(live), 1, 30, "left")} == {
        f"{tried[1].policy}-explore-0.2"
    }
    assert "No candidate is on trial" in caplog.text


def test_a_control_may_do_what_neither_policy_would():
    rows = {"episode": "e", "terminal": None, "arm": "control", "control": "caller", "share": 0.2}
    rows |= {"probability": 1.0, "other": 0.0, "trial_share": 0.5}
    rows = pl.DataFrame(rows | {"live": [1.0, 0.0, 1.0], "tried": [0.0, 0.0, 1.0]})
    assert mixture_propensities(rows).to_list() == pytest.approx([0.6, 0.2 / 0.6, 1])
