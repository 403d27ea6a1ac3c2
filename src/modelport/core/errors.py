"""The errors that users see. Each message names the thing, the evidence and the way out."""

from __future__ import annotations

import importlib.util
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from modelport.core.report import Report


# What ONNX Runtime says before the part that helps.
_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed: ?|This is an invalid model. "
    r"|Non-zero status code returned while running | Name:'.*?' Status Message(?=:)|/onnxruntime_src/\S+ (.*?\) )?"
)


class ModelportError(Exception):
    """Base of every error that modelport raises on purpose."""

    exit_status = 1


class InputError(ModelportError, ValueError):
    """Bad usage or bad input: the caller has to change something."""

    exit_status = 2


class VerificationError(ModelportError):
    """No artifact passed, or a bundle failed its checks. `report` says what was tried, where a search ran."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class StepError(ModelportError):
    """One step raised, crashed, hung or ran out of memory. It costs its candidate, not the run."""


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def install_hint(extra: str) -> str:
    return f'pip install "modelport[{extra}]" (in a checkout: pip install ".[{extra}]")'


def require(module: str, extra: str, purpose: str) -> None:
    """Raise one line naming the install command if `module` is missing."""
    if not is_installed(module):
        raise InputError(f"{purpose} needs {module}, which is not installed: {install_hint(extra)}")


def first_line(error: BaseException, limit: int = 300) -> str:
    """A foreign exception as one line: its type and the first thing that it says."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[0-9;]*m", "", str(error)).splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith(("Exception from src/", "Check '"))] or lines  # OpenVINO's.
    text = _BOILERPLATE.sub("", lines[0]) if lines else ""
    if text.endswith(":") and len(lines) > 1:
        text = f"{text} {lines[1]}"
    if not isinstance(error, ModelportError):
        text = f"{type(error).__name__}: {text}".rstrip(": ")
    return text if len(text) <= limit else text[: limit - 1] + "…"
