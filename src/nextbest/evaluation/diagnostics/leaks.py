"""Features that a policy must not learn from: ids, and columns recorded after the decision.

That a column predicts well is no sign of a leak. The signs are that it copies the reward or the
action, or differs by action in a way that the propensities rule out.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import polars as pl
from scipy.special import chdtri

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.layout import ACTION, EPISODE, STEP
from nextbest.data.log import Log
from nextbest.errors import Finding
from nextbest.evaluation.diagnostics.evidence import (
    FEW_VALUES,
    FEWEST_ROWS,
    NEARLY_ALL,
    Evidence,
    Feature,
    codes_of,
    count_distinct,
    group_means,
    ranked,
    standardised,
)
from nextbest.significance import FALSE_ALARMS, FEWEST_EFFECTIVE, critical_z

# The correlation from which a column may be a copy of the reward. Last year's spend reaches 0.995.
COPY = 0.999

How = Literal["event", "side", "exact", "near", ""]


@dataclass(frozen=True)
class Leak:
    kind: Literal["id", "leaks_action", "leaks_reward", "follows_action"]
    name: str
    sign: str  # what was seen, to follow the column's name
    # What is done about it. One that is left out "for now" may yet have guided the old rule.
    step: Literal["leave out", "leave out for now", "ask", "remark"] = "leave out"

    @classmethod
    def of_unit(cls, feature: Feature) -> Self:
        return cls("id", feature.name, "only names the units")

    @property
    def leaves_out(self) -> bool:
        return self.step.startswith("leave out")

    @property
    def is_certain(self) -> bool:
        return self.step == "leave out"

    def finding(self, named: bool, read: bool) -> Finding | None:
        """Say what was done, if --features `named` the column, or a run to be judged `read` it."""
        said, name = f'"{self.name}" {self.sign}.', shlex.quote(self.name)
        if self.kind == "id" and (named or read):
            return None
        if self.kind == "follows_action":
            said += (
                " If it was known before the decision, they are wrong: correct --propensity, or "
                f"leave it out. If not, pass --after {name}."
            )
            return Finding(self.kind, said, self.name, "doubt")
        if named or self.step == "remark":
            why = "--features names it" if named else "that is usual for the state of a process"
            said += f" It is taken as known before the decision, since {why}."
            return Finding(self.kind, said, self.name)
        if read or self.step == "ask":
            said += (
                f"{' The policy goes by it.' * read} Was it known before the decision? If so, name "
                f"it in --features, and if not, train with --after {name}."
            )
            return Finding(self.kind, said, self.name, "doubt")
        said += " It is left out of the features. To use it all the same, name it in --features."
        return Finding(self.kind, said, self.name, "decided")


def leak(evidence: Evidence, explained: bool, feature: Feature) -> Leak | None:
    """Return what is wrong with a feature, if anything is.

    `explained` says that wrong propensities account for what differs by action.
    """
    name = feature.name
    if feature.kind != "date" and (unit := _identifies(feature, evidence)):
        return Leak("id", name, f"looks like an id: each {unit} has a value of its own")
    if shows_action(feature, evidence):
        # With no propensities, this is also what a rule looks like that went by it alone.
        return Leak("leaks_action", name, "gives away the action", "leave out for now")
    # A process with one column has no other state to go by.
    if evidence.sequential and len(evidence.features) == 1:
        return None
    follows = not explained and follows_action(feature, evidence)
    if how := shows_reward(feature, evidence):
        found = Leak("leaks_reward", name, f"gives away the reward: {SIGNS[how]}")
        if not evidence.sequential or follows:
            # A segment that never buys looks the same, and the old rule may have gone by it.
            return found if how in ("exact", "event") else replace(found, step="leave out for now")
        return replace(found, step="ask" if evidence.propensity is None else "remark")
    if follows and is_outcome(feature, evidence):
        sign = "gives away the reward: it differs by action, and some rewards come only with it"
        return Leak("leaks_reward", name, sign)
    if follows:
        sign = "goes with the reward, and differs by action in a way that the propensities rule out"
        return Leak("follows_action", name, sign, "ask")
    return None


def telling_words(evidence: Evidence, log: Log) -> Iterator[Feature]:
    """Free text may have been written afterwards, and is checked by two of its words.

    They are those that go most with the reward and with the action, as flags under its name.
    """
    traits = {"reward": ranked(evidence.reward.codes), "action": ranked(evidence.action)}
    for name in (name for name, kind in log.features.items() if kind == "text"):
        words = evidence.rows.select(word=name, **traits).explode("word").drop_nulls("word")
        spread = (pl.len() * (len(evidence.rows) - pl.len() + 1.0)).sqrt()
        strengths = words.group_by("word").agg(pl.sum(*traits).abs() / spread).sort("word")
        for each in traits if len(strengths) else ():
            has = (
                evidence.rows[name]
                .list.contains(strengths["word"][strengths[each].arg_max() or 0])
                .fill_null(False)
            )
            yield Feature(has.cast(pl.Float64), "boolean")


SIGNS: dict[How, str] = {
    "event": "it tells in every row whether there was any",
    "side": "some of its values come only with certain rewards",
    "exact": "it is a copy of it",
    "near": "it is all but a copy of it",
}


def _identifies(feature: Feature, evidence: Evidence) -> str:
    """Return "row" or "episode" if the column only tells those apart, and otherwise nothing."""
    if feature.is_measured:
        return ""
    starts = evidence.rows[EPISODE].is_first_distinct().to_numpy()
    steady = evidence.sequential and not np.diff(feature.codes)[~starts[1:]].any()
    cells = feature.cells.filter(starts if steady else np.ones(len(starts), bool)).drop_nulls()
    distinct = (1 if feature.ordered else 0.95) * len(cells)
    if len(cells) < FEWEST_EFFECTIVE or cells.n_unique() < distinct:
        return ""
    if feature.ordered and not (feature.is_named_id or is_crowded(cells)):
        return ""
    return "episode" if steady else "row"


def is_crowded(cells: pl.Series) -> bool:
    """Whether whole numbers lie so close together that they would not all differ by chance."""
    numbers = cells.unique().to_numpy()
    return bool(len(numbers) ** 2 > 80 * np.ptp(np.quantile(numbers, [0.25, 0.75])))


def shows_reward(feature: Feature, evidence: Evidence) -> How:
    """Say how the column gives away the reward, or nothing if it does not."""
    reward, sides = evidence.reward, feature.sides()
    if reward.distinct < 2:
        return ""
    if evidence.sequential:
        # A state may well fix the reward, as the last step does. Then the action does not.
        if not _varies_with_action(ranked(reward.codes), evidence):
            return ""
        step = evidence.rows[STEP].to_numpy().astype(np.intp)
        sides = [side for side in sides if (group_means(step, side.astype(float)) % 1).any()]
    usual = reward.codes == reward.counts.argmax()
    # The usual reward must be that of nothing happening, and not the commonest of several prices.
    rewards = reward.cells.to_numpy()
    is_nothing = rewards[usual][0] in (0, rewards.min(), rewards.max())
    if is_nothing and usual.mean() >= 0.3 and any(_foretells(side, usual) for side in sides):
        return "event" if any((side != usual).mean() >= NEARLY_ALL for side in sides) else "side"
    measures_an_event = feature.ordered and feature.distinct > FEW_VALUES
    if measures_an_event and any(_separates(side, evidence) for side in sides):
        return "side"
    return _copies_reward(feature, evidence)


def is_outcome(feature: Feature, evidence: Evidence) -> bool:
    """Whether the column follows from the action, or from the reward as a visit does a sale."""
    if feature.is_steady(evidence.action) or shows_action(feature, evidence):
        return True
    usual, other = (each.codes == each.counts.argmax() for each in (feature, evidence.reward))
    if min(usual.mean(), other.mean()) < 0.3 or other.all():
        return False
    return not (usual & ~other).any() or not (other & ~usual).any()


def _separates(side: Flags, evidence: Evidence) -> bool:
    """Whether, under some action, these rows all earned more than the others, or all less.

    A measure that is 0 or blank unless something happened, such as days late, does that.
    """
    for action in evidence.common_actions:
        own = evidence.action == action
        inside, count = np.count_nonzero(side[own]), np.count_nonzero(own)
        if min(inside, count - inside) >= FEWEST_EFFECTIVE and not evidence.sequential:
            ranks = pl.Series(evidence.reward.codes[own]).rank().to_numpy()
            above = (ranks[side[own]].mean() - (inside + 1) / 2) / (count - inside)  # the AUC
            if max(above, 1 - above) >= NEARLY_ALL:
                return True
    return False


def _foretells(side: Flags, usual: Flags) -> bool:
    """Whether these rows never have the usual reward, and the rest mostly do."""
    size = side.sum()
    if size < 10 or side.all() or (~usual[side]).mean() < NEARLY_ALL:
        return False
    rest = usual[~side].mean()
    if size >= FEWEST_ROWS:
        return bool(rest >= 0.5)
    return bool(rest >= NEARLY_ALL and len(side) >= FEWEST_ROWS)


def _copies_reward(feature: Feature, evidence: Evidence) -> How:
    reward = standardised(evidence.reward.cells.to_numpy())
    if feature.ordered:
        numbers = feature.cells.fill_null(0).to_numpy()
        pairs = [(ranked(feature.codes), ranked(evidence.reward.codes))]
        if np.abs(numbers).max() < 1e100:
            pairs.append((standardised(numbers), reward))
    elif 10 * feature.distinct <= len(reward):
        pairs = [(standardised(group_means(feature.codes, reward)), reward)]
    else:
        return ""
    how: How = ""
    for column, target in pairs:
        slope = float(column @ target) / len(target)
        # Beside a cause, however strong, the action still counts. Beside a copy it does not.
        if abs(slope) >= COPY:
            left = target - slope * column
            if left.std() < 1e-6:
                return "exact"
            how = how if _action_matters(left, evidence) else "near"
    return how


def _action_matters(left: Floats, evidence: Evidence) -> bool:
    """Whether the action explains some of what is `left`, alone or together with a column."""
    products = (left * ranked(other.codes) for other in evidence.features[:30])
    return _varies_with_action(left, evidence) or any(
        _varies_with_action(product, evidence, 0.04) for product in products
    )


def _varies_with_action(values: Floats, evidence: Evidence, share: float = 0) -> bool:
    """Whether a chi-squared test finds means that differ by action, and explain this `share`."""
    free = count_distinct(evidence.action) - 1
    explained = (group_means(evidence.action, standardised(values)) ** 2).sum()
    return bool(free and explained > max(chdtri(free, FALSE_ALARMS), share * len(values)))


def follows_action(feature: Feature, evidence: Evidence) -> bool:
    """Whether a column that goes with the reward differs by action, after weighting.

    Weighted by 1 / propensity, whatever came before the action is alike under each action.
    """
    propensity = evidence.propensity
    if propensity is None or (feature.distinct > len(feature.codes) / 10 and not feature.ordered):
        return False
    reward = ranked(evidence.reward.codes)
    values = ranked(feature.codes)
    if not feature.ordered:
        values = standardised(group_means(feature.codes, reward))
    if abs(values @ reward) < 0.15 * len(reward):
        return False
    critical = critical_z(2 * len(evidence.features) * len(evidence.common_actions))
    for action in evidence.common_actions:
        offered = evidence.offers(action)
        taken = (evidence.action == action)[offered]
        if taken.sum() < FEWEST_ROWS or propensity[offered][taken].min() < 0.02:
            continue
        sampled = evidence.weight[offered] / evidence.weight[offered].mean()
        excess, terms = sampled * (taken / propensity[offered] - 1), np.zeros(len(values))
        terms[offered] = excess * (values[offered] - (sampled * values[offered]).mean())
        # Rows where the action had no chance would shift the mean too, but by a bounded amount.
        slack = 3 * abs(excess.mean()) + 0.03
        if abs(terms[offered].mean()) > slack and abs(evidence.z_scores(terms)[0]) > critical:
            return True
    return False


def shows_action(feature: Feature, evidence: Evidence) -> bool:
    """Whether the column tells the action, in rows where nothing says that it was certain."""
    if not evidence.labelled:
        return copies_amount(feature, evidence)
    propensity = evidence.propensity
    open_rows = evidence.free if propensity is None else propensity < 0.9
    codes, action = feature.codes[open_rows], evidence.action[open_rows]
    if len(action) < FEWEST_ROWS / 2 or np.bincount(action).max() > 0.9 * len(action):
        return False
    if propensity is None:
        # Any other pattern may be the old rule at work, and is reported as that.
        kinds = count_distinct(action)
        return count_distinct(codes) <= kinds and _looks_up(codes, action)
    if feature.ordered and feature.distinct > 10 * count_distinct(action):
        counts = np.bincount(codes)
        codes = ((counts.cumsum() - counts)[codes] * 400 // len(codes)).astype(np.int16)
    return _looks_up(codes, action, 0.98) or any(
        len(taken := action[side[open_rows]]) >= FEWEST_ROWS
        and np.bincount(taken).max() >= NEARLY_ALL * len(taken)
        and propensity[open_rows][side[open_rows]].mean() < 0.85
        for side in feature.sides()
    )


def _looks_up(codes: Indices, action: Indices, share: float = NEARLY_ALL) -> bool:
    """Whether rows with the same code have the same action, and most rows have such a fellow."""
    order = np.argsort(codes, kind="stable")
    fellows = np.diff(codes[order]) == 0
    return bool(fellows.mean() > 0.5 and (np.diff(action[order])[fellows] == 0).mean() >= share)


def copies_amount(feature: Feature, evidence: Evidence) -> bool:
    action = evidence.rows[ACTION]
    if not (feature.ordered and isinstance(action.dtype, pl.Array)):
        return False
    column = ranked(feature.codes)
    amounts = (ranked(codes_of(action.arr.get(at))) for at in range(action.dtype.size))
    return any(abs(column @ amount) >= NEARLY_ALL * len(column) for amount in amounts)
