"""The page of figures. `--publish` records a run's results, and writes the page from all records.

A case that has no record is left off the page, so no figure there was typed by hand.
"""

import json
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import mean, median

from benchmarks import table
from benchmarks.jobs import ALONE
from benchmarks.processes import ROOT

RECORDS, TEXT = ROOT / "benchmarks/figures.json", ROOT / "benchmarks/figures.md"
PAGE, README = ROOT / "docs/figures.md", ROOT / "README.md"
OWN = "nextbest"
SLOT = re.compile(r"^\{(\w+): (.*)\}$", re.MULTILINE)  # in TEXT: a kind of table, and its cases
HEADLINES = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- /figures -->)", re.DOTALL)
# The README's headlines.
GAIN = "[share of the possible gain](docs/figures.md#policies)"
HELD = "[95% intervals that held the true lift](docs/figures.md#verdicts), on simulated logs"
WAIT = "[from a file of 200,000 rows to a verdict](docs/figures.md#speed), on two cores"
JUDGED = "trained/* fixed/* mishaps/* strains/* traps/*"
OUTSIDE = {
    "one decision for each row": "outside/acic outside/letters* outside/warfarin papers/* "
    "aside/led aside/waveform aside/setup-* aside/dose-*",
    "several decisions in turn": "outside/*sepsis* tasks/* aside/acrobot-* aside/cliff-*",
}


@dataclass(frozen=True)
class Summary:
    """Of one figure over a case's runs. A yes counts as 1."""

    runs: int
    mean: float
    lowest: float
    is_flag: bool = False

    @classmethod
    def of(cls, values):
        rounded = (float(f"{each:.5g}") for each in (mean(map(float, values)), min(values)))
        return cls(len(values), *rounded, all(isinstance(each, bool) for each in values))

    @property
    def count(self):
        return round(self.runs * self.mean)

    def __str__(self):
        if self.is_flag:
            return (
                f"{self.count:,} of {self.runs:,}" if self.runs > 1 else ["no", "yes"][self.count]
            )
        return table.number(self.mean)


def recorded(jobs):
    """As [case][figure][contender], of this checkout and its peers."""
    own = jobs[0].who
    jobs = [job for job in jobs if job.who == own or job.who.peer]
    if any(not job.path.exists() for job in jobs):
        raise SystemExit("Nothing was published, since some jobs have no result.")
    if any(job.seed < job.case.report and job.runner not in ALONE for job in jobs):
        raise SystemExit("Nothing was published, since these seeds guide the design. Add --report.")
    return {
        case: {
            figure: {
                OWN if who == own.label else who: [*vars(Summary.of([*runs.values()])).values()]
                for who, runs in contenders.items()
                if who != table.BEST_PEER
            }
            for figure, contenders in figures.items()
        }
        for case, figures in table.collect(jobs, full=True)[0].items()
    }


def publish(jobs):
    records = json.loads(RECORDS.read_text()) | recorded(jobs)
    texts = written(records)
    lines = (f"{json.dumps(case)}: {json.dumps(records[case])}" for case in sorted(records))
    RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for path, text in texts.items():
        path.write_text(text)


def written(records):
    """What the page and the README should hold."""
    cases = Cases(records)
    page = SLOT.sub(lambda slot: getattr(cases, slot[1])(*slot[2].split()), TEXT.read_text())
    readme = HEADLINES.sub(cases.headlines() + "\n", README.read_text())
    return {PAGE: page, README: readme}


class Cases:
    """Each public method makes a table of the cases that match some patterns."""

    def __init__(self, records):
        self._records = {
            case: {f: {who: Summary(*x) for who, x in each.items()} for f, each in figures.items()}
            for case, figures in sorted(records.items())
        }

    def _matching(self, runner, patterns):
        """Each case's figures, by its name and in the order of the patterns."""
        return {
            case.partition(" ")[2]: figures
            for pattern in patterns
            for case, figures in self._records.items()
            if fnmatchcase(case, f"{runner} {pattern}")
        }

    def _total(self, patterns, figure):
        """A yes or no, counted over the logs of all these cases of calibration."""
        each = self._matching("calibration", patterns).values()
        flags = [figures[figure][OWN] for figures in each if figure in figures]
        return f"{sum(x.count for x in flags):,} of {sum(x.runs for x in flags):,}"

    def gains(self, *patterns):
        def row(name, gain):
            own, (peer, best) = gain[OWN], _best_peer(gain)
            return [f"`{name}`", own.runs, *map(_share, (own.mean, own.lowest, best)), peer]

        rows = (row(name, x["gain"]) for name, x in self._matching("quality", patterns).items())
        return table.markdown(["case", "logs", "mean gain", "lowest", "best peer's", "peer"], rows)

    def verdicts(self, *patterns):
        figures = "gave an interval", "held the truth", "right verdict", "false verdict"
        rows = (
            [f"`{pattern}`", *(self._total([pattern], figure) for figure in figures)]
            for pattern in patterns
            if self._matching("calibration", [pattern])
        )
        return table.markdown(["cases", *figures], rows)

    def effects(self, *patterns):
        def row(name, figures):
            own, widths = figures["PEHE"][OWN], figures["half-width, scaled to hold 90%"]
            peer, best = _best_peer(figures["PEHE"], min)
            held, forest = f"{figures['held'][OWN].mean:.0%}", widths.get("causal-forest", "")
            return [f"`{name}`", own.runs, own, table.number(best), peer, held, widths[OWN], forest]

        header = ["case", "logs", "error", "best peer's", "peer", "held", "width", "the forest's"]
        return table.markdown(
            header, (row(*x) for x in self._matching("quality", patterns).items())
        )

    def listed(self, runner, *patterns):
        """Every figure, with the peers' beside it."""
        rows = []
        for name, figures in self._matching(runner, patterns).items():
            for figure, each in figures.items():
                peers = "".join(f"; {who}: {x}" for who, x in each.items() if who != OWN)
                if "CPU seconds" not in figure:
                    case = [f"`{name}`", each[OWN].runs] if name else ["", ""]
                    rows.append([*case, figure, f"{each[OWN]}{peers}"])
                    name = ""
        return table.markdown(["case", "runs", "figure", "result"], rows)

    def headlines(self):
        rows = []
        for kind, patterns in OUTSIDE.items():
            gains = [each["gain"] for each in self._matching("quality", patterns.split()).values()]
            if pairs := [(each[OWN].mean, _best_peer(each)[1] or 0) for each in gains]:
                own, peers = (_share(median(side)) for side in zip(*pairs, strict=True))
                what = f"the median of {len(pairs)} outside benchmarks with {kind}"
                rows.append((f"{GAIN}: {what}", f"{own}; the best plain peer of each gets {peers}"))
        rows.append((HELD, self._total(JUDGED.split(), "held the truth")))
        for figures in self._matching("speed", ["train/one-step-large"]).values():
            rows.append((WAIT, f"{figures['seconds'][OWN].mean:.0f} seconds"))
        return table.markdown(["figure", "result"], rows)


def _best_peer(contenders, best=max):
    """Its name and its mean, picked with hindsight."""
    peers = ((who, each.mean) for who, each in contenders.items() if who != OWN)
    return best(peers, key=lambda each: each[1], default=("", None))


def _share(value):
    return "" if value is None else f"{value:z.2f}"
