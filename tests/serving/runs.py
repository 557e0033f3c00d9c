"""Small policies whose decisions can be worked out by hand, and journals written without HTTP."""

from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from nextbest import read_log
from nextbest.journal.journal import Journal
from nextbest.journal.records import Outcome, Question
from nextbest.learners.baselines import Single
from nextbest.learners.dataset import prepare
from nextbest.learners.learner import Fitted, to_policy
from nextbest.policy.export import parse_actions, random_policy
from nextbest.policy.features.encoder import CANDIDATES, ENCODED
from nextbest.policy.features.graph import ROWS
from nextbest.policy.mixture import Component, Mixture, ScoredRow
from nextbest.policy.samplers import Sampler

OFFERS = {
    "x": [90, 110, 90, 110],
    "city": ["Porto", "Faro"] * 2,
    "member": [True, False] * 2,
    "joined": ["2025-01-31"] * 4,
    "tags": [["new"], ["old"]] * 2,
    "likes": [[{"key": "tea", "value": 1.0}]] * 4,
    "offer": ["call", "email", "none", "none"],
    "open": ["call|email|none"] * 4,
    "paid": [0] * 4,
}


def policy_for(log, scores, **sampler):
    """`scores` draws them from the encoded state."""

    def to_onnx(graph, state):
        return {"scores": (scores(graph, state), (ROWS, "actions"))}

    return to_policy(Fitted(Single(name="by hand"), to_onnx), prepare(log, 0.9), Sampler(**sampler))


def row_outputs(policy, row):
    """All that its model gives for one row."""
    return policy.session.run(policy.manifest.encoder.pack_row(policy.read(row)))


def offers(none=0.25, **sampler):
    """With z = (x - 100) / 10, call scores z and email -z. The other columns change nothing."""
    log = read_log(pl.DataFrame(OFFERS), action="offer", reward="paid", available="open")

    def scores(graph, state):
        return graph.op("Gemm", graph.columns(state, 0, 1), [[1, -1, 0]], [0, 0, none])

    return policy_for(log, scores, **sampler)


def indifferent(log):
    """A policy with this log's columns, as training on it would give."""
    count = len(log.actions.labels)
    return policy_for(log, lambda graph, state: graph.zeros(state, count), name="epsilon")


def by_first_feature(log, **sampler):
    """For items or slates: each candidate scores its first number, as it is encoded."""

    def scores(graph, _):
        first = graph.op("Gather", ENCODED, graph.integers(0), axis=1)
        return graph.op("Gather", first, CANDIDATES)

    return policy_for(log, scores, **sampler)


def shop(slates=False, **sampler):
    """Prefers dear items. The catalogue has items 1, 2 and 3, which cost 10, 20 and 30."""
    items = {"sku": [1, 2, 3], "price": [10, 20, 30], "size": [7, 7, 8], "new": [True, False, True]}
    items["since"] = ["2025-01-31"] * 3
    rows = {"x": [1, 2, 3], "sku": [[1, 2], [2, 3], [3, 1]] if slates else [1, 2, 3], "paid": 0}
    log = read_log(
        pl.DataFrame(rows | ({"took": [1, None, 1]} if slates else {})),
        action="sku",
        reward="paid",
        clicked="took" if slates else None,
        action_features=pl.DataFrame(items),
        categorical="size",
    )
    return by_first_feature(log, **sampler)


def at_random(actions="a,b", bounds=None):
    policy = random_policy(parse_actions(actions, bounds))
    policy.random = np.random.default_rng(0)
    return policy


@dataclass
class Step:
    features: dict = field(default_factory=dict)
    reward: float | None = 0.0  # None if it never comes
    terminal: bool | None = None
    episode: str | None = None
    available: list | None = None
    candidates: list | None = None
    click: int | None = None  # the place in the slate


def entry(mixture, **fields):
    """The live policy's decision for a request with these fields."""
    question, policy = Question(**{"features": {}} | fields), mixture.live.policy
    offer = policy.offered(question.features, question.available, question.candidates)
    row = ScoredRow(mixture.live, policy.read(question.features), *offer, None)
    return mixture.assign(question, row).decide(row.available)


def journal(path, steps, policy=None):
    """Add these decisions and their rewards, and give the decisions."""
    mixture = Mixture(Component.of(policy or at_random()))
    asked = "features", "episode", "available", "candidates"
    entries = [entry(mixture, **{name: getattr(step, name) for name in asked}) for step in steps]

    def outcome(step, answer):
        clicked = None if step.click is None else answer["action"][step.click]
        return Outcome(id=answer["id"], reward=step.reward, terminal=step.terminal, clicked=clicked)

    with closing(Journal(path)) as written:
        pairs = zip(steps, written.add_decisions(entries), strict=True)
        outcomes = [outcome(step, each.answer) for step, each in pairs if step.reward is not None]
        written.add_outcomes(reversed(outcomes))
    return entries
