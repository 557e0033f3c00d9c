"""Prioritised replay (Schaul and others, 2016): rows with larger errors are drawn more often."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from pydantic import Field

from nextbest.maths import sum_tree
from nextbest.maths.sum_tree import Tree
from nextbest.settings import Settings


class Prioritised(Settings):
    """The tree holds each row's mass. A row without mass is never drawn."""

    priorities: bool = False
    priority_alpha: float = Field(0.6, ge=0, le=1)  # 0 draws every row alike
    priority_beta: float = Field(0.4, ge=0, le=1)  # rises to 1, where weights undo the bias
    priority_floor: float = Field(0.01, gt=0)  # in scaled units, so that every row comes up

    def mass(self, priority: Float[Array, "row"]) -> Float[Array, "row"]:
        return jnp.maximum(priority, self.priority_floor) ** self.priority_alpha

    def sample_rows(
        self, tree: Tree, count: int, progress: ArrayLike, key: PRNGKeyArray
    ) -> tuple[Int[Array, "row"], Float[Array, "row"]]:
        """One row from each equal slice of the mass, and its weight. `progress` runs to 1."""
        rows = sum_tree.find(tree, (jnp.arange(count) + jax.random.uniform(key, (count,))) / count)
        masses = tree[rows + len(tree) // 2]
        beta = self.priority_beta + (1 - self.priority_beta) * jnp.minimum(progress, 1)
        return rows, (masses.min() / masses) ** beta

    def reprioritised(
        self, tree: Tree, rows: Int[Array, "row"], priority: Float[Array, "row"]
    ) -> Tree:
        return sum_tree.write(tree, rows, self.mass(priority))
