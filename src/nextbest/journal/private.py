"""A journal holds every request, so it and its copies are closed to other users."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

PRIVATE = 0o600


def create_private(path: Path) -> None:
    """Make an empty file that only its owner can use. One that exists is not even opened."""
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE))


def close_to_others(path: Path) -> None:
    """Make private what every user could read. Sharing it with a group alone was a choice."""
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
