"""Hold episodes out of training, and judge the finished policy on them."""

from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from nextbest.api.findings import findings, with_warnings
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.targets.kinds import served
from nextbest.evaluation.targets.target import describe
from nextbest.files import strict_json, write_whole
from nextbest.logs.log import Log
from nextbest.policies.policy import Policy
from nextbest.progress import note
from nextbest.report.page import Names, write_report
from nextbest.runs.config import Config
from nextbest.runs.folder import EVALUATION, REPORT, read_metrics
from nextbest.runs.learned import remember

FEWEST_HELD = 10  # episodes; fewer would give no verdict, and are better learned from
WAY_OUT = "Judge the run on other episodes with nextbest evaluate."


@dataclass(frozen=True)
class Split:
    whole: Log
    learned: Log
    held: Log | None = None
    reason: str = ""  # why nothing is held out


def hold_out(log: Log, config: Config) -> Split:
    if not config.holdout:
        return Split(log, log, reason=f"No episode was held out, since --holdout is 0. {WAY_OUT}")
    if config.holdout_by == "time" and not log.columns.time:
        note("With no --time column, the latest episodes are the last in the file.")
    held = round(config.holdout * log.size.episodes)
    if held < FEWEST_HELD or held == log.size.episodes:
        reason = f"The log is too small to split, so all of it was learned from. {WAY_OUT}"
        return Split(log, log, reason=reason)
    return Split(log, *log.split(config.holdout, config.holdout_by, config.seed))


def judge(split: Split, policy: Policy, folder: Path, seed: int, executor: Executor) -> Evaluation:
    """Judge the policy, and leave the evaluation and the report in its folder."""
    remember(split.whole, split.learned, policy, folder)
    evaluation, differences = Evaluation(warnings=[split.reason], reason=split.reason), None
    if split.held is not None:
        target = served(policy, split.held)
        held = Judge(split.held, policy.manifest.gamma, seed, executor)
        evaluation, differences = findings(held, target), held.contrast(target)
    evaluation = with_warnings(evaluation, split.whole)
    write_whole(folder / EVALUATION, strict_json(evaluation.to_dict(), indent=1) + "\n")
    scope = "episodes that it did not learn from"
    names = Names(describe(policy), scope, str(split.whole.columns.reward))
    write_report(folder / REPORT, evaluation, names, differences, read_metrics(folder))
    return evaluation
