"""Learners by name. Each is imported only when it is asked for."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from nextbest.errors import InputError, suggestion
from nextbest.training.learner import Learner

HOMES = {
    "auto": "auto.chooser:Auto",
    "single": "learners.baselines:Single",
    "clone": "learners.baselines:Clone",
    "dqn": "learners.dqn:DQN",
    "c51": "learners.distributional:C51",
    "qr-dqn": "learners.distributional:QRDQN",
    "trees": "learners.trees:Trees",
    "table": "learners.table:Tabular",
    "lspi": "learners.lspi.learner:LSPI",
    "ddpg": "learners.actor_critic:DDPG",
    "td3": "learners.actor_critic:TD3",
    "sac": "learners.actor_critic:SAC",
    "reinforce": "learners.reinforce:Reinforce",
    "slate-q": "learners.slate_q:SlateQ",
}
KINDS = {
    "choices": ("one of a few actions", "dqn, c51, qr-dqn, trees, table, lspi or reinforce"),
    "amounts": ("amounts", "ddpg, td3 or sac"),
    "items": ("items with features", "dqn, c51 or qr-dqn"),
    "slates": ("slates", "slate-q"),
}


def parse_learner(settings: Mapping[str, Any]) -> Learner:
    name = str(settings.get("name", "auto"))
    if name not in HOMES:
        raise InputError(f'"{name}" is not a learner. {suggestion(name, HOMES)}')
    module, _, attribute = HOMES[name].partition(":")
    kind: type[Learner] = getattr(import_module(f"nextbest.{module}"), attribute)
    return kind.parse({**settings, "name": name}, "learner")


def check_fits(learner: Learner, kind: str) -> None:
    if kind not in learner.takes:
        noun, others = KINDS[kind]
        hint = " If the actions are amounts, pass --continuous." * ("amounts" in learner.takes)
        raise InputError(
            f"The learner {learner.name} cannot choose {noun}. Use auto, {others}.{hint}"
        )
