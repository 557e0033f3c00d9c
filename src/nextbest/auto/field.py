"""Who enters the race, and who is the favourite, which stands unless it is clearly beaten."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nextbest.learners.examples import has_long_chains, has_long_episodes
from nextbest.learners.states import MOST_STATES, distinct, repeated_share
from nextbest.training.dataset import Dataset

Entry = dict[str, Any]  # a [learner] section

SAMPLE_ROWS = 100_000
NETWORK_UPDATES = 10_000  # fixed, so that the race takes a time that is known
NETWORK_ROWS = 20_000  # on smaller logs a network costs most of the time, and seldom wins
WELL_COUNTED = 50  # visits to a typical row's state and action
TINY = 150  # rows


@dataclass(frozen=True)
class Entrants:
    entries: dict[str, Entry]  # by the name that the race shows; the favourite comes first
    reason: str = ""  # for the favourite, as a clause that follows "because"


def for_choices(data: Dataset) -> Entrants:
    size, (repeats, visits) = data.log.size, _repeats(data)
    entries: dict[str, Entry] = {"trees": {"name": "trees"}}
    reason = "it makes the most of few rows, and avoids actions that like rows rarely saw"
    # Along a long chain of decisions, a small error in each value adds up, and counts make none.
    chained = has_long_chains(data)
    counting = repeats and (visits >= WELL_COUNTED or size.transitions < TINY or chained)
    if counting:
        entries = {"table": {"name": "table"}} | entries
        reason = "the states repeat, and counting assumes least about them"
    elif repeats:
        entries["table"] = {"name": "table"}
    long = has_long_episodes(data)
    if not (data.problem.one_step or long):
        # It learns from whole returns, so it holds even where a row omits some of what matters.
        entries["trees, one round"] = {"name": "trees", "rounds": 1}
    entries |= {"single": {"name": "single"}, "clone": {"name": "clone"}}
    if size.transitions >= NETWORK_ROWS and not counting:
        wary = {"conservative": 0.03, "n_step": 5} if long else {}
        entries["dqn"] = {"name": "dqn", "updates": NETWORK_UPDATES, **wary}
    return Entrants(entries, reason)


def _repeats(data: Dataset) -> tuple[bool, float]:
    """Whether a table can hold the log, and the visits to a typical row's state and action."""
    block = data.sample(min(SAMPLE_ROWS, data.block_rows))
    _, state, sizes = distinct(block.seen["state"][:, : data.problem.encoder.plain])
    pairs = state[block.here] * data.problem.action_count + block.done["action"]
    _, pair, visits = np.unique(pairs, return_inverse=True, return_counts=True)
    if block.size < TINY:
        return repeated_share(sizes) >= 0.5, 1
    repeats = (
        np.sort(sizes)[-MOST_STATES:].sum() >= 0.99 * sizes.sum() and repeated_share(sizes) > 0.9
    )
    typical = float(np.median(visits[pair])) * data.log.size.transitions / block.size
    return bool(repeats and typical >= 3), typical


def for_amounts(data: Dataset) -> Entrants:
    entries: dict[str, Entry] = {"td3": {"name": "td3"}}
    # With one step the critic is a plain regression; with many, no race can tell.
    if not data.problem.one_step and not has_long_episodes(data):
        entries["td3, near the log"] = {"name": "td3", "cloning": 2.0}
    return Entrants(entries, "it finds the best amount among those that like rows were given")


def _alone(name: str) -> Callable[[Dataset], Entrants]:
    return lambda data: Entrants({name: {"name": name}}, "it is the default for such actions")


FIELDS: dict[str, Callable[[Dataset], Entrants]] = {
    "choices": for_choices,
    "amounts": for_amounts,
    "items": _alone("dqn"),
    "slates": _alone("slate-q"),
}
