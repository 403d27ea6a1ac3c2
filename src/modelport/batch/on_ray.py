"""Run jobs on a Ray cluster. A job times its candidates, so it has all of one node's cores."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import modelport
from modelport.batch import job as one
from modelport.batch import parcel
from modelport.batch.job import JobResult
from modelport.batch.run import Progress, Work
from modelport.core.errors import first_line

MAX_ATTEMPTS = 3
_NO_NODE_SECONDS = 60.0
_POLL_SECONDS = 1.0
_REST_SECONDS = 15.0  # Ray lists a node as alive for a while after its death.


@dataclass(frozen=True)
class _Attempt:
    work: Work
    count: int = 1
    node: str = ""


class Scheduler:
    """Ray's own retries would ask for the lost node's cores again, which another node need not have."""

    def __init__(self, ray: Any, results: list[JobResult], progress: Progress) -> None:
        self._ray, self._results, self._progress = ray, results, progress
        self._task = ray.remote(max_retries=0)(parcel.run_parcel)
        self._running: dict[Any, _Attempt] = {}
        self._again: deque[_Attempt] = deque()
        self._resting: dict[str, float] = {}

    def run(self, works: Iterator[Work]) -> None:
        fresh = map(_Attempt, works)
        upcoming, seen_node = next(fresh, None), time.monotonic()
        while upcoming or self._again or self._running:
            nodes = [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
            seen_node = time.monotonic() if nodes else seen_node
            for node in self._free(nodes):
                if self._again:
                    self._submit(self._again.popleft(), node)
                elif upcoming:
                    self._submit(upcoming, node)
                    upcoming = next(fresh, None)
            if self._running:
                for ready in self._ray.wait(list(self._running), timeout=_POLL_SECONDS)[0]:
                    self._collect(ready)
            elif time.monotonic() - seen_node > _NO_NODE_SECONDS:
                for left in (*self._again, *filter(None, [upcoming]), *fresh):
                    self._fail(left, "the cluster has no node with a CPU. Add one, and run again.")
                return
            elif upcoming or self._again:
                time.sleep(_POLL_SECONDS / 4)

    def _free(self, nodes: list[Any]) -> list[Any]:
        busy = {attempt.node for attempt in self._running.values()}
        fit = [node for node in nodes if self._resting.get(node["NodeID"], 0) < time.monotonic()]
        return [node for node in fit or nodes if node["NodeID"] not in busy]

    def _submit(self, attempt: _Attempt, node: Any) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        work, cores = attempt.work, int(node["Resources"]["CPU"])
        self._progress(f"{work.number + 1}/{len(self._results)} {work.job.name}: on node {node['NodeID'][:8]}")
        try:
            job, files = parcel.outbound(work.job, work.files)
        except OSError as error:
            return self._fail(attempt, error)
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        task = self._task.options(
            num_cpus=cores, num_gpus=int(node["Resources"].get("GPU", 0)), scheduling_strategy=place
        )
        self._running[task.remote(job, files, cores, modelport.__version__)] = dataclasses.replace(
            attempt, node=node["NodeID"]
        )
        return None

    def _collect(self, ready: Any) -> None:
        attempt, errors = self._running.pop(ready), self._ray.exceptions
        work = attempt.work
        try:
            result, files = self._ray.get(ready, timeout=None)
        except (errors.RayTaskError, errors.RaySystemError) as error:
            return self._fail(
                attempt, f"a node cannot run it: {str(error).strip().splitlines()[-1]}. Install modelport there."
            )
        except errors.RayError as error:
            if attempt.count >= MAX_ATTEMPTS:
                return self._fail(attempt, f"its worker was lost {attempt.count} times: {first_line(error)}")
            self._progress(f"{work.job.name} lost its worker, and runs again")
            self._resting[attempt.node] = time.monotonic() + _REST_SECONDS
            self._again.append(_Attempt(work, attempt.count + 1))
            return None
        result = dataclasses.replace(result, source=work.job.source, attempts=attempt.count)
        try:
            if files is not None:
                with one.delivering(work.job, work.fingerprint, work.replace) as (scratch, take):
                    parcel.unpack(files, scratch)
                    take(result, scratch)
        except Exception as error:
            return self._fail(attempt, error)
        self._results[work.number] = result
        return None

    def _fail(self, attempt: _Attempt, error: BaseException | str) -> None:
        self._results[attempt.work.number] = dataclasses.replace(
            one.failed(attempt.work.job, error), attempts=attempt.count
        )
