"""`promote` and `rollback`: changing the policy that a live folder serves."""

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nextbest.api.contest import contest, over_old_rule, waits
from nextbest.api.gate import GateEvidence, Promotion, decide, obstacles
from nextbest.api.period import current_period
from nextbest.api.terms import LiveTerms
from nextbest.errors import InputError
from nextbest.evaluation.result import Estimate
from nextbest.files import PathLike, copy_whole
from nextbest.outputs import REPORT
from nextbest.policies.policy import Policy
from nextbest.runs.live_folder import Event, LiveFolder
from nextbest.runs.loading import load, read_manifest, rehearse
from nextbest.sources.pieces import is_path

ON_LIVE_COSTS = " Both were judged on the live policy's costs, which stay in force."
TRIED = (
    " It is now on trial: a service with --explore gives it a share of the episodes, as evidence "
    "for the next retrain."
)


def promote(
    run: PathLike,
    live: PathLike,
    log: Any = None,
    *,
    force: bool = False,
    journal: PathLike | None = None,
) -> Promotion:
    """Put a run in service, if it beats the live policy on that policy's terms.

    Args:
        run: The run folder.
        live: The folder that is served. If it holds no policy, the run must beat the old rule.
        log: Episodes to judge it on, beside those of the journal.
        force: Whether to promote it whatever the verdict.
        journal: The journal, if it is not in the live folder.

    Returns:
        The outcome: whether it was `promoted`, the `reason`, the id of the `policy` in service,
        and the `candidate`, `verdict`, `lift` and `report`.

    Example:
        >>> nextbest.promote("run", "live").promoted
        True
    """
    if not is_path(run):
        raise InputError(
            f"promote takes a run's folder, not a {type(run).__name__}. Name run.folder, after "
            "run.save(folder) if it is only in memory."
        )
    folder, candidate = live_folder(live), load(run)
    path = folder.journal(journal)
    folder.check([log, journal])
    if folder.serving == candidate.id:
        if folder.unfinished():
            with folder.changing() as finished:
                if finished and finished.event == "promoted":
                    return _result(folder, finished)
        return Promotion(False, "It is in service already.", candidate.id, candidate.id)
    if not (serving := folder.serving):
        evidence = None if force else over_old_rule(candidate, log)
        return settle(folder, candidate, None, evidence, force=force)
    rival = load(folder.run_of(serving))
    if force:
        return settle(folder, candidate, rival, None, force=True)
    terms = LiveTerms.of(folder, rival)
    if objections := obstacles(candidate, terms, path):
        return settle(folder, candidate, rival, None, objections)
    with TemporaryDirectory() as scratch:
        page = Path(scratch) / f"against-{rival.id}.html"
        columns = rival.manifest.columns.model_copy(update=waits(candidate, rival))
        period = current_period(folder, rival, path, columns)
        evidence = contest(candidate, terms, log, path, period, page)
        shown = page if page.exists() else None
        costs = dict(terms.costs) if terms.costs != candidate.manifest.costs else None
        return settle(
            folder, candidate, rival, evidence, page=shown, since=period.since, costs=costs or None
        )


def rollback(live: PathLike) -> Promotion:
    """Go back to the policy that was served before. Each call goes one further back.

    Args:
        live: The folder that is served.

    Returns:
        The outcome, as `promote` gives it.

    Example:
        >>> _ = nextbest.promote("run", "live")
        >>> _ = nextbest.train(offers, "plain", learner="single", holdout=0, **columns)
        >>> _ = nextbest.promote("plain", "live", force=True)
        >>> nextbest.rollback("live").policy == run.policy.id
        True
    """
    folder = live_folder(live)
    read_manifest(folder.path)  # what is no live folder is refused, and not made into one
    with folder.changing() as finished:
        if finished and finished.event == "rolled back":  # this call is that one, run again
            return _result(folder, finished)
        *earlier, serving = (each.policy for each in folder.lineage())
        if not earlier:
            raise InputError(
                f"{folder.path} has no history before policy {serving}, so there is no earlier "
                "policy to go back to. Put another in service with nextbest promote."
            )
        reason = f"Rolled back from policy {serving} to {earlier[-1]}."
        report = folder.report_of(earlier[-1])
        event = Event(
            event="rolled back", policy=earlier[-1], previous=serving, reason=reason, report=report
        )
        folder.switch(event)
    return _result(folder, event)


def live_folder(live: PathLike) -> LiveFolder:
    if (path := Path(live).expanduser()).exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Name the folder that is served.")
    return LiveFolder(path)


def settle(
    folder: LiveFolder,
    candidate: Policy,
    rival: Policy | None,
    evidence: GateEvidence | None,
    objections: list[str] | None = None,
    *,
    force: bool = False,
    page: Path | None = None,
    since: float = 0,
    trial: bool | None = None,
    costs: dict[str, float] | None = None,
) -> Promotion:
    """Apply the gate, switch if it opens, and record either in the folder's history.

    `trial` says whether a candidate that is refused goes on trial, in place of any that is.
    `costs` are those that it was judged on, where they are not its own.
    """
    assert candidate.folder is not None
    if rival is None and evidence and not (first := decide(evidence, "the old rule", 1))[0]:
        return _result(folder, _event(candidate, None, evidence, *first))  # and no folder is made
    rehearse(candidate)
    with folder.changing():
        serving = folder.serving
        if force:
            passed, reason = True, "It was forced, with no verdict."
        elif serving != (rival and rival.id):
            passed, reason = False, f"Policy {serving} went into service meanwhile. Try again."
        elif evidence is None or objections:
            passed, reason = False, " ".join(objections or ())
        else:
            name = f"the live policy {serving}" if serving else "the old rule"
            passed, reason = decide(evidence, name, _tries(folder, candidate, evidence, since))
            reason += ON_LIVE_COSTS * bool(costs)
        event = _event(candidate, serving, evidence, passed, reason)
        event.since, event.costs = since or None, costs
        if not passed:
            event.trial = trial and not objections and serving == (rival and rival.id)
            if event.trial:
                folder.keep(candidate.folder, candidate.id)
                event.reason, event.report = reason + TRIED, folder.report_of(candidate.id)
            folder.record(event)
            return _result(folder, event)
        folder.keep(candidate.folder, candidate.id)
        if page:
            copy_whole(page, folder.kept(candidate.id) / page.name)
        event.report = folder.report_of(candidate.id, page.name if page else REPORT)
        folder.switch(event)
    return _result(folder, event)


def _tries(folder: LiveFolder, candidate: Policy, evidence: GateEvidence, since: float) -> int:
    """Against the policy in service, with this one. The same run on the same evidence is one.

    Those before a change in the world asked another question, on other episodes.
    """
    serving = folder.serving
    events = (each for each in folder.events() if each.time.timestamp() > since)
    earlier = {
        (each.policy, each.episodes)
        for each in events
        if each.previous == serving and each.lift and each.lift.get("low") is not None
    }
    looks = {evidence.episodes, evidence.earlier or evidence.episodes}
    return len(earlier | {(candidate.id, episodes) for episodes in looks})


def _event(
    candidate: Policy, serving: str | None, evidence: GateEvidence | None, passed: bool, reason: str
) -> Event:
    event = Event(
        event="promoted" if passed else "refused",
        policy=candidate.id,
        previous=serving,
        reason=reason,
    )
    if evidence:
        event.verdict, event.lift = evidence.verdict, asdict(evidence.lift)
        event.episodes = evidence.episodes
    return event


def _result(folder: LiveFolder, event: Event) -> Promotion:
    switched = event.event != "refused"
    serving = event.policy if switched else event.previous
    candidate = None if event.event == "rolled back" else event.policy
    report = event.report and str(folder.path / event.report)
    lift = Estimate(**event.lift or {})
    return Promotion(switched, event.reason, serving, candidate, event.verdict, lift, report)
