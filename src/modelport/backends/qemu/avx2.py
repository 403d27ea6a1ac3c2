"""An x86 CPU with AVX2 and nothing newer: this machine's own Python and runtimes, under QEMU."""

from pathlib import Path

from modelport.backends.qemu.backend import AVX2
from modelport.backends.qemu.emulator import QEMU, emulated_cpu, installed_qemu, not_set_up, open_emulated, put_qemu
from modelport.build.targets.environment import make_folder
from modelport.build.targets.platforms import folder_of
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.progress import Progress
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.runner import Artifact, Runner
from modelport.runtime.rpc.worker import Worker
from modelport.runtime.system.cpu import Cpu, this_cpu

# Without the features that QEMU would warn of lacking. None of them computes anything.
_HASWELL = "Haswell,-pcid,-x2apic,-tsc-deadline,-hle,-invpcid,-rtm"


def is_this_machine() -> bool:
    return (this_cpu().architecture, this_cpu().features) == (AVX2.cpu.architecture, AVX2.cpu.features)


def set_up(folder: Path, progress: Progress) -> Path:
    _require_x86()
    progress("Setting up QEMU")
    return make_folder(folder, {"platform": AVX2.name}, QEMU, lambda staged, _: put_qemu(AVX2, staged))


def find() -> Cpu:
    return emulated_cpu(AVX2, _qemu())


def why_no_kernels() -> None:
    """This machine's library has every path for x86."""


def open_runner(artifact: Artifact, entry: str, signature: Signature, threads: int) -> Runner:
    worker = Worker(AVX2.name, emulator=[str(_qemu()), "-cpu", _HASWELL])
    return open_emulated(worker, artifact, entry, signature, threads)


def _qemu() -> Path:
    _require_x86()
    own = folder_of(AVX2.name) / QEMU
    if found := own if own.exists() else installed_qemu(AVX2):
        return found
    raise not_set_up(AVX2)


def _require_x86() -> None:
    if this_cpu().architecture != AVX2.cpu.architecture:
        raise InputError(f"{AVX2.name} runs this machine's own libraries, which are not for x86. Use an x86 machine.")
