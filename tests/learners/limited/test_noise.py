"""Limits on outcomes that the log measures badly, in worlds where the true use is known."""

import re

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.learners.limited.basis import Rate

ROLES = {"action": "offer", "reward": "paid", "propensity": 0.5}


def mailing(seed, rows, gains, risks):
    """For each kind of customer, what a mail gains, and the chance that it brings a complaint.

    The dice are dealt and not thrown, so the log as a whole is not lucky, though its kinds are.
    """
    random = np.random.default_rng(seed)
    kind, mailed = random.integers(len(gains), size=rows), random.random(rows) < 0.5
    dice = np.ones(rows)
    dice[mailed] = random.permutation(np.linspace(0, 1, mailed.sum()))
    return pl.DataFrame(
        {
            "kind": [f"k{each}" for each in kind],
            "offer": np.where(mailed, "mail", "none"),
            "paid": mailed * gains[kind] + random.normal(0, 0.1, rows),
            "complained": 1 * (dice < risks[kind]),
        }
    )


def kept(folder, log, risks, at_most):
    """The policy, and the share of its limit that it truly uses."""
    terms = {"limits": [{"of": "complained", "at_most": at_most}], "holdout": 0}
    policy = nextbest.train(log, folder, learner="table", **terms, **ROLES).policy
    kinds = policy.typed(pl.DataFrame({"kind": [f"k{each}" for each in range(len(risks))]}))
    mailed = policy.probabilities(kinds, np.ones((len(risks), 2), bool))[:, 0]
    return policy, np.mean(mailed * risks) / at_most


def test_the_luck_of_a_rare_outcome_is_not_taken_for_room(tmp_path):
    """Every kind complains alike, but among 50 mails each some seem not to. A policy that believes
    that passes its limit by a third, and one that does not lands near its aim, a tenth inside.
    """
    gains, risks = np.linspace(0.8, 1.2, 40), np.full(40, 0.06)
    for seed in (100, 101):
        policy, used = kept(tmp_path / str(seed), mailing(seed, 4000, gains, risks), risks, 0.03)
        assert 0.75 < used < 1.05
    [use] = nextbest.evaluate(mailing(0, 600, gains, risks), policy, propensity=0.5).limits
    # Of 2,000 mails, 120 bring a complaint, give or take 9%.
    assert 18 <= int(re.search(r"only to about (\d+)% either way", use.note)[1]) <= 28
    assert "inside it, so it may leave some unused" in use.note


def test_a_cause_that_the_linear_model_cannot_see_is_allowed_for(tmp_path):
    """Those who gain most also complain most, and only a label with 100 values tells who they are.
    Going by the mean of all mails would pass the limit by 0.4 / 0.25. The audit's half of
    the log has about 300 complaints among them, so it is good to about 8%.
    """
    gains, risks = np.tile([1, 5], 50), np.tile([0.1, 0.4], 50)
    _, used = kept(tmp_path, mailing(100, 6000, gains, risks), risks, 0.1)
    assert 0.75 < used < 1.2


def test_a_margin_that_no_policy_could_reach_costs_nothing(tmp_path):
    """3.1% complain after a mail and 3.0% without, so mailing everyone keeps a limit of 3.2%. The
    margin asks for about 2.8%, and a price that sought it would rise until nobody was mailed.
    """
    random, mailed = np.random.default_rng(2), np.arange(4000) < 2000
    log = pl.DataFrame(
        {
            "kind": [f"k{each}" for each in random.integers(8, size=4000)],
            "offer": np.where(mailed, "mail", "none"),
            "paid": mailed + random.normal(0, 0.1, 4000),
            "complained": 1 * (np.arange(4000) % 2000 < np.where(mailed, 62, 60)),
        }
    )
    _, used = kept(tmp_path, log, np.ones(8), 0.032)
    assert used * 0.032 > 0.9  # with every risk at 1, that is the share that is mailed


def test_a_rare_rate_is_each_groups_events_over_its_exposure():
    """200 events in 4,000 loans, and 600 in 2,000. The prior is worth one event."""
    group, exposure = np.repeat([0, 1], 4000), np.append(np.ones(4000), np.tile([0, 1], 2000))
    events = np.append(np.arange(4000) < 200, exposure[4000:] * (np.arange(4000) < 1200))
    assert Rate.suits(events, exposure)
    assert not Rate.suits(events, 1 - exposure)
    fixed = np.zeros(2), np.zeros(2, int)
    rate = Rate.fit(np.eye(2)[group], events, exposure, np.ones(8000), *fixed)
    assert rate.fitted[[0, 4000, 4001]] == pytest.approx([0.05, 0, 0.3], rel=0.01)
