"""The boldest step from the old rule that a log can prove (after Thomas and others, 2015).

The policy is pi(a | s) proportional to mu(a | s) exp(Q(s, a) / T), so it leaves the old rule most
where that gains most. That is a softmax of Q + T log mu, which is served like any other policy.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import polars as pl
from scipy.optimize import brentq

from nextbest import memory
from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.actions.choices import Choices, availability
from nextbest.data.actions.kinds import Actions
from nextbest.data.layout import ACTION, AVAILABLE, PROPENSITY, ROW
from nextbest.data.log import Log, Parts
from nextbest.evaluation.kinds.choices import probabilities
from nextbest.evaluation.kinds.registry import served
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.target import Target
from nextbest.evaluation.verdict import Assessment
from nextbest.learners.learner import Fitted, Learner, Task
from nextbest.models.behaviour import as_decisions, fit_choice_behaviour, imitate
from nextbest.policy.features.encoder import Encoder, run_rows
from nextbest.policy.features.graph import Graph, Outputs, Session
from nextbest.policy.policy import Policy
from nextbest.policy.samplers import Sampler
from nextbest.progress import advance
from nextbest.significance import FEWEST_EFFECTIVE
from nextbest.spec import Spec

SAMPLE_ROWS = 40_000  # the steps are coarse, so a larger rehearsal would pick the same one
# Shares of the gain that the scores expect. The boldest still explores, so its journal can teach.
STEPS = 0.15, 0.3, 0.45, 0.6, 0.75, 0.9
# Half-widths by which a rehearsed lift must clear 0. The first passes four verdicts in five. The
# second is added for each factor of e that weights take off the effective sample size, since a
# rehearsal that rests on few episodes says less about the verdict.
MARGIN, LOPSIDED_MARGIN = 1.4, 0.7
EVEN = 0.5  # of the episodes, as an effective sample size
SPARE = 2  # times the effective sample size that a verdict needs
SELDOM = 0.15  # of the episodes; with a smaller effective size, a smaller step gains much precision
FEWEST_POINTED = 2 * SPARE * FEWEST_EFFECTIVE  # episodes; half of fewer would prove nothing

OldRule = Callable[[Graph, str], str]  # from the encoded state to log mu, less the likeliest's


@dataclass(frozen=True)
class TiltedPolicies:
    """The learner's scores and log mu, for some rows. Every step lies between the two."""

    rows: pl.Series  # in order
    scores: Floats
    usual: Floats
    available: Flags
    taken: Indices

    def probabilities(self, temperature: float) -> Floats:
        logits = self.usual - self._regret / temperature
        return Sampler(name="softmax").probabilities(logits, self.available)

    def temperature(self, share: float) -> float:
        """That at which the scores expect this share of what always taking the best would gain."""
        if not (whole := self._lost(math.inf)) > 0:
            return 1.0  # the scores are all alike, and any temperature gives the old rule

        def excess(log_temperature: float) -> float:
            return 1 - self._lost(math.exp(log_temperature)) / whole - share

        gaps = self._regret[self._regret > 0]
        ends = math.log(gaps.min() / 1e3), math.log(gaps.max() * 1e3)
        return math.exp(brentq(excess, *ends, xtol=0.01))

    @cached_property
    def _regret(self) -> Floats:
        best = np.where(self.available, self.scores, -np.inf).max(axis=1, keepdims=True)
        return np.where(self.available, best - self.scores, 0)

    def _lost(self, temperature: float) -> float:
        """An action that the log never took scores far below the rest, so regrets are capped."""
        lost = self.probabilities(temperature) * np.minimum(self._regret, self._most_regret)
        return float(lost.sum(axis=1).mean())

    @cached_property
    def _most_regret(self) -> float:
        return float(self._regret[np.arange(len(self.rows)), self.taken].max())


def _step(tilts: TiltedPolicies, share: float) -> Target:
    chances = tilts.probabilities(tilts.temperature(share))
    return Target("a cautious step", partial(_looked_up, tilts.rows, chances))


def _looked_up(known: pl.Series, chances: Floats, rows: pl.DataFrame, available: Flags) -> Floats:
    return chances.take(known.search_sorted(rows[ROW]).to_numpy(), axis=0)


def cautious_obstacle(spec: Spec, learner: Learner, actions: Actions) -> str | None:
    """Why these settings allow no cautious policy, with the way out."""
    if not isinstance(actions, Choices):
        return (
            f"shifts the chances of a few named actions, but this log has {actions.noun}. "
            "Leave it out"
        )
    if spec.sampler:
        return "sets each action's chance itself. Leave out [sampler]; serve --explore still works"
    if spec.all_limits:
        return (
            "cannot keep limits, which may demand a larger step than the log can prove. "
            "Leave out one of the two; --costs alone works"
        )
    if learner.name == "rules":
        return "makes a random policy, which no rules could state. Use another learner"
    return None


def is_out_of_reach(found: Evaluation | Assessment) -> bool:
    """Whether the log so seldom acts as the policy would that more of it would hardly help."""
    return (found.effective_sample_size or 0) < SELDOM * found.episodes


def is_too_far(assessment: Assessment) -> bool:
    """Whether the log lacks actions like the policy's, but could prove a smaller step."""
    lacking = is_out_of_reach(assessment) or assessment.is_hidden_by_untried
    is_sound = all(doubt.kind == "little_overlap" for doubt in assessment.doubts)
    return lacking and is_sound and assessment.episodes >= FEWEST_POINTED


def cautious(
    fitted: Fitted, task: Task, like: Log, judged: int, rival: Policy | None = None
) -> Fitted:
    """The verdict will rest on `judged` other episodes, of the rule that made those of `like`.

    The step starts from a `rival` that is to be beaten, unless that has no chances to shift.
    """
    encoder, gamma = task.data.problem.encoder, task.data.problem.gamma
    rows = min(SAMPLE_ROWS, memory.SMALL_SAMPLE // like.actions.count)
    like = replace(like, parts=Parts((like.sample(rows, task.seed).lazy(),)))
    against = served(rival, like) if rival else None
    start = against if rival and rival.manifest.sampler.explores else None
    old_rule = _old_rule(like, encoder, task.seed, start)
    nuisances = Nuisances(like, gamma, task.seed, task.data.executor)
    tilts = _tilts(like, encoder, fitted, old_rule)
    growth = (judged or like.size.episodes) / like.size.episodes

    @cache
    def rehearsed(share: float) -> Assessment:
        advance("Rehearsing the verdict")
        return Assessment(Scores(nuisances, _step(tilts, share), against))

    share, why = boldest(rehearsed, like.sign, growth)
    temperature = tilts.temperature(share)

    def to_onnx(graph: Graph, state: str) -> Outputs:
        outputs = fitted.to_onnx(graph, state)
        scores, shape = outputs["scores"]
        pull = graph.op("Mul", old_rule(graph, state), temperature)
        return {**outputs, "scores": (graph.op("Add", scores, pull), shape)}

    said = f"The cautious policy goes {share:.0%} of the way from the old rule to the learned one"
    return replace(
        fitted,
        to_onnx=to_onnx,
        rules=None,
        sampler=Sampler(name="softmax", temperature=temperature),
        stopped=f"{fitted.stopped} {said}, {why}.".lstrip(),
    )


def boldest(
    rehearsed: Callable[[float], Assessment], sign: int, growth: float
) -> tuple[float, str]:
    """The step to take, and why. Bisection rehearses no more than three."""
    failed = bisect_left(STEPS, True, 1, key=lambda s: not promising(rehearsed(s), sign, growth))
    if failed > 1:
        return STEPS[failed - 1], "which is as far as this log is likely to prove"
    # While weights are even, lift and noise shrink together, and a smaller step proves no better.
    second = rehearsed(STEPS[1])
    even = (
        second.lift.low is not None and (second.effective_sample_size or 0) > EVEN * second.episodes
    )
    return STEPS[even], "though this log may be too small to prove even that"


def promising(rehearsal: Assessment, sign: int, growth: float) -> bool:
    """Whether `growth` times as many such episodes would very likely prove the lift."""
    lift, size = rehearsal.lift.times(sign), rehearsal.effective_sample_size or 0
    if lift.value is None or lift.low is None or growth * size < SPARE * FEWEST_EFFECTIVE:
        return False
    margin = MARGIN + LOPSIDED_MARGIN * math.log(rehearsal.episodes / size)
    return math.sqrt(growth) * lift.value > margin * (lift.value - lift.low)


def _old_rule(log: Log, encoder: Encoder, seed: int, known: Target | None) -> OldRule:
    """As far as the policy's own columns tell it, since the run must serve by itself."""
    seen = as_decisions(log.sample(memory.BLOCK // encoder.width, seed).drop_nulls(ACTION), encoder)
    if not log.has_propensities and known is None:
        return fit_choice_behaviour(seen, log.actions.count).to_onnx
    available = availability(seen.rows[AVAILABLE], log.actions.count)
    taken, propensity = seen.rows[ACTION].to_numpy(), seen.rows[PROPENSITY].fill_null(1).to_numpy()
    chance = propensity
    if known:
        chance = probabilities(known, seen.rows, available)[np.arange(len(seen)), taken]
    return imitate(seen.state, seen.categorical, available, taken, chance, propensity).to_onnx


def _tilts(log: Log, encoder: Encoder, fitted: Fitted, old_rule: OldRule) -> TiltedPolicies:
    rows, graph = pl.concat(log.parts).drop_nulls(ACTION).sort(ROW), Graph()
    state = encoder.to_onnx(graph)
    scores, shape = fitted.to_onnx(graph, state)["scores"]
    model = graph.model({"scores": (scores, shape), "usual": (old_rule(graph, state), shape)})
    found = run_rows(Session(model), encoder.pack, rows)
    available = availability(rows[AVAILABLE], log.actions.count)
    learned, usual = (each.astype(float) for each in found.values())
    return TiltedPolicies(rows[ROW], learned, usual, available, rows[ACTION].to_numpy())
