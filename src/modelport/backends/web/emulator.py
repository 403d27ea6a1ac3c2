"""Headless Chromium with onnxruntime-web's WebAssembly build."""

import dataclasses
import os
import shutil
from pathlib import Path

from modelport.backends.web.backend import WEB
from modelport.build.targets.environment import make_folder, read_record, run_program
from modelport.build.targets.platforms import folder_of
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.progress import Progress
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.runner import Artifact, Runner
from modelport.runtime.system.cpu import Cpu

_PACKAGE, _VERSION = "onnxruntime-web", "1.31.1"
_FILES = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_BROWSER_VARIABLE = "MODELPORT_CHROMIUM"


def is_this_machine() -> bool:
    return False


def set_up(folder: Path, progress: Progress) -> Path:
    find_chromium()

    def fill(staged: Path, _: Path) -> None:
        if not (npm := shutil.which("npm")):
            raise InputError(f"web needs npm, to download {_PACKAGE}. Install Node.js, which comes with it.")
        progress(f"Downloading {_PACKAGE} {_VERSION}")
        (download := staged / "download").mkdir(parents=True)
        run_program("npm", npm, "pack", "--ignore-scripts", f"{_PACKAGE}@{_VERSION}", folder=download)
        members = [f"package/dist/{name}" for name in _FILES]
        run_program("tar", "tar", "-xzf", next(download.glob("*.tgz")), *members, folder=download)
        (download / "package/dist").rename(staged / _PACKAGE)
        shutil.rmtree(download)

    return make_folder(folder, {"platform": WEB.name, _PACKAGE: _VERSION}, _PACKAGE, fill)


def find() -> Cpu:
    folder = folder_of(WEB.name)
    if not (version := read_record(folder).get(_PACKAGE)):
        raise InputError(f"--target web is verified in {_PACKAGE}, which is not in {folder}. Run: modelport env web")
    find_chromium()
    return dataclasses.replace(WEB.cpu, name=f"{_PACKAGE} {version} in headless Chromium")


def find_chromium() -> str:
    names = [named] if (named := os.environ.get(_BROWSER_VARIABLE)) else _BROWSERS
    if found := next(filter(None, map(shutil.which, names)), None):
        return str(Path(found).absolute())
    raise InputError(
        f"web needs a browser, and {names[0]} was not found. Install Chromium, or name it in {_BROWSER_VARIABLE}."
    )


def why_no_kernels() -> str:
    return "modelport's kernels do not run in a browser"


def open_runner(artifact: Artifact, entry: str, signature: Signature, threads: int) -> Runner:
    from modelport.backends.web.browser import BrowserRunner

    return BrowserRunner(find_chromium(), folder_of(WEB.name) / _PACKAGE, artifact.files[entry], threads)
