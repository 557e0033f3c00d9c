"""A finished run, and `open_run`, which gives one back from its folder."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nextbest.display import Output, as_html, as_tables
from nextbest.errors import InputError
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.target import describe
from nextbest.files import PathLike, strict_json, write_whole
from nextbest.outputs import EVALUATION, MANIFEST, METRICS, REPORT, is_own
from nextbest.policy.loading import load, read_manifest, stored_verdict
from nextbest.policy.manifest import rules_of_run
from nextbest.policy.policy import Policy
from nextbest.policy.run_folder import check_free, claim, copy_run, publish, read_metrics
from nextbest.report.contents import ReportContents
from nextbest.report.page import write_report

UNJUDGED = "This run holds no verdict. Judge it with nextbest evaluate."


@dataclass(frozen=True)
class Record:
    """What a run folder holds beside the policy and the verdict."""

    request: dict[str, Any]  # what the run was asked, and on which log
    settings: dict[str, Any]  # those that give its policy again, for config.toml
    metrics: list[dict[str, Any]]
    contents: ReportContents


@dataclass(frozen=True)
class Run:
    """What `train` gives.

    Attributes:
        folder: Where it is saved, or None if it is only in memory.
        policy: The `Policy` that was learned.
        evaluation: The verdict on it.
        step: Where that is `unclear`, a `Run` nearer to the old rule that is `better`, if any is.

    Example:
        >>> run.save("copy").folder.name
        'copy'
    """

    folder: Path | None
    policy: Policy
    evaluation: Evaluation
    step: "Run | None" = None
    # None for an opened run, whose folder holds it.
    _record: Record | None = field(default=None, repr=False, compare=False)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> "Run":
        """Write the run folder that `train` would have written.

        Args:
            folder: Where to write it.
            overwrite: Whether to replace a run that is there.

        Returns:
            The run in that folder.
        """
        folder, record = Path(folder).expanduser(), self._record
        if is_own(folder / MANIFEST):
            there = read_manifest(folder).id == self.policy.id
            if there and self.folder and folder.resolve() == self.folder.resolve():
                return self
            if not overwrite:
                raise InputError(
                    f"{folder} already holds a run. Pass overwrite=True, or name another folder."
                )
        if record is None:
            assert self.folder is not None
            check_free(folder, False, overwrite)
            copy_run(self.folder, self.policy, folder)
            _save_step(self, folder)
            return open_run(folder)
        with claim(folder, record.request, resume=False, overwrite=overwrite):
            write_whole(folder / METRICS, "".join(strict_json(m) + "\n" for m in record.metrics))
            return write_run(self, folder)

    def tables(self, output: Output = "polars") -> dict[str, Any]:
        """Give the run's figures as frames.

        Args:
            output: "polars" or "pandas".

        Returns:
            Those of its evaluation, with any "rules", and the "updates" of a network.
        """
        metrics = self._record.metrics if self._record else read_metrics(self.folder or Path())
        updates = [each for each in metrics if each.get("event") == "update"]
        own = as_tables({"rules": self._rules(), "updates": updates}, output)
        return self.evaluation.tables(output) | own

    def _repr_html_(self) -> str:
        said = f"Policy {self.policy.id}, learned by {self.policy.manifest.learner}."
        own = as_html(
            f"Run in {self.folder or 'memory'}",
            [said],
            as_tables({"rules": self._rules()}, "polars"),
        )
        return own + self.evaluation._repr_html_()

    def _rules(self) -> list[dict[str, Any]]:
        return [
            {"if": " and ".join(rule.conditions), "then": rule.actions[0], "share": rule.share}
            for rule in rules_of_run(self.policy.manifest)
        ]


def write_run(run: Run, folder: Path) -> Run:
    """Into a folder that has been claimed. The report comes last, and marks the run as finished."""
    record = run._record
    assert record is not None
    step = _save_step(run, folder)
    publish(run.policy, folder, record.settings)
    write_whole(folder / EVALUATION, strict_json(run.evaluation.to_dict(), indent=1) + "\n")
    contents = replace(record.contents, policy=describe(run.policy))  # with its folder's name
    write_report(folder / REPORT, run.evaluation, contents, record.metrics)
    return replace(run, folder=folder, step=step)


def _save_step(run: Run, folder: Path) -> Run | None:
    """Its folder is named by its policy, so a finished one that is there is left as it is."""
    if not (run.step and run.evaluation.step):
        return None
    place = folder / run.evaluation.step.folder
    if is_own(place / REPORT):
        return replace(run.step, folder=place)
    return run.step.save(place, overwrite=True)


def open_run(folder: PathLike) -> Run:
    """Open a run folder with its verdict.

    Args:
        folder: The run folder.

    Returns:
        The `Run` that `train` gave. Its verdict is "unclear" if the policy has changed since.

    Example:
        >>> nextbest.open_run("run").evaluation == run.evaluation
        True
    """
    policy, folder = load(folder), Path(folder).expanduser()
    if not (stored := stored_verdict(folder)):
        return Run(folder, policy, Evaluation(warnings=[UNJUDGED], reason=UNJUDGED))
    try:
        evaluation = TypeAdapter(Evaluation).validate_python(stored)
    except ValidationError:
        raise InputError(
            f"{folder / EVALUATION} is damaged. Restore it from a copy, or open the policy alone "
            "with nextbest.load."
        ) from None
    place = folder / evaluation.step.folder if evaluation.step else None
    step = open_run(place) if place and is_own(place / REPORT) else None
    return Run(folder, policy, evaluation, step)
