"""A 64-bit ARM CPU: the distribution's ARM Python, with ONNX Runtime and the kernels, under QEMU."""

import functools
import os
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from modelport.backends.qemu.backend import ARM64
from modelport.backends.qemu.debian import fetch_packages
from modelport.backends.qemu.emulator import QEMU, emulated_cpu, not_set_up, open_emulated, put_qemu
from modelport.build.targets.environment import make_folder, read_record, run_program
from modelport.build.targets.platforms import folder_of
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.core.progress import Progress
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.onnx.kernels import LIBRARY, LIBRARY_VARIABLE, sources
from modelport.runtime.engines.runner import Artifact, Runner
from modelport.runtime.rpc.worker import Worker
from modelport.runtime.system.cpu import Cpu, this_cpu

_COMPILER = "aarch64-linux-gnu-g++"
_NO_COMPILER = "for ARM they need the package g++-aarch64-linux-gnu. Install it, and run: modelport env arm64"
_PYTHON = "bin/python"
_PACKAGES = ("python3", "libstdc++6", "libgomp1")
_FOR_A_WORKER = ("numpy", "psutil", "pydantic")
_WHEELS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")

# QEMU's "max" has more instructions, but version 7.2 computes one of SME's wrongly.
_LAUNCHER = f"""#!/bin/sh
here=$(dirname "$(dirname "$(readlink -f "$0")")")
unset MODELPORT_KERNELS
export PYTHONHOME="$here/root/usr" PYTHONPATH="$here/site" PYTHONNOUSERSITE=1 {LIBRARY_VARIABLE}="$here/{LIBRARY.name}"
exec "$here/{QEMU}" -L "$here/root" -cpu neoverse-n1 "$here/root/usr/bin/python3" "$@"
"""
# ONNX Runtime reads the features from this file, and crashes on an x86 machine's. QEMU shows it the one in the root.
_PROCESSOR = """processor\t: {number}
model name\t: Neoverse-N1 under QEMU
Features\t: fp asimd aes pmull sha1 sha2 crc32 cpuid atomics fphp asimdhp asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd0c
CPU revision\t: 0

"""


def is_this_machine() -> bool:
    return this_cpu().architecture in ("aarch64", "arm64")


def set_up(folder: Path, progress: Progress) -> Path:
    if not shutil.which("apt-get"):
        raise InputError(
            "arm64 takes its Python from Debian's packages, and this system has no apt-get. "
            "Run modelport in a Debian container, or on an ARM machine."
        )
    record = dict(_wanted())
    if not shutil.which(_COMPILER):
        progress(f"Leaving out the kernels: {_NO_COMPILER}")
        record["kernels"] = None
    return make_folder(folder, record, QEMU, lambda staged, _: _fill(staged, record, progress))


@functools.cache
def _wanted() -> dict[str, Any]:
    """The runtime is the version that tunes the artifacts here."""
    code = sorted(path for path in sources().rglob("*") if path.suffix in (".h", ".cpp"))
    return {
        "platform": ARM64.name,
        "onnxruntime": metadata.version(metadata.packages_distributions()["onnxruntime"][0]),
        "kernels": digest([path.read_text("utf-8") for path in code]),
        "processors": os.cpu_count() or 1,
    }


def _fill(folder: Path, record: dict[str, Any], progress: Progress) -> None:
    put_qemu(ARM64, folder)
    progress("Downloading Python for ARM")
    fetch_packages(_PACKAGES, root := folder / "root", "arm64")
    if not (root / "lib").exists():  # Newer releases keep the loader under /usr alone.
        (root / "lib").symlink_to("usr/lib")
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(_PROCESSOR.format(number=n) for n in range(record["processors"])))
    (folder / _PYTHON).write_text(_LAUNCHER)
    (folder / _PYTHON).chmod(0o755)
    progress("Installing ONNX Runtime for ARM")
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    flags = ["--target", str(folder / "site"), "--python-version", version, "--only-binary", ":all:"]
    flags += [f"--platform={tag}" for tag in _WHEELS]
    wanted = f"onnxruntime=={record['onnxruntime']}", *_FOR_A_WORKER
    run_program("pip", sys.executable, "-m", "pip", "install", "--quiet", *flags, *wanted)
    if record["kernels"]:
        progress("Compiling the kernels for ARM")
        try:
            runpy.run_path(str(sources() / "build.py"))["build_library"](folder / LIBRARY.name, compiler=[_COMPILER])
        except subprocess.CalledProcessError:
            raise StepError(f"{_COMPILER} cannot compile the kernels, so no environment was made.") from None
    progress("Checking that it works")
    run_program("The check of its imports", folder / _PYTHON, "-c", f"import onnxruntime, {', '.join(_FOR_A_WORKER)}")


def find() -> Cpu:
    folder = folder_of(ARM64.name)
    if not (record := read_record(folder)) or not (folder / _PYTHON).exists() or not (folder / QEMU).exists():
        raise not_set_up(ARM64)
    if record | {"kernels": None} != _wanted() | {"kernels": None}:
        raise InputError(f"{folder} was set up for another ONNX Runtime or machine. Run again: modelport env arm64")
    return emulated_cpu(ARM64, folder / QEMU)


def why_no_kernels() -> str | None:
    compiled = read_record(folder_of(ARM64.name)).get("kernels")
    if compiled is None:
        return f"modelport's kernels cannot be verified, since {_NO_COMPILER}"
    return None if compiled == _wanted()["kernels"] else "the kernels for ARM are out of date. Run: modelport env arm64"


def open_runner(artifact: Artifact, entry: str, signature: Signature, threads: int) -> Runner:
    worker = Worker(ARM64.name, python=str(folder_of(ARM64.name) / _PYTHON))
    return open_emulated(worker, artifact, entry, signature, threads)
