"""Hold an opened artifact to the exact gate or the lossy gate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelport.core.errors import first_line
from modelport.core.fidelity import Fidelity, OutputFidelity
from modelport.core.gate import Gate
from modelport.core.progress import tell
from modelport.core.runtime import Runner
from modelport.core.signature import Signature
from modelport.core.tensors import Case, Tensors, read_case, write_case
from modelport.core.tolerance import Noise, compare_exactly, compare_form, largest_value
from modelport.reference.probes import Probe

GROSS_SNR_DB = 3.0  # Below this the error is as large as the answer: a fault, not rounding.
_MAX_MISMATCHES = 200
# Two float32 programs each err by about the noise, in different ways, and its measure is the largest of few draws.
_NOISE_FACTOR = 4.0
_MAX_NOISE_SHARE = 0.02
_HAIR = 3.0  # Times the allowed error.


@dataclass(frozen=True)
class Mismatch:
    """`error`, `allowed` and `scale` are set where only the values of `output` differ. If `raised`, it did not run."""

    probe: Probe
    text: str
    output: str = ""
    error: float | None = None
    scale: float = 0.0
    raised: bool = False
    allowed: float = 0.0

    @property
    def is_by_a_hair(self) -> bool:
        return self.error is not None and self.error < _HAIR * self.allowed


@dataclass(frozen=True)
class Comparison:
    """`mismatches` are against the exact gate, or gross faults; `shortfall` is against the lossy gate."""

    mismatches: tuple[Mismatch, ...] = ()
    fidelity: tuple[OutputFidelity, ...] = ()
    shortfall: str | None = None


def is_noise(mismatch: Mismatch, noise: Noise) -> bool:
    """Whether the source is itself no surer of this answer. On a real sample, that may excuse only a small error."""
    if mismatch.error is None:
        return False
    if mismatch.probe.kind != "sample" and mismatch.output in noise.tied:
        return True
    small = mismatch.probe.kind != "sample" or mismatch.error <= _MAX_NOISE_SHARE * mismatch.scale
    return small and mismatch.error <= _NOISE_FACTOR * noise.errors.get(mismatch.output, 0.0)


def noise_to_excuse(mismatches: Iterable[Mismatch]) -> dict[str, float]:
    """For each output that misses by a hair, the least noise that would explain it."""
    return {each.output: each.error / _NOISE_FACTOR for each in mismatches if each.error and each.is_by_a_hair}


def call(runner: Runner, signature: Signature, inputs: Tensors) -> Tensors:
    results = runner(inputs)
    if len(results) != len(signature.outputs):
        raise ValueError(f"it gave {len(results)} outputs, and the source gives {len(signature.outputs)}")
    return dict(zip(signature.output_names, map(np.asarray, results), strict=True))


def _answers(
    runner: Runner, signature: Signature, probes: Sequence[Probe], failures: list[Mismatch]
) -> Iterator[tuple[Probe, Case, Tensors]]:
    """Stops once `failures` holds one that rounding noise cannot explain."""
    for number, probe in enumerate(probes, 1):
        if len(failures) > _MAX_MISMATCHES or any(failure.error is None for failure in failures):
            return
        tell(f"check {number} of {len(probes)}")
        case = read_case(probe.path)
        try:
            outputs = call(runner, signature, case.inputs)
        except Exception as error:
            failures.append(Mismatch(probe, f"it raises at {probe.label}: {first_line(error, 200)}", raised=True))
            return
        yield probe, case, outputs


def check_exact(
    runner: Runner, signature: Signature, probes: Sequence[Probe], gate: Gate, usual: dict[str, float]
) -> Comparison:
    """The first probes are run again at the end, since an artifact can keep state too."""
    mismatches: list[Mismatch] = []
    fidelity = Fidelity(gate)
    for probe, case, outputs in _answers(runner, signature, [*probes, *probes[:2]], mismatches):
        before = len(mismatches)
        for name, expected in case.outputs.items():
            if difference := compare_exactly(expected, outputs[name], gate, usual.get(name, 0.0)):
                text = f'output "{name}" is wrong at {probe.label} ({difference.text})'
                mismatches.append(
                    Mismatch(probe, text, name, difference.error, largest_value(expected), allowed=difference.allowed)
                )
        if probe.kind == "sample" and all(each.error is not None for each in mismatches[before:]):
            fidelity.add(case, outputs)
    if len(mismatches) > _MAX_MISMATCHES:  # Not every probe ran, so no excuse for these would be enough.
        mismatches = [Mismatch(mismatches[0].probe, mismatches[0].text)]
    return Comparison(tuple(mismatches), fidelity.outputs())


def check_lossy(
    runner: Runner, signature: Signature, holdout: Sequence[Probe], probes: Sequence[Probe], gate: Gate, keep: Path
) -> Comparison:
    """Judge fidelity on `holdout`, whose outputs are kept in the folder `keep`; look for gross faults on `probes`."""
    mismatches: list[Mismatch] = []
    judged, others = Fidelity(gate), Fidelity(gate)
    for probe, case, outputs in _answers(runner, signature, [*holdout, *probes], mismatches):
        for name, expected in case.outputs.items():
            if difference := compare_form(expected, outputs[name]):
                mismatches.append(Mismatch(probe, f'output "{name}" is wrong at {probe.label} ({difference.text})'))
        if mismatches:
            break
        if probe in holdout:
            judged.add(case, outputs)
            write_case(keep / probe.path.name, Case({}, outputs))
        else:
            others.add(case, outputs)
    if not mismatches and probes and others.snr_db() < GROSS_SNR_DB:
        text = f"its outputs are as much error as signal on the probes ({others.snr_db():.1f} dB SNR)"
        mismatches.append(Mismatch(probes[0], text))
    return Comparison(tuple(mismatches), (judged if holdout else others).outputs(), judged.shortfall())
