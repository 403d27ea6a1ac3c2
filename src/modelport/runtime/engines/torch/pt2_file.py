"""Read a .pt2 file without running code from it.

torch.export.load unpickles without restriction and loads compiled libraries. It also evaluates the graph's sizes and
guards as Python, and writes its names into Python source. So the file is checked first, and only data may be in it.
"""

from __future__ import annotations

import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.torch.pt2_graph import code_in_graph, is_arithmetic

_PICKLE = re.compile(r"data/.*\.pt|serialized_.*", re.DOTALL)  # Sample inputs, and the weights of older layouts.


def load_program(path: Path) -> torch.export.ExportedProgram:
    with path.open("rb") as file:  # Opened once, so that the file which is checked is the one that is loaded.
        if code := next(_code_in_archive(file), None):
            raise _refusal(path, code)
        file.seek(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")  # torch 2.11 says so of its own.
            program = torch.export.load(file)
    # Guards are compiled later, by module(), and only for a program that has example inputs.
    if not program.example_inputs:
        program._guards_code = []
    for guard in program._guards_code:
        if not is_arithmetic(guard, is_guard=True):
            raise _refusal(path, f"the guard {guard[:80]!r}")
    return program


def _refusal(path: Path, code: str) -> InputError:
    return InputError(
        f"{path} holds {code}, which could run code, so modelport does not read it. "
        "If you trust it, write a model file whose get_model() loads it with torch.export.load."
    )


def _code_in_archive(file: io.BufferedReader) -> Iterator[str]:
    """Each layout is read with the reader that torch uses for it, since two readers can see different members."""
    with zipfile.ZipFile(file) as archive:
        if "version" in archive.namelist():  # The layout of torch 2.7.
            yield from _code_in_members(archive.namelist(), archive.read)
    file.seek(0)
    try:
        reader = torch._C.PyTorchFileReader(file)
    except RuntimeError:  # Then torch cannot read it either.
        return
    yield from _code_in_members(reader.get_all_records(), reader.get_record)


def _code_in_members(names: Iterable[str], read: Callable[[str], bytes]) -> Iterator[str]:
    for name in names:
        lower = name.lower()  # torch's reader finds a member in any case.
        if lower.startswith("data/aotinductor/"):
            yield "a compiled library"
        elif lower.startswith("models/") or lower == "serialized_exported_program.json":
            yield from code_in_graph(json.loads(read(name)))
        elif lower.startswith(("data/weights/", "data/constants/")) and lower.endswith("_config.json"):
            for tensor, payload in json.loads(read(name))["config"].items():
                is_object = lower.startswith("data/constants/") and not payload["path_name"].startswith("tensor_")
                if payload["use_pickle"] or is_object:
                    yield f"the pickled object {tensor!r}"
        elif _PICKLE.fullmatch(lower) and not _is_plain(read(name)):
            yield f"a pickle of more than tensors ({name})"


def _is_plain(pickled: bytes) -> bool:
    """torch tries these with weights_only first, and drops it only for one that fails."""
    try:
        if pickled:
            torch.load(io.BytesIO(pickled), weights_only=True)
    except Exception:
        return False
    return True
