"""The ONNX candidates."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from modelport.reference.code import Code
from modelport.search.plan import Move, Plan, Route, ending, exact_plan
from modelport.search.planner import Planner

PLAIN = exact_plan("onnx", rank=0)
FUSED = Plan("onnx-fp32-fused", "onnx", bases=(PLAIN,), endings=ending("fuse"), rank=5)
DYNAMIC = Plan("onnx-int8", "onnx", "int8", (FUSED, PLAIN), ending("int8-dynamic"), rank=10, has_draft=True)
_STATIC = Plan("onnx-int8-static", "onnx", "int8", (PLAIN,), ending("int8-static"), rank=10, has_draft=True)
_STOCK = Plan("onnx-int8-stock", "onnx", "int8", (PLAIN,), ending("int8-stock"), rank=40)
_BLOCKWISE = Plan("onnx-int8-blockwise", "onnx", "int8", (FUSED, PLAIN), ending("int8-blockwise"), rank=45)

_HOPELESS_DB = 5.0  # How far below the gate a draft has to be, since it is measured on few samples.
_CAREFUL_DB = 4.0  # How far above the gate a second search aims.
# The least time that each takes, as a multiple of the dynamic quantiser's draft. The stock recipe uses the same
# kernels on a graph that is less fused, and a scale for each block only adds work.
_STOCK_AT_BEST = 1.0
_BLOCKWISE_AT_BEST = 1.1


class OnnxPlanner(Planner):
    @staticmethod
    def routes(framework: str, format: str, code: Code) -> list[Route]:
        if (framework, format) != ("onnx-file", "onnx"):
            return []
        return [(Move("onnx-copy"),), (Move("onnx-copy", {"untouched": True}),)]

    def search_plans(self) -> Iterator[Plan]:
        situation = self.situation
        request, for_size = situation.request, situation.request.objective == "size"
        yield from (PLAIN, FUSED)
        yield from self._with_variants(_STATIC if situation.is_convolutional else DYNAMIC)
        draft = situation.draft_measure(DYNAMIC.name)
        if situation.is_convolutional:
            yield dataclasses.replace(DYNAMIC, rank=40)
        elif not for_size:
            yield dataclasses.replace(_STOCK, best_case=_STOCK_AT_BEST * draft, obstacle=self._why_not_stock())
            yield dataclasses.replace(_BLOCKWISE, best_case=_BLOCKWISE_AT_BEST * draft)
        if for_size:
            yield dataclasses.replace(_BLOCKWISE, bases=(PLAIN,), endings=ending("int8-blockwise", embeddings=True))
        for precision in ("fp16", "bf16"):  # On a CPU these seldom win on speed.
            if precision in request.precisions or (for_size and precision == "fp16"):
                yield self.export_plan("onnx", precision)

    def _why_not_stock(self) -> str | None:
        """The stock recipe rounds as the draft does, and so is as noisy."""
        request, snr_db = self.situation.request, self.situation.draft_snr_db(DYNAMIC.name)
        is_up_to_snr = request.gate.max_drop is None and not request.thorough
        if is_up_to_snr and snr_db is not None and snr_db < request.gate.min_snr - _HOPELESS_DB:
            return f"not tried: plain int8 has about {snr_db:.0f} dB SNR; the gate asks for {request.gate.min_snr:g}"
        return None

    def _with_variants(self, plan: Plan) -> Iterator[Plan]:
        situation, step = self.situation, plan.endings[0][0].step
        yield plan
        if situation.request.gate.max_drop is not None:
            yield all_layers(plan)
        if situation.status(plan.name) == "rejected":
            careful = ending(step, margin_db=_CAREFUL_DB)
            best_case = situation.measure(plan.name)
            yield Plan(f"{plan.name}-careful", "onnx", "int8", plan.bases, careful, best_case=best_case)

    def export_plan(self, format: str, precision: str) -> Plan:
        if precision == "fp32":
            return PLAIN
        steps = [precision]
        if precision == "int8":
            steps = ["int8-dynamic", "int8-blockwise"]
            steps = ["int8-static", *steps] if self.situation.is_convolutional else [*steps, "int8-static"]
        return Plan(f"onnx-{precision}", "onnx", precision, (PLAIN,), tuple((Move(step),) for step in steps))


def all_layers(plan: Plan) -> Plan:
    """Where the task metric decides, no layer need stay in float for the sake of the SNR."""
    whole = ending(plan.endings[0][0].step, all_layers=True)
    return dataclasses.replace(plan, name=f"{plan.name}-full", endings=whole, rank=plan.rank - 1)
