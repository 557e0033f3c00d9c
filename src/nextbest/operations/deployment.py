"""The mixture of policies in service, loaded from run folders and reloaded when they change."""

from collections.abc import Sequence
from pathlib import Path

from nextbest.errors import InputError
from nextbest.files import PathLike
from nextbest.journal.format import CALLER, FILE_NAME, ServedId, is_journal
from nextbest.operations.live_folder import LiveFolder
from nextbest.outputs import HISTORY, MANIFEST, MODEL, check_file
from nextbest.policy.loading import load, rehearse
from nextbest.policy.mixture import Component, Mixture
from nextbest.progress import note

USUAL_CONTROL_SHARE = 0.1
# A trial's share, as a multiple of --explore. Over a few steps, about that many episodes explore.
USUAL_TRIAL_TIMES = 2
MOST_TRIAL_SHARE = 0.5  # beyond it, the live policy would be the one that is short of episodes
LOAD_ATTEMPTS = 5  # a folder that is being copied to is broken for a moment
NEVER_EXPLORES = (
    "This policy never explores, so its journal cannot judge another one. Pass --explore 0.1"
)


class Deployment:
    """Holds the current `mixture`. The arguments are the flags of `serve` with the same names."""

    def __init__(
        self,
        folder: Path,
        explore: float = 0.0,
        control: str | Path | None = None,
        share: float | None = None,
        trial: float | None = None,
        seed: int | None = None,
        evenly: bool = False,
    ) -> None:
        # Far apart, so that no component has the seed of another in any worker.
        seeds = [None if seed is None else seed + offset for offset in (0, 2**32, 2**33)]
        self.live = WatchedRun(folder, explore, seeds[0], evenly)
        self._control = None
        if control is not None and control != CALLER:
            self._control = WatchedRun(Path(control), 0, seeds[1])
        self._share = _control_share(control is not None, share)
        if self._control:
            _check_alike(self._control, self.live)
        self._trial = None
        if shares := [x for scale in (1, 2) if (x := _trial_share(scale * explore, trial))]:
            self._trial = WatchedTrial(self.live.folder, shares, seeds[2])
        self._watched = [each for each in (self.live, self._control, self._trial) if each]
        self.mixture = self._mixed()

    @property
    def is_stale(self) -> bool:
        """Whether there is anything to reload. It reads only the files' sizes and times."""
        return any(each.is_stale for each in self._watched)

    def reload(self) -> None:
        """Replace `mixture`. Requests in flight keep the one that they started with."""
        for each in self._watched:
            if each.is_stale:
                each.reload()
                self.mixture = self._mixed()

    def announce_control(self) -> None:
        if self._share:
            run = self.mixture.control
            control = f"policy {run.id}" if run else 'the request\'s "control"'
            note(f"{100 * self._share:g}% of episodes are held out for {control}.")

    def _mixed(self) -> Mixture:
        live = self.live.component
        control = self._control.component if self._control else None
        candidate = self._trial.component if self._trial else None
        if candidate and candidate.id.run != live.id.run:  # a promotion ends the trial at once
            candidate = None
        trial_share = self._trial.share if self._trial else 0.0
        return Mixture(live, control, self._share, candidate, trial_share)


class WatchedRun:
    """The policy in a run folder. If new files cannot be loaded, the old policy stays."""

    def __init__(
        self, folder: Path, explore: float, seed: int | None, evenly: bool = False
    ) -> None:
        self.folder, self._explore, self._seed = folder.expanduser(), explore, seed
        self._evenly = evenly
        self.fault: str | None = None  # why the folder's policy is not the one in service
        self._seen, self._failures = self._stamps(), 0
        self.component = self._load()

    @property
    def is_stale(self) -> bool:
        return self._stamps() != self._seen or 0 < self._failures < LOAD_ATTEMPTS

    def reload(self) -> None:
        if (stamps := self._stamps()) != self._seen:
            self._seen, self._failures = stamps, 0
        try:
            loaded = self._load()
        except Exception as error:  # whatever is wrong with it, the old one must stay
            self._failures += 1
            if self._failures == LOAD_ATTEMPTS:
                self.fault = str(error)
                note(f"warning: {error} Policy {self.component.id} stays in service.")
            return
        self.fault, self._failures = None, 0
        if loaded.id != self.component.id:
            loaded.policy.random = self.component.policy.random
            self.component = loaded
            self.announce()

    def announce(self) -> None:
        """Say which policy is in service, and warn if its exploring is amiss."""
        manifest = self.component.policy.manifest
        note(f"Serving policy {self.component.id} ({manifest.learner}) from {self.folder}.")
        if not manifest.sampler.explores:
            note(f"warning: {NEVER_EXPLORES} to explore on one decision in ten.")
        if cost := self.component.policy.exploring_cost:
            note(f"Exploring gives up about {cost:.2g} a decision, by the policy's own scores.")
        prices = manifest.prices
        if self._explore and prices and any(prices.each) and not prices.lottery:
            note(
                "warning: The prices of this run's limits do not allow for --explore, which may "
                "break them. Set the share in [sampler] when training, or add --cap."
            )

    def _stamps(self) -> list[tuple[int, ...] | None]:
        return [_stamp(self.folder / name) for name in (MANIFEST, MODEL)]

    def _load(self) -> Component:
        component = Component.of(load(self.folder, self._seed), self._explore, self._evenly)
        rehearse(component.policy)
        return component


class WatchedTrial:
    """The candidate that `retrain` could not prove, which it names in the live folder's history.

    Over several steps, random exploration hardly ever follows a new policy for a whole episode, so
    no amount of it shows that the new one is better. A trial follows it on purpose.

    A policy of one step is tried only after a change, when every action is in doubt again. So that
    trial is a new experiment too: it gets the second of the `shares`, and half of it is at random.
    """

    def __init__(self, folder: Path, shares: Sequence[float], seed: int | None) -> None:
        self._folder, self._shares, self._seed = LiveFolder(folder), shares, seed
        self.share = shares[0]
        self.component: Component | None = None
        self.reload()

    @property
    def is_stale(self) -> bool:
        return _stamp(self._folder.path / HISTORY) != self._seen

    def reload(self) -> None:
        self._seen, self.component = _stamp(self._folder.path / HISTORY), None
        try:
            if not (trials := self._folder.trials()):
                return
            rehearse(policy := load(self._folder.kept(trials[-1].policy), self._seed))
        except Exception as error:  # whatever is wrong with it, the live policy serves on
            note(f"warning: {error} No candidate is on trial.")
            return
        served = ServedId(str(trials[-1].previous), candidate=policy.id)
        self.share, is_experiment = self._shares[policy.takes_one_step], policy.takes_one_step
        self.component = Component(policy.exploring(0.5, True) if is_experiment else policy, served)
        note(
            f"{100 * self.share:g}% of episodes try candidate {served.candidate}. "
            "--trial 0 stops that."
        )


def journal_path(folder: Path, given: PathLike | None) -> Path:
    """Where decisions go. Opening the journal checks any file that is there."""
    path = Path(given).expanduser() if given else folder / FILE_NAME
    if path.name != FILE_NAME and not (path.exists() and path.stat().st_size):
        check_file(path, is_earlier=is_journal)
    return path


def _control_share(has_control: bool, share: float | None) -> float:
    if share is None:
        return USUAL_CONTROL_SHARE if has_control else 0.0
    if not has_control:
        raise InputError("--share is the control's share. Add --control RUN or --control caller.")
    if not 0 < share < 1:
        raise InputError(
            f"--share is {share:g}, but both arms need episodes. Give a share above 0 and below 1, "
            "such as 0.1."
        )
    return share


def _check_alike(control: WatchedRun, live: WatchedRun) -> None:
    controls, lives = (run.component.policy.manifest.actions for run in (control, live))
    if not lives.is_like(controls):
        raise InputError(
            f"--control {control.folder} chooses {controls.noun}, but the policy chooses "
            f"{lives.noun}. Name a run with the same kind of action."
        )


def _trial_share(explore: float, share: float | None) -> float:
    if share is None:
        return min(USUAL_TRIAL_TIMES * explore, MOST_TRIAL_SHARE)
    if not 0 <= share <= MOST_TRIAL_SHARE:
        raise InputError(
            f"--trial is {share:g}, but it is a share between 0 and {MOST_TRIAL_SHARE}."
        )
    return share


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Changes when a file is rewritten or replaced, or a link to its folder is repointed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
