"""The routes from a Paddle model, and the candidates that Paddle Inference and Paddle-Lite run."""

import dataclasses
from collections.abc import Iterator

from modelport.build.core.plan import Move, Plan, Route, ending, exact_plan
from modelport.build.reference.code import Code
from modelport.build.search.planner import Planner
from modelport.runtime.engines.paddle.lite_programs import OUT_TYPES, cannot_run

_PLAIN = exact_plan("paddle", rank=70)
_INT8 = Plan("paddle-int8", "paddle", "int8", (_PLAIN,), ending("int8-paddle"), {"int8": True})
_LITE = "paddle-lite"
_SAVED: dict[str, list[Move]] = {
    "paddle-layer": [Move("paddle-save"), Move("paddle-save", {"legacy": True})],
    "paddle-file": [Move("paddle-copy")],
}


class PaddlePlanner(Planner):
    @staticmethod
    def routes(framework: str, format: str, code: Code) -> list[Route]:
        saved = _SAVED.get(framework, [])
        if format == "onnx":
            return [(move, Move("paddle-onnx")) for move in saved]
        if format == "paddle" and saved:  # A .pdmodel comes first, since int8 and Paddle-Lite take no other program.
            return [(saved[0], Move("paddle-legacy")), *((move,) for move in reversed(saved))]
        return []

    def search_plans(self) -> Iterator[Plan]:
        yield _PLAIN
        yield from self.lossy_if_asked("paddle")
        # Only fp32 is right on x86. Its calls cross to another process, so it is tried only when asked for.
        if _LITE in self.situation.request.formats:
            yield dataclasses.replace(self.export_plan(_LITE, "fp32"), rank=95)

    def export_plan(self, format: str, precision: str) -> Plan:
        program = _INT8 if precision == "int8" else _PLAIN
        if format != _LITE:
            return program
        request = self.situation.request
        targets = request.valid_targets or ("x86" if request.search else "arm")  # A search needs one that runs here.
        options = {"valid_targets": targets, "optimize_out_type": request.optimize_out_type or OUT_TYPES[0]}
        convert = ending(_LITE, precision=precision, **options)
        return Plan(
            f"{_LITE}-{precision}", _LITE, precision, (program,), convert, options, cannot_run=cannot_run(targets)
        )
