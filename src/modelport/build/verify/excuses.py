"""Ask the source whether it is itself unstable where an artifact missed the exact gate."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from modelport.build.reference.probes import Probe
from modelport.build.verify.gates import Mismatch, differences, differing
from modelport.build.verify.stability import within_own_tolerance
from modelport.runtime.core.channels import Scales
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Tensors, read_case

# Writes the source's noise on a probe to the path, as a Case's outputs. The flag asks for a thorough measurement.
Measure: TypeAlias = Callable[[Probe, bool, Path], None]


class Excuses:
    """The source's measured instability, which serves every artifact."""

    def __init__(self, gate: Gate, usual: Scales, measure: Measure, folder: Path) -> None:
        self._gate, self._usual, self._measure, self._folder = gate, usual, measure, folder
        self._files: dict[Path, Path] = {}
        self._thorough: set[Path] = set()

    @property
    def measured(self) -> tuple[tuple[Path, Path], ...]:
        """The path of each probe whose noise is known, with the Case file that has it."""
        return tuple(self._files.items())

    def unexplained(self, mismatches: Sequence[Mismatch]) -> list[Mismatch]:
        """Of the mismatches of one answer, what is left once the source's instability is allowed for."""
        probe, answer = mismatches[0].probe, mismatches[0].answer
        if answer is None:
            return list(mismatches)
        expected, got = read_case(probe.path).outputs, read_case(answer).outputs
        for thorough in (False, True):
            left = dict(differences(expected, got, self._gate, self._usual, self.noise(probe, thorough)))
            if not left:
                return []
        return [differing(probe, name, each, answer) for name, each in left.items()]

    def noise(self, probe: Probe, thorough: bool) -> Tensors:
        if probe.path not in (self._thorough if thorough else self._files):
            path = Path(tempfile.mkdtemp(dir=self._folder)) / "noise.npz"
            self._measure(probe, thorough, path)
            self._files[probe.path] = path
            self._thorough |= {probe.path} if thorough else set()
        noise = read_case(self._files[probe.path]).outputs
        return within_own_tolerance(noise) if self._gate.has_own_tolerance else noise


def by_answer(mismatches: Iterable[Mismatch]) -> list[list[Mismatch]]:
    """Mismatches grouped by call. Faults of form come first, since they are the likeliest to be real."""
    groups: dict[tuple[Probe, Path | None], list[Mismatch]] = {}
    for each in sorted(mismatches, key=lambda each: each.error is not None):
        groups.setdefault((each.probe, each.answer), []).append(each)
    return list(groups.values())


def describe_excused(excused: Sequence[Mismatch], redrawn: int) -> str:
    worst = max(excused, key=lambda each: (each.probe.kind == "sample", each.error is None, each.error))
    count = len({each.probe for each in excused})
    others = f" {redrawn} other input(s) were drawn in place of those that decide nothing." if redrawn else ""
    return (
        f"The source's own rounding noise, or the order of its ties, sets the limit on {count} input(s), "
        f'such as for "{worst.output}" at {worst.probe.label}.{others}'
    )
