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
    """An installed module, one in the working folder, or a file. The search path is put back."""
    path = Path(module.removesuffix(".py"))
    sys.path.append(folder := str(path.parent.resolve()))
    try:
        return import_module(path.name)
    finally:
        del sys.path[-1 - sys.path[::-1].index(folder)]
