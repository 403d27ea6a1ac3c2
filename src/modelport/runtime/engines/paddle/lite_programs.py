"""Where Paddle-Lite is installed, and which of its files can run here."""

import os
import platform
import re
import shutil
import signal
from pathlib import Path

from modelport.runtime.core.errors import InputError
from modelport.runtime.system.workspace import default_folder

OPT = "paddle_lite_opt"
OUT_TYPES = ("naive_buffer", "protobuf")
_VARIABLE = "MODELPORT_PADDLE_LITE"


def lite_python() -> Path:
    """The interpreter that the variable names, or that `modelport env` made, or the one beside an `opt` on the PATH."""
    if named := os.environ.get(_VARIABLE):
        python = Path(named).expanduser()
        python = python / "bin" / "python" if python.is_dir() else python
        if not python.with_name(OPT).is_file():
            raise InputError(f'{_VARIABLE} is "{named}", which has no {OPT}. Set it to "$(modelport env paddle-lite)".')
        return python.absolute()
    on_path = shutil.which(OPT)
    for folder in (default_folder("paddle-lite") / "bin", *([Path(on_path).resolve().parent] if on_path else [])):
        if (folder / OPT).is_file() and (folder / "python").exists():
            return folder / "python"
    raise InputError("Paddle-Lite runs under Python 3.10, in an environment of its own: modelport env paddle-lite")


def find_opt(name: str = OPT) -> str:
    if name != OPT:
        if found := shutil.which(name):
            return found
        raise InputError(f"{name} is not a program. Give the path of Paddle-Lite's opt, or leave it out.")
    try:
        return str(lite_python().with_name(OPT))
    except InputError:
        if not os.environ.get(_VARIABLE) and (found := shutil.which(OPT)):  # A binary that was built from source.
            return found
        raise


def check_targets(valid_targets: str) -> str:
    """Check that the targets are spelt as opt takes them."""
    targets = ",".join(valid_targets.lower().replace(",", " ").split())
    if not re.fullmatch(r"\w+(,\w+)*", targets, re.ASCII):
        raise InputError(f'--valid-targets "{valid_targets}" is not a list of targets. Give arm, x86 or arm,opencl.')
    return targets


def check_out_type(out_type: str) -> str:
    if (spelt := out_type.lower().replace("-", "_")) not in OUT_TYPES:
        raise InputError(f'--optimize-out-type "{out_type}" is unknown. Choose from {", ".join(OUT_TYPES)}.')
    return spelt


def cannot_run(valid_targets: str) -> str | None:
    """Why the file cannot run here. One for another processor does load on x86, and answers with garbage."""
    if valid_targets == "x86" and platform.machine().lower() in ("x86_64", "amd64"):
        return None
    return f"it is built for {valid_targets}, and only x86 builds are run, on x86"


def last_words(status: int, log: bytes) -> str:
    """How a Paddle-Lite program ended, and the line of its log that says why."""
    lines = [re.sub(r"^\[[A-Z] .*?\] ", "", line).strip() for line in log.decode(errors="replace").splitlines()]
    lines = [line for line in lines if line]
    said = next((line for line in lines if re.search("Check failed|Error|not support", line)), "".join(lines[-1:]))
    ended = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return f"{ended}: {said[:300]}".rstrip(": ")
