"""The ratio model for each kind of action."""

from typing import Any

from nextbest.evaluation.ratios.amounts import AmountRatios
from nextbest.evaluation.ratios.choices import ChoiceRatios
from nextbest.evaluation.ratios.items import ItemRatios
from nextbest.evaluation.ratios.model import RatioModel
from nextbest.evaluation.ratios.slates import SlateRatios

RATIO_MODELS: dict[str, type[RatioModel[Any]]] = {
    "choices": ChoiceRatios,
    "amounts": AmountRatios,
    "items": ItemRatios,
    "slates": SlateRatios,
}
