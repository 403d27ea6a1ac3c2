"""What a backend is asked when a run is planned, and what it may go by."""

import dataclasses
from collections.abc import Iterator
from typing import Protocol

from modelport.build.core.plan import Plan, Route, ending, exact_plan
from modelport.build.core.request import Request
from modelport.build.core.table import Backend, Format, Platform, Step, built_in, records
from modelport.build.reference.code import Code
from modelport.build.reference.reference import EntryReference
from modelport.runtime.core.status import Status
from modelport.runtime.system.cpu import Cpu


class Situation(Protocol):
    """What is known so far. A measure is what the objective wants low, in seconds or bytes; 0 while it is unknown."""

    @property
    def request(self) -> Request: ...

    @property
    def cpu(self) -> Cpu:
        """The CPU that will serve the bundle."""

    @property
    def elsewhere(self) -> Platform | None:
        """The platform that will serve the bundle, unless this machine is such a one."""

    @property
    def entries(self) -> tuple[EntryReference, ...]: ...

    @property
    def is_language_model(self) -> bool: ...

    @property
    def generates(self) -> bool: ...

    @property
    def has_kv_cache(self) -> bool:
        """Whether a verified artifact generates with a KV cache that its runtime keeps."""

    @property
    def is_convolutional(self) -> bool: ...

    @property
    def source_measure(self) -> float: ...

    def status(self, candidate: str) -> Status | None: ...

    def measure(self, candidate: str) -> float: ...

    def draft_measure(self, candidate: str) -> float: ...

    def draft_snr_db(self, candidate: str) -> float | None:
        """A draft's SNR: a rough figure, from a few samples."""

    def int8_share(self, candidate: str) -> float:
        """Of a built mix's work, the share that the gate allowed in int8. It is 1 while that is unknown."""

    def operator_shares(self, candidate: str) -> dict[str, float]:
        """Each type of operator's share of a built candidate's time. It is empty if there is no profile."""

    def padding_masks(self) -> dict[str, str]:
        """By entry, the mask whose padding on the right has been shown to leave the source's answers as they are."""

    def gpu_library(self, format: str) -> str:
        """Names the library that runs this format on the GPU. Raises InputError with what it lacks."""


class Planner:
    """Plans every format and pass that its backend declares. A backend with more to say has a subclass."""

    def __init__(self, backend: Backend, situation: Situation) -> None:
        self.backend, self.situation = backend, situation

    @staticmethod
    def routes(framework: str, format: str, code: Code) -> list[Route]:
        """The routes to try first, the plainest first. Those that follow from the declared steps need no mention."""
        return []

    def search_plans(self) -> Iterator[Plan]:
        """What `optimize` may try. It is asked again after every step, so it can go by what has been measured."""
        for name, format in records(Format, [self.backend]).items():
            if name not in records(Format, built_in()) and not format.gpu:
                yield exact_plan(name)
                yield from self.lossy_if_asked(name)
        for name, step in records(Step, [self.backend]).items():
            if step.takes == step.gives and name not in records(Step, built_in()):
                title = f"{step.gives}-{step.precision}-{name}"
                yield Plan(title, step.gives, step.precision, (exact_plan(step.gives),), ending(name))

    def export_plan(self, format: str, precision: str) -> Plan:
        """The one candidate that `export` writes, for a format of this backend."""
        exact = exact_plan(format)
        if precision == exact.precision:
            return exact
        return Plan(f"{format}-{precision}", format, precision, (exact,), amend={"precision": precision})

    def lossy_if_asked(self, format: str) -> Iterator[Plan]:
        """Plan lossy precisions only on request, for a format in which they seldom win on a CPU."""
        request = self.situation.request
        for precision in records(Format)[format].precisions[1:]:
            if precision in request.precisions or format in request.formats:
                yield dataclasses.replace(self.export_plan(format, precision), rank=90)
