"""A tree in words: a rule for each leaf."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from nextbest.reasons.tree import Condition, Path, Tree
from nextbest.tables.kinds import KINDS, Kind


@dataclass(frozen=True)
class Rule:
    conditions: list[str]  # all of which hold
    actions: list[str]  # the first that is available is taken
    share: float  # of decisions


def rules_of(
    tree: Tree,
    kinds: Mapping[str, Kind],
    actions: Sequence[str],
    masked: bool,
    shown: int = 1,
    filled: Collection[str] = (),
) -> list[Rule]:
    """Every row meets exactly one of them, so their order does not matter."""
    rules = []
    for path, leaf in tree.leaves():
        ranked = [actions[index] for index in leaf.ranking]
        fallbacks = ranked[shown:] if masked else []
        rules.append(
            Rule(
                _conditions(path, kinds, filled),
                [", ".join(ranked[:shown]), *fallbacks],
                leaf.share,
            )
        )
    return rules


def as_text(rules: Sequence[Rule]) -> str:
    blocks = []
    for rule in rules:
        first, *others = rule.actions
        lines = [f"{' AND' if n else '  IF'} {each}" for n, each in enumerate(rule.conditions)]
        share = "under 1%" if rule.share < 0.01 else f"{rule.share:.0%}"
        lines.append(f"{'THEN' if lines else 'ALWAYS'} {first}    ({share} of decisions)")
        lines += [f"     If that is not available: {', then '.join(others)}"] * bool(others)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def number(value: float) -> str:
    """With every digit that it has."""
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e15 else repr(value)


def _conditions(path: Path, kinds: Mapping[str, Kind], filled: Collection[str]) -> list[str]:
    """One for each column, in the order that the tree first asks about them."""
    order = [condition.column for condition, _ in path]
    found = []
    for column, steps in groupby(sorted(path, key=lambda s: order.index(s[0].column)), _column):
        own, kind = tuple(steps), kinds[column]
        words = (
            _of_numbers(own, kind, column in filled) if KINDS[kind].is_numeric else _of_labels(own)
        )
        found.append(f"{column} {words}")
    return found


def _column(step: tuple[Condition, bool]) -> str:
    return step[0].column


def _of_labels(steps: Path) -> str:
    named = [set(condition.labels) for condition, met in steps if met]
    barred = {label for condition, met in steps if not met for label in condition.labels}
    labels = sorted(set.intersection(*named) - barred if named else barred)
    *most, last = [f'"{label}"' if label else "blank" for label in labels]
    listed = f"{', '.join(most)} or {last}" if most else last
    return f"is {listed}" if named else f"is anything but {listed}"


def _of_numbers(steps: Path, kind: Kind, filled: bool) -> str:
    low, high, blank = -np.inf, np.inf, not (filled or any(met for _, met in steps))
    for condition, met in steps:
        if condition.low is None and condition.high is None and not met:
            return "is blank"
        if condition.low is not None:
            low, high = (max(low, condition.low), high) if met else (low, min(high, condition.low))
        if condition.high is not None:
            low, high = (
                (low, min(high, condition.high)) if met else (max(low, condition.high), high)
            )
    if low >= high:
        return "is blank"
    ends = [f"at least {number(low)}"] if low > -np.inf else []
    ends += [f"below {number(high)}"] if high < np.inf else []
    if kind == "boolean" and ends:
        ends = ["yes" if low > 0 else "no"]
    return f"is {' but '.join(ends) or 'not blank'}{', or blank' * blank}"
