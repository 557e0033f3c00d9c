"""What `monitor` found, in sentences."""

from nextbest.errors import counted
from nextbest.evaluation.result import Estimate, LimitUse, figure, span
from nextbest.journal.format import CALLER, CONTROL, POLICY
from nextbest.monitoring.result import Monitoring


def findings(found: Monitoring) -> list[str]:
    sentences = [reward(found), experiment(found), *map(limit, found.limits)]
    size = (
        f"Policy {found.policy} is live. The journal holds {counted(found.decisions, 'decision')}."
    )
    return [size, *filter(None, sentences)]


def reward(found: Monitoring) -> str | None:
    if found.reward is None:
        return None
    promise = f" Its verdict promised {_shown(found.promised)}." if found.promised else ""
    return f"Where it does not explore, it earns {_shown(found.reward)} an episode.{promise}"


def experiment(found: Monitoring) -> str | None:
    if (lift := found.experiment) is None:
        return None
    control = "your own rule" if found.control == CALLER else f"policy {found.control}"
    sizes = f"{found.arms[POLICY].episodes:,} episodes against {found.arms[CONTROL].episodes:,}"
    if lift.low is None:
        return f"The test against {control} has too few episodes so far: {sizes}."
    sign = -lift.sign if found.minimize else lift.sign
    standing = {1: "better than", -1: "worse than", 0: "not yet clearly apart from"}[sign]
    return f"It is {standing} the control, {control}: {_shown(lift, '+')} an episode, from {sizes}."


def limit(use: LimitUse) -> str:
    bound = f"at least {use.at_least:.4g}" if use.at_most is None else f"at most {use.at_most:.4g}"
    return f'The limit "{use.name}" is {bound}, and stands at {_shown(use.policy)}.'


def _shown(found: Estimate, sign: str = "") -> str:
    return f"{figure(found.value, found, sign)} ({span(found, sign)})"
