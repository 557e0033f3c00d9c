"""Importing this module registers the built-in worlds with Gymnasium."""

from gymnasium import register

_CHAIN = "nextbest.worlds.chain:Chain"

register("nextbest/Chain-v0", _CHAIN, max_episode_steps=100)
register("nextbest/Chain4-v0", _CHAIN, max_episode_steps=100, kwargs={"length": 4, "paid": (2, 3)})
register(
    "nextbest/Chain50-v0", _CHAIN, max_episode_steps=100, kwargs={"length": 50, "paid": (10, 41)}
)
register("nextbest/Lock-v0", "nextbest.worlds.chain:Lock", max_episode_steps=200)
register("nextbest/Pendulum-v0", "nextbest.worlds.pendulum:Pendulum", max_episode_steps=3000)
