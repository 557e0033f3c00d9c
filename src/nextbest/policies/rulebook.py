"""rules.txt and rules.sql, for a policy that is one small tree."""

from nextbest.outputs import RULES_SQL, RULES_TEXT
from nextbest.policies.manifest import Manifest
from nextbest.reasons.rules import Rule, as_text, rules_of
from nextbest.tables.spellings import label_of

EXPLORES = "\nThe policy also explores: it overrules these rules at random on some decisions.\n"


def rules_of_run(manifest: Manifest) -> list[Rule]:
    if manifest.rules is None:
        return []
    names = [label_of(label) for label in manifest.actions.by_index(None)]
    return rules_of(manifest.rules, manifest.inputs, names, bool(manifest.columns.available))


def rule_files(manifest: Manifest) -> dict[str, str]:
    """The text of each file, by its name."""
    if manifest.rules is None:
        return {}
    text = as_text(rules_of_run(manifest)) + EXPLORES * manifest.sampler.explores
    sql, reason = manifest.sql()
    if sql is None:
        return {RULES_TEXT: f"{text}\nThere is no {RULES_SQL}: {reason}\n"}
    return {RULES_TEXT: text, RULES_SQL: sql}
