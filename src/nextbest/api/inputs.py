"""The paths that a command reads, so that no output lands on them."""

from pathlib import Path
from typing import Any

from nextbest.logs.log import Log
from nextbest.outputs import MANIFEST
from nextbest.policies.policy import Policy
from nextbest.sources.opening import is_path


def paths_read(log: Any, *runs: Any) -> list[Any]:
    """`log` is a Log or a source, and each of `runs` is a policy, its folder, or anything else."""
    folders: list[Any] = [run.folder if isinstance(run, Policy) else run for run in runs]
    found = [Path(folder) / MANIFEST for folder in folders if is_path(folder)]
    if not isinstance(log, Log):
        return [*found, log]
    tables = [table for table in (log.table, log.item_table) if table]
    pieces = [piece.name for table in tables for piece in table.pieces]
    return [*found, *pieces, *(table.name for table in tables)]
