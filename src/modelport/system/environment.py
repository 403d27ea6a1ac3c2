"""Create a virtual environment for workers to run under. It appears whole or not at all."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from modelport.core.environments import Environment
from modelport.core.errors import InputError, StepError
from modelport.system.staging import staged_beside
from modelport.system.swap import recover, replace_folder

_RECORD = "modelport-env.json"
_LOG_LINES = 6


def create(wanted: Environment, folder: Path, base: str | None, progress: Callable[[str], None]) -> Path:
    """Returns the interpreter. One that is already there as `wanted` is kept; one of ours that differs is replaced."""
    target, record = folder.expanduser().resolve(), json.dumps(dataclasses.asdict(wanted), indent=2)
    recover(target)
    python = target / "bin" / "python"
    if (target / _RECORD).is_file():
        if (target / _RECORD).read_text() == record and python.exists():
            return python
    elif target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{folder} exists and is not an environment that modelport made. Choose another folder.")
    base = _find_base(wanted.python, base)
    with staged_beside(folder, target) as work:
        staged = work / target.name
        inside = str(staged / "bin" / "python")
        progress(f"Creating an environment of Python {wanted.python}")
        _run("venv", base, "-m", "venv", str(staged))
        for requirements, flags in ((wanted.requirements, ()), (wanted.overrides, ("--no-deps",))):
            if requirements:
                progress(f"Installing {', '.join(requirements)}")
                _run("pip", inside, "-m", "pip", "install", "--quiet", *flags, *requirements)
        progress("Checking that it works")
        _run("The check of its imports", inside, "-c", f"import {', '.join(wanted.imports)}")
        _relocate(staged, target)
        (staged / _RECORD).write_text(record)
        if target.exists():
            replace_folder(staged, target)
        else:
            staged.rename(target)
    return python


def _find_base(version: str, given: str | None) -> str:
    code = "import sys; print(*sys.version_info[:2], sep='.')"
    usual = [sys.executable, shutil.which(f"python{version}"), *_managed(version)]
    for candidate in filter(None, [shutil.which(given)] if given else usual):
        if subprocess.run([candidate, "-c", code], capture_output=True, text=True).stdout.strip() == version:
            return candidate
    problem = f"{given} is not that" if given else f"there is no python{version} on the PATH"
    raise InputError(f"This environment needs Python {version}, and {problem}. Install it, and name it with --python.")


def _managed(version: str) -> list[str]:
    """Those that pyenv or uv installed, which are seldom on the PATH."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or "~/.pyenv").expanduser() / "versions"
    uv = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or "~/.local/share/uv/python").expanduser()
    found = (*pyenv.glob(f"{version}.*/bin/python"), *uv.glob(f"cpython-{version}.*/bin/python"))
    return sorted(map(str, found), reverse=True)


def _run(what: str, *command: str) -> None:
    # With this process's PYTHONPATH, pip would take the packages there for installed.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=variables)
    if done.returncode:
        lines = [line.strip()[:300] for line in (done.stdout + done.stderr).splitlines() if line.strip()]
        raise StepError("\n  ".join([f"{what} failed, so no environment was made:", *lines[-_LOG_LINES:]]))


def _relocate(staged: Path, target: Path) -> None:
    """Scripts such as pip and activate hold the folder's path."""
    for file in (staged / "pyvenv.cfg", *(staged / "bin").iterdir()):
        if file.is_file() and not file.is_symlink() and b"\0" not in (text := file.read_bytes()):
            file.write_bytes(text.replace(os.fsencode(staged), os.fsencode(target)))
