"""What a lift is taken over, in place of the old rule."""

from dataclasses import dataclass, replace
from typing import Any

from nextbest.api.read import needs, with_features
from nextbest.errors import InputError
from nextbest.evaluation.kinds import registry as targets
from nextbest.evaluation.target import Target
from nextbest.logs.history import History
from nextbest.logs.log import Log
from nextbest.logs.past import with_history
from nextbest.policies.policy import Policy
from nextbest.runs.loading import load
from nextbest.runs.spec import Spec
from nextbest.sources.pieces import is_path


@dataclass(frozen=True)
class Baseline:
    """At most one of the three is given."""

    run: Policy | None = None
    always: str | None = None
    choice: str | None = None

    @classmethod
    def asked(cls, spec: Spec, run: Any = None) -> "Baseline":
        """`run` is a policy or its folder, and overrides the one that the settings name."""
        run = spec.against if run is None else run
        given = (None if run is None else loaded(run), spec.against_always, spec.against_choice)
        if sum(each is not None for each in given) > 1:
            raise InputError(
                "Name one baseline: --against RUN, --against-always ACTION or "
                "--against-choice COLUMN."
            )
        return cls(*given)

    @property
    def runs(self) -> list[Policy]:
        return [self.run] if self.run else []

    def hidden(self, log: Log) -> list[str]:
        """A column of choices is no feature."""
        return [] if self.choice is None else [log.table.need(self.choice, "--against-choice")]

    def read(self, log: Log) -> Log:
        """With the columns that the baseline needs, and no more features than it had."""
        if not (hidden := self.hidden(log)) and not self.run:
            return log
        read = with_choices(log, self.runs, hidden)
        features = {name: kind for name, kind in read.features.items() if name in log.features}
        spellings = {name: how for name, how in read.spellings.items() if name not in hidden}
        return replace(read, features=features, spellings=spellings, history=log.history)

    def target(self, log: Log) -> Target | None:
        """The log must come from `with_choices`."""
        if self.always is not None:
            return targets.always(self.always, log, "--against-always")
        if self.run:
            return targets.served(self.run, log)
        return next((targets.chosen(column, log) for column in self.hidden(log)), None)


def with_choices(log: Log, runs: list[Policy], hidden: list[str]) -> Log:
    """The log with the runs' features, and with columns of choices that are no features."""
    kinds, spellings = needs(runs)
    log = with_features(log, kinds | dict.fromkeys(hidden, log.actions.cell_kind), spellings)
    recalls = [
        each for run in runs if run.manifest.history for each in run.manifest.history.recalls
    ]
    log = with_history(log, History(recalls=tuple(dict.fromkeys(recalls)))) if recalls else log
    return replace(log, features={n: k for n, k in log.features.items() if n not in hidden})


def loaded(run: Any) -> Policy:
    if isinstance(run, Policy):
        return run
    if is_path(run):
        return load(run)
    raise InputError(
        "A policy is what nextbest.load gives, a run folder or a function, "
        f"not a {type(run).__name__}."
    )
