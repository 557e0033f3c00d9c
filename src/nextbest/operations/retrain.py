"""`retrain`: learn again as the live policy did, with its journal, and promote what is better.

A candidate that the journal cannot judge goes on trial. It was learned before the episodes of its
trial, so it is a stage of forward validation for the next verdict, and one that really ran.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from nextbest.api.fit import Recipe, Succession
from nextbest.api.read import noted, read_log, with_outcomes
from nextbest.api.train import fit_into
from nextbest.api.verdict import Baseline
from nextbest.data.columns import Columns
from nextbest.data.exclusions import without_copies
from nextbest.data.layout import STEP
from nextbest.data.log import Log
from nextbest.errors import InputError, NotYetError
from nextbest.evaluation.stages import Stage
from nextbest.files import PathLike, locked
from nextbest.journal.format import ServedId
from nextbest.learners.auto import parse_learner
from nextbest.learners.cautious import is_out_of_reach
from nextbest.learners.learner import Learner
from nextbest.learners.own import learner_section, own_learner
from nextbest.operations.gate import (
    TO_CHANGE,
    GateEvidence,
    LiveTerms,
    Promotion,
    live_settings,
    obstacles,
)
from nextbest.operations.live_folder import Event, LiveFolder
from nextbest.operations.promote import can_prove, live_folder, settle
from nextbest.operations.review import review
from nextbest.operations.unseen import Period, current_period, served_since
from nextbest.outputs import CANDIDATE, KEPT, REPORT
from nextbest.policy.items import ItemPolicy
from nextbest.policy.learned import begun, journal_of, unseen_by
from nextbest.policy.limits import Limit
from nextbest.policy.loading import load
from nextbest.policy.policy import Policy
from nextbest.policy.run_folder import check_free, stored_request
from nextbest.progress import note
from nextbest.significance import FEWEST_EFFECTIVE
from nextbest.sources.journals import journal_paths
from nextbest.sources.registry import each_of
from nextbest.spec import Spec, merged, parse_spec, read_toml

# What an earlier verdict was asked. This one is against the live policy.
BASELINES = ("against", "against_always", "against_choice")
TRY_IT = (
    " It looks better, but the journal seldom acts as it would. To gather that evidence, serve "
    "or decide with --control {} --share 0.3, or a higher --explore."
)

MOST_STAGES = 12  # the latest; older candidates are too unlike the new one to speak for it
# Of the time that a candidate learned from. A change's estimated moment moves a little each week.
AFTER_THE_CHANGE = 0.75


def retrain(
    live: PathLike,
    log: Any = None,
    *,
    journal: PathLike | None = None,
    learner: Any = None,
    config: PathLike | None = None,
    keep_old: bool = False,
    **columns: Any,
) -> Promotion:
    """Train again with the live policy's settings and journal, and promote what is better.

    Only episodes that the live policy did not learn from judge the result. Before that, the
    last promotion is judged again, and rolled back if the journal now shows it to be clearly worse.

    Args:
        live: The folder that is served.
        log: Other logs to learn from too.
        journal: The journal, if it is not in the live folder.
        learner: In place of the live policy's, as `train` takes it.
        config: A TOML file that overrides the live policy's settings.
        keep_old: Whether to learn also from before a change in the rewards.
        **columns: Column flags that override the live policy's.

    Returns:
        The outcome, as `promote` gives it.

    Example:
        >>> _ = nextbest.promote("run", "live")
        >>> reversed_tastes = offers.with_columns(paid=3 - pl.col("paid"))
        >>> nextbest.retrain("live", reversed_tastes).promoted
        True
    """
    folder = live_folder(live)
    serving = load(folder.path).id
    out, lock = folder.path / CANDIDATE, folder.path / KEPT
    reads = [log, journal, config, columns.get("action_features")]
    folder.check(reads)
    check_free(out, False, True, reads)
    lock.mkdir(exist_ok=True)
    # Retrains take turns on policies/, since `changing` locks the live folder itself.
    with locked(lock, wait=False) as free:
        if not free:
            return Promotion(False, "Another retrain of this folder is running.", serving)
        with folder.changing():
            rival = load(folder.kept(str(folder.serving)))
        asked, custom = learner_section(learner)
        file, terms = read_toml(config), LiveTerms.of(folder, rival)
        values = _settings(folder, rival, {"learner": asked}, file, columns)
        settings = parse_spec(values | {"columns": {}})
        if terms.costs and settings.costs != terms.costs:
            raise InputError(f"--config {config} has other costs than the live policy. {TO_CHANGE}")
        new_items = "action_features" in (flags := merged(file.get("columns", {}), columns))
        method = (
            own_learner(custom, settings.learner) if custom else parse_learner(settings.learner)
        )
        path, baseline = folder.journal(journal), Baseline(rival)
        try:
            whole = noted(_read(log, path, values["columns"]))
        except NotYetError as error:
            return Promotion(False, f"There is nothing to learn from yet: {error}", rival.id)
        named = _named_features(folder, rival, flags, whole)
        whole = baseline.read(without_copies(whole, named))
        settings = _with_reward_renamed(settings, rival.manifest.columns.reward, whole)
        period = current_period(folder, rival, path, whole.columns, keep_old)
        if rolled_back := review(folder, terms, path, period, whole):
            return replace(rolled_back, promoted=False)
        learned, unseen = period.of(whole), unseen_by(rival, whole)
        if not whole.has_propensities and can_prove(learned.where(unseen & begun(whole))):
            unseen &= begun(whole)  # a table without propensities would leave it unproved
        if not new_items and _has_withdrawn(whole, rival):
            # Judge only on decisions that were made after those items were withdrawn.
            unseen &= served_since(rival, whole)
        if (count := learned.where(unseen).size.episodes) < FEWEST_EFFECTIVE:
            reason = f"Only {count} episodes with rewards are new to the live policy. Try later."
            return Promotion(False, reason, rival.id)
        tried = tried_stages(folder, learned, period, settings, method)
        for stage in tried:
            learned = Baseline(stage.policy).read(learned)
        succession = Succession(unseen, tried, None if new_items else rival)
        learned = with_outcomes(learned, settings.all_limits)
        recipe = Recipe.of(settings, learned, method, baseline, succession)
        run = fit_into(out, recipe, resume=False, overwrite=True)
        if run.policy.id == rival.id:
            return Promotion(False, "Training gave the live policy again.", rival.id, rival.id)
        evaluation, objections = run.evaluation, obstacles(run.policy, terms, path, new_items)
        evidence = GateEvidence.of(evaluation.to_dict())
        out_of_reach = is_out_of_reach(evaluation)
        # After a change, the live policy's exploring is no longer where the doubt is.
        is_stale = period.since > folder.since(rival.id)
        is_needed = is_stale or (learned.size.longest > 1 and (out_of_reach or bool(tried)))
        trial = is_needed and can_be_tried(learned, settings, evidence)
        result = settle(
            folder, run.policy, rival, evidence, objections, since=period.since, trial=trial
        )
        if result.promoted:
            return result
        gain = (evaluation.lift.value or 0) * learned.sign
        looks_better = evaluation.verdict == "unclear" and gain > 0
        if out_of_reach and looks_better and not (trial or evidence.assumed):
            result = replace(result, reason=result.reason + TRY_IT.format(out))
        return replace(result, report=str(out / REPORT))


def _named_features(
    folder: LiveFolder, live: Policy, flags: Mapping[str, Any], log: Log
) -> tuple[str, ...]:
    """Return the features that a user named while knowing which columns are protected."""
    same = set(log.columns.protected) <= set(live.manifest.columns.protected)
    stated = merged(live_settings(folder, live).get("columns", {}) if same else {}, flags)
    return Columns.parse({"features": stated.get("features")}).features or ()


def _has_withdrawn(log: Log, live: Policy) -> bool:
    """Whether the journal's earlier policies had items that the live one lacks."""
    if not (isinstance(live, ItemPolicy) and live.actions.key and (journal := journal_of(log))):
        return False
    served, catalogue = journal.actions.items(), live.catalogue
    return served is not None and any(
        catalogue.label(k) not in catalogue.indices for k in served.to_series()
    )


def _settings(
    folder: LiveFolder, live: Policy, given: dict[str, Any], file: Any, flags: dict[str, Any]
) -> dict[str, Any]:
    """Return the live folder's settings, overridden by a config file and then by keywords."""
    manifest, stored = live.manifest, live_settings(folder, live)
    if stored.get("holdout") == 0:  # the gate needs a verdict
        del stored["holdout"]
    overriding = merged(file, given, {"columns": flags})
    if "name" in overriding.get("learner", {}):  # another learner has other settings
        stored.pop("learner", None)
    # A column that callers have begun to send becomes no feature unasked.
    stated = stored.get("columns", {}).get("features") if folder.is_edited else None
    features = {"columns": {"features": stated or list(manifest.features) or None}}
    values = merged({"columns": {}}, stored, features, overriding)
    return {name: value for name, value in values.items() if name not in BASELINES}


def _read(log: Any, journal: Path, columns: dict[str, Any]) -> Log:
    sources = [] if log is None else each_of(log)
    named = {path.resolve() for each in sources for path in journal_paths(each)}
    if journal.exists() and journal.resolve() not in named:
        try:
            return read_log([*sources, journal], **columns)
        except NotYetError as error:
            if not sources:
                raise
            note(f"note: {error}")
    if not sources:
        raise NotYetError(f"{journal} is not there. Serve this folder, or name a log.")
    return read_log(sources, **columns)


def _with_reward_renamed(settings: Spec, name: str | None, log: Log) -> Spec:
    """A limit may be on the reward, which a journal and a table call by different names."""

    def renamed(limit: Limit) -> Limit:
        sides = {side: log.columns.reward for side in ("of", "per") if getattr(limit, side) == name}
        return limit.model_copy(update=sides | {"name": limit.title}) if sides else limit

    if not (settings.limits and name) or name == log.columns.reward:
        return settings
    return settings.model_copy(update={"limits": tuple(map(renamed, settings.limits))})


def can_be_tried(log: Log, spec: Spec, evidence: GateEvidence) -> bool:
    """Whether a trial may judge it. A cautious step needs none."""
    unsafe = evidence.broken or evidence.unchecked
    return log.actions.is_labelled and not (spec.cautious or unsafe or evidence.verdict == "worse")


def tried_stages(
    folder: LiveFolder, log: Log, period: Period, spec: Spec, learner: Learner
) -> tuple[Stage, ...]:
    """Return the candidates that were learned with these settings, and followed in this log."""
    if not (trials := folder.trials()[-MOST_STAGES:]) or (journal := journal_of(log)) is None:
        return ()
    settings = spec.model_dump(mode="json", exclude={"columns"})
    settings["learner"] = learner.model_dump(mode="json")
    starts = [each.time.timestamp() for each in trials]
    within = journal.seconds.is_between(period.since, period.until)
    served = journal.table.frame.filter(within).group_by(journal.column("policy")).len()
    decisions = dict(journal.table.collect(served).iter_rows())
    tried, followed = [], 0
    for event, start, end in zip(trials, starts, [*starts[1:], math.inf], strict=True):
        count = decisions.get(str(ServedId(str(event.previous), candidate=event.policy)), 0)
        judged = begun(log, start, end)
        if count and _is_current(folder, event, period, settings) and (size := _count(log, judged)):
            tried.append((~begun(log, start), judged, size, event.policy))
            followed += count
    if followed < FEWEST_EFFECTIVE:
        return ()
    total = sum(size for *_, size, _ in tried)
    return tuple(
        Stage(learned, judged, size / total, load(folder.kept(policy)))
        for learned, judged, size, policy in tried
    )


def _is_current(
    folder: LiveFolder, event: Event, period: Period, settings: Mapping[str, Any]
) -> bool:
    time, asked = event.time.timestamp(), stored_request(folder.kept(event.policy))
    alike = all(asked.get("settings", {}).get(name) == each for name, each in settings.items())
    return alike and time - period.since >= AFTER_THE_CHANGE * (time - (event.since or 0))


def _count(log: Log, episodes: pl.Expr) -> int:
    return int(log.parts.select((episodes & (pl.col(STEP) == 0)).sum()).sum().item())
