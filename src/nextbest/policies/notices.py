"""What a caller should hear about a request that was answered all the same."""

import logging
import math
import time
from typing import Literal

Kind = Literal[
    "unknown_action",
    "unknown_history",
    "no_available",
    "no_features",
    "missing_feature",
    "out_of_range",
    "time_zone",
]
Notices = dict[Kind, str]
QUIET_SECONDS = 60  # between two lines of the log about one kind of notice


class NoticeLog:
    def __init__(self) -> None:
        self._logged: dict[str, float] = {}

    def add(self, notices: Notices) -> None:
        for kind, message in notices.items():
            if (now := time.monotonic()) - self._logged.get(kind, -math.inf) > QUIET_SECONDS:
                self._logged[kind] = now
                logging.getLogger("nextbest").warning("warning: %s", message)
