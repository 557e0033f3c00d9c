"""`train`: from a log to a run folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from nextbest.api.baselines import Baseline
from nextbest.api.holdout import Split, hold_out
from nextbest.api.inputs import paths_read
from nextbest.api.judging import judge_run
from nextbest.api.learn import Recipe, Trained
from nextbest.api.read import noted, read_log, refuse_columns, with_outcomes
from nextbest.api.run import Run
from nextbest.api.stages import learn_with_stages
from nextbest.auto.cautious import cautious_obstacle
from nextbest.errors import InputError
from nextbest.evaluation.targets.staged import Stage
from nextbest.files import PathLike
from nextbest.learners.own import learner_section, own_learner
from nextbest.learners.registry import check_fits, parse_learner
from nextbest.limited.accounts import Accounts
from nextbest.limited.learn import check_limits
from nextbest.logs.log import Log
from nextbest.logs.past import succeeding, with_history
from nextbest.outputs import RULE_FILES, check_folder
from nextbest.parallel import connect
from nextbest.policies.policy import Policy
from nextbest.progress import advance, note
from nextbest.runs.config import Config, merged, parse_config, read_toml, section
from nextbest.runs.fingerprints import content_digest
from nextbest.runs.folder import check_free, claim, publish, stored_request
from nextbest.sources.opening import is_path
from nextbest.tables.layout import REWARD
from nextbest.training.dataset import Dataset, check_learnable
from nextbest.training.history import choose_history
from nextbest.training.learner import Learner


def train(
    log: Any,
    out: PathLike,
    *,
    learner: Any = None,
    sampler: str | Mapping[str, Any] | None = None,
    gamma: float | None = None,
    holdout: float | None = None,
    holdout_by: str | None = None,
    history: bool | None = None,
    cautious: bool | None = None,
    costs: Mapping[str, float] | str | None = None,
    budget: float | str | None = None,
    limit: str | Sequence[str] | None = None,
    limits: Sequence[Mapping[str, Any]] | None = None,
    against: Policy | PathLike | None = None,
    against_always: Any = None,
    against_choice: str | None = None,
    hidden_bias: float | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    cluster: str | None = None,
    **columns: Any,
) -> Run:
    """Fit a policy, save it in the folder `out`, and judge it.

    `log` is a Log, or a source to read with the column flags. `learner` and `sampler` are a name,
    or the settings of that section of a config file. `learner` may also be one of your own.
    Without a `holdout`, the policy learns from every episode, and most of them also judge.
    """
    folder = Path(out).expanduser()
    check_free(folder, resume, overwrite, [*paths_read(log, against), config])
    asked, own = learner_section(learner)
    given: dict[str, Any] = {
        "gamma": gamma,
        "holdout": holdout,
        "holdout_by": holdout_by,
        "seed": seed,
        "history": history,
        "cautious": cautious,
    }
    given |= {"against_always": against_always, "against_choice": against_choice}
    given |= {"against": against if is_path(against) else None, "hidden_bias": hidden_bias}
    given |= {"costs": costs, "budget": budget, "limit": limit, "limits": limits}
    given_sections = {"learner": asked, "sampler": section(sampler)}
    # What is given overrides the file, which overrides the run that is resumed.
    stored = stored_request(folder).get("settings", {}) if resume else {}
    values = merged(stored, read_toml(config), given | given_sections)
    settings = parse_config(values | {"columns": {}})
    method = parse_learner(settings.learner) if own is None else own_learner(own, settings.learner)
    baseline = Baseline.asked(settings, against)
    if isinstance(log, Log):
        refuse_columns("train", columns)
    else:
        log = noted(read_log(log, **merged(values, {"columns": columns})["columns"]))
    check_free(folder, resume, overwrite, paths_read(log, baseline.run))
    return train_log(log, folder, settings, method, resume, overwrite, cluster, baseline)


def train_log(
    log: Log,
    folder: Path,
    config: Config,
    learner: Learner,
    resume: bool,
    overwrite: bool,
    cluster: str | None,
    baseline: Baseline,
    fresh: pl.Expr | None = None,
    tried: tuple[Stage, ...] = (),
    items_of: Policy | None = None,
) -> Run:
    """`fresh` selects the episodes that may judge, and `tried` are candidates that were on trial.

    With `items_of`, the policy chooses from that one's items in place of the log's.
    """
    if learner.name == "rules":
        check_folder(folder, RULE_FILES)
    log = baseline.read(with_outcomes(log, config.all_limits))
    baseline.target(log)  # so that a baseline that cannot be judged is refused before learning
    check_fits(learner.name, log.actions)
    if config.cautious and (obstacle := cautious_obstacle(config, learner, log.actions)):
        raise InputError(f"--cautious {obstacle}.")
    settings = config.model_dump(mode="json", exclude={"learner"}) | {
        "columns": log.columns.given(),
        "learner": learner.model_dump(mode="json"),
    }
    request = {"settings": settings, "log": _outline(log)}
    split = hold_out(log, config, fresh, tried)
    check_learnable(split.learned, config.gamma, config.sampler)
    if config.history:
        split = _with_history(split, config.gamma, baseline.run)
    accounts = Accounts.of(split.whole, config.costs or {}, config.all_limits)
    if accounts.limits:
        check_limits(accounts, learner, config.gamma, config.sampler)
    with connect(cluster) as executor, claim(folder, request, resume, overwrite) as workspace:
        judged = split.held.size.episodes if split.held else 0
        recipe = Recipe(config, learner, accounts, executor, judged, fresh, baseline.run, items_of)

        def learn(data: Dataset) -> Trained:
            policy, fitted = trained = recipe.learn(data, workspace)
            if fitted.stopped:
                note(fitted.stopped)
            settings["learner"] = fitted.learner.model_dump(mode="json")
            if not config.cautious:  # which sets its own anew for each log
                settings["sampler"] = policy.manifest.sampler.model_dump(mode="json")
            publish(policy, folder, settings)
            advance("Preparing the verdict")
            return trained

        (policy, _), understudies = learn_with_stages(split, recipe, learn)
        return Run(folder, policy, judge_run(split, recipe, policy, understudies, baseline, folder))


def _with_history(split: Split, gamma: float, rival: Policy | None) -> Split:
    """Chosen once, as the verdict needs the same columns on the episodes that judge."""
    history = choose_history(split.learned, gamma)
    if rival and (its := rival.manifest).history and split.whole.table.origin:
        history = succeeding(history, its.history, its.columns, split.whole.columns)
    recalled = "; ".join(recall.words for recall in history.recalls)
    note(f"From each episode's past, the policy recalls: {recalled or 'nothing that rows lack'}.")
    whole = with_history(split.whole, history)
    learned = whole if split.learned is split.whole else with_history(split.learned, history)
    held = split.held and with_history(split.held, history)
    return replace(split, whole=whole, learned=learned, held=held)


def _outline(log: Log) -> dict[str, Any]:
    """Enough to notice that a resumed run was given another log."""
    reward = log.parts.select(pl.col(REWARD).sum()).sum().item()
    found = {"rows": log.size.rows, "features": list(log.features), "total reward": f"{reward:.9g}"}
    return found | {"contents": content_digest(log)}
