from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nextbest.cli import options, terms


@options.with_columns
def evaluate(
    log: options.LogPath,
    run: Annotated[
        Path | None, Option("--run", metavar="RUN", help="Judge a run, with its columns.")
    ] = None,
    choice: Annotated[
        str | None, Option(metavar="COLUMN", help="Or the actions in this column.")
    ] = None,
    always: Annotated[
        str | None, Option(metavar="ACTION", help="Or one action, in every row.")
    ] = None,
    uniform: Annotated[
        bool, Option("--uniform", help="Or any available action, at random.")
    ] = False,
    against: options.Against = None,
    against_always: options.AgainstAlways = None,
    against_choice: options.AgainstChoice = None,
    hidden_bias: options.HiddenBias = None,
    gamma: Annotated[
        float | None, Option(help="What a reward one step later is worth; the run's, or 0.99.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="An HTML report to write.")] = None,
    costs: terms.Costs = None,
    budget: terms.Budget = None,
    limit: terms.Limits = None,
    config: options.ConfigFile = None,
    cluster: options.Cluster = None,
    json: options.Json = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Say whether a policy beats the rule that made a log."""
    from nextbest.api.evaluate import evaluate
    from nextbest.cli import terminal
    from nextbest.cli.verdict import show_verdict

    with terminal.working():
        evaluation = evaluate(
            log,
            run,
            choice=choice,
            always=always,
            uniform=uniform,
            against=against,
            against_always=against_always,
            against_choice=against_choice,
            hidden_bias=hidden_bias,
            gamma=gamma,
            report=report,
            costs=costs,
            budget=budget,
            limit=limit or None,
            config=config,
            cluster=cluster,
            **columns,
        )
    show_verdict(evaluation, json)
    if report:
        terminal.err.print(f"Wrote the report to {report}.")
