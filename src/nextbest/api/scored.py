"""Other models' scores, which `evaluate` reads into the log to judge how they rank its rows."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from nextbest.data.features import as_given
from nextbest.data.layout import ACTION, REWARD
from nextbest.data.log import Log
from nextbest.data.past import own_features
from nextbest.data.recipe import split_names
from nextbest.data.spellings import label_of
from nextbest.data.survey import survey
from nextbest.errors import Finding, InputError
from nextbest.evaluation.actions import POLICY, SCORE, Actions, Compared
from nextbest.evaluation.kinds.choices import greedy
from nextbest.evaluation.kinds.registry import as_frame, name_of
from nextbest.evaluation.target import Target


def with_scores(log: Log, score: Any) -> Log:
    """`score` names columns. It may also hold functions, or map names to either."""
    if not Actions.suit(log):
        raise InputError(
            "--score ranks rows for a treatment, so it needs a log of single decisions among a "
            "few actions. Leave it out."
        )
    each = split_names(score) if isinstance(score, str | list | tuple | Mapping) else [score]
    named = (
        [(str(n), x) for n, x in each.items()]
        if isinstance(each, Mapping)
        else [(_name(x), x) for x in each]
    )
    names = [name for name, _ in named]
    for name in (name for name in names if name == POLICY or names.count(name) > 1):
        raise InputError(f'Two rankings would be called "{name}". Rename one of the scores.')
    for name, source in named:
        log = _with_score(log, SCORE + name, source)
        cell = pl.col(SCORE + name).filter(pl.col(ACTION).is_not_null())
        if log.parts.select((~cell.is_finite().fill_null(False)).any()).to_series().any():
            raise InputError(f'The score "{name}" is blank in some rows, or no number. Fill it in.')
        if not np.ptp(log.parts.extremes(cell)):
            raise InputError(f'The score "{name}" is the same in every row, so it ranks nothing.')
    return log


def _name(source: Any) -> str:
    return name_of(source) if callable(source) else str(source)


def _with_score(log: Log, name: str, source: Any) -> Log:
    if not callable(source):
        if not isinstance(source, str):
            raise InputError(
                f"A score is a column's name or a function, not a {type(source).__name__}. Add it "
                "to the table as a column."
            )
        column = log.table.need(source, "--score")
        return log.with_cells({name: survey(log.table, {column: "number"})[column].value})

    def scored(part: pl.DataFrame) -> pl.DataFrame:
        features = as_given(part, own_features(log))
        if (answers := as_frame(source(features), features)).shape != (len(part), 1):
            raise InputError(f"The function {name_of(source)} must give one number for each row.")
        return part.with_columns(answers.to_series().cast(pl.Float64, strict=False).alias(name))

    return log.with_parts(scored)


def compared_alone(log: Log, control: str | None) -> tuple[Compared, Target, Log]:
    """With scores but no policy, the verdict is on giving all the action that earned most."""
    labels = list(map(label_of, log.actions.by_index(None)))
    control = log.actions.text_of(control or labels[log.parts.times_taken(len(labels)).argmax()])
    means = log.sample(100_000).drop_nulls(ACTION).group_by(ACTION).agg(pl.mean(REWARD))
    ranked = (labels[at] for at in means.sort(REWARD, ACTION, descending=True)[ACTION])
    treatment = next((label for label in ranked if label != control), control)
    order = np.array([2 * (label == treatment) + (label == control) for label in labels], float)
    target = Target(f'"{treatment}" wherever it is open', partial(greedy, order), is_single=True)
    said = (
        f'The scores are taken to rank rows for "{treatment}" over "{control}", and the verdict is '
        "on giving that to all. Name other actions with --always and --against-always."
    )
    decided = Finding("score", said, effect="decided")
    return Compared(control, treatment), target, log.with_findings(decided)
