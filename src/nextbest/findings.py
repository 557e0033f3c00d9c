"""Something that nextbest noticed about a log or a policy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Code goes by the `kind`, such as "leaks_reward". The `message` is for people alone."""

    kind: str
    message: str
    column: str | None = None
