"""The settings that hold for a live folder, and the terms in them that a successor must keep."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nextbest.errors import InputError, listing
from nextbest.outputs import CONFIG, LEARNED, UNEDITED
from nextbest.policies.limits import COST, Limit, Terms, labelled
from nextbest.policies.manifest import Manifest
from nextbest.policies.policy import Policy
from nextbest.runs.folder import stored_request
from nextbest.runs.live_folder import LiveFolder
from nextbest.runs.spec import merged, read_toml
from nextbest.tables.columns import Columns
from nextbest.tables.spellings import label_of
from nextbest.tables.table import fold

LIMIT_KEYS = ("budget", "limit", "limits")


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
    manifest = (
        policy.manifest
    )  # all that is known of one that came by `init`, or as two files alone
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


def _costs(folder: LiveFolder, live: Manifest) -> dict[str, float]:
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
    costs: Mapping[str, float]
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
            if (
                bound is not None
                and other_bound is not None
                and limit.sign * (other_bound - bound) <= 0
            ):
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
