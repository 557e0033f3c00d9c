"""Choose what a policy recalls of an episode: the few summaries that its rows do not tell.

A row holds all that matters if, given it and the action, the past says nothing more of the reward
or of where the episode goes next. Summaries are taken one at a time while one still does. The test
is the generalised covariance measure (Shah and Peters, 2020): the mean product of two residuals.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest import memory
from nextbest.arrays import Floats, Matrix
from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.items import Items, Slates
from nextbest.data.history import MOST_STEPS, History, Past, Recall
from nextbest.data.layout import ACTION, STEP
from nextbest.data.log import Log
from nextbest.data.past import past_of
from nextbest.errors import InputError
from nextbest.models.boosting import BoostedTrees
from nextbest.models.decisions import Decisions, Describer
from nextbest.models.returns import returns_to_go

SAMPLE_ROWS = 50_000  # an effect that this many do not show is too small to change decisions
GLANCE_ROWS = 15_000  # for the hint, which every run of several steps pays for
# For the hint, in standard errors and as a share of what the action itself changes.
CLEAR_ERRORS, CLEAR_SIZE = 5.0, 0.25
MOST_RECALLS = 8
MOST_MARKED = 8  # of the commonest actions, each counted by itself
MOST_MISSES = 2  # summaries that looked promising and then failed the test
SURE = 4.0  # standard errors; among some thousand comparisons, chance seldom gets this far
FAINT = 2.0  # the same; less than this adds nothing to the case for a summary
UNTOLD = 0.05  # of a summary's variance; if the row tells all but this, the rest is a model's error
ROUNDS = 40  # of boosting, which stops sooner where only noise is left
RUNS = 30, 400  # the fewest and the most runs of rows that a standard error is taken over
BINNED_ROWS = 2_000  # finding the bins on more would cost as much as the boosting

Summary = tuple[str, int]
Values = NDArray[Any]  # in single precision where they are many

DECISIONS = Recall(summary="sum")
# Each summary with its window. A window that covers every episode would repeat "so far".
LINEAR = [("lag", n) for n in (1, 2, 3, 4)] + [("sum", n) for n in (2, 3, 4, 6, 12, MOST_STEPS)]
LINEAR += [("fading", 6), ("fading", 12), ("fading", 36)]
GLANCED = [("lag", 1), ("sum", 3), ("sum", MOST_STEPS)]
OF_FLAGS, OF_NUMBERS = [("recency", MOST_STEPS), ("streak", MOST_STEPS)], [("mean", MOST_STEPS)]


@dataclass(frozen=True)
class Clue:
    """A summary that tells what the rows do not."""

    recall: Recall
    errors: float  # how many standard errors its effect is from none
    size: float  # that effect's spread, over the spread of what the action itself changes


def choose_history(log: Log, gamma: float) -> History:
    """The step is always worth knowing, unless a column tells it."""
    if obstacle := _obstacle(log):
        raise InputError(f"--history counts an episode's earlier actions, but {obstacle}.")
    screen = Screen(log, gamma, SAMPLE_ROWS, LINEAR)
    found = [clue.recall for clue in islice(screen.clues(), MOST_RECALLS)]
    return History(recalls=(*found, *[DECISIONS] * (not screen.tells_the_step)))


def history_hint(log: Log, gamma: float) -> str | None:
    """For a run without history, where it would clearly help."""
    if log.history or _obstacle(log):
        return None
    clue = next(Screen(log, gamma, GLANCE_ROWS, GLANCED).clues(), None)
    if clue is None or clue.errors < CLEAR_ERRORS or clue.size < CLEAR_SIZE:
        return None
    return (
        f"What a decision earns depends on its episode's past ({clue.recall.words}), and no "
        "column tells the policy that. Train with --history, which would clearly help."
    )


def _obstacle(log: Log) -> str | None:
    if log.size.longest < 2:
        return "every episode has one decision. Name the episodes with --episode, or leave it out"
    if isinstance(log.actions, Slates) or (isinstance(log.actions, Items) and not log.actions.key):
        return (
            "a slate, or an item without a key, has no one name to count. Leave it out, and add a "
            "column that lists what the episode was shown before"
        )
    return None


def candidates(done: Sequence[Recall], longest: int, linear: Sequence[Summary]) -> list[Recall]:
    """`done` has a mark for each amount, or for each common action from the commonest down."""
    flags = [each for each in done if each.action is not None]
    others = [each.model_copy(update={"other": True}) for each in flags]
    earned = [Recall(summary="lag", reward=True, action=each.action) for each in flags]
    plans = [(mark, [*linear, *OF_FLAGS]) for mark in (*flags, *others * (len(flags) > 2))]
    plans += [(mark, [*linear, *OF_NUMBERS]) for mark in done if mark.amount is not None]
    plans += [(Recall(summary="lag", reward=True), [*linear, *OF_NUMBERS])]
    plans += [(mark, [("lag", 1), ("sum", MOST_STEPS)]) for mark in earned]
    return [
        Recall.model_validate(mark.model_dump() | {"summary": summary, "steps": steps})
        for mark, summaries in plans
        for summary, steps in summaries
        if steps < longest - (summary == "sum") or steps == MOST_STEPS or summary == "fading"
    ]


class Screen:
    """A sample of a log, with what its rows leave unexplained."""

    def __init__(self, log: Log, gamma: float, most: int, linear: Sequence[Summary]) -> None:
        most = min(most, memory.SAMPLE // (len(log.features) + 10))
        rows = log.sample(most).drop_nulls(ACTION).head(2 * most)  # one episode may be the log
        step = rows.select(STEP).to_numpy().astype(np.float32)
        self.past = past_of(log, rows)
        self.seen = Describer(rows, log.features, sequential=False)(rows, step, step[:, :0], 0)
        self.done = _action_marks(log, self.past)
        self.recalls = candidates(self.done, log.size.longest, linear)
        self.gamma = gamma

    @property
    def tells_the_step(self) -> bool:
        *columns, step = _standardised(self.seen.state).T
        return not step.any() or any(abs(np.mean(step * each)) > 0.999 for each in columns)

    def clues(self) -> Iterator[Clue]:
        """The strongest first, each tested beside those before it."""
        seen, past, state = self.seen, self.past, self.seen.state
        done = _standardised(np.column_stack([mark.marks(past) for mark in self.done]))
        known = np.hstack([state, done])
        outcomes = _outcomes(seen, self.gamma)
        left, stakes = _unexplained(seen, known, outcomes, done.shape[1])
        # A summary may move an outcome by itself, or change what an action does to it.
        chance = done - _fit(seen, state, done).fitted.reshape(done.shape)
        ways = np.column_stack([np.ones(len(seen), np.float32), chance.astype(np.float32)])
        pool = np.empty((len(seen), len(self.recalls)), np.float32, order="F")
        for place, recall in enumerate(self.recalls):
            pool[:, place] = _standardised(recall.values(past))
        fresh, misses = _less_linear(pool, known), 0
        # Earlier rewards foretell later ones wherever a model is rough, which changes no choice.
        counts = np.ones((len(self.recalls), 1, ways.shape[1]), bool)
        counts[[recall.reward for recall in self.recalls], :, 0] = False
        while misses < MOST_MISSES:
            signals = (left[:, :, None] * ways[:, None]).astype(np.float32)
            counts[fresh.var(axis=0) < UNTOLD] = False
            rough = self._errors(fresh, signals) * counts
            evidence = np.where(rough > FAINT, rough**2, 0).sum(axis=(1, 2))
            if not (evidence := evidence * (rough >= SURE).any(axis=(1, 2))).any():
                return
            best = int(evidence.argmax())
            own = _less_linear(pool[:, [best]], known)
            own -= _fit(seen, known, own[:, 0]).fitted[:, None]
            errors, counts[best] = self._errors(own, signals)[0] * counts[best], False
            if errors.max() < SURE or own.var() < UNTOLD:
                misses += 1
                continue
            spreads = (ways * own).std(axis=0) + 1e-9
            effects = (errors >= SURE) * abs(np.mean(signals * own[..., None], axis=0)) / spreads
            effects[1:, 0] = 0  # it may foretell later rows and yet change no choice
            yield Clue(self.recalls[best], float(errors.max()), float(effects.max() / stakes))
            known = np.hstack([known, pool[:, [best]]])
            left = _less_linear(left, np.hstack([known, ways * pool[:, [best]]]))
            left = np.column_stack([each - _fit(seen, known, each).fitted for each in left.T])
            fresh = _less_linear(fresh, fresh[:, [best]])

    def _errors(self, pool: Matrix, signals: Matrix) -> Floats:
        """[summary, outcome, way]: by how many standard errors each mean product is off 0.

        Neighbouring rows share their return, so errors are taken over runs of rows. Unlike
        episodes, there are enough of those in a log of a few long episodes too.
        """
        runs = int(np.clip(self.seen.first.sum(), *RUNS))
        flat = signals.reshape(len(signals), -1)
        pairs = zip(np.array_split(pool, runs), np.array_split(flat, runs), strict=True)
        sums = np.array([some.T @ own for some, own in pairs], np.float64)
        errors = abs(sums.sum(axis=0)) / np.sqrt(runs * sums.var(axis=0) + 1e-3)
        return np.asarray(errors.reshape(-1, *signals.shape[1:]))


def _action_marks(log: Log, past: Past) -> list[Recall]:
    if isinstance(log.actions, Amounts):
        return [Recall(summary="lag", amount=name) for name in log.actions.names[:MOST_MARKED]]
    counts = pl.Series("label", past.labels, pl.String).value_counts()
    common = counts.sort("count", "label", descending=[True, False])["label"][:MOST_MARKED]
    return [Recall(summary="lag", action=label) for label in common]


def _outcomes(seen: Decisions, gamma: float) -> Floats:
    """The reward, the change in the row's value, and the return.

    The first two show at once what the noise of the return would drown. Only the return shows
    what an action does to a state that no later row tells either.
    """
    discount = np.where(seen.last, 0.0, gamma)
    reward = _standardised(seen.reward, np.float64)
    returns = returns_to_go(reward + seen.reward.mean() / (seen.reward.std() or 1), discount)
    left = _less_linear(returns[:, None], seen.state)[:, 0]
    value = returns - (left - _fit(seen, seen.state, left).fitted)
    return np.column_stack([reward, discount * np.roll(value, -1) - value, returns - value])


def _unexplained(
    seen: Decisions, known: Matrix, outcomes: Floats, marks: int
) -> tuple[Floats, float]:
    """What a row and its action leave of the outcomes, and the spread of what the action does."""
    swapped = known.copy()
    swapped[:, -marks:] = np.random.default_rng(0).permutation(known[:, -marks:])
    slopes = _slopes(known, outcomes)
    left = outcomes - outcomes.mean(axis=0) - (known - known.mean(axis=0)) @ slopes
    changes = (swapped - known) @ slopes
    for place in range(left.shape[1]):
        model = _fit(seen, known, left[:, place])
        changes[:, place] += model.scale * model.trees(swapped) - model.fitted
        left[:, place] -= model.fitted
    return left, float(np.sqrt((changes[:, :2] ** 2).sum(axis=1).mean() / 2)) or 1e-9


@dataclass(frozen=True)
class _Regression:
    trees: BoostedTrees
    scale: float

    @property
    def fitted(self) -> Floats:
        return self.scale * self.trees.fitted


def _fit(seen: Decisions, rows: Matrix, target: Values) -> _Regression:
    """Of a target whose mean is 0. Splits must be significant, so residuals stay nearly whole."""
    scale, outputs = float(target.std()) or 1.0, target.size // len(target)
    trees = BoostedTrees.start(
        rows, seen.categorical, outputs, learning_rate=0.4, bin_construct_sample_cnt=BINNED_ROWS
    )
    wanted = target.reshape(trees.fitted.shape) / scale
    for _ in range(ROUNDS // outputs + 2):
        missed = trees.fitted - wanted
        noise = np.full(missed.shape, missed.var() + 1e-3)
        if not trees.grow(missed / noise, 1 / noise):
            break
    return _Regression(trees, scale)


def _slopes(inputs: Matrix, targets: Values) -> Floats:
    centred = inputs - inputs.mean(axis=0, dtype=np.float64)
    gram = centred.T @ centred
    ridge = np.diag(1e-6 * gram.diagonal() + 1e-9)  # flags that add up to 1 are collinear
    return np.linalg.solve(gram + ridge, centred.T.astype(targets.dtype) @ targets)


def _less_linear(targets: Values, inputs: Matrix) -> Values:
    fitted = (inputs - inputs.mean(axis=0)) @ _slopes(inputs, targets).astype(targets.dtype)
    return np.asarray(targets - targets.mean(axis=0) - fitted, targets.dtype)


def _standardised(values: Values, dtype: type = np.float32) -> Values:
    spread = values.std(axis=0, dtype=np.float64)
    centred = values - values.mean(axis=0, dtype=np.float64)
    return np.asarray(centred / np.where(spread > 0, spread, np.inf), dtype)
