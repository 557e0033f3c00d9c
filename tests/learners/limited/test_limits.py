"""Training and judging under costs and limits, in worlds that can be solved by hand."""

import json
import re

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest import InputError
from nextbest.worlds import capped_lending, lending

ROLES = {"action": "offer", "reward": "paid", "propensity": 1 / 3}
KINDS = pl.DataFrame({"kind": ["cold", "warm", "keen", "cross"]})
# For each kind, what nothing, an email and a call earn, and the chance of a complaint.
EARNS = np.array([[1, 1, 1.5], [1, 3, 4], [1, 2, 9], [1, 5, 3]])
ANNOYS = np.array([[0, 0, 0.1], [0, 0.1, 0.1], [0, 0, 0.1], [0, 0.8, 0.8]])
OFFERS = ["none", "email", "call"]
COSTS = {"email": 0.5, "call": 2}


def campaign(rows=6000, seed=0):
    random = np.random.default_rng(seed)
    kind, offer = np.arange(rows) % 4, np.arange(rows) // 4 % 3
    return KINDS[kind].with_columns(
        offer=pl.Series(OFFERS)[offer],
        paid=EARNS[kind, offer] + random.normal(0, 0.3, rows),
        complained=(random.random(rows) < ANNOYS[kind, offer]).astype(int),
    )


def trained(tmp_path, log=None, **more):
    settings = ROLES | {"learner": "table", "metrics": "complained"} | more
    return nextbest.train(campaign() if log is None else log, tmp_path / "run", **settings)


def chances(policy, rows=KINDS, labels=OFFERS):
    found = policy.probabilities(policy.typed(rows), np.ones((len(rows), len(labels)), bool))
    return found[:, [policy.labels.index(label) for label in labels]]


def test_costs_come_off_the_reward_of_the_log_and_the_policy_alike(tmp_path):
    run = trained(tmp_path, costs=COSTS)
    assert run.policy.predict(KINDS)["action"].to_list() == ["none", "email", "call", "email"]
    assert run.evaluation.logged.value == pytest.approx(EARNS.mean() - 2.5 / 3, abs=0.05)
    assert run.evaluation.policy.value == pytest.approx((1 + 2.5 + 7 + 4.5) / 4, abs=0.1)
    again = nextbest.evaluate(
        campaign(seed=1).filter(pl.col("offer") != "call"), run.folder, propensity=0.5
    )
    assert again.logged.value == pytest.approx(EARNS[:, :2].mean() - 0.25, abs=0.05)


def test_costs_add_to_a_reward_that_is_minimised(tmp_path):
    log = campaign().with_columns(-pl.col("paid"))
    run = trained(tmp_path, log, costs=COSTS, minimize=True, budget=0.5)
    assert run.evaluation.policy.value == pytest.approx(-(1 + 2.5 + 4 + 4.5) / 4, abs=0.15)
    assert run.evaluation.curve[0].lift.value > run.evaluation.curve[-1].lift.value


@pytest.fixture(scope="module")
def budgeted(tmp_path_factory):
    """For each unit of cost, an email to the cross gains 7, and 0.125 buys them all. An email to
    the warm and a call to the keen each gain 3, and another 0.625 buys those.
    """
    return trained(tmp_path_factory.mktemp("budget"), costs=COSTS, budget=0.05, limit="call=0.9")


def test_a_budget_is_spent_where_it_gains_most_and_splits_a_segment(budgeted):
    expected = [[1, 0, 0]] * 3 + [[0.6, 0.4, 0]]
    assert chances(nextbest.load(budgeted.folder)) == pytest.approx(np.array(expected), abs=2e-3)
    budget, calls = budgeted.evaluation.limits
    assert (budget.name, budget.at_most, calls.name, calls.holds) == ("budget", 0.05, "call", True)
    assert budget.logged.low < 2.5 / 3 < budget.logged.high
    assert budget.policy.low < 0.05 < budget.policy.high
    assert budget.price == pytest.approx(7, rel=0.03)
    assert "one more unit of cost would gain about" in budget.note
    assert (calls.price, "does not bind" in calls.note) == (0, True)
    assert any('old rule did not keep "budget"' in each for each in budgeted.evaluation.warnings)


def test_the_curve_is_the_gain_at_each_budget(budgeted):
    points, logged = budgeted.evaluation.curve, EARNS.mean() - 2.5 / 3
    assert [points[0].spend, points[-1].spend] == pytest.approx([0, 0.75], abs=0.04)
    assert 0.05 in [point.spend for point in points]
    for point in points:
        best = 1 + np.interp(point.spend, [0, 0.125, 0.75], [0, 0.875, 2.75])
        assert point.lift.low - 0.05 < best - logged < point.lift.high + 0.05
    # Half get an email and a quarter a call, which gain 1.25 and 1.375 on average.
    assert points[-1].random.value == pytest.approx(1 + 0.625 + 1.375 / 4 - logged, abs=0.1)
    assert budgeted.evaluation.single.verdict == "better"


def test_a_limit_without_a_price_is_not_said_to_be_kept_when_it_is_broken(budgeted):
    """Unpriced, the policy spends 0.75 of a budget of 0.05."""
    free = budgeted.policy.manifest.prices.model_copy(update={"each": (0.0, 0.0)})
    budget, _ = nextbest.evaluate(campaign(600, 1), budgeted.policy.revised(prices=free)).limits
    assert (budget.holds, budget.policy.value) == (False, pytest.approx(0.75))
    assert "does not show that the policy keeps it" in budget.note


def test_another_point_of_the_curve_needs_no_training(budgeted):
    moved = budgeted.policy.with_limits(campaign(), budget=0.75)
    assert chances(moved) == pytest.approx(np.eye(3)[[0, 1, 2, 1]], abs=1e-3)
    assert moved.id != budgeted.policy.id


@pytest.mark.parametrize(
    ("limit", "share"),
    [
        ({"of": "complained", "at_most": 0.15}, 0.5),  # the others complain 0.075 in all
        ({"of": "complained", "actions": "email", "per": "cost", "at_most": 1}, None),
    ],
)
def test_a_limit_on_an_outcome(tmp_path, limit, share):
    run = trained(tmp_path, costs=COSTS, limits=[limit], metrics=None, holdout=0.2)
    assert list(run.policy.manifest.features) == ["kind"]
    found, [use] = chances(run.policy), run.evaluation.limits
    if share:
        assert (found * ANNOYS).sum() / 4 == pytest.approx(0.15, rel=0.1)
    else:
        assert found[:, 1] @ ANNOYS[:, 1] / (0.5 * found[:, 1].sum()) == pytest.approx(0.9)
    assert (bool(use.price), use.holds is False) == (bool(share), False)


def test_exploring_counts_against_a_limit(tmp_path):
    sampler = {"name": "epsilon", "epsilon": 0.3}
    run = trained(tmp_path, limit="call=0.15", sampler=sampler, holdout=0)
    assert chances(run.policy)[:, 2] == pytest.approx([0.1, 0.1, 0.3, 0.1], abs=2e-3)


def test_exploring_in_service_keeps_the_limits(budgeted):
    found = chances(exploring := budgeted.policy.exploring(0.2))
    assert found.min() > 0
    assert (found @ [0, 0.5, 2]).mean() == pytest.approx(0.05, rel=0.01)
    served = {(d := exploring.decide({"kind": "cross"})).action: d.probability for _ in range(40)}
    assert served == pytest.approx({name: found[3, OFFERS.index(name)] for name in served})


def test_a_broken_limit_withholds_better_from_any_policy():
    limits = [
        {"of": "complained", "at_most": "logged"},
        {"of": "complained", "per": "paid", "at_most": 0.1},
        {"actions": "call", "at_least": 1},
    ]
    found = nextbest.evaluate(campaign(), always="call", limits=limits, **ROLES)
    assert [use.holds for use in found.limits] == [False, True, True]
    assert found.limits[1].policy.low < 1.1 / 17.5 < found.limits[1].policy.high
    assert found.lift.low > 0
    assert (found.verdict, 'breaks the limit "complained"' in found.reason) == ("unclear", True)


def test_a_budget_that_was_meant_as_a_total_is_not_just_said_to_hold():
    [use] = nextbest.evaluate(campaign(600), always="call", costs=COSTS, budget=300, **ROLES).limits
    assert "cannot bind" in use.note
    assert "more than 2. To allow 300 in all over 600 rows, write 300/600." in use.note


def test_without_limits_a_multiplied_volume_is_named():
    found = nextbest.evaluate(campaign(), lambda rows: ["call"] * len(rows), **ROLES)
    [warning] = [each for each in found.warnings if "lift assumes" in each]
    assert '"call" can be taken 3.0 times as often' in warning
    fair = nextbest.evaluate(campaign(), choice="offer", **ROLES)
    assert not [each for each in fair.warnings if "lift assumes" in each]


def test_a_price_reaches_back_to_earlier_steps(tmp_path):
    """Wooing loses 1 at once, and then a call earns 5, where it would otherwise earn 1. With calls
    for a fifth, the best is to woo a fifth and call those, for 0.2 * 4.
    """
    random = np.random.default_rng(0)
    wooed, called = random.random((2, 3000)) < 0.5
    steps = [
        {
            "at": "start",
            "open": "woo|wait",
            "do": np.where(wooed, "woo", "wait"),
            "paid": -1.0 * wooed,
        },
        {
            "at": np.where(wooed, "warm", "cold"),
            "open": "call|wait",
            "do": np.where(called, "call", "wait"),
            "paid": called * (1.0 + 4 * wooed),
        },
    ]
    log = pl.concat(pl.DataFrame(step).with_row_index("who") for step in steps)
    roles = {"episode": "who", "action": "do", "available": "open", "propensity": 0.5}
    roles |= {"holdout": 0.4}  # which learns one policy, and not one for each stage too
    run = nextbest.train(
        log, tmp_path, reward="paid", learner="table", limit="call=0.2", gamma=1, **roles
    )
    rows = pl.DataFrame({"at": ["start", "warm", "cold"]})
    available = np.array([[0, 1, 1], [1, 1, 0], [1, 1, 0]], bool)  # call, wait, woo
    start, warm, cold = run.policy.probabilities(run.policy.typed(rows), available)
    assert start[2] * warm[0] + start[1] * cold[0] == pytest.approx(0.2, rel=0.06)
    assert start[2] * (5 * warm[0] - 1) + start[1] * cold[0] == pytest.approx(0.8, rel=0.1)
    assert run.evaluation.limits[0].price == pytest.approx(4, rel=0.1)
    for point in run.evaluation.curve:
        assert point.lift.value == pytest.approx(4 * point.spend - 1, abs=0.2)


def test_a_limit_on_an_outcome_holds_amounts_back(tmp_path):
    """A dose earns itself, and harms as its square. Harm of at most 0.25 allows half a dose."""
    random = np.random.default_rng(0)
    dose, noise = random.random(4000), random.normal(0, 0.05, (2, 4000))
    log = pl.DataFrame({"dose": dose, "paid": dose + noise[0], "harm": dose**2 + noise[1]})
    roles = {"action": "dose", "reward": "paid", "continuous": True, "propensity": 1.0}
    limits = [{"of": "harm", "at_most": 0.25}]
    run = nextbest.train(log, tmp_path, learner="blend", limits=limits, holdout=0.3, **roles)
    assert run.policy.decide({}).action == pytest.approx(0.5, abs=0.03)
    assert run.evaluation.limits[0].holds is not False
    spends, lifts = np.transpose([(each.spend, each.lift.value) for each in run.evaluation.curve])
    assert (len(spends), spends[0] < 0.1, spends[-1] > 0.6) == (5, True, True)
    assert spends == pytest.approx((lifts + 0.5) ** 2, abs=0.05)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"budget": 1}, "no action has one"),
        ({"costs": "emial=1"}, 'Did you mean "email"'),
        ({"costs": "email"}, "an action, = and a number"),
        ({"limit": "call=lots"}, "write a number"),
        ({"limit": "call=5/0"}, "write a number"),
        ({"limits": [{"of": "complaind", "at_most": 1}]}, 'Did you mean "complained"'),
        ({"limits": [{"of": "kind", "at_most": 1}]}, "which is not a number"),
        ({"limits": [{"actions": "call"}]}, "[limit 1] give either at_most or at_least"),
        ({"limit": "call=0.1", "learner": "lspi"}, "The learner lspi cannot keep limits"),
        (
            {"costs": COSTS, "budget": 0.5, "limits": [{"actions": "call", "at_least": 0.5}]},
            'The nearest that could is "budget" at most 1, or "call" at least 0.25.',
        ),
        (
            {"limits": [{"of": "complained", "at_least": 0.5}]},
            'cannot hold. The nearest that could is "complained" at least 0.2',
        ),
    ],
)
def test_bad_terms_are_refused_before_anything_is_written(tmp_path, asked, message):
    with pytest.raises(InputError) as refused:
        trained(tmp_path, **asked)
    assert message in str(refused.value)
    assert not (tmp_path / "run").exists()


def test_the_command_takes_flags_and_a_file_and_can_resume(tmp_path, command):
    campaign(1200).write_csv(tmp_path / "log.csv")
    (tmp_path / "terms.toml").write_text('[[limits]]\nof = "complained"\nat_most = "logged"\n')
    flags = ["log.csv", "--out", "run", "--action", "offer", "--reward", "paid"]
    flags += ["--learner", "table", "--holdout", 0.3]
    terms = ["--costs", "email=0.5,call=2", "--limit", "email|call=0.5", "--config", "terms.toml"]
    said = command("train", *flags, *terms).stdout
    assert "email|call  at most 0.5" in said
    found = json.loads(command("train", *flags, "--resume", "--json").stdout)
    assert [use["name"] for use in found["limits"]] == ["email|call", "complained"]
    assert set(found["curve"][0]) == {"spend", "lift", "random"}
    checked = json.loads(
        command("evaluate", "log.csv", "--run", "run", "--budget", 0.1, "--json").stdout
    )
    assert [(use["name"], use["holds"]) for use in checked["limits"]] == [("budget", False)]


def test_a_funder_that_a_cap_held_back_is_named():

    def atlas_first(rows):
        odds = {"atlas": 1.0} | dict.fromkeys(capped_lending.ACTIONS[1:], 1e-3)
        return rows.select(**{n: pl.repeat(p / 1.005, pl.len()) for n, p in odds.items()})

    log = capped_lending.simulate(1000).drop("accepted", "defaulted")
    sendable = log.filter(pl.col("open_funders").str.contains("atlas"), round=1)
    found = nextbest.evaluate(log, atlas_first, **lending.COLUMNS)
    [warning] = [each for each in found.warnings if "lift assumes" in each]
    times = float(re.search(r'"atlas" can be taken ([\d.]+) times', warning)[1])
    assert times == pytest.approx(len(sendable) / len(log.filter(funder="atlas")), rel=0.05)
