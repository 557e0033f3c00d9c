"""A run folder while it is being trained: who may write to it, and what a run leaves there.

A checkpoint is one .npz file: arrays by name, and a note in JSON.
"""

import json
import os
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextbest.errors import InputError
from nextbest.files import (
    check_version,
    copy_whole,
    locked,
    replacing,
    strict_json,
    sweep_drafts,
    write_whole,
)
from nextbest.outputs import (
    CHECKPOINTS,
    CONFIG,
    EVALUATION,
    METRICS,
    REPORT,
    REQUEST,
    RUN_FILES,
    UNEDITED,
    check_folder,
    checkpoint_files,
    forget_training,
    is_own,
    remove_own,
    write_own,
)
from nextbest.policy.loading import read_manifest
from nextbest.policy.policy import Policy
from nextbest.spec import to_toml

FORMAT_VERSION = 1

CHECKPOINT_VERSION = 2  # rl/gradient.py migrates the learners' arrays of version 1
NOTE = "note.json"

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Workspace:
    """Where one fit keeps its checkpoint and metrics. Without a folder, it writes nothing."""

    folder: Path | None = None
    name: str = "model"
    started: float = field(default_factory=time.monotonic)
    lines: list[str] = field(default_factory=list)  # the metrics, where there is no folder

    def named(self, name: str) -> "Workspace":
        return replace(self, name=name)

    def checkpoint(self, suffix: str = ".npz") -> Path | None:
        return self.folder and self.folder / CHECKPOINTS / (self.name + suffix)

    def record(self, event: str, **figures: Any) -> None:
        seconds = round(time.monotonic() - self.started, 3)
        line = strict_json({"event": event, "fit": self.name, "seconds": seconds, **figures})
        if self.folder is None:
            self.lines.append(line)
            return
        with (self.folder / METRICS).open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def read(self) -> list[dict[str, Any]]:
        """Every record so far, with those from before a run was resumed."""
        return read_metrics(self.folder) if self.folder else list(map(json.loads, self.lines))


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / METRICS
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # a torn or damaged line costs a report only one point
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "event" in record]


def check_free(folder: Path, resume: bool, overwrite: bool, reads: Iterable[Any] = ()) -> None:
    """Refuse a folder where a run would lose something. `reads` are the command's sources."""
    if resume and overwrite:
        raise InputError("--resume and --overwrite contradict each other. Pass one.")
    check_folder(folder, [*RUN_FILES, *checkpoint_files(folder)], reads)
    held = any((folder / name).exists() for name in RUN_FILES)
    if held and not (resume or overwrite or _is_unfinished(folder)):
        raise _taken(folder)
    if held and resume and not (folder / REQUEST).exists():
        raise InputError(f"{folder} holds no checkpoint to resume. Start again with --overwrite.")


def _taken(folder: Path) -> InputError:
    return InputError(
        f"{folder} already holds a run. Pass --resume to go on with it, --overwrite to replace "
        "it, or name another folder."
    )


def _is_unfinished(folder: Path) -> bool:
    """Learning from a log ends with the report, and learning live with a record of its return."""
    played = any("best_step" in each for each in read_metrics(folder)[-1:])
    return (folder / REQUEST).exists() and not ((folder / REPORT).exists() or played)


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
    """Hold the folder for one run. An old policy stays in place until the new one is saved.

    A run that was stopped goes on by itself if it is asked for again in just the same way.
    """
    check_free(folder, resume, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, wait=False) as free:
        if not free:
            raise InputError(
                f"{folder} is in use by another run. Wait for it, or name another folder."
            )
        asked = json.loads(strict_json(request))
        if not overwrite and (stored := stored_request(folder)):
            if not resume and stored != asked:
                raise _taken(folder)
            _check_same(folder, stored, asked)
            _drop_torn_line(folder / METRICS)
            sweep_drafts(folder / CHECKPOINTS)
        else:
            forget_training(folder)
            write_request(folder, request)
        try:
            yield Workspace(folder)
        except OSError:  # such as a full disk, after which it can go on
            raise
        except Exception:
            if checkpoint_files(folder) == [REQUEST]:
                forget_training(folder)  # nothing was learned, so a corrected command may come
            raise


def write_request(folder: Path, request: Mapping[str, Any]) -> None:
    write_whole(folder / REQUEST, strict_json({"format_version": FORMAT_VERSION, **request}))


def publish(policy: Policy, folder: Path, settings: Mapping[str, Any]) -> None:
    """Save a policy that was just learned, with its settings, and with no verdict yet."""
    remove_own(folder, (REPORT, EVALUATION, CONFIG))
    policy.save(folder)
    write_own(folder, CONFIG, to_toml(settings))


def copy_run(source: Path, policy: Policy, folder: Path) -> None:
    """Copy the run that holds this policy into a free folder, without its checkpoints."""
    if read_manifest(source).id != policy.id:
        raise InputError(f"{source} has changed since this run was opened. Open it again.")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        forget_training(folder)
        remove_own(folder, (REPORT, EVALUATION, CONFIG))
        copy(policy).save(folder)
        for name in (UNEDITED, CONFIG, REQUEST, METRICS, EVALUATION, REPORT):
            if (source / name).exists() and (name in (UNEDITED, CONFIG) or is_own(source / name)):
                copy_whole(source / name, folder / name)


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


def save_checkpoint(path: Path, arrays: Arrays, note: dict[str, Any]) -> None:
    text = json.dumps({"format_version": CHECKPOINT_VERSION, **note})
    stored: dict[str, Any] = arrays | {NOTE: np.array(text)}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **stored)


@contextmanager
def opened_checkpoint(path: Path) -> Iterator[tuple[Arrays, dict[str, Any]]]:
    """A name or a shape that the block does not find counts as damage."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            note = json.loads(stored[NOTE].item())
            check_version(path, note.pop("format_version", None), CHECKPOINT_VERSION)
            arrays = {name: stored[name] for name in stored if name != NOTE}
        yield arrays, note
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged, or belongs to another run ({error}). Start again with --overwrite."
        ) from None
