"""A learner's state as a checkpoint holds it: each array named by its place in the state."""

import re
from itertools import pairwise

import jax
import numpy as np

from nextbest.runs.checkpoints import Arrays
from nextbest.training.gradient import State

# Checkpoints of version 1 held Adam's moments under names of their own.
OLD_MOMENTS = re.compile(r"(.*moments(?:\.actor|\.critics)?)\.(first|second|steps)")
OPTAX_NAMES = {"first": "mu", "second": "nu", "steps": "count"}


def named(state: State) -> Arrays:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}


def restored(arrays: Arrays, like: State) -> State:
    """`like` is a fresh state, which gives the structure. Raises KeyError or ValueError."""
    fresh = named(like)
    if any(map(OLD_MOMENTS.fullmatch, arrays)):
        arrays = _from_version_1(arrays, fresh)
    for name, leaf in fresh.items():
        if arrays[name].shape != leaf.shape:
            raise ValueError(f"{name} has another shape")
    leaves = [arrays[name].astype(leaf.dtype) for name, leaf in fresh.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _from_version_1(arrays: Arrays, fresh: Arrays) -> Arrays:
    def renamed(name: str) -> str:
        old = OLD_MOMENTS.fullmatch(name)
        return f"{old[1]}[1].{OPTAX_NAMES[old[2]]}" if old else name

    arrays = {renamed(name): array for name, array in arrays.items()}
    if not any(".networks.critic." in name for name in fresh):
        return arrays
    # The critic of `reinforce` had further outputs after its first, for the behaviour policy.
    weights = [name for name in fresh if ".networks." in name]
    kept = {name: tuple(map(slice, fresh[name].shape)) for name in weights}
    places = np.cumsum([0, *(arrays[name].size for name in weights)])
    among_moments = np.concatenate(
        [
            np.arange(start, stop).reshape(arrays[name].shape)[kept[name]].ravel()
            for name, (start, stop) in zip(weights, pairwise(places), strict=True)
        ]
    )
    moments = [name for name in fresh if name.endswith((".mu", ".nu"))]
    arrays |= {name: arrays[name][among_moments] for name in moments}
    return arrays | {name: arrays[name][kept[name]] for name in weights}
