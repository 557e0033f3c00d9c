import json
import shutil

import pytest

from nextbest import load
from tests.journeys.guides import follow


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_guide_goes_from_a_database_to_a_retrain(tmp_path):
    printed = follow("running.md", tmp_path)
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
