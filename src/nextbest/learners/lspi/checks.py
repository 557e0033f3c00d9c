"""Refusing bad arguments, and work that would not fit in memory."""

import os
import sys
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np

from nextbest.arrays import Floats
from nextbest.errors import InputError

BYTES_PER_ENTRY = 48  # of A: a value and an index, in the few copies that a sum or a solve holds
BYTES_PER_WEIGHT = 1000  # mostly the vectors that an iterative solve keeps


def machine_bytes() -> int:
    if sys.platform == "win32":  # has no sysconf
        return 8 * 10**9
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_room(needed: int, what: str, way_out: str) -> None:
    if needed > machine_bytes() // 2:
        raise InputError(
            f"{what} would take {figure(-(-needed // 10**9))} GB, which is more than half of this "
            f"machine's {machine_bytes() / 1e9:,.0f} GB. {way_out}"
        )


def figure(count: int) -> str:
    """A grid over many columns has more cells than a float can count."""
    return f"{count:,}" if count < 10**15 else f"{Decimal(count):.1e}"


def whole(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def numbers(name: str, values: Any) -> Floats:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, equally many in each row.") from None
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds {array[~np.isfinite(array)][0]}. Give finite numbers.")
    return array
