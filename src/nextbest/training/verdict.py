"""Hold episodes out of training, and judge the finished policy on them."""

from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from nextbest.evaluation.judge import Judge
from nextbest.evaluation.result import Evaluation
from nextbest.files import strict_json, write_whole
from nextbest.logs.log import Log
from nextbest.policies.policy import Policy
from nextbest.progress import note
from nextbest.training.config import Config
from nextbest.training.folder import EVALUATION

FEWEST_HELD = 10


@dataclass(frozen=True)
class Split:
    learned: Log
    held: Log | None = None
    reason: str = ""  # why nothing is held out


def hold_out(log: Log, config: Config) -> Split:
    if not config.holdout:
        return Split(log, reason="No episode was held out, since --holdout is 0.")
    if config.holdout_by == "time" and not log.columns.time:
        note("With no --time column, the latest episodes are the last in the file.")
    held = round(config.holdout * log.size.episodes)
    if held < FEWEST_HELD or held == log.size.episodes:
        return Split(log, reason="The log is too small to split, so all of it was learned from.")
    return Split(*log.split(config.holdout, config.holdout_by, config.seed))


def judge(split: Split, policy: Policy, folder: Path, seed: int, executor: Executor) -> Evaluation:
    if split.held is None:
        evaluation = Evaluation(warnings=[split.reason], reason=split.reason)
    else:
        evaluation = Judge(split.held, policy.manifest.gamma, seed, executor).evaluate(policy)
    write_whole(folder / EVALUATION, strict_json(evaluation.to_dict(), indent=1) + "\n")
    return evaluation
