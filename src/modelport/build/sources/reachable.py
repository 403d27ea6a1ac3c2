"""Hash all that a model's code can reach besides its weights: attributes, closures, globals and the environment.

A reference is taken from the cache only while this hash is the same. So it may change when it need not, and must
not stay the same when the model has changed.
"""

import enum
import functools
import hashlib
import logging
import os
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from modelport.build.sources.own_code import is_library

_MAX_OBJECTS = 500_000
_MAX_VALUES = 1 << 16  # Of a larger array, so many are read, evenly spread. A weight is hashed whole elsewhere.
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, PurePath, np.generic, re.Pattern)


def hash_reachable(root: object, opaque: Collection[str] = ()) -> str | None:
    """None if there is too much to tell. Objects of the packages in `opaque` count by their class alone."""
    digest, waiting = hashlib.sha256(), [root]
    seen: dict[int, tuple[int, object]] = {}  # Each object is kept, so that its id is not used again.
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN):
            digest.update(repr(value).encode(errors="backslashreplace"))
        elif id(value) in seen:
            digest.update(f"<{seen[id(value)][0]}>".encode())
        elif len(seen) > _MAX_OBJECTS:
            return None
        else:
            seen[id(value)] = len(seen), value
            try:
                parts = list(_parts(value, opaque))
            except Exception:  # An object may do anything when it is looked at.
                return None
            waiting += [*parts, f"{type(value).__qualname__} of {len(parts)}"]
    return digest.hexdigest()


def _parts(value: Any, opaque: Collection[str]) -> Iterator[object]:
    if isinstance(value, types.ModuleType):
        yield from (value.__name__, _installed(value))
    elif isinstance(value, type):
        yield from _of_class(value)
    elif isinstance(value, types.FunctionType):
        yield from _of_function(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, Mapping):
        yield from (part for pair in value.items() for part in pair)
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif hasattr(type(value), "__array__"):
        yield from _of_array(value)
    elif hasattr(value, "__wrapped__"):
        yield value.__wrapped__
    elif type(value).__module__.partition(".")[0] not in opaque and not isinstance(value, logging.Logger):
        yield from (type(value), getattr(value, "__dict__", None))
        yield from (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))
        if not hasattr(value, "__dict__"):
            yield re.sub(r"0x[0-9a-f]+", "", repr(value))


def _of_array(value: Any) -> Iterator[object]:
    array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    yield from (str(array.dtype), array.shape)
    yield array.flat[:: max(1, array.size // _MAX_VALUES)].tobytes()


def _of_class(kind: type) -> Iterator[object]:
    yield from (f"{kind.__module__}.{kind.__qualname__}", _installed(sys.modules.get(kind.__module__)))
    if _is_own(sys.modules.get(kind.__module__)):
        yield from (kind.__bases__, {name: part for name, part in vars(kind).items() if name != "_abc_impl"})


def _of_function(function: types.FunctionType) -> Iterator[object]:
    yield from (function.__qualname__, function.__defaults__, function.__kwdefaults__)
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    if is_library(function.__code__.co_filename):
        yield from (function.__module__, function.__code__.co_code, _installed(sys.modules.get(function.__module__)))
        return
    codes = list(_with_nested(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    texts = sorted({text for code in codes for text in code.co_consts if isinstance(text, str)})
    yield from (code.co_code for code in codes)
    yield from (text for code in codes for text in code.co_consts if not isinstance(text, types.CodeType))
    yield from (os.environ.get(text) for text in texts if text.isidentifier())
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    for value in named:  # It grows by what is named in the user's own modules, as in `settings.LIMIT`.
        if isinstance(value, types.ModuleType) and _is_own(value):
            inner = (vars(value)[name] for name in names if name in vars(value))
            named += [each for each in inner if all(each is not other for other in named)]
    yield from named


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _installed(module: types.ModuleType | None) -> str:
    """A library's code is not followed. But installing another version of it writes each of its files anew."""
    file = vars(module).get("__file__") if module else None
    if not isinstance(file, str) or not is_library(file) or not Path(file).exists():
        return ""
    status = Path(file).stat()
    return f"{status.st_size} at {status.st_mtime_ns}"


def _is_own(module: types.ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return module is None or (isinstance(file, str) and not is_library(file))
