"""What benchmarks share: peers in environments of their own, pinned cores, and peak memory."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
import venv
from itertools import chain
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
PEER_HOME = Path(os.environ.get("NEXTBEST_PEERS", ROOT / ".peers"))
RELEASE = "7ef3013"
PEERS = {
    "d3rlpy": ["torch==2.13.0", "d3rlpy==2.8.1"],
    "sb3": ["torch==2.13.0", "stable-baselines3==2.9.*", "sbx-rl==0.28.*"],
    "econml": ["econml", "lightgbm", "polars"],
    "mushroom": ["torch==2.13.0", "mushroom-rl==1.10.*"],
}


def peer(name):
    """The Python of a peer's environment, which is made on first use."""
    home = PEER_HOME / name
    if not (home / ".ready").exists():
        venv.create(home, with_pip=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", *PEERS[name]], check=True)
        (home / ".ready").touch()
    return home / "bin/python"


class Measured(NamedTuple):
    output: str
    seconds: float
    megabytes: float  # peak resident memory

    @property
    def result(self):
        """The JSON on the last line of the output."""
        return json.loads(self.output.splitlines()[-1])


def measure(*arguments, python=sys.executable, cores=None, checkout=None):
    """Run Python with these arguments: on the first few `cores`, and with a `checkout`'s code."""
    path = {"PYTHONPATH": str(checkout / "src")} if checkout else {}
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    started = time.perf_counter()
    child = subprocess.Popen(
        [python, *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | path,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return Measured(output, time.perf_counter() - started, usage.ru_maxrss / 1024)


def print_table(header, rows):
    """As Markdown, ready for the docs."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def release(commit):
    """A checkout of an earlier commit, which is made on first use."""
    home = PEER_HOME / commit
    if not home.exists():
        packed = subprocess.run(
            ["git", "archive", commit], cwd=ROOT, capture_output=True, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
            archive.extractall(home, filter="data")
    return home
