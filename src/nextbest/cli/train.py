from typing import Annotated, Any

from typer import Option

from nextbest.cli import options

LEARNERS = "auto, dqn, c51, qr-dqn, trees, table, lspi, ddpg, td3, sac, reinforce or slate-q"


@options.with_columns
def train(
    log: options.LogPath,
    out: options.Out,
    learner: Annotated[str | None, Option(metavar="NAME", help=f"{LEARNERS}.")] = None,
    gamma: options.Gamma = None,
    holdout: Annotated[
        float | None, Option(metavar="SHARE", help="Episodes kept for the verdict; 0.3 by default.")
    ] = None,
    holdout_by: Annotated[
        str | None, Option(metavar="random|time", help="With time, the latest are held out.")
    ] = None,
    seed: options.Seed = None,
    config: options.ConfigFile = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    cluster: options.Cluster = None,
    json: options.Json = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Learn a policy from a log, and judge it on held-out episodes."""
    from nextbest.api.train import gather_config, train_with
    from nextbest.cli import terminal
    from nextbest.cli.verdict import show_verdict
    from nextbest.logs.read import read_log
    from nextbest.runs.config import section

    given = {"gamma": gamma, "holdout": holdout, "holdout_by": holdout_by, "seed": seed}
    sections = {"columns": columns, "learner": section(learner)}
    settings = gather_config(out, config, resume, overwrite, given | sections)
    try:
        with terminal.working():
            read = read_log(log, **settings.columns.given())
            terminal.warn(read.notes, "note")
            run = train_with(read, out, settings, resume, overwrite, cluster)
    except KeyboardInterrupt:
        terminal.err.print("Stopped. Add --resume to go on.")
        raise
    show_verdict(run.evaluation, json)
    terminal.err.print(f"Saved the policy in {out}.")
