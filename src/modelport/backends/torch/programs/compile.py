"""Compile an exported program with AOTInductor into this machine's cache. A package gets there only if it is right."""

import contextlib
import io
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from modelport.backends.torch.programs.package_check import find_difference
from modelport.build.core.job import Compilation
from modelport.build.system.cache import Cache
from modelport.runtime.core.errors import ModelportError, StepError, first_line
from modelport.runtime.engines.runner import TF32
from modelport.runtime.engines.torch.device import Device, allowing_tf32, open_device
from modelport.runtime.engines.torch.package import Description, find_package, package_key
from modelport.runtime.engines.torch.program import as_function, can_capture, moved
from modelport.runtime.engines.torch.pt2_file import load_program
from modelport.runtime.engines.torch.recurrent import keep_layers_whole

_NEEDED = (".so", ".json", ".cubin")  # The library, the operators that it calls through torch, and GPU kernels.


def run(job: Compilation) -> None:
    """Raises StepError."""
    device, tf32 = open_device(job.options.get("device", "cpu")), bool(job.options.get(TF32))
    key = package_key(job.path, device, tf32)

    def build(folder: Path) -> None:
        try:
            with allowing_tf32(tf32):
                _compile(job.path, device, folder)
        except ModelportError:
            raise
        except Exception as error:
            raise StepError(f"AOTInductor cannot compile the program: {first_line(error, 200)}") from error
        if difference := find_difference(job, device, folder):
            raise StepError(f"its compiled package differs from the program: {difference}")

    Cache().fetch(key, build)
    if find_package(key) is None:
        raise StepError("there is no cache to keep its compiled package in. Set MODELPORT_CACHE_DIR to a folder.")


def _compile(path: Path, device: Device, folder: Path) -> None:
    module = as_function(moved(load_program(path), device.name))
    keep_layers_whole(module)
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    examples = tuple(torch.zeros(_traced_shape(each), dtype=each.dtype, device=device.name) for each in inputs)
    capturable = can_capture(module)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        options: dict[str, Any] = {"aot_inductor.package": True, "aot_inductor.output_path": work}
        if device.name == "cpu":  # Freezing packs the weights for oneDNN.
            options |= {"freezing": True, "cpp.dynamic_threads": True}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            made: Any = torch._inductor.aot_compile(module, examples, options=options)
        for file in (Path(each) for each in made if str(each).endswith(_NEEDED)):
            shutil.copy(file, folder)
    (library,) = folder.glob("*.so")
    Description(library.name, library.stat().st_size, list(conditions_on(inputs)), capturable).write(folder)


def _traced_shape(fake: Any) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint for size in fake.shape]


def conditions_on(inputs: list[Any]) -> Iterator[str]:
    """All that has been assumed of these fake tensors' sizes. Lowering adds to it, and may even freeze an axis."""
    sizes = {f"shapes[{n}][{axis}]": size for n, each in enumerate(inputs) for axis, size in enumerate(each.shape)}
    known = inputs[0].fake_mode.shape_env
    places: dict[Any, str] = {}
    for place, size in sizes.items():
        if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol:
            places.setdefault(size.node._expr, place)
    printer = _Printer(places)
    for place, size in sizes.items():
        if (wanted := size if isinstance(size, int) else printer.doprint(size.node.expr)) != place:
            yield f"{place} == {wanted}"
    for symbol, place in places.items():
        bounds = known.var_to_range[symbol]
        yield f"{place} >= {bounds.lower if bounds.lower > 2 else 1}"  # torch records 2 for an axis that also runs 1.
        if bounds.upper.is_Integer:
            yield f"{place} <= {bounds.upper}"
    yield from dict.fromkeys(printer.doprint(guard.expr) for guard in known.guards)


class _Printer(PythonPrinter):
    def __init__(self, places: dict[Any, str]) -> None:
        super().__init__()
        self._places = places

    def _print_Symbol(self, expr: Any) -> str:
        if expr not in self._places:
            raise StepError(f"its compiled package assumes something of the size {expr}, which cannot be checked")
        return self._places[expr]
