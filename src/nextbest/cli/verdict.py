"""A verdict in the terminal."""

from nextbest.cli import terminal
from nextbest.errors import counted
from nextbest.evaluation.estimators import TITLES
from nextbest.evaluation.result import (
    MANY_GROUPS,
    CurvePoint,
    Estimate,
    Evaluation,
    figure,
    percent,
    span,
    worded,
    worded_span,
)

MOST_SHOWN = 5  # rows of the balance table; the JSON has more
HOLDS = {True: "yes", False: "no", None: "too close to tell"}


def show_verdict(evaluation: Evaluation, json: bool = False) -> None:
    decided = [each.message for each in evaluation.decided]
    if json:
        terminal.print_json(evaluation.to_dict())
        terminal.warn(decided, "decided")
        terminal.warn(evaluation.warnings)
        return
    said = f"{evaluation.reason} {evaluation.proviso}".rstrip()
    terminal.out.print(f"Verdict: {evaluation.headline}. {said}")
    if evaluation.next:
        terminal.out.print(f"Next: {evaluation.next}")
    if evaluation.single:
        terminal.out.print(evaluation.single.reason)
    if evaluation.estimator:
        _show_figures(evaluation)
        _show_actions(evaluation)
        _show_limits(evaluation)
        _show_segments(evaluation)
        if needed := evaluation.live_episodes:
            terminal.out.print(
                f"\nA live test, split in half, would need about {needed:,} {evaluation.unit}s."
            )
        _show_balance(evaluation)
    terminal.warn(decided, "decided")
    terminal.warn(warning for warning in evaluation.warnings if warning != evaluation.reason)


def _show_figures(evaluation: Evaluation) -> None:
    """A figure without an interval would be read as a finding, so it is left out."""
    rows = {
        "old rule": evaluation.logged,
        "other run" if evaluation.against_policy else "baseline": evaluation.against,
        "policy": evaluation.policy,
        "lift": evaluation.lift,
    }
    cells = [
        _row(name, found, evaluation.units)
        for name, found in rows.items()
        if found and (found.low is not None or name == "old rule")
    ]
    for name, effect in evaluation.metrics.items():
        sides = {"old rule": effect.logged, "baseline": effect.against, "policy": effect.policy}
        cells += [
            _row(f"{name}: {side}", found, evaluation.units_of(name))
            for side, found in (sides | {"lift": effect.lift}).items()
            if found and (found.low is not None or side == "old rule")
        ]
    terminal.out.print()
    terminal.print_table([f"per {evaluation.unit}", "value", "95% interval"], cells, "lrr")
    terminal.out.print(
        f"\nThat is the {TITLES[evaluation.estimator or '']} estimate, from "
        f"{counted(evaluation.episodes, evaluation.unit)} that count as "
        f"{evaluation.effective_sample_size or 0:,.0f} once weighted."
        + " Lower is better."
        * evaluation.minimize
    )


def _show_actions(evaluation: Evaluation) -> None:
    """The policy's own ranking is shown only beside another."""
    units, control = evaluation.units, evaluation.control
    if any(each.value.low is not None for each in evaluation.actions.values()):
        cells = [
            (
                name,
                _proved(each.value, units)[0],
                *_proved(each.effect, units, "+")[: 2 * (name != control)],
            )
            for name, each in evaluation.actions.items()
        ]
        terminal.out.print()
        terminal.print_table(
            ["if all got", "value", f"over {control}", "95% interval"], cells, "lrrr"
        )
    if set(evaluation.rankings) - {"policy"}:
        first, cells = next(iter(evaluation.rankings)), []
        for name, each in evaluation.rankings.items():
            lead = each.over_policy or each.over.get(first)
            paired = _proved(lead, units, "+") if lead else ()
            cells.append((name, *_proved(each.area, units, "+"), *paired))
        terminal.out.print()
        header = ["ranking", "area", "95% interval", f"over {first}", "95% interval"]
        terminal.print_table(header[: max(map(len, cells))], cells, "lrrrr"[: max(map(len, cells))])
        terminal.out.print(
            "\nThe area is what a ranking gains over a random order, on average."
            + " Lower is better." * evaluation.minimize
        )


def _show_limits(evaluation: Evaluation) -> None:
    if not evaluation.limits:
        return
    cells = []
    for use in evaluation.limits:
        side, bound = ("most", use.at_most) if use.at_least is None else ("least", use.at_least)
        allowed = "" if bound is None else f"at {side} {bound:.4g}"
        policy = figure(use.policy.value, use.policy) * (use.policy.low is not None)
        logged = figure(use.logged.value, use.logged)
        cells.append((use.name, allowed, logged, policy, span(use.policy), HOLDS[use.holds]))
    terminal.out.print()
    header = ["limit", "allowed", "logged", "policy", "95% interval", "holds"]
    terminal.print_table(header, cells, "llrrrl")
    if notes := [use.note for use in evaluation.limits if use.note]:
        terminal.out.print("\n" + "\n".join(notes))
    if points := [point for point in evaluation.curve if point.lift.low is not None]:
        terminal.out.print()
        header = [evaluation.limits[0].name, "lift", "95% interval", "at random"]
        terminal.print_table(header, list(map(_point, points)), "rrrr")


def _point(point: CurvePoint) -> tuple[str, ...]:
    random = figure(point.random.value, point.random, "+") * (point.random.low is not None)
    return (f"{point.spend:.3g}", *_row("lift", point.lift)[1:], random)


def _show_segments(evaluation: Evaluation) -> None:
    for column, segments in evaluation.segments.items():
        cells = []
        for title, each in segments.items():
            share, action = max((own["policy"], name) for name, own in each.actions.items())
            main = f"{action} ({percent(share)})"
            cells.append(
                (title, percent(each.share), *_proved(each.lift, evaluation.units, "+"), main)
            )
        terminal.out.print()
        terminal.print_table(
            [column, "share", "lift", "95% interval", "main action"], cells, "lrrrl"
        )
    if evaluation.segments:
        terminal.out.print(f"\n{MANY_GROUPS}")


def _show_balance(evaluation: Evaluation) -> None:
    if rows := evaluation.balance[:MOST_SHOWN]:
        header = ["column", "moves the odds by", "difference between actions", "once weighted"]
        cells = [(b.column, f"{b.odds:,.2f}", f"{b.before:.2f}", f"{b.after:.2f}") for b in rows]
        terminal.out.print()
        terminal.print_table(header, cells, "lrrr")


def _row(name: str, found: Estimate, units: str | None = None) -> tuple[str, str, str]:
    return name, *_cells(found, units, "+" if name.endswith("lift") else "")


def _cells(found: Estimate, units: str | None, sign: str = "") -> tuple[str, str]:
    return worded(found.value, found, units, sign), worded_span(found, units, sign)


def _proved(found: Estimate, units: str | None, sign: str = "") -> tuple[str, str]:
    return ("", "no interval") if found.low is None else _cells(found, units, sign)
