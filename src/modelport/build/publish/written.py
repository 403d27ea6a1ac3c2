"""The last check: call the written bundle through `load` and `predict`, as its user will."""

import tempfile
from pathlib import Path

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.publish import written_tasks
from modelport.build.publish.written_tasks import EntryChecks
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.errors import StepError, VerificationError
from modelport.runtime.generation.rules import TOKENS
from modelport.runtime.tasks.record import IMAGE_TOWER

_SAMPLES = 3


def check_written(workload: Workload, candidate: WorkerCandidate, bundle: Path) -> None:
    """Raises VerificationError. The candidate's artifacts are closed afterwards."""
    try:
        problem = _find_problem(workload, candidate, bundle)
    except StepError as error:
        problem = str(error)
    if problem:
        raise VerificationError(
            f"Nothing was written. {candidate.name} passed its gate, but not as modelport.load runs it: {problem}"
        )


def _find_problem(workload: Workload, candidate: WorkerCandidate, bundle: Path) -> str | None:
    run = workload.run
    folder, reference, gate = Path(tempfile.mkdtemp(dir=run.folder)), run.reference, run.request.gate
    worker, is_exact = candidate.opened.worker(candidate.stored), candidate.plan.is_exact
    checks = []
    for name, verifier in candidate.verifiers.items():
        samples = verifier.samples_within(candidate.plan.sizes(name))[:_SAMPLES]
        if not is_exact:  # Its own answers are what the gate held to the source's.
            samples = worker.call(written_tasks.own_answers, name, samples, folder).probes
        checks.append(EntryChecks(name, samples, verifier.reference.scales, verifier.excuses.measured * is_exact))
    tokens = workload.generate_a_little(worker)
    worker = candidate.opened.emptied()
    problem = worker.call(written_tasks.check_loaded, bundle, candidate.name, tuple(checks), gate, tokens, folder)
    if problem or run.task.record is None or run.task.record.outputs == (TOKENS,):
        return problem
    task = written_tasks.check_predictions
    (entry,) = [reference.entry(IMAGE_TOWER)] if run.task.record.towers else reference.entries
    return run.source.call(task, run.folder, entry, run.task.record, bundle / "assets", is_exact, gate, folder)
