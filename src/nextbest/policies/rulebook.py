"""rules.txt and rules.sql, for a policy that is one small tree."""

from pathlib import Path

from nextbest.actions.choices import Choices
from nextbest.files import write_whole
from nextbest.policies.manifest import RULE_FILES, RULES_SQL, RULES_TEXT, Manifest
from nextbest.reasons.rules import Rule, as_text, rules_of
from nextbest.reasons.sql import SqlWriter
from nextbest.tables.spellings import label_of

EXPLORES = "\nThe policy also explores: it overrules these rules at random on some decisions.\n"


def rules_of_run(manifest: Manifest) -> list[Rule]:
    if manifest.rules is None or not isinstance(manifest.actions, Choices):
        return []
    names = [label_of(label) for label in manifest.actions.labels]
    return rules_of(manifest.rules, manifest.inputs, names, bool(manifest.columns.available))


def write_rules(folder: Path, manifest: Manifest) -> None:
    """Another policy's rules never stay beside this one."""
    if manifest.rules is None or not isinstance(manifest.actions, Choices):
        for name in RULE_FILES:
            (folder / name).unlink(missing_ok=True)
        return
    text = as_text(rules_of_run(manifest)) + EXPLORES * manifest.sampler.explores
    write_whole(folder / RULES_TEXT, text)
    writer = SqlWriter(manifest.inputs, manifest.actions.labels, manifest.columns.available)
    write_whole(folder / RULES_SQL, writer.expression(manifest.rules))
