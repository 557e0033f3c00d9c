"""Write the manual's reference of commands, Python names and settings: `make reference`.

The words come from `--help` and the docstrings, so change them there.
"""

import inspect
import json
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import typer

import nextbest
from nextbest import cli, lspi
from nextbest.cli.help import JOBS, TOPICS, entry, sections
from nextbest.cli.options import COLUMN_FLAGS
from nextbest.data.recipe import Joined, Outcome
from nextbest.learners.auto import parse_learner
from nextbest.learners.registry import LEARNERS
from nextbest.policy.limits import Limit
from nextbest.policy.samplers import Sampler
from nextbest.rl.live.config import Exploration, Live, Outline
from nextbest.spec import Spec

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by `make reference`. Change the --help or the docstring, not this page. -->"
SECTION = re.compile(r"\n\n(Args|Attributes|Returns|Example):\n")
# Of these classes, only these members are public. Of the others, all that have a docstring are.
MEMBERS = {
    "Evaluation": ["scores", "tables", "to_dict"],
    "Log": ["summary", "tables"],
    "Policy": ["decide", "predict", "with_limits", "with_items", "save", "id"],
    "PolicyLearner": ["fit", "predict", "predict_proba", "effect", "score"],
    "Samples": ["from_log"],
    **dict.fromkeys(["Custom", "OneHot", "Polynomial", "Radial", "RMax", "Tiles"], ()),
}
RESULTS = {"Decision", "Evaluation", "InputError", "Log", "Model", "Policy", "Run", "Solution"}
RESULTS |= {"TrainingData"}  # nextbest makes these, so they show no arguments


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in lines)


def cell(text):
    """Inside a table, only an entity gives a bar both on a git host and in the site."""
    parts = text.split("`")
    parts[::2] = (part.replace("|", "&#124;").replace("*", r"\*") for part in parts[::2])
    parts[1::2] = (
        f"<code>{code.replace('|', '&#124;')}</code>" if "|" in code else f"`{code}`"
        for code in parts[1::2]
    )
    return "".join(parts)


def with_code(text):
    """Mark the flags in a text of --help as code, which also keeps them on one line."""
    return re.sub(r"(?<![`\w])--[a-z][a-z-]*", r"`\g<0>`", text)


def parts(docstring):
    """A docstring's prose, and its sections by title."""
    prose, *rest = SECTION.split(inspect.cleandoc(docstring or ""))
    return prose, {a: textwrap.dedent(b) for a, b in zip(rest[::2], rest[1::2], strict=True)}


def entries(section):
    found = re.findall(r"^(\**\w+): (.*(?:\n +.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in found}


def commands():
    yield "# Commands"
    yield (
        "This page holds what `nextbest COMMAND --help` prints. Results go to standard output, and "
        "progress, notes and warnings to standard error. `--json` gives [one JSON object]"
        "(outputs.md#json). Bad input exits with status 2, and any verdict with 0. Several names "
        "in one flag are separated by commas."
    )
    defined = typer.main.get_command(cli.app).commands
    for job, names in JOBS.items():
        yield f"## {job}"
        for name in names:
            command = defined[name]
            takes_columns = set(COLUMN_FLAGS) <= {each.name for each in command.params}
            yield f"### {name}"
            yield f"```text\nnextbest {name} {' '.join(command.collect_usage_pieces(None))}\n```"
            yield with_code(inspect.cleandoc(command.help))
            main, other = [], []
            for title, parameters in sections(command).items():
                for each in parameters:
                    written, meaning = entry(each)
                    row = f"`{written}`", with_code(meaning)
                    if title in ("Arguments", "Main options"):
                        main.append(row)
                    elif not (takes_columns and each.name in COLUMN_FLAGS):
                        other.append(row)
            yield table(["main options", "meaning"], main)
            if other:
                yield table(["other options", "meaning"], other)
            if takes_columns:
                yield "It also takes all the [column flags](#column-flags)."
    yield "## Column flags"
    yield (
        "These say what a log's columns are. Each is also a Python keyword, and a key under "
        "`[columns]`, with `_` for `-`. [Prepare a log](../guides/logs.md) is the guide."
    )
    own = {each.name: entry(each) for each in defined["inspect"].params}
    for title, names in TOPICS.items():
        flags = [own[name] for name in names.split() if name in COLUMN_FLAGS]
        if flags:
            yield table([title.lower(), "meaning"], [(f"`{a}`", with_code(b)) for a, b in flags])


def signature(name, thing):
    """As a call, without annotations."""
    given = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    call = textwrap.fill(f"{name}{inspect.Signature(bare)}", 80, subsequent_indent="    ")
    return f"```python\n{call}\n```"


def described(name, thing, level):
    yield f"{'#' * level} {name}"
    if callable(thing) and name.split(".")[-1] not in RESULTS:
        yield signature(name, thing)
    prose, titled = parts(thing.__doc__)
    yield prose
    for title, text in titled.items():
        if title == "Example":
            yield f"```pycon\n{text}\n```"
        elif title == "Returns":
            yield f"**Returns:** {text}"
        else:
            header = ["argument" if title == "Args" else "attribute", "meaning"]
            yield table(header, [(f"`{key}`", said) for key, said in entries(text).items()])
    if inspect.isclass(thing):
        own = [key for key, value in vars(thing).items() if key[0] != "_" and is_member(value)]
        for member in MEMBERS.get(thing.__name__, own):
            yield from described(f"{name}.{member}", getattr(thing, member), level + 1)


def is_member(value):
    return (inspect.isroutine(value) or isinstance(value, property)) and bool(value.__doc__)


def introduction(module):
    prose = inspect.getdoc(module).split("\n\n")
    return (f"```pycon\n{each}\n```" if each.startswith(">>>") else each for each in prose)


def python():
    yield "# Python"
    yield (
        "These names are public, and `help()` shows the same text. Everything else under "
        "`nextbest.` is internal. Notes go to the logger `nextbest`."
    )
    yield from introduction(nextbest)
    names = sorted([*nextbest.__all__, "PolicyLearner"])
    for title, is_wanted in (("Functions", str.islower), ("Classes", lambda n: not n.islower())):
        yield f"## {title}"
        for name in filter(is_wanted, names):
            yield from described(name, getattr(nextbest, name), 3)
    yield "## nextbest.lspi"
    yield from introduction(lspi)
    for name in lspi.__all__:
        yield from described(f"lspi.{name}", getattr(lspi, name), 3)


def meanings(kind):
    """Of each setting, from the class that declares it or from one of its bases."""
    found = {}
    for base in reversed(kind.__mro__):
        found |= entries(parts(base.__doc__)[1].get("Attributes", ""))
    return found


def default(field):
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    return "" if value in (None, (), {}) else f"`{json.dumps(value)}`"


def keys(kind, said, skip=(), no_default=()):
    """A setting that has no description is a KeyError."""
    rows = [
        (f"`{key}`", "" if key in no_default else default(field), said[key])
        for key, field in kind.model_fields.items()
        if key not in skip
    ]
    return table(["key", "default", "meaning"], rows)


def arguments(function):
    return entries(parts(function.__doc__)[1]["Args"])


def learners():
    """Each setting once, under the learners that share it."""
    found = defaultdict(dict)
    for name in LEARNERS:
        kind = type(parse_learner({"name": name}))
        for key, field in kind.model_fields.items():
            if key != "name":
                found[key, meanings(kind)[key]][name] = default(field)
    shared = defaultdict(list)
    for (key, meaning), defaults in found.items():
        usual = max(values := list(defaults.values()), key=values.count)
        odd = [f"{value} for `{name}`" for name, value in defaults.items() if value != usual]
        shared[tuple(defaults)].append((f"`{key}`", "; ".join([usual, *odd]), meaning))
    for names, rows in shared.items():
        yield f"### {', '.join(names)}"
        yield table(["key", "default", "meaning"], rows)


def settings():
    yield "# Settings"
    yield (
        "`--config` reads a TOML file. A flag overrides the file, and an unknown key is an error. "
        "A run's `config.toml` holds the settings that give that run again."
    )
    yield "## Training"
    yield "These keys come before any section."
    yield keys(Spec, arguments(nextbest.train), {"columns", "learner", "sampler"}, {"gamma"})
    yield "## `[columns]`"
    yield "Each [column flag](commands.md#column-flags) is a key here, with `_` for `-`."
    titled = {"[[tables]]": Joined, "[outcome]": Outcome, "[[limits]]": Limit, "[sampler]": Sampler}
    for title, kind in titled.items():
        yield from (f"## `{title}`", parts(kind.__doc__)[0], keys(kind, meanings(kind)))
    yield "## `[learner]`"
    yield (
        "`name` picks [a learner](../methods/learners.md), and is `auto` by default. Some defaults "
        "differ in a live run, and for `dqn` on a log of several steps. A run's `config.toml` and "
        "`metrics.jsonl` show what was used."
    )
    yield from learners()
    yield "## Learning live"
    yield "`online` takes these keys, with `[learner]`, `[sampler]` and the two sections below."
    yield keys(Outline, arguments(nextbest.online), {"learner", "live", "exploration", "sampler"})
    for title, kind in {"[live]": Live, "[exploration]": Exploration}.items():
        yield from (f"### `{title}`", parts(kind.__doc__)[0], keys(kind, meanings(kind)))


def pages():
    """The text that each page should have."""
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([next(text := page()), NOTICE, *text]) + "\n"
        for page in (commands, python, settings)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
