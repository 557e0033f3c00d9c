"""A run whose actor is the tanh of one feature, x, with mean 100 and deviation 10."""

import equinox as eqx
import jax
import jax.numpy as jnp

from nextbest.data.actions.amounts import Amounts
from nextbest.data.columns import Columns
from nextbest.learners.problem import Problem
from nextbest.policy.features.blocks import Numbers, Scaling
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.graph import Graph
from nextbest.policy.loading import assemble
from nextbest.policy.manifest import Manifest
from nextbest.rl.actor_critic import DDPG, SAC


def tanh_policy(low=(10,), high=(30,), names=("price",), struct=False, random=False):
    """Every amount follows x. A random actor has a deviation of 1 before the tanh."""
    encoder = Encoder(blocks=(Numbers(scalings=(Scaling(column="x", centre=100, factor=0.1),)),))
    actions = Amounts(names=names, low=low, high=high, struct=struct)
    problem, learner = Problem(encoder, actions, 0.99), (SAC if random else DDPG)(hidden=())
    weights = jnp.array([[1.0] * len(names) + [0.0] * len(names) * random])
    state = learner.init(problem, jax.random.key(0))
    state = eqx.tree_at(lambda state: state.networks.actor.body.weights, state, (weights,))
    fitted, graph = learner.export(state, problem), Graph()
    manifest = Manifest(
        learner=learner.name,
        gamma=0.99,
        columns=Columns(action=",".join(names), reward="profit", continuous=True),
        features={"x": "number"},
        actions=actions,
        sampler=fitted.sampler,
        encoder=encoder,
    )
    return assemble(manifest, graph.model(fitted.to_onnx(graph, encoder.to_onnx(graph))), seed=0)


def save_tanh_run(folder):
    """Bounds [10, 30], so x = 105 gives 20 + 10 tanh(0.5) = 24.621172."""
    folder.mkdir(parents=True, exist_ok=True)
    tanh_policy().save(folder)
    return folder
