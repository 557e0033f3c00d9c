"""Variants of nextbest, each with one part switched off, to show whether that part pays.

A variant replaces names in the source, in the worker, for the length of one job. Name each where it
is looked up, which for an imported function is the module that imports it. A name that has moved is
an error. A patch that nothing reaches shows in the table as a difference of "none".
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pkgutil import resolve_name
from unittest.mock import patch

import numpy as np


@dataclass(frozen=True)
class Around:
    """Stands for a function or a method. `call` gets the real one, and then its arguments."""

    call: Callable

    def __repr__(self):
        return inspect.getsource(self.call) if inspect.isfunction(self.call) else repr(self.call)


@dataclass(frozen=True)
class Giving:
    """Stands for a function, and gives this value whatever it is asked."""

    value: object

    def __call__(self, *_, **__):
        return self.value


@dataclass(frozen=True)
class Variant:
    says: str
    cases: tuple[str, ...]  # patterns of those on which it is meant to matter
    patches: dict  # from each dotted name to what stands for it

    def fingerprint(self):
        return repr(self.patches)

    @contextmanager
    def applied(self):
        with ExitStack() as stack:
            for target, stand_in in self.patches.items():
                try:
                    real = resolve_name(target)
                except (ImportError, AttributeError):
                    raise LookupError(f"{target} has moved. Mend it in variants.py.") from None
                stack.enter_context(patch(target, _in_place_of(real, stand_in)))
            yield


def _in_place_of(real, stand_in):
    if isinstance(stand_in, Around):
        return lambda *arguments, **keywords: stand_in.call(real, *arguments, **keywords)
    return stand_in


@dataclass(frozen=True)
class StackWithout:
    """Leaves a member out of the mix, if there is another. It is still fitted."""

    member: str

    def __call__(self, real, loss, target, members):
        return real(loss, target, {k: v for k, v in members.items() if k != self.member} or members)


def without_member(name):
    return {"nextbest.learners.blend.learner.stack": Around(StackWithout(name))}


def every_column(_, sample, *__):
    return np.arange(sample.state.shape[1])


def first_argument(_, first, *__):
    return first


def no_outliers(_, data):
    return data, 0


def veto_alone(real, pessimism, graph, state, probability, values, size):
    return real(pessimism, graph, state, probability, values, 1e-9 * size)


def unlowered(_, pessimism, graph, state, probability, values, size):
    return values


def level_ratios(_, model, seen, policy_summary):
    return np.ones(len(seen))


def skip_marginal(real, sums, one_step, estimated):
    return real(sums, True, estimated)


def no_jumps(real, weights, surprises):
    return type(real(weights, surprises))()


def symmetric(real, sums, counts, jumps=None, level=0.95):
    return real(sums, counts, None, level)


def nothing_untried(real, assessment, *_):
    return real(assessment, [0.0], 0.0)


def normal_quantile(real, freedom, level):
    return real(1e9, level)


ONE_STEP = ("generated/one-step", "outside/acic", "outside/warfarin")
STEPS = ("generated/steps", "lending")
BLENDED = (*ONE_STEP, *STEPS)
NARROW = (*BLENDED, "small/narrow", "small/never-varied")
SEQUENTIAL = tuple(
    f"fixed/{name}"
    for name in (
        "lending",
        "offers",
        "hidden",
        "generated",
        "few-states-[36l]*",
        "sepsis-*",
        "icu-sepsis",
    )
)
FIXED = (*SEQUENTIAL, "fixed/rare", "fixed/plain", "fixed/tails", "fixed/units", "fixed/overlap")

NO_VETO = {
    "nextbest.models.behaviour.never_taken": Giving(0.0),
    "nextbest.learners.pessimism.NEVER": 0.0,
}
SYMMETRIC = {"nextbest.evaluation.intervals.interval": Around(symmetric)}
NORMAL = {"nextbest.evaluation.intervals.stdtrit": Around(normal_quantile)}
NO_BIAS_ROOM = {
    "nextbest.evaluation.scores.SHOWN_BIAS": 0,
    "nextbest.evaluation.scores.TOWARDS_MODEL": 0,
}
NO_UNTRIED_ROOM = {"nextbest.evaluation.verdict.Assessment._untried": Around(nothing_untried)}

VARIANTS = {
    "blend/no-lines": Variant("no lines in the mix", BLENDED, without_member("lines")),
    "blend/no-boosting": Variant("no boosted trees", BLENDED, without_member("boosted trees")),
    "blend/no-mediators": Variant(
        "no model of what actions do next",
        STEPS,
        {"nextbest.learners.blend.learner.mediated_effects": Giving(None)},
    ),
    "blend/no-later-effects": Variant(
        "no effects from later errors",
        (*STEPS, "generated/hidden"),
        {"nextbest.learners.blend.learner.later_effects": Giving(None)},
    ),
    "blend/no-noise-weights": Variant(
        "noisy rows count in full",
        (*BLENDED, "generated/late"),
        {"nextbest.models.effects.RLoss.precision_weighted": Around(first_argument)},
    ),
    "blend/no-column-filter": Variant(
        "lines and trees get every column",
        BLENDED,
        {"nextbest.models.outcome.Sample.screened": Around(every_column)},
    ),
    "blend/no-clipping": Variant(
        "extreme rewards stay as they are",
        BLENDED,
        {"nextbest.learners.learner.winsorised": Around(no_outliers)},
    ),
    "blend/no-pessimism": Variant(
        "rare actions lose nothing, but the veto stays",
        NARROW,
        {"nextbest.learners.pessimism.Pessimism.lowered": Around(veto_alone)},
    ),
    "blend/no-veto": Variant("no action counts as never tried", NARROW, NO_VETO),
    "blend/no-pessimism-or-veto": Variant(
        "neither",
        NARROW,
        NO_VETO | {"nextbest.learners.pessimism.Pessimism.lowered": Around(unlowered)},
    ),
    "auto/no-race": Variant(
        "the favourite is always taken",
        ("ids/*", "prices/*"),
        {"nextbest.learners.auto.FEWEST_EPISODES": 10**9},
    ),
    "nuisances/no-state-ratios": Variant(
        "the model of state ratios always gives 1",
        SEQUENTIAL,
        {"nextbest.evaluation.value_models.StateRatioModel.__call__": Around(level_ratios)},
    ),
    "nuisances/no-policy-summary": Variant(
        "that model does not see what the policy would do",
        SEQUENTIAL,
        {"nextbest.evaluation.value_models.MOST_SUMMARISED": 0},
    ),
    "nuisances/no-ratio-memory": Variant(
        "a weight keeps none of the last action's ratio",
        SEQUENTIAL,
        {"nextbest.evaluation.nuisances.ratio_memory": Giving(0.0)},
    ),
    "nuisances/fixed-ratio-memory": Variant(
        "it always keeps 0.4 of it",
        SEQUENTIAL,
        {"nextbest.evaluation.nuisances.ratio_memory": Giving(0.4)},
    ),
    "nuisances/no-markov-test": Variant(
        "the models always see the history",
        SEQUENTIAL,
        {"nextbest.evaluation.nuisances.is_markov": Giving(False)},
    ),
    "nuisances/plain-dr": Variant(
        "products of ratios, in place of marginal ratios",
        SEQUENTIAL,
        {"nextbest.evaluation.scores.choose_estimator": Around(skip_marginal)},
    ),
    "interval/no-heavy-tails": Variant(
        "no room for a reward larger than any seen",
        FIXED,
        {"nextbest.evaluation.intervals._next_record": Giving(0.0)},
    ),
    "interval/no-jumps": Variant(
        "no room for any missed event, but skew counts",
        FIXED,
        {"nextbest.evaluation.intervals.jump_sizes": Around(no_jumps)},
    ),
    "interval/symmetric": Variant("no room for missed events or skew", FIXED, SYMMETRIC),
    "interval/normal": Variant("normal quantiles in place of Student's", FIXED, NORMAL),
    "interval/no-bias-room": Variant(
        "no room for marginal DR's bias", (*SEQUENTIAL, "traps/forgotten"), NO_BIAS_ROOM
    ),
    "interval/no-untried-room": Variant(
        "no room for actions that the log never tried", (*FIXED, "traps/gap"), NO_UNTRIED_ROOM
    ),
    "interval/plain": Variant(
        "the mean and 1.96 standard errors",
        FIXED,
        SYMMETRIC | NORMAL | NO_BIAS_ROOM | NO_UNTRIED_ROOM,
    ),
    "interval/no-window-room": Variant(
        "no room for the bias of a window around an amount",
        ("fixed/amounts", "fixed/prices", "traps/dip"),
        {"nextbest.evaluation.verdict.WINDOW_BIAS": 0},
    ),
    "interval/one-level": Variant(
        "every check has the lower rate of false alarms",
        ("traps/*",),
        {f"nextbest.evaluation.{module}.LIKELY": 0.999 for module in ("scores", "verdict")},
    ),
    "interval/no-lead": Variant(
        "the stages' interval, with no shift to the saved policy",
        ("trained/plain", "trained/episodes", "trained/amounts"),
        {"nextbest.api.fit.lead_over_stages": Giving(None)},
    ),
}
