"""A command that is killed at any write is finished by running it again."""

import os
import re
import shutil
import subprocess
import sys
import threading

import pytest

import nextbest
from harness.shop import COLUMNS
from nextbest.policy.export import parse_actions, random_policy, start_run
from tests.writing.conftest import contents

SETTINGS = {"learner": "single", "holdout": 0, "seed": 1, **COLUMNS}
COMMANDS = {  # the folder that each starts from, and what it does there
    "first promote": (None, lambda home, at: nextbest.promote(home / "good", at)),
    "promote": ("flat", lambda home, at: nextbest.promote(home / "good", at, force=True)),
    "rollback": ("live", lambda home, at: nextbest.rollback(at)),
    "train": (None, lambda home, at: nextbest.train(home / "days/a.csv", at, **SETTINGS)),
    "overwrite": (
        "good",
        lambda home, at: nextbest.train(home / "days/a.csv", at, overwrite=True, **SETTINGS),
    ),
    "save": ("flat", lambda home, at: nextbest.load(home / "good").save(at)),
    "init": (
        None,
        lambda home, at: start_run(random_policy(parse_actions("a,b", None)), at, overwrite=False),
    ),
}


def states_before_each_write(work, folder, monkeypatch):
    """Copies of the folder as a kill would leave it, with drafts of a process that has ended."""
    ended = subprocess.Popen([sys.executable, "-S", "-c", ""])
    ended.wait()
    copies, turn = [], threading.Lock()

    def copying(act):
        def write(path, *arguments, **options):
            with turn:
                if str(path).startswith(str(folder) + os.sep) and os.path.lexists(path):
                    copies.append(folder.parent / str(len(copies)) / folder.name)
                    shutil.copytree(folder, copies[-1])
                return act(path, *arguments, **options)

        return write

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        work()
    for draft in (path for copy in copies for path in copy.rglob("*.part")):
        draft.rename(draft.with_name(draft.name.replace(f"-{os.getpid()}.", f"-{ended.pid}.")))
    return copies


def comparable(folder):
    """Without what tells the time."""
    found = contents(folder)
    for name in ("history.json", "metrics.jsonl"):
        found[name] = re.sub(rb'"(time|seconds)": ?[^,]+', b"", found.get(name, b""))
    return {name: name.endswith(".html") or content for name, content in found.items()}


@pytest.mark.parametrize("name", COMMANDS)
def test_running_it_again_gives_the_same_folder(home, tmp_path, monkeypatch, name):
    (start, command), folder = COMMANDS[name], tmp_path / "folder"
    old = start and nextbest.load(shutil.copytree(home / start, folder)).id
    killed = states_before_each_write(lambda: command(home, folder), folder, monkeypatch)
    new = nextbest.load(folder).id
    assert len(killed) >= 3
    for copy in killed:
        if old or (copy / "policy.json").exists():
            policy = nextbest.open_run(copy)
            assert policy.policy.id in (old, new)
            assert policy.evaluation.policy_id in (None, policy.policy.id)
        command(home, copy)
        if name == "train":  # it goes on where it was, and so adds to its metrics
            shutil.copy(folder / "metrics.jsonl", copy)
        assert comparable(copy) == comparable(folder)
        shutil.rmtree(copy)
