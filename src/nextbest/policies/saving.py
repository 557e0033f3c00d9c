"""Put a policy in a folder, so that a reader or a kill meets the old policy or the new.

The switch is the rename of policy.json. The new model is written before it under a name of its
own, where `load` finds it until it has taken the place of policy.onnx.
"""

from contextlib import suppress
from pathlib import Path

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
from nextbest.policies.manifest import Manifest
from nextbest.policies.rulebook import rule_files


def staged_model(folder: Path, model_sha256: str) -> Path:
    return folder / f".nextbest-{model_sha256[:16]}.onnx"


def save_policy(folder: Path, manifest: Manifest, model: bytes, learned: bytes) -> None:
    """What described another policy is removed first, so that it never stands beside this one.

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
