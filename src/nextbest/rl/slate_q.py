"""SlateQ (Ie and others, 2019): a click model, and the long-term value of each item if taken.

A slate is worth its items' values, weighed by their chances of being the one taken. That holds
where the reward and the next state depend on what was taken, and not on what else was shown.
"""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field

from nextbest.data.actions.items import Slates
from nextbest.learners.learner import Fitted, Task
from nextbest.learners.problem import Problem, Rows, Transitions
from nextbest.policy.features.encoder import CANDIDATES
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.policy.samplers import Sampler
from nextbest.rl.dqn import QState, TargetLearner
from nextbest.rl.gradient import Stats
from nextbest.rl.heads import PairNetwork
from nextbest.rl.logged import fit_on_log
from nextbest.rl.losses import REFINEMENTS, Scalar, best_slate, click_loss, slate_value
from nextbest.rl.optimiser import GroupLasso

CLICK_NOISE = 0.5  # about the error in the chance of one click
SUREST = 15.0  # a bound on logits, which a log where someone always clicks would push up for ever
Each = Float[Array, "row item"]


class SlateNetwork(eqx.Module):
    pairs: PairNetwork  # its two atoms are a click's logit and a value
    places: Float[Array, "place"]  # what each place in a logged slate adds to the logit
    size: int = eqx.field(static=True)  # of the slates to serve

    def __call__(self, state: Rows, candidates: Rows) -> tuple[Each, Each, Float[Array, "row"]]:
        """Each item's logit, what taking it adds, and the value of taking nothing."""
        common, own = self.pairs.parts(state, candidates)
        logits = jnp.clip(common[:, :1] + own[..., 0], -SUREST, SUREST)
        return logits, own[..., 1], common[:, 1]

    def notice(self) -> Float[Array, "place"]:
        """Places past the log's last are taken to be like it."""
        return jnp.exp(self.places[np.minimum(np.arange(self.size), len(self.places) - 1)])


class SlateQ(GroupLasso, TargetLearner):
    """Learns who clicks what, and what each click is worth.

    Attributes:
        double: Whether one network picks the next slate, and the other values it.
        target_every: Updates between copies to the target network.
    """

    name: str = "slate-q"
    double: bool = True
    target_every: int = Field(100, ge=1)

    @property
    def lag(self) -> int:
        return self.target_every

    def fit(self, task: Task) -> Fitted:
        return fit_on_log(self, task)

    def init(self, problem: Problem, key: PRNGKeyArray) -> QState:
        assert isinstance(problem.actions, Slates)
        assert problem.items is not None
        slots = problem.encoder.slots, problem.items.encoder.slots
        pairs = PairNetwork(*slots, self.hidden, 2, True, key, self.module)
        network = SlateNetwork(pairs, jnp.zeros(problem.actions.size), problem.items.served)
        return QState.of(network, self, problem.one_step)

    def following(self, state: QState, batch: Transitions) -> Float[Array, "row"]:
        if state.target is None:
            return jnp.zeros_like(batch.reward)
        following = batch.next_state, batch.next_candidates
        logits, judged, idle = state.target(*following)
        logits, chosen, _ = state.network(*following) if self.double else (logits, judged, idle)
        pick = partial(best_slate, notice=state.network.notice())
        slate, shown = jax.vmap(pick)(jnp.exp(logits), chosen, batch.next_available)
        added = jax.vmap(slate_value)(shown, jnp.take_along_axis(judged, slate, axis=1))
        return jnp.asarray(idle + added)

    def targets(self, batch: Transitions, following: Rows) -> Rows:
        return batch.reward + batch.discount * following

    def batch_loss(
        self, network: SlateNetwork, batch: Transitions, following: Rows, updates: Rows
    ) -> tuple[Scalar, Stats]:
        targets = self.targets(batch, following)
        places = jnp.arange(len(network.places))  # the logged slate comes first among candidates
        logits, added, idle = network(batch.state, batch.candidates[:, : len(places)])
        shown = places < batch.shown[:, None]
        surprise = jax.vmap(click_loss)(logits + network.places, shown, batch.clicked)
        taken = idle + jnp.where(places == batch.clicked[:, None], added, 0).sum(axis=1)
        loss = jnp.mean(batch.weight * (surprise + optax.l2_loss(targets - taken)))
        stats = Stats(loss, taken.mean(), jnp.abs(targets - taken))
        if self.lasso:
            error = jnp.hypot(targets - taken, CLICK_NOISE)
            loss += self.pressure(error, batch.weight, updates) * network.pairs.lasso()
        return loss, stats

    def act(
        self, state: QState, observed: Rows, available: Rows, noise: Rows, key: PRNGKeyArray
    ) -> Rows:
        raise TypeError("slate-q learns from logs alone")

    def export(self, state: QState, problem: Problem) -> Fitted:
        to_onnx = partial(slates_to_onnx, jax.device_get(state.network), problem)
        return Fitted(self, to_onnx, sampler=Sampler(name="top-k", k=state.network.size))


def slates_to_onnx(network: SlateNetwork, problem: Problem, graph: Graph, state: str) -> Outputs:
    """Scores whose top k are `best_slate`, beside the two parts that they are made of."""
    common, own = network.pairs.parts_to_onnx(graph, state)
    assert common is not None
    logits, added, usual, idle = (
        graph.op("Gather", part, graph.integers(atom), axis=2)
        for part in (own, common)
        for atom in (0, 1)
    )
    clicks = graph.op("Exp", graph.op("Clip", graph.op("Add", logits, usual), -SUREST, SUREST))
    listed = graph.op("GreaterOrEqual", CANDIDATES, graph.integers(0))
    spare, across = graph.zeros(CANDIDATES, network.size), graph.integers([1])
    # Spare places, which nobody clicks, fill a slate that has too few candidates.
    open_clicks = graph.join([graph.op("Where", listed, clicks, 0), spare])
    values, last = graph.join([added, spare]), graph.op("Sub", spare, np.inf)
    scores = graph.op("Mul", clicks, added)
    for _ in range(REFINEMENTS):
        ranked = graph.join([graph.op("Where", listed, scores, -np.inf), last])
        _, slate = graph.ops(2, "TopK", ranked, graph.integers([network.size]))
        shown, added_values = (
            graph.op("GatherElements", t, slate, axis=1) for t in (open_clicks, values)
        )
        shown = graph.op("Mul", shown, network.notice())
        total = graph.op("ReduceSum", graph.op("Mul", shown, added_values), across)
        value = graph.op("Div", total, graph.op("Add", graph.op("ReduceSum", shown, across), 1))
        scores = graph.op("Mul", clicks, graph.op("Sub", added, value))
    shape = (ROWS, "actions")
    return {
        "scores": (graph.op("Mul", scores, problem.scale), shape),
        "clicks": (clicks, shape),
        "values": (problem.unscaled_to_onnx(graph, graph.op("Add", added, idle)), shape),
    }
