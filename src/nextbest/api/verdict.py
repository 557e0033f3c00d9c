"""The baseline of a lift, and the verdict with all that stands beside it.

`train` and `evaluate` share these. Each part of a verdict is a function of the scores. The
Evaluation is put together once, and nowhere changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nextbest.api.read import needs, with_features
from nextbest.data.history import History
from nextbest.data.layout import METRIC, REWARD
from nextbest.data.log import Log
from nextbest.data.past import with_history
from nextbest.errors import Decided, InputError
from nextbest.evaluation import wording
from nextbest.evaluation.actions import Actions, Compared
from nextbest.evaluation.breakdowns import BREAKDOWNS, group_warnings, over_single
from nextbest.evaluation.diagnostics.left_out import effect_of_left_out
from nextbest.evaluation.hidden_bias import HiddenBias
from nextbest.evaluation.kinds import registry as targets
from nextbest.evaluation.kinds.registry import Function
from nextbest.evaluation.power import live_episodes
from nextbest.evaluation.result import RATE, Evaluation, SmallerStep
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.target import Target
from nextbest.evaluation.verdict import Assessment
from nextbest.learners.limited.accounts import Accounts
from nextbest.learners.limited.curve import curve
from nextbest.learners.limited.uses import (
    limit_uses,
    limit_warnings,
    objection,
    objections,
    over_random,
)
from nextbest.policy.loading import load
from nextbest.policy.policy import Policy
from nextbest.sources.pieces import is_path
from nextbest.spec import Spec


@dataclass(frozen=True)
class Baseline:
    """At most one of the first four is given."""

    run: Policy | None = None
    always: str | None = None
    choice: str | None = None
    function: Function | None = None
    answers: Target | None = None  # the function's, once it has been asked

    @classmethod
    def asked(cls, spec: Spec, run: Any = None) -> "Baseline":
        """`run` is a policy, its folder or a function. It overrides the settings' own."""
        run = spec.against if run is None else run
        function, policy = (run, None) if callable(run) else (None, run)
        policy = None if policy is None else loaded(policy)
        given = policy, spec.against_always, spec.against_choice, function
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
        """Return the baseline's column of choices, if it has one. No model may see it."""
        return [] if self.choice is None else [log.table.need(self.choice, "--against-choice")]

    def read(self, log: Log) -> Log:
        """Return the log with the columns that the baseline needs, but no more features."""
        if not (hidden := self.hidden(log)) and not self.run:
            return log
        read = with_choices(log, self.runs, hidden)
        features = {name: kind for name, kind in read.features.items() if name in log.features}
        spellings = {name: how for name, how in read.spellings.items() if name not in hidden}
        return replace(read, features=features, spellings=spellings, history=log.history)

    def asking(self, log: Log) -> tuple["Baseline", Log]:
        """Ask a function about each row, once. Return the baseline and the log with its answers."""
        if self.function is None:
            return self, log
        answers, log = targets.answered(self.function, log, "@against")
        return replace(self, answers=answers), log

    def target(self, log: Log) -> Target | None:
        """Return the baseline as a target. The log must come from `with_choices`."""
        if self.always is not None:
            return targets.always(self.always, log, "--against-always")
        if self.run:
            return targets.served(self.run, log)
        return next((targets.chosen(column, log) for column in self.hidden(log)), self.answers)


def with_choices(log: Log, runs: list[Policy], hidden: list[str]) -> Log:
    """Return the log with the runs' features, and with columns of choices that are no features."""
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


def verdict(
    scores: Scores,
    accounts: Accounts,
    *,
    hidden_bias: float | None = None,
    remarks: Sequence[str] = (),
    units: str | None = None,
    compared: Compared | None = None,
) -> tuple[Evaluation, Assessment]:
    """Return the verdict on these scores, and the assessment that it puts into words.

    Args:
        scores: Those of the policy and its baseline.
        accounts: The costs and limits that the policy is held to.
        hidden_bias: The odds of hidden bias that the verdict must allow for.
        remarks: The caller's own warnings.
        units: Of the reward, for the sentences.
        compared: If given, the verdict also says what each action does, and judges rankings.
    """
    log = accounts.log
    units = units or (RATE if not accounts.costs and log.is_rate(REWARD) else None)
    plain, bias = Assessment(scores), HiddenBias(scores)
    uses = limit_uses(plain, accounts)
    unkept, odds = objections(uses, accounts), hidden_bias if (hidden_bias or 1) > 1 else None
    left_out = effect_of_left_out(plain)
    final = replace(bias.allowing(odds), breaks_limit=bool(unkept), left_out=left_out)

    estimated = scores.nuisances.ratios.estimated
    breaks_at, balance = (bias.breaks_at(), bias.balance()) if estimated else (None, [])
    breakdowns = {name: function(plain) for name, function in BREAKDOWNS.items()}
    if scores.target.is_single or left_out.changes_verdict or final.doubts:
        single = None
    else:
        single = (
            over_random(scores) if any(x.price for x in uses) else over_single(scores, odds, units)
        )

    beside: dict[str, Any] = {}
    if compared and Actions.suit(scores.log):
        actions = Actions(final, compared)
        beside = {"control": actions.control, "actions": actions.effects}
        beside["rankings"] = actions.rankings
    of_limits = list(map(objection, unkept))
    reasons = of_limits if final.is_vetoed else wording.reasons(final, units)
    warnings = [
        *([] if final.is_vetoed else of_limits),
        *(reasons if final.verdict == "unclear" else []),
        *(each for each in wording.on_estimators(final) if each not in reasons),
        *wording.warnings(final, balance),
        *group_warnings(scores),
        *limit_warnings(scores, uses),
        *[wording.UNWIDENED] * bool(odds and (uses or beside or any(breakdowns.values()))),
        *remarks,
    ]
    estimates = final.estimates | {final.estimator: final.estimate("policy")}
    errors = final.standard_errors
    run, rival = scores.target.policy, scores.baseline.policy if scores.baseline else None
    proviso = wording.proviso(final, bias, odds, breaks_at, balance)
    is_blind = left_out.changes_verdict or any(final.missing.values())
    is_measured = final.lift.low is not None and (final.verdict != "unclear" or not is_blind)
    live = live_episodes(final.lift.value, errors.get("logged"), final.episodes)
    evaluation = Evaluation(
        verdict=final.verdict,
        reason=log.worded(reasons[0]),
        next=wording.next_step(final, bool(proviso)),
        one_step=log.size.longest == 1,
        units=units,
        rates=[name for name in breakdowns["metrics"] if log.is_rate(METRIC + name)],
        warnings=_with_the_logs(warnings, accounts.log),
        decided=_decided(log),
        logged=final.logged,
        policy=estimates[final.estimator],
        against=final.estimate("against") if scores.baseline else None,
        lift=final.lift,
        standard_errors=errors,
        allowances=final.allowances,
        over=wording.baseline(final),
        estimator=final.estimator.name,
        estimates={estimator.name: estimate for estimator, estimate in estimates.items()},
        episodes=final.episodes,
        effective_sample_size=final.effective_sample_size,
        more_episodes=final.more_episodes,
        live_episodes=live if is_measured else None,
        unsupported=final.unsupported["policy"],
        propensities="estimated" if estimated else "logged",
        gamma=scores.nuisances.gamma,
        minimize=scores.log.sign < 0,
        assumptions=list(map(log.worded, wording.assumptions(final))),
        proviso=log.worded(proviso),
        hidden_bias=odds,
        breaks_at=breaks_at,
        balance=balance,
        single=single,
        proxies=list(accounts.log.diagnosis.proxies),
        limits=[replace(use, note=log.worded(use.note)) for use in uses],
        curve=curve(plain, accounts, uses),
        policy_id=run.id if run else None,
        against_policy=rival.id if rival else None,
        # A small log's scores are at hand, so its verdict need not keep the models.
        episode_scores=scores.by_episode().clone
        if scores.nuisances.is_whole
        else scores.by_episode,
        **breakdowns,
        **beside,
    )
    return evaluation, final


def with_step(unclear: Evaluation, smaller: Evaluation, offer: SmallerStep) -> Evaluation:
    """Return the verdict with how a smaller step fared, which is offered if it is `better`."""
    reason = f"{unclear.reason} {wording.smaller_step(smaller, offer.folder)}"
    warnings = [reason if each == unclear.reason else each for each in unclear.warnings]
    step = offer if smaller.verdict == "better" else None
    todo = f"Put the smaller step to use, from {offer.folder}." if step else unclear.next
    return replace(unclear, reason=reason, warnings=warnings, step=step, next=todo)


def no_verdict(reason: str, log: Log, policy: Policy | None, remarks: Sequence[str]) -> Evaluation:
    """Return the evaluation of a policy that no episode could judge."""
    return Evaluation(
        warnings=_with_the_logs([reason, *remarks], log),
        reason=log.worded(reason),
        decided=_decided(log),
        one_step=log.size.longest == 1,
        minimize=log.sign < 0,
        proxies=list(log.diagnosis.proxies),
        policy_id=policy.id if policy else None,
    )


def _with_the_logs(warnings: Sequence[str], log: Log) -> list[str]:
    said = *warnings, *log.warnings, *log.diagnosis.warnings
    return list(dict.fromkeys(map(log.worded, said)))


def _decided(log: Log) -> list[Decided]:
    return [replace(each, message=log.worded(each.message)) for each in log.diagnosis.decided]
