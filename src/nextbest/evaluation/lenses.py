"""The lens for each kind of action."""

from nextbest.evaluation.amounts import AmountLens
from nextbest.evaluation.choices import ChoiceLens
from nextbest.evaluation.items import ItemLens
from nextbest.evaluation.lens import Lens
from nextbest.evaluation.slates import SlateLens

LENSES: dict[str, type[Lens]] = {
    "choices": ChoiceLens,
    "amounts": AmountLens,
    "items": ItemLens,
    "slates": SlateLens,
}
