"""Runs that stopped halfway, and a journal. `python -m tests.promises.unfinished NAME` stores them.

Each run is also stored as the same code finished it, which is what a later release must reach.
"""

import json
import shutil
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import nextbest
from tests.promises.runs import SMALL, interrupted, read, store, write_logs

LOGGED = {
    "dqn": ("choices", {"priorities": True}),
    "c51": ("choices", {"atoms": 11}),
    "qr-dqn": ("items", {"quantiles": 4}),
    "reinforce": ("choices", {}),
    "td3": ("amounts", {}),
    "sac": ("amounts", {}),
    "slate-q": ("slates", {}),
}
LIVE = {"dqn": "nextbest/Chain4-v0", "reinforce": "nextbest/Chain4-v0", "sac": "Pendulum-v1"}
STEPS = 600


def write_runs():
    for name, (kind, settings) in LOGGED.items():
        learner = {"name": name, **SMALL, **settings}
        interrupted(partial(nextbest.train, read(kind), name, learner=learner, holdout=0), 500)
        nextbest.train(read(kind), shutil.copytree(name, f"{name}-finished"), resume=True)
        shutil.rmtree(f"{name}-finished/checkpoints")
    for name, env in LIVE.items():
        learner = {"name": name, "hidden": [16]} | ({"priorities": True} if name == "dqn" else {})
        nextbest.online(env, f"live-{name}", learner=learner, steps=STEPS, gamma=0.9)


@contextmanager
def serving(run):
    command = [sys.executable, "-m", "nextbest", "serve", run, "--port", "0", "--explore", "0.5"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
        address = next(line for line in service.stderr if "Listening" in line).split()[-1]

        def post(route, **body):
            with urllib.request.urlopen(address + route, json.dumps(body).encode()) as answer:
                return json.load(answer)

        try:
            yield post
        finally:
            service.terminate()


def write_journal():
    """Twelve episodes of two decisions, which earn their number. The very last is waiting."""
    with serving("dqn-finished") as post:
        for number in range(24):
            features = {"up": number % 3 == 0, "size": number, "city": "Faro", "tags": ["u"]}
            decision = post("/decide", features=features, episode=number // 2)
            if number < 23:
                post("/reward", id=decision["id"], reward=number, terminal=number % 2 == 1)
    Path("dqn-finished/journal.sqlite").rename("journal.sqlite")


if __name__ == "__main__":
    store(sys.argv[1], write_logs, write_runs, write_journal)
