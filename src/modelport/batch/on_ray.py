"""Run jobs on a Ray cluster. A job times its candidates, so it has all the cores that one node has free."""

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
from modelport.batch.reservations import Reservation, Reservations
from modelport.batch.run import Progress, Work
from modelport.runtime.core.errors import first_line

MAX_ATTEMPTS = 3
_NO_NODE_SECONDS = 60.0
_POLL_SECONDS = 1.0
_REST_SECONDS = 15.0  # Ray lists a node as alive for a while after its death.
_NO_NODE = "the cluster has no node with a CPU. Add one, and run again."
_ALL_HELD = "other work holds every CPU of the cluster, as `ray status` shows. Free one or add a node, and run again."


@dataclass(frozen=True)
class _Attempt:
    work: Work
    count: int = 1


class Scheduler:
    """Ray's own retries would ask for the lost node's cores again, which another node need not have."""

    def __init__(self, ray: Any, results: list[JobResult], progress: Progress) -> None:
        self._ray, self._results, self._progress = ray, results, progress
        self._task = ray.remote(max_retries=0)(parcel.run_parcel)
        self._reservations = Reservations(ray)
        self._running: dict[Any, tuple[_Attempt, Reservation]] = {}
        self._again: deque[_Attempt] = deque()
        self._resting: dict[str, float] = {}

    def run(self, works: Iterator[Work]) -> None:
        fresh = map(_Attempt, works)
        upcoming, last_active = next(fresh, None), time.monotonic()
        while upcoming or self._again or self._running:
            nodes = [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
            self._abandon_all_but(nodes)
            offers = self._reservations.offered(self._free(nodes))
            while (self._again or upcoming) and (reservation := next(offers, None)):
                if self._again:
                    self._submit(self._again.popleft(), reservation)
                elif upcoming:
                    self._submit(upcoming, reservation)
                    upcoming = next(fresh, None)
                last_active = time.monotonic()
            if self._running:
                for ready in self._ray.wait(list(self._running), timeout=_POLL_SECONDS)[0]:
                    self._collect(ready)
                last_active = time.monotonic()
            elif time.monotonic() - last_active > _NO_NODE_SECONDS:
                for left in (*self._again, *filter(None, [upcoming]), *fresh):
                    self._fail(left, _ALL_HELD if nodes else _NO_NODE)
                return
            elif upcoming or self._again:
                time.sleep(_POLL_SECONDS / 4)

    def _free(self, nodes: list[Any]) -> list[Any]:
        busy = {reservation.node for _, reservation in self._running.values()}
        fit = [node for node in nodes if self._resting.get(node["NodeID"], 0) < time.monotonic()]
        return [node for node in fit or nodes if node["NodeID"] not in busy]

    def _submit(self, attempt: _Attempt, reservation: Reservation) -> None:
        work = attempt.work
        self._progress(f"{work.number + 1}/{len(self._results)} {work.job.name}: on node {reservation.node[:8]}")
        try:
            job, files = parcel.outbound(work.job, work.files)
        except OSError as error:
            self._reservations.release(reservation)
            return self._fail(attempt, error)
        task = self._task.options(**reservation.task_options())
        self._running[task.remote(job, files, reservation.cores, modelport.__version__)] = attempt, reservation
        return None

    def _collect(self, ready: Any) -> None:
        (attempt, reservation), errors = self._running.pop(ready), self._ray.exceptions
        work = attempt.work
        try:
            result, files = self._ray.get(ready, timeout=None)
        except (errors.RayTaskError, errors.RaySystemError) as error:
            return self._fail(
                attempt, f"a node cannot run it: {str(error).strip().splitlines()[-1]}. Install modelport there."
            )
        except errors.RayError as error:
            return self._retry(attempt, reservation.node, first_line(error))
        finally:
            self._reservations.release(reservation)
        warnings = (*result.warnings, *reservation.warnings)
        result = dataclasses.replace(result, source=work.job.source, attempts=attempt.count, warnings=warnings)
        try:
            if files is not None:
                with one.delivering(work.job, work.fingerprint, work.replace) as (scratch, take):
                    parcel.unpack(files, scratch)
                    take(result, scratch)
        except Exception as error:
            return self._fail(attempt, error)
        self._results[work.number] = result
        return None

    def _abandon_all_but(self, living: list[Any]) -> None:
        """A task that had not started when its node died would wait for that node to come back."""
        names = {node["NodeID"] for node in living}
        for task, (attempt, reservation) in list(self._running.items()):
            if reservation.node not in names:
                del self._running[task]
                self._ray.cancel(task)
                self._reservations.release(reservation)
                self._retry(attempt, reservation.node, "its node died")

    def _retry(self, attempt: _Attempt, node: str, cause: str) -> None:
        if attempt.count >= MAX_ATTEMPTS:
            self._fail(attempt, f"its worker was lost {attempt.count} times: {cause}")
            return
        self._progress(f"{attempt.work.job.name} lost its worker, and runs again")
        self._resting[node] = time.monotonic() + _REST_SECONDS
        self._again.append(_Attempt(attempt.work, attempt.count + 1))

    def _fail(self, attempt: _Attempt, error: BaseException | str) -> None:
        self._results[attempt.work.number] = dataclasses.replace(
            one.failed(attempt.work.job, error), attempts=attempt.count
        )
