"""Code that is imported on demand: optional libraries, and users' own, named as module:name."""

import sys
from importlib import import_module
from pathlib import Path
from threading import Lock
from types import ModuleType
from typing import Any

from nextbest.errors import InputError

# What each extra of pyproject.toml installs. The advice names these, because the name "nextbest"
# on PyPI is not this project's.
REQUIREMENTS = {
    "dask": "dask[distributed]>=2025.1",
    "delta": "deltalake>=1.4.2,!=1.5.*",
    "networks": "jax2onnx>=0.10",
    "postgres": "adbc-driver-postgresql>=1.8",
    "s3": "boto3>=1.36",
    "sklearn": "scikit-learn>=1.6",
    "stats": "pyreadstat>=1.3.9",
}
# LightGBM imports scikit-learn and pandas where it finds them, which takes longer than a small log
# does. The command names them here, since nothing else in its process needs that of LightGBM.
spared: set[str] = set()
_importing = Lock()


def missing_extra(extra: str, purpose: str) -> InputError:
    """`purpose` is what needs it, as the subject of a sentence."""
    return InputError(
        f'{purpose} needs the {extra} extra. Run: pip install "{REQUIREMENTS[extra]}"'
    )


def from_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module that an extra installs."""
    try:
        return import_module(module)
    except ImportError:
        raise missing_extra(extra, purpose) from None


def import_sparing(module: str) -> ModuleType:
    """Import a library as if the `spared` ones were not installed."""
    with _importing:
        hidden = spared - sys.modules.keys()
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            return import_module(module)
        finally:
            for name in hidden:
                del sys.modules[name]


def name_of(code: Any) -> str:
    code = getattr(code, "func", code)  # of a partial
    code = code if hasattr(code, "__qualname__") else type(code)
    return f"{code.__module__}:{code.__qualname__}"


def import_own(module: str) -> ModuleType:
    """An installed module, one in the working folder, or a file. The search path is put back."""
    spared.clear()  # their code may use all of LightGBM
    path = Path(module.removesuffix(".py"))
    sys.path.append(folder := str(path.parent.resolve()))
    try:
        return import_module(path.name)
    finally:
        del sys.path[-1 - sys.path[::-1].index(folder)]
