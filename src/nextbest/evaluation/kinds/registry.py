"""The kinds of action, and the targets that can be made for a log of any of them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from nextbest.data.actions.choices import Levers
from nextbest.data.features import as_given
from nextbest.data.layout import ACTION, ROW
from nextbest.data.log import Log
from nextbest.data.past import own_features
from nextbest.data.spellings import label_of
from nextbest.errors import InputError, counted
from nextbest.evaluation.kinds.amounts import AMOUNTS
from nextbest.evaluation.kinds.choices import CHOICES
from nextbest.evaluation.kinds.items import ITEMS
from nextbest.evaluation.kinds.kind import ActionKind, NamedActions, StatedProbabilities
from nextbest.evaluation.kinds.slates import SLATES
from nextbest.evaluation.target import Target
from nextbest.policy.policy import Policy
from nextbest.sources.pieces import from_pandas

KINDS = {"choices": CHOICES, "amounts": AMOUNTS, "items": ITEMS, "slates": SLATES}

Function = Callable[[pl.DataFrame], Any]

ANSWER = "@named"
TOLERANCE = 1e-3  # of a row's sum of probabilities, which may have been rounded
EXPECTED = (
    "It must give an action for each row, in order, or a frame with a column of probabilities for "
    "each action."
)


def kind_of(log: Log) -> ActionKind:
    return KINDS[log.actions.kind]


def served(policy: Policy, log: Log) -> Target:
    """Return a run as a target, exactly as it is served. The log must have its features."""
    kind, of_run = log.actions.kind, policy.manifest.actions.kind
    if of_run != kind:
        raise InputError(
            f"{log.table.name} was read with {kind} as its actions, but the run has {of_run}. "
            "Read the log with the run's columns."
        )
    return kind_of(log).served(policy, log)


def uniform(log: Log) -> Target:
    return kind_of(log).uniform(log)


def always(action: Any, log: Log, flag: str = "--always") -> Target:
    """Return the target that takes one action in every row. Errors name the `flag`."""
    text = str(action).lower() if isinstance(action, bool) else str(action)
    text = log.actions.text_of(action) if isinstance(log.actions, Levers) else text
    way_out = f"Use {flag.replace('always', 'choice')}, with a column that says what to do there."
    rule = NamedActions(f'always "{text}"', flag, way_out, text=text)
    return replace(kind_of(log).named(rule, log), is_single=True)


def chosen(column: str, log: Log) -> Target:
    """Return the target that follows a column, which was read as the actions' `cell_kind`."""
    description = f'the choices in the column "{column}"'
    rule = NamedActions(description, f'"{column}"', "Correct the row.", column)
    return kind_of(log).named(rule, log)


def name_of(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


def answered(function: Function, log: Log, column: str = ANSWER) -> tuple[Target, Log]:
    """Ask a function once about each row. Return its target, and the log with its answers."""
    kind, forms = kind_of(log), list[list[str]]()
    description = f"the function {name_of(function)}"

    def with_answers(part: pl.DataFrame) -> pl.DataFrame:
        rows = part.drop_nulls(ACTION)
        features = as_given(rows, own_features(log))
        answers = as_frame(function(features), features)
        if len(answers) != len(rows):
            raise InputError(
                f"The function gave {counted(len(answers), 'answer')} for "
                f"{counted(len(rows), 'row')}. {EXPECTED}"
            )
        if kind.stated and answers.width > 1:
            forms.append([label_of(name) for name in answers.columns])
            cells = _probabilities(answers, rows, log)
        else:
            forms.append([])
            cells = log.actions.cells_of(answers)
        if forms[-1] != forms[0]:
            raise InputError(f"The function's columns differ from one call to the next. {EXPECTED}")
        acted = pl.col(ACTION).is_not_null()
        places = part.select(pl.when(acted).then(acted.cum_sum() - 1)).to_series()
        return part.with_columns(cells.gather(places).alias(column))

    log = log.with_parts(with_answers)
    if kind.stated and forms[0]:
        return kind.stated(StatedProbabilities(description, column, forms[0]), log), log
    way_out = "Give an available action there, or a column of probabilities for each action."
    return kind.named(NamedActions(description, "the function's answer", way_out, column), log), log


def as_frame(answers: Any, features: pl.DataFrame) -> pl.DataFrame:
    """Return one column of actions, or a column for each action or amount."""
    if isinstance(answers, pl.Expr):
        answers = features.with_columns(answers.alias(ANSWER))[ANSWER]
    if isinstance(answers, Mapping):
        answers = pl.DataFrame(answers, strict=False)
    if isinstance(answers, np.ndarray) and answers.shape[1:] == (1,):
        answers = answers[:, 0]
    if hasattr(answers, "iloc"):
        answers = _in_row_order(answers if answers.ndim == 2 else answers.to_frame())
    if isinstance(answers, pl.DataFrame | pl.LazyFrame):
        frame = _added_to(features, answers.lazy().collect())
        predicted = set(frame.columns) == {"action", "probability"}  # as `predict` gives them
        return frame.select("action") if predicted else frame
    if isinstance(answers, pl.Series | list | tuple) or np.ndim(answers) == 1:
        values = answers.tolist() if isinstance(answers, np.ndarray) else answers
        return pl.Series(ANSWER, values, strict=False).to_frame()
    raise InputError(f"The function gave {answers!r:.60}. {EXPECTED}")


def _in_row_order(answers: Any) -> pl.DataFrame:
    """In pandas, the index says which row an answer is for, however they have been sorted."""
    numbered = set(answers.index) == set(range(len(answers)))
    return from_pandas(answers.sort_index() if numbered else answers)


def _added_to(features: pl.DataFrame, frame: pl.DataFrame) -> pl.DataFrame:
    """Drop the features from a frame that carries them along, as `with_columns` gives one."""
    if not (features.width and set(features.columns) < set(frame.columns)):
        return frame
    if not frame.select(features.columns).equals(features):
        raise InputError(
            "The function gave back other rows than it was given, or in another order. Keep the "
            "order, and give only the answers."
        )
    return frame.drop(features.columns)


def _probabilities(answers: pl.DataFrame, rows: pl.DataFrame, log: Log) -> pl.Series:
    stated = answers.cast(pl.Float64, strict=False).to_numpy()
    sound = (stated >= 0).all(axis=1) & (np.abs(stated.sum(axis=1) - 1) <= TOLERANCE)
    log.table.forbid(
        rows.select(ROW, stated=pl.Series(stated).cast(pl.List(pl.String))).filter(~sound),
        pl.lit(True),
        "the function's probabilities are <cell>, but they must be numbers from 0 to 1 that add "
        "up to 1. Divide them by their sum.",
        cell=pl.col("stated").list.eval(pl.element().fill_null("blank")).list.join(", "),
    )
    return pl.Series(stated)
