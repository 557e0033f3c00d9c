import os
import shutil

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.targets.kinds import chosen
from nextbest.report.page import Names, write_report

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


@pytest.fixture(scope="module")
def judge():
    """The log picks at even odds. The policy picks SCRIPT in the top quarter of one column."""
    random = np.random.default_rng(0)
    x, action = np.arange(2000), random.choice([TAG, SCRIPT], 2000)
    pick = np.where(x >= 1500, SCRIPT, TAG)
    rows = {COLUMN: x, "noise": random.random(2000), "a": action, "pick": pick}
    rows = pl.DataFrame(rows | {"r": (action == pick) + random.random(2000)})
    log = nextbest.read_log(rows, action="a", reward="r", propensity=0.5)
    return Judge(log, 0.99, hidden=["pick"])


def test_the_contrast_finds_what_changes_and_the_column_behind_it(judge):
    found = judge.contrast(chosen("pick", judge.log))
    assert dict(zip(found.bars, found.new, strict=True)) == {SCRIPT: 0.25, TAG: 0.75}
    assert found.changed == pytest.approx(0.5, abs=0.04)
    assert found.moves[0] == (SCRIPT, TAG, pytest.approx(0.375, abs=0.04))
    assert [driver.column for driver in found.drivers] == [COLUMN]
    top = found.drivers[0].segments[-1]
    assert (top.name, top.share) == ("above 1,499", 0.25)
    assert top.shifts[found.bars.index(SCRIPT)] == pytest.approx(0.5, abs=0.07)


def test_the_page_draws_offline_and_keeps_text_as_text(judge, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    path, names = tmp_path / "report.html", Names(SCRIPT, "episodes", TAG)
    write_report(
        path,
        judge.evaluate(chosen("pick", judge.log)),
        names,
        judge.contrast(chosen("pick", judge.log)),
        RECORDS,
    )
    faults, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=QUIET, chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_page(viewport={"width": 420, "height": 800}, offline=True)
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        text, headings = page.inner_text("main"), page.locator("h1, h2").all_inner_texts()
        ticks = page.locator(".ytick").all_text_contents()
        drawn = page.locator("figure:has(.main-svg .trace)").count()
        injected = page.locator("main img, main i, .ytick tspan[style]").count()
        width = page.evaluate("document.documentElement.scrollWidth")
        browser.close()
    assert (faults, requests, injected, width) == ([], [path.as_uri()], 0, 420)
    assert headings[0] == "The new policy is better than the old rule."
    assert headings[-3:] == ["How it was learned", "Warnings", "What the verdict assumes"]
    assert drawn == 7  # lift, actions, drivers, estimators, overlap and two curves
    assert {TAG, SCRIPT, COLUMN} <= {tick.strip() for tick in ticks}
    assert all(words in text for words in (TAG, SCRIPT, COLUMN, "1.25", "It settled.", "failed"))
