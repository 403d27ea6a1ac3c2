"""Hold an opened artifact to the lossy gate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport.build.core.fidelity import Meaning
from modelport.build.core.report import TaskMetric
from modelport.build.reference.outputs.statistics import StatisticsByOutput, statistics_in, statistics_of
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import EntryReference, Stretch
from modelport.build.verify.gates import Call, Comparison, Mismatch, answers, differing
from modelport.build.verify.metrics import relative_drop
from modelport.build.verify.tally import Fidelity, Shortfall
from modelport.build.verify.verdict import Verdict
from modelport.runtime.core.gate import GROSS_SNR_DB, Gate
from modelport.runtime.core.tensors import Case, Tensors, is_float, read_case, write_case
from modelport.runtime.core.tolerance import MAX_SNR_DB, Difference, compare_form, decibels, rms_error_and_size

_WORTH_A_WARNING_DB = 6.0  # Under the gate.
_GROSS_AGREEMENT = 0.9  # Below this, the integer outputs for a probe of large integers are grossly wrong.
_GROSS_CHECKS = 3
_LONGER = 1.15  # Times the longest sample.


@dataclass(frozen=True)
class LossyChecks:
    """Fidelity is judged on the `holdout` and on the `stretches`. The `probes` can show only gross faults.

    The `batches` are those of the probes that have the samples' sizes, and more rows.
    """

    holdout: tuple[Probe, ...]
    probes: tuple[Probe, ...]
    stretches: tuple[Stretch, ...]
    meanings: dict[str, Meaning]
    batches: tuple[Probe, ...] = ()


def lossy_checks(
    reference: EntryReference, checks: Sequence[Probe], sizes_of: Callable[[Probe], Mapping[str, int]]
) -> LossyChecks:
    """`checks` are the exact gate's."""
    shared, signature = reference.shared, reference.signature
    probes = [each for each in checks if each.kind in ("shape", "gap") or _is_only_padded(each)]
    samples = [each for each in checks if each.kind == "sample"]
    if not shared.holdout:  # The samples are made up.
        return LossyChecks((), (*samples, *probes), (), shared.meanings)
    holdout = shared.holdout
    if not reference.can_judge_lossy:  # They cannot show that it is sound, but any of them can show that it is not.
        held = {each.path.name for each in holdout}
        holdout += tuple(each for each in samples if each.path.name not in held)
    sampled = [signature.sizes_of(kept.shapes) for kept in reference.samples]
    longest = {axis: max(sizes[axis] for sizes in sampled) for axis in signature.axes if axis != "batch"}

    def is_longer(probe: Probe) -> bool:
        sizes = sizes_of(probe)
        return any(sizes[axis] >= _LONGER * most for axis, most in longest.items())

    def is_batch(probe: Probe) -> bool:
        sizes = sizes_of(probe)
        return any(all(sizes[axis] == each[axis] for axis in longest) for each in sampled)

    batches = tuple(probe for probe in probes if probe.kind == "shape" and probe.padding == "none" and is_batch(probe))
    longer = tuple(probe.path for probe in probes if longest and probe.kind == "shape" and is_longer(probe))
    padded = tuple(probe.path for probe in probes if probe.padding in ("left", "right"))
    has_mask = any(role.kind in ("mask", "length") for role in reference.prober.roles.values())
    more = Stretch("inputs longer than the samples", longer), Stretch("inputs with padding", padded * has_mask)
    stretches = shared.stretches + tuple(each for each in more if each.paths)
    return LossyChecks(holdout, tuple(probes), stretches, shared.meanings, batches)


def _is_only_padded(probe: Probe) -> bool:
    """Whether a probe is padded and at the samples' level. Other levels are the stretches' to judge."""
    is_level = probe.design is None or (probe.design.scale == 1 and not probe.design.silent)
    return probe.padding in ("left", "right") and is_level


def lossy_verdict(found: Comparison, metrics: Sequence[TaskMetric], gate: Gate, narrow: str | None) -> Verdict:
    """The first of the `metrics` is the one to report, and the one that `--max-drop` is about.

    `narrow` says which classes the samples lack, if the artifact's ranges were fixed by those samples.
    """
    reasons, doubt, metric = [each.text for each in found.shortfalls], None, next(iter(metrics), None)
    if gate.max_drop is not None and metric is not None:
        drop, allowed = relative_drop(metric), f"--max-drop allows {gate.max_drop:.1%}"
        reasons = [f"{metric.name} drops by {drop:.1%}; {allowed}"] * (not drop <= gate.max_drop)
        reasons += [
            each.text for each in found.shortfalls if each.overrides_metric or each.output not in metric.outputs
        ]
        if (metric.drop_at_most or 0) > gate.max_drop:
            doubt = (
                f"{metric.samples} held-out samples show only that {metric.name} drops by at most "
                f"{metric.drop_at_most:.1%}, and {allowed}. Add labelled samples"
            )
        metrics = [each for each in metrics[1:] if not set(each.outputs) <= set(metric.outputs)]
    reasons += filter(None, (_metric_shortfall(each, gate) for each in metrics))
    if reasons:
        return Verdict("rejected", reasons[0], found.fidelity, metric)
    if narrow:
        doubt = f"its ranges were fixed by the samples, and may be too narrow: {narrow}"
    return Verdict("unjudged" if doubt else "verified", doubt, found.fidelity, metric, cautions=found.cautions)


def _metric_shortfall(metric: TaskMetric, gate: Gate) -> str | None:
    """Accuracy and the like follow from decisions that are held already. What the user's own reads is not known."""
    if metric.is_agreement and metric.value < gate.min_agreement * metric.source:
        return f"it has {metric.value:.1%} {metric.name}; the gate asks for {gate.min_agreement:.1%}"
    if metric.is_own and not (drop := relative_drop(metric)) <= 1 - gate.min_agreement:
        return f"{metric.name} drops by {drop:.1%}; the gate allows {1 - gate.min_agreement:.1%}, or give --max-drop"
    return None


def reason_over_calls(shortfall: str | None, snr_db: float, gate: Gate, has_samples: bool) -> str | None:
    """For a check over many calls. Where the calls alone were not held to the SNR, only a gross fault counts."""
    if has_samples and gate.max_drop is None:
        return shortfall
    return f"over many calls, it is as much error as signal ({snr_db:.1f} dB SNR)" if snr_db < GROSS_SNR_DB else None


def gross_checks(checks: Sequence[Probe]) -> tuple[Probe, ...]:
    """The smallest few samples and shapes, and some with padding."""
    chosen: list[Probe] = []
    for kind in ("sample", "shape"):
        by_size = sorted((each for each in checks if each.kind == kind), key=lambda each: each.path.stat().st_size)
        padded = list(filter(_is_only_padded, by_size))
        chosen += [*by_size[:_GROSS_CHECKS], *padded[:2]]
    return tuple(dict.fromkeys(chosen))


def rough_snr_db(run: Call, probes: Sequence[Probe], gate: Gate) -> float:
    """The SNR against the values as they are, so it is the most that the gate could find."""
    fidelity = Fidelity(gate)
    for case in (read_case(probe.path) for probe in probes):
        fidelity.add(case, run(case.inputs))
    return fidelity.snr_db()


def find_gross_fault(run: Call, probes: Sequence[Probe], gate: Gate) -> str | None:
    for probe in probes:
        if not (snr_db := rough_snr_db(run, [probe], gate)) >= GROSS_SNR_DB:
            return f"at {probe.label}, it is as much error as signal ({snr_db:.1f} dB SNR)"
    return None


def gross_misses(run: Call, probes: Sequence[Probe], samples: Sequence[Probe], gate: Gate) -> tuple[Mismatch, ...]:
    """Each probe by itself. A large integer that loses its last bits gives a plausible answer, but another row's."""
    statistics, found = statistics_of([sample.path for sample in samples], gate), list[Mismatch]()
    for probe in probes:
        for _, case, outputs in answers(run, [probe], found):
            if wrong := _misshapen(probe, case, outputs):
                found += wrong
                continue
            is_large = probe.design is not None and probe.design.bits > 0
            fidelity = Fidelity(gate, statistics if is_large else None, with_decisions=False)
            fidelity.add(case, outputs)
            snr_db = min(fidelity.usual_snr_db().values(), default=MAX_SNR_DB) if is_large else fidelity.snr_db()
            agreement = min((each.agreement for each in fidelity.outputs() if each.agreement is not None), default=1.0)
            least_snr_db = gate.min_snr - _WORTH_A_WARNING_DB if is_large else GROSS_SNR_DB
            if not snr_db >= least_snr_db or (is_large and agreement < _GROSS_AGREEMENT):
                found.append(Mismatch(probe, f"it is wrong at {probe.label} ({snr_db:.1f} dB SNR)"))
    return tuple(found)


def _misshapen(probe: Probe, case: Case, outputs: Tensors) -> list[Mismatch]:
    found = {
        name: compare_form(expected, outputs[name]) if name in outputs else Difference("it is missing")
        for name, expected in case.outputs.items()
    }
    return [differing(probe, name, difference) for name, difference in found.items() if difference]


def check_calls(run: Call, probes: Sequence[Probe], gate: Gate) -> Comparison:
    """The lossy check for outputs of which nothing is known but the source's answers to these probes."""
    mismatches: list[Mismatch] = []
    fidelity = Fidelity(gate, statistics_of([probe.path for probe in probes], gate))
    for probe, case, outputs in answers(run, probes, mismatches):
        mismatches += _misshapen(probe, case, outputs)
        if mismatches:
            break
        fidelity.add(case, outputs, probe.label)
    return Comparison(tuple(mismatches), fidelity.outputs(), fidelity.shortfalls())


def check_lossy(run: Call, checks: LossyChecks, gate: Gate, keep: Path) -> Comparison:
    """Hold an artifact to the lossy gate. The hold-out's outputs are kept in the folder `keep`."""
    samples = checks.holdout or [probe for probe in checks.probes if probe.kind == "sample"]
    statistics = statistics_in([probe.path for probe in samples], checks.meanings)
    # How the answers to made-up inputs vary, and what follows from them, says nothing of real ones.
    judged = Fidelity(gate, statistics if checks.holdout else _only_state(statistics))
    plain = Fidelity(gate, _only_state(statistics))
    stretched = {stretch: Fidelity(gate, statistics, with_decisions=False) for stretch in checks.stretches}
    known = {probe.path for probe in checks.probes}
    beyond = {path: stretch for stretch in checks.stretches for path in stretch.paths if path not in known}
    more = [Probe(path, stretch.label, "value") for path, stretch in beyond.items()]
    mismatches: list[Mismatch] = []
    for probe, case, outputs in answers(run, [*checks.holdout, *checks.probes, *more], mismatches):
        mismatches += _misshapen(probe, case, outputs)
        if not mismatches and probe.path in known:
            mismatches += _gross_error(probe, case, outputs, judged)
        if mismatches:
            break
        if probe in samples:
            judged.add(case, outputs, probe.label)
        elif probe in checks.batches:
            judged.add_evidence(case, outputs)
        if probe in checks.holdout:
            write_case(keep / probe.path.name, Case({}, outputs))
            if probe == checks.holdout[-1] and gate.max_drop is None and judged.shortfalls():
                return Comparison((), judged.outputs(), judged.shortfalls())
        elif probe.path in known:
            plain.add(case, outputs)
        for stretch, fidelity in stretched.items():
            if probe.path in stretch.paths:
                fidelity.add(case, outputs)
    if not mismatches and checks.probes and plain.snr_db() < GROSS_SNR_DB:
        text = f"its outputs are as much error as signal on the probes ({plain.snr_db():.1f} dB SNR)"
        mismatches.append(Mismatch(checks.probes[0], text))
    shortfalls, cautions = _beyond_the_samples(stretched, gate)
    own = judged.shortfalls() if checks.holdout else judged.plain_shortfalls()
    return Comparison(tuple(mismatches), judged.outputs(), (*own, *shortfalls), tuple(cautions))


def _gross_error(probe: Probe, case: Case, outputs: Tensors, like: Fidelity) -> list[Mismatch]:
    """One wrong size would hide among the others. An error counts only if it is as large as the usual answer too."""
    found = []
    for name, expected in case.outputs.items() if probe.kind not in ("sample", "gap") else ():
        if is_float(expected) and name in like.floats:
            error, size = rms_error_and_size(expected, outputs[name])
            if (
                snr_db := decibels(max(size, like.floats[name].views[-1].noise.rms_value) ** 2, error**2)
            ) < GROSS_SNR_DB:
                text = f'output "{name}" is as much error as signal at {probe.label} ({snr_db:.1f} dB SNR)'
                found.append(Mismatch(probe, text, name))
    return found


def _only_state(statistics: StatisticsByOutput) -> StatisticsByOutput:
    return {name: stats for name, stats in statistics.items() if stats.meaning.is_state}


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
