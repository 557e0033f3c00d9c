"""A live folder: the run in service, every run that served before it, and when each did.

The switch is the rename of policy.json. Until policy.onnx follows, `load` finds the model among the
kept runs, so a reader or a kill meets the old policy or the new, and never a mixture.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from nextbest.errors import InputError
from nextbest.files import PathLike, check_version, copy_whole, locked, write_whole
from nextbest.journal.format import FILE_NAME
from nextbest.outputs import (
    CONFIG,
    EVALUATION,
    HISTORY,
    KEPT,
    LEARNED,
    MANIFEST,
    METRICS,
    MODEL,
    REPORT,
    REQUEST,
    RULE_FILES,
    RULES_SQL,
    RULES_TEXT,
    UNEDITED,
    check_folder,
    forget_training,
    is_own,
    remove_own,
    write_own,
)
from nextbest.policy.loading import is_whole, load, read_manifest, stored_verdict

FORMAT_VERSION = 1
ADOPTED = b"\n# config.toml was edited after this, and is no longer nextbest's to replace.\n"
BESIDE = (EVALUATION, REPORT, LEARNED, METRICS)  # what else describes a run's policy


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
    costs: dict[str, float | str] | None = None  # those that it was judged on, if it has others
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

    def known_change(self) -> float:
        """The time of the last change in the world that any run was judged by, or 0."""
        return max((each.since or 0 for each in self.events()), default=0)

    def events(self) -> list[Event]:
        return [*self._history().events, *filter(None, [self.unfinished()])]

    def trials(self) -> list[Event]:
        """The events that put candidates on trial since the last break. The last is on it now."""
        found: list[Event] = []
        for each in self.events():
            if each.event != "refused" or each.trial is False:
                found = []
            elif each.trial:
                found.append(each)
        return found if found and found[-1].previous == self.serving else []

    def lineage(self) -> list[Event]:
        """How each policy that a rollback can go back through came, with the live one last."""
        arrivals: list[Event] = []
        for each in self.events():
            if each.event == "rolled back":
                arrivals.pop()
            elif each.event != "refused":
                arrivals.append(each)
        return arrivals

    def check(self, reads: Iterable[Any] = ()) -> None:
        """Refuse a folder where a switch would lose something. An edited config.toml may stay."""
        config = [] if is_own(self.path / MANIFEST) and self.is_edited else [CONFIG]
        check_folder(self.path, [MANIFEST, MODEL, HISTORY, *BESIDE, *config], reads)
        if (self.path / KEPT).is_file():
            raise InputError(f"{self.path / KEPT} is in the way of a folder. Move it away.")

    def unfinished(self) -> Event | None:
        """A switch that took effect, but was stopped before all its files were in place."""
        pending = self._history().pending
        return pending if pending and pending.policy == self.serving else None

    @contextmanager
    def changing(self) -> Iterator[Event | None]:
        """Hold the folder, with its history true: every change goes inside this.

        It gives the switch that it had to finish first, if any.
        """
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            finished, serving = self.unfinished(), self.serving
            if self._history().pending:
                if serving:
                    self._show(serving)
                self._save(self.events())
            before = next((each.policy for each in reversed(self.lineage())), None)
            if serving and serving != before:
                self.keep(self.path, serving, before)
                self.record(Event(event="found", policy=serving, report=self.report_of(serving)))
            if self.is_edited and not (before_edit := self.unedited()).endswith(ADOPTED):
                # Undoing the edit under a later policy is then an edit too.
                write_whole(self.path / UNEDITED, before_edit + ADOPTED)
            yield finished

    def report_of(self, policy: str, name: str = REPORT) -> str | None:
        return f"{KEPT}/{policy}/{name}" if (self.kept(policy) / name).exists() else None

    def keep(self, run: Path, policy: str, before: str | None = None) -> None:
        """Copy a run in, whole or not at all. Its checkpoints stay behind.

        If it has the model of the kept policy `before`, as after `catalogue`, it was trained alike.
        """
        if self.kept(policy).is_dir():
            return
        draft = self.kept(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        names = [MANIFEST, MODEL]
        if is_whole(run):
            names += [LEARNED, METRICS, *RULE_FILES]
            names += [EVALUATION, REPORT] * bool(stored_verdict(run))
            _copy_settings(self._trained_as(run, before), draft)
        for name in names:
            if is_own(run / name):
                copy_whole(run / name, draft / name)
        if load(draft).id != policy:
            raise InputError(f"{run} changed while it was being read. Try again.")
        draft.rename(self.kept(policy))

    def _trained_as(self, run: Path, before: str | None) -> Path:
        if before is None or not (kept := self.kept(before)).is_dir() or (run / REQUEST).exists():
            return run
        return kept if read_manifest(kept).model_sha256 == read_manifest(run).model_sha256 else run

    def record(self, event: Event) -> None:
        self._save([*self.events(), event])

    def switch(self, event: Event) -> None:
        """Put a kept policy in service."""
        kept = self.kept(event.policy)
        if not kept.is_dir():
            raise InputError(
                f"{kept} has been removed, so that policy cannot return. Put another in service "
                "with nextbest promote."
            )
        load(kept)  # a damaged one is refused before anything changes
        check_folder(self.path, [name for name in RULE_FILES if (kept / name).exists()])
        events = self.events()
        self._save(events, pending=event)
        self._show(event.policy)
        self._save([*events, event])

    def _show(self, policy: str) -> None:
        """What describes the policy before goes first, so that it never stands beside this one."""
        kept = self.kept(policy)
        remove_own(self.path, [*BESIDE, *reversed(RULE_FILES), CONFIG])
        forget_training(self.path)
        for name in (MANIFEST, MODEL, *BESIDE, RULES_TEXT):
            if (kept / name).exists():
                copy_whole(kept / name, self.path / name)
        for name in (RULES_SQL, CONFIG):
            if (kept / name).exists() and not (self.path / name).exists():  # an edited one stays
                write_own(self.path, name, (kept / name).read_bytes())

    def unedited(self) -> bytes:
        """config.toml as nextbest wrote it. Before version 0.2, only the kept run had that."""
        copies = self.path / UNEDITED, self.kept(str(self.serving)) / CONFIG
        return next((each.read_bytes() for each in copies if each.exists()), b"")

    @property
    def is_edited(self) -> bool:
        return (self.path / CONFIG).exists() and not is_own(self.path / CONFIG)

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


def _copy_settings(run: Path, target: Path) -> None:
    """What a run was asked, and its config.toml without a user's edits, where those can be told."""
    if is_own(run / REQUEST):
        copy_whole(run / REQUEST, target / REQUEST)
    config = run / UNEDITED if (run / UNEDITED).exists() else run / CONFIG
    if config.exists() and (is_own(run / REQUEST) or is_own(run / LEARNED)):
        copy_whole(config, target / CONFIG)
