"""A model with state, whose errors feed back from each chunk into the next."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

from modelport.build.core.fidelity import Meaning
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import EntryReference
from modelport.build.reference.streams import Streams
from modelport.build.verify.excuses import Excuses
from modelport.build.verify.lossy import reason_over_calls
from modelport.build.verify.sequence import Check, Trial
from modelport.build.verify.stored import KnownNoise, StoredGate
from modelport.build.verify.verdict import Verdict
from modelport.build.workers.run import Run
from modelport.build.workloads import stream_tasks
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.gate import Gate


@dataclass(frozen=True)
class DriftCheck:
    """Runs whole streams on the artifact's own state. `excuses` are by the path of each stream's first chunk."""

    streams: Streams
    gate: Gate
    scales: Path
    meanings: dict[str, Meaning]
    has_holdout: bool
    excuses: Excuses

    def __call__(self, trial: Trial, verdict: Verdict) -> Verdict:
        if trial.has_kv_cache and not trial.is_exact:  # Its state is a KV cache, which the gate for generation judges.
            return verdict
        scales, meanings = (self.scales, {}) if trial.is_exact else (None, self.meanings)
        call, task = trial.worker.call, stream_tasks.check_streams
        drift = first = call(task, trial.entry, self.streams, self.gate, scales, meanings, ())
        for thorough in (False, True) if trial.is_exact and not self.gate.has_own_tolerance else ():
            if drift.mismatches and all(each.error is not None for each in drift.mismatches):
                for each in drift.mismatches:
                    self.excuses.noise(each.probe, thorough)
                drift = call(task, trial.entry, self.streams, self.gate, scales, meanings, self.excuses.measured)
        reason = next((each.text for each in drift.mismatches), None)
        if drift.info and not trial.is_exact:
            reason = reason_over_calls(drift.shortfall, drift.info.end_snr_db, self.gate, self.has_holdout)
        verdict = dataclasses.replace(verdict, stream=drift.info)
        if reason:
            return dataclasses.replace(verdict, status="rejected", reason=reason)
        if first.mismatches:
            note = f"Over a stream, the source's own rounding noise sets the limit: {first.mismatches[0].text}."
            return dataclasses.replace(verdict, warnings=(*verdict.warnings, note))
        return verdict


class Stream(Workload):
    """Its other entries may have no state."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._excuses = {
            entry.name: Excuses(run.request.gate, {}, functools.partial(self._measure_noise, entry), run.folder)
            for entry in run.reference.entries
        }

    def takes_empty_axes(self, entry: EntryReference) -> bool:
        """A stream's state comes from calls that were not empty."""
        return entry.streams is None

    def checks_over_calls(self, entry: str) -> tuple[Check, ...]:
        known, gate = self.run.reference.entry(entry), self.run.request.gate
        if known.streams is None:
            return ()
        meanings, has_holdout = known.shared.meanings, bool(known.shared.holdout)
        return (DriftCheck(known.streams, gate, known.scales, meanings, has_holdout, self._excuses[entry]),)

    def _measure_noise(self, entry: EntryReference, first_chunk: Probe, thorough: bool, target: Path) -> None:
        assert entry.streams is not None
        task, folder = stream_tasks.stream_noise, self.run.folder
        self.run.source.call(task, folder, entry.name, entry.scales, entry.streams, first_chunk, thorough, target)

    def stored_gate(self, stored: StoredGate, has_lossy_kv_cache: bool) -> StoredGate:
        entries = []
        for entry in stored.entries:
            noise = (KnownNoise(path, file=file) for path, file in self._excuses[entry.name].measured)
            entries.append(dataclasses.replace(entry, noise=(*entry.noise, *noise)))
        return dataclasses.replace(stored, entries=tuple(entries))
