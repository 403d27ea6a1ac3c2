"""Programs saved by torch.export: as they are or compiled, on the CPU or on a GPU."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from modelport.runtime.core.errors import first_line
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import COMPILED, COMPILED_GAIN, GRAPHS, TF32, AfterFork, Runner, Settings
from modelport.runtime.engines.torch.call import positional_runner, to_array
from modelport.runtime.engines.torch.cuda import gpu_library
from modelport.runtime.engines.torch.device import Device, Function, open_device
from modelport.runtime.engines.torch.device_runner import DeviceRunner
from modelport.runtime.engines.torch.package import Package, find_package, package_key

__all__ = ["after_fork", "gpu_library", "intermediates", "open_artifact"]

# Reading a program imports torch's compiler, which takes seconds that a compiled package can do without. So the
# modules that do it are imported late.


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    options = settings.options
    device = open_device(options.get("device", "cpu"))
    if options.get(COMPILED) and (package := _open_package(path, device, settings)):
        return DeviceRunner(_within(package, path, device), device, signature, settings, package.can_capture, True)
    if device.name == "cpu" and not options.get(GRAPHS):
        return positional_runner(_module(path), signature, settings)
    function, can_capture = open_uncompiled(path, device)
    return DeviceRunner(function, device, signature, settings, can_capture, True)


def _module(path: Path) -> torch.nn.Module:
    from modelport.runtime.engines.torch.pt2_file import load_program

    return load_program(path).module()


def open_uncompiled(path: Path, device: Device) -> tuple[Function, bool]:
    """With whether it can be captured."""
    from modelport.runtime.engines.torch.program import can_capture, open_program

    module = open_program(path, device.name)
    return lambda inputs: module(*inputs), can_capture(module)


def _open_package(path: Path, device: Device, settings: Settings) -> Package | None:
    problem = "has not been compiled on this machine"
    if folder := find_package(package_key(path, device, bool(settings.options.get(TF32)))):
        try:
            return Package(folder, device, settings.streams)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            problem = f"has a compiled package that does not load ({first_line(error)})"
    gain = settings.options.get(COMPILED_GAIN)
    worth = f" Where the bundle was built, that made it {gain:.1f}× as fast." if gain else ""
    warnings.warn(
        f"The program {problem}, so it runs as it is. Run modelport tune on the bundle to compile it.{worth}",
        stacklevel=2,
    )
    return None


def _within(package: Package, path: Path, device: Device) -> Function:
    """Sizes that the compiler ruled out go to the program itself, which is opened at the first of them."""
    uncompiled = functools.cache(lambda: open_uncompiled(path, device)[0])

    def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return package.run(inputs) if package.takes(inputs) else uncompiled()(inputs)

    return run


def after_fork(settings: Settings) -> AfterFork:
    return "works"


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    interpreter = torch.fx.Interpreter(_module(path), garbage_collect_values=False)
    positional_runner(interpreter.run, signature, Settings(threads=1))(inputs)
    return [to_array(value) for value in interpreter.env.values() if isinstance(value, torch.Tensor)]
