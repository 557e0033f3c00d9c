"""A verdict that allows for something unlogged, and how much of that would undo it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from nextbest.arrays import Floats
from nextbest.evaluation import wording
from nextbest.evaluation.balance import balance
from nextbest.evaluation.estimators.doubly_robust import DR
from nextbest.evaluation.estimators.sums import Term
from nextbest.evaluation.figures import Allowance
from nextbest.evaluation.ladder import FEWEST_EFFECTIVE
from nextbest.evaluation.outcomes import terms
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.sensitivity import LONGEST, Exposure, breaking_point
from nextbest.evaluation.totals import SIDES
from nextbest.tables.kinds import Kind


@np.errstate(all="ignore")
def with_hidden_bias(scores: Scores, kinds: Mapping[str, Kind], odds: float | None) -> Evaluation:
    """The verdict at these odds. With estimated propensities, it also says what it rests on."""
    ratios, found = scores.facts.ratios, scores.evaluation
    widen = odds is not None and odds > 1
    if not (ratios.estimated or widen):
        return found
    propensity = ratios.propensities(scores.seen)
    bias = HiddenBias(scores, propensity)
    if odds and widen:
        found = replace(bias.allowing(odds), hidden_bias=odds)
    if ratios.estimated:
        table = [] if propensity is None else balance(scores.seen, kinds, propensity)
        # Where ranges of amounts differ by row, no weights balance them, and windows need none.
        weighed = table if ratios.discrete else []
        found = replace(found, breaks_at=bias.breaks_at(), balance=table)
        found = replace(
            found, warnings=[*found.warnings, *wording.unbalanced(weighed, found.episodes)]
        )
    return replace(found, proviso=wording.proviso(found, bias.obstacle))


@np.errstate(all="ignore")
def allowing_for(scores: Scores, odds: float | None) -> Evaluation:
    """Only the verdict."""
    if odds is None or odds == 1:
        return scores.evaluation
    propensity = scores.facts.ratios.propensities(scores.seen)
    return HiddenBias(scores, propensity).allowing(odds)


class HiddenBias:
    """Bounds are worked out on the sample, and widen the whole log's figures."""

    def __init__(self, scores: Scores, propensity: Floats | None) -> None:
        self.scores, self.assessment = scores, scores.assessment
        self.tables = {n: scores.sample[n].table for n in SIDES if n in scores.sample}
        self.propensity = propensity

    @cached_property
    def obstacle(self) -> str | None:
        """Why no bound is available, if none is."""
        facts = self.scores.facts
        if self.propensity is None:
            return "for slates"
        if facts.longest > 1 and not facts.ratios.discrete:
            return "for amounts over several steps"
        if facts.longest > LONGEST:
            return f"for episodes of more than {LONGEST} steps"
        if facts.longest > 1 and self.assessment.sums.effective_size(DR()) < FEWEST_EFFECTIVE:
            return "where so few whole episodes went as the policy would have gone"
        return None

    def allowing(self, odds: float) -> Evaluation:
        if self.obstacle:
            return replace(self.assessment, refusal=wording.no_bound(self.obstacle)).conclude()
        allowances = {name: self._allowance(name, odds, (-1, 1)) for name in ("lift", *self.tables)}
        return self.assessment.conclude(allowances)

    def breaks_at(self) -> float | None:
        sign = self.assessment.figure("lift").sign

        def stands(odds: float) -> bool:
            allowance = self._allowance("lift", odds, (-sign,))
            return self.assessment.figure("lift", {"lift": allowance}).sign == sign

        if self.scores.evaluation.verdict == "unclear":
            return 1.0
        return None if self.obstacle else breaking_point(stands)

    def _allowance(self, name: str, odds: float, ways: tuple[int, ...]) -> Allowance:
        """How much further each end of the bound's own interval lies than the estimate's."""
        seen, term, allowance = self.scores.seen, self._terms[name], {}
        plain = term.summed(seen).estimate()
        for way in ways:
            most = sum(each.most(odds, way * sign) for sign, each in self._exposures[name])
            bound = replace(term, values=term.values + way * most).summed(seen).estimate()
            far, near = (bound.high, plain.high) if way > 0 else (bound.low, plain.low)
            allowance[way] = np.inf if far is None or near is None else max(way * (far - near), 0)
        return Allowance(allowance.get(-1, 0), allowance.get(1, 0))

    @cached_property
    def _terms(self) -> dict[str, Term]:
        return terms(self.tables, self.assessment.pick.estimator)

    @cached_property
    def _exposures(self) -> dict[str, list[tuple[int, Exposure]]]:
        """What each figure is made of, with the sign of each part."""
        assert self.propensity is not None
        propensity = self.propensity * self.scores.facts.ratios.discrete
        sides = {
            name: Exposure(table, table.predictions.tilt * table.predictions.ratio, propensity)
            for name, table in self.tables.items()
        }
        lift = [(1, sides["policy"])]
        if (other := sides.get("against")) and self.scores.facts.longest == 1:
            # Where both policies agree, the same bias meets both, and cancels.
            lift = [(1, replace(sides["policy"], weights=sides["policy"].weights - other.weights))]
        elif other:
            lift.append((-1, other))
        lift = lift if self.assessment.sums.differs() else []
        return {name: [(1, each)] for name, each in sides.items()} | {"lift": lift}
