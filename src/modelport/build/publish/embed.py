"""Store the gate's inputs and the source's answers in a bundle, for `tune`."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.system.records import save_record, with_paths
from modelport.build.verify import on_source
from modelport.build.verify.sequence import Scope
from modelport.build.verify.stored import KnownNoise, StoredEntry, StoredGate
from modelport.build.verify.verdict import PASSED
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.channels import read_scales
from modelport.runtime.core.tensors import read_case, write_case

_FOLDER = "holdout"


def embed_holdout(workload: Workload, kept: Sequence[WorkerCandidate], bundle: Path) -> str:
    """Gives its folder in the bundle."""
    judged = [each for each in kept if each.status in PASSED]
    run, has_lossy_kv_cache = workload.run, any(each.has_kv_cache and not each.plan.is_exact for each in judged)
    entries = tuple(_stored_entry(workload, entry.name, kept[0], judged) for entry in run.reference.entries)
    stored = workload.stored_gate(StoredGate(entries), has_lossy_kv_cache)
    (folder := bundle / _FOLDER).mkdir()
    numbers = itertools.count()

    @functools.cache
    def copied(path: Path) -> Path:
        write_case(target := folder / f"{next(numbers)}.npz", read_case(path), compress=True)
        return target

    save_record(folder, with_paths(stored, copied))
    return _FOLDER


def _stored_entry(
    workload: Workload, name: str, first: WorkerCandidate, judged: Sequence[WorkerCandidate]
) -> StoredEntry:
    run = workload.run
    verifier, reference = first.verifiers[name], run.reference.entry(name)
    for candidate in (each for each in judged if each.plan.is_exact and not each.plan.sizes(name)):
        verifier.measure_near_the_limit(candidate.opened.worker(candidate.stored), candidate.verdicts[name].domain)
    lossy = {
        each.name: each.verdicts[name]
        for each in judged
        if not each.plan.is_exact and not each.stored[name].has_kv_cache and not workload.feeds_generation(name)
    }
    checks = verifier.lossy_checks(Scope()) if lossy else None
    snr_db = {
        artifact: min((output.snr_db for output in verdict.fidelity if output.snr_db is not None), default=0.0)
        for artifact, verdict in lossy.items()
    }
    holdout = checks.holdout if checks else ()
    return StoredEntry(
        name,
        (*verifier.checks, *reference.large_integers),
        {output: float(scale[0]) for output, scale in read_scales(reference.scales).items()},
        tuple(KnownNoise(path, file=file) for path, file in verifier.excuses.measured),
        reference.timing,
        reference.calls,
        reference.streams,
        checks,
        run.source.call(on_source.classes_of, run.folder, name, holdout) if holdout else (),
        next((verdict.metric.name for verdict in lossy.values() if verdict.metric), None),
        snr_db,
        reference.scales,
    )
