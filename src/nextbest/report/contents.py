"""All that the report shows beside the verdict's own figures."""

from dataclasses import dataclass, field
from typing import Self

from nextbest.evaluation.contrast import Contrast
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.response import DoseResponse, responses
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.sketch import Sketch, sketch
from nextbest.evaluation.targets.staged import Staged
from nextbest.evaluation.targets.target import Target
from nextbest.logs.log import Log
from nextbest.progress import advance
from nextbest.report.provenance import Provenance


@dataclass(frozen=True)
class ReportContents:
    policy: str
    against: str | None
    scope: str  # which episodes were judged
    kind: str  # of action
    costs: dict[str, float]
    data: Provenance
    protected: list[str]
    sketch: Sketch
    contrast: Contrast | None = None
    responses: list[DoseResponse] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        log: Log,
        scope: str,
        target: Target,
        against: Target | None = None,
        judged: tuple[Nuisances, Evaluation] | None = None,
    ) -> Self:
        """`log` is the whole of it, of which the judge may have had a part."""
        advance("Writing the report")
        served = target.served if isinstance(target, Staged) else target
        run = served.policies[0][1].manifest if served.policies else None
        return cls(
            served.description,
            against.description if against else None,
            scope,
            log.actions.kind,
            run.costs if run else {},
            Provenance.of(log, list(run.inputs) if run else None),
            log.grouped("protected"),
            sketch(log, target, judged, against),
            judged[0].contrast(served, against) if judged else None,
            responses(judged[0], served) if judged else [],
        )
