"""`train`: from a log to a run folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from nextbest.api.holdout import hold_out, judge
from nextbest.errors import InputError
from nextbest.evaluation.result import Evaluation
from nextbest.files import PathLike, write_whole
from nextbest.learners.registry import check_fits, parse_learner
from nextbest.logs.log import Log
from nextbest.parallel import connect
from nextbest.policies.policy import Policy
from nextbest.progress import note
from nextbest.runs.config import Config, merged, parse_config, read_toml, section, to_toml
from nextbest.runs.folder import CONFIG, check_free, claim, stored_request
from nextbest.tables.layout import REWARD
from nextbest.training.dataset import prepare
from nextbest.training.fit import fit
from nextbest.training.task import Task, to_policy


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, its policy, and the verdict on it."""

    folder: Path
    policy: Policy
    evaluation: Evaluation


def train(
    log: Log,
    out: PathLike,
    *,
    learner: str | Mapping[str, Any] | None = None,
    sampler: str | Mapping[str, Any] | None = None,
    gamma: float | None = None,
    holdout: float | None = None,
    holdout_by: str | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    cluster: str | None = None,
) -> Run:
    """Fit a policy, save it in the folder `out`, and judge it on held-out episodes.

    `learner` and `sampler` are a name, or the settings of that section of a config file.
    """
    if not isinstance(log, Log):
        raise InputError("train takes a Log. Make one with nextbest.read_log(table, action=...).")
    folder = Path(out).expanduser()
    given = {"gamma": gamma, "holdout": holdout, "holdout_by": holdout_by, "seed": seed}
    sections = {"learner": section(learner), "sampler": section(sampler)}
    settings = gather_config(folder, config, resume, overwrite, given | sections)
    return train_with(log, folder, settings, resume, overwrite, cluster)


def gather_config(
    folder: Path, file: PathLike | None, resume: bool, overwrite: bool, given: Mapping[str, Any]
) -> Config:
    """What is given overrides the file, which overrides the run that is resumed."""
    check_free(folder, resume, overwrite)
    stored = stored_request(folder).get("settings", {}) if resume else {}
    config = parse_config(merged(stored, read_toml(file), given))
    parse_learner(config.learner)
    return config


def train_with(
    log: Log, folder: Path, config: Config, resume: bool, overwrite: bool, cluster: str | None
) -> Run:
    learner = parse_learner(config.learner)
    check_fits(learner, log.actions.kind)
    settings = config.model_dump(mode="json", exclude={"learner"}) | {
        "columns": log.columns.given(),
        "learner": learner.model_dump(mode="json"),
    }
    request = {"settings": settings, "log": _outline(log)}
    split = hold_out(log, config)
    with connect(cluster) as executor:
        data = prepare(split.learned, config.gamma, executor, config.sampler)
        with claim(folder, request, resume, overwrite) as workspace:
            fitted = fit(learner, Task(data, config.seed, workspace))
            if fitted.stopped:
                note(fitted.stopped)
            policy = to_policy(fitted, data, config.sampler)
            policy.save(folder)
            settings["learner"] = fitted.learner.model_dump(mode="json")
            settings["sampler"] = policy.manifest.sampler.model_dump(mode="json")
            write_whole(folder / CONFIG, to_toml(settings))
            return Run(folder, policy, judge(split, policy, folder, config.seed, executor))


def _outline(log: Log) -> dict[str, Any]:
    """Enough to notice that a resumed run was given another log."""
    reward = log.parts.select(pl.col(REWARD).sum()).sum().item()
    return {"rows": log.size.rows, "features": list(log.features), "total reward": f"{reward:.9g}"}
