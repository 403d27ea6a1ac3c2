"""A model in parts, which are also checked chained, inside the whole source model."""

import dataclasses
from pathlib import Path

from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import EntryReference
from modelport.build.verify.excuses import Excuses, by_answer
from modelport.build.verify.lossy import reason_over_calls
from modelport.build.verify.stored import StoredGate
from modelport.build.verify.verdict import Verdict
from modelport.build.workers.run import Run
from modelport.build.workloads import parts_tasks
from modelport.build.workloads.calls import Assembly
from modelport.build.workloads.parts_tasks import Chain
from modelport.build.workloads.stream import Stream
from modelport.runtime.core.channels import scales_among, write_scales
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.tensors import read_case
from modelport.runtime.core.tolerance import MAX_SNR_DB


class Parts(Stream):
    """Any of them may have state."""

    def takes_empty_axes(self, entry: EntryReference) -> bool:
        """A part's inputs come from calls that were not empty."""
        return not self.run.reference.chained and super().takes_empty_axes(entry)

    def check_together(self, assembly: Assembly) -> Verdict | None:
        run = self.run
        if not run.reference.chain:
            return None
        chain = Chain(run.reference, assembly.artifact, assembly.platform, run.request.threads)
        try:
            return _exact_chain(run, chain) if assembly.precision == "fp32" else _lossy_chain(run, chain)
        except StepError as error:
            return Verdict("failed", str(error))

    def stored_gate(self, stored: StoredGate, has_lossy_kv_cache: bool) -> StoredGate:
        stored = super().stored_gate(stored, has_lossy_kv_cache)
        return dataclasses.replace(stored, is_chained=bool(self.run.reference.chain))


def _exact_chain(run: Run, chain: Chain) -> Verdict:
    source, reference, gate, scales = run.source, run.reference, run.request.gate, run.folder / "whole-scales.npz"
    usual = scales_among([read_case(probe.path).outputs for _, probe in reference.runs])
    write_scales(scales, usual)

    def measure(probe: Probe, thorough: bool, target: Path) -> None:
        source.call(parts_tasks.chain_noise, run.folder, scales, probe, thorough, target)

    excuses, pending = Excuses(gate, usual, measure, run.folder), reference.chain
    verdict = Verdict("verified")
    while pending:
        found = source.call(parts_tasks.check_exact_chain, run.folder, chain, pending, gate, scales)
        verdict, pending = dataclasses.replace(verdict, fidelity=verdict.fidelity or found.fidelity), found.rest
        for mismatches in by_answer(found.mismatches):
            # No other run of the whole model can be drawn, so one that decides nothing is not enough.
            blind = [each for each in mismatches if each.share == 1 and not each.is_small]
            if left := blind or excuses.unexplained(mismatches):
                return Verdict("rejected", left[0].text, verdict.fidelity)
            note = f"Chained, the source's own rounding noise sets the limit: {mismatches[0].text}."
            verdict = dataclasses.replace(verdict, warnings=verdict.warnings or (note,))
    return verdict


def _lossy_chain(run: Run, chain: Chain) -> Verdict:
    request, reference = run.request, run.reference
    found = run.source.call(parts_tasks.check_lossy_chain, run.folder, chain, request.gate)
    snr_db = min((each.snr_db for each in found.fidelity if each.snr_db is not None), default=MAX_SNR_DB)
    shortfall = next((each.text for each in found.shortfalls), None)
    has_samples = any(entry.shared.holdout for entry in reference.entries)
    reason = next((each.text for each in found.mismatches), None)
    reason = reason or reason_over_calls(shortfall, snr_db, request.gate, has_samples)
    return Verdict("rejected" if reason else "verified", reason, found.fidelity)
