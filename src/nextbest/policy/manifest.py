"""policy.json, which holds everything that serving needs beside the model, and saving a policy.

A reader or a kill meets the old policy or the new. The switch is the rename of policy.json. The new
model is written before it under a name of its own, where `load` finds it until it has taken the
place of policy.onnx. A policy that is one small tree also gets rules.txt and rules.sql.
"""

from contextlib import suppress
from hashlib import sha256
from operator import not_
from pathlib import Path

from pydantic import Field

from nextbest.data.actions.kinds import Actions
from nextbest.data.columns import Columns
from nextbest.data.history import History
from nextbest.data.kinds import Kind
from nextbest.data.privacy import showable
from nextbest.data.spellings import label_of
from nextbest.files import write_whole
from nextbest.outputs import (
    CONFIG,
    EVALUATION,
    LEARNED,
    MANIFEST,
    MODEL,
    REPORT,
    RULES_SQL,
    RULES_TEXT,
    check_folder,
    remove_own,
    write_own,
)
from nextbest.policy.effects import EffectModel
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.profile import Profile
from nextbest.policy.limits import Limit, Prices
from nextbest.policy.reasons.sql import SqlWriter
from nextbest.policy.reasons.tree import Rule, Tree, as_text, rules_of
from nextbest.policy.samplers import Sampler
from nextbest.settings import Settings

FORMAT_VERSION = 1

EXPLORES = "\nThe policy also explores: it overrules these rules at random on some decisions.\n"


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    learner: str
    gamma: float
    columns: Columns
    features: dict[str, Kind]
    spellings: dict[str, str] = {}  # noqa: RUF012 (Pydantic copies defaults)
    actions: Actions
    sampler: Sampler
    encoder: Encoder
    item_encoder: Encoder | None = None  # where actions are items
    catalogue: str = ""  # their table, as Parquet in base64
    model_sha256: str = ""  # ties the two files together; set when they are saved
    # Each of these is left out while it is empty, so a policy without them keeps its id.
    costs: dict[str, float | str] = Field(default_factory=dict, exclude_if=not_)
    limits: tuple[Limit, ...] = Field((), exclude_if=not_)
    prices: Prices | None = Field(None, exclude_if=not_)
    history: History | None = Field(None, exclude_if=not_)
    rules: Tree | None = Field(None, exclude_if=not_)  # where the model is one small tree
    # Those columns of the rules that have a dot in their name, but are no field of another.
    dotted: tuple[str, ...] = Field((), exclude_if=not_)
    # What it learned from, for reasons and drift. It changes no decision, and so not the id.
    profile: Profile | None = Field(None, exclude_if=lambda kept: kept is None)
    effects: EffectModel | None = Field(None, exclude_if=lambda kept: kept is None)  # nor does this

    @property
    def id(self) -> str:
        """A hash of everything that a decision depends on."""
        return sha256(self.model_dump_json(exclude={"profile", "effects"}).encode()).hexdigest()[
            :12
        ]

    def sql(self) -> tuple[str | None, str | None]:
        """The rules as SQL, or else the reason why they have none."""
        assert self.rules is not None
        writer = SqlWriter(
            self.inputs,
            self.encoder.vocabularies,
            self.spellings,
            self.actions.by_index(None),
            self.columns.available,
            self.dotted,
        )
        reason = writer.obstacle(self.rules)
        return None if reason else writer.expression(self.rules), reason

    def common_labels(self, column: str) -> frozenset[str]:
        """Return the labels that answers may show. An old run holds rare ones too."""
        vocabulary = self.encoder.vocabularies.get(column)
        if self.profile is None or vocabulary is None:
            return frozenset()
        return showable(self.profile.columns[column].shares, len(vocabulary.labels))

    @property
    def inputs(self) -> dict[str, Kind]:
        """What the model sees: the caller's `features`, and what is worked out from a history."""
        return self.features | self.history.kinds if self.history else self.features


def rules_of_run(manifest: Manifest) -> list[Rule]:
    if manifest.rules is None:
        return []
    names = [label_of(label) for label in manifest.actions.by_index(None)]
    known = manifest.profile.columns if manifest.profile else {}
    flags: dict[str, Kind] = {n: "boolean" for n, x in known.items() if set(x.quantiles) == {0, 1}}
    return rules_of(
        manifest.rules, manifest.inputs | flags, names, bool(manifest.columns.available)
    )


def rule_files(manifest: Manifest) -> dict[str, str]:
    """The text of each file, by its name."""
    if manifest.rules is None:
        return {}
    text = as_text(rules_of_run(manifest)) + EXPLORES * manifest.sampler.explores
    sql, reason = manifest.sql()
    if sql is None:
        return {RULES_TEXT: f"{text}\nThere is no {RULES_SQL}: {reason}\n"}
    return {RULES_TEXT: text, RULES_SQL: sql}


def staged_model(folder: Path, model_sha256: str) -> Path:
    return folder / f".nextbest-{model_sha256[:16]}.onnx"


def save_policy(folder: Path, manifest: Manifest, model: bytes, learned: bytes) -> None:
    """Write a policy's files, after removing those that described another policy.

    `learned` is the record of the episodes that the model learned from, if there is one. It comes
    along, so that a copy is not judged on them either.
    """
    rules = rule_files(manifest)
    check_folder(folder, [MANIFEST, MODEL, *rules, *[LEARNED] * bool(learned)])
    before = _manifest_in(folder)
    if before is None or before.id != manifest.id:
        remove_own(folder, [REPORT, EVALUATION])
    remove_own(folder, [RULES_SQL, RULES_TEXT])
    if before is None or before.model_sha256 != manifest.model_sha256:
        remove_own(folder, [CONFIG, LEARNED])
    if learned:
        write_whole(folder / LEARNED, learned)

    write_whole(staged := staged_model(folder, manifest.model_sha256), model)
    write_whole(folder / MANIFEST, manifest.model_dump_json(indent=1) + "\n")
    staged.replace(folder / MODEL)
    for name, text in rules.items():
        write_own(folder, name, text)
    for abandoned in folder.glob(staged_model(folder, "*").name):
        abandoned.unlink(missing_ok=True)


def _manifest_in(folder: Path) -> Manifest | None:
    with suppress(OSError, ValueError):
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    return None
