"""Compare a bundle's artifact with its source again, and say where they part."""

from __future__ import annotations

from dataclasses import dataclass

from modelport.bundle.open import Bundle, files_of
from modelport.core.admission import check_inputs
from modelport.core.errors import InputError, StepError
from modelport.core.job import Built
from modelport.core.progress import Progress
from modelport.core.request import Request, SourceRef
from modelport.core.signature import Signature
from modelport.core.tensors import read_case
from modelport.reference.probes import Probe
from modelport.search import artifact_tasks
from modelport.search.judge import Judge
from modelport.search.workshop import open_workshop
from modelport.sources.live import Live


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
    with open_workshop(ref, request, progress) as workshop:
        for evidence in workshop.study(Live(), lossy=not exact).entries:
            if evidence.name not in bundle.manifest.entries:
                raise InputError(
                    f'The bundle has no entry "{evidence.name}"; it has {", ".join(bundle.manifest.entries)}. '
                    "Give the source and the --entry that it was built from."
                )
            signature = bundle.manifest.entries[evidence.name].signature
            progress(f"Comparing {record.name} with the source")
            judge = Judge(workshop, evidence)
            judge.checks = tuple(probe for probe in judge.checks if _fits(probe, signature))
            if not judge.checks or signature.output_names != evidence.signature.output_names:
                sides = ["; ".join(map(str, (*each.inputs, *each.outputs))) for each in (evidence.signature, signature)]
                detail = f"The signatures differ.\n  source: {sides[0]}\n  bundle: {sides[1]}"
                results.append(EntryDiff(evidence.name, record.name, False, 0, detail))
                continue
            worker = workshop.worker(record.name)
            try:
                worker.call(artifact_tasks.open_entry, artifact, evidence.name, signature, request.threads)
                ruling = judge.exact(worker, Built(kept_branches=("*",))) if exact else judge.lossy(worker)
            except StepError as error:
                results.append(EntryDiff(evidence.name, record.name, False, 0, f"It does not run: {error}"))
                continue
            agrees, detail = ruling.status in ("verified", "unjudged"), ruling.reason or ""
            if exact or ruling.mismatch:
                detail = judge.explain(ruling, artifact, "").reason or ""
            elif not agrees:
                detail += "\n  " + judge.locate(artifact, judge.checks[0], 10 ** (-request.gate.min_snr / 20))
            results.append(EntryDiff(evidence.name, record.name, agrees, len(judge.checks), detail))
    return results


def _fits(probe: Probe, signature: Signature) -> bool:
    try:
        check_inputs(read_case(probe.path).inputs, signature)
    except InputError:
        return False
    return True
