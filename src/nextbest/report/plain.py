"""The verdict in words for someone who has never seen the command."""

import re

QUOTED = re.compile(r'("[^"]*")')  # users' own words, which stay as they are
COMMAND = re.compile(r"(?<![\w-])--[a-z]|`|\bnextbest [a-z]|\.json\b")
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
