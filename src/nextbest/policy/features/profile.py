"""The marginal distribution of each column that a run learned from.

Reasons draw their background from it, and `predict` and `monitor` compare new rows with it. It
holds no row, and nothing that is rare.
"""

from collections.abc import Mapping
from operator import not_
from typing import Any

import numpy as np
import polars as pl
from pydantic import Field

from nextbest import memory
from nextbest.arrays import Floats
from nextbest.data.kinds import KINDS, ColumnKind, Kind
from nextbest.data.layout import ACTION, AVAILABLE, EPISODE, STEP
from nextbest.data.log import Log
from nextbest.data.privacy import (
    FEWEST_CUSTOMERS,
    fewest_customers,
    fewest_rows,
    rounded,
    rounded_among,
)
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.labels import Vocabulary
from nextbest.settings import Settings

PROFILE_ROWS = 50_000  # a share's 95% interval is then within 1.96 * 0.5 / sqrt(n) = 0.44 points
MOST_QUANTILES, FEWEST_QUANTILES = 100, 10  # percentiles, or deciles where the table is very wide
MOST_NUMBERS = 100_000  # in all columns' quantiles, so that a wide policy.json stays small
MOST_LABELS = 100  # a column with more may hold ids, so there a label needs 1 row in this many


class ColumnProfile(Settings):
    """Numbers, booleans and dates have `quantiles`, and the other kinds have `shares`."""

    missing: float  # the share of rows that were blank, or an empty list
    # The filled cells, sorted and cut into equal slices: the middle of each. Dates are in days.
    quantiles: tuple[float, ...] = Field((), exclude_if=lambda kept: not kept)
    # The share of all rows that hold each common label. The remainder held rare ones.
    shares: dict[str, float] = Field({}, exclude_if=lambda kept: not kept)
    scores: dict[str, float] = Field({}, exclude_if=lambda kept: not kept)  # a map's mean by id
    # The shares of frequent labels that must not be readable, by their codes in the encoder.
    hidden: dict[int, float] = Field({}, exclude_if=lambda kept: not kept)


class Profile(Settings):
    rows: int  # the decisions that it was taken from
    columns: dict[str, ColumnProfile]
    # Of episodes' first decisions, where there are later ones. No policy changes their rows.
    first: "Profile | None" = Field(None, exclude_if=lambda kept: kept is None)
    all_open: bool = Field(False, exclude_if=not_)  # whether --available never closed an action
    # For one step and labels: quantiles of how far actions score behind the best, for exploring.
    gaps: tuple[float, ...] = Field((), exclude_if=not_)


def profile_of(log: Log, encoder: Encoder) -> Profile:
    """Profile a sample of a log's decisions. The `encoder` says which labels may be named."""
    rows = log.sample(min(PROFILE_ROWS, memory.SAMPLE // (len(log.features) + 10)))
    rows = rows.drop_nulls(ACTION)
    first = rows.filter(pl.col(STEP) == 0)
    more = {"first": fit_profile(first, log.features, encoder)} if len(first) < len(rows) else {}
    return fit_profile(rows, log.features, encoder).model_copy(update=more | _openness(log))


def _openness(log: Log) -> dict[str, Any]:
    if not log.columns.available:
        return {}
    closed = pl.col(AVAILABLE).list.len() < log.actions.count
    return {"all_open": not log.parts.select(closed.any()).to_series().any()}


def fit_profile(
    rows: pl.DataFrame, kinds: Mapping[str, Kind], encoder: Encoder | None = None
) -> Profile:
    """Profile some decisions of a Log. One that is to be stored needs the `encoder`."""
    slices = int(np.clip(MOST_NUMBERS // max(len(kinds), 1), FEWEST_QUANTILES, MOST_QUANTILES))
    columns = {
        name: _of_numbers(rows[name].to_numpy(), slices)
        if KINDS[kind].is_numeric
        else _of_labels(rows[name], rows[EPISODE], KINDS[kind])
        for name, kind in kinds.items()
    }
    for name, vocabulary in encoder.vocabularies.items() if encoder else ():
        columns[name] = _concealed(columns[name], vocabulary)
    return Profile(rows=len(rows), columns=columns)


def _of_numbers(cells: Floats, slices: int) -> ColumnProfile:
    """A slice's median stands for it if many rows share that value, and otherwise its mean.

    Both are rounded, since one customer's rows can fill a slice.
    """
    values = np.sort(cells[np.isfinite(cells)])
    missing = _share(1 - len(values) / max(len(cells), 1))
    if len(values) < 2:
        return ColumnProfile(missing=missing)
    count = int(np.clip(len(values) // FEWEST_CUSTOMERS, 1, slices))
    edges = np.arange(count + 1) * len(values) // count
    medians, sizes = values[(edges[:-1] + edges[1:]) // 2], np.diff(edges)
    alike = np.searchsorted(values, medians, "right") - np.searchsorted(values, medians)
    means = np.add.reduceat(values / np.repeat(sizes, sizes), edges[:-1])
    middles = np.sort(np.where(alike >= FEWEST_CUSTOMERS, medians, means))
    if values[0] < values[-1] or missing >= 0.5:  # else it is a constant of the whole log
        middles = np.sort(rounded_among(middles, values))
    return ColumnProfile(missing=missing, quantiles=tuple(middles.tolist()))


def _of_labels(cells: pl.Series, episodes: pl.Series, kind: ColumnKind) -> ColumnProfile:
    held = pl.DataFrame({"label": cells, "episode": episodes, "score": 1.0}).with_row_index()
    if kind.is_nested:
        held = held.explode("label")
    if kind.is_scored:
        entry = pl.col("label").struct
        held = held.with_columns(label=entry["key"], score=entry["value"].fill_nan(None))
    held = held.filter(pl.col("label") != "")
    counts = held.group_by("label").agg(
        rows=pl.col("index").n_unique(),
        episodes=pl.col("episode").n_unique(),
        score=pl.col("score").mean().fill_null(0),
    )
    fewest = max(fewest_rows(len(cells)), len(cells) / MOST_LABELS * (len(counts) > MOST_LABELS))
    common = (
        counts.filter(pl.col("rows") >= fewest, pl.col("episodes") >= fewest_customers(episodes))
        .sort("rows", "label", descending=[True, False])
        .head(MOST_LABELS)
    )
    scores = zip(common["label"], rounded(common["score"].to_numpy()).tolist(), strict=True)
    return ColumnProfile(
        missing=_share(1 - held["index"].n_unique() / max(len(cells), 1)),
        shares={label: _share(n / len(cells)) for label, n in common["label", "rows"].iter_rows()},
        scores=dict(scores) if kind.is_scored else {},
    )


def _concealed(column: ColumnProfile, vocabulary: Vocabulary) -> ColumnProfile:
    """A label that the vocabulary holds as a hash goes by its code."""
    named = vocabulary.codes
    coded = ((vocabulary.code_one(label), s) for label, s in column.shares.items())
    return ColumnProfile(
        missing=column.missing,
        shares={label: share for label, share in column.shares.items() if label in named},
        scores={label: score for label, score in column.scores.items() if label in named},
        hidden={code: share for code, share in coded if vocabulary.is_hashed(code)},
    )


def _share(value: float) -> float:
    return round(value, 6)
