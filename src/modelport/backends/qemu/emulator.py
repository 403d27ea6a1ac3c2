"""Find or fetch QEMU's user-mode emulator, and open an artifact in a worker that runs under it."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

from modelport.backends.qemu.debian import fetch_packages
from modelport.build.core.table import Platform
from modelport.build.targets.platforms import folder_of
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.runner import Artifact, Runner
from modelport.runtime.rpc.remote import Remote, open_there
from modelport.runtime.rpc.worker import Worker
from modelport.runtime.system.cpu import Cpu

QEMU = "bin/qemu"  # In a platform's folder.
_LEAST_VERSION = (7, 2)  # Older ones have no AVX, and the runtimes would take other kernels in silence.


def installed_qemu(platform: Platform) -> Path | None:
    name = f"qemu-{platform.cpu.architecture}"
    found = shutil.which(f"{name}-static") or shutil.which(name)
    return Path(found) if found else None


def put_qemu(platform: Platform, folder: Path) -> None:
    """A link to the installed one, or else a copy of the distribution's, which takes no root."""
    (folder / QEMU).parent.mkdir(parents=True, exist_ok=True)
    if installed := installed_qemu(platform):
        (folder / QEMU).symlink_to(installed)
    elif shutil.which("apt-get"):
        fetch_packages(["qemu-user-static"], unpacked := folder / "unpacked")
        program = next(unpacked.rglob(f"qemu-{platform.cpu.architecture}-static"))
        shutil.copy(program, folder / QEMU)
        shutil.rmtree(unpacked)
    else:
        raise InputError(f"{platform.name} needs QEMU's user-mode emulator. Install the package qemu-user-static.")
    emulated_cpu(platform, folder / QEMU)


def not_set_up(platform: Platform) -> InputError:
    return InputError(
        f"--target {platform.name} is verified under QEMU, which is not set up in {folder_of(platform.name)}. "
        f"Run: modelport env {platform.name}"
    )


def emulated_cpu(platform: Platform, qemu: Path) -> Cpu:
    told = subprocess.run([qemu, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"version (\d+)\.(\d+)", told)
    if not found or tuple(map(int, found.groups())) < _LEAST_VERSION:
        raise InputError(f"{qemu} is not QEMU {'.'.join(map(str, _LEAST_VERSION))} or later. Install a newer one.")
    return dataclasses.replace(platform.cpu, name=f"{platform.cpu.name} under QEMU {found[1]}.{found[2]}")


def open_emulated(worker: Worker, artifact: Artifact, entry: str, signature: Signature, threads: int) -> Runner:
    try:
        keeps_kv_cache = worker.call(open_there, artifact, entry, signature, threads)
    except StepError as error:
        worker.close()
        raise StepError(f"it does not load: {error}") from None
    return Remote(worker).runner(entry, keeps_kv_cache)
