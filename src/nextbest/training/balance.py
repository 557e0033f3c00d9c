"""Weights that free a log of confounding, for learners that see only the state.

Each row is weighed by mu(a | s) / mu(a | s, c), where c is what else the old rule went by. Given
the state, the action then tells nothing of c (Robins, Hernán and Brumback, 2000). Weights add
noise, so they are used only where they clearly change what the actions seem to do.
"""

from collections.abc import Callable

import numpy as np
import polars as pl

from nextbest.actions.choices import availability
from nextbest.arrays import Floats, Matrix
from nextbest.models.behaviour.amounts import fit_amount_behaviour
from nextbest.models.behaviour.choices import fit_choice_behaviour
from nextbest.models.boosting import BoostedTrees
from nextbest.tables.layout import ACTION, AVAILABLE, LEARNED, PROPENSITY, WEIGHT
from nextbest.training.behaviour import encoded_decisions
from nextbest.training.context import Context
from nextbest.training.dataset import Dataset, to_block

MOST_RATIO = 20  # either way; beyond it, a few rows would carry the fit
CLEAR = 2.5  # standard errors, and more where there are more actions to pass it by chance
FEWEST_ROWS, MOST_ROWS = 200, 20_000  # fewer could show nothing, and more would only cost time
MOST_CHECKED = 40  # actions

Propensity = Callable[[pl.DataFrame, Matrix], Floats]  # of the logged action, from some inputs


def bounded(ratio: Floats, usual: float | None = None) -> Floats:
    return np.asarray((ratio / (usual or np.median(ratio))).clip(1 / MOST_RATIO, MOST_RATIO))


def changes_effects(ratio: Floats, design: Floats, missed: Floats, weight: Floats) -> bool:
    """Whether, weighed by the ratio, what a fit `missed` clearly goes with the action."""
    terms = (weight * (ratio / np.average(ratio, weights=weight) - 1) * missed)[:, None] * design
    clear = CLEAR**2 + 2 * np.log(design.shape[1])
    return bool((terms.sum(axis=0) ** 2 > clear * (terms**2).sum(axis=0) + 1e-9).any())


def balanced(data: Dataset, seed: int) -> Dataset:
    """The same data, or with weights and propensities as if the rule had seen only the state."""
    log, encoder = data.log, data.problem.encoder
    low, high = log.parts.extremes(pl.col(PROPENSITY))
    could_differ = low != high if log.columns.propensity else log.confounders or log.columns.time
    if not could_differ or log.actions.kind not in MODELS or log.size.transitions < FEWEST_ROWS:
        return data
    rows = log.sample(min(MOST_ROWS, data.block_rows), seed)
    block, rows = data.problem.scaled(to_block(rows, data.problem)), rows.filter(LEARNED)
    context, state = Context.fit(log, rows, encoder), block.seen["state"][block.here]
    model = MODELS[log.actions.kind]
    blind = model(data, rows, state[:, : encoder.plain], encoder.dense)
    seeing = (
        None if log.columns.propensity else model(data, rows, context(rows, state), context.dense)
    )

    def chances(rows: pl.DataFrame, state: Matrix) -> tuple[Floats, Floats]:
        """Of the logged action: by the state alone, and by all that the old rule saw."""
        known = seeing(rows, context(rows, state)) if seeing else rows[PROPENSITY].to_numpy()
        return blind(rows, state[:, : encoder.plain]), known

    ratio = np.divide(*chances(rows, state))
    gains = -np.log(ratio if log.actions.kind == "choices" else ratio / ratio.mean())
    if gains.sum() <= CLEAR * np.linalg.norm(gains):  # the state alone tells the action as well
        return data
    usual, action = float(np.median(ratio)), block.done["action"].reshape(block.size, -1)
    design = action if log.actions.kind == "amounts" else action == np.unique(action)[:MOST_CHECKED]
    inputs = np.hstack([state[:, : encoder.plain], design], dtype=np.float32)
    returns, weight = block.done["returns"], block.done["weight"] / block.done["weight"].mean()
    trees = BoostedTrees.fit(inputs, returns, 30, weight=weight, num_leaves=16, learning_rate=0.3)
    missed = returns - trees(inputs)
    if not changes_effects(bounded(ratio), design - design.mean(axis=0), missed, weight):
        return data

    def reweighted(part: pl.DataFrame) -> pl.DataFrame:
        acted = np.flatnonzero(part[ACTION].is_not_null())
        ratio = np.ones(len(part))
        for some in np.array_split(acted, len(acted) // data.block_rows + 1) if len(acted) else ():
            ratio[some] = bounded(
                np.divide(*chances(part[some], encoder.encode(part[some]))), usual
            )
        changed = pl.col(PROPENSITY) * pl.Series(ratio * usual)
        return part.with_columns(pl.col(WEIGHT) * pl.Series(ratio), changed)

    return data.on(log.with_parts(reweighted))


def _choice_model(data: Dataset, rows: pl.DataFrame, inputs: Matrix, dense: int) -> Propensity:
    count = data.problem.action_count
    behaviour = fit_choice_behaviour(encoded_decisions(rows, inputs, dense), count, rough=True)

    def propensity(rows: pl.DataFrame, inputs: Matrix) -> Floats:
        seen, available = (
            encoded_decisions(rows, inputs, dense),
            availability(rows[AVAILABLE], count),
        )
        found = behaviour.probabilities(seen, available)
        return np.asarray(found[np.arange(len(rows)), rows[ACTION].to_numpy()] + 1e-9)

    return propensity


def _amount_model(data: Dataset, rows: pl.DataFrame, inputs: Matrix, dense: int) -> Propensity:
    order, codes = np.random.default_rng(0).permutation(len(rows)), range(dense, inputs.shape[1])
    amounts = rows[ACTION].to_numpy()[order].T
    models = [fit_amount_behaviour(inputs[order], each, codes) for each in amounts]

    def propensity(rows: pl.DataFrame, inputs: Matrix) -> Floats:
        pairs = zip(models, rows[ACTION].to_numpy().T, strict=True)
        return np.asarray(np.prod([model.density(inputs, each) for model, each in pairs], axis=0))

    return propensity


MODELS = {"choices": _choice_model, "amounts": _amount_model}
