"""rules.txt and rules.sql, for a policy that is one small tree."""

from pathlib import Path

from nextbest.actions.choices import Choices
from nextbest.files import write_whole
from nextbest.policies.manifest import Manifest
from nextbest.reasons.rules import as_text, rules_of
from nextbest.reasons.sql import SqlWriter
from nextbest.tables.spellings import label_of

RULES_TEXT, RULES_SQL = "rules.txt", "rules.sql"
EXPLORES = "\nThe policy also explores: it overrules these rules at random on some decisions.\n"


def write_rules(folder: Path, manifest: Manifest) -> None:
    """Another policy's rules never stay beside this one."""
    tree, actions, available = manifest.rules, manifest.actions, manifest.columns.available
    if tree is None or not isinstance(actions, Choices):
        for name in (RULES_TEXT, RULES_SQL):
            (folder / name).unlink(missing_ok=True)
        return
    names = [label_of(label) for label in actions.labels]
    text = as_text(rules_of(tree, manifest.inputs, names, masked=available is not None))
    write_whole(folder / RULES_TEXT, text + EXPLORES * manifest.sampler.explores)
    sql = SqlWriter(manifest.inputs, actions.labels, available).expression(tree)
    write_whole(folder / RULES_SQL, sql)
