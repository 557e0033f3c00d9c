"""A run folder while it is being trained: who may write to it, and what a run leaves there."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nextbest.errors import InputError
from nextbest.files import check_version, strict_json, write_whole
from nextbest.policies.manifest import MANIFEST, MODEL, RULE_FILES
from nextbest.policies.policy import Policy

FORMAT_VERSION = 1
CONFIG, EVALUATION, REPORT = "config.toml", "evaluation.json", "report.html"
METRICS, CHECKPOINTS, REQUEST = "metrics.jsonl", "checkpoints", "checkpoints/request.json"
RUN_FILES = (MANIFEST, MODEL, CONFIG, EVALUATION, REPORT, METRICS, CHECKPOINTS, *RULE_FILES)


@dataclass(frozen=True)
class Workspace:
    """Where one fit keeps its checkpoint and metrics. Without a folder, it keeps nothing."""

    folder: Path | None = None
    name: str = "model"
    started: float = field(default_factory=time.monotonic)

    def named(self, name: str) -> "Workspace":
        return replace(self, name=name)

    def checkpoint(self, suffix: str = ".npz") -> Path | None:
        return self.folder and self.folder / CHECKPOINTS / (self.name + suffix)

    def record(self, event: str, **figures: Any) -> None:
        if self.folder:
            seconds = round(time.monotonic() - self.started, 3)
            line = strict_json({"event": event, "fit": self.name, "seconds": seconds, **figures})
            with (self.folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(line + "\n")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / METRICS
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # a torn or damaged line costs a report only one point
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "event" in record]


def check_free(folder: Path, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise InputError("--resume and --overwrite contradict each other. Pass one.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Name a folder.")
    held = [name for name in RUN_FILES if (folder / name).exists()]
    if held and not (resume or overwrite):
        raise InputError(
            f"{folder} already holds a run ({held[0]}). Pass --resume to go on with it, "
            "--overwrite to replace it, or name another folder."
        )
    if held and resume and not (folder / REQUEST).exists():
        raise InputError(f"{folder} holds no checkpoint to resume. Start again with --overwrite.")


def stored_request(folder: Path) -> dict[str, Any]:
    """What the run in this folder was asked to do, or nothing if there is none."""
    path = folder / REQUEST
    if not path.exists():
        return {}
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged. Start again with --overwrite.") from None
    check_version(path, stored.pop("format_version", None), FORMAT_VERSION)
    return stored


@contextmanager
def claim(
    folder: Path, request: Mapping[str, Any], resume: bool, overwrite: bool
) -> Iterator[Workspace]:
    """Hold the folder for one run. An old policy stays in place until the new one is saved."""
    check_free(folder, resume, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        if resume and (stored := stored_request(folder)):
            _check_same(folder, stored, json.loads(strict_json(request)))
            _drop_torn_line(folder / METRICS)
        else:
            _forget(folder)
            write_whole(
                folder / REQUEST, strict_json({"format_version": FORMAT_VERSION, **request})
            )
        try:
            yield Workspace(folder)
        except OSError:  # such as a full disk, after which --resume goes on
            raise
        except Exception:
            if list((folder / CHECKPOINTS).iterdir()) == [folder / REQUEST]:
                _forget(folder)  # nothing was learned, so a corrected command may use the folder
            raise


def publish(policy: Policy, folder: Path) -> None:
    """What described the policy before goes first, so that no kill leaves it beside this one."""
    for name in (EVALUATION, REPORT, CONFIG):
        (folder / name).unlink(missing_ok=True)
    policy.save(folder)


def _forget(folder: Path) -> None:
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    (folder / METRICS).unlink(missing_ok=True)


def _drop_torn_line(path: Path) -> None:
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def _check_same(folder: Path, stored: Any, asked: Any, name: str = "") -> None:
    if isinstance(stored, dict) and isinstance(asked, dict):
        # A setting that only a later release has is no difference.
        for key in stored:
            _check_same(folder, stored[key], asked.get(key), f"{name} {key}")
    elif stored != asked:
        raise InputError(
            f"{folder} was started with{name} = {stored}, not {asked}, so it cannot be resumed. "
            "Give it the same input and settings, or start again with --overwrite."
        )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":  # folders cannot be locked there
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{folder} is in use by another run. Wait for it, or name another folder."
            ) from None
        yield
    finally:
        os.close(handle)
