"""`trees`: fitted Q iteration (Ernst and others, 2005) on LightGBM, with pessimism.

Each round regresses r + gamma max Q(s', a') on the state and the action. Q is lowered by a
standard error for actions that such states rarely saw, as in pessimistic value iteration.
"""

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from nextbest.arrays import Floats
from nextbest.errors import counted
from nextbest.features.graph import ROWS, Graph, Outputs
from nextbest.learners.examples import Examples, ToOnnx, has_long_episodes
from nextbest.learners.regression import Growth, QRegression, first_share, regress
from nextbest.learners.states import FEW_STATES
from nextbest.maths.returns import returns_to_go
from nextbest.models.behaviour.choices import ChoiceBehaviour
from nextbest.progress import advance
from nextbest.training.behaviour import fit_behaviour
from nextbest.training.dataset import Dataset
from nextbest.training.learner import Fitted, Learner
from nextbest.training.task import Task

MOST_ROWS = 300_000  # so that a fit takes about a minute at most
MOST_PAIRS = 2_000_000  # of a state and an action, to be valued in each round
TRACE = 0.9  # how far a target follows the log for as long as the log did as the policy would
# Pessimism and trace. Errors compound along long episodes, so targets lean on what was earned.
SHORT, LONG = (0.5, 0.0), (1.0, 0.8)
SETTLED = 0.003  # of the spread of returns
UNKNOWN = 5  # spreads of returns, taken off an action that such states never saw
NEVER = 0.1  # with fewer visits than this nearby, an action counts as never tried there

# A larger log is cut into more neighbourhoods, which also hold more rows each. Regression in a few
# dimensions is at its best when a neighbourhood holds about this power of the rows.
NEARBY_POWER = 0.6
NOISIER = 3  # times the variance of the reward, from which the future is fitted apart
# Rows that all rounds together may fit, and the fewest and the most rounds. A small log can afford
# to look further ahead in the same few seconds.
ROUND_ROWS, ROUNDS = 60_000, (6, 40)
CHECKED_ROWS = 10_000  # are enough to find where the log's actions stop
MOST_NEVER = 0.1  # no action that is likelier than this counts as never tried


@dataclass(frozen=True, eq=False)
class PessimisticQ:
    """A sum of regressions, less a penalty for each action that is rarer than the usual."""

    terms: list[tuple[QRegression, float]]  # each with its share
    behaviour: ChoiceBehaviour
    nearby: float  # rows that a state's value is in effect learned from
    never: float  # an action that is less likely than this counts as never tried
    pessimism: float  # taken off an action that was tried once nearby

    def to_onnx(self, graph: Graph, state: str) -> str:
        shares = (graph.op("Mul", each.to_onnx(graph, state), share) for each, share in self.terms)
        mean = graph.op("Sum", *shares)
        if not self.pessimism:
            return mean
        probability = self.behaviour.probabilities_to_onnx(graph, state)
        error = graph.op(
            "Pow", graph.op("Add", graph.op("Mul", probability, self.nearby), 0.25), -0.5
        )
        unknown = graph.cast(graph.op("Less", probability, self.never), np.float32)
        penalty = graph.op(
            "Add", graph.op("Mul", error, self.pessimism), graph.op("Mul", unknown, UNKNOWN)
        )
        least = graph.op("ReduceMin", penalty, graph.integers([1]))
        return graph.op("Sub", mean, graph.op("Sub", penalty, least))


def never_taken(examples: Examples, behaviour: ChoiceBehaviour, nearby: float) -> float:
    """The probability below which the log all but never took an open action, or else 0.

    Boosting only approaches 0, and stops short of it where the behaviour policy was certain.
    """
    edges = np.append(0, np.geomspace(1e-6, MOST_NEVER, 50))
    rows = np.random.default_rng(0).permutation(examples.size)[:CHECKED_ROWS]
    expected, seen = np.zeros((2, len(edges) - 1))
    for places, found in examples.outputs(
        behaviour.probabilities_to_onnx, examples.block.here[rows]
    ):
        offered = found[examples.available[rows[places]]]
        expected += np.histogram(offered, edges, weights=offered)[0]
        seen += np.histogram(found[np.arange(len(places)), examples.action[rows[places]]], edges)[0]
    # Far fewer were taken than the model expects, both up to a band and within it.
    absent = (seen.cumsum() + 0.5 <= 0.15 * expected.cumsum()) & (seen <= 0.3 * expected + 1)
    # Or none was taken, and not one would be expected among a state's neighbours.
    absent |= (seen.cumsum() == 0) & (edges[1:] < 1 / nearby)
    return float(edges[1:][absent].max(initial=0))


def common_level(td_errors: Floats, gamma: float) -> float:
    """Where nothing ends, what all values still lack. Rounds would near it only as gamma^k."""
    return float(td_errors.mean() / (1 - gamma))


def targets(
    examples: Examples, to_onnx: ToOnnx, trace: float, stray: float
) -> tuple[Floats, Floats]:
    """Targets for the policy that is greedy in `to_onnx`, and its value of each state.

    A target takes in the next one by the share `trace` where the log did as the policy would
    (Watkins's rule), and by the share `stray` where it did not (Peng's).
    """
    block, problem = examples.block, examples.problem
    available, taken = block.seen["available"], np.zeros(len(block.seen["state"]), np.intp)
    taken[block.here] = examples.action
    best, own = np.zeros((2, len(taken)))
    for rows, scores in examples.outputs(to_onnx, np.arange(len(taken))):
        best[rows] = np.where(available[rows], scores, -np.inf).max(axis=1)
        own[rows] = scores[np.arange(len(rows)), taken[rows]]
    followed = own == best
    reward, discount = block.done["reward"], block.done["discount"]
    if discount.all():
        best += common_level(reward + discount * best[block.there] - own[block.here], problem.gamma)
    carry = examples.onward * np.where(followed[block.there], trace, stray)
    return returns_to_go(reward + (discount - carry) * best[block.there], carry), best


def parts(examples: Examples, target: Floats) -> list[tuple[Floats, bool]]:
    """What to fit, each with whether to be sceptical that actions change it.

    Where the future is much noisier than the reward, it would drown what actions do at once.
    The two are then fitted apart, unless they offset each other, as when a sale ends an episode.
    """
    done, problem = examples.block.done, examples.problem
    now = done["reward"] + (1 - done["discount"]) * problem.offset / problem.scale
    later = target - now
    if examples.held is not None and 1e-9 < NOISIER * now.var() < later.var() < 1.05 * target.var():
        return [(now, False), (later, True)]
    return [(target, False)]


class Trees(Learner):
    name: str = "trees"
    rounds: int | None = Field(None, ge=1)  # without it, by the length of episodes and of the log
    trees: int = Field(300, ge=1)  # at most, in each model
    leaves: int = Field(8, ge=2, le=256)
    pessimism: float | None = Field(None, ge=0)  # standard errors off a rarely tried action
    trace: float | None = Field(None, ge=0, le=1)  # how far targets follow what was really earned

    def fit(self, task: Task) -> Fitted:
        data, seed = task.data, task.seed
        problem = data.problem
        most = MOST_ROWS if problem.one_step else max(50_000, MOST_PAIRS // problem.action_count)
        examples = Examples.of(data, min(most, MOST_ROWS), seed)
        rounds, nearby = (
            self.rounds or _rounds_for(data, examples.size),
            examples.size**NEARBY_POWER,
        )
        behaviour = fit_behaviour(data.log, problem.encoder, seed, masked=False)
        never = max(never_taken(examples, behaviour, nearby), NEVER / nearby)
        # Errors compound along long episodes, unless states are so few that trees fit them all.
        few = len(examples.sorts[0]) <= FEW_STATES
        pessimism, stray = LONG if has_long_episodes(data) and not few else SHORT
        pessimism = pessimism if self.pessimism is None else self.pessimism
        stray = stray if self.trace is None else self.trace

        def fitted_to(target: Floats, final: bool) -> PessimisticQ:
            terms, noise = [], 1e-3
            for part, sceptical in parts(examples, target) if final else [(target, False)]:
                growth = Growth(self.leaves, self.trees, final, sceptical)
                smooth, sharp = (regress(examples, part, kind, growth) for kind in (True, False))
                share = first_share(smooth.misses, sharp.misses)
                terms += [term for term in ((smooth, share), (sharp, 1 - share)) if term[1]]
                noise = max(noise, float(smooth.linear.left.std()))
            return PessimisticQ(terms, behaviour, nearby, never, pessimism * noise)

        target, before, done = examples.returns, np.array(np.inf), 1
        curve = [problem.offset + problem.scale * float(target.mean())]
        while done < rounds:
            advance("Growing trees", done - 1, rounds)
            done += 1
            trace = TRACE if done < rounds else stray
            target, best = targets(examples, fitted_to(target, False).to_onnx, trace, stray)
            curve.append(problem.offset + problem.scale * float(best.mean()))
            if np.abs(best - before).max() < SETTLED:
                break
            before = best
        values = fitted_to(target, True)

        def to_onnx(graph: Graph, state: str) -> Outputs:
            scores = problem.unscaled_to_onnx(graph, values.to_onnx(graph, state))
            return {"scores": (problem.untried_last_to_onnx(graph, scores), (ROWS, "actions"))}

        grown = sum(each.trees.rounds for each, _ in values.terms)
        stopped = (
            f"Grew {counted(grown, 'tree')} on {counted(examples.size, 'row')}, "
            f"in {counted(done, 'round')} of fitted Q iteration."
        )
        curves = {"Mean value of the logged states, by round": curve} if done > 1 else {}
        return Fitted(
            self, to_onnx, stopped, details={"rounds": done, "trees": grown, "curves": curves}
        )


def _rounds_for(data: Dataset, rows: int) -> int:
    """Enough to look to the end of an episode, as far as the log's size leaves time for."""
    size = data.log.size
    if data.problem.one_step:
        return 1
    affordable = int(np.clip(ROUND_ROWS // rows, *ROUNDS))
    return min(size.longest + 1, affordable) if size.terminal == size.episodes else affordable
