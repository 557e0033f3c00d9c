"""What the user docs promise, a line each. Run as a module, it adds what is new to the record."""

import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path
from unittest.mock import MagicMock

import typer

import nextbest
from nextbest import cli, lspi
from nextbest.api.online import LiveRun
from nextbest.data.columns import Columns
from nextbest.journal.records import Outcome, Question
from nextbest.learners.auto import parse_learner
from nextbest.learners.registry import LEARNERS
from nextbest.policy.samplers import Sampler
from nextbest.rl.live.config import Exploration, Live, Outline
from nextbest.serving.app import App
from nextbest.spec import Spec

RECORD = Path(__file__).parents[1] / "stored" / "surface.txt"
# The docs show only these members of these classes.
ONLY = {
    "Log": ["summary", "tables"],
    "Policy": ["decide", "id", "predict", "save", "with_items", "with_limits"],
    "InputError": [],
    "RMax": ["__init__"],
    "Tiles": ["__init__"],
}
RESULTS = {
    "Decision",
    "Evaluation",
    "Model",
    "Run",
    "Solution",
    "TrainingData",
}  # users do not construct these
INTERNAL = {"cells", "to_onnx", "headline", "is_provisional", "episode_scores", "slices", "_record"}


def _arguments(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in ("self", "cls") and each.kind is not each.VAR_KEYWORD:
            where = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
            yield f"{name}({each.name}{where}{'' if each.default is each.empty else ', optional'})"


def _python(name, thing):
    if inspect.isfunction(thing):
        yield from _arguments(name, thing)
        return
    yield name
    if not inspect.isclass(thing):
        return
    members = ONLY.get(thing.__name__)
    if members is None:
        members = [member for member in vars(thing) if member[0] != "_" and member not in INTERNAL]
        members += ["__init__"] * (thing.__name__ not in RESULTS)
        if is_dataclass(thing):
            members += [field.name for field in fields(thing) if field.name not in INTERNAL]
    for member in members:
        found = getattr(thing, member, None)
        yield from _python(
            f"{name}.{member}", getattr(found, "__func__", found) if callable(found) else None
        )


def _lines():
    for module in (nextbest, lspi):
        for name in module.__all__:
            yield from _python(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"nextbest.online().{field.name}" for field in fields(LiveRun))
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield from (f"nextbest {name} {flag}" for each in command.params for flag in each.opts)
    for route in App(MagicMock()).routes:
        yield from (f"{method} {route.path}" for method in route.methods - {"HEAD"})
    sections = {"train": Spec, "online": Outline, "[columns]": Columns, "[sampler]": Sampler}
    sections |= {"[live]": Live, "[exploration]": Exploration}
    sections |= {"POST /decide": Question, "POST /reward": Outcome}
    sections |= {f"[learner] {name}": type(parse_learner({"name": name})) for name in LEARNERS}
    for section, settings in sections.items():
        yield from (f"{section}: {key}" for key in settings.model_fields)


def current():
    return set(_lines())


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.touch()
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | current())))
