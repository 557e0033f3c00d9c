"""Users' own code, named as module:name."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any


def name_of(code: Any) -> str:
    code = getattr(code, "func", code)  # of a partial
    code = code if hasattr(code, "__qualname__") else type(code)
    return f"{code.__module__}:{code.__qualname__}"


def import_own(module: str) -> ModuleType:
    """An installed module, or else one in the working folder. The search path is put back."""
    sys.path.append(here := str(Path.cwd()))
    try:
        return import_module(module.removesuffix(".py"))
    finally:
        del sys.path[-1 - sys.path[::-1].index(here)]
