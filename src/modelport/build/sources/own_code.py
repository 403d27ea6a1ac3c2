"""Tell the model's own code from the libraries that it calls, and swap rewritten versions of it in and out."""

import ast
import builtins
import contextlib
import functools
import gc
import linecache
import site
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

HOOK = "__modelport__"  # The name under which rewritten code finds its hooks.

_PATHS = sysconfig.get_paths()
_LIBRARIES = tuple(
    f"{folder}/"
    for folder in (_PATHS["stdlib"], *site.getsitepackages(), site.getusersitepackages(), Path(__file__).parents[2])
)


@functools.cache
def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "/site-packages/" in file or not linecache.getlines(file)


def own_files(module: Any) -> set[str]:
    """The files that define this module's layers, torch's apart, even where they are installed as a package."""
    return {
        function.__code__.co_filename
        for part in module.modules()
        for kind in type(part).__mro__
        if not kind.__module__.startswith("torch.")
        and isinstance(function := _unwrapped(vars(kind).get("forward")), types.FunctionType)
        and linecache.getlines(function.__code__.co_filename, function.__globals__)
    }


def lacks_source(kind: type) -> bool:
    """Whether a layer's class was typed at a prompt or made by exec."""
    function = _unwrapped(getattr(kind, "forward", None)) if not kind.__module__.startswith("torch.") else None
    return isinstance(function, types.FunctionType) and not linecache.getlines(function.__code__.co_filename)


def _unwrapped(function: Any) -> Any:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def is_own(file: str, files: Iterable[str]) -> bool:
    return file in files or not is_library(file)


def quote(file: str, line: int) -> str:
    """`model.py:31  the code`. Only the file's name is shown, since reports travel."""
    return f"{Path(file).name}:{line}  {linecache.getline(file, line).strip()}"


def own_frame(frames: Iterable[tuple[types.FrameType, int]], files: Iterable[str]) -> tuple[str, int] | None:
    """The first of these frames that is in the model's own code, unless our own entry point comes first."""
    for frame, line in frames:
        if frame.f_code.co_name == "invoke" and frame.f_globals["__name__"].startswith("modelport."):
            return None
        if is_own(frame.f_code.co_filename, files):
            return frame.f_code.co_filename, line
    return None


def calling_line(files: Iterable[str]) -> tuple[str, int] | None:
    return own_frame(traceback.walk_stack(None), files)


def raising_line(error: BaseException | None, files: Iterable[str]) -> tuple[str, int] | None:
    while error is not None:
        if place := own_frame(reversed(list(traceback.walk_tb(error.__traceback__))), files):
            return place
        error = error.__cause__ or error.__context__
    return None


def hook_call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(HOOK, ast.Load()), name, ast.Load()), list(args), [])


class Rewritten:
    """The functions of some files, recompiled from a changed syntax tree. Line numbers stay the user's."""

    def __init__(self, files: Iterable[str], rewrite: Callable[[str, ast.Module], ast.AST]) -> None:
        compiled: dict[tuple[str, str, int], list[types.CodeType]] = {}
        for file in files:
            with contextlib.suppress(SyntaxError):  # A notebook cell with magics, say.
                tree = ast.fix_missing_locations(rewrite(file, ast.parse("".join(linecache.getlines(file)))))
                assert isinstance(tree, ast.Module)
                for code in _nested(compile(tree, file, "exec", dont_inherit=True)):
                    compiled.setdefault(_key(code), []).append(code)
        self._swaps: list[tuple[types.FunctionType, types.CodeType, types.CodeType]] = [
            (function, function.__code__, codes[0])
            for function in (gc.get_objects() if compiled else ())
            if type(function) is types.FunctionType
            and len(codes := compiled.get(_key(function.__code__), [])) == 1
            and codes[0].co_freevars == function.__code__.co_freevars
        ]

    @contextlib.contextmanager
    def active(self, hooks: object) -> Iterator[None]:
        setattr(builtins, HOOK, hooks)
        for function, _, changed in self._swaps:
            function.__code__ = changed
        try:
            yield
        finally:
            # The hooks stay bound: a closure made meanwhile keeps its rewritten code.
            for function, original, _ in self._swaps:
                function.__code__ = original


def _key(code: types.CodeType) -> tuple[str, str, int]:
    return code.co_filename, code.co_qualname, code.co_firstlineno


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested(constant)
