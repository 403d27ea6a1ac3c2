"""The candidates that run on a GPU. Each starts from a graph that has passed its gate on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from modelport.backends.tensorrt.sizes import ChosenSizes, choose_profile
from modelport.core.errors import InputError, StepError
from modelport.core.gpu import this_gpu
from modelport.core.table import Format, Step, records
from modelport.reference.evidence import Reference
from modelport.search import artifact_tasks
from modelport.search.plans import Move, Plan, exact_plan
from modelport.search.workshop import Workshop

_CAST = {
    "fp16": Plan("onnx-fp16-for-gpu", "onnx", "fp16", ("onnx-fp32",), ((Move("fp16"),),), is_interim=True),
    "int8": Plan(
        "onnx-int8-for-gpu", "onnx", "int8", ("onnx-fp32",), ((Move("int8-symmetric"),),), {"literal": True},
        is_interim=True,
    ),
}  # fmt: skip


def check_libraries(workshop: Workshop) -> dict[str, str]:
    """The library behind each GPU format that was asked for. Raises InputError if one cannot use the GPU."""
    return {name: _library(workshop, name) for name in workshop.request.formats if records(Format)[name].gpu}


def _library(workshop: Workshop, format: str) -> str:
    with workshop.worker("gpu") as worker:
        try:
            return worker.call(artifact_tasks.gpu_library, records(Format)[format].runtime)
        except StepError as error:
            raise InputError(f"The format {format} cannot use the GPU: {error}") from None


class GpuPlanner:
    def __init__(self, workshop: Workshop, study: Reference, libraries: dict[str, str]) -> None:
        self._workshop, self._study, self._libraries = workshop, study, dict(libraries)

    @functools.cached_property
    def _profiles(self) -> dict[str, ChosenSizes]:
        most = self._workshop.request.max_batch_size
        return {entry.name: choose_profile(entry, most) for entry in self._study.entries}

    def wanted(self) -> Iterator[tuple[str, str]]:
        """The formats and precisions that `optimize` considers: none on a machine with no GPU."""
        if this_gpu().name:
            yield from (("onnx", "fp32"), ("onnx", "fp16"))
            for name, format in records(Format).items():
                if format.gpu and (name == "trt" or name in self._workshop.request.formats):
                    yield from ((name, precision) for precision in format.precisions)

    def obstacle(self, format: str) -> str | None:
        """Why `optimize` passes over this format on the GPU."""
        if format in self._workshop.request.formats and format != "onnx":
            return None
        if format != "onnx" and (axes := [axis for each in self._profiles.values() for axis in each.narrowed]):
            return (
                f'it would narrow the axis "{axes[0]}". Bound it with --dynamic or --max-batch-size, '
                f"or name {format} in --to"
            )
        try:
            if format not in self._libraries:
                self._libraries[format] = _library(self._workshop, format)
        except InputError as error:
            return str(error)
        return None

    def lineage(self, format: str, precision: str) -> list[Plan]:
        """The plans that have to pass on the CPU, in order, and last the candidate itself."""
        name, built_by = name_of(format, precision), f"{self._libraries[format]} on {this_gpu().name}"
        options = {"device": "cuda", "built_by": built_by}
        step = next((s for s in records(Step).values() if s.gives == format != "onnx"), None)
        start = step.takes if step else "onnx"
        before = [exact_plan(start), *([_CAST[precision]] if start == "onnx" and precision in _CAST else [])]
        if step is None:
            return [*before, Plan(name, format, precision, (before[-1].name,), options=options)]
        built: dict[str, Any] = {
            "precision": precision,
            "built_by": built_by,  # As a step's option, it keeps a cached engine from serving another GPU.
            "profile": {entry: choice.sizes for entry, choice in self._profiles.items()},
        }
        values = {entry: choice.values for entry, choice in self._profiles.items()}
        move = Move(step.name, built | {"values": values, "workspace": self._workshop.request.workspace})
        return [*before, Plan(name, format, precision, (before[-1].name,), ((move,),), options | built)]


def name_of(format: str, precision: str) -> str:
    return f"{format}-{precision}{'-cuda' if format == 'onnx' else ''}"
