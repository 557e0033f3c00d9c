"""An episode's earlier decisions, read back from the journal for a policy with history."""

import sqlite3
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from nextbest.policies.policy import Policy
from nextbest.serving.messages import Question
from nextbest.serving.writer import Writer

# Made when it is first needed, so that journals of other policies do not pay for it.
INDEX = "CREATE INDEX IF NOT EXISTS by_episode ON decisions (episode) WHERE episode IS NOT NULL"
LATEST = """SELECT action, reward, terminal FROM decisions LEFT JOIN rewards USING (number)
WHERE episode = ? ORDER BY number DESC LIMIT ?"""


async def history_of(question: Question, policy: Policy, journal: Writer) -> list[dict[str, Any]]:
    """As far back as the policy looks, oldest first. A reward that has not come is None."""
    history = policy.manifest.history
    if history is None or question.episode is None:
        return []
    if not journal.read(_is_indexed):
        await journal.queued(lambda sql: sql.execute(INDEX))
    asked = str(question.episode), history.steps
    latest = journal.read(lambda sql: sql.execute(LATEST, asked).fetchall())
    # An id that is used again after an ending starts a new episode.
    own = list(takewhile(lambda row: not row[2], latest))
    return [{"action": from_json(action), "reward": reward} for action, reward, _ in reversed(own)]


def _is_indexed(sql: sqlite3.Connection) -> bool:
    return bool(sql.execute("SELECT 1 FROM sqlite_master WHERE name = 'by_episode'").fetchone())
