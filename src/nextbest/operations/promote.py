"""`promote` and `rollback`: changing the policy that a live folder serves.

Neither a run nor the live policy may be judged on an episode that it learned from. So the evidence
is one of three: the run's own verdict, if that was against this policy and the journal has not
since overruled it; episodes that neither has seen; or each one's lift over the old rule, on the
run's own log. Evidence that rests on estimated propensities gives way to a live test.
"""

from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from nextbest.api.evaluate import evaluate, evaluate_in_sample
from nextbest.api.read import noted, read_for
from nextbest.data.layout import EPISODE
from nextbest.data.log import Log
from nextbest.errors import InputError
from nextbest.evaluation.result import VERDICTS, Estimate
from nextbest.files import PathLike, copy_whole
from nextbest.operations.gate import (
    GateEvidence,
    LiveTerms,
    Promotion,
    decide,
    obstacles,
    stored_error,
    verdict_of,
)
from nextbest.operations.live_folder import Event, LiveFolder
from nextbest.operations.live_test import live_test, way_to_test
from nextbest.operations.unseen import Period, current_period, rows_until
from nextbest.outputs import REPORT
from nextbest.policy.learned import (
    begun,
    is_own_log,
    journal_of,
    journal_start,
    learned_by,
    unseen_by,
)
from nextbest.policy.loading import load, read_manifest, rehearse
from nextbest.policy.policy import Policy
from nextbest.significance import FEWEST_EFFECTIVE
from nextbest.sources.journals import journal_paths
from nextbest.sources.pieces import is_path
from nextbest.sources.registry import each_of

WAITS = {"reward_wait", "default_reward", "missing_reward"}
ON_LIVE_COSTS = " Both were judged on the live policy's costs, which stay in force."
TRIED = (
    " It is now on trial: with --explore, serve and decide give it a share of the episodes, as "
    "evidence for the next retrain."
)

# A paired lift is so much keener that it is worth having on this share of the episodes.
ENOUGH_UNSEEN = 0.3
APART = "Each was judged apart. Train with --against LIVE for a keener comparison."
NO_INTERVAL = "The log cannot say what the live policy is worth."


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
        journal: The journal, if it is not in the live folder, or in the run's before the first
            promotion.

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
                    return outcome(folder, finished)
        return Promotion(False, "It is in service already.", candidate.id, candidate.id)
    if not (serving := folder.serving):
        tested = LiveFolder(Path(run).expanduser()).journal(journal)
        evidence = None if force else over_old_rule(candidate, log, tested)
        return settle(folder, candidate, None, evidence, force=force)
    rival = load(folder.run_of(serving))
    if force:
        return settle(folder, candidate, rival, None, force=True)
    terms = LiveTerms.of(folder, rival)
    if objections := obstacles(candidate, terms, path) or _rolled_back(folder, candidate, rival):
        return settle(folder, candidate, rival, None, objections)
    with TemporaryDirectory() as scratch:
        page = Path(scratch) / f"against-{rival.id}.html"
        columns = rival.manifest.columns.model_copy(update=waits(candidate, rival))
        period = current_period(folder, rival, path, columns)
        evidence = contest(candidate, terms, log, path, period, page)
        is_unproved = evidence.assumed or evidence.lift.low is None
        if is_unproved and (in_service := live_test(candidate, rival, path, columns)):
            evidence = in_service
            page.unlink(missing_ok=True)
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
            return outcome(folder, finished)
        return outcome(folder, step_back(folder))


def step_back(folder: LiveFolder, why: str = "", **evidence: Any) -> Event:
    """Switch to the policy before the live one. The caller holds the folder."""
    *earlier, serving = (each.policy for each in folder.lineage())
    if not earlier:
        raise InputError(
            f"{folder.path} has no history before policy {serving}, so there is no earlier "
            "policy to go back to. Put another in service with nextbest promote."
        )
    event = Event(
        event="rolled back",
        policy=earlier[-1],
        previous=serving,
        reason=f"Rolled back from policy {serving} to {earlier[-1]}.{why}",
        report=folder.report_of(earlier[-1]),
        **evidence,
    )
    folder.switch(event)
    return event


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
    costs: dict[str, float | str] | None = None,
) -> Promotion:
    """Apply the gate, switch if it opens, and record either in the folder's history.

    `trial` says whether a candidate that is refused goes on trial, in place of any that is.
    `costs` are those that it was judged on, where they are not its own.
    """
    assert candidate.folder is not None
    if rival is None and evidence and not (first := decide(evidence, "the old rule", 1))[0]:
        reason = first[1] + _way_out(folder, candidate, evidence, False)
        return outcome(folder, _event(candidate, None, evidence, False, reason))  # and no folder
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
            reason += ON_LIVE_COSTS * bool(costs) + _way_out(folder, candidate, evidence, True)
        event = _event(candidate, serving, evidence, passed, reason)
        event.since, event.costs = since or None, costs
        if not passed:
            event.trial = trial and not objections and serving == (rival and rival.id)
            if event.trial:
                folder.keep(candidate.folder, candidate.id)
                event.reason, event.report = reason + TRIED, folder.report_of(candidate.id)
            folder.record(event)
            return outcome(folder, event)
        folder.keep(candidate.folder, candidate.id)
        if page:
            copy_whole(page, folder.kept(candidate.id) / page.name)
        event.report = folder.report_of(candidate.id, page.name if page else REPORT)
        folder.switch(event)
    return outcome(folder, event)


def _way_out(folder: LiveFolder, run: Policy, evidence: GateEvidence, has_rival: bool) -> str:
    """Return the way to a live test, if no more of the same log could prove the run."""
    assert run.folder is not None
    hopeless = evidence.verdict == "worse" or evidence.broken or evidence.unchecked
    return way_to_test(run.folder, folder.path, has_rival) * (evidence.assumed and not hopeless)


def _rolled_back(folder: LiveFolder, run: Policy, live: Policy) -> list[str]:
    """Object to a run that `retrain` took out of service, since its own verdict is out of date."""
    lost = ("rolled back", run.id, live.id, "worse")
    if any((x.event, x.previous, x.policy, x.verdict) == lost for x in folder.events()):
        return ["It was rolled back, since the journal showed it to be worse. Train it again."]
    return []


def _tries(folder: LiveFolder, candidate: Policy, evidence: GateEvidence, since: float) -> int:
    """Count the tries against the policy in service, with this one.

    The same run on the same evidence is one try.
    Those before a change in the world asked another question, on other episodes.
    """
    serving = folder.serving
    # Lists may be dated before they were made, so a try is also told by the period that it had.
    events = (x for x in folder.events() if x.time.timestamp() > since and (x.since or not since))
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


def outcome(folder: LiveFolder, event: Event) -> Promotion:
    """Return an event as the commands give it."""
    switched = event.event != "refused"
    serving = event.policy if switched else event.previous
    candidate = None if event.event == "rolled back" else event.policy
    report = event.report and str(folder.path / event.report)
    lift = Estimate(**event.lift or {})
    return Promotion(switched, event.reason, serving, candidate, event.verdict, lift, report)


def contest(
    run: Policy, terms: LiveTerms, source: Any, journal: Path, period: Period, page: Path
) -> GateEvidence:
    """Return the best evidence on how the run fares against the live policy.

    If it is judged on unseen episodes, the report goes to `page`. `period` is the journal's.
    Both are judged on the live policy's costs, or on the run's where the live policy has none.
    """
    live, stored = terms.live, verdict_of(run)
    costs = dict(terms.costs or run.manifest.costs)
    on_live_costs = stored if costs == run.manifest.costs else {}
    is_paired = on_live_costs.get("against_policy") == live.id and source is None
    paired = GateEvidence.of(on_live_costs) if is_paired else None
    learned = None if paired else learned_by(run)  # then its own log has had its say
    paths = [journal, *([Path(learned.source)] if learned and learned.source else [])]
    logs, faults = _logs(run, live, source, paths)
    unseen = [log.where(unseen_by(run, log) & unseen_by(live, log)) for log in logs]
    unseen = [period.of(log) if journal_of(log) else log for log in unseen]
    most = max(unseen, key=lambda log: (can_prove(log), log.size.episodes), default=None)
    count = most.size.episodes if most else 0
    few = count < ENOUGH_UNSEEN * on_live_costs.get("episodes", 0)
    evidence = paired or (_indirect(run, live, logs) if on_live_costs and few else None)
    if evidence and evidence.assumed and most and can_prove(most):
        evidence = paired = None
    if evidence and (count < FEWEST_EFFECTIVE or (evidence.verdict != "unclear" and not paired)):
        return evidence
    if most and count >= FEWEST_EFFECTIVE:
        later = GateEvidence.of(
            evaluate(most, run, against=live, costs=costs, report=page).to_dict()
        )
        if stored:  # its own log may have shown what these episodes cannot
            first = GateEvidence.of(stored)
            unchecked = tuple(name for name in later.unchecked if name in first.unchecked)
            later = replace(later, broken=later.broken or first.broken, unchecked=unchecked)
        if paired is None:
            return later
        if paired.verdict == "better" and later.verdict != "worse" and not later.broken:
            page.unlink()  # the run's own report is the one that approves it
            return paired
        return replace(later, earlier=paired.episodes)
    if stored and not on_live_costs and learned and (log := _own_log(run, logs)):
        # Its own log flatters it, so that can show it to be worse, but never better.
        flattered = GateEvidence.of(evaluate_in_sample(log, run, live, costs).to_dict())
        if flattered.verdict == "worse":
            return flattered
    few_new = f"Only {count} episodes are at hand that neither learned from."
    way_out = "Name a newer log after LIVE, train with --against LIVE, or use nextbest retrain."
    return _unjudged(" ".join([few_new, *faults, way_out]))


def can_prove(log: Log) -> bool:
    """Whether these episodes could give a verdict that rests on no assumption."""
    return log.size.episodes >= FEWEST_EFFECTIVE and log.has_propensities


def over_old_rule(run: Policy, source: Any, journal: Path) -> GateEvidence:
    """Return the best evidence on how the run fares against the old rule.

    That is a live test in `journal`, its own verdict, or the episodes of `source` that are new.
    """
    own = None
    if stored := verdict_of(run):
        own = GateEvidence.of(stored)
        if stored.get("against") is not None:
            own = _between(stored, "policy", stored, "logged", run)
    tested = live_test(run, None, journal, run.manifest.columns)
    if tested and (
        tested.verdict != "unclear" or not (source is not None or (own and own.is_proved))
    ):
        return tested
    if source is not None and (own is None or own.assumed):
        log = noted(read_for([run], each_of(source), {}))
        unseen = log.where(unseen_by(run, log))
        if can_prove(unseen) if own else unseen.size.episodes >= FEWEST_EFFECTIVE:
            return GateEvidence.of(evaluate(unseen, run).to_dict())
    return own or _unjudged(
        "It has no verdict of its own. After LIVE, name a log that it did not learn from; or "
        "train it again, or pass --force."
    )


def waits(run: Policy, live: Policy) -> dict[str, Any]:
    """Return what either was told about late or missing rewards. It holds for the journal."""
    told = live.manifest.columns.given() | run.manifest.columns.given()
    return {name: told[name] for name in WAITS if name in told}


def _logs(run: Policy, live: Policy, source: Any, paths: list[Path]) -> tuple[list[Log], list[str]]:
    """Read the source, and those of `paths` that are still there. Return any faults too."""
    logs = [] if source is None else [noted(read_for([run, live], each_of(source), {}))]
    faults = []
    for path in filter(Path.exists, dict.fromkeys(path.resolve() for path in paths)):
        try:
            logs.append(
                read_for([run, live], path, waits(run, live) if journal_paths(path) else {})
            )
        except InputError as error:  # such as a journal whose rewards are still to come
            faults.append(str(error))
    return logs, faults


def _indirect(run: Policy, live: Policy, logs: list[Log]) -> GateEvidence | None:
    """Compare the two by their lifts over the old rule, on the run's own log.

    If the live policy learned from a part of that log, that only raises the bar.
    """
    of_run, of_live, learned = verdict_of(run), verdict_of(live), learned_by(run)
    if not of_run or learned is None:
        return None
    if not (of_live and _had_one_log(run, live, logs)):
        if (log := _own_log(run, logs)) is None:
            return None
        costs, gamma = run.manifest.costs, run.manifest.gamma
        of_live = evaluate_in_sample(log, live, None, costs, gamma).to_dict()
    figure = "policy" if of_run.get("against") or of_live.get("against") else "lift"
    return _between(of_run, figure, of_live, figure, run)


def _had_one_log(run: Policy, live: Policy, logs: list[Log]) -> bool:
    (a, first), (b, second) = ((each.manifest, learned_by(each)) for each in (run, live))
    if first is None or second is None or (a.gamma, a.costs) != (b.gamma, b.costs):
        return False
    shared = any(is_own_log(log, run) and is_own_log(log, live) for log in logs)
    return first.rows == second.rows and (first.digest == second.digest or shared)


def _own_log(run: Policy, logs: list[Log]) -> Log | None:
    learned = learned_by(run)
    assert learned is not None
    for log in logs:
        if is_own_log(log, run):
            return log.where(pl.col(EPISODE) < learned.rows)
        # Rewards that came since have changed a journal, so it is known by its size back then.
        until = learned.journal_until
        if until and not journal_start(log) and rows_until(log, until) == learned.rows:
            return log.where(begun(log, until=until))
    return None


def _between(
    stored: dict[str, Any], figure: str, rival: dict[str, Any], rival_figure: str, run: Policy
) -> GateEvidence:
    """Subtract a figure of another verdict. Errors add in full, so they may be related anyhow."""
    first, second = Estimate(**stored[figure]), Estimate(**rival[rival_figure])
    evidence = GateEvidence.of(stored)
    ends = first.value, first.low, first.high, second.value, second.high, second.low
    doubted = evidence.verdict == "unclear" and evidence.lift.sign  # for more than its width
    if doubted or any(end is None for end in ends):
        reason = evidence.reason if doubted or first.low is None else NO_INTERVAL
        return replace(_unjudged(reason), broken=evidence.broken, assumed=evidence.assumed)
    lift = Estimate(*(a - b for a, b in zip(ends[:3], ends[3:], strict=True)))  # type: ignore[operator]
    sign = -lift.sign if run.manifest.columns.minimize else lift.sign
    error = stored_error(stored, figure) + stored_error(rival, rival_figure)
    evidence = replace(evidence, assumed=evidence.assumed or GateEvidence.of(rival).assumed)
    return replace(evidence, verdict=VERDICTS[sign], lift=lift, reason=APART, standard_error=error)


def _unjudged(reason: str) -> GateEvidence:
    return GateEvidence("unclear", Estimate(), 0, reason, [])
