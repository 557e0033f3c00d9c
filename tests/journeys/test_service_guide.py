import json
import shutil

import pytest

from nextbest import load
from tests.journeys.guides import follow


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_guide_goes_from_a_database_to_a_retrain(tmp_path):
    printed = follow("service.md", tmp_path, "Start from a log")
    events = json.loads((tmp_path / "live/history.json").read_text())["events"]
    assert [each["event"] for each in events] == ["promoted", "promoted", "rolled back"]
    offers = [
        [load(tmp_path / run).decide({"member": m, "age": 40}).action for m in (True, False)]
        for run in ("live", "live/candidate")
    ]
    assert offers[0] == ["email", "call"]
    assert "call" not in offers[1]
    found = json.loads((tmp_path / "live/monitor.json").read_text())
    assert {alert["kind"] for alert in found["alerts"]} == {"reward"}
    assert "better than the control" in printed
    assert "promised" in (tmp_path / "week.html").read_text()


@pytest.mark.skipif(not all(map(shutil.which, ["curl", "jq"])), reason="needs curl and jq")
def test_the_guide_closes_the_loop(tmp_path, command):
    last = json.loads(follow("service.md", tmp_path, "Start with no log").splitlines()[-1])
    assert last["scores"]["call"] > last["scores"]["email"]
    assert last["probability"] == pytest.approx(0.95 if last["action"] == "call" else 0.05)

    assert json.loads((tmp_path / "next/evaluation.json").read_text())["lift"]["value"] > 0
    judged = json.loads(command("evaluate", "fresh", "--run", "next", "--json").stdout)
    assert (judged["verdict"], "own verdict" in judged["reason"]) == ("unclear", True)
    answers = command("predict", "next", "fresh/journal.sqlite", "--keep", "member").stdout
    assert set(answers.splitlines()[1:]) == {"true,email,1.0", "false,call,1.0"}
