"""`train`: from a source and its flags to a Run, in memory or in a folder."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from nextbest.api.baselines import Baseline
from nextbest.api.fit import fit
from nextbest.api.inputs import paths_read
from nextbest.api.read import noted, read_log, refuse_columns
from nextbest.api.recipe import Recipe
from nextbest.api.run import Run, write_run
from nextbest.errors import InputError
from nextbest.files import PathLike
from nextbest.learners.own import learner_section, own_learner
from nextbest.learners.registry import parse_learner
from nextbest.logs.log import Log
from nextbest.outputs import RULE_FILES, check_folder
from nextbest.parallel import INLINE, connect
from nextbest.policies.policy import Policy
from nextbest.runs.folder import check_free, claim, stored_request
from nextbest.runs.spec import merged, parse_spec, read_toml, section
from nextbest.sources.opening import is_path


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
    """Fit a policy and judge it. With `out`, the run is saved in that folder.

    `log` is a Log, or a source to read with the column flags. `learner` and `sampler` are a name,
    or the settings of that section of a config file. `learner` may also be one of your own.
    Without a `holdout`, the policy learns from every episode, and most of them also judge.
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
    }
    # What is given overrides the file, which overrides the run that is resumed.
    stored = stored_request(folder).get("settings", {}) if folder and resume else {}
    values = merged(stored, read_toml(config), given)
    spec = parse_spec(values | {"columns": {}})
    method = parse_learner(spec.learner) if own is None else own_learner(own, spec.learner)
    baseline = Baseline.asked(spec, against)
    if isinstance(log, Log):
        refuse_columns("train", columns)
    else:
        log = noted(read_log(log, **merged(values, {"columns": columns})["columns"]))
    recipe = Recipe.of(spec, log, method, baseline)
    with connect(cluster) as executor:
        if folder is None:
            return fit(recipe, executor=executor)
        return fit_into(folder, recipe, resume, overwrite, executor)


def fit_into(
    folder: Path, recipe: Recipe, resume: bool, overwrite: bool, executor: Executor = INLINE
) -> Run:
    """`fit`, with checkpoints in the folder. An earlier run there stays until this is done."""
    check_free(folder, resume, overwrite, paths_read(recipe.log, recipe.baseline.run))
    if recipe.learner.name == "rules":
        check_folder(folder, RULE_FILES)
    with claim(folder, recipe.request, resume, overwrite) as workspace:
        return write_run(fit(recipe, workspace, executor), folder)
