"""The learner `blend`, an R-learner (Nie and Wager, 2021) on the targets of fitted Q iteration.

With y = r + gamma max Q(s', a'), and m and e the means of y and of the action under the old rule,
the effect of an action is the f in y - m = (a - e) . f(s) + noise. So no model of f has to explain
the baseline, and m and e may use the time and the confounders, which f and the policy do not see.

`values.py` gives y and a first m, `designs.py` gives a and e, and `models/effects.py` estimates f.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from pydantic import Field

from nextbest.arrays import Flags, Floats, Matrix
from nextbest.data.actions.amounts import Amounts
from nextbest.errors import InputError, counted
from nextbest.learners.blend.designs import DESIGNS, ActionDesign, EffectFit, Tensors
from nextbest.learners.blend.sharp import sharp_effects
from nextbest.learners.blend.values import ServedValues, fit_values
from nextbest.learners.confounding import Context, bounded, changes_effects
from nextbest.learners.examples import FEWEST_TO_HOLD, Examples, ToOnnx
from nextbest.learners.learner import Fitted, Learner, Task, fit
from nextbest.learners.pessimism import deference, held_back
from nextbest.learners.problem import Block
from nextbest.learners.trees import Trees
from nextbest.models.effects import (
    FOLDS,
    MOST_TREE_OUTPUTS,
    Effects,
    RLoss,
    effect_members,
    fit_effects,
    linear_effects,
    stack,
)
from nextbest.models.linear import CLIP, NormalEquations, picked, screened_rows
from nextbest.models.outcome import Sample, cross_fit_outcome, out_of_fold
from nextbest.models.returns import returns_to_go
from nextbest.policy.effects import EffectModel
from nextbest.policy.features.graph import Graph, Outputs
from nextbest.progress import advance, quietly
from nextbest.significance import is_positive

MOST_ROWS = 200_000
MOST_CELLS = 2_000_000  # rows times actions, so that a fit takes half a minute at most
# Mediators double the time. They add little beyond this ratio of signal to noise, or this
# chi-squared statistic for each number of an action. Wide networks add little below that ratio.
CLEAR_SIGNAL, AMPLE = 0.15, 2_000
PESSIMISM, ONWARD_PESSIMISM = 0.15, 0.4  # over several steps, errors compound (`nurture/*`)
LATE = 0.3  # rewards are late if they vary less on the way than this, beside those at the end
LATER_TRACE = 0.9  # how far ahead a trace is sought of an action that no column records


class Blend(Learner):
    """Mixes several models of what actions change.

    Attributes:
        pessimism: Standard errors taken off a label that like rows rarely got. By default 0.15, or
            0.4 over several steps, and more under a good old rule.
        extrapolate: Whether a row may get an amount that only other rows got. By default the log
            decides.
    """

    name: str = "blend"
    allows_for_confounding = True
    clips_outliers = True
    pessimism: float | None = Field(None, ge=0)
    extrapolate: bool | None = None

    def fit(self, task: Task) -> Fitted:
        data, problem = task.data, task.data.problem
        if isinstance(problem.actions, Amounts) and problem.action_count > 1:
            raise InputError("The learner blend sets one amount, and not several. Use auto or td3.")
        if not problem.actions.is_continuous and data.log.size.transitions < FEWEST_TO_HOLD:
            return fit(Trees(), task)  # which needs no folds
        fitted, errors, is_cramped = self._fit(task)
        if is_cramped and self.extrapolate is None:
            # If all rows follow one curve in the amount itself, each can learn from the others.
            bolder, safer = (self.model_copy(update={"extrapolate": way}) for way in (True, False))
            wider, its_errors, _ = bolder._fit(task)
            if is_positive(errors - its_errors):
                return replace(wider, learner=self, stage_learner=bolder, safer=safer)
        return fitted

    def _fit(self, task: Task) -> tuple[Fitted, Floats, bool]:
        """With each row's squared error out of fold, and whether the policy `is_cramped`."""
        data, problem = task.data, task.data.problem
        if self.extrapolate and problem.ranges:
            data = replace(data, problem=replace(problem, ranges=problem.ranges.pooled()))
        examples = Examples.of(data, min(MOST_ROWS, MOST_CELLS // problem.action_count), task.seed)
        block, context = examples.block, Context.fit(data.log, examples.rows, problem.encoder)
        states = context(examples.rows, block.states["state"])
        codes = range(context.dense, states.shape[1])
        observed = Sample(states[block.here], codes, examples.weight, examples.folds(FOLDS))
        design = DESIGNS[problem.actions.kind](data, examples, observed)

        values = fit_values(design, states)
        advance("Learning what rows earn anyway")
        observed = replace(observed, relevant=np.flatnonzero(values.relevant).tolist())
        noise, correction = _take_off_baseline(observed, values.target - values.taken)
        advantage = noise + values.taken - values.mean  # y - m

        advance("Learning what actions change")
        served = ServedValues(values, context, observed)
        unweighted = _r_loss(design, served, noise)
        loss = unweighted.precision_weighted(noise)
        prior = prior_effects(design, loss, advantage)
        expected = loss.predicted(prior.out_of_fold) if prior else np.zeros(examples.size)
        members = effect_members(loss, rest := advantage - expected)
        effects, shares = stack(loss, rest, members)
        missed, weight, more = rest - loss.predicted(effects.out_of_fold), loss.sample.weight, None
        signal = weight @ advantage**2 / (weight @ missed**2 + 1e-12) - 1  # over noise, out of fold
        if not problem.one_step and signal < min(CLEAR_SIGNAL, AMPLE * loss.outputs / len(rest)):
            advance("Learning what actions do next")
            name, moving = "next steps", states[:, observed.relevant]
            more = mediated_effects(block, moving, observed, unweighted, loss, advantage)
        elif problem.one_step and (signal > CLEAR_SIGNAL or loss.outputs > MOST_TREE_OUTPUTS):
            advance("Learning finer effects")
            name, more = "networks", sharp_effects(design, loss, missed)
        if more:
            effects, shares = stack(loss, rest, members | {name: more.centred().less(prior)})
        found = loss.predicted(effects.out_of_fold)
        later = later_effects(loss, rest - found, effects, examples.onward)
        deviation = float(np.sqrt(np.average(noise**2, weights=observed.weight)))
        usual = PESSIMISM if problem.one_step else ONWARD_PESSIMISM
        caution = usual if self.pessimism is None else self.pessimism
        caution *= deference(float(expected.var()), float(found.var()))
        terms = [each for each in (effects, later, prior) if each]
        finish = design.policy_outputs(caution, deviation, rest - found)

        def tensors(terms: list[Effects], graph: Graph, state: str) -> Tensors:
            padded, level, slopes, inputs = served.to_onnx(graph, state)
            level = graph.op("Add", level, correction(graph, padded))
            total = graph.op("Sum", *(each.to_onnx(graph, inputs) for each in terms))
            return Tensors(state, level, slopes, total)

        def to_onnx(graph: Graph, state: str) -> Outputs:
            return finish(graph, tensors(terms, graph, state))

        def effects_to_onnx(graph: Graph, state: str) -> Outputs:
            """The old rule's habits are a prior for deciding, and no evidence of an effect."""
            plain = terms
            if prior and problem.one_step:
                others = {name: more.centred()} if more else {}
                plain = [stack(loss, advantage, effect_members(loss, advantage) | others)[0]]
            known, own = np.sum([each.out_of_fold for each in plain], 0), partial(tensors, plain)
            left = advantage - loss.predicted(known)
            result = EffectFit(loss, left, known, lambda *given: own(*given).effects)
            return design.effect_outputs(graph, own(graph, state), result)

        curve = [problem.offset + problem.scale * each for each in values.curve]
        curves = {"Mean value of the logged states, by round": curve} if len(curve) > 1 else {}
        summary = _summary(shares, examples.size, bool(later), bool(prior))
        total = np.sum([each.out_of_fold for each in terms], 0)
        summary += held_back(design.held_back(total, deviation))
        details = {"shares": shares, "curves": curves}
        fitted = Fitted(self, to_onnx, summary, details=details, effects=effects_to_onnx)
        return fitted, observed.weight * (rest - found) ** 2, design.is_cramped(total)


def effect_model(fitted: Fitted | None, task: Task) -> EffectModel | None:
    """That of this fit, or else of a `blend` of its own, where that is quick."""
    log, problem = task.data.log, task.data.problem
    to_onnx = fitted and fitted.effects
    is_one = isinstance(log.actions, Amounts) and problem.action_count == 1
    is_few = log.actions.is_labelled and 1 < problem.action_count <= MOST_TREE_OUTPUTS
    is_enough = log.size.transitions >= FEWEST_TO_HOLD
    if not to_onnx and problem.one_step and is_enough and (is_one or is_few):
        with quietly():
            to_onnx = fit(Blend(), task).effects
    if not to_onnx:
        return None
    commonest = 0 if is_one else int(log.parts.times_taken(problem.action_count).argmax())
    return EffectModel.of(problem.encoder, to_onnx, commonest)


def _take_off_baseline(sample: Sample, target: Floats) -> tuple[Floats, ToOnnx]:
    """The target less its cross-fitted mean given the state, and that mean for new rows."""
    columns = sample.screened((sample.weight * (target - target.mean()))[:, None])
    models = cross_fit_outcome(sample := sample.narrowed(columns), target)

    def to_onnx(graph: Graph, state: str) -> str:
        inputs = picked(graph, state, columns)
        return graph.op("Mean", *(model.to_onnx(graph, inputs) for model in models.models))

    return target - out_of_fold(models, sample), to_onnx


def _r_loss(design: ActionDesign, served: ServedValues, noise: Floats) -> RLoss:
    """The R-loss on what the policy sees. Logged propensities correct an estimated e, if needed."""
    examples, treatment = design.examples, design.taken - design.expected
    weight, logged = design.observed.weight, examples.block.steps["propensity"]
    if not np.isnan(logged).any() and (estimated := design.estimated_propensity()) is not None:
        ratio = bounded(estimated / logged)
        weight = weight * ratio if changes_effects(ratio, treatment, noise, weight) else weight
    codes = range(examples.problem.encoder.dense + 1, served.inputs.shape[1])
    sample = Sample(served.inputs, codes, weight, design.observed.fold, relevant=served.relevant)
    return RLoss(sample, treatment, examples.seed, design.combinations)


def prior_effects(design: ActionDesign, loss: RLoss, advantage: Floats) -> Effects | None:
    """The old rule as a prior, if its usual actions did better than the others.

    The members then learn only how the truth departs from it. Its lead need not be clear, since
    it is leaving the rule that takes evidence.
    """
    if not (prior := design.behaviour_effects()):
        return None
    prior, weight = prior.centred(), loss.sample.weight
    predicted = loss.predicted(prior.out_of_fold)
    scores = weight * predicted * loss.centred(advantage)
    if scores.sum() <= 0:
        return None
    return prior.times(float(scores.sum() / (weight @ loss.centred(predicted) ** 2)))


def mediated_effects(
    block: Block,
    moving: Matrix,
    observed: Sample,
    unweighted: RLoss,
    loss: RLoss,
    advantage: Floats,
) -> Effects | None:
    """Effects by way of three mediators: the reward, whether the episode goes on, and the move.

    A target is as noisy as the whole future, but an action bears on it only through these. Each is
    less noisy, so the effect g on it is learned well. Then f = sum of h g, where h(s) is the value
    of a unit change in a mediator. That is the same for all actions, and is estimated by minimising
    the R-loss with the predicted changes as the treatment.

    `moving` holds the relevant columns of each of the block's states. `loss` is weighted by the
    precision of the `advantage`, and `unweighted` is not.
    """
    reward, discount = block.steps["reward"], block.steps["discount"]
    every, going = np.ones(block.size, bool), discount > 0
    # A late reward is learned from the endings alone, and its h takes in the chance of one.
    late = 0 < going.mean() < 1 and reward[going].std() < LATE * reward[~going].std()
    move = _move(block, moving.clip(-CLIP, CLIP), loss.design, advantage)
    mediators = (reward, ~going if late else every), (discount, every), (move, going)
    each = (_effect_on(mediator, rows, observed, unweighted) for mediator, rows in mediators)
    if not (effects := [effect for effect in each if effect]):
        return None
    changes = np.column_stack([loss.predicted(effect.out_of_fold) for effect in effects])
    sizes = changes.std(axis=0)
    worth = fit_effects(replace(loss, design=changes / sizes, pooled=0), advantage)

    def to_onnx(graph: Graph, state: str) -> str:
        values = graph.op("Div", worth.to_onnx(graph, state), sizes)
        terms = (
            graph.op("Mul", effect.to_onnx(graph, state), graph.columns(values, at, at + 1))
            for at, effect in enumerate(effects)
        )
        return graph.op("Sum", *terms)

    on_mediators = np.array([effect.out_of_fold for effect in effects])
    return Effects(np.einsum("mro,rm->ro", on_mediators, worth.out_of_fold / sizes), to_onnx)


def _move(block: Block, states: Matrix, design: Floats, advantage: Floats) -> Floats:
    """The change of state as one number, in which each column counts by its effect on the target.

    That effect is estimated with the state and the action held fixed, and so from chance alone.
    """
    going, now = block.steps["discount"] > 0, states[block.here]
    changes = (states[block.there] - now) * going[:, None]
    if not (changes := changes[:, changes.any(axis=0)]).size:
        return np.zeros(block.size)
    rows = np.flatnonzero(going)[screened_rows(going.sum())]
    ones = np.ones(len(rows))
    inputs = np.column_stack([ones, changes[rows], design[rows], now[rows]])
    [slopes] = NormalEquations.of(inputs, advantage[rows], ones).sparse_weights()
    return np.asarray(changes @ slopes[1 : 1 + changes.shape[1]])


def _effect_on(mediator: Floats, rows: Flags, observed: Sample, loss: RLoss) -> Effects | None:
    """The effect of actions on a mediator, from these rows, if it shows out of fold."""
    if not rows.any() or not np.ptp(mediator[rows]):
        return None
    residual = np.zeros(len(rows))
    scaled = mediator[rows] / mediator[rows].std()
    residual[rows], _ = _take_off_baseline(observed.where(rows), scaled)
    if residual.std() < 0.01:  # the state alone tells it
        return None
    effect = fit_effects(loss := loss.weighted(rows).precision_weighted(residual), residual)
    explained = loss.sample.weight * residual * loss.predicted(effect.out_of_fold)
    return effect if is_positive(explained) else None


def later_effects(loss: RLoss, residual: Floats, known: Effects, onward: Floats) -> Effects | None:
    """Effects that only the later TD errors show, because no column records what an action did.

    Their sum is far noisier than one target, so it counts only if it outweighs the `known` effects.
    """
    if not onward.any():
        return None
    later = returns_to_go(residual, LATER_TRACE * onward) - residual
    effects = linear_effects(loss, later, loss.sample.numeric, sceptical=True)
    predicted = loss.predicted(effects.out_of_fold)
    outweighs = predicted.std() > loss.predicted(known.out_of_fold).std()
    return effects if outweighs and is_positive(loss.sample.weight * later * predicted) else None


def _summary(shares: dict[str, float], rows: int, later: bool, prior: bool) -> str:
    names = sorted(shares, key=lambda name: -shares[name])
    mixed = ", ".join(f"{name} {shares[name] / sum(shares.values()):.0%}" for name in names)
    said = f"Mixed these models of what actions change: {mixed}."
    if prior:
        said = said if shares else "No model of the rows improved on that."
        said = f"Started from the old rule's usual actions. {said}"
    elif not shares:
        said = "No model found that the best action depends on the row."
    said += " Actions also have later effects that no column records." * later
    return f"Learned from {counted(rows, 'row')}. {said}"
