import os
import shutil
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.evaluation.kinds.registry import chosen, served
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Balance, CurvePoint, Estimate, LimitUse
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.verdict import Assessment
from nextbest.report.contents import ReportContents
from nextbest.report.page import plain, write_report
from nextbest.report.sketch import contrast
from tests.serving.runs import by_first_feature, policy_for

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TAG, SCRIPT, COLUMN = "<b>bold</b> &amp;", "</script><img src=x onerror=oops()>", "{{ 7*7 }} <i>"
RACE = [{"name": TAG, "lift": None, "low": None, "high": None, "seconds": 1, "outcome": "failed"}]
RECORDS = [
    {"event": "start", "fit": "model"},
    *({"event": "update", "fit": "model", "updates": n, "loss": 1 / n} for n in (1, 2, 3)),
    {
        "event": "stop",
        "reason": "It settled.",
        "details": {"race": RACE, "weights": {COLUMN: {SCRIPT: 1.25}}, "curves": {"gap": [2, 1]}},
    },
]
# Whatever reaches past the page's column, or past the chart that it belongs to.
CUT_OFF = """() => [...document.querySelectorAll("main :is(p, td, th, dd, b, text)")].filter(e => {
  const own = e.getBoundingClientRect(), frame = e.closest("figure, main").getBoundingClientRect();
  return own.width && (own.left < frame.left - 1 || own.right > frame.right + 1);
}).map(e => e.textContent)"""


def customers(count=2000):
    random = np.random.default_rng(0)
    return pl.DataFrame(
        {
            COLUMN: np.arange(count),
            "noise": random.random(count),
            "day": [date(2025, 3, 1) + timedelta(int(n)) for n in random.integers(28, size=count)],
            "town": random.choice([TAG, "Llanfairpwllgwyngyll" * 4], count),
            "sex": random.choice(["f", "m"], count),
            "note": "unused",
        }
    )


@pytest.fixture(scope="module")
def labels():
    """The log picks at even odds, and earns 1 for SCRIPT in the top half of COLUMN, else for TAG.

    The policy does that but for a twentieth of the rows, which "noise" picks.
    """
    rows, random = customers(), np.random.default_rng(1)
    action, best = random.choice([TAG, SCRIPT], 2000), np.where(rows[COLUMN] >= 1000, SCRIPT, TAG)
    rows = rows.with_columns(a=action, r=(action == best) + random.random(2000), late=pl.lit(1))
    roles = {"time": "day", "protected": "sex", "segments": "town", "metrics": "late"}
    log = nextbest.read_log(rows, action="a", reward="r", propensity=0.5, ignore="note", **roles)

    def scores(graph, state):
        first = graph.op("Sign", graph.columns(state, 0, 1))
        usual = graph.op("Sign", graph.op("Sub", 1.56, graph.columns(state, 1, 2)))
        return graph.op("Mul", graph.op("Mul", first, usual), [[1, -1]])

    return log, policy_for(log, scores)


@pytest.fixture(scope="module")
def reported(labels):
    log, policy = labels
    scores = Scores(Nuisances(log, 0.99), served(policy, log))
    found = nextbest.evaluate(log, policy)
    return found, ReportContents.of(log, "episodes", scores.target, None, Assessment(scores))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=QUIET, chromium_sandbox=os.geteuid() != 0
        )


@contextmanager
def opened(browser, path):
    """Afterwards it is unfolded and checked: wide, on a phone and on paper."""
    faults, requests = [], []
    page = browser.new_page(viewport={"width": 1200, "height": 800}, offline=True)
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.evaluate("document.querySelector('details').open = true")
    for width, media, event in (
        (1200, "screen", "resize"),
        (360, "screen", "resize"),
        (673, "print", "beforeprint"),
    ):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        page.evaluate(f"dispatchEvent(new Event('{event}'))")
        assert page.evaluate(CUT_OFF) == [], (width, media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("figure:not(:has(.main-svg .trace))").count() == 0
    assert page.locator("main img, main i, .ytick tspan[style]").count() == 0
    assert (faults, requests) == ([], [path.as_uri()])
    page.close()


def test_the_contrast_finds_what_changes():
    rows = customers().with_columns(pick=pl.when(pl.col(COLUMN) >= 1500).then(1).otherwise(0))
    rows = rows.with_columns(a=pl.col(COLUMN) % 2, r=pl.col("noise"))
    log = nextbest.read_log(rows, action="a", reward="r", propensity=0.5, categorical="pick")
    found = contrast(Scores(Nuisances(log, 0.99, hidden=["pick"]), chosen("pick", log)))
    assert (found.old, found.new, found.changed) == ([0.5, 0.5], [0.75, 0.25], 0.5)
    assert found.moves == [("1", "0", 0.375), ("0", "1", 0.125)]
    assert (found.other_moves, replace(found, moves=found.moves[:1]).other_moves) == (0, 0.125)


def test_the_sketch_is_the_policy_without_its_exception(reported):
    """The best action gains 0.5 on even odds, and 0.45 if it strays a twentieth of the time."""
    found, about = reported
    sketch = about.sketch
    assert found.lift.value == pytest.approx(0.45, abs=0.03)
    assert sketch.agreement > 0.99
    assert sketch.kept == pytest.approx(1, abs=0.03)
    assert {
        condition.split(" is ")[0] for rule in sketch.rules for condition in rule.conditions
    } == {COLUMN, "noise"}
    # Another row's cell is across a threshold with the chance 2 p (1 - p).
    assert sketch.drivers == pytest.approx({COLUMN: 0.5, "noise": 0.095}, abs=0.06)


def test_the_approver_reads_no_flag_and_users_text_stays_text(browser, reported, tmp_path):
    found, about = reported
    some = Estimate(0.3, 0.25, 0.35)
    found = replace(
        found,
        proviso="This assumes that nothing outside the log bore on the action.",
        warnings=["The episodes are few. Pass --confounders."],
        limits=[LimitUse(SCRIPT, some, some, False, at_most=0.2, note="One more earns 3.")],
        curve=[CurvePoint(0, some, some), CurvePoint(1, some, Estimate())],
        balance=[Balance(TAG, 1.5, 0.3, 0.02)],
        breaks_at=1.7,
    )
    write_report(path := tmp_path / "report.html", found, about, RECORDS)
    with opened(browser, path) as page:
        text, headings = page.inner_text("main"), page.locator("h1, h2").all_inner_texts()
        folded = page.text_content("details")
    assert headings == [
        "The new policy is better than the old rule, if one assumption holds.",
        "Limits",
        "Other outcomes",
        "What each action does",
        "Before you sign",
        "What the verdict assumes",
        "The data",
        "The policy in rules",
        "The columns that drive it",
        "What changes",
        "Who gains most",
        "Results by group",
        "What each budget would gain",
        "For the analyst",
    ]
    assert not any(word in text for word in ("--", "episode", "propensit", "stimator"))
    assert all(words in text for words in (TAG, SCRIPT, COLUMN, "2025-03-01 to 2025-03-28"))
    assert f"Over the log's 28 days\n{round(2000 * found.lift.value):+}" in text
    assert "Protected\nsex\nColumns left out\nnote" in text
    assert all(words in folded for words in ("--confounders", "1.25", "It settled.", "1.70"))


@pytest.mark.parametrize("kind", ["amounts", "items", "slates"])
def test_the_page_holds_together_for_each_kind_of_action(browser, kind, tmp_path):
    rows, random = customers(800).select(COLUMN, "noise"), np.random.default_rng(2)
    items = pl.DataFrame({"a": [TAG, SCRIPT, "c"], "price": [30, 20, 10]})
    shown = np.array([random.permutation(items["a"])[:2] for _ in range(800)])
    if kind == "amounts":
        dose = random.random(800)
        rows = rows.with_columns(a=dose, r=-((dose - rows["noise"]) ** 2))
        log = nextbest.read_log(rows, action="a", reward="r", continuous=True, propensity=1)
        policy, expected = (lambda frame: frame["noise"]), "Reward against amount"
    else:
        rows = rows.with_columns(a=shown[:, 0], r=1.0 * (shown[:, 0] == TAG))
        slates = {"clicked": "took"} if kind == "slates" else {}
        rows = rows.with_columns(a=pl.Series(shown.tolist()), took="a") if slates else rows
        log = nextbest.read_log(rows, action="a", reward="r", action_features=items, **slates)
        policy = by_first_feature(log)
        expected = f"always\t{TAG}" + f", {SCRIPT}" * bool(slates)
    nextbest.evaluate(log, policy, report=(path := tmp_path / "report.html"))
    with opened(browser, path) as page:
        assert expected in page.inner_text("main")


def test_plain_words_leave_the_users_own_alone():
    said = 'An episode of "episode --x. Y" has propensities. Pass --unit. It counts.'
    assert plain(said) == 'A case of "episode --x. Y" has probabilities. It counts.'
    assert plain("By --weight, few.") == "By weight, few."


def test_warnings_about_one_estimator_are_left_to_analysts(tmp_path):
    rows = pl.DataFrame({"a": "A", "r": [0, 1], "p": [1.0, 1 / 3]})
    roles = {"action": "a", "reward": "r", "propensity": "p"}
    found = nextbest.evaluate(rows, always="A", report=tmp_path / "report.html", **roles)
    assert any("not to be trusted: ips" in warning for warning in found.warnings)
    assert (tmp_path / "report.html").read_text().count("not to be trusted: ips") == 1
