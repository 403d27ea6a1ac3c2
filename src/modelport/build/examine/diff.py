"""Compare a bundle's artifact with its source again, and say where they part."""

from dataclasses import dataclass

from modelport.build.core.job import Built
from modelport.build.core.request import Request, SourceRef
from modelport.build.reference.probes import Probe
from modelport.build.sources.live import Live
from modelport.build.verify.sequence import Scope, Trial
from modelport.build.verify.verdict import PASSED, Verdict
from modelport.build.workers import artifact_tasks
from modelport.build.workers.run import open_run
from modelport.build.workloads.calls import Assembly, Workload
from modelport.build.workloads.choose import open_workload
from modelport.runtime.bundle.open import Bundle, files_of
from modelport.runtime.core.admission import check_inputs
from modelport.runtime.core.domain import domain_of
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.core.progress import Progress
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import read_case
from modelport.runtime.engines.runner import Artifact
from modelport.runtime.rpc.worker import Executor


@dataclass(frozen=True)
class EntryDiff:
    entry: str
    artifact: str
    agrees: bool
    inputs: int
    detail: str


def diff(ref: SourceRef, bundle: Bundle, name: str | None, request: Request, progress: Progress) -> list[EntryDiff]:
    record = bundle.artifact(name)
    artifact = files_of(bundle, record)
    exact = record.precision == "fp32"
    results = []
    with open_run(ref, request, progress) as run:
        workload = open_workload(run, Live(), lossy=not exact)
        for entry in run.reference.entries:
            if entry.name not in bundle.manifest.entries:
                raise InputError(
                    f'The bundle has no entry "{entry.name}"; it has {", ".join(bundle.manifest.entries)}. '
                    "Give the source and the --entry that it was built from."
                )
            signature = bundle.manifest.entries[entry.name].signature
            progress(f"Comparing {record.name} with the source")
            verifier = workload.verifiers[entry.name]
            verifier.checks = tuple(probe for probe in verifier.checks if _fits(probe, signature))
            if not verifier.checks or signature.output_names != entry.signature.output_names:
                sides = ["; ".join(map(str, (*each.inputs, *each.outputs))) for each in (entry.signature, signature)]
                detail = f"The signatures differ.\n  source: {sides[0]}\n  bundle: {sides[1]}"
                results.append(EntryDiff(entry.name, record.name, False, 0, detail))
                continue
            worker = run.pool.new(record.name)
            try:
                worker.call(artifact_tasks.open_entry, artifact, entry.name, signature, request.threads)
                verdict = _verdict(workload, entry.name, worker, artifact, record.precision)
            except StepError as error:
                results.append(EntryDiff(entry.name, record.name, False, 0, f"It does not run: {error}"))
                continue
            agrees, detail = verdict.status in PASSED, verdict.reason or ""
            if exact or verdict.mismatch:
                detail = verifier.explain(verdict, artifact).reason or ""
            elif not agrees and not verdict.generation:
                detail += "\n  " + verifier.locate(artifact, verifier.checks[0], 10 ** (-request.gate.min_snr / 20))
            results.append(EntryDiff(entry.name, record.name, agrees, len(verifier.checks), detail))
    return results


def _verdict(workload: Workload, entry: str, worker: Executor, artifact: Artifact, precision: str) -> Verdict:
    """A decoder with a KV cache is also checked together with its encoder."""
    run, scope = workload.run, Scope(domain=domain_of(artifact.options, entry), is_settled=True)
    has_kv_cache = workload.generates and worker.call(artifact_tasks.keeps_kv_cache, entry)
    if precision != "fp32" and not has_kv_cache:
        run.run_holdout()
    verdict = workload.check_entry(Trial(entry, worker, precision, scope, has_kv_cache, Built(kept_branches=("*",))))
    if not has_kv_cache or verdict.status not in PASSED:
        return verdict
    for other in (each for each in run.reference.entries if each.name != entry):
        worker.call(artifact_tasks.open_entry, artifact, other.name, other.signature, run.request.threads)
    return workload.check_together(Assembly(artifact, precision, has_kv_cache, None, lambda: worker)) or verdict


def _fits(probe: Probe, signature: Signature) -> bool:
    try:
        check_inputs(read_case(probe.path).inputs, signature)
    except InputError:
        return False
    return True
