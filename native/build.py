"""Compile the kernels. Installing modelport runs this; `python native/build.py` does it again after an edit."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = HERE.parent / "src" / "modelport" / "runtime" / "engines" / "onnx" / "libmodelport_kernels.so"

# Nothing like -ffast-math: the kernels rely on NaN, on infinity and on the order of their additions.
FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", "-pthread")
WARNINGS = ("-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Wno-sign-conversion")

# GCC interleaves independent chains of arithmetic only when it is told to. Clang always does, and has no such flags.
_SCHEDULING = "-fschedule-insns -fsched-pressure"

_AVX2 = "-DWITH_AVX2 -mavx2 -mfma -mf16c"
_AVX512 = "-DWITH_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"
PATHS = {
    "avx512-bf16": f"{_AVX512} -DWITH_VNNI -mavx512vnni -DWITH_BF16 -mavx512bf16",
    "avx512-vnni": f"{_AVX512} -DWITH_VNNI -mavx512vnni",
    "avx512": _AVX512,
    "avx-vnni": f"{_AVX2} -DWITH_VNNI -mavxvnni",
    "avx2": _AVX2,
    "neon-i8mm": "-DWITH_NEON_DOT -DWITH_I8MM -march=armv8.2-a+dotprod+i8mm",
    "neon-dot": "-DWITH_NEON_DOT -march=armv8.2-a+dotprod",
    "portable": "",
}


# The newest instruction of each path. An assembler may be older than its compiler, and lack it.
_NEWEST = {
    "avx512-bf16": "vdpbf16ps %zmm0, %zmm0, %zmm0",
    "avx512-vnni": "vpdpbusd %zmm0, %zmm0, %zmm0",
    "avx512": "vpmaddubsw %zmm0, %zmm0, %zmm0",
    "avx-vnni": "{vex} vpdpbusd %ymm0, %ymm0, %ymm0",
    "avx2": "vpmaddubsw %ymm0, %ymm0, %ymm0",
    "neon-i8mm": "smmla v0.4s, v0.16b, v0.16b",
    "neon-dot": "sdot v0.4s, v0.16b, v0.16b",
}
# ONNX Runtime unloads a library with its session, but threads still hold the working memory of this one. macOS never
# unloads a library that has such memory, and its linker has to be told that a weak path may be missing.
LINKING = {"darwin": ("-Wl,-undefined,dynamic_lookup",), "linux": ("-Wl,-z,nodelete",)}
OBJECTS_VARIABLE = "MODELPORT_OBJECTS"  # A folder in which object files are kept, so that each is compiled once.


def default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def known_paths(compiler: Sequence[str]) -> dict[str, str]:
    """Those that the compiler and its assembler take, which leaves out other architectures and what is too new."""

    def takes(flags: str, instruction: str = "") -> bool:
        command = [*compiler, *flags.split(), "-Werror", "-c", "-x", "c++", "-", "-o", os.devnull]
        code = f'void probe() {{ asm("{instruction}"); }}'
        return subprocess.run(command, input=code, text=True, capture_output=True).returncode == 0

    more = _SCHEDULING if takes(_SCHEDULING) else ""
    usable = {name: flags for name, flags in PATHS.items() if not flags or takes(flags, _NEWEST[name])}
    return {name: f"{flags} {more}" if flags else "" for name, flags in usable.items()}


def compile_all(
    compiler: Sequence[str], paths: Mapping[str, str], sources: Sequence[Path], flags: Sequence[str], folder: Path
) -> list[Path]:
    """An object file for each path and each source. Raises CalledProcessError."""
    units = {source.stem: (source, []) for source in sources}
    for name, own in paths.items():
        symbol = f"{name.replace('-', '_')}_path"
        units = {symbol: (HERE / "vector" / "one_path.cpp", [f"-DPATH_SYMBOL={symbol}", *own.split()])} | units
    version = subprocess.run([*compiler, "--version"], capture_output=True).stdout
    headers = b"".join(path.read_bytes() for path in sorted(HERE.rglob("*.h")))

    def compile_one(name: str) -> Path:
        (source, own), target = units[name], folder / f"{name}.o"
        command = [*compiler, *FLAGS, *WARNINGS, *map(str, flags), *own]
        named = (part for part in command if part != "-Werror")  # It changes no object.
        inputs = [Path(part).read_bytes() if part.endswith(".h") else part.encode() for part in named]
        key = hashlib.sha256(b"\0".join([version, headers, source.read_bytes(), *inputs])).hexdigest()
        kept = Path(store, f"{key}.o") if (store := os.environ.get(OBJECTS_VARIABLE)) else None
        if kept and kept.exists():
            return Path(shutil.copyfile(kept, target))
        done = subprocess.run([*command, "-c", source, "-o", target], stderr=subprocess.PIPE, text=True)
        sys.stderr.write(done.stderr)
        done.check_returncode()
        if kept and not done.stderr:  # One with warnings is compiled again, so that they are never lost.
            kept.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copyfile(target, kept.with_suffix(f".{os.getpid()}"))).replace(kept)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, units))


def build_library(target: Path = LIBRARY, flags: Sequence[str] = (), compiler: Sequence[str] = ()) -> None:
    """Raises OSError without a compiler, and CalledProcessError if it fails."""
    compiler = compiler or default_compiler()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".build-") as folder:
        objects = compile_all(compiler, known_paths(compiler), sorted(HERE.glob("*.cpp")), flags, Path(folder))
        linked, own = Path(folder) / target.name, LINKING.get(sys.platform, ())
        subprocess.run([*compiler, "-shared", "-pthread", *own, *objects, "-o", linked], check=True)
        linked.replace(target)  # A running process may have the old one mapped.


if __name__ == "__main__":
    build_library(flags=["-Werror"])
