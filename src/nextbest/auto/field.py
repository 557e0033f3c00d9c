"""Who enters the race, and who is the favourite, which stands unless it is clearly beaten."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nextbest.learners.examples import has_long_chains, has_long_episodes
from nextbest.learners.states import MOST_STATES, distinct, repeated_share
from nextbest.models.stack import MOST_TREE_OUTPUTS
from nextbest.training.dataset import Dataset

Entry = dict[str, Any]  # a [learner] section

SAMPLE_ROWS = 100_000
NETWORK_UPDATES = 10_000  # fixed, so that the race takes a time that is known
HEAT_UPDATES = 1_500  # enough to show a network that is clearly the better one
NETWORK_ROWS = 20_000  # on smaller logs a network costs most of the time, and seldom wins
RACED_ROWS = 5_000  # with fewer, no estimate could tell two networks apart
WELL_COUNTED = 50  # visits to a typical row's state and action
WELL_COUNTED_ONCE = 400  # the same for one step, where `blend` gains by pooling like states
TINY = 150  # rows
MOST_BLENDED_STEPS = 40  # of an episode; the rounds of `blend` look no further ahead
BLENDS = "it mixes lines, trees and a network, each by how well it predicts unseen rows"


@dataclass(frozen=True)
class Entrants:
    entries: dict[str, Entry]  # by the name that the race shows; the favourite comes first
    reason: str = ""  # for the favourite, as a clause that follows "because"
    in_heats: dict[str, Entry] = field(default_factory=dict)  # settings that shorten some entries

    @property
    def for_heats(self) -> dict[str, Entry]:
        return {name: entry | self.in_heats.get(name, {}) for name, entry in self.entries.items()}


def for_choices(data: Dataset) -> Entrants:
    size, problem, (repeats, visits) = data.log.size, data.problem, _repeats(data)
    enough = WELL_COUNTED_ONCE if problem.one_step else WELL_COUNTED
    # Along a long chain of decisions, a small error in each value adds up, and counts make none.
    chained = has_long_chains(data) and not problem.one_step
    counting = repeats and (visits >= enough or size.transitions < TINY or chained)
    long = has_long_episodes(data)
    ends_soon = size.longest <= MOST_BLENDED_STEPS and 2 * size.terminal >= size.episodes
    few_actions = 1 < problem.action_count <= MOST_TREE_OUTPUTS
    if few_actions and size.transitions >= TINY and not counting and (ends_soon or not long):
        return _around_blend(data, repeats)
    entries: dict[str, Entry] = {"trees": {"name": "trees"}}
    reason = "it makes the most of few rows, and avoids actions that like rows rarely saw"
    if counting:
        entries = {"table": {"name": "table"}} | entries
        reason = "the states repeat, and counting assumes least about them"
    elif repeats:
        entries["table"] = {"name": "table"}
    if not (problem.one_step or long):
        # It learns from whole returns, so it holds even where a row omits some of what matters.
        entries["trees, one round"] = {"name": "trees", "rounds": 1}
    entries |= {"single": {"name": "single"}, "clone": {"name": "clone"}}
    if size.transitions >= NETWORK_ROWS and not counting:
        wary = {"conservative": 0.03, "n_step": 5} if long else {}
        entries["dqn"] = {"name": "dqn", "updates": NETWORK_UPDATES, **wary}
    return Entrants(entries, reason)


def _around_blend(data: Dataset, repeats: bool) -> Entrants:
    """A race is noisier than the mix, so only what can see more than `blend` is set against it."""
    encoder, entries = data.problem.encoder, dict[str, Entry](blend={"name": "blend"})
    if not data.problem.one_step and repeats:
        entries["table"] = {"name": "table"}
    if not data.problem.one_step and encoder.dense < encoder.plain:  # its targets omit codes
        entries["trees"] = {"name": "trees"}
    if encoder.plain < encoder.width and data.log.size.transitions >= NETWORK_ROWS:  # long lists
        entries["dqn"] = {"name": "dqn", "updates": NETWORK_UPDATES}
    return Entrants(entries, BLENDS)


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
    rows = data.log.size.transitions
    if data.problem.one_step and data.problem.action_count == 1 and rows >= TINY:
        entries = {"blend": {"name": "blend"}} | (entries if rows >= RACED_ROWS else {})
        return Entrants(entries, BLENDS, {"td3": {"updates": HEAT_UPDATES}})
    # With one step the critic is a plain regression; with many, no race can tell.
    if not data.problem.one_step and not has_long_episodes(data):
        entries["td3, near the log"] = {"name": "td3", "cloning": 2.0}
    return Entrants(entries, "it finds the best amount among those that like rows were given")


def _networks(name: str) -> Callable[[Dataset], Entrants]:
    def entrants(data: Dataset) -> Entrants:
        entries: dict[str, Entry] = {name: {"name": name}}
        if data.log.size.transitions >= RACED_ROWS and not has_long_episodes(data):
            entries[f"{name}, small"] = {"name": name, "hidden": [16, 16]}
        shortened = {each: {"updates": HEAT_UPDATES} for each in entries}
        return Entrants(entries, "it is the default for such actions", shortened)

    return entrants


FIELDS: dict[str, Callable[[Dataset], Entrants]] = {
    "choices": for_choices,
    "amounts": for_amounts,
    "items": _networks("dqn"),
    "slates": _networks("slate-q"),
}
