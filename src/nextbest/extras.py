"""The optional libraries, and the advice for one that is missing."""

from importlib import import_module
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
    "stats": "pyreadstat>=1.3.9",
}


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
