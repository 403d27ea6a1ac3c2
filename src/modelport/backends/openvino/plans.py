"""The OpenVINO candidates."""

import dataclasses
from collections.abc import Iterator

from modelport.backends.onnx.costs import MIXED_NAME, has_timed_kernels, int8_gain, within_the_gate
from modelport.backends.onnx.plans import DYNAMIC, FUSED, PLAIN, all_layers
from modelport.build.core.plan import Plan, ending, exact_plan
from modelport.build.search.planner import Planner

_PLAIN = exact_plan("openvino", rank=20)
_NNCF = Plan(
    "openvino-int8", "openvino", "int8", (_PLAIN,), ending("int8-nncf"), rank=30, has_draft=True, waits_for=MIXED_NAME
)
_WEIGHTS_ONLY = ending("int8-nncf", weights_only=True)
_BF16, _IN_BF16 = "openvino-bf16", {"compute": "bf16"}
# The most that int8 is expected to gain, for convolutions and for other models: over bf16, and over fp32 on a CPU
# with and without instructions for int8.
_OVER_BF16 = {True: 2.2, False: 1.6}
_OVER_FP32 = 4.0
_OVER_FP32_SATURATING = 2.5
_MORE_GAIN = 1.15  # How much more it may do for OpenVINO's matrix products than it did for ONNX Runtime's.


class OpenVinoPlanner(Planner):
    def search_plans(self) -> Iterator[Plan]:
        situation = self.situation
        request, has_bf16 = situation.request, situation.cpu.has_bf16
        yield _PLAIN
        if has_bf16 or "bf16" in request.precisions:
            yield dataclasses.replace(self.export_plan("openvino", "bf16"), rank=25)
        if request.gate.max_drop is not None and situation.is_convolutional:
            yield dataclasses.replace(all_layers(_NNCF), best_case=self._int8_at_best())
        if has_bf16 and "bf16" in (request.precisions or ("bf16",)) and situation.status(_BF16) != "rejected":
            # The layers that stay in float take half the time.
            in_bf16 = ending("int8-nncf", **_IN_BF16)
            nncf = dataclasses.replace(_NNCF, name="openvino-int8-bf16", endings=in_bf16, options=_IN_BF16)
        else:
            nncf = _NNCF
        yield dataclasses.replace(nncf, best_case=self._mix_at_best(nncf))
        if request.objective == "size":
            yield Plan("openvino-int8-weights", "openvino", "int8", (_PLAIN,), _WEIGHTS_ONLY)
        if request.objective == "size" or "fp16" in request.precisions:
            yield self.export_plan("openvino", "fp16")

    def _mix_at_best(self, plan: Plan) -> float:
        situation = self.situation
        in_float = min(filter(None, (situation.measure(_PLAIN.name), self._in_bf16())), default=0.0)
        return within_the_gate(situation, in_float, situation.draft_measure(plan.name) or self._int8_at_best())

    def _in_bf16(self) -> float:
        """Where bf16 alone is too noisy, so is any mix with it."""
        return 0.0 if self.situation.status(_BF16) == "rejected" else self.situation.measure(_BF16)

    def _int8_at_best(self) -> float:
        situation = self.situation
        in_fp32, in_bf16 = situation.measure(_PLAIN.name), self._in_bf16()
        if situation.request.objective == "size":
            return in_fp32 / 4
        if in_bf16:
            return min(in_bf16, in_fp32) / _OVER_BF16[situation.is_convolutional]
        if has_timed_kernels(situation):
            return in_fp32 / int8_gain(situation)
        # OpenVINO has fused its graph already, and has to leave in float whichever layers ONNX Runtime does.
        in_onnx = situation.measure(FUSED.name) or situation.measure(PLAIN.name)
        in_onnx_int8 = situation.measure(DYNAMIC.name)
        if in_onnx and in_onnx_int8 and not situation.is_convolutional and not situation.cpu.has_bf16:
            return in_fp32 * in_onnx_int8 / in_onnx / _MORE_GAIN
        return in_fp32 / (_OVER_FP32_SATURATING if situation.cpu.saturates_int8 else _OVER_FP32)

    def export_plan(self, format: str, precision: str) -> Plan:
        if precision == "int8":
            return Plan(_NNCF.name, format, precision, (_PLAIN,), (*_NNCF.endings, *_WEIGHTS_ONLY))
        if precision == "bf16":
            lacking = "this CPU has no bf16 instructions, so OpenVINO would compute in fp32 here"
            cannot_run = None if self.situation.cpu.has_bf16 else lacking
            return Plan(_BF16, format, precision, (_PLAIN,), options=_IN_BF16, cannot_run=cannot_run)
        return super().export_plan(format, precision)
