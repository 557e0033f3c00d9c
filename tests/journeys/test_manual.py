"""The manual's examples run and do what it says, its links lead somewhere, and it cannot drift."""

import json
import re
import shlex
from dataclasses import fields
from pathlib import Path

import polars as pl
import pytest
import typer

from nextbest import Evaluation, cli, load
from nextbest.cli import help as layout
from nextbest.worlds import offers
from tools import reference

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
COMMANDS = typer.main.get_command(cli.app).commands
# These need a service or a company, so they have tests of their own.
APART = "guides/service.md", "guides/campaigns.md"


def blocks(page):
    return re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def verdict(folder):
    return json.loads((folder / "run/evaluation.json").read_text())


def check_readme(folder):
    """The truth is that of the same customers, under the policy and at random."""
    found, listed = verdict(folder), pl.read_csv(folder / "list.csv")
    earned = offers.ORDER * offers.chances(pl.read_csv(folder / "offers.csv"))
    chosen = [offers.OFFERS.index(action) for action in listed["action"]]
    true_lift = earned[range(len(chosen)), chosen].mean() - earned.mean()
    assert found["verdict"] == "better"
    assert found["lift"]["low"] < true_lift < found["lift"]["high"]
    assert listed.columns == ["customer", "action", "probability"]


def check_lesson(folder):
    assert verdict(folder)["single"]["verdict"] == "better"
    lapsed = {"age": 41, "region": "north", "member": False, "days_since_order": 150}
    assert load(folder / "run").decide(lapsed).action == "voucher"


def check_limits(folder):
    for name, contacted in (("list.csv", 1500), ("half.csv", 2500)):
        assert (pl.read_csv(folder / name)["action"] != "none").sum() == contacted


def check_sign_off(folder):
    assert set(verdict(folder)["segments"]) == {"region", "age"}
    assert "days_since_order" in (folder / "run/rules.sql").read_text()


CHECKS = {
    "README.md": check_readme,
    "first-policy.md": check_lesson,
    "limits.md": check_limits,
    "sign-off.md": check_sign_off,
}
RUN = [ROOT / "README.md", *sorted(DOCS.glob("lesson/*.md")), *sorted(DOCS.glob("guides/*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in RUN if blocks(page) and not page.as_posix().endswith(APART)],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, command, monkeypatch):
    """In this process, which saves starting one for each line."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            continue
        for line in code.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line)
            assert program == "nextbest"
            command(*arguments)
    if page.name in CHECKS:
        CHECKS[page.name](tmp_path)


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_site_lead_somewhere(name):
    """`make docs` checks the others."""
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / name).read_text()):
        target = ROOT / (file or name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_site_lists_every_page():
    listed = re.findall(r"- (\S+\.md)", (ROOT / "mkdocs.yml").read_text())
    assert sorted(DOCS / name for name in listed) == sorted(DOCS.rglob("*.md"))


def test_the_reference_is_up_to_date():
    for path, text in reference.pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make reference`."


def test_the_reference_names_each_field_of_a_verdict():
    named = re.findall(r"`(\w+)`", (DOCS / "reference/outputs.md").read_text())
    assert {each.name for each in fields(Evaluation)} - set(named) == {"episode_scores"}


def test_each_flag_that_the_manual_names_exists():
    real = {f for c in COMMANDS.values() for p in c.params for f in [*p.opts, *p.secondary_opts]}
    real |= {"--help", "--no-deps", "--retry", "--retry-delay", "--retry-connrefused"}  # others'
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.glob("*/*.md")]
    for page in (page for page in pages if page.parent.name != "contributing"):
        assert set(re.findall(r"--[a-z][a-z-]*", page.read_text())) - real == set(), page


@pytest.mark.parametrize("name", COMMANDS)
def test_help_starts_with_a_few_flags_and_has_each_once(name, command):
    printed = command(name, "--help").stdout
    flags = [each.opts[0] for each in COMMANDS[name].params if each.opts[0].startswith("--")]
    options = printed[re.search(r"^(Main|Other) options:", printed, re.MULTILINE).end() :]
    assert sorted(re.findall(r"^  (--[a-z-]+)", options, re.MULTILINE)) == sorted(flags)
    main = layout.sections(COMMANDS[name]).get("Main options", [])
    assert set(layout.FIRST[name]) <= {each.name for each in main}
    assert len(main) < 10


def test_help_groups_the_commands_by_job(command):
    printed = command("--help").stdout
    assert re.search(r"Run weekly campaigns:\n  plan .*  decide .*  reward ", printed, re.DOTALL)
