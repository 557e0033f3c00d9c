import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from jax.test_util import check_grads

import nextbest
from nextbest.data.actions.amounts import Amounts
from nextbest.learners.problem import Problem, Transitions
from nextbest.policy.features.encoder import Encoder, Nothing
from nextbest.rl.actor_critic import DDPG, SAC, TD3, ActorState, Networks, Proposal

ONE = jnp.ones((1, 1))
RANGE = jnp.array([[[0.0], [0.5]]])


def made_of(actor, critics, target_actor=None, temperature=1.0):
    """A state whose networks are plain functions."""
    networks = Networks(actor, critics), Networks(target_actor or actor, critics)
    return ActorState(*networks, None, jnp.log(temperature), None, 0)


def constant(*outputs):
    return lambda state: jnp.array([outputs])


def sloping(slope):
    return lambda state, action: slope * action[:, -1]


def test_td3_values_the_target_actors_noisy_amount_by_the_lower_critic():
    state = made_of(constant(3.0), (sloping(20), sloping(10)), constant(np.arctanh(0.5)))
    batch = Transitions(ONE, ONE, jnp.ones(1), jnp.array([0.9]), ONE)
    assert TD3().target(state, batch, 0.5 * ONE) == pytest.approx(1 + 0.9 * 10 * 0.6)
    assert DDPG().target(state, batch, 0.5 * ONE) == pytest.approx(1 + 0.9 * 10 * 0.5)
    # Position 0.6 of the next state's range, which runs from 0 to 0.5, is 0.4.
    on_log = batch._replace(next_ranges=RANGE)
    assert TD3().target(state, on_log, 0.5 * ONE) == pytest.approx(1 + 0.9 * 10 * 0.4)


def test_sac_values_its_current_actor_and_adds_the_entropy():
    state = made_of(constant(0.0, 0.0), (sloping(1),), constant(3.0, 0.0), temperature=2.0)
    batch = Transitions(ONE, ONE, jnp.ones(1), jnp.array([0.5]), ONE)
    assert SAC().target(state, batch, 0 * ONE) == pytest.approx(1 + 0.5 * np.log(2 * np.pi))


@pytest.mark.parametrize(("cloning", "pull"), [(0, 0), (2, 2 * 2 * 0.5)])
def test_the_actor_follows_the_critics_slope_less_the_pull_of_the_log(cloning, pull):
    batch = Transitions(ONE, 0.125 * ONE, None, None, ONE, ranges=RANGE)  # position -0.5
    state = made_of(None, (sloping(8), sloping(16)))

    def loss(mean):
        return DDPG(cloning=cloning).actor_loss(lambda _: mean * ONE, state, batch, ONE)[0]

    slope = 12 * 0.25
    assert jax.grad(loss)(0.0) == pytest.approx(-slope + slope * pull)


def test_the_critics_gradient_matches_finite_differences():
    amounts = Amounts(names=("a",), low=(0,), high=(1,))
    learner, random = TD3(hidden=()), np.random.default_rng(0)
    state = learner.init(Problem(Encoder(blocks=(Nothing(),)), amounts, 0.9), jax.random.key(0))
    rows = jnp.array(random.normal(size=(3, 5, 1)))
    batch = Transitions(rows[0], rows[1], None, None, None, weight=jnp.arange(5))
    loss = jax.jit(lambda critics: learner.critic_loss(critics, batch, rows[2, :, 0], 0)[0])
    check_grads(loss, (state.networks.critics,), order=1, modes=["rev"], eps=1e-2)


@pytest.mark.parametrize(("log_density", "direction"), [(3.0, 1), (-3.0, -1)])
def test_the_temperature_rises_while_the_actor_is_too_sure(log_density, direction):
    zero = jnp.zeros(())
    state = ActorState(None, None, None, zero, SAC().moments(zero), 0)
    proposal = Proposal(ONE, ONE, jnp.array([log_density]))
    assert np.sign(SAC().tune(state, proposal, 1.0)[0]) == direction
    assert SAC(tune_temperature=False).tune(state, proposal, 1.0)[0] == 0


def one_step_log(price, profit):
    random = np.random.default_rng(0)
    rows = pl.DataFrame({"x": random.uniform(-1, 1, 2000), "u": random.uniform(-1, 1, 2000)})
    rows = rows.with_columns(price=price).with_columns(profit=profit).drop("u")
    return nextbest.read_log(rows, action="price", reward="profit", continuous=True)


def prices_learned(log, folder, xs):
    learner = {"name": "td3", "hidden": [16], "updates": 1500, "learning_rate": 0.01}
    policy = nextbest.train(log, folder, learner=learner, holdout=0).policy
    return policy.predict(pl.DataFrame({"x": xs}))["action"].to_numpy()


def test_an_actor_goes_to_the_edge_of_what_was_tried_and_no_further(tmp_path):
    """In the raw log higher prices earn more, but for each customer a lower one is better."""
    x, price = pl.col("x"), pl.col("price")
    log = one_step_log(50 + 20 * x + 3 * pl.col("u"), 40 * x - price)
    prices = prices_learned(log, tmp_path, [-0.8, 0.0, 0.8])
    np.testing.assert_allclose(prices, [31.25, 47.25, 63.25], atol=0.4)


def test_an_actor_keeps_out_of_the_gaps_in_a_price_list(tmp_path):
    x, price = pl.col("x"), pl.col("price")
    log = one_step_log(20 + 10 * (1.5 * pl.col("u")).round(), -((price - 20 - 10 * x) ** 2))
    assert set(prices_learned(log, tmp_path, np.linspace(-1, 1, 50))) == {10, 20, 30}
