"""Prioritised replay (Schaul and others, 2016): rows with larger errors are drawn more often.

Priorities are held in a sum tree in one array: node i holds the sum of nodes 2i and 2i + 1, and the
root is node 1. Writing a leaf, or finding one by its place in the total, visits one node a level.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from pydantic import Field

from nextbest.settings import Settings

Tree = Float[Array, "node"]


def sum_tree(masses: Float[Array, "leaf"]) -> Tree:
    """Leaves without mass are added, up to a power of two."""
    width = 1 << (len(masses) - 1).bit_length()
    levels = [jnp.pad(masses, (0, width - len(masses)))]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0][::2] + levels[0][1::2])
    return jnp.concatenate([jnp.zeros(1), *levels])


def with_masses(tree: Tree, at: Int[Array, "pick"], masses: Float[Array, "pick"]) -> Tree:
    """Sums are made afresh from their children, so rounding errors never build up."""
    nodes = at + len(tree) // 2

    def mend(level: Int[Array, ""], tree: Tree) -> Tree:
        parents = nodes >> (level + 1)
        return tree.at[parents].set(tree[2 * parents] + tree[2 * parents + 1])

    mended: Tree = jax.lax.fori_loop(0, _depth(tree), mend, tree.at[nodes].set(masses))
    return mended


def find_leaves(tree: Tree, shares: Float[Array, "pick"]) -> Int[Array, "pick"]:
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


class Prioritised(Settings):
    """The tree holds each row's mass. A row without mass is never drawn.

    Attributes:
        priorities: Whether rows are replayed by how much is left to learn from them.
        priority_alpha: A row is drawn by its priority to this power.
        priority_beta: How far weights undo that bias at first. It rises to 1.
        priority_floor: The least priority, in scaled units.
    """

    priorities: bool = False
    priority_alpha: float = Field(0.6, ge=0, le=1)
    priority_beta: float = Field(0.4, ge=0, le=1)
    priority_floor: float = Field(0.01, gt=0)

    def mass(self, priority: Float[Array, "row"]) -> Float[Array, "row"]:
        return jnp.maximum(priority, self.priority_floor) ** self.priority_alpha

    def sample_rows(
        self, tree: Tree, count: int, progress: ArrayLike, key: PRNGKeyArray
    ) -> tuple[Int[Array, "row"], Float[Array, "row"]]:
        """One row from each equal slice of the mass, and its weight. `progress` runs to 1."""
        rows = find_leaves(tree, (jnp.arange(count) + jax.random.uniform(key, (count,))) / count)
        masses = tree[rows + len(tree) // 2]
        beta = self.priority_beta + (1 - self.priority_beta) * jnp.minimum(progress, 1)
        return rows, (masses.min() / masses) ** beta

    def reprioritised(
        self, tree: Tree, rows: Int[Array, "row"], priority: Float[Array, "row"]
    ) -> Tree:
        return with_masses(tree, rows, self.mass(priority))
