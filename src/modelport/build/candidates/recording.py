"""Write down how a candidate was made, for the manifest."""

from collections.abc import Sequence

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.candidates.steps import Stored
from modelport.build.core.report import Candidate
from modelport.build.workers import artifact_tasks
from modelport.build.workers.run import Run
from modelport.runtime.bundle.build_record import BuildRecord, EntryBuild, StepRecord, plain_options
from modelport.runtime.core.digest import digest


class Recorder:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._hashes: dict[str, str] = {}

    def record(self, candidate: WorkerCandidate, described: Candidate) -> BuildRecord:
        root, entries = candidate.root, {}
        for entry, stored in candidate.stored.items():
            route = root.stored[entry].lineage
            passes = stored.lineage[len(route) :]
            entries[entry] = EntryBuild(self.hash_graph(root, entry), _steps(route), _steps(passes))
        figures = described.latency_ms, described.speedup, described.size_bytes, described.snr_db
        options = plain_options(candidate.plan.options)
        return BuildRecord(root.plan.format, entries, plain_options(_amendment(candidate)), options, *figures)

    def hash_graph(self, exact: WorkerCandidate, entry: str) -> str:
        """With the entry's inputs and outputs. Where no format on its route can tell, the weights' size has to."""
        reference = self._run.reference.entry(entry)
        specs = (*reference.signature.inputs, *reference.signature.outputs)
        ports = [(spec.name, spec.dtype, len(spec.shape)) for spec in specs]
        telling = next((each for each in exact.stored[entry].lineage if each.format.hash_graph), None)
        if telling is None:
            return digest(ports, f"{reference.size_bytes:.2g}")
        if telling.key not in self._hashes:
            with self._run.pool.borrowed("", "graph") as worker:
                self._hashes[telling.key] = worker.call(artifact_tasks.hash_graph, telling.format.name, telling.path)
        return digest(ports, self._hashes[telling.key])


def _amendment(candidate: WorkerCandidate) -> dict[str, object]:
    return candidate.plan.amend or (_amendment(candidate.base) if candidate.base else {})


def _steps(lineage: Sequence[Stored]) -> tuple[StepRecord, ...]:
    return tuple(
        StepRecord(each.move.step, plain_options(each.move.options | each.built.choices), each.built.layers)
        for each in lineage
    )
