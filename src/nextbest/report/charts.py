"""The report's charts, as Plotly figures in plain JSON."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle, pairwise
from typing import Any

import numpy as np

from nextbest.evaluation.kinds.kind import DoseResponse
from nextbest.evaluation.result import RATE, Estimate, Evaluation
from nextbest.report.sketch import RATIO_EDGES, Contrast

Figure = dict[str, Any]
Trace = dict[str, Any]

OLD, NEW, INK = "#9aa5b1", "#2563eb", "#1f2933"
RANKED = NEW, "#d97706", "#0d9488", "#9333ea", "#be123c"
VERDICT_COLOURS = {"better": "#15803d", "worse": "#b91c1c", "unclear": "#b45309"}
LONGEST_LABEL, LONGEST_TITLE = 38, 50


def label(text: str) -> str:
    """Plotly reads tags in a label, so users' text is escaped."""
    short = text if len(text) <= LONGEST_LABEL else text[: LONGEST_LABEL - 1] + "…"
    return escape(short, quote=False)


def _figure(traces: list[dict[str, Any]], height: int, **layout: Any) -> Figure:
    for axis in ("xaxis", "yaxis"):
        layout[axis] = {"automargin": True, "fixedrange": True, **layout.get(axis, {})}
    plain = {
        "height": height,
        "margin": {"l": 10, "r": 40, "t": 10, "b": 30},
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "showlegend": len(traces) > 1,
    }
    return {"data": traces, "layout": plain | layout}


def _rows(names: Sequence[str]) -> dict[str, Any]:
    """An axis that lists names from the top. Positions keep equal and numeric names apart."""
    marks = {"tickvals": list(range(len(names))), "ticktext": [label(n) + " " for n in names]}
    return marks | {"range": [len(names) - 0.5, -0.5], "zeroline": False, "showgrid": False}


def _title(text: str) -> dict[str, Any]:
    return {
        "title": {
            "text": escape(text[:LONGEST_TITLE], quote=False),
            "standoff": 8,
            "font": {"size": 13},
        }
    }


def intervals(
    estimates: Mapping[str, Estimate], colours: Sequence[str], title: str, line: float | None
) -> Figure | None:
    """Points with their intervals, and a dotted line to compare them with."""
    traces, ends = [], [] if line is None else [line]
    for place, (estimate, colour) in enumerate(zip(estimates.values(), colours, strict=True)):
        if estimate.value is None:
            continue
        dot = {"x": [estimate.value], "y": [place], "mode": "markers", "hoverinfo": "x"}
        dot["marker"] = {"color": colour, "size": 12}
        if estimate.low is not None and estimate.high is not None:
            arms = {
                "array": [estimate.high - estimate.value],
                "arrayminus": [estimate.value - estimate.low],
            }
            dot["error_x"] = arms | {"color": colour, "thickness": 3, "width": 6}
        traces.append(dot)
        ends += [end for end in (estimate.low, estimate.value, estimate.high) if end is not None]
    if not traces:
        return None
    room = (max(ends) - min(ends)) / 12 or abs(ends[0]) or 1
    mark = {"type": "line", "x0": line, "x1": line, "yref": "paper", "y0": 0, "y1": 1}
    return _figure(
        traces,
        75 + 34 * len(estimates),
        xaxis=_title(title) | {"range": [min(ends) - room, max(ends) + room], "zeroline": False},
        yaxis=_rows(list(estimates)),
        shapes=[] if line is None else [mark | {"line": {"dash": "dot", "color": INK}}],
        showlegend=False,
    )


def bars(names: Sequence[str], series: Mapping[str, Sequence[float]], title: str) -> Figure:
    """Shares, as one bar a name, or an old and a new one."""
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "x": list(shares),
            "y": list(range(len(names))),
            "marker": {"color": colour},
            "texttemplate": "%{x:.0%}",
            "textposition": "outside",
            "cliponaxis": False,
            "hovertemplate": "%{x:.1%}",
        }
        for (name, shares), colour in zip(series.items(), (OLD, NEW)[-len(series) :], strict=True)
    ]
    height = 90 + (10 + 17 * len(series)) * len(names)
    widest = 1.1 * max(max(shares) for shares in series.values()) or 1
    axis = _title(title) | {"tickformat": ".0%", "range": [0, widest]}
    return _figure(traces, height, xaxis=axis, yaxis=_rows(names))


def overlap(contrast: Contrast) -> Figure:
    edges = RATIO_EDGES[1:]
    spans = [f"{low:g} to {high:g} times" for low, high in pairwise(edges)]
    names = ["not at all", f"under {edges[0]:g} times", *spans, f"{edges[-1]:g} times or more"]
    filled = [index for index, share in enumerate(contrast.ratio_rows) if share]
    series = {"logged decisions": contrast.ratio_rows, "the evidence": contrast.ratio_weight}
    shown = {name: [shares[index] for index in filled] for name, shares in series.items()}
    return bars([names[index] for index in filled], shown, "share")


def band(
    labels: Sequence[str], estimates: Sequence[Estimate], title: str, line: float | None
) -> Figure:
    """Estimates in order, inside their intervals, with a dotted line to compare them with."""
    places = list(range(len(estimates)))
    traces = _within(places, estimates)
    traces[-1] |= {"text": list(labels), "hoverinfo": "text+y"}
    ticks = sorted({0, len(places) // 2, len(places) - 1})
    mark = {"type": "line", "y0": line, "y1": line, "xref": "paper", "x0": 0, "x1": 1}
    return _figure(
        traces,
        260,
        xaxis={"tickvals": ticks, "ticktext": [labels[at] for at in ticks], "zeroline": False},
        yaxis=_title(title) | {"zeroline": False},
        shapes=[] if line is None else [mark | {"line": {"dash": "dot", "color": INK}}],
        showlegend=False,
    )


def curves(steps: Sequence[float], series: Mapping[str, Sequence[Any]], along: str) -> Figure:
    traces = [
        {"x": list(steps), "y": list(values), "name": name, "line": {"color": colour}}
        | {"connectgaps": True}
        for (name, values), colour in zip(series.items(), (NEW, OLD), strict=False)
    ]
    return _figure(traces, 240, xaxis=_title(along), showlegend=True)


def budget_curve(evaluation: Evaluation, title: str) -> Figure | None:
    points = [point for point in evaluation.curve if point.lift.low is not None]
    if len(points) < 2:
        return None
    spends = [point.spend for point in points]
    traces = _within(spends, [point.lift for point in points], "the policy")
    random = {"x": spends, "y": [point.random.value for point in points], "name": "at random"}
    traces.append(random | {"mode": "lines", "line": {"color": OLD}, "connectgaps": True})
    name, bound = (
        (evaluation.limits[0].name, evaluation.limits[0].at_most)
        if evaluation.limits
        else ("spend", None)
    )
    mark = {"type": "line", "x0": bound, "x1": bound, "yref": "paper", "y0": 0, "y1": 1}
    return _figure(
        traces,
        320,
        xaxis=_title(f"{name} per case"),
        yaxis=_title(title),
        shapes=[] if bound is None else [mark | {"line": {"dash": "dot", "color": INK}}],
    )


def rankings(evaluation: Evaluation, title: str) -> Figure | None:
    """Each ranking's Qini curve, and the line of a random order."""
    known = {n: x.curve for n, x in evaluation.rankings.items() if x.area.low is not None}
    traces, nobody = [], Estimate(0.0, 0.0, 0.0)
    for (name, curve), colour in zip(known.items(), cycle(RANKED), strict=False):
        shares, gains = [0, *(x.share for x in curve)], [nobody, *(x.gain for x in curve)]
        traces += _within(shares, gains, label(name), colour)
    if not traces:
        return None
    random = {"x": [0, 1], "y": [0, gains[-1].value], "name": "at random", "mode": "lines"}
    traces.append(random | {"line": {"dash": "dot", "color": INK}})
    along = _title("share of cases treated") | {"tickformat": ".0%"}
    return _figure(traces, 360, xaxis=along, yaxis=_title(title) | rate_ticks(evaluation))


def deciles(evaluation: Evaluation, title: str) -> Figure:
    traces = []
    for (name, each), colour in zip(evaluation.rankings.items(), cycle(RANKED), strict=False):
        low, value, high = (
            np.array([getattr(x, end) or 0 for x in each.deciles])
            for end in ("low", "value", "high")
        )
        arms = {"array": (high - value).tolist(), "arrayminus": (value - low).tolist()}
        bars = {"type": "bar", "x": list(range(1, len(value) + 1)), "y": value.tolist()}
        bars |= {"name": label(name), "marker": {"color": colour}}
        traces.append(bars | {"error_y": arms | {"color": INK, "thickness": 1, "width": 2}})
    along = _title("tenth of the cases, from the highest score") | {"dtick": 1}
    return _figure(traces, 280, xaxis=along, yaxis=_title(title) | rate_ticks(evaluation))


def rate_ticks(evaluation: Evaluation) -> dict[str, str]:
    """An axis of the reward shows a rate in percent."""
    return {"tickformat": ".2~%"} if evaluation.units == RATE else {}


def dose_response(response: DoseResponse, reward: str) -> tuple[Figure | None, Figure]:
    """The reward at each amount, and how often the old rule and the policy go there."""
    known = [at for at, each in enumerate(response.rewards) if each.low is not None]
    rewards = _within(
        [response.amounts[at] for at in known], [response.rewards[at] for at in known]
    )
    shares = [
        {
            "type": "bar",
            "x": response.amounts,
            "y": heights,
            "name": name,
            "marker": {"color": colour},
        }
        for name, heights, colour in (
            ("the old rule", response.old, OLD),
            ("the new policy", response.new, NEW),
        )
    ]
    along, share = _title(response.name), _title("share of decisions") | {"tickformat": ".0%"}
    drawn = _figure(rewards, 280, xaxis=along, yaxis=_title(reward), showlegend=False)
    return drawn if known else None, _figure(shares, 280, xaxis=along, yaxis=share)


def _within(
    along: Sequence[float], estimates: Sequence[Estimate], name: str = "", colour: str = NEW
) -> list[Trace]:
    """A line inside the band of its intervals."""
    edge: Trace = {"x": list(along), "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
    edge["showlegend"], pale = False, "rgba({}, {}, {}, 0.15)".format(*bytes.fromhex(colour[1:]))
    middle = {"x": list(along), "y": [each.value for each in estimates], "name": name}
    return [
        edge | {"y": [each.low for each in estimates]},
        edge | {"y": [each.high for each in estimates], "fill": "tonexty", "fillcolor": pale},
        middle | {"mode": "lines+markers", "line": {"color": colour}},
    ]
