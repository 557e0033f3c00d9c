"""Results are in the user's words."""

import re

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import nextbest
from nextbest import InputError
from nextbest.evaluation.result import Estimate, worded, worded_span

ROLES = {"action": "offer", "reward": "bought", "propensity": 0.5}
FLAGS = "--action", "offer", "--reward", "bought", "--propensity", 0.5


@pytest.fixture(scope="module")
def mailing():
    """A mail raises the rate from 20% to 50% among women, and lowers it to 5% among men."""
    random = np.random.default_rng(0)
    womens, mailed = random.random((2, 2000)) < 0.5
    bought = random.random(2000) < np.where(mailed, np.where(womens, 0.5, 0.05), 0.2)
    offers = np.where(mailed, "mail", "none")
    return pl.DataFrame({"womens": 1 * womens, "offer": offers, "bought": 1 * bought})


@pytest.mark.parametrize(
    ("units", "value", "span"),
    [
        (None, "+0.029", "-0.011 to +0.069"),
        ("rate", "+2.9 points", "-1.1 to +6.9 points"),
        ("€", "+€0.029", "-€0.011 to +€0.069"),
        ("days", "+0.029 days", "-0.011 to +0.069 days"),
    ],
)
def test_a_lift_in_its_units(units, value, span):
    lift = Estimate(0.029, -0.011, 0.069)
    assert (worded(lift.value, lift, units, "+"), worded_span(lift, units, "+")) == (value, span)


def test_a_single_mailing_hears_of_points_and_rows(mailing, tmp_path, command):
    mailing.with_columns(visited=pl.max_horizontal("bought", pl.col("bought").shift())).write_csv(
        tmp_path / "log.csv"
    )
    more = "--metrics", "visited", "--against-always", "none", "--out", "run"
    done = command("train", "log.csv", *FLAGS, *more), command("inspect", "log.csv", *FLAGS)
    first, second, *_ = done[0].stdout.splitlines()
    assert re.search(r'rate of "bought" is about 1\d\.\d points, or \d\d%, higher', first)
    assert second.startswith("Next: Put it to use")
    page = re.sub(
        r"<script.*?</script>", "", (tmp_path / "run/report.html").read_text(), flags=re.S
    )
    for said in (page, *(each.stdout + each.stderr for each in done)):
        assert not re.search("episode|transition|broken link", said)
    assert all(words in page for words in ("womens is yes", "womens is no", ">Baseline<"))
    visited = nextbest.open_run(tmp_path / "run").evaluation.metrics["visited"]
    assert visited.policy.value - visited.against.value == pytest.approx(visited.lift.value)


def test_a_fixed_rule_is_told_of_no_absurd_test(mailing):
    ruled = mailing.filter((pl.col("offer") == "mail") == (pl.col("womens") == 1))
    found = nextbest.evaluate(ruled, always="mail", action="offer", reward="bought")
    assert (found.verdict, found.live_episodes) == ("unclear", None)
    assert found.actions["none"].value.low is None


def test_a_finished_campaign_needs_no_wait(mailing):
    blanks = mailing.with_columns(pl.col("bought").replace(0, None))
    found = nextbest.evaluate(blanks, always="mail", default_reward=0, **ROLES)
    assert found.logged.value == pytest.approx(mailing["bought"].mean())


def test_a_pipeline_and_two_stages_get_a_way_out(mailing):
    with pytest.raises(InputError, match=r"use nextbest\.PolicyLearner"):
        nextbest.train(mailing, learner=make_pipeline(Ridge()), **ROLES)
    stages = mailing.with_columns(second=pl.when(pl.col("womens") == 1).then("offer"))
    with pytest.raises(InputError, match="one row for each stage"):
        nextbest.read_log(stages, action="offer,second", reward="bought")
