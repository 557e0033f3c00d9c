"""A live folder: the run in service, every run that served before it, and when each did.

The switch is the rename of policy.json. Until policy.onnx follows, `load` finds the model among the
kept runs, so a reader or a kill meets the old policy or the new, and never a mixture.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from nextbest.errors import InputError
from nextbest.files import PathLike, check_version, locked, write_whole
from nextbest.journal.format import FILE_NAME
from nextbest.policies.manifest import KEPT, MANIFEST, MODEL
from nextbest.runs.folder import CHECKPOINTS, EVALUATION, REPORT, REQUEST, RUN_FILES
from nextbest.runs.learned import LEARNED_FILE, read_learned
from nextbest.runs.loading import load, read_manifest

FORMAT_VERSION = 1
HISTORY, MONITOR = "history.json", "monitor.json"
CANDIDATE = "candidate"  # the run folder of the last retrain
BESIDE = tuple({*RUN_FILES, LEARNED_FILE} - {MANIFEST, MODEL, CHECKPOINTS})  # a run's other files


def _now() -> datetime:
    return datetime.now(UTC)


class Event(BaseModel):
    """`found` is a policy that came into the folder by other means, such as `init` or `cp`."""

    time: datetime = Field(default_factory=_now)
    event: Literal["found", "promoted", "refused", "rolled back"]
    policy: str
    previous: str | None = None  # the policy that was in service
    reason: str = ""
    verdict: str | None = None
    lift: dict[str, float | None] | None = None
    episodes: int = 0  # that judged it
    report: str | None = None  # from the live folder
    since: float | None = None  # a retrain learned only from episodes after this change
    trial: bool | None = None  # whether a retrain put the run that it refused on trial


class LiveHistory(BaseModel):
    format_version: int = FORMAT_VERSION
    events: list[Event] = []
    pending: Event | None = None  # a switch that has begun; it happened if its policy is in service


@dataclass(frozen=True)
class LiveFolder:
    path: Path

    @property
    def serving(self) -> str | None:
        """The id of the policy in service."""
        return read_manifest(self.path).id if (self.path / MANIFEST).exists() else None

    def kept(self, policy: str) -> Path:
        return self.path / KEPT / policy

    def run_of(self, policy: str) -> Path:
        """Where the files of the policy in service are."""
        return kept if (kept := self.kept(policy)).is_dir() else self.path

    def journal(self, elsewhere: PathLike | None = None) -> Path:
        if elsewhere is None:
            return self.path / FILE_NAME
        if not (path := Path(elsewhere).expanduser()).is_file():
            raise InputError(
                f"--journal {elsewhere} is not a file. Name the one that serve writes."
            )
        return path

    def verdict_of(self, policy: str) -> dict[str, Any]:
        return stored_verdict(self.run_of(policy))

    def since(self, policy: str) -> float:
        """The time of the last change in the world that this policy was retrained for, or 0."""
        its = (each for each in self.events() if (each.policy, each.event) == (policy, "promoted"))
        return max((each.since or 0 for each in its), default=0)

    def events(self) -> list[Event]:
        history = self._history()
        done = history.pending and history.pending.policy == self.serving
        return [*history.events, *([history.pending] if done and history.pending else [])]

    def trials(self) -> list[Event]:
        """Of the candidates that have been on trial without a break. The last one is on it now."""
        found: list[Event] = []
        for each in self.events():
            if each.event != "refused" or each.trial is False:
                found = []
            elif each.trial:
                found.append(each)
        return found if found and found[-1].previous == self.serving else []

    def lineage(self) -> list[str]:
        """The policies that a rollback can go back through, with the one in service last."""
        policies: list[str] = []
        for each in self.events():
            if each.event == "rolled back":
                policies.pop()
            elif each.event != "refused":
                policies.append(each.policy)
        return policies

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the folder, with its history true: every change goes inside this."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            if self._history().pending:  # a switch was killed
                if serving := self.serving:
                    self._show(serving)
                self._save(self.events())
            if (serving := self.serving) and self.lineage()[-1:] != [serving]:
                self.keep(self.path, serving)
                self.record(Event(event="found", policy=serving, report=self.report_of(serving)))
            yield

    def report_of(self, policy: str, name: str = REPORT) -> str | None:
        return f"{KEPT}/{policy}/{name}" if (self.kept(policy) / name).exists() else None

    def keep(self, run: Path, policy: str) -> None:
        """Copy a run in, whole or not at all. Its checkpoints stay behind."""
        if self.kept(policy).is_dir():
            return
        draft = self.kept(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        for name in (MANIFEST, MODEL, *((*BESIDE, REQUEST) if _is_whole(run) else ())):
            if (run / name).exists():
                _copy(run / name, draft / name)
        if load(draft).id != policy:
            raise InputError(f"{run} changed while it was being read. Try again.")
        draft.rename(self.kept(policy))

    def record(self, event: Event) -> None:
        self._save([*self.events(), event])

    def switch(self, event: Event) -> None:
        """Put a kept policy in service."""
        load(self.kept(event.policy))  # a damaged one is refused before anything changes
        events = self.events()
        self._save(events, pending=event)
        for name in BESIDE:  # no policy may stand beside another's verdict
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.path / CHECKPOINTS, ignore_errors=True)
        self._show(event.policy)
        self._save([*events, event])

    def _show(self, policy: str) -> None:
        for name in (MANIFEST, MODEL, *BESIDE):
            if (kept := self.kept(policy) / name).exists():
                _copy(kept, self.path / name)

    def _history(self) -> LiveHistory:
        if not (path := self.path / HISTORY).exists():
            return LiveHistory()
        try:
            history = LiveHistory.model_validate_json(path.read_bytes())
        except ValidationError:
            raise InputError(
                f"{path} is damaged. Restore it from a copy, or move it away to start a new one."
            ) from None
        check_version(path, history.format_version, FORMAT_VERSION)
        return history

    def _save(self, events: list[Event], pending: Event | None = None) -> None:
        history = LiveHistory(events=events, pending=pending)
        write_whole(
            self.path / HISTORY, history.model_dump_json(indent=1, exclude_none=True) + "\n"
        )


def stored_verdict(run: Path) -> dict[str, Any]:
    """The run's evaluation, or nothing if it has none of its own."""
    if not ((path := run / EVALUATION).exists() and _is_whole(run)):
        return {}
    try:
        stored = dict(json.loads(path.read_bytes()))
        return stored | {name: stored[name] for name in ("verdict", "lift", "episodes", "reason")}
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged. Restore it from a copy, or train again.") from None


def _is_whole(run: Path) -> bool:
    """False where another policy was copied in, so that the other files are not about it."""
    learned = read_learned(run)
    return learned is None or learned.model_sha256 == read_manifest(run).model_sha256


def _copy(source: Path, target: Path) -> None:
    """With its time, which says when the run was trained."""
    times = source.stat()
    write_whole(target, source.read_bytes())
    os.utime(target, ns=(times.st_atime_ns, times.st_mtime_ns))
