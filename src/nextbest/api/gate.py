"""What a run must show before it takes the place of the policy in service."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from scipy.special import ndtri

from nextbest.api.terms import LiveTerms
from nextbest.errors import listing
from nextbest.evaluation.result import USUAL_ERRORS, Estimate, figure, span
from nextbest.journal.features import FeatureTypes
from nextbest.journal.format import opened_to_read, parsed
from nextbest.journal.rows import last_number, stored_batches
from nextbest.policies.policy import Policy
from nextbest.tables.kinds import interchangeable
from nextbest.tables.spellings import label_of
from nextbest.tables.table import fold

FALSE_PASSES = 0.025  # the chance that one try passes a policy that is no better: a verdict's own
TO_CHANGE = "To change the live terms, edit the live folder's config.toml, or pass --force."
REQUESTS_SEEN = 2_000  # the latest, which show what columns callers send


@dataclass(frozen=True)
class Promotion:
    """What `promote`, `retrain` or `rollback` did."""

    promoted: bool
    reason: str
    policy: str | None  # the id of the policy that is in service now
    candidate: str | None = None
    verdict: str | None = None
    lift: Estimate = field(default_factory=Estimate)
    report: str | None = None  # the path of the page that shows the verdict

    def to_dict(self) -> dict[str, Any]:
        """Return it as `--json` prints it."""
        return asdict(self)


@dataclass(frozen=True)
class GateEvidence:
    """How a run fared against the policy in service, or against the old rule where none is."""

    verdict: str
    lift: Estimate
    episodes: int
    reason: str
    broken: list[str]  # limits
    proviso: str = ""  # what the verdict takes on trust
    unchecked: tuple[str, ...] = ()  # limits on an outcome that is too often unknown
    earlier: int | None = None  # the episodes of a verdict that was tried first, and is a try too
    standard_error: float = 0.0  # of the lift's sampling noise, without its allowances

    @classmethod
    def of(cls, evaluation: dict[str, Any]) -> "GateEvidence":
        """Read an evaluation as it is stored."""
        limits = evaluation.get("limits", [])
        broken = [each["name"] for each in limits if each["holds"] is False]
        figures = Estimate(**evaluation["lift"]), evaluation["episodes"]
        return cls(
            evaluation["verdict"],
            *figures,
            evaluation["reason"],
            broken,
            evaluation.get("proviso", ""),
            tuple(each["name"] for each in limits if not each.get("checked", True)),
            standard_error=stored_error(evaluation, "lift"),
        )


def stored_error(evaluation: dict[str, Any], name: str) -> float:
    """Return the standard error of a figure, or 0 if it has no interval.

    Earlier releases stored none. Their whole interval then counts as noise, which is cautious.
    """
    if "standard_errors" in evaluation:
        return float(evaluation["standard_errors"].get(name, 0))
    return (Estimate(**evaluation[name]).half_width or 0) / USUAL_ERRORS


def errors_needed(tries: int) -> float:
    """Return by how many standard errors try number `tries` against one policy must win.

    The first is a plain verdict, and try k has 1 / (k (k - 1)) of its chance of error. Those add up
    to 1, so all the tries together pass a policy that is no better at most 5% of the time.
    """
    return float(-ndtri(FALSE_PASSES / max(tries * (tries - 1), 1)))


def decide(evidence: GateEvidence, rival: str, tries: int) -> tuple[bool, str]:
    """Return whether it passes, and why."""
    lift = evidence.lift
    if evidence.broken:
        return False, f"It would break the limit {listing(evidence.broken)}."
    if evidence.unchecked:
        return False, (
            f"The limit {listing(evidence.unchecked)} could not be checked, since its outcome is "
            'too often unknown. Send it in "metrics" with every reward, as 0 where there is none; '
            "if it comes late, set --reward-wait."
        )
    if lift.value is None or lift.low is None or lift.high is None:
        return False, f"Its verdict against {rival} is unclear. {evidence.reason}"
    shown = f"{figure(lift.value, lift, '+')} an episode ({span(lift, '+')})"
    if evidence.verdict == "worse":
        return False, f"It is worse than {rival}, by {shown}."
    if evidence.verdict != "better":
        why = f" {evidence.reason}" if lift.sign else ""
        return False, f"It is not clearly better than {rival}: the lift is {shown}.{why}"
    # The interval's near end must clear 0 by the further standard errors that this try needs.
    clearance = min(abs(lift.low), abs(lift.high))
    further = (errors_needed(tries) - errors_needed(1)) * evidence.standard_error
    if clearance < further:
        needed = math.copysign(abs(lift.value) + further - clearance, lift.value)
        return False, (
            f"It leads {rival} by {shown}, which could be luck after {tries} tries. It needs "
            f"{figure(needed, lift, '+')}, or more episodes."
        )
    won = f"It is better than {rival}, by {shown}, on {evidence.episodes:,} episodes."
    return True, f"{won} {evidence.proviso}".rstrip()


def obstacles(run: Policy, terms: LiveTerms, journal: Path, new_items: bool = False) -> list[str]:
    """Return sentences on what the run would change beyond its decisions, and on the way out.

    `new_items` says that the user has named the run's items as those to serve from now on.
    """
    live = terms.live
    if unlike := _differences(run, live, journal):
        return [*unlike, "Update its callers, and then promote it with --force."]
    if dropped := terms.dropped_by(run.manifest):
        return [*dropped, f"Train it with that too. {TO_CHANGE}"]
    if not new_items and (added := run.items_beyond(live)):
        return [
            f"It would offer items that the live policy does not: {listing(added)}.",
            "Give the two the same items with nextbest catalogue, or pass --force.",
        ]
    return []


def _differences(run: Policy, live: Policy, journal: Path) -> list[str]:
    """Return sentences on why callers of the one might not be served by the other."""
    new, old, differences = run.manifest, live.manifest, []
    if not new.actions.is_like(old.actions):
        nouns = new.actions.noun, old.actions.noun
        if nouns[0] == nouns[1]:
            nouns = f"{nouns[0]} ({new.columns.action})", f"others ({old.columns.action})"
        differences.append(f"It chooses {nouns[0]}, but the live policy chooses {nouns[1]}.")
    elif new.actions.is_labelled:
        labels, known = (set(map(label_of, each.actions.by_index(None))) for each in (new, old))
        if added := sorted(labels - known):
            differences.append(
                f"It has actions that callers have never been given: {listing(added)}."
            )
        if dropped := sorted(known - labels):
            differences.append(f"It lacks actions that the live policy has: {listing(dropped)}.")
    sent = _sent(journal, run) | set(map(fold, old.features))
    if sent and (unsent := [name for name in new.features if fold(name) not in sent]):
        differences.append(
            f"It reads columns that the live policy does not, and that no recent request held: "
            f"{listing(unsent)}."
        )
    for name, kind in new.features.items():
        if not interchangeable(was := old.features.get(name, kind), kind):
            differences.append(f'It reads "{name}" as a {kind}, but the live policy as a {was}.')
    if old.features and new.columns.minimize != old.columns.minimize:
        differences.append(
            "One of the two lowers its reward, with --minimize, and the other raises it."
        )
    return differences


def _sent(journal: Path, run: Policy) -> set[str]:
    if not journal.exists():
        return set()
    types = FeatureTypes(run.manifest.features)
    with opened_to_read(journal) as sql:
        for batch in stored_batches(sql, journal, max(last_number(sql) - REQUESTS_SEEN, 0)):
            types.count(parsed(batch["features"]))
    return {fold(each.name) for each in types.features.values() if each.sorts}
