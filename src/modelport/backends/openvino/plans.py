"""The OpenVINO candidates."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from modelport.backends.onnx.plans import DYNAMIC, PLAIN, all_layers
from modelport.search.plan import Plan, ending, exact_plan
from modelport.search.planner import Planner

_PLAIN = exact_plan("openvino", rank=20)
_NNCF = Plan("openvino-int8", "openvino", "int8", (_PLAIN,), ending("int8-nncf"), rank=30, has_draft=True)
_WEIGHTS_ONLY = ending("int8-nncf", weights_only=True)
_IN_BF16 = {"compute": "bf16"}
_MORE_GAIN = 1.15  # How much more int8 may do for OpenVINO than it did for ONNX Runtime, on the same instructions.


class OpenVinoPlanner(Planner):
    def search_plans(self) -> Iterator[Plan]:
        situation = self.situation
        request, has_bf16 = situation.request, situation.cpu.has_bf16
        yield _PLAIN
        if has_bf16 or "bf16" in request.precisions:
            yield dataclasses.replace(self.export_plan("openvino", "bf16"), rank=25)
        if request.gate.max_drop is not None and situation.is_convolutional:
            yield all_layers(_NNCF)
        if has_bf16 and "bf16" in (request.precisions or ("bf16",)):
            # The layers that stay in float take half the time.
            in_bf16 = ending("int8-nncf", **_IN_BF16)
            yield dataclasses.replace(_NNCF, name="openvino-int8-bf16", endings=in_bf16, options=_IN_BF16)
        else:
            yield dataclasses.replace(_NNCF, best_case=self._int8_at_best())
        if request.objective == "size":
            yield Plan("openvino-int8-weights", "openvino", "int8", (_PLAIN,), _WEIGHTS_ONLY)
        if request.objective == "size" or "fp16" in request.precisions:
            yield self.export_plan("openvino", "fp16")

    def _int8_at_best(self) -> float:
        """Even NNCF's draft is slow to make. For convolutions, or with instructions for bf16, only trying will tell."""
        situation = self.situation
        in_float = situation.measure(PLAIN.name)
        if situation.is_convolutional or situation.cpu.has_bf16 or not in_float:
            return 0.0
        return situation.measure(_PLAIN.name) * situation.draft_measure(DYNAMIC.name) / in_float / _MORE_GAIN

    def export_plan(self, format: str, precision: str) -> Plan:
        if precision == "int8":
            return Plan(_NNCF.name, format, precision, (_PLAIN,), (*_NNCF.endings, *_WEIGHTS_ONLY))
        if precision == "bf16":
            lacking = "this CPU has no bf16 instructions, so OpenVINO would compute in fp32 here"
            cannot_run = None if self.situation.cpu.has_bf16 else lacking
            return Plan("openvino-bf16", format, precision, (_PLAIN,), options=_IN_BF16, cannot_run=cannot_run)
        return super().export_plan(format, precision)
