"""The candidates that run on a GPU. Each starts from a graph that has passed its gate on the CPU."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from modelport.backends.tensorrt.sizes import ChosenSizes, choose_profile
from modelport.build.core.plan import Plan, ending, exact_plan
from modelport.build.core.table import Format, Step, records
from modelport.build.search.planner import Planner
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.gpu import this_gpu

_ONNX = (exact_plan("onnx"),)
_CAST = {
    "fp16": Plan("onnx-fp16-for-gpu", "onnx", "fp16", _ONNX, ending("fp16"), is_interim=True),
    "int8": Plan(
        "onnx-int8-for-gpu", "onnx", "int8", _ONNX, ending("int8-symmetric"), {"literal": True}, is_interim=True
    ),
}
_RANK = 2


class GpuPlanner(Planner):
    @functools.cached_property
    def _profiles(self) -> dict[str, ChosenSizes]:
        most = self.situation.request.max_batch_size
        return {entry.name: choose_profile(entry, most) for entry in self.situation.entries}

    def search_plans(self) -> Iterator[Plan]:
        """None on a machine with no GPU."""
        if not this_gpu().name:
            return
        asked = self.situation.request.formats
        precisions: dict[str, tuple[str, ...]] = {"onnx": ("fp32", "fp16")}
        for name, format in records(Format, [self.backend]).items():
            if name == "trt" or name in asked:
                precisions[name] = format.precisions
        for name in filter(lambda each: each in (asked or precisions), precisions):
            obstacle = self._obstacle(name)
            is_hopeless = obstacle or self.situation.status(_name_of(name, "fp32")) in ("skipped", "failed")
            for precision in precisions[name][: 1 if is_hopeless else None]:
                plan = (
                    Plan(_name_of(name, precision), name, precision) if obstacle else self.export_plan(name, precision)
                )
                yield dataclasses.replace(plan, rank=_RANK, obstacle=obstacle)

    def _obstacle(self, format: str) -> str | None:
        """Why `optimize` passes over this format on the GPU."""
        if format in self.situation.request.formats and format != "onnx":
            return None
        if format != "onnx" and (axes := [axis for each in self._profiles.values() for axis in each.narrowed]):
            return (
                f'it would narrow the axis "{axes[0]}". Bound it with --dynamic or --max-batch-size, '
                f"or name {format} in --to"
            )
        try:
            self.situation.gpu_library(format)
        except InputError as error:
            return str(error)
        return None

    def export_plan(self, format: str, precision: str) -> Plan:
        name, built_by = _name_of(format, precision), f"{self.situation.gpu_library(format)} on {this_gpu().name}"
        options = {"device": "cuda", "built_by": built_by}
        step = next((each for each in records(Step, [self.backend]).values() if each.gives == format), None)
        start = step.takes if step else "onnx"
        base = _CAST[precision] if start == "onnx" and precision in _CAST else exact_plan(start)
        if step is None:
            return Plan(name, format, precision, (base,), options=options)
        built: dict[str, Any] = {
            "precision": precision,
            "built_by": built_by,  # As a step's option, it keeps a cached engine from serving another GPU.
            "profile": {entry: choice.sizes for entry, choice in self._profiles.items()},
        }
        values = {entry: choice.values for entry, choice in self._profiles.items()}
        build = ending(step.name, **built, values=values, workspace=self.situation.request.workspace)
        return Plan(name, format, precision, (base,), build, options | built)


def _name_of(format: str, precision: str) -> str:
    return f"{format}-{precision}{'-cuda' if format == 'onnx' else ''}"
