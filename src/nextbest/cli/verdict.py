"""A verdict in the terminal."""

from nextbest.cli import terminal
from nextbest.evaluation.result import Evaluation


def show_verdict(evaluation: Evaluation, json: bool = False) -> None:
    if json:
        terminal.print_json(evaluation.to_dict())
    else:
        terminal.out.print(f"Verdict: {evaluation.verdict}")
        rows = {"logged": evaluation.logged, "policy": evaluation.policy, "lift": evaluation.lift}
        table = [(name, each.value, each.low, each.high) for name, each in rows.items()]
        terminal.print_table(["", "value", "low", "high"], table, "lrrr")
    terminal.warn(evaluation.warnings)
