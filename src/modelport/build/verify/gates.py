"""Run an opened artifact on its checks, and hold it to the exact gate."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport.build.core.fidelity import OutputFidelity
from modelport.build.reference.outputs.statistics import statistics_of
from modelport.build.reference.probes import Probe
from modelport.build.verify.tally import Fidelity, Shortfall
from modelport.runtime.core.channels import Scales
from modelport.runtime.core.draws import seeded
from modelport.runtime.core.errors import first_line
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.progress import tell
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Case, Tensors, read_case, write_case
from modelport.runtime.core.tolerance import Difference, compare_exactly, first_difference
from modelport.runtime.engines.runner import Runner, call_by_name

_MOST_MISSED = 12  # Checks, before someone has to look whether the rest are worth running.
_MOST_PAIRS = 100  # A draw among few choices often comes out the same twice.
_HAIR = 3.0  # Times the allowed error.
_SMALL = 20.0


@dataclass(frozen=True)
class Mismatch:
    """`error` and `allowed` are set where only the values of `output` differ, and `share` of them do.

    If `raised`, it did not run. `answer` is a Case file with what the artifact gave.
    """

    probe: Probe
    text: str
    output: str = ""
    error: float | None = None
    raised: bool = False
    allowed: float = 0.0
    share: float = 1.0
    answer: Path | None = None

    @property
    def is_by_a_hair(self) -> bool:
        return self.error is not None and self.error < _HAIR * self.allowed

    @property
    def is_small(self) -> bool:
        """Whether the error is too small for another answer to hide in: at most 2% of the value."""
        return self.error is not None and self.error < _SMALL * self.allowed


@dataclass(frozen=True)
class Comparison:
    """`mismatches` are against the exact gate, or gross faults; `shortfalls` are against the lossy gate.

    `cautions` are what the user should know of an artifact that passes. It stopped before the checks in `rest`.
    """

    mismatches: tuple[Mismatch, ...] = ()
    fidelity: tuple[OutputFidelity, ...] = ()
    shortfalls: tuple[Shortfall, ...] = ()
    cautions: tuple[str, ...] = ()
    rest: tuple[Probe, ...] = ()


Call = Callable[[Tensors], Tensors]


def raising(probe: Probe, error: Exception) -> Mismatch:
    return Mismatch(probe, f"it raises at {probe.label}: {first_line(error, 200)}", raised=True)


def differing(probe: Probe, output: str, difference: Difference, answer: Path | None = None) -> Mismatch:
    text = f'output "{output}" is wrong at {probe.label} ({difference.text})'
    return Mismatch(probe, text, output, difference.error, False, difference.allowed, difference.share, answer)


def answers(run: Call, probes: Sequence[Probe], failures: list[Mismatch]) -> Iterator[tuple[Probe, Case, Tensors]]:
    """Each probe with the artifact's outputs. Stops where the artifact raises, and adds that to `failures`."""
    for number, probe in enumerate(probes, 1):
        tell(f"check {number} of {len(probes)}")
        case = read_case(probe.path)
        try:
            outputs = run(case.inputs)
        except Exception as error:
            failures.append(raising(probe, error))
            return
        yield probe, case, outputs


def differences(
    expected: Tensors, got: Tensors, gate: Gate, usual: Scales, noise: Tensors
) -> Iterator[tuple[str, Difference]]:
    for name, array in expected.items():
        if name not in got:
            yield name, Difference("it is missing")
        elif difference := compare_exactly(array, got[name], gate, usual.get(name, ()), noise.get(name)):
            yield name, difference


def check_exact(
    run: Call,
    probes: Sequence[Probe],
    gate: Gate,
    usual: Scales,
    noise: Mapping[Path, Tensors] = {},
    keep: Path | None = None,
) -> Comparison:
    """`noise` is the source's, where it has been measured. Answers that miss are kept in the folder `keep`."""
    mismatches: list[Mismatch] = []
    fidelity = Fidelity(gate, statistics_of(list({each.path: 0 for each in probes if each.kind == "sample"}), gate))
    done, seen = 0, set[Probe]()
    for probe, case, outputs in answers(run, probes, mismatches):
        done += 1
        missed = dict(differences(case.outputs, outputs, gate, usual, noise.get(probe.path, {})))
        answer = _kept(outputs, keep) if missed and keep else None
        mismatches += [differing(probe, name, difference, answer) for name, difference in missed.items()]
        if probe.kind == "sample" and probe not in seen and all(each.error is not None for each in missed.values()):
            fidelity.add(case, outputs, probe.label)
        seen.add(probe)
        if len({each.probe for each in mismatches}) >= _MOST_MISSED:
            break
    done += any(each.raised for each in mismatches)
    return Comparison(tuple(mismatches), fidelity.outputs(), rest=tuple(probes[done:]))


def _kept(outputs: Tensors, folder: Path) -> Path:
    path = Path(tempfile.mkdtemp(dir=folder)) / "answer.npz"
    write_case(path, Case({}, outputs))
    return path


def repeats_draws(runner: Runner, signature: Signature, probes: Sequence[Probe]) -> bool:
    """Whether its own noise is the same each time, on an input where other noise gives other answers."""

    def varies(inputs: Tensors, seeds: Iterable[int]) -> bool:
        first, *others = (call_by_name(runner, signature, inputs | seeded(seed)) for seed in seeds)
        return any(first_difference(first, other, Gate()) for other in others)

    calls = (read_case(probe.path).inputs for probe in probes)
    telling = next((inputs for inputs in calls if varies(inputs, (1, 2))), None)
    return telling is not None and not any(varies(telling, (0, 0)) for _ in range(_MOST_PAIRS))
