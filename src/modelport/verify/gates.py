"""Run an opened artifact on its checks, and hold it to the exact gate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelport.core.draws import seeded
from modelport.core.errors import first_line
from modelport.core.fidelity import OutputFidelity
from modelport.core.gate import Gate
from modelport.core.progress import tell
from modelport.core.runtime import Runner
from modelport.core.signature import Signature
from modelport.core.tensors import Case, Tensors, read_case
from modelport.core.tolerance import NOISE_FACTOR, Noise, compare_exactly, first_difference, largest_value
from modelport.fidelity.tally import Fidelity, Shortfall
from modelport.fidelity.yardstick import yardsticks_of
from modelport.reference.probes import Probe

_MAX_MISMATCHES = 200
_MAX_NOISE_SHARE = 0.02
_MOST_PAIRS = 100  # A draw among few choices often comes out the same twice.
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
    """`mismatches` are against the exact gate, or gross faults; `shortfalls` are against the lossy gate.

    `cautions` are what the user should know of an artifact that passes.
    """

    mismatches: tuple[Mismatch, ...] = ()
    fidelity: tuple[OutputFidelity, ...] = ()
    shortfalls: tuple[Shortfall, ...] = ()
    cautions: tuple[str, ...] = ()


def is_noise(mismatch: Mismatch, noise: Noise) -> bool:
    """Whether the source is itself no surer of this answer. On a real sample, that may excuse only a small error."""
    if mismatch.error is None:
        return False
    if mismatch.probe.kind != "sample" and mismatch.output in noise.tied:
        return True
    small = mismatch.probe.kind != "sample" or mismatch.error <= _MAX_NOISE_SHARE * mismatch.scale
    return small and mismatch.error <= NOISE_FACTOR * noise.errors.get(mismatch.output, 0.0)


def noise_to_excuse(mismatches: Iterable[Mismatch]) -> dict[str, float]:
    """For each output that misses by a hair, the least noise that would explain it."""
    return {each.output: each.error / NOISE_FACTOR for each in mismatches if each.error and each.is_by_a_hair}


def call(runner: Runner, signature: Signature, inputs: Tensors) -> Tensors:
    results = runner(inputs)
    if len(results) != len(signature.outputs):
        raise ValueError(f"it gave {len(results)} outputs, and the source gives {len(signature.outputs)}")
    return dict(zip(signature.output_names, map(np.asarray, results), strict=True))


def answers(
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
    samples = [probe.path for probe in probes if probe.kind == "sample"]
    fidelity = Fidelity(gate, yardsticks_of(samples, gate))
    for probe, case, outputs in answers(runner, signature, [*probes, *probes[:2]], mismatches):
        mismatches += (missed := list(_mismatches(probe, case, outputs, gate, usual)))
        if probe.kind == "sample" and all(each.error is not None for each in missed):
            fidelity.add(case, outputs, probe.label)
    if len(mismatches) > _MAX_MISMATCHES:  # Not every probe ran, so no excuse for these would be enough.
        mismatches = [Mismatch(mismatches[0].probe, mismatches[0].text)]
    return Comparison(tuple(mismatches), fidelity.outputs())


def check_each(
    runner: Runner, signature: Signature, probes: Sequence[Probe], gate: Gate, usual: dict[str, float]
) -> tuple[Mismatch, ...]:
    """It goes on after a miss, to show which inputs miss and which do not."""
    found: list[Mismatch] = []
    for probe in probes:
        raised: list[Mismatch] = []
        for _, case, outputs in answers(runner, signature, [probe], raised):
            found += _mismatches(probe, case, outputs, gate, usual)
        found += raised
    return tuple(found)


def _mismatches(probe: Probe, case: Case, outputs: Tensors, gate: Gate, usual: dict[str, float]) -> Iterator[Mismatch]:
    for name, expected in case.outputs.items():
        if difference := compare_exactly(expected, outputs[name], gate, usual.get(name, 0.0)):
            text = f'output "{name}" is wrong at {probe.label} ({difference.text})'
            yield Mismatch(probe, text, name, difference.error, largest_value(expected), allowed=difference.allowed)


def repeats_draws(runner: Runner, signature: Signature, probes: Sequence[Probe]) -> bool:
    """Whether its own noise is the same each time, on an input where other noise gives other answers."""

    def varies(inputs: Tensors, seeds: Iterable[int]) -> bool:
        first, *others = (call(runner, signature, inputs | seeded(seed)) for seed in seeds)
        return any(first_difference(first, other, Gate()) for other in others)

    calls = (read_case(probe.path).inputs for probe in probes)
    telling = next((inputs for inputs in calls if varies(inputs, (1, 2))), None)
    return telling is not None and not any(varies(telling, (0, 0)) for _ in range(_MOST_PAIRS))
