"""The verdict that a run folder holds. It belongs to one exact policy."""

import json
import re
from pathlib import Path
from typing import Any

from nextbest.errors import InputError
from nextbest.outputs import EVALUATION, REPORT
from nextbest.runs.learned import read_learned
from nextbest.runs.loading import read_manifest


def stored_verdict(run: Path) -> dict[str, Any]:
    """The run's evaluation, or nothing if it has none that is about its policy."""
    if not ((path := run / EVALUATION).exists() and is_whole(run)):
        return {}
    try:
        stored = dict(json.loads(path.read_bytes()))
        stored |= {name: stored[name] for name in ("verdict", "lift", "episodes", "reason")}
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(
            f"{path} is damaged. Restore it from a copy, or open the policy alone with "
            "nextbest.load."
        ) from None
    judged = stored.get("policy_id") or _named_in_report(run)
    return stored if judged in (None, read_manifest(run).id) else {}


def is_whole(run: Path) -> bool:
    """False where another model was copied in, so that the other files are not about it."""
    learned = read_learned(run)
    return learned is None or learned.model_sha256 == read_manifest(run).model_sha256


def _named_in_report(run: Path) -> str | None:
    """Before version 0.2, only the report said which policy was judged."""
    page = (run / REPORT).read_bytes() if (run / REPORT).exists() else b""
    named = re.search(rb"\(policy ([0-9a-f]{12}), learned by", page)
    return named[1].decode() if named else None
