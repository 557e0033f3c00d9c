"""A journal's latest decisions, with their features as the policy in service reads them.

The newest are still waiting for their rewards. A scan for a change of mean finds where those begin.
"""

import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic_core import from_json, to_json

from nextbest.arrays import Floats
from nextbest.data.actions.choices import availability
from nextbest.data.columns import Columns
from nextbest.data.kinds import KINDS
from nextbest.data.outcomes import is_young, known_reward, only_successes
from nextbest.errors import InputError
from nextbest.journal.format import CONTROL, ServedId, decided_by, opened_to_read, parsed
from nextbest.journal.rows import episode_starts, last_number, scan, stored_batches
from nextbest.policy.amounts import AmountPolicy
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.items import ItemPolicy
from nextbest.policy.limits import ROW_COSTS, cost_of, labelled
from nextbest.policy.policy import Policy
from nextbest.significance import critical_z

FEWEST_ON_A_SIDE = 50  # so that each side's mean is near enough to normal

MOST_ROWS, FEWEST_ROWS, MOST_CELLS = 100_000, 5_000, 3_000_000  # a few seconds of reading
KEYS_FROM = 200  # the latest requests, whose keys tell what a column was renamed to


@dataclass(frozen=True)
class Shift:
    at: int  # the first place after it
    size: float  # the later mean less the earlier
    z: float


def largest_shift(series: NDArray[Any], earliest: int = 0) -> Shift | None:
    """Return the split with the largest two-sample z (the CUSUM scan), or None if too short."""
    count = len(series)
    places = np.arange(max(FEWEST_ON_A_SIDE, earliest), count - FEWEST_ON_A_SIDE + 1)
    if not len(places) or not np.ptp(values := series.astype(float)):
        return None
    values -= values.mean()
    sums, squares = np.cumsum(values)[places - 1], np.cumsum(values**2)
    sizes = np.array([places, count - places])
    means = np.array([sums, -sums]) / sizes
    spreads = np.array([squares[places - 1], squares[-1] - squares[places - 1]]) / sizes - means**2
    # A short side may have missed the rare large values, so it has at least the pooled variance.
    pooled = (spreads * sizes).sum(axis=0) / count
    variance = (np.maximum(spreads, pooled) / sizes).sum(axis=0)
    moved = means[1] - means[0]
    z = moved / np.sqrt(np.maximum(variance, squares[-1] / count**3))
    # Least squares places it better than z, whose variances move with the split.
    best = int(np.argmax(moved**2 * sizes.prod(axis=0)))
    return Shift(int(places[best]), float(moved[best]), float(z[best]))


@dataclass(frozen=True)
class Recent:
    """The latest decisions. `rows` has the stored columns, and these:

    own: whether the policy in service decided, and not a control, a candidate or an earlier one.
    ratio: the action's probability without --explore, over the one that it was served with.
    cost: what the action cost.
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
        return net_reward(self.columns, name)

    def matured(self, *awaited: str) -> pl.Expr:
        """Whether a decision is old enough that its outcome has come, if it ever will.

        --reward-wait settles this. Without it, each column of delays in `awaited` is scanned for a
        recent fall in the share of decisions that have one. Those after the fall are too young.
        """
        if self.columns.reward_wait is not None:
            return ~_is_young(self.columns)
        end = len(self.rows)
        for name in awaited:
            came = self.rows[name].is_not_null().to_numpy()
            longest = float(self.rows.select(pl.max(name).fill_null(0)).item())
            young = int(self.rows["time"].search_sorted(time.time() - longest))
            while (shift := largest_shift(came[:end], young)) and shift.z < -critical_z():
                end = shift.at
        return pl.int_range(pl.len()) < end

    @property
    def unsettled(self) -> pl.Series:
        """The times of the decisions whose rewards are still coming, if no wait says which."""
        young = self.rows.filter(~self.matured("delay", "revised"))["time"]
        return young if self.columns.reward_wait is None else young.clear()


def net_reward(columns: Columns, name: str = "reward") -> pl.Expr:
    """Return a decision's reward with its `cost` counted, or null while it waits."""
    reward = known_reward(pl.col(name), _is_young(columns), columns.default_reward)
    return reward + pl.col("cost") if columns.minimize else reward - pl.col("cost")


def with_costs(policy: Policy, batch: pl.DataFrame) -> pl.DataFrame:
    """Add `cost` to stored rows. It needs their `action`, and `features` if costs vary by row."""
    manifest = policy.manifest
    if not (isinstance(policy, ChoicePolicy) and manifest.costs):
        return batch.with_columns(cost=0.0)
    cost = by_action(policy, cost_of(manifest.actions, manifest.costs))
    if policy.column_costs:
        each = policy.beside({}, _as_read(policy, parsed(batch["features"])))[ROW_COSTS]
        cost += pl.Series(_of_actions(policy, batch, each))
    return batch.with_columns(cost=cost)


def _of_actions(policy: Policy, batch: pl.DataFrame, values: Floats) -> Floats:
    """From [row, action], each row's value of its own action, or 0 for one that is unknown."""
    numbers = np.arange(1, values.shape[1] + 1, dtype=float)
    places = batch.select(by_action(policy, numbers)).to_series()
    return np.pad(values, ((0, 0), (1, 0)))[np.arange(len(batch)), places.cast(int)]


def _is_young(columns: Columns) -> pl.Expr:
    return is_young(time.time() - pl.col("time"), columns.reward_wait)


def by_action(policy: Policy, values: Floats) -> pl.Expr:
    """Look up each row's action in `values`, which has one for each of the policy's actions."""
    choices = labelled(policy.manifest.actions, "Costs and counts are for actions that have names")
    texts = [to_json(choices.served(index)).decode() for index in range(choices.count)]
    return pl.col("action").replace_strict(texts, values, default=0, return_dtype=pl.Float64)


def read_recent(path: Path, policy: Policy, columns: Columns) -> Recent | None:
    """Read as many of the latest decisions as a few seconds allow, or None if there are none."""
    if not path.exists():
        return None
    columns.check_wait()
    kinds = policy.manifest.features
    size = int(np.clip(MOST_CELLS // max(len(kinds), 1), FEWEST_ROWS, MOST_ROWS))
    stored, typed, keys = [], [], Counter[str]()
    with opened_to_read(path) as journal:
        after = max((last := last_number(journal)) - size, 0)
        for batch in stored_batches(journal, path, after):
            requests = parsed(batch["features"])
            typed.append(_as_read(policy, requests))
            keys = Counter(key for request in requests[-KEYS_FROM:] for key in request)
            batch = with_costs(policy, batch).with_columns(ratio=_ratio(policy, batch, typed[-1]))
            stored.append(batch.drop("features", "candidates", "id", "available"))
    if not stored:
        return None
    rows = pl.concat(stored)
    own = decided_by(policy.id, rows["policy"].unique(), pl.col("policy"))
    rows = rows.with_columns(own=own & pl.col("arm").ne_missing(CONTROL))
    if policy.takes_one_step:  # then an episode's id only keeps a customer in one arm
        rows = rows.with_columns(episode=pl.lit(None, pl.String))
    begun = _begun_earlier(path, rows["episode"].drop_nulls().unique(), after)
    if only_successes(rows, columns):
        columns = columns.model_copy(update={"default_reward": 0.0})
    return Recent(policy, columns, _in_episodes(rows, begun), pl.concat(typed), keys, last)


def _ratio(policy: Policy, batch: pl.DataFrame, features: pl.DataFrame) -> pl.Expr:
    """See `Recent`. Exploring that may have been uneven is undone by asking the policy again."""
    shares = {text: ServedId.parse(text).explore for text in batch["policy"].unique()}
    share = pl.col("policy").replace_strict(shares, return_dtype=pl.Float64)
    served = pl.col("probability")
    if not any(shares.values()):
        return pl.lit(1.0)
    if isinstance(policy, ChoicePolicy) and policy.takes_one_step and not policy.manifest.history:
        offers = batch["available"].fill_null("null")
        indices = {offer: _open_indices(policy, offer) for offer in offers.unique()}
        listed = offers.replace_strict(indices, return_dtype=pl.List(pl.Int32))
        own = policy.probabilities(features, availability(listed, len(policy.labels)))
        ratio = pl.lit(pl.Series(_of_actions(policy, batch, own))) / served
    else:
        at_random = pl.Series(_random_probabilities(policy, batch, features), dtype=pl.Float64)
        undone = (1 - share * pl.lit(at_random) / served) / (1 - share)
        ratio = pl.when(share == 1).then(0).otherwise(undone)
    return pl.when(share > 0).then(ratio.round(9).clip(0)).fill_null(1)


def _open_indices(policy: ChoicePolicy, available: str) -> list[int]:
    with suppress(InputError):  # another policy's decision, among actions that this one lacks
        return policy.open_indices(from_json(available))
    return []


def _random_probabilities(
    policy: Policy, batch: pl.DataFrame, features: pl.DataFrame
) -> list[float]:
    """The probability, or density, that a decision at random would have given each action."""
    if isinstance(policy, AmountPolicy):
        return list(policy.random_density(features if features.width else batch))
    if isinstance(policy, ChoicePolicy):
        offers = batch.select("available", "action")
        known = {offer: _at_random(policy, *offer) for offer in offers.unique().iter_rows()}
        return [known[offer] for offer in offers.iter_rows()]
    assert isinstance(policy, ItemPolicy)
    chances, stored = [], (parsed(batch[name]) for name in ("available", "candidates", "action"))
    for available, candidates, action in zip(*stored, strict=True):
        options = len(available or candidates or ()) or len(policy.catalogue)
        shown = len(action) if isinstance(action, list) else 1
        chances.append(1 / max(math.perm(options, shown), 1))
    return chances


def _at_random(policy: ChoicePolicy, available: str | None, action: str) -> float:
    """The probability of a stored action under exploring, which is uneven under limits."""
    with suppress(InputError):  # another policy's decision, among actions that this one lacks
        return policy.random_probability(from_json(available or "null"), from_json(action))
    return 0.0


def _as_read(policy: Policy, requests: list[dict[str, Any]]) -> pl.DataFrame:
    def read(request: dict[str, Any]) -> dict[str, Any]:
        try:
            return policy.cells.read(request)
        except InputError:  # an earlier policy may have taken what this one would refuse
            return policy.cells.read({})

    rows, kinds = list(map(read, requests)), policy.manifest.features
    columns = [KINDS[kind].series(n, map(itemgetter(n), rows)) for n, kind in kinds.items()]
    return pl.DataFrame([pl.Series("@row", [None] * len(rows)), *columns])


def _begun_earlier(path: Path, episodes: pl.Series, until: int) -> pl.Series:
    """Return those of these episodes that were under way at decision number `until`."""

    def latest(rows: pl.DataFrame) -> pl.DataFrame:
        theirs = rows.filter(pl.col("episode").is_in(episodes.implode()))
        return theirs.unique("episode", keep="last")

    batches = scan(path, ["episode", "terminal"], 0, until if len(episodes) else 0, latest)
    return latest(pl.concat(batches)).filter(pl.col("terminal").ne_missing(1))["episode"]


def _in_episodes(rows: pl.DataFrame, begun: pl.Series) -> pl.DataFrame:
    """Add `start` and `step`. `begun` are the ids of episodes that began before these rows."""
    episode, start = pl.col("episode"), episode_starts(rows["episode"], rows["terminal"])
    resumed = (episode.is_in(begun.implode()) & episode.is_first_distinct()).fill_null(False)
    return rows.with_columns(start=start).with_columns(
        terminal=episode.is_null() | pl.col("terminal").eq_missing(1),
        step=pl.when(~resumed.gather("start")).then(pl.int_range(pl.len()).over("start")),
    )


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(math.floor(seconds), UTC).isoformat()
