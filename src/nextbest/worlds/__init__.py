"""Simulators whose true values are known. Each module has COLUMNS and simulate(episodes, seed)."""

from importlib import import_module
from types import ModuleType

from nextbest.errors import InputError, suggestion

WORLDS = ("offers", "lending", "capped-lending", "chain", "pendulum", "pricing", "slates")


def world(name: str) -> ModuleType:
    if name not in WORLDS:
        raise InputError(f'"{name}" is not a world. {suggestion(name, WORLDS)}')
    return import_module(f"nextbest.worlds.{name.replace('-', '_')}")
