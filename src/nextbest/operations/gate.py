"""What a run must show before it takes the place of the policy in service.

It must keep the live folder's terms, serve the same callers, and win by more than chance, on
evidence that assumes nothing of the old rule.
"""

import math
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from scipy.special import ndtri

from nextbest.data.columns import Columns
from nextbest.data.kinds import interchangeable
from nextbest.data.spellings import label_of
from nextbest.data.table import fold
from nextbest.errors import InputError, listing
from nextbest.evaluation.result import Estimate, figure, span
from nextbest.journal.features import FeatureTypes
from nextbest.journal.format import opened_to_read, parsed
from nextbest.journal.rows import last_number, stored_batches
from nextbest.operations.live_folder import LiveFolder
from nextbest.outputs import CONFIG, LEARNED, UNEDITED
from nextbest.policy.limits import COST, Costs, Limit, Terms, labelled
from nextbest.policy.loading import stored_verdict
from nextbest.policy.manifest import Manifest
from nextbest.policy.policy import Policy
from nextbest.policy.run_folder import stored_request
from nextbest.significance import USUAL_ERRORS
from nextbest.spec import merged, read_toml

LIMIT_KEYS = ("budget", "limit", "limits")

FALSE_PASSES = 0.025  # the chance that one try passes a policy that is no better: a verdict's own
TO_CHANGE = "To change the live terms, edit the live folder's config.toml, or pass --force."
REQUESTS_SEEN = 2_000  # the latest, which show what columns callers send


def live_settings(folder: LiveFolder, live: Policy) -> dict[str, Any]:
    """Return the settings that the live policy was asked for, or those of an edited config.toml.

    Limits and protected columns that came with a later policy hold too, since the file's owner
    cannot have meant to drop them.
    """
    manifest, (trained, asked) = live.manifest, _trained_with(live)
    if _terms(trained).all_limits != manifest.limits:  # as `with_limits` leaves it
        trained = {key: value for key, value in trained.items() if key not in LIMIT_KEYS}
        trained |= manifest.model_dump(mode="json", include={"limits"})
    if not folder.is_edited:
        return merged(trained | {"learner": asked, "costs": _costs(folder, manifest) or None})
    edited, before = read_toml(folder.path / CONFIG), tomllib.loads(folder.unedited().decode())
    keeps_auto = asked.get("name") == "auto" and edited.get("learner") == before.get("learner")
    if keeps_auto or edited.get("learner") in (None, trained.get("learner")):
        edited["learner"] = asked  # the file names only the winner of a race
    stated = [_subject(x, manifest) for each in (before, edited) for x in _terms(each).all_limits]
    later = [
        each.model_dump(mode="json")
        for each in manifest.limits
        if _subject(each, manifest) not in stated
    ]
    protected = {*_protected(edited), *(set(manifest.columns.protected) - set(_protected(before)))}
    costs = None if "costs" in before else _costs(folder, manifest)
    return merged(
        {"columns": {} if "columns" in edited else trained.get("columns", {})},
        {"costs": costs or None},
        edited,
        {"limits": [*(_terms(edited).limits or ()), *later] if later else None},
        {"columns": {"protected": sorted(protected) or None}},
    )


def _trained_with(policy: Policy) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the policy's config.toml, and the learner that was asked for."""
    folder = policy.folder
    assert folder is not None
    manifest = policy.manifest  # all that is known of one from `init`, or of two files alone
    trained = manifest.model_dump(mode="json", include={"gamma", "limits"})
    trained["columns"] = manifest.columns.given()
    for name in (CONFIG, UNEDITED):
        if (folder / LEARNED).exists() and (folder / name).exists():
            trained = read_toml(folder / name)
    asked = stored_request(folder).get("settings", trained)
    return trained, asked.get("learner", {})


def _protected(settings: Mapping[str, Any]) -> tuple[str, ...]:
    named = settings.get("columns", {}).get("protected", ())
    return Columns.parse({"protected": named}, "columns").protected


def _costs(folder: LiveFolder, live: Manifest) -> dict[str, float | str]:
    """Return the costs in force. Those of the last promotion outlast a policy that lacks them."""
    for each in reversed(folder.lineage()):
        if each.event == "promoted":
            stand = each.policy == live.id or not live.costs
            return each.costs if each.costs and stand else live.costs
    return live.costs


def _terms(settings: Mapping[str, Any]) -> Terms:
    return Terms.parse({key: settings.get(key) for key in ("costs", *LIMIT_KEYS)})


@dataclass(frozen=True)
class LiveTerms:
    """What the gate holds a run to. Only an edit of config.toml or --force changes it."""

    live: Policy
    costs: Costs
    limits: tuple[Limit, ...]
    protected: tuple[str, ...]

    @classmethod
    def of(cls, folder: LiveFolder, live: Policy) -> "LiveTerms":
        settings = live_settings(folder, live)
        terms = _terms(settings)
        return cls(live, terms.costs or {}, terms.all_limits, _protected(settings))

    def dropped_by(self, run: Manifest) -> list[str]:
        """Return a sentence for each limit or protected column that the run does not keep."""
        dropped = [
            f"It does not keep the live policy's limit {self._worded(limit)}."
            for limit in self.limits
            if not self._is_kept(limit, run)
        ]
        protected = set(map(fold, run.columns.protected))
        if open_ := [name for name in self.protected if fold(name) not in protected]:
            dropped.append(f"It does not protect {listing(open_)}, as the live policy does.")
        return dropped

    def _is_kept(self, limit: Limit, run: Manifest) -> bool:
        """Whether the run has a limit on the same thing that is at least as tight."""
        if COST in (limit.of, limit.per) and run.costs != self.costs:
            return False
        live, bound = self.live.manifest, self._bound(limit)
        bounds = run.prices.bounds if run.prices else [each.bound for each in run.limits]
        for other, other_bound in zip(run.limits, bounds, strict=True):
            if _subject(other, run) != _subject(limit, live):
                continue
            if limit.bound is None and other.bound is None:  # both are what the old rule had
                return True
            if bound is None or other_bound is None:
                continue
            if limit.sign * (other_bound - bound) <= 0:
                return True
        return False

    def _bound(self, limit: Limit) -> float | None:
        manifest = self.live.manifest
        if limit.bound is None and manifest.prices and limit in manifest.limits:
            return manifest.prices.bounds[manifest.limits.index(limit)]
        return limit.bound

    def _worded(self, limit: Limit) -> str:
        bound = self._bound(limit)
        return f'"{limit.title}"' if bound is None else limit.worded(bound)


def _subject(limit: Limit, run: Manifest) -> tuple[Any, ...]:
    """Return what a limit is on, however it is spelled, and whatever the reward is called."""
    reward = fold(run.columns.reward or "reward")
    sides = [name and fold(name) for name in (limit.of, limit.per)]
    actions: Any = limit.actions
    if actions:
        with suppress(InputError):  # it names an action that this run lacks
            labels = labelled(run.actions, "A limit on actions").labels
            counted = zip(labels, limit.counted(run.actions), strict=True)
            actions = {label_of(label) for label, counts in counted if counts}
    return limit.sign, actions, *("reward" if name == reward else name for name in sides)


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
    assumed: bool = False  # whether it rests on estimated propensities, and so proves nothing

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
            assumed=evaluation.get("propensities") == "estimated",
        )

    @property
    def is_proved(self) -> bool:
        return self.verdict == "better" and not self.assumed

    def margin(self, errors: float) -> float:
        """Return how far the interval would clear 0 if it were this many standard errors wide."""
        clearance = min(abs(self.lift.low or 0), abs(self.lift.high or 0))
        return clearance - (errors - errors_needed(1)) * self.standard_error


def verdict_of(policy: Policy) -> dict[str, Any]:
    """Return the policy's stored evaluation, or nothing if it has none."""
    return stored_verdict(policy.folder) if policy.folder else {}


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
    if evidence.assumed:
        return False, (
            f"It leads {rival} by {shown}, but only on an assumption: the log has no propensities, "
            "so something outside its columns may have made that lead."
        )
    if (margin := evidence.margin(errors_needed(tries))) < 0:
        needed = math.copysign(abs(lift.value) - margin, lift.value)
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
