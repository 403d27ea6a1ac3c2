"""The routes from a PyTorch model, with their repairs, and the candidates that torch itself runs."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from modelport.backends.torch.device_plans import LOST, compiled_plan, device_plans, plain_plan
from modelport.build.core.plan import Move, Plan, Route, exact_plan
from modelport.build.reference.code import Code
from modelport.build.search.planner import Planner
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.gpu import this_gpu

_REPAIRS = {
    "onnx": (
        ("onnx-legacy", None),  # Several times quicker than the other exporter, and its graphs run no slower.
        ("onnx-legacy", "operators"),
        ("onnx-legacy", "python"),
        ("onnx-legacy", "interpreted"),
        ("onnx-dynamo", "gradients"),
        ("onnx-dynamo", None),
        ("onnx-dynamo", "operators"),
        ("onnx-legacy", "busiest"),
        ("onnx-legacy", "script-parts"),
        ("onnx-legacy", "script"),
        ("onnx-dynamo", "strict"),
    ),
    "ts-trace": (("ts-trace", None), ("ts-trace", "python"), ("ts-trace", "script-parts"), ("ts-trace", "script")),
    "pt2": (("pt2", None), ("pt2", "strict")),
}
# These formats run the source's own kernels, so all that they can save is Python's time, and a little by freezing.
_TORCHSCRIPT_GAIN = 1.5
_SMALL_MODEL_GAIN = 3.0
_SMALL_MODEL_SECONDS = 0.005
_PT2_GAIN = 1.1
_COMPILED_GAIN = 3.0
_ON_GPU = ("fp32", "fp16", "bf16")  # Of TorchScript's precisions.


class TorchPlanner(Planner):
    @staticmethod
    def routes(framework: str, format: str, code: Code) -> list[Route]:
        if framework != "torch":
            return []
        python = {"files": code.files, "settled": code.settled}
        needs: dict[str | None, dict[str, Any]] = {
            "python": python,
            "busiest": python,
            "script-parts": {"unsettled": code.unsettled},
        }
        return [
            (Move(step, {"repair": repair, **needs.get(repair, {})}, is_telling=repair == "python"),)
            for step, repair in _REPAIRS.get(format, ())
        ]

    def search_plans(self) -> Iterator[Plan]:
        situation = self.situation
        source = situation.source_measure
        at_best = source / (_SMALL_MODEL_GAIN if source < _SMALL_MODEL_SECONDS else _TORCHSCRIPT_GAIN)
        yield exact_plan("ts-trace", 70, at_best)
        yield exact_plan("ts-script", 71, situation.measure("ts-trace-fp32") or at_best)
        yield exact_plan("pt2", 72, source / _PT2_GAIN)
        for format in ("ts-trace", "ts-script", "pt2"):
            yield from (plan for plan in self.lossy_if_asked(format) if not plan.on_gpu)
        if situation.generates:
            return
        if situation.status("onnx-fp32") in LOST or situation.request.formats == ("pt2",):
            uncompiled = situation.measure("pt2-fp32") or situation.measure("ts-trace-fp32") or source
            yield dataclasses.replace(compiled_plan(exact_plan("pt2")), rank=73, best_case=uncompiled / _COMPILED_GAIN)
        if this_gpu().name and situation.request.device != "cpu":
            yield from self._gpu_plans()

    def _gpu_plans(self) -> Iterator[Plan]:
        situation = self.situation
        if situation.entries[0].framework != "torch" or situation.elsewhere:
            return
        if "pt2" in (situation.request.formats or ("pt2",)):
            try:
                situation.gpu_library("pt2")
            except InputError as error:
                yield dataclasses.replace(plain_plan("fp32", "cuda"), obstacle=str(error))
                return
            yield from device_plans(situation, "cuda")
        for format in ("ts-trace", "ts-script"):
            if format in situation.request.formats or situation.status("pt2-fp32") in LOST:
                yield from (_script_on_gpu(format, precision) for precision in _ON_GPU)

    def export_plan(self, format: str, precision: str) -> Plan:
        """Unless `--device` says otherwise, it runs where the source does."""
        on_gpu = (self.situation.request.device or self.situation.entries[0].device) == "cuda"
        if format == "pt2":
            return plain_plan(precision, "cuda" if on_gpu or precision == "tf32" else "cpu")
        if on_gpu and precision in _ON_GPU:
            return _script_on_gpu(format, precision)
        return super().export_plan(format, precision)


def _script_on_gpu(format: str, precision: str) -> Plan:
    amend = {} if precision == "fp32" else {"precision": precision}
    name, exact = f"{format}-{precision}-cuda", exact_plan(format)
    return Plan(name, format, precision, (exact,), options={"device": "cuda"}, amend=amend)
