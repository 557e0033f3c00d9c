"""Steps from the old rule, in a world where the value of any policy is a plain sum."""

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest import InputError
from nextbest.evaluation.result import Estimate, Evaluation
from nextbest.learners.cautious import TiltedPolicies, boldest, promising
from nextbest.models.behaviour import imitate
from nextbest.policy.features.graph import PACKED, ROWS, Graph, Session

ROLES = {"action": "offer", "reward": "paid", "episode": "who", "propensity": "chance"}
STEPS, STRAYING = 8, 0.125


def scripted(episodes, seed=0, straying=STRAYING):
    """The script waits. A call pays 1 where x is above 0, and costs 1 elsewhere."""
    random, count = np.random.default_rng(seed), episodes * STEPS
    x, called = random.choice([-1, 1], count), random.random(count) < straying
    return pl.DataFrame(
        {
            "who": np.arange(episodes).repeat(STEPS),
            "x": x,
            "offer": np.where(called, "call", "wait"),
            "chance": np.where(called, straying, 1 - straying),
            "paid": called * x + random.normal(size=count),
        }
    )


@pytest.mark.parametrize("minimize", [False, True])
def test_a_step_is_proved_and_serves_its_true_chances(tmp_path, minimize):
    sign = -1 if minimize else 1
    rows = scripted(1200).with_columns(pl.col("paid") * sign)
    settings = {"learner": "table", "cautious": True, "gamma": 1, "minimize": minimize}
    run = nextbest.train(rows, tmp_path / "run", **settings, **ROLES)
    policy, calling = nextbest.load(run.folder, seed=0), {}
    for x in (-1, 1):
        answers = policy.predict(pl.DataFrame({"x": [x] * 20_000}))
        calls = answers.filter(action="call")
        calling[x] = calls["probability"][0] if len(calls) else 0
        assert len(calls) / len(answers) == pytest.approx(calling[x], abs=0.012)
    assert calling[-1] < STRAYING < 0.3 < calling[1] < 1
    lift, found = STEPS * (calling[1] - calling[-1]) / 2, run.evaluation.lift.times(sign)
    assert run.evaluation.verdict == "better"
    assert found.low < lift < found.high
    assert run.evaluation.episodes == 600
    again = nextbest.train(rows, tmp_path / "again", config=run.folder / "config.toml")
    assert again.policy.id == policy.id


def test_a_step_is_its_share_of_the_expected_gain():
    """From 20% on the better action, half of the way is 60%: its odds go from 1/4 to 3/2."""
    scores, usual = np.array([[2.0, 0.0, 9.0]]), np.log([[0.1, 0.4, 0.5]])
    leanings = TiltedPolicies(pl.Series([0]), scores, usual, np.array([[True, True, False]]), [1])
    temperature = leanings.temperature(0.5)
    assert temperature == pytest.approx(2 / np.log(6), rel=0.01)
    np.testing.assert_allclose(leanings.probabilities(temperature), [[0.6, 0.4, 0]], atol=0.005)


def test_the_old_rule_is_imitated_among_the_open_actions():
    random = np.random.default_rng(0)
    state = random.choice([-1, 1], (4000, 1)).astype(np.float32)
    available = np.column_stack([np.ones((4000, 2), bool), random.random(4000) < 0.5])
    chances = np.where(state > 0, [8, 1, 1], [1, 3, 6]) * available
    chances = chances / chances.sum(axis=1, keepdims=True)
    taken = (chances.cumsum(axis=1) > random.random((4000, 1))).argmax(axis=1)
    chance = chances[range(4000), taken]
    model, graph = imitate(state, (), available, taken, chance, chance), Graph()
    given = graph.pack(graph.input("x", np.float32, (ROWS, 1)), "x", np.float32, (ROWS, 1))
    session = Session(graph.model({"logits": (model.to_onnx(graph, given), (ROWS, 3))}))
    odds = np.exp(session.run({PACKED + "x": np.float32([[1], [-1]])})["logits"])
    found = odds / odds.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(found, [[0.8, 0.1, 0.1], [0.1, 0.3, 0.6]], atol=0.02)


@pytest.mark.parametrize(
    ("size", "growth", "wanted"),
    [(1000, 1, True), (1000, 0.5, False), (368, 1, False), (368, 4, True), (10, 5, False)],
)
def test_a_rehearsal_promises_more_of_a_larger_and_evener_log(size, growth, wanted):
    """A cost falls by 1.5 half-widths. Even weights need 1.4, and a size of 1 / e needs 2.1."""
    rehearsal = Evaluation(lift=Estimate(-3, -9, -1), episodes=1000, effective_sample_size=size)
    assert promising(rehearsal, -1, growth) == wanted


@pytest.mark.parametrize(
    ("provable", "size", "wanted"), [(1, 900, 0.9), (0.5, 900, 0.45), (0, 900, 0.3), (0, 200, 0.15)]
)
def test_the_boldest_promising_step_is_taken(provable, size, wanted):
    def rehearsed(share):
        lift = Estimate(5, 4, 6) if share < provable else Estimate(5, -1, 11)
        return Evaluation(lift=lift, episodes=1000, effective_sample_size=size)

    assert boldest(rehearsed, 1, 1)[0] == wanted


def test_a_verdict_that_is_unclear_for_its_noise_tries_no_smaller_step():
    rows = scripted(200, straying=0.5).gather_every(STEPS)
    rows = rows.with_columns(paid=np.random.default_rng(1).normal(size=200))
    found = nextbest.train(rows, learner="table", **ROLES).evaluation
    assert (found.verdict, "smaller step" in found.reason) == ("unclear", False)


def test_a_smaller_step_that_is_not_proved_is_not_offered(tmp_path):
    rows = scripted(300, straying=0.01).with_columns(
        pl.col("paid") + 3 * (pl.col("offer") == "call")
    )
    run = nextbest.train(rows, tmp_path / "run", learner="table", **ROLES)
    assert run.evaluation.verdict == "unclear"
    assert "could not be proved either" in run.evaluation.reason
    assert (run.step, run.evaluation.step, list(run.folder.glob("step-*"))) == (None, None, [])


def test_a_smaller_step_is_offered_ready_to_promote(tmp_path):
    """Each call pays 2. The best guess calls eight times running, which the log never did."""
    called = pl.col("offer") == "call"
    rows = scripted(1200).with_columns(
        pl.col("paid") + 2 * called, calls=(called.cum_sum() - called).over("who")
    )
    run = nextbest.train(rows, tmp_path / "run", learner="trees", **ROLES)
    offered = run.evaluation.step
    assert (run.evaluation.verdict, run.step.evaluation.verdict) == ("unclear", "better")
    assert run.step.folder == run.folder / offered.folder
    assert offered.folder in run.evaluation.reason
    assert 0 < offered.lift.low < 2 * STEPS * (1 - STRAYING)  # what always calling would gain
    copy = nextbest.open_run(run.folder).save(tmp_path / "copy")
    assert copy.step.policy.id == run.step.policy.id
    assert nextbest.promote(copy.step.folder, tmp_path / "live").promoted


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sampler": "epsilon"}, "sets each action's chance itself"),
        ({"limit": "call=1"}, "cannot keep limits"),
        ({"learner": "rules"}, "no rules could state"),
        ({"action": "x", "continuous": True}, "this log has amounts"),
    ],
)
def test_what_it_cannot_go_with_is_refused(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        nextbest.train(scripted(20), tmp_path / "run", cautious=True, **ROLES | settings)
    assert not (tmp_path / "run").exists()
