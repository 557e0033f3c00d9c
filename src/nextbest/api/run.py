"""A finished run, and `open_run`, which gives one back from its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nextbest.display import Output, as_html, as_tables
from nextbest.errors import InputError
from nextbest.evaluation.result import Evaluation
from nextbest.files import PathLike
from nextbest.outputs import EVALUATION
from nextbest.policies.policy import Policy
from nextbest.policies.rulebook import rules_of_run
from nextbest.runs.folder import read_metrics
from nextbest.runs.loading import load
from nextbest.runs.verdicts import stored_verdict

UNJUDGED = "This run holds no verdict. Judge it with nextbest evaluate."


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, its policy, and the verdict on it."""

    folder: Path
    policy: Policy
    evaluation: Evaluation

    def tables(self, output: Output = "polars") -> dict[str, Any]:
        """Those of its evaluation, with any "rules" and the "updates" of a network."""
        updates = [each for each in read_metrics(self.folder) if each.get("event") == "update"]
        own = as_tables({"rules": self._rules(), "updates": updates}, output)
        return self.evaluation.tables(output) | own

    def _repr_html_(self) -> str:
        said = f"Policy {self.policy.id}, learned by {self.policy.manifest.learner}."
        own = as_html(
            f"Run in {self.folder}", [said], as_tables({"rules": self._rules()}, "polars")
        )
        return own + self.evaluation._repr_html_()

    def _rules(self) -> list[dict[str, Any]]:
        return [
            {"if": " and ".join(rule.conditions), "then": rule.actions[0], "share": rule.share}
            for rule in rules_of_run(self.policy.manifest)
        ]


def open_run(folder: PathLike) -> Run:
    """The Run that `train` gave when it wrote this folder."""
    policy, folder = load(folder), Path(folder).expanduser()
    if not (stored := stored_verdict(folder)):
        return Run(folder, policy, Evaluation(warnings=[UNJUDGED], reason=UNJUDGED))
    try:
        return Run(folder, policy, TypeAdapter(Evaluation).validate_python(stored))
    except ValidationError:
        raise InputError(
            f"{folder / EVALUATION} is damaged. Restore it from a copy, or open the policy alone "
            "with nextbest.load."
        ) from None
