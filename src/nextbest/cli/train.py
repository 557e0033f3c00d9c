from typing import Annotated, Any

from typer import Option

from nextbest.cli import options, terms
from nextbest.learners.registry import learner_names


@options.with_columns
def train(
    log: options.LogPath,
    out: options.Out,
    learner: Annotated[
        str | None, Option(metavar="NAME", help=f"{learner_names()}; or your own, as module:Class.")
    ] = None,
    gamma: options.Gamma = None,
    holdout: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Keep these episodes for the verdict. By default, all are learned from.",
        ),
    ] = None,
    holdout_by: Annotated[
        str | None, Option(metavar="random|time", help="With time, the latest are held out.")
    ] = None,
    history: Annotated[
        bool, Option("--history", help="Also go by each episode's earlier actions and rewards.")
    ] = False,
    cautious: Annotated[
        bool, Option("--cautious", help="Leave the old rule only as far as this log can prove.")
    ] = False,
    against: options.Against = None,
    against_always: options.AgainstAlways = None,
    against_choice: options.AgainstChoice = None,
    hidden_bias: options.HiddenBias = None,
    seed: options.Seed = None,
    costs: terms.Costs = None,
    budget: terms.Budget = None,
    limit: terms.Limits = None,
    config: options.ConfigFile = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    cluster: options.Cluster = None,
    json: options.Json = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Learn a policy from a log, and say whether it is better."""
    from nextbest.api.train import train
    from nextbest.cli import terminal
    from nextbest.cli.verdict import show_verdict

    try:
        with terminal.working():
            run = train(
                log,
                out,
                learner=learner,
                gamma=gamma,
                holdout=holdout,
                holdout_by=holdout_by,
                history=history or None,  # a flag that is left out does not overrule the config
                cautious=cautious or None,
                against=against,
                against_always=against_always,
                against_choice=against_choice,
                hidden_bias=hidden_bias,
                seed=seed,
                costs=costs,
                budget=budget,
                limit=limit or None,
                config=config,
                resume=resume,
                overwrite=overwrite,
                cluster=cluster,
                **columns,
            )
    except KeyboardInterrupt:
        terminal.err.print("Stopped. Add --resume to go on.")
        raise
    show_verdict(run.evaluation, json)
    terminal.err.print(f"Saved the policy in {out}.")
