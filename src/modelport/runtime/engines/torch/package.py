"""A program that AOTInductor has compiled. It lies in this machine's cache, and never in a bundle."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from modelport.runtime.core.digest import digest
from modelport.runtime.engines.torch import recurrent  # noqa: F401 - a package calls its operators
from modelport.runtime.engines.torch.device import Device
from modelport.runtime.system.cache_folder import cache_entry

_LAYOUT = 1  # Raise it when what is compiled, or how it is kept, changes.
_DESCRIPTION = "package.json"
_REMEMBERED_SHAPES = 4096


@dataclass(frozen=True)
class Description:
    """The compiler took the `conditions` for granted. They are Python, on `shapes[input][axis]`."""

    library: str
    size_bytes: int
    conditions: Sequence[str]
    can_capture: bool

    def write(self, folder: Path) -> None:
        (folder / _DESCRIPTION).write_text(json.dumps(dataclasses.asdict(self)))


class Package:
    """`run` checks nothing: on inputs that it does not `take`, it may read or write anywhere."""

    def __init__(self, folder: Path, device: Device, streams: int = 1) -> None:
        described = Description(**json.loads((folder / _DESCRIPTION).read_text()))
        library = folder / described.library
        if library.stat().st_size != described.size_bytes:
            raise ValueError(f"{library} is damaged")
        self.can_capture = described.can_capture
        self._run = device.open_package(str(library), str(folder), streams)
        # It would wait for a free instance while holding the GIL, which a busy one needs for our operators.
        self._instances = threading.Semaphore(streams)
        # The cache is trusted as far as its machine code is.
        conditions = [compile(each, _DESCRIPTION, "eval") for each in described.conditions]

        @functools.lru_cache(_REMEMBERED_SHAPES)
        def takes_shapes(*shapes: torch.Size) -> bool:
            return all(eval(each, {"shapes": shapes, "math": math, "torch": torch}) for each in conditions)

        self._takes_shapes = takes_shapes

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with self._instances:
            return self._run(inputs)

    def takes(self, inputs: Sequence[torch.Tensor]) -> bool:
        return self._takes_shapes(*[each.shape for each in inputs])


def package_key(program: Path, device: Device, tf32: bool) -> str:
    with program.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return digest("package", _LAYOUT, checksum, device.describe(), str(torch.__version__), tf32)


def find_package(key: str) -> Path | None:
    try:
        folder = cache_entry(key)
        is_there = (folder / _DESCRIPTION).is_file()
    except (OSError, RuntimeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder)  # A full cache drops what was used longest ago.
    return folder if is_there else None
