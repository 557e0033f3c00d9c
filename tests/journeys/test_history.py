"""A customer tires of mail, and no column says so. Mail pays 1, or -2 straight after a mail."""

import numpy as np
import polars as pl
import pytest

import nextbest
from harness.service import Server
from nextbest import InputError
from nextbest.learners.history import choose_history, history_hint
from nextbest.worlds import lending

ROLES = {"action": "offer", "reward": "paid", "episode": "who", "time": "day", "propensity": 0.5}
STEPS = 4


def mailings(episodes, seed=0, tiring=3):
    random = np.random.default_rng(seed)
    mailed = random.random((episodes, STEPS)) < 0.5
    again = mailed & np.pad(mailed, ((0, 0), (1, 0)))[:, :-1]
    return pl.DataFrame(
        {
            "who": np.arange(episodes).repeat(STEPS),
            "day": np.tile(np.arange(STEPS), episodes),
            "age": random.normal(size=episodes).repeat(STEPS),
            "offer": np.where(mailed, "mail", "none").ravel(),
            "paid": (mailed - tiring * again + random.normal(0, 0.3, mailed.shape)).ravel(),
        }
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history") / "run"
    return nextbest.train(mailings(600), folder, learner="trees", history=True, gamma=1, **ROLES)


def did(*actions):
    return [{"action": action, "reward": 0} for action in actions]


def test_it_mails_every_other_time(run):
    policy = nextbest.load(run.folder)
    assert policy.decide({"age": 0}, history=did("mail")).action == "none"
    assert policy.decide({"age": 0}, history=did("mail", "none", "none")).action == "mail"
    assert policy.decide({"age": 0}) == policy.decide({"age": 0}, history=[])
    assert list(policy.manifest.features) == ["age"]


def test_a_misspelled_action_in_a_history_is_named(run):
    [warning] = run.policy.decide({"age": 0}, history=iter(did("none", "Mail"))).warnings
    assert warning.startswith('"history" has "Mail", which this policy never saw')
    assert not run.policy.decide({"age": 0}, history=did("mail", None, "")).warnings


def test_the_verdict_holds_the_true_lift(run):
    """The best is two mails. At random there are two as well, and 3/4 of a repeat at 3 each."""
    fresh = nextbest.evaluate(mailings(600, seed=1), run.folder)
    for evaluation in (run.evaluation, fresh):
        assert evaluation.verdict == "better"
        assert evaluation.lift.low < 2.25 < evaluation.lift.high
        assert not [warning for warning in evaluation.warnings if "history" in warning]


def test_predict_answers_each_row_from_the_rows_before_it(run, tmp_path):
    rows, last = mailings(15, seed=2), pl.col("day") == STEPS - 1
    wanted = [
        run.policy.decide(row, history=did(*rows["offer"][at - row["day"] : at])).action
        for at, row in enumerate(rows.to_dicts())
    ]
    rows = rows.with_columns(pl.when(~last).then(pl.col("offer", "paid")), wanted=pl.Series(wanted))
    rows.sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "rows.csv")
    answers = run.policy.predict(tmp_path / "rows.csv", keep=["wanted"])
    assert answers["action"].to_list() == answers["wanted"].to_list()
    assert set(wanted) == {"mail", "none"}
    with pytest.raises(InputError, match='no column "who"'):
        run.policy.predict(rows.drop("who"))


def test_reasons_name_what_was_recalled(run):
    decision = run.policy.decide({"age": 0}, history=did("mail"), explain=True)
    assert decision.explanation["reasons"][0]["feature"].startswith("history: ")
    assert "history: " in run.policy.predict(mailings(1), explain=True)["explanation"][1]


def test_the_service_reads_the_history_from_its_journal(run):
    def serve(server, past):
        decision = server.decide({"age": 0.5}, episode="ann")
        server.decide({"age": 0.5}, episode="bob")
        assert decision["scores"] == run.policy.decide({"age": 0.5}, history=past).scores
        past.append({"action": decision["action"], "reward": 1})
        server.reward(decision, 1, terminal=len(past) == 3)

    past = []
    with Server(run.folder, "--explore", 0.5, "--seed", 0) as server:
        for _ in range(3):
            serve(server, past)
        serve(server, [])  # the id is used again after an ending
        assert "history: " not in server.ok("/metrics")


def test_a_run_with_history_can_be_the_baseline_of_one_without(run, tmp_path):
    rows = mailings(400, seed=3)
    plain = nextbest.train(rows, tmp_path / "plain", learner="single", against=run.folder, **ROLES)
    assert plain.policy.manifest.history is None
    assert plain.evaluation.verdict == "worse"
    assert [warning for warning in plain.evaluation.warnings if "Train with --history" in warning]


@pytest.mark.parametrize("seed", range(3))
def test_an_idle_past_is_neither_recalled_nor_advised(seed):
    log = nextbest.read_log(mailings(1000, seed, tiring=0), **ROLES)
    assert history_hint(log, 1) is None
    assert [each.words for each in choose_history(log, 1).recalls] == ["count of decisions so far"]


def test_a_past_that_a_column_tells_is_not_advised():
    """A funder who was asked before has refused, and the rows list those."""
    assert (
        history_hint(nextbest.read_log(lending.simulate(20_000), **lending.COLUMNS), 0.99) is None
    )


def test_it_recalls_rewards_that_tell_which_action_works():
    """Mail works on half of the customers, and only what it earned before tells which half."""
    rows = mailings(1000, tiring=0).with_columns(pl.col("paid") * (1 - 2 * (pl.col("who") % 2)))
    first = choose_history(nextbest.read_log(rows, **ROLES), 1).recalls[0]
    assert first.reward


def test_one_step_episodes_have_no_history(tmp_path):
    with pytest.raises(InputError, match="every episode has one decision"):
        nextbest.train(mailings(30), tmp_path / "run", history=True, action="offer", reward="paid")
