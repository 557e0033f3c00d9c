"""Giving a share of episodes to the candidate that `retrain` could not prove.

Over several steps, random exploration hardly ever follows a new policy for a whole episode, so no
amount of it shows that the new one is better. A trial follows it on purpose.
"""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from nextbest.errors import InputError
from nextbest.journal.format import EXPLORING, ON_TRIAL
from nextbest.outputs import HISTORY
from nextbest.policies.policy import Policy
from nextbest.progress import note
from nextbest.runs.live_folder import LiveFolder
from nextbest.runs.loading import load, rehearse
from nextbest.serving.decisions import Chances, Choose, Entry
from nextbest.serving.experiment import falls_in
from nextbest.serving.messages import Question
from nextbest.serving.run import WATCH_SECONDS, stamp_of
from nextbest.serving.scoring import ScoredRow

# Times --explore. Over a few steps, about as many episodes have an action at random.
USUAL_TIMES = 2
MOST_SHARE = 0.5  # beyond it, the live policy would be the one that is short of episodes


def usual_share(explore: float) -> float:
    return min(USUAL_TIMES * explore, MOST_SHARE)


@dataclass(frozen=True)
class Candidate:
    policy: Policy
    rival: str  # the id of the run that it is tried against


class ServedTrial:
    """It follows the live folder's history, where `retrain` names the candidate."""

    def __init__(self, folder: Path, share: float, seed: int | None) -> None:
        if not 0 <= share <= MOST_SHARE:
            raise InputError(f"--trial is {share:g}, but it is a share between 0 and {MOST_SHARE}.")
        self.folder, self.share, self._seed = LiveFolder(folder), share, seed
        self._seen = stamp_of(folder / HISTORY)
        self._candidate = self._load()

    def candidate(self, live: Policy, question: Question) -> Policy | None:
        """A promotion ends the trial at once, even before the history has been read again."""
        found = self._candidate
        if found and question.episode is not None and live.id.split(EXPLORING)[0] == found.rival:
            return found.policy
        return None

    def has(self, question: Question) -> bool:
        return falls_in(self.share, question.episode, b"nextbest trial")

    def entry(self, choose: Choose, live: ScoredRow, tried: ScoredRow, available: object) -> Entry:
        """The decision, whoever makes it, with the chance that each of the two would have."""
        entry = choose(available)
        chances = (each.probability(entry.decision.action, available) for each in (live, tried))
        return replace(entry, trial=Chances(self.share, *chances))

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if (stamp := stamp_of(self.folder.path / HISTORY)) != self._seen:
                self._seen, self._candidate = stamp, await asyncio.to_thread(self._load)

    def _load(self) -> Candidate | None:
        try:
            if not (trials := self.folder.trials()):
                return None
            rehearse(policy := load(self.folder.kept(trials[-1].policy), self._seed))
        except (InputError, OSError) as error:  # the live policy serves on without it
            note(f"warning: {error} No candidate is on trial.")
            return None
        note(f"{100 * self.share:g}% of episodes try candidate {policy.id}. --trial 0 stops that.")
        policy.id = f"{(rival := str(trials[-1].previous))}{ON_TRIAL}{policy.id}"
        return Candidate(policy, rival)
