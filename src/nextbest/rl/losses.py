"""The targets and losses of the network learners, as pure functions of one transition."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

Scalar = Float[Array, ""]
LOSSES = {"squared": optax.l2_loss, "huber": optax.huber_loss}  # of an error


def best_action(values: Float[Array, "action"], available: Bool[Array, "action"]) -> Int[Array, ""]:
    return jnp.argmax(jnp.where(available, values, -jnp.inf))


def row_at(rows: Float[Array, "action atom"], action: Int[Array, ""]) -> Float[Array, "atom"]:
    """`rows[action]`, in a form whose gradient needs no scatter."""
    return jnp.where(jnp.arange(len(rows))[:, None] == action, rows, 0).sum(axis=0)


def next_value(
    chooser: Float[Array, "action"],
    valuer: Float[Array, "action atom"],
    available: Bool[Array, "action"],
) -> Float[Array, "atom"]:
    """Double Q-learning (van Hasselt, 2016): one network picks the action, another values it."""
    return valuer[best_action(chooser, available)]


def conservative_penalty(
    values: Float[Array, "action"], action: Int[Array, ""], available: Bool[Array, "action"]
) -> Float[Array, ""]:
    """Large where actions that the log did not take look better than the one that it took."""
    return jax.nn.logsumexp(values, where=available) - values[action]


def dueling(
    value: Float[Array, "*row 1 atom"], advantages: Float[Array, "*row action atom"]
) -> Float[Array, "*row action atom"]:
    return value + advantages - advantages.mean(axis=-2, keepdims=True)


def group_lasso(squares: Float[Array, "input"], groups: Sequence[int]) -> Float[Array, ""]:
    """The sum of the groups' norms, which is least when whole groups are zero."""
    members = jax.nn.one_hot(jnp.array(groups), max(groups) + 1)
    return jnp.sqrt(squares @ members + 1e-12).sum()  # a root has no slope at exactly 0


# Distributions of returns, as probabilities on fixed atoms (C51) or as quantiles (QR-DQN).

Atoms = Float[Array, "atom"]


def projected(moved: Atoms, probabilities: Atoms, support: Atoms) -> Atoms:
    """Split each moved atom's mass between the two nearest of an evenly spaced support."""
    last = len(support) - 1
    place = jnp.clip((moved - support[0]) / (support[-1] - support[0]) * last, 0, last)
    below = jnp.minimum(place.astype(jnp.int32), last - 1)
    upper = probabilities * (place - below)
    return jnp.zeros(last + 1).at[below].add(probabilities - upper).at[below + 1].add(upper)


def cross_entropy(logits: Atoms, target: Atoms) -> Float[Array, ""]:
    return jnp.asarray(optax.softmax_cross_entropy(logits, target))


def divergence(logits: Atoms, target: Atoms) -> Float[Array, ""]:
    return jnp.asarray(optax.kl_divergence(jax.nn.log_softmax(logits), target))


def tilted_loss(quantiles: Atoms, targets: Float[Array, "draw"], threshold: float) -> Array:
    """Least at the targets' quantiles, lowest first. Errors below the threshold are smoothed."""
    levels = (jnp.arange(len(quantiles)) + 0.5) / len(quantiles)
    error = targets[:, None] - quantiles
    size = optax.huber_loss(error, delta=threshold) / threshold if threshold else jnp.abs(error)
    return (jnp.where(error < 0, 1 - levels, levels) * size).mean()


def worst_probabilities(
    probabilities: Float[Array, "*row atom"], share: float
) -> Float[Array, "*row atom"]:
    """The chances of rising returns, given that the return is among the worst `share`."""
    above = jnp.cumsum(probabilities, axis=-1)
    return (jnp.minimum(above, share) - jnp.minimum(above - probabilities, share)) / share


# Actors. A position is an amount between -1 and 1, the two ends of the range that it may take.

Vector = Float[Array, "amount"]
Range = Float[Array, "2 amount"]  # the lowest and the highest amounts

LOG_DEVIATIONS = (-5.0, 1.0)
SATURATED = 2.5  # tanh is within 1% of the range's end here, and nearly flat


def amount_at(position: Vector, ends: Range) -> Vector:
    return ends[0] + (ends[1] - ends[0]) * (position + 1) / 2


def position_of(amount: Vector, ends: Range) -> Vector:
    """In a range without width, every amount is in the middle."""
    width = ends[1] - ends[0]
    return (2 * amount - ends[0] - ends[1]) / jnp.where(width > 0, width, jnp.inf)


def jittered(position: Vector, noise: Vector, most: float) -> Vector:
    """TD3's target noise. It is added to a position, so it scales with the range."""
    return jnp.clip(position + jnp.clip(noise, -most, most), -1, 1)


def squashed_log_density(sample: Vector, mean: Vector, log_deviation: Vector) -> Scalar:
    """Of the position tanh(sample), where the sample is Gaussian."""
    gaussian = jax.scipy.stats.norm.logpdf((sample - mean) * jnp.exp(-log_deviation))
    # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1
    squash = 2 * (jnp.log(2.0) - jnp.logaddexp(sample, -sample))
    return jnp.sum(gaussian - log_deviation - squash)


def soft_target(
    reward: Scalar, discount: Scalar, values: Float[Array, "critic"], bonus: Scalar
) -> Scalar:
    """The least hopeful critic values the next action. SAC's bonus pays for its entropy."""
    return reward + discount * (values.min() + bonus)


def restraint(mean: Vector, position: Vector, logged: Vector, cloning: float) -> Scalar:
    """A pull towards the logged position, and one back from where tanh has no slope."""
    beyond = jax.nn.relu(jnp.abs(mean) - SATURATED)
    return jnp.sum(cloning * (position - logged) ** 2 + beyond**2)


# REINFORCE.

Logs = Float[Array, "action"]
NEVER = -1e30  # finite, so that gradients are too


def log_probabilities(logits: Logs, available: Bool[Array, "action"]) -> Logs:
    return jax.nn.log_softmax(jnp.where(available, logits, NEVER))


def entropy(logs: Logs, available: Bool[Array, "action"]) -> Float[Array, ""]:
    return -jnp.sum(jnp.exp(logs) * jnp.where(available, logs, 0))


def reinforce_loss(taken: Float[Array, "..."], advantage: Float[Array, "..."]) -> Array:
    """`taken` is a log-probability. No gradient reaches the baseline through the advantage."""
    return -taken * jax.lax.stop_gradient(advantage)


def truncated_ratio(new: Float[Array, "..."], old: Float[Array, "..."], most: float) -> Array:
    """The ratio of two chances, from their logarithms."""
    return jnp.exp(jnp.minimum(new - old, jnp.log(most)))


# Slates. A user takes an item in proportion to its click score, or else none. Taking none has a
# score of 1 and a value of 0, so an item's value is what it adds to that.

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
