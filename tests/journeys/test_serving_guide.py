import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs" / "serving.md"


@pytest.mark.skipif(not all(map(shutil.which, ["curl", "jq"])), reason="needs curl and jq")
def test_the_guide_closes_the_loop(tmp_path, command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "".join(re.findall(r"```bash\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (tmp_path / "printed").open("w") as printed:
        shell = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=tmp_path,
            env=os.environ | {"PORT": str(port), "PATH": path, "NEXTBEST_TOKEN": ""},
            stdout=printed,
            start_new_session=True,
        )
    try:
        assert shell.wait(timeout=300) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)  # the service, if the guide stopped short
    last = json.loads((tmp_path / "printed").read_text().splitlines()[-1])
    assert last["scores"]["call"] > last["scores"]["email"]
    assert last["probability"] == pytest.approx(0.95 if last["action"] == "call" else 0.05)

    assert json.loads((tmp_path / "next/evaluation.json").read_text())["lift"]["value"] > 0
    judged = json.loads(command("evaluate", "live", "--run", "next", "--json").stdout)
    assert (judged["verdict"], judged["episodes"]) == ("better", 160)
    assert judged["policy"]["value"] == pytest.approx(1, abs=0.25)
    answers = command("predict", "next", "live/journal.sqlite", "--keep", "member").stdout
    assert set(answers.splitlines()[1:]) == {"true,email,1.0", "false,call,1.0"}
