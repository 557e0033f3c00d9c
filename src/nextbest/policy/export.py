"""The one way that a model becomes a policy, and the simplest such policy.

That is the first policy, for users who have no log yet. It picks at random, whatever it is sent.
"""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import polars as pl

from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import Choices, typed_labels
from nextbest.data.columns import Columns
from nextbest.data.layout import MOST_ACTIONS
from nextbest.data.spellings import label_of
from nextbest.errors import InputError
from nextbest.outputs import MANIFEST, MODEL, RUN_FILES, check_folder, forget_training, is_own
from nextbest.policy.amounts import amounts_to_onnx
from nextbest.policy.features.encoder import fit_encoder, items_to_onnx
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.policy.loading import assemble, read_manifest
from nextbest.policy.manifest import Manifest
from nextbest.policy.policy import Policy
from nextbest.policy.samplers import Sampler


def export(manifest: Manifest, to_onnx: Callable[[Graph, str], Outputs]) -> Policy:
    """Join the encoders and the model into one graph, exactly as it will be served."""
    graph = Graph()
    state = manifest.encoder.to_onnx(graph)
    if manifest.item_encoder:
        items_to_onnx(graph, manifest.item_encoder)
    return assemble(manifest, graph.model(to_onnx(graph, state)))


def parse_actions(actions: str, bounds: str | None) -> Choices | Amounts:
    """Parse the --actions of `init`. With bounds, they are the names of amounts."""
    names = [name.strip() for name in actions.split(",") if name.strip()]
    labels = [label_of(name) for name in names]
    if "" in labels or any("|" in label for label in labels):
        odd = next(n for n, label in zip(names, labels, strict=True) if not label or "|" in label)
        raise InputError(
            f'--actions: a log would read "{odd}" as a blank or a list. Rename it, and separate '
            "actions with commas."
        )
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise InputError(f'--actions lists "{repeated[0]}" twice. Name each action once.')
    if not (1 if bounds else 2) <= len(names) <= MOST_ACTIONS:
        raise InputError(
            f"--actions takes from 2 to {MOST_ACTIONS:,} actions, as in email,call,none; "
            "or an amount's name, with --bounds LOW,HIGH."
        )
    if not bounds:
        return Choices(labels=tuple(typed_labels(pl.Series(labels), pl.String(), typed=False)))
    given = Columns.parse({"continuous": True, "bounds": bounds}).bounds or ()
    if len(ends := tuple(end for end in given if isinstance(end, float))) < len(given):
        raise InputError(
            "--bounds takes finite numbers here, since a first policy reads no column."
        )
    ends = ends * len(names) if len(ends) == 2 else ends
    low, high = ends[::2], ends[1::2]
    if len(ends) != 2 * len(names) or any(a >= b for a, b in zip(low, high, strict=True)):
        raise InputError("--bounds takes LOW,HIGH with LOW below HIGH, once or for each amount.")
    return Amounts(names=tuple(names), low=low, high=high)


def random_policy(actions: Choices | Amounts) -> Policy:
    def to_onnx(graph: Graph, state: str) -> Outputs:
        zeros = graph.zeros(state, actions.count)
        if isinstance(actions, Amounts):
            return amounts_to_onnx(graph, actions, zeros, graph.constant(1.0))
        return {"scores": (zeros, (ROWS, actions.count))}

    manifest = Manifest(
        learner="random",
        gamma=0.99,
        columns=Columns(),
        features={},
        actions=actions,
        sampler=Sampler(name="epsilon", epsilon=1),
        encoder=fit_encoder(pl.DataFrame(), {}),
    )
    return export(manifest, to_onnx)


def start_run(policy: Policy, folder: Path, overwrite: bool) -> None:
    """Save a first policy. A journal in the folder stays, and any run that was there goes."""
    check_folder(folder, [MANIFEST, MODEL])
    held = [name for name in RUN_FILES if is_own(folder / name)]
    stopped = held == [MANIFEST] and read_manifest(folder).id == policy.id
    if held and not (overwrite or stopped):
        raise InputError(
            f"{folder} already holds a run. Pass --overwrite to replace it, or name another folder."
        )
    forget_training(folder)
    policy.save(folder)
