"""Running a guide that starts a service."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def follow(page, folder, section=None):
    """Its shell blocks as one script, with the service on a free port. Gives what it printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text = (DOCS / "guides" / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    script = "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "printed").open("w") as printed:
        shell = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=folder,
            env=os.environ | {"PORT": str(port), "PATH": path, "NEXTBEST_TOKEN": ""},
            stdout=printed,
            start_new_session=True,
        )
    try:
        assert shell.wait(timeout=600) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)  # the service, if the guide stopped short
    return (folder / "printed").read_text()
