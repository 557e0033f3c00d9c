"""The behaviour policy, for learners: the shared model, fitted on what the policy sees."""

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.actions.choices import availability
from nextbest.arrays import Floats, Matrix
from nextbest.features.encoder import Encoder
from nextbest.logs.log import Log
from nextbest.models.behaviour.choices import ChoiceBehaviour, fit_choice_behaviour
from nextbest.models.decisions import Decisions
from nextbest.tables.layout import ACTION, AVAILABLE, EPISODE, EVERY_ACTION, ROW

MOST_ROWS = 50_000  # with more, the model gets slower and hardly better

FEWEST_TO_SPLIT = 200  # half of fewer rows would leave the trees hardly a split to make


def as_decisions(rows: pl.DataFrame, encoder: Encoder) -> Decisions:
    return encoded_decisions(rows, encoder.encode(rows)[:, : encoder.plain], encoder.dense)


def encoded_decisions(rows: pl.DataFrame, state: Matrix, dense: int) -> Decisions:
    """Folds go by row, or by unit. Given its state, one row's action says nothing of another's."""
    codes = range(dense, state.shape[1])
    return Decisions(rows.with_columns(pl.col(ROW).alias(EPISODE)), state, tuple(codes))


def fit_behaviour(log: Log, encoder: Encoder, seed: int, masked: bool) -> ChoiceBehaviour:
    """Unless it is `masked`, an action that was closed counts as one that was passed over."""
    most = min(MOST_ROWS, memory.BLOCK // encoder.width)
    rows = log.sample(most, seed).drop_nulls(ACTION)
    if not masked:
        rows = rows.with_columns(EVERY_ACTION.alias(AVAILABLE))
    if len(rows) < FEWEST_TO_SPLIT:
        rows = rows.with_columns(pl.lit(0).alias(ROW))  # one fold, so each model sees every row
    return fit_choice_behaviour(as_decisions(rows, encoder), log.actions.count, rough=True)


def propensities(behaviour: ChoiceBehaviour, rows: pl.DataFrame, encoder: Encoder) -> Floats:
    """mu(a | s) of each row's logged action."""
    count = len(behaviour.folds.models[0].overall)
    found = behaviour.probabilities(
        as_decisions(rows, encoder), availability(rows[AVAILABLE], count)
    )
    return np.asarray(found[np.arange(len(rows)), rows[ACTION].to_numpy()])
