"""policy.json: everything that serving needs beside the model."""

from nextbest.actions.spaces import Actions
from nextbest.errors import InputError
from nextbest.features.encoder import Encoder
from nextbest.policies.samplers import Sampler
from nextbest.settings import Settings
from nextbest.tables.columns import Columns
from nextbest.tables.layout import Kind

FORMAT_VERSION = 1
MANIFEST, MODEL = "policy.json", "policy.onnx"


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


def check_version(place: object, found: object, newest: int) -> None:
    """Refuse what a later release stored."""
    if not isinstance(found, int) or found < 1:
        raise InputError(
            f"{place} is damaged: it states no format version. Restore it from a copy."
        )
    if found > newest:
        raise InputError(
            f"{place} has format version {found}, but this nextbest reads up to version "
            f"{newest}. Upgrade nextbest."
        )
