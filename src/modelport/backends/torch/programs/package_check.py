"""Hold a new package to the program that it was compiled from, at other sizes than it was compiled for."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch

from modelport.build.core.job import Compilation
from modelport.runtime.core.draws import SEED, seeded
from modelport.runtime.core.errors import first_line
from modelport.runtime.core.size_ranges import resized
from modelport.runtime.core.tensors import Array, Tensors, count_elements, describe_shapes, is_float, read_case
from modelport.runtime.core.tolerance import compare_exactly, compare_form, decibels, rms_error_and_size
from modelport.runtime.engines.runner import GRAPHS, Settings
from modelport.runtime.engines.torch.device import Device
from modelport.runtime.engines.torch.device_runner import DeviceRunner
from modelport.runtime.engines.torch.package import Package
from modelport.runtime.engines.torch.pt2 import open_uncompiled

_MOST_GROWTH = 4  # Of an example's elements.
_FEW_ELEMENTS = 1024


def find_difference(job: Compilation, device: Device, folder: Path) -> str | None:
    package, settings = Package(folder, device), Settings(job.threads, options=job.options | {GRAPHS: False})
    compiled, plain = (
        DeviceRunner(function, device, job.signature, settings, flags_indices=True)
        for function in (package.run, open_uncompiled(job.path, device)[0])
    )
    compared = 0
    for inputs in _cases(job):
        if not package.takes([torch.empty(inputs[name].shape, device="meta") for name in job.signature.input_names]):
            continue
        try:
            expected = plain(inputs)
        except Exception:  # Not all sizes go together.
            continue
        try:
            outputs = compiled(inputs)
        except Exception as error:
            return f"it raises at {describe_shapes(inputs)}: {first_line(error)}"
        compared += 1
        for name, wanted, got in zip(job.signature.output_names, expected, outputs, strict=True):
            if problem := _problem(wanted, got, job):
                return f'output "{name}" is wrong at {describe_shapes(inputs)} ({problem})'
    return None if compared else "it takes none of the sizes that it could be checked on"


def _cases(job: Compilation) -> Iterator[Tensors]:
    """The examples, and the first of them with each axis in turn at its least size and at those that were probed."""
    signature = job.signature
    seed = seeded(1) if SEED in signature.input_names else {}
    examples = [read_case(path).inputs | seed for path in job.examples]
    yield from examples
    for first in examples[:1]:
        own = signature.sizes(first)
        for name, axis in signature.axes.items():
            for size in sorted({axis.min, *axis.probed} - {0, own[name]}):
                sizes = own | {name: size}
                shapes = {
                    spec.name: [sizes[a] if isinstance(a, str) else a for a in spec.shape] for spec in signature.inputs
                }
                if sum(map(math.prod, shapes.values())) <= max(_MOST_GROWTH * count_elements(first), _FEW_ELEMENTS):
                    yield resized(first, shapes)


def _problem(expected: Array, got: Array, job: Compilation) -> str | None:
    """Fused kernels round less often, so in a lossy artifact the two differ by about its own error."""
    if job.precision == "fp32":
        difference = compare_exactly(expected, got, job.gate)
        return difference.text if difference else None
    if difference := compare_form(expected, got):
        return difference.text
    if not is_float(expected):
        return None
    error, size = rms_error_and_size(expected, got)
    snr_db = decibels(size**2, error**2)
    return None if snr_db >= job.gate.min_snr else f"{snr_db:.1f} dB SNR, where {job.gate.min_snr:g} is asked for"
