"""From sums to a verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nextbest.evaluation import support, wording
from nextbest.evaluation.estimators.estimator import MeanEstimator
from nextbest.evaluation.facts import Facts
from nextbest.evaluation.figures import Allowance, for_served_policy, stage_gap, widened, within
from nextbest.evaluation.ladder import FEWEST_EFFECTIVE, FEWEST_SHOWN, LIKELY, Pick, pick_estimator
from nextbest.evaluation.power import growth_needed
from nextbest.evaluation.result import USUAL_ERRORS, Estimate, Evaluation, Verdict
from nextbest.evaluation.smoothing import Smoothing, pick_smoothing
from nextbest.evaluation.support import MOST_EXCESS, MOST_UNSUPPORTED, Doubt
from nextbest.evaluation.totals import Totals

# Of the way from the estimate to the near end of its interval. With 0 closer than this, about 1.3
# standard errors, the lift may well be 0, and then no number of episodes settles it.
PROMISING = 0.66
VERDICTS: dict[int, Verdict] = {1: "better", -1: "worse", 0: "unclear"}

Allowances = Mapping[str, Allowance]  # by figure: "lift", "policy" or "against"


@dataclass(frozen=True)
class Assessment:
    """Figures are in the sign in which higher is better, until `conclude` turns them back."""

    sums: Totals
    facts: Facts
    carried: float = 0.0  # as `Staged` has it
    refusal: str | None = None  # a reason to give no interval, beside those that the sums show

    @cached_property
    @np.errstate(all="ignore")
    def pick(self) -> Pick:
        return pick_estimator(self.sums, self.facts.longest == 1, self.facts.ratios.estimated)

    @cached_property
    def smoothing(self) -> Smoothing:
        return pick_smoothing(self.sums)

    @cached_property
    @np.errstate(all="ignore")
    def gaps(self) -> dict[str, float]:
        """The share of each side's decisions that leave what the log tried."""
        sums = self.sums
        return {side: support.unsupported(sums, side, self.facts.ratios) for side in sums.sides}

    @cached_property
    @np.errstate(all="ignore")
    def doubts(self) -> list[Doubt]:
        size = self.sums.effective_size(self.pick.estimator)
        found = support.doubts(self.sums, self.facts, self.gaps, size)
        return [*found, Doubt("no_bound", self.refusal)] if self.refusal else found

    def untried(self, span: Allowance) -> dict[str, Allowance]:
        """What the log never tried may earn as little, or as much, as anything in it."""
        length = self.sums.length
        allowances = {
            side: Allowance(*(gap * length * x for x in span)) for side, gap in self.gaps.items()
        }
        both = np.add(allowances["policy"], allowances.get("against", Allowance()).turned())
        return allowances | {"lift": Allowance(*(self.sums.differs() * both))}

    def figure(self, name: str, hidden: Allowances | None = None) -> Estimate:
        """The lift or a side's value. `hidden` is the allowance for hidden bias."""
        sums, pick, usual = self.sums, self.pick, self.sums.logged.value
        found, smoothing = self.smoothing.of(sums, name, pick.estimator)
        untried = self.untried(Allowance(*np.abs(np.subtract(self.facts.returns, usual))))
        allowances = [each.get(name, Allowance()) for each in (untried, hidden or {})]
        found = widened(found, smoothing, *allowances)
        if self.doubts:
            found = Estimate(found.value)
        if name != "against":
            found = widened(found, Allowance.towards(pick.bias))
        if name != "against" and sums.leads:
            gained = (sums.sides["policy"].estimates[pick.estimator].estimate().value or 0) - usual
            lead = stage_gap(sums.leads[pick.estimator].value, self.carried, gained)
            if sums.sides["policy"].narrower:  # a window blurs a lead as much as it is flattered
                lead = lead._replace(most=lead.seeming)
            found = for_served_policy(found, lead, 0 if name == "lift" else usual)
        return self._possible(found, name)

    def conclude(self, hidden: Allowances | None = None) -> Evaluation:
        sums, facts, pick, ratios = self.sums, self.facts, self.pick, self.facts.ratios
        figures = {name: self.figure(name, hidden) for name in ("lift", *sums.sides)}
        objections = self._objections(figures["lift"])
        verdict = "unclear" if objections else VERDICTS[figures["lift"].sign]
        more = None if objections or hidden else self._more_episodes(figures["lift"])
        estimates, wild = self._estimates()
        estimates[pick.estimator.name] = figures["policy"]
        logged = sums.logged.estimate()
        logged = logged if sums.episodes >= FEWEST_SHOWN else Estimate(logged.value)
        shown = {name: found.times(facts.sign) for name, found in figures.items()}

        reasons = [*(doubt.message for doubt in self.doubts), *objections]
        reason = (
            reasons[0] if reasons else wording.finding(shown["lift"], facts.other, facts.sign < 0)
        )
        reason += wording.settling(more)
        warnings = [reason, *reasons[1:]] if verdict == "unclear" else []
        if not objections:
            warnings += [wording.overruled(bolder, pick.estimator) for bolder in self._overruled]
        assumed = wording.assumptions(ratios.estimated, pick.estimator, facts.gamma, facts.longest)
        return Evaluation(
            verdict=verdict,
            logged=self._possible(logged, "logged").times(facts.sign),
            policy=shown["policy"],
            lift=shown["lift"],
            estimator=pick.estimator.name,
            estimates={name: found.times(facts.sign) for name, found in estimates.items()},
            episodes=sums.episodes,
            effective_sample_size=sums.effective_size(pick.estimator),
            warnings=[*warnings, *wild, *self._cautions(), *ratios.warnings],
            reason=reason,
            more_episodes=more,
            against=shown.get("against"),
            unsupported=self.gaps["policy"],
            propensities="estimated" if ratios.estimated else "logged",
            gamma=facts.gamma,
            assumptions=[*assumed, *ratios.assumptions, *[wording.STAGED] * bool(sums.leads)],
            minimize=facts.sign < 0,
            over=facts.other,
        )

    @property
    def _overruled(self) -> Sequence[MeanEstimator]:
        """Wrong propensities set the estimators apart too, and are then the cause to name."""
        return () if self.facts.misfit else self.pick.overruled

    def _possible(self, found: Estimate, name: str) -> Estimate:
        """A few episodes do not show what the rewards allow, so they rule nothing out."""
        low, high = self.facts.bounds
        if self.sums.episodes < FEWEST_EFFECTIVE:
            return found
        if name != "lift":
            return within(found, low, high)
        if "against" in self.sums.sides:
            return within(found, low - high, high - low)
        logged = self.sums.logged.estimate()
        least, most = (
            self.sums.logged.value if x is None else x for x in (logged.low, logged.high)
        )
        return within(found, min(low - most, 0), max(high - least, 0))

    def _estimates(self) -> tuple[dict[str, Estimate], list[str]]:
        """The policy's value by each estimator, with an interval only where that can be trusted."""
        sums, sign, estimates = self.sums, self.facts.sign, {}
        biased = any(doubt.growth is None for doubt in self.doubts)
        biased |= sums.earning < support.FEWEST_EARNING
        for each, own in sums.sides["policy"].estimates.items():
            found, enough = own.estimate(), sums.effective_size(each, ["policy"]) >= FEWEST_SHOWN
            trusted = each.has_interval and enough and not biased
            estimates[each.name] = found if trusted else Estimate(found.value)
        wild = [
            name
            for name, found in estimates.items()
            if found.value is not None
            and within(Estimate(found.value), *self.facts.bounds) == Estimate()
        ]
        shown = {
            name: self._possible(Estimate(found.value) if name in wild else found, "policy")
            for name, found in estimates.items()
        }
        named = [wording.with_value(name, shown[name].times(sign)) for name in wild]
        return shown, wording.out_of_range(named, sorted(sign * end for end in self.facts.bounds))

    def _objections(self, lift: Estimate) -> list[str]:
        """Reasons to withhold the verdict that the interval alone would give."""
        found, sign, safer = [], self.facts.sign, self.pick.estimator
        for bolder in self._overruled:
            other, own = self.sums.lifts[bolder].value, self.sums.lifts[safer].value
            if not lift.sign or np.sign(other) != lift.sign:
                found.append(wording.disagreement(bolder, sign * other, safer, sign * own))
        if not self.doubts and self.sums.lifts[safer].value and self.figure("policy").value is None:
            found.append("The estimate lies outside what the logged rewards allow.")
        return found

    def _cautions(self) -> Sequence[str]:
        sums, facts = self.sums, self.facts
        found = [wording.STRAINED] * self.pick.strained + [wording.SHARP] * self.smoothing.sharp
        for side, gap in self.gaps.items():
            found += [wording.gap(side, gap)] * (0 < gap <= MOST_UNSUPPORTED)
            excess = sums.sides[side].excess
            off = excess.value / sums.length
            # Logged propensities are taken on trust, until chance no longer explains the excess.
            suspect = facts.ratios.estimated or excess.surely(LIKELY)
            if suspect and abs(off) > MOST_EXCESS and sums.episodes >= FEWEST_EFFECTIVE:
                found.append(wording.off_balance(side, 1 + off, facts.ratios.estimated))
        return [*found, *wording.cautions(facts.ratios.estimated, facts.cut_off, sums.episodes)]

    def _more_episodes(self, lift: Estimate) -> int | None:
        """To two figures, if the lift is what it seems. None where more may not help."""
        if self.doubts:
            growth = max(doubt.growth or math.inf for doubt in self.doubts)
        elif lift.value and lift.low is not None and lift.high is not None and not lift.sign:
            way = abs(lift.value / (lift.value - (lift.low if lift.value > 0 else lift.high)))
            growth = growth_needed(way * USUAL_ERRORS) if way >= PROMISING else math.inf
        else:
            return None
        more = self.sums.episodes * (growth - 1)
        return math.ceil(float(f"{more:.2g}")) if growth < 1e6 else None
