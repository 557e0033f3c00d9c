"""`train`: from a source and its flags to a Run, in memory or in a folder."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from nextbest.api.fit import UNDERSTOOD, Recipe, fit
from nextbest.api.read import noted, paths_read, read_source, refuse_columns, with_outcomes
from nextbest.api.run import Run, write_run
from nextbest.api.verdict import Baseline
from nextbest.data.log import Log
from nextbest.errors import InputError
from nextbest.evaluation.kinds.registry import Function
from nextbest.files import PathLike
from nextbest.learners.auto import parse_learner
from nextbest.learners.own import learner_section, own_learner
from nextbest.outputs import RULE_FILES, check_folder
from nextbest.parallel import INLINE, connect
from nextbest.policy.limits import Costs
from nextbest.policy.policy import Policy
from nextbest.policy.run_folder import check_free, claim, stored_request
from nextbest.progress import reworded
from nextbest.sources.pieces import is_path
from nextbest.spec import merged, parse_spec, read_toml, section


def train(
    log: Any,
    out: PathLike | None = None,
    *,
    learner: Any = None,
    sampler: str | Mapping[str, Any] | None = None,
    gamma: float | None = None,
    holdout: float | None = None,
    holdout_by: str | None = None,
    history: bool | None = None,
    cautious: bool | None = None,
    costs: Costs | str | None = None,
    budget: float | str | None = None,
    limit: str | Sequence[str] | None = None,
    limits: Sequence[Mapping[str, Any]] | None = None,
    against: Policy | PathLike | Function | None = None,
    against_always: Any = None,
    against_choice: str | None = None,
    hidden_bias: float | None = None,
    seed: int | None = None,
    title: str | None = None,
    units: str | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    cluster: str | None = None,
    **columns: Any,
) -> Run:
    """Learn a policy from a log, and judge whether it is better than the rule that made the log.

    Args:
        log: A `Log`, or a source as `read_log` takes it.
        out: The run folder to write. Without one, the run is only in memory until it is saved.
        learner: A learner's name, a mapping of its settings, or an object of your own with a
            method `fit`. By default, `auto` picks one.
        sampler: How scores become a choice: "greedy", "epsilon", "softmax" or "top-k", or a
            mapping of settings.
        gamma: What a reward one step later is worth. By default that is 1 where most episodes end
            and their totals differ, and otherwise 0.99.
        holdout: The share of episodes kept for evaluation. By default the policy learns from all
            of them, and forward validation judges it; but a large log, a split by time and
            `cautious` each keep a share.
        holdout_by: "random", or "time" to keep the latest episodes.
        history: Whether the policy also goes by an episode's earlier actions and rewards.
        cautious: Whether to leave the old rule only as far as the log can prove.
        costs: What each action costs in the reward's units, as a mapping or as "email=0.25,call=4".
            A cost may also be a column, or a number times one, as in "0.05*basket".
        budget: The most that an episode may cost, on average.
        limit: The most times that actions may be taken in an episode, on average, as "call=0.3" or
            a list of such texts.
        limits: Limits in their general form: mappings with `actions`, `of`, `per`, and `at_most`
            or `at_least`.
        against: A policy or run folder to take the lift over, in place of the old rule.
        against_always: Or one action, taken in every row.
        against_choice: Or the name of a column that holds an action for each row.
        hidden_bias: The most that something unlogged may have changed the odds of an action, as a
            factor. The interval is widened to allow for it.
        seed: Makes the result repeatable; 0 by default.
        title: Of the report.
        units: Of the reward, such as "€" or "days".
        config: A TOML file of settings, which the keywords override.
        resume: Whether to go on from the checkpoint in `out`.
        overwrite: Whether to replace a run in `out`.
        cluster: The address of a Dask scheduler to share the work with.
        **columns: The roles of a source's columns, as `read_log` takes them.

    Returns:
        A `Run`, with the policy and the verdict on it.

    Example:
        >>> dear = nextbest.train(offers, learner="table", costs={"call": 3}, **columns)
        >>> dear.policy.decide({"member": False}).action
        'email'
    """
    folder = None if out is None else Path(out).expanduser()
    if folder:
        check_free(folder, resume, overwrite, [*paths_read(log, against), config])
    elif resume or overwrite:
        raise InputError("resume and overwrite are about a run folder. Name one as `out`.")
    named, own = learner_section(learner)
    given = {
        "learner": named,
        "sampler": section(sampler),
        "gamma": gamma,
        "holdout": holdout,
        "holdout_by": holdout_by,
        "history": history,
        "cautious": cautious,
        "costs": costs,
        "budget": budget,
        "limit": limit,
        "limits": limits,
        "against": against if is_path(against) else None,
        "against_always": against_always,
        "against_choice": against_choice,
        "hidden_bias": hidden_bias,
        "seed": seed,
        "title": title,
        "units": units,
    }
    # What is given overrides the file, which overrides the run that is resumed.
    stored = stored_request(folder) if folder and resume else {}
    values = merged(stored.get("settings", {}), read_toml(config), given)
    spec = parse_spec(values | {"columns": {}})
    method = parse_learner(spec.learner) if own is None else own_learner(own, spec.learner)
    baseline = Baseline.asked(spec, against)
    if isinstance(log, Log):
        refuse_columns("train", columns)
        log = with_outcomes(log, spec.all_limits)
    else:
        log = noted(
            read_source(log, merged(values, {"columns": columns})["columns"], spec.all_limits)
        )
    released = "log" in stored and UNDERSTOOD not in stored["log"]
    recipe = Recipe.of(spec, log, method, baseline, released=released)
    with connect(cluster) as executor, reworded(log.worded):
        if folder is None:
            return fit(recipe, executor=executor)
        return fit_into(folder, recipe, resume, overwrite, executor)


def fit_into(
    folder: Path, recipe: Recipe, resume: bool, overwrite: bool, executor: Executor = INLINE
) -> Run:
    """`fit`, with checkpoints in the folder. An earlier policy stays until this is judged."""
    check_free(folder, resume, overwrite, paths_read(recipe.log, recipe.baseline.run))
    if recipe.learner.name == "rules":
        check_folder(folder, RULE_FILES)
    with claim(folder, recipe.request, resume, overwrite) as workspace:
        return write_run(fit(recipe, workspace, executor), folder)
