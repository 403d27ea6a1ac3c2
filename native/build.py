"""Compile the kernels. Installing modelport runs this; `python native/build.py` does it again after an edit."""

from __future__ import annotations

import os
import shlex
import subprocess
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
    "neon-dot": "-DWITH_NEON_DOT -march=armv8.2-a+dotprod",
    "portable": "",
}


def default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def known_paths(compiler: Sequence[str]) -> dict[str, str]:
    """Those whose flags the compiler takes, which leaves out other architectures and what it is too old for."""

    def takes(flags: str) -> bool:
        command = [*compiler, *flags.split(), "-Werror", "-fsyntax-only", "-x", "c++", os.devnull]
        return subprocess.run(command, capture_output=True).returncode == 0

    more = _SCHEDULING if takes(_SCHEDULING) else ""
    return {name: f"{flags} {more}" if flags else "" for name, flags in PATHS.items() if not flags or takes(flags)}


def compile_all(
    compiler: Sequence[str], paths: Mapping[str, str], sources: Sequence[Path], flags: Sequence[str], folder: Path
) -> list[Path]:
    """An object file for each path and each source. Raises CalledProcessError."""
    units = {source.stem: [str(source)] for source in sources}
    for name, own in paths.items():
        symbol = f"{name.replace('-', '_')}_path"
        units = {symbol: [str(HERE / "vector" / "one_path.cpp"), f"-DPATH_SYMBOL={symbol}", *own.split()]} | units

    def compile_one(name: str) -> Path:
        target = folder / f"{name}.o"
        subprocess.run([*compiler, *FLAGS, *WARNINGS, *flags, "-c", *units[name], "-o", target], check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, units))


def build_library(target: Path = LIBRARY, flags: Sequence[str] = (), compiler: Sequence[str] = ()) -> None:
    """Raises OSError without a compiler, and CalledProcessError if it fails."""
    compiler = compiler or default_compiler()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".build-") as folder:
        objects = compile_all(compiler, known_paths(compiler), sorted(HERE.glob("*.cpp")), flags, Path(folder))
        linked = Path(folder) / target.name
        # ONNX Runtime unloads a library with its session, but threads still hold the working memory of this one.
        subprocess.run([*compiler, "-shared", "-pthread", "-Wl,-z,nodelete", *objects, "-o", linked], check=True)
        linked.replace(target)  # A running process may have the old one mapped.


if __name__ == "__main__":
    build_library(flags=["-Werror"])
