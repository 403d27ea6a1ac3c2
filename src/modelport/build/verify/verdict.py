"""What the gates made of one artifact."""

from dataclasses import dataclass, field

from modelport.build.core.fidelity import OutputFidelity
from modelport.build.core.report import GenerationFidelity, StreamInfo, TaskMetric
from modelport.build.verify.gates import Mismatch
from modelport.runtime.core.domain import Domain
from modelport.runtime.core.status import Status

PASSED: tuple[Status, ...] = ("verified", "unjudged")
USABLE: tuple[Status, ...] = (*PASSED, "not-run")
WORST_FIRST: tuple[Status, ...] = ("failed", "rejected", "skipped", "not-run", "unjudged", "verified")


@dataclass(frozen=True)
class Verdict:
    """`mismatch` is what a rejection rests on. A `near_miss` is one where all else is right, and that by a hair.

    `cautions` are warnings that follow the candidate's name. One that passes does so within its `domain`.
    """

    status: Status
    reason: str | None = None
    fidelity: tuple[OutputFidelity, ...] = ()
    metric: TaskMetric | None = None
    mismatch: Mismatch | None = None
    warnings: tuple[str, ...] = ()
    stream: StreamInfo | None = None
    near_miss: bool = False
    cautions: tuple[str, ...] = ()
    generation: GenerationFidelity | None = None
    domain: Domain = field(default_factory=Domain)
