"""What a journal takes and gives back: questions, decisions, outcomes, and its refusals."""

from typing import Annotated, Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict, Field

from nextbest.data.actions.space import ActionSpace, Label
from nextbest.errors import InputError
from nextbest.journal.features import MOST_METRICS
from nextbest.journal.format import Description

MOST_REWARD = 1e30  # a log refuses larger ones

Id = Annotated[str, Field(min_length=1, max_length=1000)]
Earning = Annotated[float, Field(gt=-MOST_REWARD, lt=MOST_REWARD)]
Answer = dict[str, Any]  # what the caller is told: the decision's id, action, probability and so on


class UnknownIdError(InputError):
    """An outcome names a decision that the journal does not hold."""


class ConflictError(InputError):
    """An id or an event is stored already, with other values."""


class CapError(InputError):
    """Every available action has reached its cap."""


class Message(BaseModel):
    """A misspelt field is refused: an "available" that went unnoticed would allow anything."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    def check(self) -> None:
        """Refuse fields that do not go together."""


class Question(Message):
    # A request for one decision. A docstring here would be copied into the OpenAPI document.
    features: dict[str, Any] = Field(description="an object that maps each column to its value")
    available: list[Label | dict[str, Label]] | str | None = Field(
        None, description="a list of the actions that are allowed, or text such as a|b"
    )
    episode: Id | int | None = Field(
        None, description="text or a whole number that the decisions of one episode share"
    )
    candidates: list[dict[str, Any]] | None = Field(
        None, description="a list of objects, each the features of one action"
    )
    id: Id | int | None = Field(
        None, description="text or a whole number of your own, which makes a retry safe"
    )
    control: Label | list[Label | dict[str, Any]] | dict[str, Any] | None = Field(
        None, description="the action that your own rule would take, for --control caller"
    )
    explain: bool | None = Field(None, description="true or false: whether to give the reasons")


class Outcome(Message):
    # What a decision earned, or a revision of that.
    id: Id | int = Field(description="the id that /decide gave")
    reward: Earning = Field(description="a finite number, between -1e30 and 1e30")
    terminal: bool | None = Field(None, description="true or false: whether the episode has ended")
    clicked: Label | None = Field(None, description="the item of the slate that was taken, or null")
    metrics: dict[Id, Earning | bool] | None = Field(
        None,
        max_length=MOST_METRICS,
        description=f"an object that maps at most {MOST_METRICS} names to finite numbers",
    )
    mode: Literal["replace", "add"] | None = Field(
        None, description='"replace" to correct the stored reward, or "add" to add to it'
    )
    event: Id | int | None = Field(
        None, description="text or a whole number that names this change, so that a retry is safe"
    )

    def check(self) -> None:
        if self.mode == "add" and self.event is None:
            raise InputError(
                '"event" is missing, but "add" needs it, or a retry would add twice. Send a key '
                'that names this change, such as "payment-3".',
            )
        if self.mode is None and self.event is not None:
            raise InputError('"event" names a change, so it needs "mode": "add" or "replace".')


class PolicyRecord(NamedTuple):
    """A row of the table `policies`."""

    id: str
    description: Description
    items: str


class Arm(NamedTuple):
    """A decision's place in an experiment, as the table `arms` stores it."""

    name: str  # POLICY or CONTROL
    control: str
    share: float
    other: float | None  # the other arm's probability of the action


class TrialRecord(NamedTuple):
    """The candidate's share, and both policies' probabilities of the action, as in `trials`."""

    share: float
    live: float | None
    candidate: float | None


class Chooser(Protocol):
    """What made a decision. The journal asks it again if a cap has closed some actions."""

    @property
    def actions(self) -> ActionSpace: ...

    def open_labels(self) -> set[str]:
        """The actions that the request allows."""

    def decide(self, available: Any) -> "Entry": ...


class Entry(NamedTuple):
    """A decision that is ready to be stored, with the request that it answers."""

    question: Question
    chooser: Chooser
    policy: PolicyRecord
    action: Any
    probability: float | None
    scores: dict[Any, float]
    explanation: dict[str, Any] | None
    available: Any  # the actions that were open, or None for all
    candidates: Any
    arm: Arm | None = None
    trial: TrialRecord | None = None


class Receipt(NamedTuple):
    """What the journal gives back for a decision."""

    answer: Answer
    repeated: bool  # whether the request had been answered before, so that nothing was stored
