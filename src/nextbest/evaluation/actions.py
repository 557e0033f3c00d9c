"""What each action does if all get it, and how well a score ranks rows by what treating them does.

Both are for logs of one step whose actions are labels, and are taken over one *control* action.
The area under a ranking's curve is the rank-weighted average effect (Yadlowsky and others, 2021).
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from nextbest.arrays import Floats, Indices
from nextbest.data.actions.choices import Choices, availability
from nextbest.data.layout import ACTION, AVAILABLE
from nextbest.data.log import Log
from nextbest.data.spellings import label_of
from nextbest.evaluation.estimators import DR
from nextbest.evaluation.intervals import Term
from nextbest.evaluation.kinds.choices import greedy, uniform
from nextbest.evaluation.result import ActionEffect, Estimate, Ranking, RankPoint
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.target import Target
from nextbest.evaluation.verdict import Assessment
from nextbest.policy.choices import ChoicePolicy

SCORE = "@score "  # before the name of another model's score, among a log's columns
POLICY = "policy"
MOST_ACTIONS = 12  # the commonest, since each takes a pass over the sample
MOST_UNTRIED = (
    0.05  # of the rows; with more, a ranking's figures are a model's, and get no interval
)
POINTS, GROUPS = 20, 10  # of a curve, and of the ranked rows


class Compared(NamedTuple):
    """The actions that were named, as text."""

    control: str | None = None  # else the commonest
    treatment: str | None = None  # else a run's own choice, or the best single action


class Actions:
    """Every figure is of the nuisances' sample."""

    def __init__(self, assessment: Assessment, named: Compared) -> None:
        self._assessment, self._named, self._scores = assessment, named, assessment.scores
        self._sample, self._log = self._scores.sample, self._scores.log
        assert isinstance(self._log.actions, Choices)
        self._choices = self._log.actions
        self._labels = list(map(label_of, self._choices.labels))
        self._counts = np.bincount(self._sample.rows[ACTION], minlength=len(self._labels))
        self._control = self._place(named.control) if named.control else int(self._counts.argmax())

    @staticmethod
    def suit(log: Log) -> bool:
        return log.actions.is_labelled and log.actions.count > 1 and log.size.longest == 1

    @property
    def control(self) -> str:
        return self._labels[self._control]

    @cached_property
    def effects(self) -> dict[str, ActionEffect]:
        common = np.argsort(-self._counts, kind="stable")[:MOST_ACTIONS]
        found = {}
        for action in sorted({*common[self._counts[common] > 0].tolist(), self._control}):
            control = None if action == self._control else self._always[self._control]
            nuisances, target = self._scores.nuisances, self._always[action]
            own = Assessment(Scores(nuisances, target, control, sampled=True))
            effect = own.lift if control else Estimate(0.0, 0.0, 0.0)
            found[self._labels[action]] = ActionEffect(
                *map(self._vouched, (own.estimate("policy"), effect))
            )
        return found

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        """By each score's name. A run's own is that of its best action but the control."""
        rows, own = self._sample.rows, self._run_scores()
        scores = {
            name.removeprefix(SCORE): rows[name].to_numpy()
            for name in rows.columns
            if name.startswith(SCORE)
        }
        if own is None and not scores:
            return {}
        treated = np.full(len(rows), self._treatment())
        if own is not None:
            others = np.where(np.arange(own.shape[1]) == self._control, -np.inf, own)
            treated = treated if self._named.treatment else others.argmax(axis=1)
            lead = own[np.arange(len(rows)), treated] - own[:, self._control].clip(-1e30)
            scores = {POLICY: lead.clip(-1e30), **scores}
        effect, is_sound = self._row_effects(treated)
        ranked = {name: Ranked(each, effect, self._sample.weight) for name, each in scores.items()}

        def estimate(term: Term) -> Estimate:
            found = term.summed(self._sample).estimate().times(self._log.sign)
            return found if is_sound else Estimate(found.value)

        def ranking(name: str, one: Ranked) -> Ranking:
            over = {n: estimate(one.area - x.area) for n, x in ranked.items() if n != name}
            shares = (np.arange(1, POINTS + 1) / POINTS).tolist()
            return Ranking(
                estimate(one.area),
                [RankPoint(share, estimate(one.gain(share))) for share in shares],
                [estimate(one.group(at / GROUPS, (at + 1) / GROUPS)) for at in range(GROUPS)],
                over.pop(POLICY, None),
                over,
            )

        return {name: ranking(name, one) for name, one in ranked.items()}

    def _vouched(self, estimate: Estimate) -> Estimate:
        """A column that was left out, and may have chosen the action, leaves no interval."""
        return Estimate(estimate.value) if self._assessment.left_out.question else estimate

    def _place(self, action: str) -> int:
        return self._labels.index(
            self._choices.text_of(self._choices.as_served(action, "--always"))
        )

    def _treatment(self) -> int:
        if self._named.treatment and self._place(self._named.treatment) != self._control:
            return self._place(self._named.treatment)
        others = {name: x.effect.value for name, x in self.effects.items() if name != self.control}
        sign, spare = self._log.sign, self._labels[self._control - 1]
        return self._labels.index(max(others, key=lambda n: sign * (others[n] or 0), default=spare))

    @cached_property
    def _always(self) -> "Always":
        is_control = np.arange(len(self._counts)) == self._control
        return Always(self._scores, self._counts + is_control * self._counts.sum())

    def _run_scores(self) -> Floats | None:
        """[row, label], each by the stage that did not learn from that row. Closed is -inf."""
        if not isinstance(self._scores.target.policy, ChoicePolicy):
            return None
        rows, places = self._sample.rows, {label: at for at, label in enumerate(self._labels)}
        scores = np.full((len(rows), len(places)), -np.inf)
        for some, part, stage in self._scores.target.deal(rows):
            assert isinstance(stage.policy, ChoicePolicy)
            for label, own in zip(stage.policy.labels, stage.policy.scores(part).T, strict=True):
                if (place := places.get(self._choices.text_of(label))) is not None:
                    scores[some, place] = own
        return np.where(availability(rows[AVAILABLE], len(places)), scores, -np.inf)

    def _row_effects(self, treated: Indices) -> tuple[Term, bool]:
        """Each row's doubly robust effect, and whether the log can vouch for their intervals."""
        terms = {a: self._always.term(a) for a in {*np.unique(treated).tolist(), self._control}}
        control, values, weights = terms[self._control], *np.zeros((2, len(treated)))
        for action, term in terms.items():
            own = treated == action
            values[own], weights[own] = term.values[own], term.weights[own]
        table = self._scores.nuisances.table(self._always[self._control])
        each = (
            self._always.unsupported(a) * ((treated == a) | (a == self._control)) for a in terms
        )
        untried = np.average(sum(each), weights=self._sample.weight)
        shown = (self.effects.get(self._labels[a]) for a in terms)
        is_known = all(each is None or each.value.low is not None for each in shown)
        is_sound = is_known and bool(untried < MOST_UNTRIED) and not self._assessment.misfit
        return Term(values, weights, table.td_error) - control, is_sound


class Always:
    """The target that takes each action wherever it is open, and else the `usual` one."""

    def __init__(self, scores: Scores, usual: Floats) -> None:
        self._nuisances, self._usual, self._made = scores.nuisances, usual, dict[int, Target]()
        # Estimated propensities lean on the reward's model, which must then favour no policy.
        self._like = uniform(scores.log) if scores.nuisances.ratios.estimated else scores.target

    def __getitem__(self, action: int) -> Target:
        if action not in self._made:
            scores = np.where(np.arange(len(self._usual)) == action, np.inf, self._usual)
            self._made[action] = Target("one action", partial(greedy, scores), is_single=True)
            self._nuisances.fitted(self._made[action], like=self._like)
        return self._made[action]

    def term(self, action: int) -> Term:
        return self._nuisances.table(self[action]).term(DR)

    def unsupported(self, action: int) -> Floats:
        return self._nuisances.table(self[action]).actions.unsupported


class Ranked:
    """Rows from the highest score down. Each fills a stretch of 0 to 1, which ties share.

    Every `Term` is an influence function plus its figure, so it allows for the ranks' own noise.
    """

    def __init__(self, score: Floats, effect: Term, weight: Floats) -> None:
        self._effect, self._weight = effect, weight / weight.sum()
        self._tie = np.unique(-score, return_inverse=True)[1]
        self._start, self._stop = self._before_and_through(self._weight)

    @cached_property
    def area(self) -> Term:
        """The mean over q of gain(q) - q gain(1), which is the mean of effect (1/2 - rank)."""
        effects, lead = self._effect.values, 0.5 - (self._start + self._stop) / 2
        above = sum(self._before_and_through(self._weight * effects)) / 2
        own = effects * lead
        return self._term(own + above - self._weight @ above, lead)

    def gain(self, share: float) -> Term:
        """The lift for each row, from treating this top share."""
        treated = self._within(0, share)
        edge = self._mean(self._within(share - 0.5 / GROUPS, share + 0.5 / GROUPS))
        return self._term((self._effect.values - edge) * treated + edge * share, treated)

    def group(self, start: float, stop: float) -> Term:
        """The mean effect in this stretch."""
        mean, part = self._mean(own := self._within(start, stop)), own / (stop - start)
        return self._term(mean + (self._effect.values - mean) * part, part)

    def _within(self, start: float, stop: float) -> Floats:
        shared = np.minimum(self._stop, stop) - np.maximum(self._start, start)
        return np.asarray(shared.clip(0) / np.maximum(self._stop - self._start, 1e-300))

    def _mean(self, among: Floats) -> float:
        return float(np.average(self._effect.values, weights=self._weight * among))

    def _before_and_through(self, values: Floats) -> tuple[Floats, Floats]:
        """For each row, the sum over those that rank higher, and over those and its ties."""
        totals = np.append(0, np.bincount(self._tie, values).cumsum())
        return totals[self._tie], totals[self._tie + 1]

    def _term(self, values: Floats, factor: Floats) -> Term:
        return Term(values, self._effect.weights * factor, self._effect.residuals)
