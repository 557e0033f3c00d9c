"""The learners that learn live, and where their defaults differ from those for logs."""

from typing import Any

AUTO = {"choices": "dqn", "amounts": "sac"}

_VALUES = {"learner": {"batch_size": 64, "n_step": 3}}
#
_ACTORS = {
    "live": {"train_every": 16, "updates_per_step": 0.5},
    "exploration": {"start": 0.3, "end": 0.1},
}

# For each learner, a config file that the user's own overrides.
DEFAULTS: dict[str, dict[str, Any]] = {
    "dqn": _VALUES,
    "c51": _VALUES,
    "qr-dqn": _VALUES,
    "reinforce": {
        "learner": {"learning_rate": 0.005},
        "live": {"train_every": 128},
    },
    #
    "lspi": {},
    #
    "ddpg": _ACTORS,
    "td3": _ACTORS,
    "sac": _ACTORS,
}
