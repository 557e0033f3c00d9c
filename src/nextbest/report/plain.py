"""The verdict in words for someone who has never seen the command."""

import re
from collections.abc import Iterable

from nextbest.evaluation.estimators.registry import ESTIMATORS

QUOTED = re.compile(r'("[^"]*")')  # users' own words, which stay as they are
COMMAND = re.compile(r"(?<![\w-])--[a-z]|`|\bnextbest [a-z]|\.json\b")
METHOD = re.compile("|".join(rf"{each.title}|\b{each.name} \(" for each in ESTIMATORS))
EVERYDAY = {
    r"\b([Aa])n episode": r"\1 case",
    r"\bepisode": "case",
    r"\bEpisode": "Case",
    r"\bpropensit": "probabilit",
    r" \(the effective sample size\)": "",
    r"(?<![\w-])--(?=[a-z])": "",
}


def plain(text: str) -> str:
    """Without advice on flags. The first sentence says what is wrong, and so always stays."""
    first, *others = re.split(r'(?<=[.?]) (?=[A-Z"])(?=(?:[^"]*"[^"]*")*[^"]*$)', text)
    kept = [first, *(each for each in others if not COMMAND.search(QUOTED.sub("", each)))]
    pieces = QUOTED.split(" ".join(kept))
    for pattern, everyday in EVERYDAY.items():
        pieces[::2] = [re.sub(pattern, everyday, piece) for piece in pieces[::2]]
    return "".join(pieces)


def concerns(warnings: Iterable[str]) -> list[str]:
    """Those that are about the log or the policy, and not about one estimator."""
    return [plain(each) for each in warnings if not METHOD.search(QUOTED.sub("", each))]
