"""What the old rule went by although the policy will not see it: confounders, and the time.

`Context` sets those beside the state, for a learner that allows for them itself. For the others,
`balanced` weighs each row by mu(a | s) / mu(a | s, c), the stabilised inverse probability weight
(Robins, Hernán and Brumback, 2000). Given the state, the action then tells nothing of c. Weights
add noise, so they are used only where they clearly change what the actions seem to do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.data.actions.choices import availability
from nextbest.data.layout import ACTION, AVAILABLE, LEARNED, PROPENSITY, TIME, WEIGHT
from nextbest.data.log import Log
from nextbest.learners.dataset import Dataset, to_block
from nextbest.models.behaviour import encoded_decisions, fit_choice_behaviour
from nextbest.models.outcome import Sample, residuals
from nextbest.models.support import fit_amount_behaviour
from nextbest.policy.features.encoder import Encoder, fit_encoder
from nextbest.significance import CHEAP_FALSE_ALARMS, critical_square, is_positive


@dataclass(frozen=True, eq=False)
class Context:
    """Sets each row's confounders and time beside its state. Labels' codes still come last."""

    encoder: Encoder  # of the state
    confounders: Encoder | None
    times: Floats | None  # of a sample, in order

    @classmethod
    def fit(cls, log: Log, rows: pl.DataFrame, encoder: Encoder) -> Self:
        confounders = fit_encoder(rows, log.confounders) if log.confounders else None
        # Without a time, the order of rows may come from their actions or their outcomes.
        return cls(encoder, confounders, np.sort(_times(rows)) if log.time else None)

    def __call__(self, rows: pl.DataFrame, state: Matrix) -> Matrix:
        parts = [(state, self.encoder)]
        if self.confounders:
            parts.append((self.confounders.encode(rows), self.confounders))
        numbers: list[Floats | Matrix] = [encoded[:, : each.dense] for encoded, each in parts]
        if self.times is not None:
            earlier = np.searchsorted(self.times, _times(rows)) / len(self.times)
            numbers.append((earlier[:, None] - 0.5) * 12**0.5)
        numbers.append(np.zeros((len(rows), int(not self.encoder.dense))))  # lines need a column
        codes = [encoded[:, each.dense : each.plain] for encoded, each in parts]
        return np.hstack(numbers + codes, dtype=np.float32)

    @property
    def dense(self) -> int:
        more = self.confounders.dense if self.confounders else 0
        return max(self.encoder.dense, 1) + more + (self.times is not None)

    @cached_property
    def visible(self) -> Indices:
        """The places of the columns that the policy sees."""
        dense, plain = self.encoder.dense, self.encoder.plain
        return np.append(np.arange(dense), self.dense + np.arange(plain - dense))


def _times(rows: pl.DataFrame) -> Floats:
    return rows[TIME].cast(pl.Float64).fill_null(strategy="forward").fill_null(0).to_numpy()


MOST_RATIO = 20  # either way; beyond it, a few rows would carry the fit
FEWEST_ROWS, MOST_ROWS = 200, 20_000  # fewer could show nothing, and more would only cost time
MOST_CHECKED = 40  # actions

Propensity = Callable[[pl.DataFrame, Matrix], Floats]  # of the logged action, from some inputs


def bounded(ratio: Floats, usual: float | None = None) -> Floats:
    """Weights from these ratios, truncated around the `usual` one, which is their median."""
    return np.asarray((ratio / (usual or np.median(ratio))).clip(1 / MOST_RATIO, MOST_RATIO))


def changes_effects(ratio: Floats, design: Floats, residual: Floats, weight: Floats) -> bool:
    """Whether, weighed by the ratio, the residuals of an outcome model go with the action."""
    terms = (weight * (ratio / np.average(ratio, weights=weight) - 1) * residual)[:, None] * design
    clear = critical_square(design.shape[1], CHEAP_FALSE_ALARMS)
    return bool((terms.sum(axis=0) ** 2 > clear * (terms**2).sum(axis=0) + 1e-9).any())


def balanced(data: Dataset, seed: int) -> Dataset:
    """The same data, or with weights and propensities as if the rule had seen only the state."""
    log, encoder = data.log, data.problem.encoder
    low, high = log.parts.extremes(pl.col(PROPENSITY))
    could_differ = low != high if log.columns.propensity else log.confounders or log.time
    if not could_differ or log.actions.kind not in MODELS or log.size.transitions < FEWEST_ROWS:
        return data
    rows = log.sample(min(MOST_ROWS, data.block_rows), seed)
    block, rows = data.problem.scaled(to_block(rows, data.problem)), rows.filter(LEARNED)
    context, state = Context.fit(log, rows, encoder), block.states["state"][block.here]
    model = MODELS[log.actions.kind]
    blind = model(data, rows, state[:, : encoder.plain], encoder.dense)
    seeing = (
        None if log.columns.propensity else model(data, rows, context(rows, state), context.dense)
    )

    def chances(rows: pl.DataFrame, state: Matrix) -> tuple[Floats, Floats]:
        """The logged action's propensity by the state alone, and by all that the old rule saw."""
        known = seeing(rows, context(rows, state)) if seeing else rows[PROPENSITY].to_numpy()
        return blind(rows, state[:, : encoder.plain]), known

    ratio = np.divide(*chances(rows, state))
    gains = -np.log(ratio if log.actions.kind == "choices" else ratio / ratio.mean())
    if not is_positive(gains, CHEAP_FALSE_ALARMS):  # the state alone tells the action as well
        return data
    usual, action = float(np.median(ratio)), block.steps["action"].reshape(block.size, -1)
    design = action if log.actions.kind == "amounts" else action == np.unique(action)[:MOST_CHECKED]
    inputs = np.hstack([state[:, : encoder.plain], design], dtype=np.float32)
    returns, weight = block.steps["returns"], block.steps["weight"] / block.steps["weight"].mean()
    fold = block.steps["episode"] % 2
    residual = residuals(Sample(inputs, range(encoder.dense, encoder.plain), weight, fold), returns)
    if not changes_effects(bounded(ratio), design - design.mean(axis=0), residual, weight):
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
