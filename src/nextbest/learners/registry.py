"""Every learner, by name. Each is imported only when it is asked for."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from nextbest.errors import InputError, suggestion

if TYPE_CHECKING:  # the command's help lists the names, and must load nothing
    from nextbest.data.actions.kinds import Actions
    from nextbest.learners.learner import Learner


class Registered(NamedTuple):
    home: str  # of its class. `auto` has none, since it is built from the others
    takes: tuple[str, ...] = ("choices",)  # the kinds of action
    live: Mapping[str, Any] | None = None  # if it learns live: a config that the user's overrides
    priced: bool = False  # whether it can keep limits: its scores are mean totals of the reward


_VALUES = {"learner": {"batch_size": 64, "n_step": 3}}
_EPISODES = {"learner": {"learning_rate": 0.005}, "live": {"train_every": 128}}
_ACTORS = {"exploration": {"start": 0.3, "end": 0.1}}

LEARNERS = {
    "auto": Registered("", ("choices", "amounts", "items", "slates"), priced=True),
    "dqn": Registered("rl.dqn:DQN", ("choices", "items"), _VALUES, priced=True),
    "c51": Registered("rl.distributional:C51", ("choices", "items"), _VALUES),
    "qr-dqn": Registered("rl.distributional:QRDQN", ("choices", "items"), _VALUES),
    "blend": Registered("learners.blend.learner:Blend", ("choices", "amounts"), priced=True),
    "trees": Registered("learners.trees:Trees", priced=True),
    "table": Registered("learners.table.learner:Tabular", priced=True),
    "reinforce": Registered("rl.reinforce:Reinforce", live=_EPISODES),
    "lspi": Registered("rl.lspi.learner:LSPI", live={}),
    "ddpg": Registered("rl.actor_critic:DDPG", ("amounts",), _ACTORS, priced=True),
    "td3": Registered("rl.actor_critic:TD3", ("amounts",), _ACTORS, priced=True),
    "sac": Registered("rl.actor_critic:SAC", ("amounts",), _ACTORS, priced=True),
    "slate-q": Registered("rl.slate_q:SlateQ", ("slates",)),
    "single": Registered("learners.baselines:Single"),
    "rules": Registered("learners.rules:Rules", priced=True),
    "clone": Registered("learners.baselines:Clone"),
}
OWN = Registered("learners.own:OwnLearner", ("choices", "amounts"))


def build_learner(settings: Mapping[str, Any]) -> "Learner":
    """The learner that a [learner] section names, which is not `auto`."""
    name = str(settings["name"])
    if ":" in name:
        raise InputError(
            f'The learner "{name}" is your own code, which no file or run folder may import. '
            f"If you trust it, pass --learner {name} to train."
        )
    if name not in LEARNERS:
        raise InputError(f'"{name}" is not a learner. {suggestion(name, LEARNERS)}')
    kind: type[Learner] = pkgutil.resolve_name(f"nextbest.{LEARNERS[name].home}")
    return kind.parse({**settings, "name": name}, "learner")


def learner_names(kind: str | None = None, live: bool = False, priced: bool = False) -> str:
    """Of the learners for this kind of action, as a phrase."""
    *most, last = (
        name
        for name, each in LEARNERS.items()
        if kind in (None, *each.takes)
        and not (live and each.live is None)
        and each.priced >= priced
    )
    return f"{', '.join(most)} or {last}"


def check_fits(name: str, actions: "Actions") -> None:
    takes = LEARNERS.get(name, OWN).takes
    if actions.kind not in takes:
        hint = " If the actions are amounts, pass --continuous." * (takes == ("amounts",))
        others = learner_names(actions.kind)
        raise InputError(f"The learner {name} cannot choose {actions.noun}. Use {others}.{hint}")
