"""`trees`: fitted Q iteration (Ernst and others, 2005) on LightGBM, with pessimism.

Each round regresses r + gamma max Q(s', a') on the state and the action. Q is lowered by a
standard error for actions that such states rarely saw, as in pessimistic value iteration.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from pydantic import Field

from nextbest.arrays import Floats, Indices
from nextbest.errors import counted
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import FEW_STATES, Examples, ToOnnx, has_long_episodes
from nextbest.learners.learner import Fitted, Learner, Task
from nextbest.learners.pessimism import Pessimism, deference, held_back
from nextbest.models.boosting import PATIENCE
from nextbest.models.outcome import OutcomeModel, fit_linear
from nextbest.models.returns import returns_to_go
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.progress import advance

MOST_ROWS = 300_000  # so that a fit takes about a minute at most
MOST_PAIRS = 2_000_000  # of a state and an action, to be valued in each round
WATKINS = 0.9  # how far a target follows the log for as long as the log did as the policy would
# Pessimism and trace. Errors compound along long episodes, so targets lean on what was earned.
SHORT, LONG = (0.5, 0.0), (1.0, 0.8)
SETTLED = 0.003  # of the spread of returns
NOISIER = 3  # times the variance of the reward, from which the future is fitted apart
# Rows that all rounds together may fit, and the fewest and the most rounds. A small log can afford
# to look further ahead in the same few seconds.
ROUND_ROWS, ROUNDS = 60_000, (6, 40)
QUICK_TREES = 50  # at most, at a higher learning rate, in the rounds before the last
REFIT_GROWTH = 1.1  # the refit has a quarter more rows than the fit that told when to stop
SCEPTICAL_GAIN = 12  # times the noise: about what the best of all splits gains by chance
SAMPLED_ROWS = 1_000  # tell a share or a correlation to within a few points
SHARE_PRIOR = 0.3  # the deviation around a half that is expected of the best mix


@dataclass(frozen=True, eq=False)
class PessimisticQ:
    """A sum of regressions, less a penalty for each action that is rarer than the usual."""

    terms: list[tuple[OutcomeModel, float]]  # each with its share
    pessimism: Pessimism
    size: float  # of the penalty

    def to_onnx(self, graph: Graph, state: str) -> str:
        return self.pessimism.lowered(graph, state, *self._parts(graph, state), self.size)

    def deferring(self, examples: Examples) -> "PessimisticQ":
        """With a larger penalty, as far as the old rule's habits follow these values."""
        _, usual, values = self._sampled(examples)
        habits, effects = (each - each.mean(axis=1, keepdims=True) for each in (usual, values))
        explained = max(np.sum(habits * effects), 0) ** 2 / (np.sum(habits**2) or 1)
        return replace(self, size=self.size * deference(explained, np.sum(effects**2) - explained))

    def held_back(self, examples: Examples) -> float:
        """The share of rows in which the policy holds back from what the regressions prefer."""
        rows, usual, values = self._sampled(examples)
        state, available = examples.state[rows], examples.available[rows]
        return self.pessimism.overrules(state, usual, values, available) * bool(self.size)

    def _sampled(self, examples: Examples) -> tuple[Indices, Floats, Floats]:
        """Some rows, with their `_parts`."""
        some = np.arange(0, examples.size, examples.size // SAMPLED_ROWS + 1)
        batches = examples.outputs(
            lambda graph, state: graph.join(self._parts(graph, state)), examples.block.here[some]
        )
        places, found = map(np.concatenate, zip(*batches, strict=True))
        usual, values = np.split(found, 2, axis=1)
        return some[places], usual, values

    def _parts(self, graph: Graph, state: str) -> tuple[str, str]:
        """The old rule's probabilities, and the values."""
        shares = (graph.op("Mul", each.to_onnx(graph, state), share) for each, share in self.terms)
        usual = self.pessimism.behaviour.probabilities_to_onnx(graph, state)
        return usual, graph.op("Sum", *shares)


def common_level(td_errors: Floats, gamma: float) -> float:
    """Where nothing ends, what all values still lack. Rounds would near it only as gamma^k."""
    return float(td_errors.mean() / (1 - gamma))


def targets(
    examples: Examples, to_onnx: ToOnnx, watkins: float, peng: float
) -> tuple[Floats, Floats]:
    """Targets for the policy that is greedy in `to_onnx`, and its value of each state.

    A target takes in the next one by the share `watkins` where the log did as the policy would,
    and by the share `peng` where it did not, after the two forms of Q(lambda).
    """
    block, problem = examples.block, examples.problem
    available, taken = block.states["available"], np.zeros(len(block.states["state"]), np.intp)
    taken[block.here] = examples.action
    best, own = np.zeros((2, len(taken)))
    for rows, scores in examples.outputs(to_onnx, np.arange(len(taken))):
        best[rows] = np.where(available[rows], scores, -np.inf).max(axis=1)
        own[rows] = scores[np.arange(len(rows)), taken[rows]]
    followed = own == best
    reward, discount = block.steps["reward"], block.steps["discount"]
    if discount.all():
        best += common_level(reward + discount * best[block.there] - own[block.here], problem.gamma)
    carry = examples.onward * np.where(followed[block.there], watkins, peng)
    return returns_to_go(reward + (discount - carry) * best[block.there], carry), best


def parts(examples: Examples, target: Floats) -> list[tuple[Floats, bool]]:
    """What to fit, each with whether to be sceptical that actions change it.

    Where the future is much noisier than the reward, it would drown what actions do at once.
    The two are then fitted apart, unless they offset each other, as when a sale ends an episode.
    """
    done, problem = examples.block.steps, examples.problem
    now = done["reward"] + (1 - done["discount"]) * problem.offset / problem.scale
    later = target - now
    if examples.held is not None and 1e-9 < NOISIER * now.var() < later.var() < 1.05 * target.var():
        return [(now, False), (later, True)]
    return [(target, False)]


class Trees(Learner):
    """Linear terms and boosted trees.

    Attributes:
        rounds: Of fitted Q iteration; 1 learns from logged returns. By default it suits the log.
        trees: The most trees in a model.
        leaves: The most leaves in a tree.
        pessimism: Standard errors off a rarely tried action: 0.5, or 1 on long episodes.
        trace: How far targets follow what the log really earned: 0, or 0.8 on long episodes.
    """

    name: str = "trees"
    clips_outliers = True
    rounds: int | None = Field(None, ge=1)
    trees: int = Field(300, ge=1)
    leaves: int = Field(8, ge=2, le=256)
    pessimism: float | None = Field(None, ge=0)
    trace: float | None = Field(None, ge=0, le=1)

    def fit(self, task: Task) -> Fitted:
        data, seed = task.data, task.seed
        problem = data.problem
        most = MOST_ROWS if problem.one_step else max(50_000, MOST_PAIRS // problem.action_count)
        examples = Examples.of(data, min(most, MOST_ROWS), seed)
        rounds, wary = self.rounds or _rounds_for(data, examples.size), Pessimism.of(data, examples)
        # Errors compound along long episodes, unless states are so few that trees fit them all.
        few = len(examples.distinct_states[0]) <= FEW_STATES
        pessimism, peng = LONG if has_long_episodes(data) and not few else SHORT
        pessimism = pessimism if self.pessimism is None else self.pessimism
        peng = peng if self.trace is None else self.trace

        def fitted_to(target: Floats, final: bool) -> PessimisticQ:
            terms, noise = [], 1e-3
            for part, sceptical in parts(examples, target) if final else [(target, False)]:
                smooth, smooth_errors = self._regress(examples, part, True, final, sceptical)
                sharp, sharp_errors = self._regress(examples, part, False, final, sceptical)
                share = first_share(smooth_errors, sharp_errors)
                terms += [term for term in ((smooth, share), (sharp, 1 - share)) if term[1]]
                residual = part - smooth.linear(examples.state, examples.action)
                noise = max(noise, float(residual.std()))
            values = PessimisticQ(terms, wary, pessimism * noise)
            return values if problem.one_step else values.deferring(examples)

        target, before, done = examples.returns, np.array(np.inf), 1
        curve = [problem.offset + problem.scale * float(target.mean())]
        while done < rounds:
            advance("Growing trees", done - 1, rounds)
            done += 1
            watkins = WATKINS if done < rounds else peng
            target, best = targets(examples, fitted_to(target, False).to_onnx, watkins, peng)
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
        stopped += held_back(values.held_back(examples))
        curves = {"Mean value of the logged states, by round": curve} if done > 1 else {}
        return Fitted(
            self, to_onnx, stopped, details={"rounds": done, "trees": grown, "curves": curves}
        )

    def _regress(
        self, examples: Examples, target: Floats, smooth: bool, final: bool, sceptical: bool
    ) -> tuple[OutcomeModel, Floats]:
        """One regression, and its errors on the held-out rows.

        A `smooth` one starts from slopes and splits at random, and the other finds thresholds. One
        that is not `final` is rough, and serves only to make the next targets. In a `sceptical`
        one, an effect must stand well clear of the noise.
        """
        sample, held = examples.sample, examples.held
        linear = fit_linear(sample, target, smooth, sceptical)
        noise = np.var(target - linear(sample.state, sample.taken))
        fewest, quick = int(np.clip(examples.size // 150, 1, 20)), held is None or not final
        boosting = {
            "seed": examples.seed,
            "num_leaves": self.leaves,
            "learning_rate": 0.3 if quick else 0.1,
            "extra_trees": smooth,
            "min_data_in_leaf": fewest,
            "min_data_per_group": fewest,
            "lambda_l2": (fewest - 1) / 2,
            "min_gain_to_split": SCEPTICAL_GAIN * noise * sceptical,
            "early_stopping_round": PATIENCE // 2 if quick else PATIENCE,
            "early_stopping_min_delta": 1e-5 * target.var(),
        }
        fit = partial(OutcomeModel.fit, sample, target, linear=linear, boosting=boosting)
        model = fit(held, rounds=min(self.trees, QUICK_TREES) if quick else self.trees)
        if held is None:
            return model, np.zeros(0)
        errors = target[held] - model(sample.state[held], sample.taken[held])
        if final:
            model = fit(None, rounds=min(self.trees, round(REFIT_GROWTH * model.trees.rounds)))
        return model, errors


def first_share(first: Floats, second: Floats) -> float:
    """The first model's share in the best mix of two with these errors, drawn toward a half."""
    gap = second - first
    if (size := float(gap @ gap)) < 1e-12:
        return 0.5
    best = second @ gap / size
    error = ((second - best * gap) ** 2 @ gap**2) / size**2  # the variance of `best`
    return float(np.clip(0.5 + (best - 0.5) / (1 + error / SHARE_PRIOR**2), 0, 1))


def _rounds_for(data: Dataset, rows: int) -> int:
    """Enough to look to the end of an episode, as far as the log's size leaves time for."""
    size = data.log.size
    if data.problem.one_step:
        return 1
    affordable = int(np.clip(ROUND_ROWS // rows, *ROUNDS))
    return min(size.longest + 1, affordable) if size.terminal == size.episodes else affordable
