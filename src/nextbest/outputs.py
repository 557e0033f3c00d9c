"""The one rule for writing: nextbest replaces or removes only what it wrote.

Every command and function that writes asks `check_file` or `check_folder` before it does any work.
A file is recognised by how it begins, so no list of files has to survive a copy or a kill.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from nextbest.errors import InputError, listing
from nextbest.files import PathLike, sweep_drafts, write_whole
from nextbest.journal.sqlite import SIDE_FILES, is_database, is_side_file

MANIFEST, MODEL = "policy.json", "policy.onnx"
EVALUATION, REPORT, LEARNED = "evaluation.json", "report.html", "learned.json"
RULE_FILES = RULES_TEXT, RULES_SQL = "rules.txt", "rules.sql"
CONFIG = "config.toml"
# Users edit these files, so each has a hidden copy of what nextbest wrote.
COPIES = {CONFIG: ".config.toml", RULES_SQL: ".rules.sql"}
UNEDITED = COPIES[CONFIG]
METRICS, CHECKPOINTS, REQUEST = "metrics.jsonl", "checkpoints", "checkpoints/request.json"
RUN_FILES = (MANIFEST, MODEL, CONFIG, EVALUATION, REPORT, LEARNED, METRICS, REQUEST)

# What a live folder adds to a run folder.
HISTORY, MONITOR = "history.json", "monitor.json"
KEPT = "policies"  # a run folder for each policy that was served, by id
CANDIDATE = "candidate"  # the run folder of the last retrain
JOURNAL_FILES = "journal.sqlite*"

HEAD_BYTES = 4096
_VERSIONED = rb'\{\s*"format_version": ?\d+,\s*'
_CHECKPOINT = re.compile(r"request\.json|race\.json|model(-\d+)?\.npz")
_BEGINNINGS = {
    MANIFEST: _VERSIONED + rb'"learner"',
    MODEL: rb"\x08.\x12\x08nextbest",  # ONNX's version, and then its producer
    EVALUATION: rb'\{\s*"verdict": "\w+",\s*"logged"',
    REPORT: rb"\s*<!doctype html>.*?<title>[^<]* \xc2\xb7 nextbest</title>",
    LEARNED: _VERSIONED + rb'"model_sha256"',
    RULES_TEXT: rb"(  IF|ALWAYS) .*?% of decisions\)\n",
    RULES_SQL: rb"(\(SELECT )?CASE\n  WHEN |\(SELECT .*? AS open_actions\)|('[^\n]*'|[\w.-]+)\n\Z",
    METRICS: rb'\{"event": "\w+", "fit"',
    HISTORY: _VERSIONED + rb'"events"',
    MONITOR: rb'\{"policy": "\w+", "time"',
    "request.json": _VERSIONED + rb'"settings"',
    "race.json": _VERSIONED + rb'"results"',
}


def begins_as(name: str, path: Path) -> bool:
    """Whether a file begins as the file of this name does in a run folder."""
    with path.open("rb") as file:
        return bool(re.match(_BEGINNINGS[name], file.read(HEAD_BYTES), re.DOTALL))


def is_own(path: Path) -> bool:
    """Whether this file of a run folder or a live folder is there, and nextbest wrote it."""
    if not path.is_file():
        return False
    if not path.stat().st_size:  # an empty file has nothing to lose
        return True
    if path.name in COPIES and (copy := path.with_name(COPIES[path.name])).exists():
        return copy.read_bytes() == path.read_bytes()
    # A folder from before version 0.2 has no such copies.
    if path.name == CONFIG:
        return _is_as_requested(path)
    if path.name == RULES_SQL and not is_own(path.with_name(RULES_TEXT)):
        return False
    if path.suffix == ".npz":
        return is_own(path.parent.parent / REQUEST)
    return begins_as(path.name, path)


def _is_as_requested(config: Path) -> bool:
    """Whether a config is that of a kept run, or says just what its own run was asked."""
    folder, content = config.parent, config.read_bytes()
    if not is_own(folder / REQUEST):
        return any(kept.read_bytes() == content for kept in folder.glob(f"{KEPT}/*/{CONFIG}"))
    with suppress(ValueError, KeyError):
        stated = tomllib.loads(content.decode())
        asked = json.loads((folder / REQUEST).read_bytes())["settings"]
        # Training fills in the sampler, and the learner if that was `auto`.
        settled = {"sampler", *["learner"] * (asked["learner"]["name"] == "auto")}
        same = all(stated.get(k) == _stated(asked.get(k)) for k in {*stated, *asked} - settled)
        return same and not re.search(rb"(^|\s)# ", content)
    return False


def _stated(value: Any) -> Any:
    """As TOML holds it, which has no null."""
    if not isinstance(value, dict):
        return value
    return {key: _stated(each) for key, each in value.items() if each is not None}


def checkpoint_files(folder: Path) -> list[str]:
    """The files in a run folder that have a checkpoint's name. The request comes last."""
    names = (each.name for each in (folder / CHECKPOINTS).glob("*"))
    found = (f"{CHECKPOINTS}/{name}" for name in names if _CHECKPOINT.fullmatch(name))
    return sorted(found, key=REQUEST.__eq__)


def remove_own(folder: Path, names: Iterable[str]) -> None:
    """Remove those of these files that nextbest wrote, in this order, and leave the others."""
    for name in names:
        if is_own(folder / name):
            (folder / name).unlink()
        if name in COPIES and not (folder / name).exists():
            (folder / COPIES[name]).unlink(missing_ok=True)


def forget_training(folder: Path) -> None:
    """Remove a run's checkpoints and metrics."""
    remove_own(folder, [METRICS, *checkpoint_files(folder)])
    sweep_drafts(folder / CHECKPOINTS)
    with suppress(OSError):  # it stays if it holds a user's files
        (folder / CHECKPOINTS).rmdir()


def write_own(folder: Path, name: str, content: bytes | str) -> None:
    """Write one of a run's files. In this order, no kill leaves one that looks edited."""
    if name in COPIES:
        remove_own(folder, [name])
        write_whole(folder / COPIES[name], content)
    write_whole(folder / name, content)


def check_folder(folder: Path, names: Iterable[str], reads: Iterable[Any] = ()) -> None:
    """Refuse to write the files `names` into a run folder, unless nothing would be lost.

    `reads` are the sources of the command. Those that are not paths are passed over.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder.")
    if owner := _owner(folder.resolve(), but=CANDIDATE):
        raise InputError(f"{folder} is among the files of {owner}. Name another folder.")
    names, reads = list(names), list(reads)
    for name in names:
        _check_unread(folder / name, reads, "folder")
    if REQUEST in names and (folder / CHECKPOINTS).is_file():
        names.append(CHECKPOINTS)
    held = [name for name in dict.fromkeys(names) if os.path.lexists(folder / name)]
    if foreign := [name for name in held if name == CHECKPOINTS or not is_own(folder / name)]:
        raise InputError(
            f"{folder} holds {listing(foreign)}, which nextbest did not write as it is now, and "
            "would have to replace. Move that away, or name another folder."
        )


def check_file(
    path: PathLike, is_earlier: Callable[[Path], bool], reads: Iterable[Any] = ()
) -> Path:
    """Refuse to write this file unless nothing would be lost, and give its path.

    `is_earlier` says whether a file that is already there is an earlier output of the same kind.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    _check_unread(path, reads, "file")
    if owner := _owner(path.resolve()):
        raise InputError(f"{path} is among the files of {owner}. Name another file.")
    if path.exists() and not _may_go(path, is_earlier):
        raise InputError(
            f"{path} is there already, and is not an earlier output of this kind, so it would be "
            "lost. Move it away, or name another file."
        )
    return path


def _may_go(path: Path, is_earlier: Callable[[Path], bool]) -> bool:
    # Opening a database's file would drop the locks that this process holds on it.
    if not path.is_file() or is_database(path) or is_side_file(path):
        return False
    return not path.stat().st_size or is_earlier(path)


def check_report(path: PathLike, reads: Iterable[Any] = ()) -> Path:
    return check_file(path, lambda page: begins_as(REPORT, page), reads)


def _owner(path: Path, but: str = "") -> str | None:
    """The run or journal that keeps this place for its own files."""
    reserved = {
        *RUN_FILES,
        *RULE_FILES,
        *COPIES.values(),
        CHECKPOINTS,
        HISTORY,
        MONITOR,
        KEPT,
        CANDIDATE,
    }
    for place in (path, *path.parents):
        name, folder = place.name, place.parent
        its = name in reserved - {but} or fnmatchcase(name, JOURNAL_FILES)
        if its and (is_own(folder / MANIFEST) or is_own(folder / REQUEST)):
            return f"the run in {folder}"
        journal = folder / f"{name.removesuffix('-archive')}.sqlite"
        if name.endswith("-archive") and journal.exists():
            return f"the journal {journal}"
    return None


def _check_unread(path: Path, reads: Iterable[Any], noun: str) -> None:
    for source in reads:
        if isinstance(source, list | tuple):
            _check_unread(path, source, noun)
        elif isinstance(source, str | os.PathLike) and _takes_in(Path(source), path.resolve()):
            raise InputError(
                f"{path} would be written, but this command reads it, as {source}. "
                f"Name another {noun}."
            )


def _takes_in(source: Path, path: Path) -> bool:
    """Whether reading a file, folder or glob takes in this path, or would once it is written."""
    source = Path(os.path.realpath(os.path.expanduser(source)))  # noqa: PTH111 (it never raises)
    if os.path.isfile(source):  # noqa: PTH113 (likewise)
        sides = (f"{source}{suffix}" for suffix in ("", *SIDE_FILES))
        return str(path) in sides or (path.exists() and path.samefile(source))
    if os.path.isdir(source):  # noqa: PTH112 (likewise)
        if not path.is_relative_to(source) or any(source.glob(JOURNAL_FILES)):
            return False  # a live folder stands for its journal alone
        hidden = any(part.startswith(".") for part in path.relative_to(source).parts)
        return not hidden and path.suffix != ".html"
    if "**" in source.parts:
        return fnmatchcase(str(path), str(source).replace("**" + os.sep, "*"))
    return path.match(str(source))
