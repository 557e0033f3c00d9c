"""What each action does, and rankings."""

import json

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest import InputError
from nextbest.evaluation.actions import Ranked
from nextbest.evaluation.intervals import Term

ROLES = {"action": "offer", "reward": "paid", "propensity": 0.5}


@pytest.fixture(scope="module")
def log():
    """A mail adds 2 x, for x from 0 to 1. The top share q gains 2q - q^2, so the area is 1/6."""
    random = np.random.default_rng(0)
    x, mailed = random.random(3000), random.random(3000) < 0.48
    paid = 5 + mailed * 2 * x + random.normal(0, 0.5, 3000)
    offers = np.where(mailed, "mail", "none")
    return pl.DataFrame({"x": x, "luck": random.random(3000), "offer": offers, "paid": paid})


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


def test_figures_of_four_rows_with_a_tie():
    """In order the effects are 4, then 3 and 1 in a tie, and then 0."""
    effects = np.array([0.0, 3, 4, 1])
    ranked = Ranked(np.array([1, 5, 9, 5]), Term(effects, np.ones(4), effects), np.ones(4))
    gains = [ranked.gain(share).values.mean() for share in (0.25, 0.5, 0.75, 1)]
    assert gains == pytest.approx([1, 1.5, 2, 2])
    assert ranked.group(0.25, 0.5).values.mean() == pytest.approx(2)
    assert ranked.area.values.mean() == pytest.approx((0.5 + 1.25 + 1.75 + 2) / 4 - 1)


def test_scores_from_columns_and_functions(log):
    scores = {"x": "x", "luck": "luck", "backwards": lambda rows: -rows["x"]}
    found = nextbest.evaluate(log, score=scores, **ROLES)
    good, luck, backwards = found.rankings.values()
    assert (found.control, found.actions["none"].effect.value) == ("none", 0)
    assert holds(found.actions["mail"].effect, 1)
    assert holds(found.actions["none"].value, 5)
    assert all(map(holds, (good.area, luck.area, backwards.area), (1 / 6, 0, -1 / 6)))
    assert holds(good.over["luck"], 1 / 6)
    assert [x.gain.value for x in good.curve] == pytest.approx(
        [2 * x.share - x.share**2 for x in good.curve], abs=0.04
    )
    assert good.curve[-1].gain.value == pytest.approx(found.actions["mail"].effect.value)
    assert [x.value for x in good.deciles] == pytest.approx(np.arange(1.9, 0, -0.2), abs=0.2)


def test_a_run_beside_another_models_score(log, tmp_path, command):
    run = nextbest.train(log.head(1500), tmp_path / "run", **ROLES)
    assert holds(run.evaluation.rankings["policy"].area, 1 / 6)
    assert nextbest.open_run(run.folder).evaluation == run.evaluation
    log.tail(1500).with_columns(theirs=pl.col("luck")).write_csv(tmp_path / "new.csv")
    asked = "evaluate", "new.csv", "--run", "run", "--score", "theirs", "--against-always", "none"
    found = json.loads(command(*asked, "--json").stdout)["rankings"]
    assert found["theirs"]["over_policy"]["high"] < 0
    assert found["theirs"]["over_policy"]["value"] == pytest.approx(
        found["theirs"]["area"]["value"] - found["policy"]["area"]["value"]
    )
    printed = command(*asked, "--report", "r.html", "--title", "<May>", "--units", "€").stdout
    assert all(words in printed for words in ("over policy", "if all got", "+€"))
    page = (tmp_path / "r.html").read_text()
    assert all(words in page for words in ("Who gains most", "What each action", "&lt;May&gt;"))


def test_lower_is_better_turns_every_figure(log):
    costs = log.with_columns(paid=-pl.col("paid"))
    found = nextbest.evaluate(costs, score="x", minimize=True, **ROLES)
    assert holds(found.rankings["x"].area, -1 / 6)
    assert holds(found.actions["mail"].effect, -1)


@pytest.mark.parametrize(
    ("cells", "fault"), [(pl.lit(1), "the same in every row"), (pl.col("x").shift(), "blank")]
)
def test_a_score_that_ranks_nothing_is_refused_by_name(log, cells, fault):
    with pytest.raises(InputError, match=f'"theirs" is {fault}'):
        nextbest.evaluate(log.with_columns(theirs=cells), score="theirs", **ROLES)


def test_a_function_is_a_baseline_too(log):
    def top_half(rows):
        return np.where(rows["x"] > 0.5, "mail", "none")

    found = nextbest.evaluate(log, lambda rows: ["mail"] * len(rows), against=top_half, **ROLES)
    assert holds(found.lift, 0.25)
    assert nextbest.train(log, against=top_half, **ROLES).evaluation.over == "the function top_half"
