"""The routes from a PyTorch model, with their repairs, and the candidates that torch itself runs."""

from collections.abc import Iterator
from typing import Any

from modelport.build.core.plan import Move, Plan, Route, exact_plan
from modelport.build.reference.code import Code
from modelport.build.search.planner import Planner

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
            yield from self.lossy_if_asked(format)
