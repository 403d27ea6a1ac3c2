"""Compile the kernels when modelport is installed. Without a compiler, it is installed without them."""

from __future__ import annotations

import re
import runpy
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The newest symbol versions that manylinux_2_28 allows. ONNX Runtime's wheel has that tag too.
_MANYLINUX = {b"GLIBC_2": 28, b"GLIBCXX_3.4": 24, b"CXXABI_1.3": 11}


def platform_tag(library: bytes) -> str:
    """A library that needs a newer system, or another C library, gets the tag that promises nothing."""
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    needed = re.findall(rb"\b(GLIBC_2|GLIBCXX_3\.4|CXXABI_1\.3)\.(\d+)", library)
    is_portable = b"GLIBC_2" in dict(needed) and all(int(minor) <= _MANYLINUX[name] for name, minor in needed)
    return platform.replace("linux", "manylinux_2_28") if is_portable else platform


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, "native", "build.py")))
        self._folder = Path(tempfile.mkdtemp())
        in_source: Path = build["LIBRARY"]
        in_wheel = in_source.relative_to(Path(self.root, "src").resolve())
        target = in_source if version == "editable" else self._folder / in_source.name
        if version != "editable":  # `modelport env arm64` compiles them again, for ARM.
            build_data["force_include"][str(build["HERE"])] = in_wheel.with_name("native").as_posix()
        try:
            build["build_library"](target)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"modelport's kernels were not compiled, so its artifacts will be slower: {error}")
            return
        if version != "editable":
            build_data["force_include"][str(target)] = in_wheel.as_posix()
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform_tag(target.read_bytes())}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)
