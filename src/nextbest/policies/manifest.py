"""policy.json: everything that serving needs beside the model."""

from hashlib import sha256
from operator import not_

from pydantic import Field

from nextbest.actions.kinds import Actions
from nextbest.features.encoder import Encoder
from nextbest.features.profile import Profile
from nextbest.logs.history import History
from nextbest.logs.privacy import showable
from nextbest.policies.limits import Limit
from nextbest.policies.prices import Prices
from nextbest.policies.samplers import Sampler
from nextbest.reasons.sql import SqlWriter
from nextbest.reasons.tree import Tree
from nextbest.settings import Settings
from nextbest.tables.columns import Columns
from nextbest.tables.kinds import Kind

FORMAT_VERSION = 1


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
    costs: dict[str, float] = Field(default_factory=dict, exclude_if=not_)
    limits: tuple[Limit, ...] = Field((), exclude_if=not_)
    prices: Prices | None = Field(None, exclude_if=not_)
    history: History | None = Field(None, exclude_if=not_)
    rules: Tree | None = Field(None, exclude_if=not_)  # where the model is one small tree
    # Those columns of the rules that have a dot in their name, but are no field of another.
    dotted: tuple[str, ...] = Field((), exclude_if=not_)
    # What it learned from, for reasons and drift. It changes no decision, and so not the id.
    profile: Profile | None = Field(None, exclude_if=lambda kept: kept is None)

    @property
    def id(self) -> str:
        """A hash of everything that a decision depends on."""
        return sha256(self.model_dump_json(exclude={"profile"}).encode()).hexdigest()[:12]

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
        """Those that answers may show. A run of an earlier release also holds rare ones as text."""
        vocabulary = self.encoder.vocabularies.get(column)
        if self.profile is None or vocabulary is None:
            return frozenset()
        return showable(self.profile.columns[column].shares, len(vocabulary.labels))

    @property
    def inputs(self) -> dict[str, Kind]:
        """What the model sees: the caller's `features`, and what is worked out from a history."""
        return self.features | self.history.kinds if self.history else self.features
