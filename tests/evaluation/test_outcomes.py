import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.evaluation.kinds.registry import always
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.verdict import Assessment
from tests.evaluation.test_verdict import ROLES, Elsewhere, holds, judged, shop, steps


def test_a_metric_is_judged_as_the_reward_would_be():
    rows = shop()
    rows["late"] = 1.0 * (rows["a"] == "B") * (rows["x"] > 0)
    found = judged(rows, {"always": "B"}, metrics="late").metrics["late"]
    assert found.logged.value == pytest.approx(rows["late"].mean())
    assert holds(found.policy, 0.5)
    assert holds(found.lift, np.mean((rows["a"] == "A") & (rows["x"] > 0)))
    assert found.lift.high - found.lift.low < 0.06


def test_a_minimised_reward_keeps_its_sign():
    rows = shop(effect=-1)
    plain, found = (judged(rows, {"always": "B"}, minimize=each) for each in (False, True))
    assert (plain.verdict, found.verdict) == ("worse", "better")
    assert holds(found.lift, -0.5)
    assert found.logged.value == pytest.approx(rows["r"].mean())
    assert vars(found.policy) == pytest.approx(vars(plain.policy), abs=0.02)
    assert "less per row" in found.reason


def test_other_policies_and_baselines_are_functions_of_the_same_scores():
    log = nextbest.read_log(pl.DataFrame(shop(effect=1)), **ROLES)
    scores = Scores(Nuisances(log, 0.99), always("B", log))
    assert holds(Assessment(scores.of(always("A", log))).lift, -0.5)
    assert holds(Assessment(scores.against(always("A", log))).lift, 1)


@pytest.mark.parametrize("sampled", [10_000, 1200])
def test_groups_and_undiscounted_totals_cover_every_episode(sampled):
    offer, rows = steps(1000, 3)
    keen = np.repeat(np.arange(1000) < 250, 3)
    rows |= {"keen": keen, "r": offer.ravel() * keen * 4.0}
    log = nextbest.read_log(pl.DataFrame(rows), **ROLES, episode="id")
    judge = Nuisances(log, 0.5, rows=sampled, executor=Elsewhere())
    comparison = Scores(judge, always("offer", log))
    groups = comparison.groups({"keen": pl.col("keen") == 1, "not": pl.col("keen") == 0})
    assert [sums.logged.episodes.sum() for sums in groups.values()] == [250, 750]
    assert holds(Assessment(comparison).effect(groups["keen"]).lift, 2 * 1.75)
    assert holds(Assessment(comparison).effect(groups["not"]).lift, 0)
    (count,) = comparison.outcomes({"offers": pl.col("@action") == 1}, gamma=1).values()
    assert count.logged.value == pytest.approx(offer.sum() / 1000)
    assert count.policy.value == pytest.approx(3, abs=0.05)
