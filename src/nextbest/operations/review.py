"""The last promotion, judged again on the journal as it stands now.

Outcomes arrive and change after a promotion, and a leak or a confounder may show only in service.
The live policy is set against the one before it, on the episodes that the earlier one did not learn
from. The live policy may have learned from them. That flatters it, so a loss is all the surer.
"""

from dataclasses import asdict
from pathlib import Path

from nextbest.api.evaluate import evaluate_in_sample
from nextbest.api.read import read_for
from nextbest.api.verdict import with_choices
from nextbest.data.log import Log
from nextbest.errors import InputError
from nextbest.evaluation.result import figure, span
from nextbest.operations.gate import GateEvidence, LiveTerms, Promotion, obstacles, verdict_of
from nextbest.operations.live_folder import LiveFolder
from nextbest.operations.promote import WAITS, outcome, step_back
from nextbest.operations.unseen import Period
from nextbest.policy.learned import unseen_by
from nextbest.policy.loading import load
from nextbest.significance import FEWEST_EFFECTIVE, critical_z
from nextbest.sources.journals import origin_of


def review(
    folder: LiveFolder, terms: LiveTerms, journal: Path, period: Period, whole: Log
) -> Promotion | None:
    """Roll the live policy back if it is clearly worse than the one before, and say so.

    This look is repeated at every retrain, so it takes the threshold of an alarm, not a verdict's.
    """
    live, (*earlier, last) = terms.live, folder.lineage()
    if not (earlier and last.event == "promoted" and journal.exists()):
        return None
    try:
        before = load(folder.kept(earlier[-1].policy))
        runs, waits = [live, before], whole.columns.model_dump(include=WAITS)
        is_read = (origin := origin_of(whole.table)) and origin.beside is None
        log = with_choices(whole, runs, []) if is_read else read_for(runs, journal, waits)
    except InputError:  # it was removed, it reads other columns, or no reward has come
        return None
    # The earlier policy returns only on the terms that the gate holds any run to.
    if obstacles(before, terms, journal):
        return None
    if (its := verdict_of(before)) and GateEvidence.of(its).broken:
        return None
    log = period.of(log.where(unseen_by(before, log)))
    if log.size.episodes < FEWEST_EFFECTIVE or not log.has_propensities:
        return None
    evidence = GateEvidence.of(evaluate_in_sample(log, live, before, terms.costs).to_dict())
    if evidence.verdict != "worse" or evidence.margin(critical_z()) < 0:
        return None
    lift = evidence.lift
    found = (
        f" On the journal as it stands, it is worse by {figure(lift.value, lift, '+')} an episode "
        f"({span(lift, '+')}), on {evidence.episodes:,} episodes. Retrain again for a new policy."
    )
    with folder.changing():
        if folder.serving != live.id:
            return None
        event = step_back(
            folder, found, verdict="worse", lift=asdict(lift), episodes=evidence.episodes
        )
    return outcome(folder, event)
