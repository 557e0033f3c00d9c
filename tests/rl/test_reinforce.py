import jax
import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.rl.losses import (
    entropy,
    log_probabilities,
    reinforce_loss,
    truncated_ratio,
)
from tests.serving.runs import row_outputs

OPEN = np.array([True, False, True])


def test_the_gradient_is_the_advantage_times_the_gap_to_the_action_taken():
    def loss(logits, advantage):
        return reinforce_loss(log_probabilities(logits, OPEN)[0], advantage)

    # Chances are 1/4 and 3/4, and the largest logit belongs to an unavailable action.
    by_logits, by_advantage = jax.jit(jax.grad(loss, (0, 1)))(np.log([1, 100, 3]), 2.0)
    assert np.asarray(by_logits) == pytest.approx([-1.5, 0, 1.5])
    assert by_advantage == 0


def test_entropy_counts_available_actions_only():
    measure = jax.jit(jax.value_and_grad(lambda x: entropy(log_probabilities(x, OPEN), OPEN)))
    value, slope = measure(np.array([5.0, 9.0, 5.0]))
    assert value == pytest.approx(np.log(2))
    assert np.asarray(slope) == pytest.approx([0, 0, 0], abs=1e-6)


def test_ratios_are_truncated():
    ratios = jax.jit(truncated_ratio)(np.log([0.5, 0.9]), np.log([0.25, 0.01]), 20.0)
    assert np.asarray(ratios) == pytest.approx([2, 20])


@pytest.mark.parametrize("propensity", ["chance", None])
def test_a_rare_large_reward_wins_though_the_old_rule_avoided_it(tmp_path, propensity):
    rows = [("gamble", 100 * (n % 10 == 0), 0.2) for n in range(800)] + [("safe", 6, 0.8)] * 3200
    table = pl.DataFrame(rows, ["bet", "paid", "chance"], orient="row")
    table = table if propensity else table.drop("chance")
    log = nextbest.read_log(table, action="bet", reward="paid", propensity=propensity)
    policy = nextbest.train(log, tmp_path, learner="reinforce", holdout=0).policy
    decision = policy.decide({})
    assert decision.action == "gamble"
    assert np.exp(decision.scores["gamble"]) > 0.8
    # Without the ratios, the baseline would be the old rule's 6.8.
    assert row_outputs(policy, {})["value"][0] == pytest.approx(10, abs=1.2)
