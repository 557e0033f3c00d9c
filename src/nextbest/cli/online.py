from typing import Annotated

from typer import Option

from nextbest.cli import options
from nextbest.cli.rollout import EnvId, described
from nextbest.learners.registry import learner_names


def online(
    env: EnvId,
    out: options.Out,
    learner: Annotated[
        str | None, Option(metavar="NAME", help=f"auto, {learner_names(live=True)}.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Steps to learn from; 50,000 by default.")
    ] = None,
    gamma: options.Gamma = None,
    seed: options.Seed = None,
    config: options.ConfigFile = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Learn a policy in a Gymnasium environment."""
    import sys
    from contextlib import redirect_stdout

    import jax

    from nextbest.api.online import online
    from nextbest.cli import terminal

    # Handing each small decision to another thread takes longer than making it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # type: ignore[no-untyped-call]
    try:
        with terminal.working(), redirect_stdout(sys.stderr):  # environments print
            run = online(
                env,
                out,
                learner=learner,
                steps=steps,
                gamma=gamma,
                seed=seed,
                config=config,
                resume=resume,
                overwrite=overwrite,
            )
    except KeyboardInterrupt:
        terminal.err.print("Stopped. Add --resume to go on.")
        raise
    if json:
        keys = ("steps", "episodes", "best_step", "mean_return", "returns")
        terminal.print_json({key: getattr(run, key) for key in keys})
    else:
        terminal.out.print(f"The best policy came at step {run.best_step:,} of {run.steps:,}.")
        terminal.out.print(described(run.returns))
    terminal.err.print(f"Saved the policy in {out}.")
