"""Create what `modelport env` offers, such as a virtual environment for workers. It appears whole or not at all."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from modelport.build.core.environments import Environment
from modelport.build.system.staging import staged_beside
from modelport.build.system.unlisted import replace_keeping_unlisted
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.system.swap import recover

_RECORD = "modelport-env.json"
_PYTHON = "bin/python"
_LOG_LINES = 6
# With the one, pip would take this process's packages for installed. With the other, every start would compile anew.
_NOT_PASSED_ON = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")


def create(wanted: Environment, folder: Path, base: str | None, progress: Callable[[str], None]) -> Path:
    """Returns the interpreter."""

    def fill(staged: Path, target: Path) -> None:
        inside, outside = str(staged / _PYTHON), _find_base(wanted.python, base)
        progress(f"Creating an environment of Python {wanted.python}")
        run_program("venv", outside, "-m", "venv", staged)
        for requirements, flags in ((wanted.requirements, ()), (wanted.overrides, ("--no-deps",))):
            if requirements:
                progress(f"Installing {', '.join(requirements)}")
                run_program("pip", inside, "-m", "pip", "install", "--quiet", *flags, *requirements)
        _link(staged / f"lib/python{wanted.python}/site-packages", wanted.links)
        progress("Checking that it works")
        run_program("The check of its imports", inside, "-c", f"import {', '.join(wanted.imports)}")
        _relocate(staged, target)

    record = {name: value for name, value in dataclasses.asdict(wanted).items() if value or name != "links"}
    return make_folder(folder, record, _PYTHON, fill) / _PYTHON


def _link(packages: Path, links: Iterable[tuple[str, str]]) -> None:
    for new, there in ((packages / new, packages / there) for new, there in links):
        if not there.exists():
            raise StepError(f"{there.relative_to(packages)} was not installed, so no environment was made.")
        new.parent.mkdir(exist_ok=True)
        new.symlink_to(os.path.relpath(there, new.parent))


def make_folder(folder: Path, record: Mapping[str, Any], needed: str, fill: Callable[[Path, Path], None]) -> Path:
    """One that has this `record` and the `needed` file is kept. One of ours that differs is replaced.

    `fill(staged, target)` makes the folder `staged`, which then moves to `target`.
    """
    target = folder.expanduser().resolve()
    recover(target)
    if (target / _RECORD).is_file():
        if read_record(target) == json.loads(json.dumps(record)) and (target / needed).exists():
            return target
    elif target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{folder} exists and is not an environment that modelport made. Choose another folder.")
    with staged_beside(folder, target) as work:
        staged = work / target.name
        fill(staged, target)
        (staged / _RECORD).write_text(json.dumps(record, indent=2))
        # Installers keep no list that covers an environment, so its own folders, such as lib, are replaced whole.
        own = {path.name for path in staged.iterdir()}
        replace_keeping_unlisted(staged, target, lambda name: name.partition("/")[0] in own)
    return target


def read_record(folder: Path) -> dict[str, Any]:
    """Empty where there is no environment of ours."""
    try:
        return dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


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


def run_program(what: str, *command: str | Path, folder: Path | None = None) -> None:
    variables = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=variables, cwd=folder)
    if done.returncode:
        lines = [line.strip()[:300] for line in (done.stdout + done.stderr).splitlines() if line.strip()]
        raise StepError("\n  ".join([f"{what} failed, so no environment was made:", *lines[-_LOG_LINES:]]))


def _relocate(staged: Path, target: Path) -> None:
    """Scripts such as pip and activate hold the folder's path."""
    for file in (staged / "pyvenv.cfg", *(staged / "bin").iterdir()):
        if file.is_file() and not file.is_symlink() and b"\0" not in (text := file.read_bytes()):
            file.write_bytes(text.replace(os.fsencode(staged), os.fsencode(target)))
