"""What every registered learner must do with its default settings, on one tiny task.

| case  | "first"                | "second"                       | "third"     |
| rare  | 100 one time in ten    | 6                              | closed      |
| start | 6                      | nothing, but leads to "later"  | closed      |
| later | 20                     | 20                             | closed      |
| open  | 6                      | nothing                        | 30          |

For amounts, those above 20 are "first" and the rest "second". A slate holds one item.
"""

import shutil
from itertools import product
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.learners.auto import parse_learner
from nextbest.learners.dataset import prepare
from nextbest.learners.registry import LEARNERS
from nextbest.policy.run_folder import opened_checkpoint
from nextbest.progress import listening
from nextbest.rl import logged
from nextbest.rl.gradient import GradientLearner, restored
from tests.hasty import jit
from tests.serving.runs import row_outputs

GAMMA, LOW, HIGH = 0.9, 10, 30
PAIR = ["first", "second"]
CASES = pl.DataFrame({"case": ["rare", "start", "open"]})
BASELINES = {"single", "clone"}  # the best single action and the old rule, which learn no more
# Their scores are something else, such as the mean over all the states in a leaf of `rules`.
WITHOUT_Q = {"reinforce", "ddpg", "td3", "sac", "slate-q", "rules"}


def episodes():
    for turn, amount in product(range(100), np.linspace(LOW, HIGH, 20)):
        first = amount > 20
        action = PAIR[not first]
        yield [("rare", action, amount, 100 * (turn % 10 == 0) if first else 6)]
        if turn < 20:
            later = [] if first else [("later", PAIR[turn % 2], 2 * amount - 10, 20)]
            yield [("start", action, amount, 6 * first), *later]
        if turn < 20:
            yield [("open", action, amount, 6 * first)]
        if turn < 10:
            yield [("open", "third", None, 30)]


def log_of(kind):
    rows = [(number, *step) for number, steps in enumerate(episodes()) for step in steps]
    table = pl.DataFrame(rows, ["id", "case", "action", "amount", "reward"], orient="row")
    roles = {"episode": "id", "reward": "reward", "features": "case"}
    if kind == "amounts":
        return nextbest.read_log(table.drop_nulls(), action="amount", continuous=True, **roles)
    offered = pl.when(case="open").then([*PAIR, "third"]).otherwise(PAIR)
    table, roles = table.with_columns(offered=offered), roles | {"available": "offered"}
    if kind == "slates":
        table = table.with_columns(slate=pl.concat_list("action"))
        return nextbest.read_log(table, action="slate", clicked="action", **roles)
    return nextbest.read_log(table, action="action", **roles)


class Trained(NamedTuple):
    name: str
    kind: str
    log: nextbest.Log
    policy: nextbest.Policy
    killed: Path  # the run's folder as it was near the end

    def decide(self, case, available=PAIR):
        return self.policy.decide({"case": case}, None if self.kind == "amounts" else available)

    def choice(self, case, available=PAIR):
        if self.kind == "amounts":  # the middle of a random policy
            return PAIR[int(row_outputs(self.policy, {"case": case})["action"].item() < 20)]
        action = self.decide(case, available).action
        return action[0] if self.kind == "slates" else action


@pytest.fixture(scope="module", params=[name for name in LEARNERS if name not in BASELINES])
def trained(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    kind = LEARNERS[name].takes[0]
    log, run, killed = log_of(kind), folder / "run", folder / "killed"

    def copy_near_the_end(phase, done, total):
        if phase.startswith("Training") and total and total - done <= 250 and not killed.exists():
            shutil.copytree(run, killed)

    with pytest.MonkeyPatch.context() as patch, listening(copy_near_the_end):
        patch.setattr(logged, "CHECKPOINT_SECONDS", 0)
        nextbest.train(log, run, learner=name, gamma=GAMMA, holdout=0)
    if not killed.exists():
        shutil.copytree(run, killed, ignore=shutil.ignore_patterns("policy.*"))
    return Trained(name, kind, log, nextbest.load(run), killed)


def test_it_waits_for_a_later_reward(trained):
    assert (trained.choice("start"), trained.choice("open")) == ("second", "first")
    if trained.name not in WITHOUT_Q:
        expected = {"first": 6, "second": GAMMA * 20}
        assert trained.decide("start").scores == pytest.approx(expected, abs=1.5)


def test_it_prefers_a_rare_large_reward_and_values_it_at_its_mean(trained):
    assert trained.choice("rare") == "first"
    if trained.name not in WITHOUT_Q:
        assert trained.decide("rare").scores == pytest.approx({"first": 10, "second": 6}, abs=1)


def test_it_keeps_to_masks_or_bounds(trained):
    rows = pl.DataFrame({"case": ["open", "rare", "unseen", None] * 25})
    if trained.kind == "amounts":
        assert trained.policy.predict(rows)["action"].is_between(LOW, HIGH).all()
        return
    assert trained.choice("open", [*PAIR, "third"]) == "third"
    chosen = trained.policy.predict(rows.with_columns(offered=pl.lit(["second"])))["action"]
    assert chosen.to_list() == [["second"] if trained.kind == "slates" else "second"] * 100


def test_it_exports_what_it_computes(trained):
    learner, policy = parse_learner({"name": trained.name}), trained.policy
    if trained.kind != "amounts":
        singly = [trained.decide(case).action for case in CASES["case"]]
        together = policy.predict(CASES.with_columns(offered=pl.lit(PAIR)))["action"]
        assert together.to_list() == singly
    if not isinstance(learner, GradientLearner) or trained.kind == "slates":
        return
    problem, key = prepare(trained.log, GAMMA).problem, jax.random.key(0)
    learner, rows = learner.suited_to(problem), policy.typed(CASES)
    shapes = jax.eval_shape(lambda: learner.init(problem, key))
    like = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    with opened_checkpoint(policy.folder / "checkpoints/model.npz") as (arrays, _):
        state, _ = restored(arrays, (like, None))
    observed, served = problem.encoder.encode(rows), policy.outputs(rows)
    act = jit(learner.act)
    if trained.kind == "amounts":
        share = (1 + np.asarray(act(state, observed, None, 0.0, key))) / 2
        amounts = served["low"] + share * (served["high"] - served["low"])
        assert served["action"] == pytest.approx(amounts, abs=1e-3)
        return
    acted = act(state, observed, np.ones((3, 3), bool), 0.0, key)
    assert served["scores"].argmax(axis=1).tolist() == acted.tolist()
    if trained.name not in WITHOUT_Q:
        values = jit(lambda network: learner.mean(network(observed)))(state.network)
        expected = problem.offset + problem.scale * np.asarray(values)
        assert served["scores"] == pytest.approx(expected, abs=1e-3)


def test_it_resumes_to_the_very_same_policy(trained):
    assert nextbest.train(trained.log, trained.killed, resume=True).policy.id == trained.policy.id


def test_a_decision_gives_distributions_where_they_were_learned(trained):
    decision = trained.decide("rare")
    if trained.name not in ("c51", "qr-dqn"):
        assert decision.distributions is None
        return
    assert list(decision.distributions) == PAIR
    for action, jackpot in zip(PAIR, (0.1, 0), strict=True):
        spread = decision.distributions[action]
        returns, chances = np.array(spread["returns"]), np.array(spread["chances"])
        assert (np.diff(returns) >= 0).all()
        assert (chances.sum(), chances @ returns) == pytest.approx(
            (1, decision.scores[action]), abs=1e-3
        )
        assert chances[abs(returns - 100) < 25].sum() == pytest.approx(jackpot, abs=0.02)
