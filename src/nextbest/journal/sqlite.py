"""Using an SQLite file safely: beside other connections, in private, and while it is moved.

Two hazards shape this module. Closing any descriptor of a file drops all the POSIX locks that the
process holds on it, so a database and its -shm file are never opened except through SQLite. And
SQLite 3.7.0 to 3.51.2 can lose a commit that one connection makes while another starts a checkpoint
(sqlite.org/wal.html#walresetbug), so writers take turns at both.
"""

import errno
import os
import sqlite3
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from glob import escape
from pathlib import Path
from secrets import token_hex

from nextbest.files import locked
from nextbest.progress import note

HEADER_BYTES = 100
PRIVATE = 0o600  # a journal holds every request, so it and its copies are closed to other users
SIDE_FILES = ("-wal", "-shm", "-journal")  # the endings that SQLite adds to a database's name
PATIENCE = 2.0  # seconds to wait for a lock that another program holds
RETRY_SECONDS = 0.001  # about as long as another writer's commit takes

CHECKPOINT_SECONDS = 30  # a service changes the journal no later than this after its side file


def connect(path: Path, options: str, timeout: float = 0) -> sqlite3.Connection:
    """`options` are those of an SQLite URI, such as mode=ro."""
    return sqlite3.connect(f"{path.resolve().as_uri()}?{options}", timeout=timeout, uri=True)


def application_id(path: Path) -> int | None:
    """The id in a database's header, or None for any other file. It takes no lock."""
    if not path.is_file() or path.stat().st_size < HEADER_BYTES:
        return None
    if path.name.endswith("-shm"):  # SQLite would not know it for a file that it has locked
        return None
    try:
        with closing(connect(path, "mode=ro&immutable=1")) as database:
            # Accept a file that is shorter than its header says, as it is during a checkpoint.
            database.execute("PRAGMA writable_schema = ON")
            return int(database.execute("PRAGMA application_id").fetchone()[0])
    except sqlite3.Error:
        if not os.access(path, os.R_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path)) from None
        return None


def is_database(path: Path) -> bool:
    return application_id(path) is not None


def is_side_file(path: Path) -> bool:
    return path.name.endswith(SIDE_FILES) and is_database(Path(str(path).rpartition("-")[0]))


def is_locked(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


class LockedError(sqlite3.OperationalError):
    """Another writer has the turn."""

    sqlite_errorname = "SQLITE_BUSY"


class LockingConnection(sqlite3.Connection):
    """A connection that commits and checkpoints only while no other of its kind does.

    SQLite's own write lock does not cover the checkpoint that follows a commit, so the turn is an
    flock on the -wal file. SQLite itself locks nothing there, and the lock follows a moved file.
    """

    _wal: int | None = None
    _patience = 0.0

    def join(self, path: Path) -> None:
        """Start taking turns. `path` is the database, which must be in WAL mode."""
        self.execute("PRAGMA user_version").fetchone()  # a read makes the -wal file
        if sys.platform != "win32":
            self._wal = os.open(f"{path.resolve()}-wal", os.O_RDONLY)

    def wait_at_most(self, seconds: float) -> None:
        self._patience = seconds
        self.execute(f"PRAGMA busy_timeout = {int(1000 * seconds)}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's writes, or roll them back if it raises."""
        with self._turn(), self:
            self.execute("BEGIN IMMEDIATE")
            yield

    def checkpoint(self) -> bool:
        """Move every commit from the -wal file into the database. False if a reader prevents it."""
        with self._turn():
            return not self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def close(self) -> None:
        """This needs no turn: SQLite checkpoints on closing only if no other connection is open."""
        super().close()
        if self._wal is not None:
            os.close(self._wal)
            self._wal = None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._wal is None:
            yield
            return
        import fcntl

        deadline = time.monotonic() + self._patience
        while True:
            try:
                fcntl.flock(self._wal, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise LockedError("database is locked") from None
                time.sleep(RETRY_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(self._wal, fcntl.LOCK_UN)


def create_private(path: Path) -> None:
    """Make an empty file that only its owner can use. One that exists is not even opened."""
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE))


def close_to_others(path: Path) -> None:
    """Make a file private if every user could read it. One that only a group shares stays so."""
    with suppress(OSError):  # it is absent, or another user's
        if (mode := path.stat().st_mode) & stat.S_IRWXO:
            path.chmod(mode & stat.S_IRWXU)


def share_like(journal: Path, path: Path) -> None:
    """Give a new file or folder the journal's owner, group and permissions, where allowed."""
    model = journal.stat()
    mode = stat.S_IMODE(model.st_mode)
    if path.is_dir():
        mode |= (mode & 0o444) >> 2  # whoever may read it may enter it
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(path, model.st_uid, model.st_gid)
            path.chmod(mode)


class Pin:
    """Keeps hold of a journal that is renamed, moved or deleted while it is written.

    SQLite keeps the latest commits in a side file, which goes by the journal's name and so stays
    behind. A second name for the journal, a hard link beside the side file, lets the two be put
    together again, even by the next service after a kill.
    """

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
    with closing(sqlite3.connect(link, factory=LockingConnection)) as journal:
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
