"""The source worker's tasks for running a whole model with artifacts as its parts."""

from dataclasses import dataclass
from pathlib import Path

from modelport.build.reference.initial_state import is_placeholder
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import EntryReference, Reference
from modelport.build.targets.platforms import open_runner_on
from modelport.build.verify import gates, lossy
from modelport.build.verify.gates import Comparison
from modelport.build.verify.stability import measure_noise
from modelport.build.workers.source_tasks import source_of
from modelport.runtime.core.channels import read_scales
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.state import fit_state
from modelport.runtime.core.tensors import Case, Tensors, read_case, write_case
from modelport.runtime.engines.runner import Artifact, call_by_name


@dataclass(frozen=True)
class Chain:
    """The artifact that takes the place of the parts, here or in the emulator of a `platform`."""

    reference: Reference
    artifact: Artifact
    platform: str | None
    threads: int


def check_exact_chain(folder: Path, chain: Chain, probes: tuple[Probe, ...], gate: Gate, scales: Path) -> Comparison:
    return gates.check_exact(_whole(folder, chain), probes, gate, read_scales(scales), keep=folder)


def check_lossy_chain(folder: Path, chain: Chain, gate: Gate) -> Comparison:
    return lossy.check_calls(_whole(folder, chain), chain.reference.chain, gate)


def _whole(folder: Path, chain: Chain) -> gates.Call:
    whole, reference = source_of(folder).whole, chain.reference
    assert whole is not None
    parts = {each.name: _as_part(chain, each) for each in reference.entries if each.name in reference.chained}
    return lambda inputs: whole.run_with(inputs, parts)


def _as_part(chain: Chain, part: EntryReference) -> gates.Call:
    signature = part.signature
    runner = open_runner_on(chain.platform, chain.artifact, part.name, signature, chain.threads)
    initial = read_case(part.streams.initial).inputs if part.streams else {}

    def call(given: Tensors) -> Tensors:
        inputs = {n: array for n, array in given.items() if n not in initial or not is_placeholder(array, initial[n])}
        return call_by_name(runner, signature, fit_state(initial, signature, inputs) | inputs)

    return call


def chain_noise(folder: Path, scales: Path, probe: Probe, thorough: bool, target: Path) -> None:
    whole = source_of(folder).whole
    assert whole is not None
    write_case(target, Case({}, measure_noise(whole.entry, read_case(probe.path), read_scales(scales), True, thorough)))
