"""Compile the kernels when modelport is installed. Without a compiler, it is installed without them."""

from __future__ import annotations

import runpy
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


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
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)
