"""The ONNX candidates."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from modelport.backends.onnx import costs
from modelport.backends.onnx.costs import LOST, MIXED_NAME
from modelport.build.core.plan import Move, Plan, Route, ending, exact_plan
from modelport.build.reference.code import Code
from modelport.build.search.planner import Planner
from modelport.build.targets.platforms import emulator_for
from modelport.runtime.engines.onnx.kernels import why_no_kernels
from modelport.runtime.engines.runner import KERNELS

PLAIN = exact_plan("onnx", rank=0)
FUSED = Plan("onnx-fp32-fused", "onnx", bases=(PLAIN,), endings=ending("fuse"), rank=5)
DYNAMIC = Plan("onnx-int8", "onnx", "int8", (FUSED, PLAIN), ending("int8-dynamic"), rank=10, has_draft=True)
_STATIC = Plan("onnx-int8-static", "onnx", "int8", (PLAIN,), ending("int8-static"), rank=10, has_draft=True)
_STOCK = Plan("onnx-int8-stock", "onnx", "int8", (PLAIN,), ending("int8-stock"), rank=40)
_BLOCKWISE = Plan("onnx-int8-blockwise", "onnx", "int8", (FUSED, PLAIN), ending("int8-blockwise"), rank=45)

_WITH_KERNELS = {KERNELS: True}
_FP32_KERNELS = Plan("onnx-fp32-kernels", "onnx", "fp32", (PLAIN,), ending("kernels"), _WITH_KERNELS, rank=4)
_BF16_KERNELS = Plan("onnx-bf16-kernels", "onnx", "bf16", (PLAIN,), ending("kernels", precision="bf16"), _WITH_KERNELS)
MIXED = Plan(MIXED_NAME, "onnx", "int8", (PLAIN,), ending("int8-kernels"), _WITH_KERNELS, rank=2)

# The most that any exact graph is expected to gain over the plain export. Like the gains of int8, it counts only once
# the kernels have been timed, and so are there to beat.
_EXACT_GAIN = 1.8
_FUSED_GAIN = 1.2  # The same for a convolutional network's layers that int8 leaves alone.
_HOPELESS_DB = 5.0  # How far below the gate a draft has to be, since it is measured on few samples.
_CAREFUL_DB = 5.0  # How much quieter a second search has to be.
# The least time that it takes, as a multiple of the dynamic quantizer's draft: a scale for each block only adds work.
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
        to_beat = situation.measure(PLAIN.name) if costs.has_timed_kernels(situation) else 0.0
        exact, int8 = to_beat / _EXACT_GAIN, to_beat / costs.int8_gain(situation)
        yield PLAIN
        yield from self._kernel_plans(exact)
        for precision in ("fp16", "bf16"):  # On a CPU these seldom win on speed.
            if precision in request.precisions or (for_size and precision == "fp16"):
                yield self.export_plan("onnx", precision)
        if situation.is_language_model and situation.has_kv_cache and not (request.thorough or self._why_no_kernels()):
            return  # The others would lose the KV cache.
        yield dataclasses.replace(FUSED, best_case=exact)
        if situation.is_convolutional:
            yield from self._with_variants(self._after_the_kernels(_STATIC, to_beat, int8))
            saved = costs.saved_by_int8(situation) if to_beat else None
            int8 = int8 if saved is None else max(int8, (to_beat - saved) / _FUSED_GAIN)
            yield dataclasses.replace(self._after_the_kernels(DYNAMIC, to_beat, int8), rank=40)
        else:
            yield from self._with_variants(self._after_the_kernels(DYNAMIC, to_beat, int8))
        draft = situation.draft_measure(DYNAMIC.name) or int8
        if not for_size:
            yield dataclasses.replace(_STOCK, best_case=self._stock_at_best(), obstacle=self._why_not_stock())
        if not (for_size or situation.is_convolutional):
            yield dataclasses.replace(_BLOCKWISE, best_case=_BLOCKWISE_AT_BEST * draft)
        if for_size:
            yield dataclasses.replace(_BLOCKWISE, bases=(PLAIN,), endings=ending("int8-blockwise", embeddings=True))

    def _after_the_kernels(self, plan: Plan, in_float: float, in_int8: float) -> Plan:
        """Their mix is quick to find, and tells how much of the model the gate allows in int8."""
        situation = self.situation
        in_float = situation.measure(plan.bases[0].name) or in_float
        in_int8 = situation.draft_measure(plan.name) or in_int8
        return dataclasses.replace(
            plan, best_case=costs.within_the_gate(situation, in_float, in_int8), waits_for=MIXED_NAME
        )

    def _kernel_plans(self, exact_at_best: float) -> Iterator[Plan]:
        """Only in groups do they make a file smaller, so the others are not for the objective `size`."""
        request, obstacle, has_kv_cache = self.situation.request, self._why_no_kernels(), self.situation.has_kv_cache
        for precision in ("int8",) * has_kv_cache + ("int4",) * ("int4" in request.precisions):
            yield from self._with_variants(self._in_groups(f"onnx-{precision}-kernels", precision))
        if request.objective == "size":
            return
        if obstacle:
            yield from (dataclasses.replace(plan, obstacle=obstacle) for plan in (MIXED, _FP32_KERNELS))
            return
        if not has_kv_cache:
            has_draft = not costs.are_kernels_sure_to_gain(self.situation)
            yield from self._with_variants(dataclasses.replace(MIXED, has_draft=has_draft))
        yield dataclasses.replace(_FP32_KERNELS, best_case=exact_at_best)
        if "bf16" in request.precisions:
            yield _BF16_KERNELS

    def _in_groups(self, name: str, precision: str) -> Plan:
        obstacle = self._why_no_kernels() or (
            None if self.situation.has_kv_cache else "the model's export has no KV cache"
        )
        steps = ending("groups", precision=precision)
        return Plan(name, "onnx", precision, (PLAIN,), steps, _WITH_KERNELS, rank=MIXED.rank, obstacle=obstacle)

    def _why_no_kernels(self) -> str | None:
        elsewhere = self.situation.elsewhere
        return why_no_kernels() or (emulator_for(elsewhere.name).why_no_kernels() if elsewhere else None)

    def _stock_at_best(self) -> float:
        """By the plain graph's profile. In matrix products it has the draft's kernels, in a less fused graph."""
        situation = self.situation
        plain, draft = situation.measure(PLAIN.name), situation.draft_measure(DYNAMIC.name)
        if not (plain and (draft or situation.measure(MIXED.name))):
            return 0.0
        in_products, in_lstms = costs.saved_by_int8(situation), costs.saved_by_int8(situation, ("LSTM",))
        if in_products is None or in_lstms is None:
            return 0.0
        return max(plain - in_products - in_lstms, draft - in_lstms)

    def _why_not_stock(self) -> str | None:
        """The stock recipe rounds as the draft does, and so is as noisy."""
        request, snr_db = self.situation.request, self.situation.draft_snr_db(DYNAMIC.name)
        is_up_to_snr = request.gate.max_drop is None and not request.thorough
        if is_up_to_snr and snr_db is not None and snr_db < request.gate.min_snr - _HOPELESS_DB:
            return f"not tried: plain int8 has about {snr_db:.0f} dB SNR; the gate asks for {request.gate.min_snr:g}"
        return None

    def _with_variants(self, plan: Plan) -> Iterator[Plan]:
        situation = self.situation
        yield plan
        if situation.request.gate.max_drop is not None:
            yield all_layers(plan)
        if situation.status(plan.name) != "rejected":
            return
        careful = _variant(plan, "careful", situation.measure(plan.name), quieter_db=_CAREFUL_DB)
        yield careful
        if plan.endings[0][0].step == "int8-kernels" and situation.status(careful.name) in LOST:
            yield _variant(plan, "wide", careful.best_case, without_int8=True)

    def export_plan(self, format: str, precision: str) -> Plan:
        if self.situation.request.with_kernels:
            return self._with_kernels(precision)
        if precision == "fp32":
            return PLAIN
        steps = [precision]
        if precision == "int8":
            steps = ["int8-dynamic", "int8-blockwise"]
            steps = ["int8-static", *steps] if self.situation.is_convolutional else [*steps, "int8-static"]
        plan = Plan(f"onnx-{precision}", "onnx", precision, (PLAIN,), tuple((Move(step),) for step in steps))
        if precision == "int4":
            return self._in_groups(plan.name, precision)
        if precision == "int8" and self.situation.is_language_model:
            grouped = self._in_groups(plan.name, precision)
            return plan if grouped.obstacle else dataclasses.replace(grouped, endings=grouped.endings + plan.endings)
        return plan

    def _with_kernels(self, precision: str) -> Plan:
        """With the quieter mixes that a search would try after a rejection."""
        if precision == "int4" or (precision == "int8" and self.situation.has_kv_cache):
            plan = self._in_groups(f"onnx-{precision}-kernels", precision)
        else:
            plan = {"fp32": _FP32_KERNELS, "bf16": _BF16_KERNELS, "int8": MIXED}[precision]
        endings = plan.endings + _amended(plan, quieter_db=_CAREFUL_DB) * precision.startswith("int")
        endings += _amended(plan, without_int8=True) * (plan is MIXED)
        return dataclasses.replace(plan, endings=endings, obstacle=plan.obstacle or self._why_no_kernels())


def _amended(plan: Plan, **options: Any) -> tuple[Route, ...]:
    last = plan.endings[0][0]
    return ending(last.step, **last.options, **options)


def _variant(plan: Plan, suffix: str, best_case: float, **options: Any) -> Plan:
    endings = _amended(plan, **options)
    return Plan(f"{plan.name}-{suffix}", "onnx", plan.precision, plan.bases, endings, plan.options, best_case=best_case)


def all_layers(plan: Plan) -> Plan:
    """Where the task metric decides, no layer need stay in float for the sake of the SNR."""
    whole = _amended(plan, all_layers=True)
    return dataclasses.replace(plan, name=f"{plan.name}-full", endings=whole, rank=plan.rank - 1, best_case=0.0)
