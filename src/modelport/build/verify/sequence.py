"""The sequence of checks for one entry of an artifact. A search, `diff` and `tune` all run this one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from modelport.build.core.job import Built
from modelport.build.reference.probes import Probe
from modelport.build.verify import on_artifact
from modelport.build.verify.lossy import gross_checks
from modelport.build.verify.verdict import PASSED, Verdict
from modelport.runtime.core.domain import Domain
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.size_ranges import SizeRanges
from modelport.runtime.rpc.worker import Executor

_DRAW_CHECKS = 8


@dataclass(frozen=True)
class Scope:
    """What an artifact is asked to be right on: the `sizes` that it takes, within the `domain` that it has so far.

    Unless that `is_settled`, the gate may leave out large integers, for which `load` then raises. If the artifact
    `has_fallback`, an exact one that `load` can send inputs to, it may leave out anything far outside the samples.
    `reopen` gives the worker again, with the artifact open, after a crash. Without it, no empty axis is tried.
    Where it `is_emulated`, the largest probes are left out.
    """

    sizes: SizeRanges = field(default_factory=dict)
    domain: Domain = field(default_factory=Domain)
    is_settled: bool = False
    has_fallback: bool = False
    reopen: Callable[[], Executor] | None = None
    is_emulated: bool = False


@dataclass(frozen=True)
class Trial:
    """An entry of an artifact that is open in `worker`. `export` is what its route's first step said.

    With `calls_only`, it was opened without its KV cache, and cannot generate. One that `feeds_generation` is judged
    by what another entry generates from its outputs.
    """

    entry: str
    worker: Executor
    precision: str = "fp32"
    scope: Scope = field(default_factory=Scope)
    has_kv_cache: bool = False
    export: Built = field(default_factory=Built)
    has_fixed_ranges: bool = False
    calls_only: bool = False
    feeds_generation: bool = False

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32"


Check: TypeAlias = Callable[[Trial, Verdict], Verdict]  # It is given the verdict so far, which is a pass.


class EntryGate(Protocol):
    """The source's answers for one entry: from the live model in a search, or as a bundle stores them."""

    gate: Gate
    signature: Signature
    checks: tuple[Probe, ...]

    def exact(self, trial: Trial) -> Verdict: ...

    def lossy(self, trial: Trial) -> Verdict: ...

    def with_empty_axes(self, trial: Trial, verdict: Verdict) -> Verdict: ...


def judge(entry: EntryGate, trial: Trial, over_calls: Sequence[Check] = ()) -> Verdict:
    """Single calls, then the workload's checks `over_calls`, and last the empty axes, since a runtime may crash there.

    A lossy entry with a KV cache is judged by what it generates, so its single calls need only have no gross fault.
    """
    if trial.is_exact:
        verdict = entry.exact(trial)
    elif trial.has_kv_cache or trial.feeds_generation:
        reason = trial.worker.call(on_artifact.find_gross_fault, trial.entry, gross_checks(entry.checks), entry.gate)
        verdict = Verdict("rejected" if reason else "verified", reason, domain=trial.scope.domain)
    else:
        verdict = entry.lossy(trial)
    checks: list[Check] = [functools.partial(_draws_new_noise, entry), *over_calls, entry.with_empty_axes]
    for check in checks:
        if verdict.status in PASSED:
            verdict = check(trial, verdict)
    return verdict


def _draws_new_noise(entry: EntryGate, trial: Trial, verdict: Verdict) -> Verdict:
    draws = SEED in entry.signature.input_names
    if draws and trial.worker.call(on_artifact.repeats_draws, trial.entry, entry.checks[:_DRAW_CHECKS]):
        return dataclasses.replace(verdict, status="rejected", reason="it draws the same noise at every call")
    return verdict
