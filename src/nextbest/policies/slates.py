"""A policy that shows several items, best first."""

from typing import Any

import polars as pl

from nextbest.actions.items import Slates
from nextbest.policies.items import ItemPolicy


class SlatePolicy(ItemPolicy):
    @property
    def size(self) -> int:
        assert isinstance(self.actions, Slates)
        return self.manifest.sampler.k or self.actions.size

    def action_of(self, chosen: list[Any]) -> Any:
        return chosen

    def actions_of(self, items: pl.Series) -> pl.Series:
        return items.reshape((len(items) // self.size, self.size)).arr.to_list().list.drop_nulls()

    def leading(self, action: Any) -> Any:
        return action[0]
