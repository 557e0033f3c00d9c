from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nextbest.cli.options import Json, RunPath, Seed

EnvId = Annotated[
    str,
    Argument(
        metavar="ENV_ID", help="Such as CartPole-v1; your own as module:Id-v0 or module:Class."
    ),
]


def rollout(
    run: RunPath,
    env: EnvId,
    observation: Annotated[
        str, Option(metavar="COLUMNS", help="The policy's columns, in the environment's order.")
    ] = "",
    actions: Annotated[
        str, Option(metavar="NAMES", help="The policy's actions, in the environment's order.")
    ] = "",
    episodes: Annotated[int, Option(min=1, metavar="N", help="How many to play.")] = 10,
    seed: Seed = None,
    explore: Annotated[
        float, Option(metavar="EPSILON", help="The share of decisions made at random.")
    ] = 0.0,
    max_steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Cut episodes off after this many steps.")
    ] = None,
    log: Annotated[
        Path | None, Option(metavar="FILE", help="Write the episodes as a log that train reads.")
    ] = None,
    json: Json = False,
) -> None:
    """Play a policy in a Gymnasium environment."""
    import sys
    from contextlib import redirect_stdout

    from nextbest.api.rollout import rollout
    from nextbest.cli import terminal

    with terminal.working(), redirect_stdout(sys.stderr):  # environments print
        played = rollout(
            run,
            env,
            observation=observation,
            actions=actions,
            episodes=episodes,
            seed=seed or 0,
            explore=explore,
            max_steps=max_steps,
            log=log,
        )
    if json:
        figures = {"mean_return": played.mean_return, "returns": played.returns}
        terminal.print_json(figures | ({"columns": played.columns} if log else {}))
    else:
        terminal.out.print(described(played.returns))
    if log:
        terminal.err.print(f"Wrote {log}. Read it with:\n  {_flags(played.columns)}")


def described(returns: list[float]) -> str:
    from nextbest.errors import counted

    return (
        f"Mean return {sum(returns) / len(returns):,.5g} over {counted(len(returns), 'episode')}, "
        f"from {min(returns):,.5g} to {max(returns):,.5g}."
    )


def _flags(columns: dict[str, Any]) -> str:
    import shlex

    from nextbest.tables.columns import flag

    words: list[str] = []
    for role, value in columns.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        words += [flag(role)] if value is True else [flag(role), text]
    return shlex.join(words)
