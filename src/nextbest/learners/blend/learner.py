"""The learner `blend`, an R-learner (Nie and Wager, 2021) on the targets of fitted Q iteration.

With y = r + gamma max Q(s', a'), and m and e the means of y and of the action under the old rule,
what actions change is the f in y - m = (a - e) . f(s) + noise. So no model of f has to explain the
baseline, and m and e may use the time and the confounders, which f and the policy do not see.
"""

from dataclasses import replace

import numpy as np
from pydantic import Field

from nextbest.actions.amounts import Amounts
from nextbest.arrays import Floats
from nextbest.errors import InputError, counted
from nextbest.features.graph import Graph, Outputs
from nextbest.learners.blend.mediators import fit_mediated
from nextbest.learners.blend.options import OPTIONS, Options, is_clear
from nextbest.learners.blend.values import BlindValues, fit_values
from nextbest.learners.examples import FEWEST_TO_HOLD, Examples
from nextbest.learners.trees import Trees
from nextbest.maths.returns import returns_to_go
from nextbest.models.members import FOLDS, Member, Sample, lines
from nextbest.models.stack import by_noise, effect_members, fit_baseline, stacked
from nextbest.progress import advance
from nextbest.training.balance import bounded, changes_effects
from nextbest.training.context import Context
from nextbest.training.dataset import winsorised
from nextbest.training.fit import fit
from nextbest.training.learner import Fitted, Learner
from nextbest.training.task import Task

MOST_ROWS = 200_000
MOST_CELLS = 2_000_000  # rows times actions, so that a fit takes half a minute at most
# Mediators double the time. They add little beyond this ratio of signal to noise, or this
# chi-squared statistic for each number of an action.
PLAIN, AMPLE = 0.15, 2_000
FORESTED_ROWS = 30_000  # with more, or with mediators, boosting leaves a forest nothing to add
LATER_TRACE = 0.9  # how far ahead a trace is sought of an action that no column records


class Blend(Learner):
    name: str = "blend"
    allows_for_confounding = True
    pessimism: float = Field(0.15, ge=0)  # standard errors off a rarely tried action

    def fit(self, task: Task) -> Fitted:
        data, problem = task.data, task.data.problem
        if isinstance(problem.actions, Amounts) and problem.action_count > 1:
            raise InputError("The learner blend sets one amount, and not several. Use auto or td3.")
        if problem.actions.kind == "choices" and data.log.size.transitions < FEWEST_TO_HOLD:
            return fit(Trees(), task)  # which needs no folds
        data, outliers = winsorised(data)
        problem = data.problem
        examples = Examples.of(data, min(MOST_ROWS, MOST_CELLS // problem.action_count), task.seed)
        context = Context.fit(data.log, examples.rows, problem.encoder)
        states = context(examples.rows, examples.block.seen["state"])
        ones, folds = np.ones((examples.size, 1)), examples.folds(FOLDS)
        seen = Sample(
            states[examples.block.here], context.dense, ones, examples.weight, folds, task.seed
        )
        options = OPTIONS[problem.actions.kind](data, examples, seen)

        values = fit_values(options, states)
        advance("Taking the baseline off")
        seen = replace(seen, known=np.flatnonzero(values.relevant).tolist())
        baseline = fit_baseline(seen, values.target - values.own)
        missed = values.target - values.own - baseline.unseen[:, 0]

        advance("Learning what actions change")
        blind = BlindValues(values, context, seen)
        plain = _for_effects(options, blind, missed)
        sample, advantage = by_noise(plain, missed), missed + values.own - values.usual
        members = effect_members(
            sample, advantage, problem.one_step and examples.size < FORESTED_ROWS
        )
        members["network"] = blind.member.centred()  # levels are fitted apart, free of confounding
        effects = stacked(sample, advantage, members)
        if not problem.one_step and _is_faint(sample, advantage, effects.unseen):
            advance("Learning what actions do next")
            if found := fit_mediated(examples.block, states, seen, plain, sample, advantage):
                effects = stacked(sample, advantage, members | {"next steps": found.centred()})
        later = _later_effects(sample, advantage, effects.unseen, examples.onward)
        caution = self.pessimism * float(np.sqrt(np.average(missed**2, weights=seen.weight)))
        tail = options.tail(caution, advantage - sample.predicted(effects.unseen))

        def to_onnx(graph: Graph, state: str) -> Outputs:
            padded, level, slopes, inputs = blind.to_onnx(graph, state)
            level = graph.op("Add", level, baseline.mixed.to_onnx(graph, padded))
            found = effects.mixed.to_onnx(graph, inputs)
            found = graph.op("Add", found, later.to_onnx(graph, inputs)) if later else found
            return tail(graph, state, level, slopes, found)

        curve = [problem.offset + problem.scale * each for each in values.curve]
        curves = {"Mean value of the logged states, by round": curve} if len(curve) > 1 else {}
        details = {"shares": effects.shares, "curves": curves}
        said = _told(effects.shares, examples.size, later, outliers)
        return Fitted(self, to_onnx, said, details=details)


def _for_effects(options: Options, blind: BlindValues, missed: Floats) -> Sample:
    """What the policy sees, with z = a - e. Logged propensities correct an estimated e."""
    seen, design = options.seen, options.taken - options.expected
    weight, logged = seen.weight, options.examples.block.done["propensity"]
    if not np.isnan(logged).any() and (estimated := options.estimated()) is not None:
        ratio = bounded(estimated / logged)
        weight = weight * ratio if changes_effects(ratio, design, missed, weight) else weight
    dense = options.examples.problem.encoder.dense + 1
    sample = Sample(blind.inputs, dense, design, weight, seen.fold, seen.seed)
    return replace(sample, pooled=options.combinations, known=blind.known)


def _is_faint(sample: Sample, advantage: Floats, effects: Floats) -> bool:
    """Whether noise still hides much of these effects, which are out of fold."""
    missed = sample.weight @ (advantage - sample.predicted(effects)) ** 2
    signal = sample.weight @ advantage**2 / (missed + 1e-12) - 1
    return bool(signal < min(PLAIN, AMPLE * sample.outputs / len(advantage)))


def _later_effects(
    sample: Sample, advantage: Floats, known: Floats, onward: Floats
) -> Member | None:
    """Where a row omits something that an action changes, the later TD errors show it.

    Their sum is far noisier than one target, so it counts only if it outweighs the `known` effects.
    """
    if not onward.any():
        return None
    missed = advantage - (known := sample.predicted(known))
    later = returns_to_go(missed, LATER_TRACE * onward) - missed
    found, _ = lines(sample, later, sceptical=True)
    guess = sample.predicted(sample.out_of_fold(found.values))
    clear = is_clear(sample.weight * later * guess)
    return found if clear and guess.std() > known.std() else None


def _told(shares: dict[str, float], rows: int, later: Member | None, outliers: int) -> str:
    names = sorted(shares, key=lambda name: -shares[name])
    mixed = ", ".join(f"{name} {shares[name] / sum(shares.values()):.0%}" for name in names)
    said = f"Mixed these models of what actions change: {mixed}."
    said = said if shares else "No model found that the best action depends on the row."
    said += " Actions also have later effects that no column records." * bool(later)
    if outliers:
        said += f" Drew in {counted(outliers, 'reward')} far beyond all others, for learning only."
    return f"Learned from {counted(rows, 'row')}. {said}"
