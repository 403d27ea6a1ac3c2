"""Ask the backends for their plans, tell them what is known, and leave out what cannot be built here."""

import contextlib
import dataclasses
import functools
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.candidates.profiles import profile_operators
from modelport.build.core.plan import Plan
from modelport.build.core.request import Request
from modelport.build.core.table import Format, Platform, backends, records
from modelport.build.reference.reference import EntryReference
from modelport.build.search.routes import find_routes, planner_of
from modelport.build.workers import artifact_tasks
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.errors import InputError, StepError, is_installed
from modelport.runtime.core.status import Status
from modelport.runtime.engines.runner import COMPILED
from modelport.runtime.system.cpu import Cpu, this_cpu

_CONVOLUTIONAL = 0.3  # Of the weights that are multiplied with.
_FEWER_THREADS_BELOW = 0.05  # Seconds for a call of the source.


def fewer_threads(threads: int) -> list[int]:
    """A ladder of the lower thread counts that are worth a try: each is half of the one before."""
    return [threads >> halvings for halvings in range(1, threads.bit_length())]


class Proposals:
    """Gathers the backends' plans, and is the `Situation` that their planners see."""

    def __init__(self, workload: Workload, candidates: Mapping[str, WorkerCandidate]) -> None:
        self._workload, self._run, self._candidates = workload, workload.run, candidates
        self._planners = [planner_of(backend)(backend, self) for backend in backends()]
        self._shares: dict[str, dict[str, float]] = {}
        self._convolution_share: float | None = None
        if other := [format for format in self.request.formats if format not in self._reachable]:
            choices = ", ".join(self._reachable)
            raise InputError(f"{self._run.reference.name} cannot be written as {other[0]}. Choose from {choices}.")

    @functools.cached_property
    def _reachable(self) -> list[str]:
        entry = self.entries[0]
        return [name for name in records(Format) if find_routes(entry.framework, name, entry.code, self.request)]

    def can_reach(self, format: str) -> bool:
        return format in self._reachable

    def search_plans(self) -> list[Plan]:
        is_judged_by_generating = not self._workload.needs_holdout(self.has_kv_cache)
        can_judge = is_judged_by_generating or all(entry.can_judge_lossy for entry in self.entries)
        plans: dict[str, Plan] = {}
        for plan in (plan for planner in self._planners for plan in planner.search_plans()):
            if self._can_be_served(plan) and (plan.is_exact or can_judge or self._is_named(plan.precision)):
                plans.setdefault(plan.name, self._as_things_stand(plan))
        if is_judged_by_generating and not self.request.thorough:
            # Without a KV cache, each token would take a whole prompt's time.
            caching = [name for name, format in records(Format).items() if format.engine.kv_cache_files]
            wanted = self.request.formats or caching
            plans = {name: plan for name, plan in plans.items() if plan.format in wanted}
        return sorted(plans.values(), key=lambda plan: plan.rank)

    def _can_be_served(self, plan: Plan) -> bool:
        platform = self._run.platform
        runs_there = platform is None or (plan.format in platform.formats and not plan.on_gpu)
        return plan.format in self._reachable and runs_there and self._suits_the_device(plan)

    def _suits_the_device(self, plan: Plan) -> bool:
        """A bundle for a GPU needs only one artifact for the CPU, as its fallback."""
        if plan.on_gpu:
            return self.request.device != "cpu"
        on_cpu = (each for each in self._candidates.values() if not each.plan.on_gpu and not each.plan.is_interim)
        return self.request.device != "cuda" or not any(each.status == "verified" for each in on_cpu)

    def _is_named(self, precision: str) -> bool:
        return precision in self.request.precisions

    def _as_things_stand(self, plan: Plan) -> Plan:
        """A format that the user named is tried, whatever is expected of it."""
        if plan.format in self.request.formats and not plan.bases:
            plan = dataclasses.replace(plan, best_case=0.0)
        for need in () if self.request.python else records(Format)[plan.format].engine.needs:
            if not is_installed(need.module):
                return dataclasses.replace(plan, obstacle=f"it {need.lack}")
        return plan

    def export_plan(self, format: str, precision: str) -> Plan:
        planner = next(each for each in self._planners if format in records(Format, [each.backend]))
        plan = planner.export_plan(format, precision)
        if self.request.device != "cuda" or plan.on_gpu:
            return plan
        # Another backend may be the one that puts this format on the GPU.
        offered = (each for each in self.search_plans() if each.on_gpu and each.kind == plan.kind)
        if (found := next(offered, None)) is None:
            raise InputError(f"{format} has no {precision} on a GPU. Drop --device cuda, or use --to pt2.")
        return found

    def tunings(self, leader: Plan) -> Iterator[Plan]:
        """Plans with other runtime options. There are none for another machine, which has other cores."""
        if leader.on_gpu or self.request.objective == "size" or self._run.elsewhere:
            return
        is_tuned = bool(leader.bases) and leader.endings == ((),) and leader.precision == leader.bases[0].precision
        is_tuned = is_tuned and leader.options.get(COMPILED) == leader.bases[0].options.get(COMPILED)
        untuned = leader.bases[0].name if is_tuned and not leader.amend else None
        for suffix, options in self._runtime_options(leader):
            # An option that did nothing for the artifact by itself is not tried again on top of another.
            if untuned is None or 0 < self.measure(f"{untuned}-{suffix}") < self.measure(untuned):
                name = f"{leader.name}-{suffix}"
                yield Plan(name, leader.format, leader.precision, (leader,), options=leader.options | options)

    def _runtime_options(self, leader: Plan) -> Iterator[tuple[str, dict[str, Any]]]:
        """A suffix for the name, and the options to add."""
        threads = self.request.threads
        fixed = self._workload.fixed_sizes()
        if fixed and records(Format)[leader.format].specializes and "specialize" not in leader.options:
            yield "shaped", {"specialize": fixed}
        fewer = fewer_threads(threads)
        if self.request.objective == "throughput":
            if leader.options.get("streams") == threads:
                yield from ((f"{count}s", {"streams": count}) for count in fewer)
        elif (
            "threads" not in leader.options and self._run.call_seconds < _FEWER_THREADS_BELOW and not self.has_kv_cache
        ):
            yield from ((f"{count}t", {"threads": count}) for count in fewer)

    @property
    def request(self) -> Request:
        return self._run.request

    @property
    def cpu(self) -> Cpu:
        return self._run.elsewhere.cpu if self._run.elsewhere else this_cpu()

    @property
    def elsewhere(self) -> Platform | None:
        return self._run.elsewhere

    @property
    def entries(self) -> tuple[EntryReference, ...]:
        return self._run.reference.entries

    @property
    def is_language_model(self) -> bool:
        return self._workload.is_language_model

    @property
    def generates(self) -> bool:
        return self._workload.generates

    @property
    def has_kv_cache(self) -> bool:
        return any(each.has_kv_cache and each.status == "verified" for each in self._candidates.values())

    @property
    def is_convolutional(self) -> bool:
        if self._convolution_share is None:
            self._convolution_share = self._find_convolution_share()
        return (self._convolution_share or 0.0) > _CONVOLUTIONAL

    def _find_convolution_share(self) -> float | None:
        """The convolutions' share, from the first verified artifact of, or made from, a format that can tell."""
        verified = (each for each in self._candidates.values() if each.status == "verified")
        for candidate in verified:
            steps = [step for stored in candidate.stored.values() for step in stored.lineage]
            if telling := [step for step in steps if step.format.convolution_share]:
                with contextlib.suppress(StepError), self._run.pool.borrowed("", "graph") as worker:
                    task = artifact_tasks.convolution_share
                    return max(worker.call(task, step.format.name, step.path) for step in telling)
                return 0.0
        return None

    @property
    def source_measure(self) -> float:
        if self.request.objective == "size":
            return sum(entry.size_bytes for entry in self.entries)
        seconds = sum(entry.calls * entry.seconds_per_call for entry in self.entries)
        return seconds / self.request.threads if self.request.objective == "throughput" else seconds

    def status(self, candidate: str) -> Status | None:
        return self._candidates[candidate].status if candidate in self._candidates else None

    def measure(self, candidate: str) -> float:
        return self._candidates[candidate].measure if candidate in self._candidates else 0.0

    def draft_measure(self, candidate: str) -> float:
        return self._candidates[candidate].draft_measure if candidate in self._candidates else 0.0

    def draft_snr_db(self, candidate: str) -> float | None:
        return self._candidates[candidate].draft_snr_db if candidate in self._candidates else None

    def int8_share(self, candidate: str) -> float:
        stored = self._candidates[candidate].stored if candidate in self._candidates else {}
        entries = [entry for entry in self.entries if entry.name in stored]
        works = [entry.calls * entry.call_work for entry in entries]
        shares = [stored[entry.name].built.int8_share for entry in entries]
        return statistics.fmean(shares, works) if entries else 1.0

    def operator_shares(self, candidate: str) -> dict[str, float]:
        if candidate not in self._shares:
            times = Counter[str]()
            profiles = profile_operators(self._candidates[candidate], self._run)
            for entry in self.entries:
                times.update({kind: entry.calls * ms for kind, ms in profiles.get(entry.name, {}).items()})
            self._shares[candidate] = {kind: ms / times.total() for kind, ms in times.items() if ms}
        return self._shares[candidate]

    def padding_masks(self) -> dict[str, str]:
        self._run.run_holdout()
        splits = {entry.name: entry.shared.rows.split for entry in self.entries if entry.shared.rows}
        return {name: split.mask for name, split in splits.items() if split and split.mask}

    def gpu_library(self, format: str) -> str:
        return self._run.gpu_library(format)
