"""Script a whole model, or only the submodules that tracing gets wrong."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._jit_internal import FunctionModifiers, get_torchscript_modifier
from torch.jit._recursive import create_script_module, infer_methods_to_compile, make_stub_from_method


def script_whole(module: torch.nn.Module, names: Sequence[str]) -> Any:
    """Compile these methods, and whatever they call."""
    as_marked = "forward" in names and set(names) <= {"forward", *exported_methods(module)}
    if as_marked or isinstance(module, torch.jit.ScriptModule):
        return torch.jit.script(module)

    def methods(part: torch.nn.Module) -> Any:
        return (
            [make_stub_from_method(part, name) for name in names] if part is module else infer_methods_to_compile(part)
        )

    return create_script_module(module, methods, share_types=False)


def exported_methods(module: torch.nn.Module) -> list[str]:
    """Those besides forward that are marked `@torch.jit.export`, or that a script module has."""
    if isinstance(module, torch.jit.ScriptModule):
        names = module._c._method_names()
    else:
        members = ((name, inspect.getattr_static(module, name)) for name in dir(type(module)))
        names = [name for name, member in members if get_torchscript_modifier(member) is FunctionModifiers.EXPORT]
    return [name for name in names if name != "forward" and not name.startswith("_")]


def script_parts(module: torch.nn.Module, places: Sequence[tuple[str, int]]) -> tuple[list[str], tuple[str, ...]]:
    """Script in place each submodule whose class holds one of `places`. Returns their names and the places held."""
    names: list[str] = []
    kept: set[str] = set()
    for name, part in list(module.named_modules(remove_duplicate=False)):
        if not name or any(name.startswith(f"{outer}.") for outer in names) or not _held(part, places):
            continue
        kept |= {place for inner in part.modules() for place in _held(inner, places)}
        owner, _, child = name.rpartition(".")
        setattr(module.get_submodule(owner), child, torch.jit.script(part))
        names.append(name)
    return names, tuple(sorted(kept))


def _held(part: torch.nn.Module, places: Sequence[tuple[str, int]]) -> set[str]:
    codes = [
        inspect.unwrap(member).__code__
        for kind in type(part).__mro__
        for member in vars(kind).values()
        if inspect.isfunction(member) and hasattr(inspect.unwrap(member), "__code__")
    ]
    return {
        f"{Path(file).name}:{line}"
        for file, line in places
        if any(code.co_filename == file and line in {n for _, _, n in code.co_lines()} for code in codes)
    }
