import json
import shutil

import pytest

from tests.journeys.guides import follow


@pytest.mark.skipif(not all(map(shutil.which, ["curl", "jq"])), reason="needs curl and jq")
def test_the_guide_closes_the_loop(tmp_path, command):
    last = json.loads(follow("serving.md", tmp_path).splitlines()[-1])
    assert last["scores"]["call"] > last["scores"]["email"]
    assert last["probability"] == pytest.approx(0.95 if last["action"] == "call" else 0.05)

    assert json.loads((tmp_path / "next/evaluation.json").read_text())["lift"]["value"] > 0
    judged = json.loads(command("evaluate", "live", "--run", "next", "--json").stdout)
    assert (judged["verdict"], "own verdict" in judged["reason"]) == ("unclear", True)
    answers = command("predict", "next", "live/journal.sqlite", "--keep", "member").stdout
    assert set(answers.splitlines()[1:]) == {"true,email,1.0", "false,call,1.0"}
