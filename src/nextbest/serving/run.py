"""The policy in service, which follows its run folder."""

import asyncio
from pathlib import Path

from nextbest.journal.format import EXPLORING
from nextbest.outputs import MANIFEST, MODEL
from nextbest.policies.policy import Policy
from nextbest.progress import note
from nextbest.runs.loading import load, rehearse

WATCH_SECONDS = 0.2
PATIENT_LOOKS = 5  # a folder that is being copied to is broken for a moment


class ServedRun:
    def __init__(self, folder: Path, explore: float, seed: int | None) -> None:
        self.folder, self._explore, self._seed = folder.expanduser(), explore, seed
        self.fault: str | None = None  # why what the folder holds is not what is served
        self._seen = self._stamp()
        self.policy = self._load()

    def announce(self) -> None:
        manifest = self.policy.manifest
        note(f"Serving policy {self.policy.id} ({manifest.learner}) from {self.folder}.")
        if not manifest.sampler.explores:
            note(
                "warning: This policy never explores, so its journal cannot judge another one. "
                "Pass --explore 0.1 to make one decision in ten at random."
            )
        prices = manifest.prices
        if self._explore and prices and any(prices.each) and not prices.lottery:
            note(
                "warning: The prices of this run's limits do not allow for --explore, which may "
                "break them. Set the share in [sampler] when training, or add --cap."
            )

    async def watch(self) -> None:
        """Requests in flight keep the policy that they started with."""
        failures = 0
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if (stamp := self._stamp()) != self._seen:
                self._seen, failures = stamp, 0
            elif not 0 < failures < PATIENT_LOOKS:
                continue
            try:
                policy = await asyncio.to_thread(self._load)
            except Exception as error:  # whatever is wrong with it, the old one must stay
                if (failures := failures + 1) == PATIENT_LOOKS:
                    self.fault = str(error)
                    note(f"warning: {error} Policy {self.policy.id} stays in service.")
                continue
            self.fault, failures = None, 0
            if policy.id != self.policy.id:
                policy.random = self.policy.random
                self.policy = policy
                self.announce()

    def _stamp(self) -> list[tuple[int, ...] | None]:
        """Changes when a file is rewritten or replaced, or a link to the folder is repointed."""
        return [stamp_of(self.folder / name) for name in (MANIFEST, MODEL)]

    def _load(self) -> Policy:
        policy = load(self.folder, self._seed)
        if self._explore:
            approved, policy = policy.id, policy.exploring(self._explore)
            policy.id = f"{approved}{EXPLORING}{self._explore:g}"  # so it traces to its report
        rehearse(policy)
        return policy


def stamp_of(path: Path) -> tuple[int, ...] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
