"""Hold an opened artifact to the lossy gate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport.core.fidelity import Meaning
from modelport.core.gate import GROSS_SNR_DB, Gate
from modelport.core.report import Status, TaskMetric
from modelport.core.runtime import Runner
from modelport.core.signature import Signature
from modelport.core.tensors import Case, read_case, write_case
from modelport.core.tolerance import compare_form
from modelport.fidelity.tally import Fidelity, Shortfall
from modelport.fidelity.yardstick import Yardsticks, make_yardsticks
from modelport.reference.probes import Probe
from modelport.reference.reference import EntryReference, Stretch
from modelport.verify.gates import Comparison, Mismatch, answers, call
from modelport.verify.metrics import relative_drop
from modelport.verify.verdict import Verdict

_WORTH_A_WARNING_DB = 6.0  # Under the gate.
_GROSS_CHECKS = 3
_LONGER = 1.15  # Times the longest sample.


@dataclass(frozen=True)
class LossyChecks:
    """Fidelity is judged on the `holdout` and on the `stretches`. The `probes` can show only gross faults."""

    holdout: tuple[Probe, ...]
    probes: tuple[Probe, ...]
    stretches: tuple[Stretch, ...]
    meanings: dict[str, Meaning]


def lossy_checks(reference: EntryReference, checks: Sequence[Probe]) -> LossyChecks:
    """`checks` are the exact gate's."""
    shared, signature = reference.shared, reference.signature
    probes = [each for each in checks if each.kind in ("shape", "gap") or each.padding in ("left", "right")]
    if not reference.can_judge_lossy:
        return LossyChecks((), (*(each for each in checks if each.kind == "sample"), *probes), (), shared.meanings)
    sampled = [signature.sizes_of(kept.shapes) for kept in reference.samples]
    longest = {axis: max(sizes[axis] for sizes in sampled) for axis in signature.axes if axis != "batch"}

    def is_longer(probe: Probe) -> bool:
        sizes = signature.sizes(read_case(probe.path).inputs)
        return any(sizes[axis] >= _LONGER * most for axis, most in longest.items())

    longer = tuple(probe.path for probe in probes if longest and probe.kind == "shape" and is_longer(probe))
    stretches = shared.stretches + (Stretch("inputs longer than the samples", longer),) * bool(longer)
    return LossyChecks(shared.holdout, tuple(probes), stretches, shared.meanings)


def lossy_verdict(found: Comparison, metric: TaskMetric | None, gate: Gate, narrow: str | None) -> Verdict:
    """`narrow` says which classes the samples lack, if the artifact's ranges were fixed by those samples."""
    reasons, doubt = [each.text for each in found.shortfalls], None
    if gate.max_drop is not None and metric is not None:
        drop, allowed = relative_drop(metric), f"--max-drop allows {gate.max_drop:.1%}"
        reasons = [f"{metric.name} drops by {drop:.1%}; {allowed}"] * (drop > gate.max_drop)
        reasons += [
            each.text for each in found.shortfalls if each.overrides_metric or each.output not in metric.outputs
        ]
        if (metric.drop_at_most or 0) > gate.max_drop:
            doubt = (
                f"{metric.samples} held-out samples show only that {metric.name} drops by at most "
                f"{metric.drop_at_most:.1%}, and {allowed}. Add labelled samples"
            )
    elif metric is not None and metric.is_agreement and metric.value < gate.min_agreement * metric.source:
        reasons.append(f"it has {metric.value:.1%} {metric.name}; the gate asks for {gate.min_agreement:.1%}")
    if reasons:
        return Verdict("rejected", reasons[0], found.fidelity, metric)
    if narrow:
        doubt = f"its ranges were fixed by the samples, and may be too narrow: {narrow}"
    return Verdict("unjudged" if doubt else "verified", doubt, found.fidelity, metric, cautions=found.cautions)


def reason_over_calls(shortfall: str | None, snr_db: float, status: Status, gate: Gate) -> str | None:
    """For a check over many calls. Where the calls alone were not held to the SNR, only a gross fault counts."""
    if status == "verified" and gate.max_drop is None:
        return shortfall
    return f"over many calls, it is as much error as signal ({snr_db:.1f} dB SNR)" if snr_db < GROSS_SNR_DB else None


def gross_checks(checks: Sequence[Probe]) -> tuple[Probe, ...]:
    """The smallest few samples and shapes, and some with padding."""
    chosen: list[Probe] = []
    for kind in ("sample", "shape"):
        by_size = sorted((each for each in checks if each.kind == kind), key=lambda each: each.path.stat().st_size)
        padded = [each for each in by_size if each.padding in ("left", "right")]
        chosen += [*by_size[:_GROSS_CHECKS], *padded[:2]]
    return tuple(dict.fromkeys(chosen))


def rough_snr_db(runner: Runner, signature: Signature, probes: Sequence[Probe], gate: Gate) -> float:
    """Against the values as they are, so it is the most that the gate could find."""
    fidelity = Fidelity(gate)
    for case in (read_case(probe.path) for probe in probes):
        fidelity.add(case, call(runner, signature, case.inputs))
    return fidelity.snr_db()


def find_gross_fault(runner: Runner, signature: Signature, probes: Sequence[Probe], gate: Gate) -> str | None:
    for probe in probes:
        if not (snr_db := rough_snr_db(runner, signature, [probe], gate)) >= GROSS_SNR_DB:
            return f"at {probe.label}, it is as much error as signal ({snr_db:.1f} dB SNR)"
    return None


def check_lossy(runner: Runner, signature: Signature, checks: LossyChecks, gate: Gate, keep: Path) -> Comparison:
    """The hold-out's outputs are kept in the folder `keep`."""
    samples = checks.holdout or [probe for probe in checks.probes if probe.kind == "sample"]
    yardsticks = make_yardsticks((read_case(probe.path) for probe in samples), checks.meanings)
    judged, plain = Fidelity(gate, yardsticks), Fidelity(gate, _only_state(yardsticks))
    stretched = {stretch: Fidelity(gate, yardsticks) for stretch in checks.stretches}
    beyond = {path: stretch for stretch in checks.stretches for path in stretch.paths}
    known = {probe.path for probe in checks.probes}
    more = [Probe(path, stretch.label, "value") for path, stretch in beyond.items() if path not in known]
    mismatches: list[Mismatch] = []
    for probe, case, outputs in answers(runner, signature, [*checks.holdout, *checks.probes, *more], mismatches):
        for name, expected in case.outputs.items():
            if difference := compare_form(expected, outputs[name]):
                mismatches.append(Mismatch(probe, f'output "{name}" is wrong at {probe.label} ({difference.text})'))
        if mismatches:
            break
        if probe in samples:
            judged.add(case, outputs, probe.label)
        if probe in checks.holdout:
            write_case(keep / probe.path.name, Case({}, outputs))
            if probe == checks.holdout[-1] and gate.max_drop is None and judged.shortfalls():
                return Comparison((), judged.outputs(), judged.shortfalls())
        elif probe.path in known:
            plain.add(case, outputs)
        if probe.path in beyond:
            stretched[beyond[probe.path]].add(case, outputs)
    if not mismatches and checks.probes and plain.snr_db() < GROSS_SNR_DB:
        text = f"its outputs are as much error as signal on the probes ({plain.snr_db():.1f} dB SNR)"
        mismatches.append(Mismatch(checks.probes[0], text))
    shortfalls, cautions = _beyond_the_samples(stretched, gate)
    return Comparison(tuple(mismatches), judged.outputs(), (*judged.shortfalls(), *shortfalls), tuple(cautions))


def _only_state(yardsticks: Yardsticks) -> Yardsticks:
    return {name: yardstick for name, yardstick in yardsticks.items() if yardstick.meaning.is_state}


def _beyond_the_samples(stretched: dict[Stretch, Fidelity], gate: Gate) -> tuple[Sequence[Shortfall], Sequence[str]]:
    """What rejects the artifact, and what its user is told."""
    shortfalls, weak = [], []
    for stretch, fidelity in stretched.items():
        name, snr_db = min(fidelity.usual_snr_db().items(), key=lambda item: item[1], default=("", gate.min_snr))
        if snr_db < gate.min_stretched_snr and not stretch.is_far:
            text = f"has {snr_db:.1f} dB SNR on {stretch.label}; the gate asks for {gate.min_stretched_snr:g} there"
            shortfalls.append(Shortfall(name, f'output "{name}" {text}', overrides_metric=True))
        elif snr_db < gate.min_snr - _WORTH_A_WARNING_DB:
            weak.append(f"{snr_db:.0f} dB on {stretch.label}")
    return shortfalls, [f"loses accuracy beyond the samples: its SNR is {', and '.join(weak)}"] * bool(weak)
