"""Flags that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

LogPath = Annotated[
    list[str],
    Argument(
        metavar="LOG...",
        help="Past decisions: a file, folder, glob, journal, database or s3:// path, or several.",
    ),
]
Rows = Annotated[list[str], Argument(metavar="TABLE...", help="The rows to decide on.")]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder, as train writes it.")]
Out = Annotated[Path, Option(metavar="RUN", help="The run folder to write.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Seed = Annotated[
    int | None, Option(min=0, metavar="N", help="Makes the result repeatable; 0 by default.")
]
Draws = Annotated[int | None, Option(min=0, metavar="N", help="Makes random choices repeatable.")]
Gamma = Annotated[
    float | None,
    Option(
        metavar="DISCOUNT",
        help="What a reward one step later is worth; 1 if a log's episodes end and their totals "
        "differ, else 0.99.",
    ),
]
ConfigFile = Annotated[
    Path | None, Option(metavar="FILE.toml", help="Settings. A flag overrides the file.")
]
Resume = Annotated[bool, Option("--resume", help="Go on from the run's last checkpoint.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that the folder holds.")]
Cluster = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to work on.")]

COLUMN_FLAGS = {
    "action": ("COLUMN", "What was done. Several columns make one combined action."),
    "reward": ("COLUMN", "What it earned: the number that you want more of."),
    "episode": ("COLUMN", "Links the decisions about one case, if there are several."),
    "time": ("COLUMN", "When the decision was made. It also orders an episode's rows."),
    "propensity": ("COLUMN|P", "The logged action's chance, such as 1/3; otherwise estimated."),
    "available": ("COLUMN", "The actions allowed in the row, as a list or as a|b."),
    "weight": ("COLUMN", "A sampling weight: how many cases the row stands for."),
    "count": ("COLUMN", "The row stands for this many equal cases, as if it were repeated."),
    "unit": ("COLUMN", "What was assigned as one, such as a store. It is kept together."),
    "metrics": ("COLUMNS", "Other outcomes, judged beside the reward; never features."),
    "minimize": ("", "A lower reward is better."),
    "terminal": ("COLUMN", "True where the episode really ended."),
    "truncated": ("COLUMN|all", "True where the episode was only cut off."),
    "max_steps": ("N", "An episode with this many decisions was cut off."),
    "next_action": ("COLUMN", "Names the following action of a chain."),
    "end_marker": ("VALUE", "What --next-action holds at the end of a chain."),
    "next_prefix": ("PREFIX", "Rows carry their next state, as next_x beside x."),
    "features": ("COLUMNS", "What the policy sees; all other columns by default."),
    "ignore": ("COLUMNS", "Columns that no policy sees. Patterns such as x* work."),
    "after": ("COLUMNS", "Recorded after the decision: no model or check goes by them."),
    "overrule": ("unit,time,period", "Do not work these out from the log."),
    "confounders": ("COLUMNS", "Seen by the old rule and the verdict, but not by the policy."),
    "protected": ("COLUMNS", "Never features. Results are shown by their groups."),
    "segments": ("COLUMNS", "Show the lift by these columns' values, or by quarters of a number."),
    "categorical": ("COLUMNS", "Numbers that are really labels, such as postcodes."),
    "lists": ("COLUMNS", "Text that holds lists, such as north|delta."),
    "text": ("COLUMNS", "Free text, read as words. Most is found without this."),
    "continuous": ("", "The actions are amounts, such as prices."),
    "bounds": ("LOW,HIGH", "The amounts allowed: numbers or columns; else the logged range."),
    "step": ("NUMBER", "Amounts come in these steps, such as 0.25."),
    "action_features": ("FILE", "A table that describes each action."),
    "clicked": ("COLUMN", "For slates: the item taken."),
    "default_reward": ("NUMBER", "What a decision earned if its reward is blank after the wait."),
    "reward_wait": ("TIME", "Leave out decisions younger than this, such as 90s, 2h or 7d."),
    "missing_reward": ("skip", "A blank reward is unknown, and like rows stand in for it."),
    "censored": ("COLUMN", "The reward is a duration, and only a lower bound where this is true."),
    "horizon": ("NUMBER", "Durations count up to this length, in the reward's own unit."),
    "query": ("SQL", "Selects the rows of a database."),
    "date_format": ("FORMAT", "Settles dates such as 03/04/2025: DD/MM/YYYY, or %m/%d/%Y."),
    "encoding": ("NAME", "The encoding of a text file; UTF-8 by default."),
}


def column_flag(name: str) -> Any:
    metavar, meaning = COLUMN_FLAGS[name]
    return Option("--" + name.replace("_", "-"), metavar=metavar or None, help=meaning)


def column(meaning: str) -> Any:
    return Option(metavar="COLUMN", help=meaning)


Against = Annotated[
    Path | None, Option(metavar="RUN", help="Take the lift over this run, not over the log.")
]
AgainstAlways = Annotated[
    str | None, Option(metavar="ACTION", help="Take the lift over one action, in every row.")
]
AgainstChoice = Annotated[
    str | None, Option(metavar="COLUMN", help="Take the lift over the actions in this column.")
]
HiddenBias = Annotated[
    float | None,
    Option(metavar="ODDS", help="Allow for an unlogged cause that moved odds by this factor."),
]
Title = Annotated[str | None, Option(metavar="TEXT", help="The report's heading.")]
Units = Annotated[str | None, Option(metavar="TEXT", help="The reward's unit, such as € or days.")]

Costs = Annotated[
    str | None,
    Option(metavar="ACTION=COST,...", help="Taken off the reward: 4, a column, or 0.05*column."),
]
Budget = Annotated[
    str | None, Option(metavar="COST", help="The most that an episode may cost, on average.")
]
Limits = Annotated[
    list[str] | None,
    Option(
        metavar="ACTIONS=TIMES",
        help="'email|call=0.3' takes these at most 0.3 times an episode. May be repeated.",
    ),
]


Live = Annotated[Path, Argument(metavar="LIVE", help="The folder of the policy in use.")]
Journal = Annotated[Path | None, Option(metavar="FILE", help="If not LIVE/journal.sqlite.")]
Keep = Annotated[str, Option(metavar="COLUMNS", help="Columns to copy beside the answers.")]
Explain = Annotated[bool, Option("--explain", help="Add each decision's three main reasons.")]
Available = Annotated[
    str | None,
    Option(metavar="COLUMN", help='The open actions, if not as in the log; "" opens all.'),
]
Drifting = Annotated[
    str, Option(metavar="COLUMNS", help="Columns that may be unlike those of the log.")
]
Encoding = Annotated[str, Option(metavar="NAME", help="The encoding of a text file.")]
Query = Annotated[str | None, column_flag("query")]
DateFormat = Annotated[str | None, column_flag("date_format")]
Explore = Annotated[float, Option(metavar="SHARE", help="The share of decisions to explore on.")]
Share = Annotated[
    float | None, Option("--share", metavar="SHARE", help="The control's share; 0.1 by default.")
]
Trial = Annotated[
    float | None,
    Option(
        metavar="SHARE",
        help="The share of episodes for a candidate that retrain has put on trial. Twice "
        "--explore by default, and at most 0.5.",
    ),
]
Caps = Annotated[
    list[str] | None,
    Option(
        metavar="ACTIONS=N/PERIOD",
        help="call=500/1d closes an action once it is full for the period. May be repeated.",
    ),
]
Evenly = Annotated[
    bool, Option("--evenly", help="Explore in every row alike, not most where it is in doubt.")
]
At = Annotated[
    str | None,
    Option(metavar="TIME", help="Decide as of then; by default each row's time, or now."),
]
Tables = Annotated[
    Path | None, Option(metavar="FILE.toml", help="Its [[tables]] replace those of the run.")
]


def tables_in(config: Path | None) -> Any:
    if config is None:
        return None
    from nextbest.spec import read_toml

    return read_toml(config).get("columns", {}).get("tables")


def keywords(arguments: dict[str, Any], *own: str) -> dict[str, Any]:
    """A command's `locals()`, less its `own`, as the keywords of the function that it calls.

    A flag that was left out is left out here too, so that it does not overrule a config file.
    """
    given = arguments | arguments.get("columns", {})
    left_out = {"columns", "json", *own}
    return {
        name: value
        for name, value in given.items()
        if name not in left_out and value is not None and value is not False and value != []
    }


def with_columns(command: Callable[..., None]) -> Callable[..., None]:
    """Add the column flags to a command, which gets those that were given as `columns`."""

    @wraps(command)
    def wrapped(**arguments: Any) -> None:
        flags = {name: arguments.pop(name) for name in COLUMN_FLAGS}
        command(**arguments, columns={k: v for k, v in flags.items() if v not in (None, False)})

    own = inspect.signature(command).parameters
    parameters = [own[name] for name in own if name != "columns"]
    wrapped.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [*parameters, *map(_parameter, COLUMN_FLAGS)]
    )
    return wrapped


def _parameter(name: str) -> inspect.Parameter:
    kind, default = (str | None, None) if COLUMN_FLAGS[name][0] else (bool, False)
    annotation: Any = Annotated[kind, column_flag(name)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
