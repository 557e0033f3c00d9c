"""A journal's latest decisions, with their features as the policy in service reads them."""

import math
import sqlite3
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic_core import from_json, to_json

from nextbest.actions.amounts import Amounts
from nextbest.arrays import Floats
from nextbest.errors import InputError
from nextbest.journal.format import CONTROL, ServedId, opened_to_read, parsed
from nextbest.journal.rows import last_number, narrow_batches, stored_batches
from nextbest.monitoring.change import largest_shift
from nextbest.monitoring.result import ALARM
from nextbest.policies.choices import ChoicePolicy
from nextbest.policies.items import ItemPolicy
from nextbest.policies.limits import cost_of, labelled
from nextbest.policies.policy import Policy
from nextbest.tables.columns import Columns
from nextbest.tables.survey import MAP

MOST_ROWS, FEWEST_ROWS, MOST_CELLS = 100_000, 5_000, 3_000_000  # a few seconds of reading
DTYPES: dict[str, Any] = {"label": pl.String, "list": pl.List(pl.String), "map": MAP}
KEYS_FROM = 200  # the latest requests, whose keys tell what a column was renamed to


@dataclass(frozen=True)
class Recent:
    """The latest decisions. `rows` has the stored columns, and these:

    own: whether the policy in service decided, and not a control, a candidate or an earlier one.
    explore: the share of --explore under which it was decided.
    at_random: the probability that a random decision would have taken the action.
    start: the first row of its episode.
    step: its place in that episode, or null if the episode began before these rows.
    """

    policy: Policy
    columns: Columns  # the policy's, with what the caller says of late rewards
    rows: pl.DataFrame
    features: pl.DataFrame
    keys: Counter[str]
    decisions: int  # in the whole journal

    def reward(self, name: str = "reward") -> pl.Expr:
        return earned(self.policy, self.columns, name)

    def ripe(self, *awaited: str) -> pl.Expr:
        """Whether a decision is old enough for what is awaited to have come, if it ever will.

        Each of `awaited` is a column of delays. Where fewer of the latest decisions have one, and
        they are younger than the longest, their outcomes so far would be a biased sample.
        """
        if self.columns.reward_wait is not None:
            return pl.col("time") <= time.time() - self.columns.reward_wait
        end = len(self.rows)
        for name in awaited:
            came = self.rows[name].is_not_null().to_numpy()
            longest = float(self.rows.select(pl.max(name).fill_null(0)).item())
            young = int(self.rows["time"].search_sorted(time.time() - longest))
            while (shift := largest_shift(came[:end], young)) and shift.z < -ALARM:
                end = shift.at
        return pl.int_range(pl.len()) < end


def earned(policy: Policy, columns: Columns, name: str = "reward") -> pl.Expr:
    """A decision's reward with its cost counted, or null while it waits."""
    reward = pl.col(name)
    if columns.reward_wait is not None:
        if columns.default_reward is not None:
            reward = reward.fill_null(columns.default_reward)
        reward = pl.when(pl.col("time") <= time.time() - columns.reward_wait).then(reward)
    if not policy.manifest.costs:
        return reward
    cost = by_action(policy, cost_of(policy.manifest.actions, policy.manifest.costs))
    return reward + cost if columns.minimize else reward - cost


def by_action(policy: Policy, values: Floats) -> pl.Expr:
    """From a value for each of the policy's actions, that of each stored row."""
    choices = labelled(policy.manifest.actions, "Costs and counts are for actions that have names")
    texts = [to_json(choices.served(index)).decode() for index in range(choices.count)]
    return pl.col("action").replace_strict(texts, values, default=0, return_dtype=pl.Float64)


def read_recent(path: Path, policy: Policy, columns: Columns) -> Recent | None:
    """None if the journal holds no decision."""
    kinds = policy.manifest.features
    size = int(np.clip(MOST_CELLS // max(len(kinds), 1), FEWEST_ROWS, MOST_ROWS))
    stored, typed, keys = [], [], Counter[str]()
    with opened_to_read(path) as journal:
        after = max((last := last_number(journal)) - size, 0)
        for batch in stored_batches(journal, path, after):
            requests = parsed(batch["features"])
            typed.append(_as_read(policy, requests))
            keys = Counter(key for request in requests[-KEYS_FROM:] for key in request)
            at_random = pl.Series("at_random", _random_probabilities(policy, batch), pl.Float64)
            stored.append(
                batch.drop("features", "candidates", "id", "available").hstack([at_random])
            )
        if not stored:
            return None
        rows = _with_served_ids(pl.concat(stored), policy)
        if policy.takes_one_step:  # then an episode's id only keeps a customer in one arm
            rows = rows.with_columns(episode=pl.lit(None, pl.String))
        begun = _begun_earlier(journal, path, rows["episode"].drop_nulls().unique(), after)
    return Recent(policy, columns, _in_episodes(rows, begun), pl.concat(typed), keys, last)


def _with_served_ids(rows: pl.DataFrame, policy: Policy) -> pl.DataFrame:
    """Add `own` and `explore`."""
    ids = {text: ServedId.parse(text) for text in rows["policy"].unique()}
    own = pl.col("policy").is_in([text for text, served in ids.items() if served.is_of(policy.id)])
    explore = pl.col("policy").replace_strict({text: each.explore for text, each in ids.items()})
    return rows.with_columns(own=own & pl.col("arm").ne_missing(CONTROL), explore=explore)


def _random_probabilities(policy: Policy, batch: pl.DataFrame) -> list[float]:
    """The probability, or density, that a decision at random would have given each action."""
    actions = policy.manifest.actions
    if isinstance(actions, Amounts):
        return [1 / math.prod(high - low or 1 for _, low, high in actions.bounds)] * len(batch)
    if isinstance(policy, ChoicePolicy):
        offers = batch.select("available", "action")
        known = {offer: _at_random(policy, *offer) for offer in offers.unique().iter_rows()}
        return [known[offer] for offer in offers.iter_rows()]
    assert isinstance(policy, ItemPolicy)
    stored = zip(
        *(parsed(batch[name]) for name in ("available", "candidates", "action")), strict=True
    )
    found = []
    for available, candidates, action in stored:
        options = len(available or candidates or ()) or len(policy.catalogue)
        found.append(1 / max(math.perm(options, len(action) if isinstance(action, list) else 1), 1))
    return found


def _at_random(policy: ChoicePolicy, available: str | None, action: str) -> float:
    """Under limits, it draws by odds that keep them."""
    with suppress(InputError):  # another policy's decision, among actions that this one lacks
        return policy.random_probability(from_json(available or "null"), from_json(action))
    return 0.0


def _as_read(policy: Policy, requests: list[dict[str, Any]]) -> pl.DataFrame:
    def read(request: dict[str, Any]) -> dict[str, Any]:
        with suppress(InputError):  # an earlier policy may have taken what this one would refuse
            return policy.cells.read(request)
        return policy.cells.read({})

    rows, columns = list(map(read, requests)), []
    for name, kind in policy.manifest.features.items():
        cells = [row[name] for row in rows]
        if kind == "map":
            cells = [[{"key": k, "value": v} for k, v in cell.items()] for cell in cells]
        columns.append(pl.Series(name, cells, DTYPES.get(kind, pl.Float64)))
    return pl.DataFrame([pl.Series("@row", [None] * len(rows)), *columns])


def _begun_earlier(
    journal: sqlite3.Connection, path: Path, episodes: pl.Series, until: int
) -> pl.Series:
    """Those of these episodes that were under way at decision number `until`."""
    found = pl.DataFrame(schema={"episode": pl.String, "terminal": pl.Int8})
    for batch in narrow_batches(journal, path, found.columns, 0, until * bool(len(episodes))):
        theirs = batch.filter(pl.col("episode").is_in(episodes.implode()))
        found = pl.concat([found, theirs]).unique("episode", keep="last")
    return found.filter(pl.col("terminal").ne_missing(1))["episode"]


def _in_episodes(rows: pl.DataFrame, begun: pl.Series) -> pl.DataFrame:
    """`start` is the number of the episode's first decision here. An id may be used again."""
    single = pl.col("episode").is_null()
    rows = rows.with_columns(terminal=single | pl.col("terminal").eq_missing(1))
    ends = pl.col("terminal").cum_sum().shift(1, fill_value=0).over("episode")
    rows = rows.with_columns(ends=ends)
    rows = rows.with_columns(
        start=pl.when(single).then("number").otherwise(pl.min("number").over("episode", "ends"))
    )
    resumed = (pl.col("episode").is_in(begun.implode()) & (pl.col("ends") == 0)).fill_null(False)
    step = pl.when(~resumed).then(pl.int_range(pl.len()).over("start"))
    return rows.with_columns(step=step).drop("ends")


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(math.floor(seconds), UTC).isoformat()
