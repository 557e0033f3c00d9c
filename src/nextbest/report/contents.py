"""All that the report shows beside the verdict's own figures."""

from dataclasses import dataclass, field, replace
from typing import Self

from nextbest.evaluation.kinds.kind import DoseResponse
from nextbest.evaluation.target import Target
from nextbest.evaluation.verdict import Assessment
from nextbest.evaluation.wording import on_estimators
from nextbest.logs.log import Log
from nextbest.progress import advance
from nextbest.report.provenance import Provenance
from nextbest.report.sketch import Contrast, Sketch, contrast, sketch


@dataclass(frozen=True)
class ReportContents:
    policy: str
    against: str | None
    scope: str  # which episodes were judged
    costs: dict[str, float]
    data: Provenance
    protected: list[str]
    sketch: Sketch
    contrast: Contrast | None = None
    responses: list[DoseResponse] = field(default_factory=list)
    technical: list[str] = field(default_factory=list)  # the warnings that only analysts see

    @classmethod
    def of(
        cls,
        log: Log,
        scope: str,
        target: Target,
        against: Target | None = None,
        assessment: Assessment | None = None,
    ) -> Self:
        """`log` is the whole of it, of which the assessment may have had a part."""
        advance("Writing the report")
        run = target.policy.manifest if target.policy else None
        contents = cls(
            target.served.description,
            against.description if against else None,
            scope,
            run.costs if run else {},
            Provenance.of(log, list(run.inputs) if run else None),
            log.grouped("protected"),
            sketch(log, target, assessment),
        )
        if assessment is None:
            return contents
        scores = assessment.scores
        return replace(
            contents,
            contrast=contrast(scores),
            responses=scores.nuisances.ratios.responses(scores.log, scores.sample, target.served),
            technical=on_estimators(assessment),
        )
