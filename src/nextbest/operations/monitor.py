"""`monitor`: what the journal says of the policy in service."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nextbest.data.columns import Columns
from nextbest.evaluation.result import Estimate, figure
from nextbest.files import PathLike, strict_json, write_whole
from nextbest.journal.campaigns import campaigns
from nextbest.journal.format import opened_to_read
from nextbest.operations.live_folder import LiveFolder
from nextbest.operations.monitoring.arms import compare_arms
from nextbest.operations.monitoring.drift import drift
from nextbest.operations.monitoring.payoffs import latest_change
from nextbest.operations.monitoring.recent import Recent, read_recent, stamp
from nextbest.operations.monitoring.result import Alert, Monitoring
from nextbest.operations.monitoring.rewards import against_promise, limits_use, over_time
from nextbest.outputs import MONITOR, check_folder, check_report
from nextbest.policy.loading import load

DAY = 86_400  # seconds; a shorter silence may be a night


def monitor(
    live: PathLike,
    *,
    report: PathLike | None = None,
    journal: PathLike | None = None,
    ignore: str | Sequence[str] | None = None,
    default_reward: float | None = None,
    reward_wait: Any = None,
) -> Monitoring:
    """Check the latest decisions for drift, for a fall in reward and for limits that are not kept.

    The result is also left in the folder, where the service finds it for /metrics.

    Args:
        live: The folder that is served.
        report: An HTML file to write.
        journal: The journal, if it is not in the live folder.
        ignore: Columns that are expected to drift.
        default_reward: The reward that silence stands for, once `reward_wait` has passed.
        reward_wait: How long a reward may take to come, such as "2h".

    Returns:
        The findings: `alerts`, each with a `kind`, a `column` and a `message`, and the figures
        that the reference lists.

    Example:
        >>> [alert.kind for alert in nextbest.monitor("run").alerts]  # it was never served
        ['unchecked']
    """
    folder = LiveFolder(Path(live).expanduser())
    policy, path = load(folder.path), folder.journal(journal)
    page = None if report is None else check_report(report, [path])
    check_folder(folder.path, [MONITOR])
    given = {"ignore": ignore or (), "default_reward": default_reward, "reward_wait": reward_wait}
    given = {name: value for name, value in given.items() if value is not None}
    columns = Columns.parse(policy.manifest.columns.given() | given, "columns")

    checked = Monitoring(policy.id, stamp(time.time()), minimize=columns.minimize)
    if recent := read_recent(path, policy, columns):
        checked = _checked(checked, recent, folder)
    if recent and (compared := compare_arms(path, policy, recent.columns)):
        checked = replace(
            checked,
            experiment=compared.so_far[-1].estimate,
            control=compared.control,
            arms=compared.arms,
            decisions_per_id=compared.decisions_per_id,
            experiment_so_far=compared.so_far,
            notes=[*checked.notes, *compared.notes],
        )
    if silence := _silence(checked, recent, folder, path):
        checked = replace(checked, alerts=[*checked.alerts, Alert("unchecked", None, silence)])
    with suppress(PermissionError):  # who may only read the folder still gets the result
        write_whole(folder.path / MONITOR, strict_json(checked.to_dict()) + "\n")
    if page:
        from nextbest.operations.monitoring.page import write_monitor_page  # slow to import

        write_monitor_page(page, checked, folder.events())
    return checked


def _silence(
    checked: Monitoring, recent: Recent | None, folder: LiveFolder, journal: Path
) -> str | None:
    """Return a message if the journal has nothing new to check."""
    way_out = "Check that the service is running, and name its journal with --journal."
    if recent is None:
        state = "holds no decisions" if journal.exists() else "is not there"
        return f"{journal} {state}, so nothing was checked. {way_out}"
    times = recent.rows["time"].sort().to_numpy()
    with opened_to_read(journal) as sql:
        listed = [each for each in campaigns(sql) if each.last == recent.decisions]
    # A list may be dated before it was made, and the next one is not due for a month.
    lag, shortest = (listed[0].lag, 31 * DAY) if listed else (0, DAY)
    if time.time() - lag - times[-1] > max(shortest, 2 * np.diff(times).max(initial=0)):
        return f"No decision has come since {stamp(times[-1])}. {way_out}"
    with suppress(OSError, ValueError, KeyError):
        before = json.loads((folder.path / MONITOR).read_bytes())
        if before["decisions"] == checked.decisions:
            return f"No decision has come since the check at {before['time']}, so nothing is new."
    return None


def _checked(checked: Monitoring, recent: Recent, folder: LiveFolder) -> Monitoring:
    alerts, columns, notes = drift(recent, recent.columns.ignore)
    if notes and not columns:  # then they say why no column was checked
        alerts, notes = [*alerts, *(Alert("unchecked", None, each) for each in notes)], []
    promised = Estimate(**folder.verdict_of(checked.policy).get("policy", {}))
    reward, short, capped = against_promise(recent, promised)
    notes += capped
    if promised.low is None:
        notes.append("The policy's verdict promised no reward, so there is none to hold it to.")
    elif reward is None:
        few = "Too few of the policy's episodes have ended with their rewards to judge it."
        if recent.columns.reward_wait is None:
            short.append(
                Alert("unchecked", None, f"{few} If rewards come late, set --reward-wait.")
            )
        else:
            notes.append(few)
    if change := latest_change(recent, folder.since(checked.policy)):
        message = (
            f'Since {stamp(change.time)}, "{change.action[:80]}" has earned {figure(change.after)} '
            f"a decision, where like cases used to earn {figure(change.before)}."
        )
        advice = " A retrain will learn from what came after." if change.alone else ""
        short.append(Alert("reward", None, message + advice))
    limits, broken = limits_use(recent)
    return replace(
        checked,
        decisions=recent.decisions,
        alerts=[*alerts, *short, *broken],
        notes=notes,
        promised=None if promised.low is None else promised,
        reward=reward,
        rewards=over_time(recent, promised.low is not None),
        limits=limits,
        columns=columns,
    )
