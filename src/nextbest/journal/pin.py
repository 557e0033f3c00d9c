"""Keeping hold of a journal that is renamed, moved or deleted while it is written.

SQLite keeps the latest commits in a side file, which goes by the journal's name and so stays
behind. A second name for the journal, a hard link beside the side file, lets the two be put
together again, even by the next service after a kill.
"""

import os
import sqlite3
import time
from contextlib import closing, suppress
from glob import escape
from pathlib import Path
from secrets import token_hex

from nextbest.files import locked
from nextbest.journal.format import PATIENCE
from nextbest.journal.sqlite import TakingTurns, close_to_others, connect, create_private
from nextbest.progress import note

CHECKPOINT_SECONDS = 30  # a service changes the journal no later than this after its side file


class Pin:
    """The file that was at `path` when the service opened it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Closing an O_PATH handle drops none of SQLite's locks. Any other is closed last of all.
        self._handle = os.open(path, getattr(os, "O_PATH", os.O_RDONLY))
        self._file = os.fstat(self._handle)
        self._link = path.with_name(f".{path.name}-pin-{self._file.st_ino}")
        self.hold()

    def hold(self) -> None:
        with suppress(OSError):  # it is there already, or the disk has no hard links
            self._link.hardlink_to(self.path)
            if not self._is_at(self._link):  # another file took its place just now
                self._link.unlink()

    @property
    def in_place(self) -> bool:
        return self._is_at(self.path)

    @property
    def location(self) -> Path | None:
        """The file's current path, if it still has one and the system can say."""
        with suppress(OSError):
            found = Path(f"/proc/self/fd/{self._handle}").readlink()
            return found if self._is_at(found) else None
        return None

    @property
    def deleted(self) -> bool:
        return os.fstat(self._handle).st_nlink <= self._is_at(self._link)

    def release(self) -> str:
        """Remove the pin, once SQLite has closed. Returns what happened to the file."""
        fate = ""
        if self.in_place:
            self._link.unlink(missing_ok=True)
        elif self._is_at(self._link):
            fate = _rescue(self._link, self.path)
        elif self.deleted:
            fate = "was deleted or replaced"
        else:
            fate = "was moved"
            if found := self.location:  # with its folder, and so with its link
                found.with_name(self._link.name).unlink(missing_ok=True)
        os.close(self._handle)
        return fate

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), self._file)
        except OSError:
            return False


def recover(path: Path) -> None:
    """Give a journal that left `path` the commits that a killed service left behind."""
    for link in path.parent.glob(f".{escape(path.name)}-pin-*"):
        if not link.name.rpartition("-pin-")[2].isdigit():  # a link's own side file or lock
            continue
        with suppress(FileNotFoundError):  # another worker has seen to it
            if not link.name.endswith(f"-{link.stat().st_ino}"):
                link.unlink()  # the folder is a copy, and the side file is the copied journal's
            elif not (path.exists() and path.samefile(link)):
                note(f"warning: {path} {_rescue(link, path)}.")


def _rescue(link: Path, path: Path) -> str:
    """Merge under a lock, or a late worker would take the side file of the next journal."""
    lock, fate = Path(f"{link}-lock"), "was moved"
    with suppress(FileNotFoundError):
        lock.touch()
        with locked(lock):
            if link.exists():
                fate = _merge_wal(link, path)
            lock.unlink()
    return fate


def _merge_wal(link: Path, path: Path) -> str:
    """Merge the side file into the linked journal, and keep that if it has no other name."""
    wal, own_wal = Path(f"{path}-wal"), Path(f"{link}-wal")
    if wal.exists() and not own_wal.exists():
        wal.rename(own_wal)
    Path(f"{path}-shm").unlink(missing_ok=True)
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    close_to_others(link)
    close_to_others(own_wal)
    kept = path.with_name(f"{path.stem}-rescued-{stamp}-{token_hex(2)}{path.suffix}")
    if _written_since(link, own_wal):
        _copy(link, kept)  # old pages would damage what another service has added
        own_wal.rename(f"{kept}-wal")
        link.unlink()
        return f"was moved, and then written to. The commits that it left behind are in {kept}"
    with closing(sqlite3.connect(link, factory=TakingTurns)) as journal:
        journal.execute("PRAGMA fullfsync = ON")
        journal.wait_at_most(PATIENCE)
        journal.join(link)
        journal.checkpoint()
    if link.stat().st_nlink > 1:
        link.unlink()
        return "was moved, and holds all its rows"
    link.rename(kept)  # a move to another disk looks the same, and its copy lacks the last rows
    return f"was deleted, replaced or moved to another disk. Its rows are kept in {kept}"


def _copy(journal: Path, copy: Path) -> None:
    """Copy the database alone, without the commits in any side file."""
    create_private(copy)
    with closing(connect(journal, "immutable=1")) as old, closing(connect(copy, "mode=rw")) as new:
        old.backup(new)


def _written_since(journal: Path, wal: Path) -> bool:
    if not wal.exists() or not wal.stat().st_size:
        return False
    return journal.stat().st_mtime > wal.stat().st_mtime + CHECKPOINT_SECONDS
