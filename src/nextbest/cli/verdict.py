"""A verdict in the terminal."""

from nextbest.cli import terminal
from nextbest.errors import counted
from nextbest.evaluation.result import Estimate, Evaluation
from nextbest.evaluation.wording import TITLES, figure, span


def show_verdict(evaluation: Evaluation, json: bool = False) -> None:
    if json:
        terminal.print_json(evaluation.to_dict())
        terminal.warn(evaluation.warnings)
        return
    terminal.out.print(f"Verdict: {evaluation.verdict}. {evaluation.reason}")
    if evaluation.estimator:
        rows = {
            "logged": evaluation.logged,
            "other run": evaluation.against,
            "policy": evaluation.policy,
            "lift": evaluation.lift,
        }
        terminal.out.print()
        cells = [_row(name, found) for name, found in rows.items() if found]
        terminal.print_table(["per episode", "value", "95% interval"], cells, "lrr")
        terminal.out.print(
            f"\nBy the {TITLES[evaluation.estimator]} estimate, on "
            f"{counted(evaluation.episodes, 'episode')} "
            f"(effective sample size {evaluation.effective_sample_size or 0:,.0f})."
        )
    terminal.warn(warning for warning in evaluation.warnings if warning != evaluation.reason)


def _row(name: str, found: Estimate) -> tuple[str, str, str]:
    sign = "+" if name == "lift" else ""
    return name, figure(found.value, found, sign), span(found, sign)
