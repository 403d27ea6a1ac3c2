"""The gates for a model's entries together: chained inside the whole model, or generating."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from modelport.build.core.fidelity import MAX_SNR_DB
from modelport.build.core.request import Artifact
from modelport.build.reference.probes import Probe
from modelport.build.verify.excuses import Excuses, by_answer
from modelport.build.verify.lossy import reason_over_calls
from modelport.build.verify.verdict import Verdict
from modelport.build.workers.run import Run
from modelport.build.workloads import chain_tasks, generation_tasks
from modelport.runtime.core.channels import scales_among, write_scales
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.tensors import read_case
from modelport.runtime.rpc.worker import Executor


def verify_generation(run: Run, worker: Executor, precision: str) -> Verdict:
    """The `worker` has all the entries open."""
    reference, gate = run.reference, run.request.gate
    worker.limited(run.budget.patience)
    try:
        if precision == "fp32":
            return worker.call(generation_tasks.check_exact, reference, gate)
        held = run.held_passages
        verdict = worker.call(generation_tasks.check_lossy, reference, held, gate, precision)
    except StepError as error:
        return Verdict("failed", str(error))
    if not held.own_share:
        return verdict
    lack = "No samples were given" if held.own_share == 1 else "The samples have too little text"
    share = "" if held.own_share == 1 else f"{held.own_share:.0%} of "
    note = f"{lack}, so the model itself wrote {share}the text that lossy artifacts were tuned and judged on."
    return dataclasses.replace(verdict, warnings=(note,))


def verify_chain(run: Run, artifact: Artifact, exact: bool) -> Verdict:
    """The whole model's outputs with these artifacts as its parts."""
    try:
        return _exact_chain(run, artifact) if exact else _lossy_chain(run, artifact)
    except StepError as error:
        return Verdict("failed", str(error))


def _exact_chain(run: Run, artifact: Artifact) -> Verdict:
    source, reference, gate, scales = run.source, run.reference, run.request.gate, run.folder / "whole-scales.npz"
    usual = scales_among([read_case(probe.path).outputs for _, probe in reference.runs])
    write_scales(scales, usual)

    def measure(probe: Probe, thorough: bool, target: Path) -> None:
        source.call(chain_tasks.chain_noise, run.folder, scales, probe, thorough, target)

    excuses, pending = Excuses(gate, usual, measure, run.folder), reference.chain
    verdict = Verdict("verified")
    while pending:
        task, threads = chain_tasks.check_exact_chain, run.request.threads
        found = source.call(task, run.folder, reference, artifact, threads, pending, gate, scales)
        verdict, pending = dataclasses.replace(verdict, fidelity=verdict.fidelity or found.fidelity), found.rest
        for mismatches in by_answer(found.mismatches):
            # No other run of the whole model can be drawn, so one that decides nothing is not enough.
            blind = [each for each in mismatches if each.share == 1 and not each.is_small]
            if left := blind or excuses.unexplained(mismatches):
                return Verdict("rejected", left[0].text, verdict.fidelity)
            note = f"Chained, the source's own rounding noise sets the limit: {mismatches[0].text}."
            verdict = dataclasses.replace(verdict, warnings=verdict.warnings or (note,))
    return verdict


def _lossy_chain(run: Run, artifact: Artifact) -> Verdict:
    request, reference = run.request, run.reference
    found = run.source.call(
        chain_tasks.check_lossy_chain, run.folder, reference, artifact, request.threads, request.gate
    )
    snr_db = min((each.snr_db for each in found.fidelity if each.snr_db is not None), default=MAX_SNR_DB)
    shortfall = next((each.text for each in found.shortfalls), None)
    has_samples = any(entry.shared.holdout for entry in reference.entries)
    reason = next((each.text for each in found.mismatches), None)
    reason = reason or reason_over_calls(shortfall, snr_db, request.gate, has_samples)
    return Verdict("rejected" if reason else "verified", reason, found.fidelity)
