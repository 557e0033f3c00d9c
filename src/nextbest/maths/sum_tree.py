"""A sum tree in one array: node i holds the sum of nodes 2i and 2i + 1, and the root is node 1.

Writing a leaf, and finding one by its place in the running total, each visit one node a level.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Tree = Float[Array, "node"]


def build(masses: Float[Array, "leaf"]) -> Tree:
    """Leaves without mass are added, up to a power of two."""
    width = 1 << (len(masses) - 1).bit_length()
    levels = [jnp.pad(masses, (0, width - len(masses)))]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0][::2] + levels[0][1::2])
    return jnp.concatenate([jnp.zeros(1), *levels])


def leaves(tree: Tree) -> Float[Array, "leaf"]:
    return tree[len(tree) // 2 :]


def write(tree: Tree, at: Int[Array, "pick"], masses: Float[Array, "pick"]) -> Tree:
    """Sums are made afresh from their children, so rounding errors never build up."""
    nodes = at + len(tree) // 2

    def mend(level: Int[Array, ""], tree: Tree) -> Tree:
        parents = nodes >> (level + 1)
        return tree.at[parents].set(tree[2 * parents] + tree[2 * parents + 1])

    mended: Tree = jax.lax.fori_loop(0, _depth(tree), mend, tree.at[nodes].set(masses))
    return mended


def find(tree: Tree, shares: Float[Array, "pick"]) -> Int[Array, "pick"]:
    """The leaves that lie these shares of the way through the total, and never an empty one."""

    def descend(_: Int[Array, ""], place: tuple[Array, Array]) -> tuple[Array, Array]:
        nodes, marks = place
        left, right = tree[2 * nodes], tree[2 * nodes + 1]
        beyond = (marks >= left) & (right > 0)
        return 2 * nodes + beyond, marks - beyond * left

    top = jnp.ones(len(shares), jnp.int32), shares * tree[1]
    nodes: Array = jax.lax.fori_loop(0, _depth(tree), descend, top)[0]
    return nodes - len(tree) // 2


def _depth(tree: Tree) -> int:
    return len(tree).bit_length() - 2
