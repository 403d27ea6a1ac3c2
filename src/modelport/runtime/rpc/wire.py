"""A task, its arguments and its outcome as JSON, converted by the task's own type annotations."""

import functools
import inspect
import json
import pkgutil
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from modelport.runtime.core.errors import InputError, ModelportError, StepError, VerificationError, first_line
from modelport.runtime.system.full_disk import FullDiskError, is_full_disk

WorkerTask: TypeAlias = Callable[..., Any]

_KEPT_ERRORS = {error.__name__: error for error in (FullDiskError, InputError, VerificationError, StepError)}


def as_own_error(error: BaseException) -> ModelportError:
    """Errors raised on purpose stay as they are; anything else is one line that costs the step."""
    if is_full_disk(error) and not isinstance(error, FullDiskError):
        return FullDiskError("out of disk space. Free some, or set MODELPORT_CACHE_DIR and TMPDIR to another disk.")
    if isinstance(error, ModelportError) and isinstance(error, tuple(_KEPT_ERRORS.values())):
        return error
    return StepError(first_line(error))


def encode_call(task: WorkerTask, args: Sequence[object], kwargs: Mapping[str, object]) -> bytes:
    if "<" in getattr(task, "__qualname__", "<") or task.__module__ == "__main__" or inspect.ismethod(task):
        raise TypeError(f"{task!r} cannot be sent to a worker: a task is a function at the top level of a module")
    signature, adapters = _describe(task)
    arguments = signature.bind(*args, **kwargs).arguments
    plain = {name: adapters[name].dump_python(value, warnings=False) for name, value in arguments.items()}
    return _line({"task": f"{task.__module__}:{task.__qualname__}", "arguments": plain})


def run_call(line: bytes) -> bytes:
    """Run an encoded call and encode its result."""
    request = json.loads(line)
    task = pkgutil.resolve_name(request["task"])
    signature, adapters = _describe(task)
    bound = signature.bind_partial()
    bound.arguments.update((name, adapters[name].validate_python(v)) for name, v in request["arguments"].items())
    result = task(*bound.args, **bound.kwargs)
    return _line({"result": adapters["return"].dump_python(result, warnings=False)})


def encode_error(error: BaseException) -> bytes:
    own = as_own_error(error)
    kind = next(name for name, kept in _KEPT_ERRORS.items() if isinstance(own, kept))
    return _line({"error": kind, "message": str(own)})


def encode_progress(detail: str) -> bytes:
    return _line({"progress": detail})


def decode_progress(line: bytes) -> str | None:
    """The progress that a line tells of, or None if it is a call's outcome."""
    return str(json.loads(line)["progress"]) if line.startswith(b'{"progress"') else None


def decode_outcome(task: WorkerTask, line: bytes) -> Any:
    """Return what the task returned, or raise what it raised."""
    reply = json.loads(line)
    if "error" in reply:
        raise _KEPT_ERRORS[reply["error"]](reply["message"])
    return _describe(task)[1]["return"].validate_python(reply["result"])


@functools.cache
def _describe(task: WorkerTask) -> tuple[inspect.Signature, dict[str, TypeAdapter[Any]]]:
    signature = inspect.signature(task)
    hints = typing.get_type_hints(task)
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{task.__qualname__} cannot be sent to a worker: *{name} has no fixed type")
    return signature, {name: TypeAdapter(hints.get(name, Any)) for name in (*signature.parameters, "return")}


def _line(message: object) -> bytes:
    # The json module rather than pydantic's writer, which turns infinity and NaN into null.
    return json.dumps(message, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    is_numpy = type(value).__module__ == "numpy"
    return value.tolist() if is_numpy else str(value) if hasattr(value, "__fspath__") else to_jsonable_python(value)
