"""A live test as evidence for the gate: a coin gave each episode to the run or to its rival.

The difference between the arms needs no model of the old rule, so it proves what a log without
propensities can only suggest. Its interval is a confidence sequence, which may be read at any time.
"""

import time
from dataclasses import replace
from pathlib import Path
from shlex import quote

from nextbest.data.columns import Columns
from nextbest.evaluation.result import VERDICTS, Estimate
from nextbest.journal.format import CALLER
from nextbest.operations.gate import GateEvidence, verdict_of
from nextbest.operations.monitoring.arms import compare_arms
from nextbest.operations.monitoring.recent import read_recent
from nextbest.policy.policy import Policy
from nextbest.significance import FEWEST_EFFECTIVE

TOO_FEW = f"Its live test needs at least {FEWEST_EFFECTIVE} episodes with rewards in each arm."


def way_to_test(run: Path, live: Path, has_rival: bool) -> str:
    """Return the commands that test a run against the live policy, or against the old rule."""
    its, served = quote(str(run)), quote(str(live))
    serve = f"{served} --control {its}" if has_rival else f"{its} --control {CALLER}"
    own = "" if has_rival else ', and send your own choice as "control" in each request'
    lists = "the same flags" if has_rival else "--control-column"
    return (
        f" To prove it, test it live: run `nextbest serve {serve} --share 0.5`{own}. For lists, "
        f"use `nextbest decide` with {lists}. Once rewards have come, run "
        f"`nextbest promote {its} {served}`. --force skips the proof."
    )


def live_test(
    run: Policy, rival: Policy | None, journal: Path, columns: Columns
) -> GateEvidence | None:
    """Return the run's lift in the journal's latest experiment, if that was between these two.

    The run was the control of a live `rival`. With no rival it was served itself, beside the
    caller's own rule. `columns` say how late and missing rewards are read.
    """
    served, control = (rival, run.id) if rival else (run, CALLER)
    if not (recent := read_recent(journal, served, columns)):
        return None
    columns = recent.columns
    if len(young := recent.unsettled):
        columns = columns.model_copy(update={"reward_wait": time.time() - young[0]})
    compared = compare_arms(journal, served, columns, alone=True)
    if compared is None or compared.control != control:
        return None
    lift = compared.so_far[-1].estimate.times(-1 if rival else 1)
    if compared.notes:  # the arms differ in how many rewards are missing
        lift = Estimate()
    evidence = GateEvidence(
        VERDICTS[-lift.sign if columns.minimize else lift.sign],
        lift,
        sum(arm.episodes for arm in compared.arms.values()),
        " ".join(compared.notes) or TOO_FEW * (lift.low is None),
        [],
    )
    if not (stored := verdict_of(run)):
        return evidence
    own = GateEvidence.of(stored)
    return replace(evidence, broken=own.broken, unchecked=own.unchecked)
