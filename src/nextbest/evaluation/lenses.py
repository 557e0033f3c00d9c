"""The lens for each kind of action."""

from nextbest.evaluation.amounts import AmountLens
from nextbest.evaluation.choices import ChoiceLens
from nextbest.evaluation.lens import Lens

LENSES: dict[str, type[Lens]] = {
    "choices": ChoiceLens,
    "amounts": AmountLens,
}
