"""Who goes on, who wins, and how that is put to the user."""

from collections.abc import Sequence
from typing import Any

from nextbest.auto.results import Result, beats, lead

MARGIN = 1.5  # standard errors by which a challenger must beat the favourite
LONG_MARGIN = 3.0  # on long episodes, where a few of them decide an estimate
MOST_UNSUPPORTED = 0.02  # beyond the favourite's share; more, and a lift is only a model's word
CATCHING_UP = 2.0  # standard errors that a candidate may gain from more rows
FINALISTS = 2


def comparable(heat: Sequence[Result]) -> tuple[Result | None, list[Result]]:
    """The first that has a result, and those that can be set against it, best first."""
    finished = [result for result in heat if result.lifts]
    if not finished:
        return None, []
    first, *others = finished
    others = [each for each in others if each.unsupported <= first.unsupported + MOST_UNSUPPORTED]
    return first, sorted(others, key=lambda each: -sum(each.lifts))


def finalists(heat: Sequence[Result], margin: float) -> list[str]:
    """The favourite and the best of those that more rows might take past it, if there are any."""
    first, others = comparable(heat)
    if first is None:
        return []
    others = [each for each in others if each.lifts != first.lifts]
    close = [each.name for each in others if lead(each, first) > margin - CATCHING_UP]
    return [first.name, *close[:FINALISTS]] if close else []


def winner(heat: Sequence[Result], margin: float) -> str | None:
    first, others = comparable(heat)
    if first is None:
        return None
    return next((each for each in others if beats(each, first, margin)), first).name


def won_outright(results: Sequence[Result], won: str) -> bool:
    """Whether it beat the favourite by more than this log's noise could explain."""
    last = {each.name: each for each in results if each.lifts}
    favourite = last.get(results[0].name) if results else None
    return favourite is None or (won in last and beats(last[won], favourite, LONG_MARGIN))


def standings(results: Sequence[Result], won: str) -> list[dict[str, Any]]:
    """Each candidate's last result, as the report shows it."""
    last = {each.name: each for each in results}
    heats = max((each.heat for each in results), default=0)
    best = last.get(won)

    def outcome(result: Result) -> str:
        if result is best:
            return "chosen"
        if result.fault:
            return result.fault
        if result.unsupported > (best.unsupported if best else 0) + MOST_UNSUPPORTED:
            return f"leaves what the log tried in {result.unsupported:.0%} of rows"
        if result.heat < heats:
            return "out after the first heat"
        behind = best and best.lifts and beats(best, result, MARGIN)
        return "behind" if behind else "too close to tell"

    return [
        {"name": name, **each.figures(), "seconds": round(each.seconds, 2)}
        | {"rows": each.rows, "outcome": outcome(each)}
        for name, each in last.items()
    ]


def as_text(race: Sequence[dict[str, Any]]) -> str:
    def lift(entry: dict[str, Any]) -> str:
        if entry["low"] is None:
            return ""
        return f"{entry['lift']:+.3g} ({entry['low']:+.3g} to {entry['high']:+.3g})"

    rows = [("candidate", "lift on an inner split", "seconds", "")]
    rows += [(e["name"], lift(e), f"{e['seconds']:.1f}", e["outcome"]) for e in race]
    names, lifts = (max(len(row[at]) for row in rows) for at in (0, 1))
    return "\n".join(f"{a:{names}}  {b:{lifts}}  {c:>7}  {d}".rstrip() for a, b, c, d in rows)
