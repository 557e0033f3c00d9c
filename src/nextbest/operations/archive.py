"""`archive`: keep a journal small."""

import time
from datetime import timedelta
from pathlib import Path

from nextbest.data.recipe import seconds_in
from nextbest.errors import InputError
from nextbest.files import PathLike
from nextbest.journal.archive import archive_journal
from nextbest.journal.format import FILE_NAME, is_journal


def archive(live: PathLike, older_than: str | float | timedelta) -> int:
    """Move old decisions from a journal to Parquet files beside it.

    The journal still reads as one log, but what is archived takes no more rewards.

    Args:
        live: A live folder, or a journal.
        older_than: The age from which decisions are moved, such as "90d".

    Returns:
        How many decisions were moved.

    Example:
        >>> nextbest.archive("served", "90d")  # a live folder with only recent decisions
        0
    """
    path = Path(live).expanduser()
    if not (path := path / FILE_NAME if path.is_dir() else path).is_file():
        raise InputError(f"{path} is not there. Name a live folder or its journal.")
    if not is_journal(path):
        raise InputError(f"{path} is not a nextbest journal. Name a live folder or its journal.")
    try:
        age = float(seconds_in(older_than))
    except ValueError as error:
        raise InputError(f"--older-than is {older_than!r:.80}: {error}.") from None
    if not age >= 0:
        raise InputError(f"--older-than is {age:g}, but it is an age, such as 90d.")
    return archive_journal(path, time.time() - age)
