"""The settings that hold for a live folder, and the terms in them that a successor must keep."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nextbest.errors import InputError, listing
from nextbest.outputs import CONFIG, LEARNED, UNEDITED
from nextbest.policies.limits import COST, Limit, Terms, labelled
from nextbest.policies.manifest import Manifest
from nextbest.policies.policy import Policy
from nextbest.runs.config import read_toml
from nextbest.runs.folder import stored_request
from nextbest.runs.live_folder import LiveFolder
from nextbest.tables.columns import Columns
from nextbest.tables.spellings import label_of
from nextbest.tables.table import fold

LIMIT_KEYS = ("budget", "limit", "limits")


def live_settings(folder: LiveFolder, live: Policy) -> dict[str, Any]:
    """Those that the live policy was asked for, with the user's edits to the folder's config."""
    settings, config, unedited = _trained_with(live), folder.path / CONFIG, folder.path / UNEDITED
    trained = live.folder is not None and (live.folder / LEARNED).exists()
    base = read_toml(unedited) if unedited.exists() else settings if trained else {}
    edited = read_toml(config) if config.exists() else base
    own, changes = live.manifest, dict[str, Any]()
    if edited.get("learner") not in (
        None,
        base.get("learner"),
    ):  # another learner has other settings
        base, changes["learner"] = base | {"learner": None}, None
    elif live.folder and (asked := stored_request(live.folder).get("settings")):
        changes["learner"] = asked.get("learner")  # config.toml names the winner of a race
    if _terms(settings).all_limits != own.limits:  # as `with_limits` leaves it
        changes |= dict.fromkeys(LIMIT_KEYS) | own.model_dump(mode="json", include={"limits"})
    changes["costs"] = _costs(folder, own) or None
    return _with_edits(settings | changes, base, edited)


def _trained_with(policy: Policy) -> dict[str, Any]:
    assert policy.folder is not None
    for name in (UNEDITED, CONFIG):
        if (policy.folder / LEARNED).exists() and (policy.folder / name).exists():
            return read_toml(policy.folder / name)
    own = policy.manifest  # it came by `init`, or as its two files alone
    stated = own.model_dump(mode="json", include={"gamma", "costs", "limits"})
    return stated | {"columns": own.columns.given()}


def _costs(folder: LiveFolder, live: Manifest) -> dict[str, float]:
    """Those that the last promotion was judged on outlast a policy that lacks them."""
    for each in reversed(folder.lineage()):
        if each.event == "promoted":
            stand = each.policy == live.id or not live.costs
            return each.costs if each.costs and stand else live.costs
    return live.costs


def _with_edits(
    settings: Mapping[str, Any], base: Mapping[str, Any], edited: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings, changed in each key where `edited` differs from `base`."""
    result = dict(settings)
    for key in {**base, **edited}:
        was, now = base.get(key), edited.get(key)
        if isinstance(was, Mapping) and isinstance(now, Mapping) and was != now:
            result[key] = _with_edits(result.get(key, was), was, now)
        elif was != now:
            result[key] = now
    return {key: value for key, value in result.items() if value is not None}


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
        terms, named = _terms(settings), settings.get("columns", {}).get("protected", ())
        protected = Columns.parse({"protected": named}, "columns").protected
        return cls(live, terms.costs or {}, terms.all_limits, protected)

    def dropped_by(self, run: Manifest) -> list[str]:
        """A sentence for each limit or protected column that the run does not keep."""
        found = [
            f"It does not keep the live policy's limit {self._worded(limit)}."
            for limit in self.limits
            if not self._is_kept(limit, run)
        ]
        its = set(map(fold, run.columns.protected))
        if open_ := [name for name in self.protected if fold(name) not in its]:
            found.append(f"It does not protect {listing(open_)}, as the live policy does.")
        return found

    def _is_kept(self, limit: Limit, run: Manifest) -> bool:
        """Whether the run has a limit on the same thing that is at least as tight."""
        if COST in (limit.of, limit.per) and run.costs != self.costs:
            return False
        live, bound = self.live.manifest, self._bound(limit)
        bounds = run.prices.bounds if run.prices else [each.bound for each in run.limits]
        for other, its in zip(run.limits, bounds, strict=True):
            if _subject(other, run) != _subject(limit, live):
                continue
            if limit.bound is None and other.bound is None:  # both are what the old rule had
                return True
            if bound is not None and its is not None and limit.sign * (its - bound) <= 0:
                return True
        return False

    def _bound(self, limit: Limit) -> float | None:
        own = self.live.manifest
        if limit.bound is None and own.prices and limit in own.limits:
            return own.prices.bounds[own.limits.index(limit)]
        return limit.bound

    def _worded(self, limit: Limit) -> str:
        bound = self._bound(limit)
        return f'"{limit.title}"' if bound is None else limit.worded(bound)


def _subject(limit: Limit, run: Manifest) -> tuple[Any, ...]:
    """What a limit is on, however it is spelled. A journal has its own name for the reward."""
    reward = fold(run.columns.reward or "reward")
    sides = [name and fold(name) for name in (limit.of, limit.per)]
    actions: Any = limit.actions
    if actions:
        with suppress(InputError):  # it names an action that this run lacks
            labels = labelled(run.actions, "A limit on actions").labels
            counted = zip(labels, limit.counted(run.actions), strict=True)
            actions = {label_of(label) for label, counts in counted if counts}
    return limit.sign, actions, *("reward" if name == reward else name for name in sides)
