"""What each effect of a finding does to the verdict, and where users see it."""

import polars as pl

import nextbest
from nextbest.errors import Finding
from tests.evaluation.test_verdict import ROLES, shop

SAID = '"x" was weighed. Pass --features to overrule that.'


def judged_with(effect, **more):
    log = nextbest.read_log(pl.DataFrame(shop()), **ROLES)
    log = log.with_findings(Finding("weighed", SAID, "x", effect))
    return log, nextbest.evaluate(log, always="B", **more)


def test_what_was_decided_is_listed_and_is_no_warning(tmp_path):
    log, found = judged_with("decided", report=tmp_path / "report.html")
    listed = [{"kind": "weighed", "column": "x", "message": SAID}]
    assert found.to_dict()["decided"] == log.summary()["decided"] == listed
    assert (found.verdict, found.warnings) == ("better", [])
    assert "was weighed." in (tmp_path / "report.html").read_text()


def test_a_doubt_is_the_reason_for_an_unclear_verdict():
    _, found = judged_with("doubt")
    assert (found.verdict, found.reason, found.lift.low) == ("unclear", SAID, None)


def test_a_remark_changes_nothing():
    _, found = judged_with("remark")
    assert (found.verdict, found.warnings, found.decided) == ("better", [SAID], [])
