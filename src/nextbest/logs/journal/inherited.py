"""Which of a run's columns hold for another log, when one of the two is a journal."""

from typing import Any

from nextbest.files import PathLike
from nextbest.logs.columns import Columns
from nextbest.logs.journal.format import is_database
from nextbest.logs.journal.log import ROLES
from nextbest.logs.journal.table import OWN, journal_in
from nextbest.logs.table import open_table, paths_of

WAITING = ("default_reward", "reward_wait")


def run_columns(source: PathLike, columns: Columns) -> dict[str, Any]:
    """The defaults for reading `source`, to judge a run that was trained with these columns."""
    given = columns.given()
    if any(map(is_database, paths_of(journal_in(source) or source))):
        return {name: given[name] for name in (*WAITING, "max_steps") if name in given}
    if not all(_is_own(given.get(role)) for role in ("reward", "episode", "time", "terminal")):
        return given
    # The run came from a journal, whose own columns a file need not have.
    table = open_table(source, columns.encoding)
    lacking = [role for role in ROLES if _is_own(given.get(role)) and not table.find(given[role])]
    return {name: value for name, value in given.items() if name not in (*lacking, *WAITING)}


def _is_own(name: object) -> bool:
    return isinstance(name, str) and name.replace("journal_", "") in OWN
