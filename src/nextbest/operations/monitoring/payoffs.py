"""Whether an action has come to earn more or less than it did, in cases that are alike.

A model of the reward takes out what the features explain, so that a new policy or other customers
do not look like a change. Each action's cross-fitted residuals are then scanned in order of time.
"""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl
from pydantic_core import from_json
from scipy.special import ndtri

from nextbest.arrays import Floats
from nextbest.data.actions.choices import Choices
from nextbest.models.crossfit import FOLDS
from nextbest.models.outcome import Sample, residuals
from nextbest.operations.monitoring.recent import FEWEST_ON_A_SIDE, Recent, largest_shift

FALSE_ALARMS = 0.005  # of scans, over all actions
LOOKS = 50  # a scan of every split is worth about this many independent tests
LEAST_SHIFT = 0.2  # of the action's deviation or mean size; less may be the model's own misfit
MOST_LABELS = 30  # of a column, for the model; rarer ones share a code
MOST_STEPS_BACK = 5  # of an episode, for the model; it is rough, and could not use more


@dataclass(frozen=True)
class Change:
    time: float
    action: str
    before: float  # the mean reward that the later cases would have had
    after: float
    alone: bool  # whether it moved apart from the other actions, so that the best one may change


def latest_change(recent: Recent, since: float = 0) -> Change | None:
    """The latest change in what an action earns, if the actions are labels and there is one.

    Revisions come late, so rewards are also scanned as they were first reported.
    """
    if not isinstance(recent.policy.manifest.actions, Choices):
        return None
    views = [("reward", recent.matured("delay", "revised"))]
    if recent.rows["revised"].count():
        views.append(("first", recent.matured("delay")))
    found = []
    for name, matured in views:
        rows = recent.rows.with_row_index().with_columns(y=recent.reward(name), matured=matured)
        rows = rows.filter("matured", pl.col("y").is_not_null(), pl.col("time") >= since)
        if not recent.policy.manifest.features:  # then nothing tells other policies' cases apart
            rows = rows.filter("own")
        if len(rows) >= 2 * FEWEST_ON_A_SIDE and rows["y"].n_unique() > 1:
            found += _changes(rows.with_columns(residual=_residuals(recent, rows)), len(views))
    return max(found, key=lambda change: (change.alone, change.time), default=None)


def _changes(rows: pl.DataFrame, scans: int) -> list[Change]:
    """Binary segmentation: the clearest change, then the clearest after that, and so on."""
    groups = rows.partition_by("action")
    alarm = -ndtri(FALSE_ALARMS / (2 * LOOKS * scans * max(len(groups), 1)))
    clear = []
    for own in groups:
        errors = own["residual"].to_numpy()
        if (shift := largest_shift(errors)) and abs(shift.z) > alarm:
            scale = min(errors.std(), np.abs(own["y"].to_numpy()).mean())
            if abs(shift.size) >= LEAST_SHIFT * scale:
                clear.append((shift, own))
    if not clear:
        return []
    shift, own = max(clear, key=lambda each: abs(each[0].z))
    later, action = pl.col("index") >= own["index"][shift.at], own["action"][0]
    others, error = _difference(rows.filter(pl.col("action") != action), later)
    alone = abs(shift.size - others) > 2 * math.hypot(shift.size / shift.z, error)
    after = float(own["y"].to_numpy()[shift.at :].mean())
    time = _nearest_start(own["time"], shift.at)
    change = Change(time, str(from_json(action)), after - shift.size, after, alone)
    return [change, *_changes(rows.filter(later), scans)]


def _nearest_start(times: pl.Series, place: int) -> float:
    """A list's decisions share one time, and a change comes before them all or after."""
    first, after = (times.search_sorted(times[place], side) for side in ("left", "right"))
    return float(times[after if after < len(times) and after - place < place - first else first])


def _difference(rows: pl.DataFrame, later: pl.Expr) -> tuple[float, float]:
    """The later residuals' mean less the earlier ones', and its standard error."""
    before, after = (rows.filter(side)["residual"].to_numpy() for side in (~later, later))
    if min(len(before), len(after)) < 2:
        return 0.0, 0.0
    error = math.sqrt(before.var() / len(before) + after.var() / len(after))
    return float(after.mean() - before.mean()), error


def _residuals(recent: Recent, rows: pl.DataFrame) -> Floats:
    """Each reward less its cross-fitted prediction.

    Dates are left out of the model, which could otherwise learn the change from them.
    """
    columns = [np.zeros(len(rows))]  # so that there is one
    history = recent.policy.manifest.history
    if history and history.steps:  # then cases are alike only if their pasts are
        past = recent.rows.select(
            pl.col("action", "reward").shift(back).over("start").name.suffix(str(back))
            for back in range(1, min(history.steps, MOST_STEPS_BACK) + 1)
        )[rows["index"]]
        columns += [cells.rank("dense").fill_null(0).to_numpy() for cells in past]
    for name, kind in recent.policy.manifest.features.items():
        cells = recent.features[name][rows["index"]]
        if kind in ("label", "list"):
            columns.append(_codes(cells.list.join("|") if kind == "list" else cells, MOST_LABELS))
        elif kind in ("number", "boolean"):
            columns.append(cells.fill_nan(None).rank("dense").fill_null(0).to_numpy())
    inputs, target = np.column_stack(columns).astype(np.float32), rows["y"].to_numpy()
    inputs = (inputs - inputs.mean(axis=0)) / np.maximum(inputs.std(axis=0), 1e-9)
    fold = np.random.default_rng(0).integers(FOLDS, size=len(rows))
    action = _codes(rows["action"], len(rows)).astype(np.intp)
    actions = [np.arange(action.max() + 1)]
    return residuals(Sample(inputs, (), np.ones(len(rows)), fold, action, actions), target)


def _codes(labels: pl.Series, most: int) -> Floats:
    counts = labels.alias("label").value_counts().sort("count", "label", descending=True)
    common = counts["label"].head(most)
    return labels.replace_strict(common, range(len(common)), default=most).to_numpy()
