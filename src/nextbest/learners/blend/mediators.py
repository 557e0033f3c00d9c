"""What actions change, by way of what they do next.

A target is as noisy as the whole future. But an action bears on it only through the reward, whether
the episode goes on, and where the state moves. Each of these mediators is less noisy, so the effect
g on it is learned well. The effect on the target is the sum of h g over the mediators, where h, the
worth of one in this state, is the same for all actions and so is learned from them all.
"""

from dataclasses import replace

import numpy as np

from nextbest.arrays import Flags, Floats, Matrix
from nextbest.features.graph import Graph
from nextbest.learners.blend.options import is_clear
from nextbest.models.linear import sparse_ridge
from nextbest.models.members import CLIP, SCREENED_ROWS, Member, Sample
from nextbest.models.stack import Stack, by_noise, fit_baseline, fit_plainly
from nextbest.training.transitions import Block

LATE = 0.3  # rewards are late if they vary less on the way than this, beside those at the end
EXPLAINED = 0.01  # of a mediator's spread; if its baseline leaves less, no action moves it


def fit_mediated(
    block: Block, states: Matrix, seen: Sample, plain: Sample, weighed: Sample, advantage: Floats
) -> Member | None:
    """`seen` is for baselines, and `states` has its columns for each of the block's states.

    `plain` is for effects, and `weighed` is the same by the noise of the `advantage`.
    """
    reward, discount = block.done["reward"], block.done["discount"]
    every, going = np.ones(block.size, bool), discount > 0
    # A late reward is learned from the endings alone, and its worth takes in the chance of one.
    late = 0 < going.mean() < 1 and reward[going].std() < LATE * reward[~going].std()
    moved = _movement(block, states[:, seen.known].clip(-CLIP, CLIP), plain.design, advantage)
    mediators = (reward, ~going if late else every), (discount, every), (moved, going)
    found = (_effect(mediator, rows, seen, plain) for mediator, rows in mediators)
    effects = [effect for effect in found if effect]
    return _through(effects, weighed, advantage) if effects else None


def _movement(block: Block, states: Matrix, design: Floats, advantage: Floats) -> Floats:
    """The change of state as one number, in which each column counts by what its change is worth.

    That is found where the state and the action are held fixed, and so from chance alone.
    """
    going, now = block.done["discount"] > 0, states[block.here]
    changes = (states[block.there] - now) * going[:, None]
    if not (changes := changes[:, changes.any(axis=0)]).size:
        return np.zeros(block.size)
    rows = np.flatnonzero(going)[:SCREENED_ROWS]
    ones = np.ones(len(rows))
    inputs = np.column_stack([ones, changes[rows], design[rows], now[rows]])
    [worth] = sparse_ridge(inputs, advantage[rows], ones, np.zeros(len(rows), np.intp), 1)
    return np.asarray(changes @ worth[1 : 1 + changes.shape[1]])


def _effect(mediator: Floats, rows: Flags, seen: Sample, sample: Sample) -> Stack | None:
    """From these rows, unless actions do not clearly move it."""
    if not rows.any() or not np.ptp(mediator[rows]):
        return None
    mediator = mediator / mediator[rows].std()
    seen, sample = (replace(each, weight=each.weight * rows) for each in (seen, sample))
    missed = rows * (mediator - fit_baseline(seen, mediator).unseen[:, 0])
    if missed.std() < EXPLAINED:
        return None
    effect = fit_plainly(sample := by_noise(sample, missed), missed)
    return effect if is_clear(sample.weight * missed * sample.predicted(effect.unseen)) else None


def _through(effects: list[Stack], sample: Sample, advantage: Floats) -> Member:
    """Estimate h(s), the value of a unit change in each mediator, by minimising the R-loss with
    the predicted changes as the treatment.
    """
    shifts = np.column_stack([sample.predicted(effect.unseen) for effect in effects])
    sizes, exports = shifts.std(axis=0), [effect.mixed.to_onnx for effect in effects]
    worths, export = fit_plainly(replace(sample, design=shifts / sizes, pooled=0), advantage).mixed

    def to_onnx(graph: Graph, state: str) -> str:
        worth = graph.op("Div", export(graph, state), sizes)
        terms = (
            graph.op("Mul", each(graph, state), graph.columns(worth, at, at + 1))
            for at, each in enumerate(exports)
        )
        return graph.op("Sum", *terms)

    each = np.array([effect.mixed.values for effect in effects])
    return Member(np.einsum("mfro,frm->fro", each, worths / sizes), to_onnx)
