"""Slates, for one state. A user takes an item in proportion to its click score, or else none.

Taking none has a score of 1 and a value of 0: an item's value is what it adds to that.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

REFINEMENTS = 3  # each is a step of Newton's method


def slate_value(clicks: Float[Array, "place"], values: Float[Array, "place"]) -> Float[Array, ""]:
    return (clicks * values).sum() / (1 + clicks.sum())


def best_slate(
    clicks: Float[Array, "item"],
    values: Float[Array, "item"],
    available: Bool[Array, "item"],
    notice: Float[Array, "place"],
) -> tuple[Int[Array, "place"], Float[Array, "place"]]:
    """The items to show, and their click scores there. `notice` scales the score at each place.

    The top items by click score times value are a first guess. But an item also takes clicks from
    the others, so the best slate ranks by click score times what an item adds to that slate's own
    value (Dinkelbach, 1967).
    """
    value = jnp.zeros(())
    for _ in range(1 + REFINEMENTS):
        slate = _top(jnp.where(available, clicks * (values - value), -jnp.inf), len(notice))
        shown = jnp.where(slate >= 0, notice * clicks[slate], 0)
        value = slate_value(shown, values[slate])
    return slate, shown


def _top(scores: Float[Array, "item"], count: int) -> Int[Array, "place"]:
    """Best first, and -1 once only scores of minus infinity are left. Quicker than a sort."""

    def take(left: Array, _: None) -> tuple[Array, Array]:
        best = jnp.argmax(left)
        place = jnp.where(left.max() > -jnp.inf, best, -1)
        return jnp.where(jnp.arange(len(left)) == best, -jnp.inf, left), place

    return jax.lax.scan(take, scores, length=count)[1]


def click_loss(
    logits: Float[Array, "place"], shown: Bool[Array, "place"], clicked: Int[Array, ""]
) -> Float[Array, ""]:
    """Minus the log of the chance of what the user did. A `clicked` of -1 took nothing."""
    options = jnp.append(jnp.where(shown, logits, -jnp.inf), 0)
    return -jax.nn.log_softmax(options)[clicked]
