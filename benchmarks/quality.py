"""How good is the policy that `train` learns, by its true value?"""

from benchmarks import campaigns, effects, peers, studies
from benchmarks.families import FAMILIES, rows_of, trained, world_of
from benchmarks.processes import clocked

HEADLINE = ("gain", "CPU seconds")
HARM = -0.05  # a gain below this is a real loss, and no longer noise about the old rule


def measure(job, folder):
    """The verdict is skipped to save time. `train` learns from every episode either way."""
    world, rows = world_of(job), rows_of(job)
    if job.who.peer:
        policy, seconds = peers.fit(job.who.peer, world, rows)
    else:
        settings = {} if job.judged else {"holdout": 0}
        (_, policy), seconds = clocked(lambda: trained(job, folder, **settings))
    found = world.figures(policy, world.value(policy))
    harmed = None if found["gain"] is None else found["gain"] < HARM
    return found | {f"gain below {HARM}": harmed, "CPU seconds": seconds}


CASES = (
    {
        name: family.case(measure, family.quality, family.peers)
        for name, family in FAMILIES.items()
        if not family.judged
    }
    | studies.QUALITY
    | campaigns.QUALITY
    | effects.QUALITY
)
