"""One update of the value learners, on networks whose outputs are written by hand."""

import math
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from nextbest import InputError
from nextbest.learners.problem import Problem, Transitions
from nextbest.policy.features.blocks import Slot
from nextbest.policy.features.graph import Graph, Session
from nextbest.rl.distributional import C51, QRDQN
from nextbest.rl.dqn import DQN, QState
from nextbest.rl.heads import QNetwork
from nextbest.rl.losses import tilted_loss
from tests.hasty import jit

UNSCALED = Problem(encoder=None, actions=None, gamma=0.9)


class Table(eqx.Module):
    atoms: np.ndarray  # [state, action, atom]

    def __call__(self, state, candidates=None):
        return self.atoms[state]


def updated(learner, online, target, discount=0.9, weight=1.0):
    """From state 0, action 0 pays 1 and leads to state 1, where the middle action is closed."""
    networks = [Table(np.atleast_3d(np.array(atoms, np.float32))) for atoms in (online, target)]
    state = QState(*networks, learner.moments(networks[0]), np.int32(0))
    mask = [True, False, True]
    batch = Transitions(*(np.array([x]) for x in (0, 0, 1.0, discount, 1, mask, mask, weight)))
    return jit(learner.update)(state, batch, 1.0, None)


def test_the_target_skips_an_unavailable_action():
    q = [[0, 0, 0], [2, 100, 3]]
    _, stats = updated(DQN(), q, q, weight=2.0)
    assert stats.priority[0] == approx(3.7)
    assert stats.loss == approx(2 * 3.7**2 / 2)


@pytest.mark.parametrize(("double", "target"), [(True, 2.8), (False, 3.7)])
def test_with_double_the_online_network_picks_and_the_other_values(double, target):
    learner = DQN(double=double, loss="huber")
    _, stats = updated(learner, [[0, 0, 0], [9, 100, 8]], [[5, 5, 5], [2, 100, 3]])
    assert (stats.priority[0], stats.loss) == approx((target, target - 0.5))


def test_a_users_loss_and_the_conservative_penalty_add_up():
    learner = DQN(loss=lambda prediction, target: 10 * prediction - target, conservative=0.5)
    q = [[2, 50, 2], [2, 100, 3]]
    assert updated(learner, q, q)[1].loss == approx(20 - 3.7 + 0.5 * math.log(2))


@pytest.mark.parametrize(("every", "copied"), [(1, 0.001), (2, 0)])
def test_only_the_taken_action_moves_and_the_target_follows_on_time(every, copied):
    q = np.array([[0, 0, 0], [2, 100, 3]])
    state, _ = updated(DQN(target_every=every), q, q)
    assert (state.network.atoms[..., 0] - q).ravel() == approx([0.001, 0, 0, 0, 0, 0], abs=1e-7)
    assert state.target.atoms[0, 0, 0] == approx(copied, abs=1e-7)


@pytest.mark.parametrize(
    ("settings", "target"),
    [({}, [0, 0.35, 0.65]), ({"worst_share": 0.2, "loss": "kl"}, [0, 0.5, 0.5])],
)
def test_c51_learns_the_projection_of_the_best_available_action(settings, target):
    learner = C51(atoms=3, support=(0, 2), **settings).suited_to(UNSCALED)
    chances = [[[0.5, 0.3, 0.2]] * 3, [[0.2, 0.3, 0.5], [0, 0, 1], [0, 1, 0]]]
    logits = np.log(np.array(chances) + 1e-12)
    expected = -np.log([0.5, 0.3, 0.2]) @ target - math.log(2) * bool(settings)
    assert updated(learner, logits, logits, discount=0.5)[1].loss == approx(expected, abs=1e-5)


def test_quantiles_learn_from_each_quantile_of_the_best_available_action():
    atoms = [[[2, 0, 4]] * 3, [[1, 9, 9], [90, 90, 90], [5, 0, 6]]]  # the mean, then two places
    _, stats = updated(QRDQN(quantiles=2, threshold=0).suited_to(UNSCALED), atoms, atoms, 0.5)
    tilted = (0.25 * 2 + 0.25 * 5 + 0.25 * 2 + 0.75 * 1) / 4  # the targets are 2 and 5
    assert (stats.priority[0], stats.loss) == approx((tilted, tilted + 1.5**2 / 2))


@pytest.mark.parametrize(
    ("learner", "atoms"),
    [
        (C51(atoms=3, support=(0, 8), worst_share=0.5), np.log([0.25, 0.5, 0.25])),
        (QRDQN(quantiles=4, worst_share=0.5), [4, 5, 9, 1, 5]),
    ],
    ids=["c51", "qr-dqn"],
)
def test_training_and_serving_agree_on_the_worst_share(learner, atoms):
    """Returns of 0, 4, 4 and 8: the worse half averages 2."""
    problem, graph = UNSCALED, Graph()
    learner, atoms = learner.suited_to(problem), np.float32([[atoms]])
    given = graph.input("atoms", np.float32, atoms.shape)
    served = Session(graph.model(learner.to_onnx(graph, given, problem))).run({"atoms": atoms})
    assert (served["scores"].item(), jit(learner.score)(atoms).item()) == approx((2, 2))


@pytest.mark.parametrize(
    "learner",
    [
        DQN(conservative=0.3),
        C51(atoms=3, conservative=0.3),
        # By default this loss is kept from moving the mean, which differences would not see.
        QRDQN(quantiles=3, conservative=0.3, loss=partial(tilted_loss, threshold=0.5)),
    ],
    ids=lambda learner: learner.name,
)
def test_gradients_agree_with_finite_differences(learner):
    random, slots = np.random.default_rng(0), [Slot("a", "a"), Slot("b", "b", ids=3)]
    shapes = jax.eval_shape(lambda: QNetwork(slots, [4], 2, learner.width, True, jax.random.key(0)))
    network, direction = (jax.tree.map(lambda a: random.normal(size=a.shape), shapes) for _ in "ab")
    states = np.column_stack([random.normal(size=6), np.arange(6) % 3])
    reward, weight, following = *random.random((2, 6)), random.normal(size=(6, learner.width))
    mask = np.ones((6, 2), bool)
    batch = Transitions(states, np.arange(6) % 2, reward, np.full(6, 0.5), None, mask, mask, weight)

    def loss(step):
        moved = jax.tree.map(lambda at, way: at + step * way, network, direction)
        return learner.batch_loss(moved, batch, following, 0)[0] + moved.lasso()

    with jax.enable_x64():
        both = jit(jax.value_and_grad(loss))
        difference = (float(both(1e-6)[0]) - float(both(-1e-6)[0])) / 2e-6
        assert float(both(0.0)[1]) == approx(difference, rel=1e-5)


def test_a_lasso_group_is_every_slot_of_a_column_but_not_its_embedding():
    slots = [Slot("a", "a"), Slot("b", "b"), Slot("a", "a missing"), Slot("c", "c", ids=2)]
    shapes = jax.eval_shape(lambda: QNetwork(slots, [4], 2, 1, False, jax.random.key(0)))
    network = jax.tree.map(lambda array: np.ones(array.shape, np.float32), shapes)
    expected = math.sqrt(2 * 4) + math.sqrt(4)
    assert jit(QNetwork.lasso)(network) == approx(expected)


def test_the_default_lasso_falls_with_the_size_of_a_log_and_a_given_one_stays():
    for one_step, fall in ((True, 10), (False, 100)):
        small, large = (DQN().suited_to_log(rows, one_step).lasso for rows in (10_000, 1_000_000))
        assert small == approx(fall * large)
    given = DQN(lasso=0, batch_size=128).suited_to_log(100, False)
    assert (given.lasso, given.batch_size, given.decay) == (0, 128, 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"support": [3, 1]}, "lowest return"), ({"worst_share": 0}, "worst_share")],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        C51.parse(settings)
