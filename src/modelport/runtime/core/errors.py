"""The errors that users see. Each message names the thing, the evidence and the way out."""

import importlib.util
import re
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PLACE = r"[\w./\\:+-]+\.(?:cc|cpp|cu|h|hpp)\"?:\d+"
_CPP_FUNCTION = r"(?:[^\s(]+ ){0,4}[^\s(]*::[^\s(]+\(.*?\)(?:::<lambda.*?>)?(?: const)?(?: \[with .*?\])? "

# Each library's own form is spelled out, since a place in the user's C++ is worth keeping.
_BOILERPLATE = re.compile(
    "|".join(
        (
            # ONNX Runtime
            r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed: ?|This is an invalid model. ",
            r"Non-zero status code returned while running |\.? Name:'.*?' Status Message(?=:)",
            rf"(?<![\w./\\-])(?:[A-Z]:)?[\w./\\-]*onnxruntime{_PLACE} "
            rf"(?:{_CPP_FUNCTION})?(?:.*? was false\. (?=\S))?",
            r"\b\w+\.(?:cc|h):\d+ Compute\w* ",
            # OpenVINO
            rf"Exception from {_PLACE}:?\s*|FrontEnd API failed with \w+:\s*(?=\S)",
            r"While validating (?:ONNX )?node '.*?':\s+(?=\S)",
            r"Model wasn't fully converted\.\s+(?:Failed operations detailed log|Summary):\s+-- ",
            r" with a message(?=:\n)",
            # torch
            rf"\[enforce fail at {_PLACE}\][ .]*",
            # TensorFlow Lite
            rf"(?<![\w./-])[\w./-]*(?:tensorflow/lite|tflite|litert)/{_PLACE}:? ",
            # Paddle
            rf" ?\(at {_PLACE}\)",
        )
    )
)
_TRACES = re.compile(
    "|".join(
        (
            # Paddle
            r"\A\s*-+\nC\+\+ Traceback.*?Error Message Summary:\n-+",
            r"\A\s*In user code:\n.*?\n *(?=\w+Error: )",
            # torch
            r"\AThe following operation failed in the TorchScript interpreter\."
            r".*?\n(?:RuntimeError: |(?=[\w.]+(?:Error|Exception): ))",
            r"\nException raised from .*",
            # Python's own, which a server passes on as text
            r"(?<![^\n])Traceback \(most recent call last\):\n(?: [^\n]*\n)+",
        )
    ),
    re.DOTALL,
)
_ASSERTIONS = (
    re.compile(rf"Check '(?P<condition>.*?)' failed at {_PLACE}:?\s*"),
    re.compile(
        rf"(?:^|(?<=: ))(?P<condition>(?:(?!: ).)*?) ?INTERNAL ASSERT FAILED at \"?{_PLACE},"
        r" please report a bug to PyTorch\.\s*",
        re.MULTILINE,
    ),
)


class ModelportError(Exception):
    """Base of every error that modelport raises on purpose."""

    exit_status = 1


class InputError(ModelportError, ValueError):
    """Bad usage or bad input: the caller has to change something."""

    exit_status = 2


class ContextError(InputError):
    """An input has more tokens than the model takes."""


class VerificationError(ModelportError):
    """No artifact passed, or a bundle failed its checks. Where a search ran, `report` is its Report."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class NanError(VerificationError):
    """A model's scores are NaN for this input."""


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
    """A foreign exception as one line: its type and its cause, without the places in a library's C++."""
    message = _TRACES.sub("", _COLOUR.sub("", str(error)))
    cause = _BOILERPLATE.sub("", message)
    for assertion in _ASSERTIONS:
        cause = assertion.sub(_unless_explained, cause)
    text = ""
    for line in (cause.strip() or message).splitlines():
        text = f"{text} {line.strip()}".strip()
        if text and not text.endswith(":"):
            break
    if not isinstance(error, ModelportError):
        text = f"{type(error).__name__}: {text}".rstrip(": ")
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _unless_explained(assertion: re.Match[str]) -> str:
    """A failed condition is worth showing only where no words follow it."""
    is_explained = assertion.end() < len(assertion.string)
    return "" if is_explained else f"Check '{assertion['condition']}' failed"
