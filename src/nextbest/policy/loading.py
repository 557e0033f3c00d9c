"""Open a run folder: its policy, and the verdict that belongs to that exact policy.

Nothing in the folder is run as code.
"""

import json
import math
import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nextbest.errors import InputError
from nextbest.files import PathLike, check_version
from nextbest.outputs import EVALUATION, KEPT, LEARNED, MANIFEST, MODEL, REPORT, REQUEST, is_own
from nextbest.policy.amounts import AmountPolicy
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.items import ItemPolicy, SlatePolicy
from nextbest.policy.learned import read_learned
from nextbest.policy.manifest import FORMAT_VERSION, Manifest, staged_model
from nextbest.policy.policy import Policy

POLICIES: dict[str, type[Policy]] = {
    "choices": ChoicePolicy,
    "items": ItemPolicy,
    "slates": SlatePolicy,
    "amounts": AmountPolicy,
}
MEND = "Restore the run folder from a copy, or train again."


def load(run: PathLike, seed: int | None = None) -> Policy:
    """Open the policy in a run folder or a live folder. This imports no library for learning.

    Args:
        run: The folder.
        seed: Makes the policy's random choices repeatable.

    Returns:
        A `Policy`.

    Example:
        >>> nextbest.load("run").id == run.policy.id
        True
    """
    folder = Path(run).expanduser()
    manifest = read_manifest(folder)
    model = _model(folder, manifest)
    if sha256(model).hexdigest() != manifest.model_sha256:
        raise InputError(f"{folder / MODEL} is damaged, or belongs to another run. {MEND}")
    try:
        policy = assemble(manifest, model, seed)
    except Exception as error:  # ONNX and its runtime share no narrower base
        raise InputError(f"{folder / MODEL} cannot be loaded: {error}. {MEND}") from None
    policy.folder = folder
    with suppress(OSError):  # a policy can serve without it
        policy.learned = (folder / LEARNED).read_bytes() if is_own(folder / LEARNED) else b""
    return policy


def _model(folder: Path, manifest: Manifest) -> bytes:
    """A switch is the rename of the manifest, so policy.onnx may still be the model before."""
    for path in (folder / KEPT / manifest.id / MODEL, staged_model(folder, manifest.model_sha256)):
        with suppress(OSError):
            return path.read_bytes()
    return _content(folder / MODEL)


def assemble(manifest: Manifest, model: bytes, seed: int | None = None) -> Policy:
    """Make the policy for a manifest's kind of action."""
    return POLICIES[manifest.actions.kind](manifest, model, seed)


def rehearse(policy: Policy) -> None:
    """Decide once on a row with every value missing, which also fills the policy's caches."""
    try:
        decision = policy.decision(policy.read({}), None, policy.any_candidates(), explain=False)
        amounts = decision.action.values() if isinstance(decision.action, dict) else []
        values = [decision.action, *amounts, *decision.scores.values()]
        if not all(math.isfinite(value) for value in values if isinstance(value, float)):
            raise ValueError("its model gives numbers that are not finite")
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(f"{policy.folder} cannot decide: {error}. Train it again.") from None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        if is_own(folder / REQUEST):
            raise InputError(
                f"{folder} holds no {MANIFEST} yet. Finish its training with --resume."
            )
        state = f"holds no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {state}. Name the folder that was given as --out.")
    try:
        stored = json.loads(_content(path))
        check_version(path, stored.get("format_version"), FORMAT_VERSION)
        return Manifest.model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    except (json.JSONDecodeError, UnicodeError, AttributeError, RecursionError):
        cause = "it is not a JSON object"
    raise InputError(f"{path} is damaged ({cause}). {MEND}")


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. {MEND}") from None


def stored_verdict(run: Path) -> dict[str, Any]:
    """The run's evaluation, or nothing if it has none that is about its policy."""
    if not ((path := run / EVALUATION).exists() and is_whole(run)):
        return {}
    try:
        stored = dict(json.loads(path.read_bytes()))
        stored |= {name: stored[name] for name in ("verdict", "lift", "episodes", "reason")}
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(
            f"{path} is damaged. Restore it from a copy, or open the policy alone with "
            "nextbest.load."
        ) from None
    judged = stored.get("policy_id") or _named_in_report(run)
    return stored if judged in (None, read_manifest(run).id) else {}


def is_whole(run: Path) -> bool:
    """False where another model was copied in, so that the other files are not about it."""
    learned = read_learned(run)
    return learned is None or learned.model_sha256 == read_manifest(run).model_sha256


def _named_in_report(run: Path) -> str | None:
    """Before version 0.2, only the report said which policy was judged."""
    page = (run / REPORT).read_bytes() if (run / REPORT).exists() else b""
    named = re.search(rb"\(policy ([0-9a-f]{12}), learned by", page)
    return named[1].decode() if named else None
