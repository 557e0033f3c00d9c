"""The layout of --help: what most users need comes first, and the rest is grouped by job."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

# Each command, under its job, with the flags that come first beside those that it requires.
JOBS = {
    "Learn and judge": {
        "inspect": "action reward propensity episode time after",
        "train": "action reward propensity episode time after minimize overwrite",
        "evaluate": "run choice always action reward propensity report",
        "predict": "keep out explain scores",
    },
    "Run weekly campaigns": {
        "plan": "action reward actions out config",
        "decide": "out explore control_column",
        "reward": "campaign time within until",
    },
    "Serve, watch and update": {
        "init": "bounds",
        "serve": "port explore control",
        "promote": "force",
        "monitor": "report",
        "retrain": "reward_wait default_reward",
        "rollback": "",
        "archive": "",
        "catalogue": "",
    },
    "Simulate": {"demo": "out", "simulate": "", "online": "learner steps", "rollout": "episodes"},
}
FIRST = {name: flags.split() for job in JOBS.values() for name, flags in job.items()}
TOPICS = {
    "What to judge": "uniform score",
    "More in the list": "keep explain scores effects over amounts",
    "Costs and limits": "costs budget limit allocate cap",
    "Baselines": "against against_always against_choice hidden_bias",
    "Experiments": "explore evenly control control_column share trial",
    "Learning": "learner gamma history cautious holdout holdout_by keep_old",
    "How the log was made": "action propensity available time unit weight count overrule",
    "Features": "features ignore after confounders protected categorical lists text drifting at",
    "Rewards": "reward minimize metrics missing_reward default_reward reward_wait censored horizon",
    "Episodes": "episode terminal truncated max_steps next_action end_marker next_prefix",
    "Amounts and items": "continuous bounds step action_features clicked",
    "The report": "title units segments",
    "Reading the table": "query date_format encoding zone",
}
FEW = 8  # flags that need no topics


def sections(command: Any) -> dict[str, list[Any]]:
    """A command's parameters under their headings. The manual's reference has the same."""
    left = {each.name: each for each in command.params}
    arguments = [name for name in left if left[name].param_type_name == "argument"]
    needed = [name for name in left if left[name].required]
    names = {"Arguments": arguments, "Main options": [*needed, *FIRST[command.name]]}
    if len(left) - len(arguments) > FEW:
        names |= {title: flags.split() for title, flags in TOPICS.items()}
    found = {
        title: [left.pop(name) for name in wanted if name in left]
        for title, wanted in (names | {"Other options": list(left)}).items()
    }
    return {title: parameters for title, parameters in found.items() if parameters}


def entry(parameter: Any) -> tuple[str, str]:
    """How a parameter is written, and what it means."""
    if parameter.param_type_name == "argument":
        return parameter.metavar, parameter.help
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    note = f" Default: {parameter.default}." if parameter.default else ""
    meaning = parameter.help + (" Required." if parameter.required else note)
    return f"{flags} {parameter.metavar or ''}".strip(), meaning


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        given = (each for each in self.params if each.required or each.param_type_name != "option")
        return [*(entry(each)[0] for each in given), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, parameters in sections(self).items():
            with formatter.section(title):
                formatter.write_dl(list(map(entry, parameters)))


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, names in JOBS.items():
            with formatter.section(job):
                helps = ((name, self.commands[name].help or "") for name in names)
                formatter.write_dl([(name, text.splitlines()[0]) for name, text in helps])
