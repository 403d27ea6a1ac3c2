"""The ONNX candidates."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from modelport.build.core.plan import Move, Plan, Route, ending, exact_plan
from modelport.build.reference.code import Code
from modelport.build.search.planner import Planner, Situation
from modelport.build.targets.platforms import emulator_for
from modelport.runtime.engines.onnx.kernels import chosen_path, why_no_kernels
from modelport.runtime.engines.runner import KERNELS

PLAIN = exact_plan("onnx", rank=0)
FUSED = Plan("onnx-fp32-fused", "onnx", bases=(PLAIN,), endings=ending("fuse"), rank=5)
DYNAMIC = Plan("onnx-int8", "onnx", "int8", (FUSED, PLAIN), ending("int8-dynamic"), rank=10, has_draft=True)
_STATIC = Plan("onnx-int8-static", "onnx", "int8", (PLAIN,), ending("int8-static"), rank=10, has_draft=True)
_STOCK = Plan("onnx-int8-stock", "onnx", "int8", (PLAIN,), ending("int8-stock"), rank=40)
_BLOCKWISE = Plan("onnx-int8-blockwise", "onnx", "int8", (FUSED, PLAIN), ending("int8-blockwise"), rank=45)

_LOST = ("rejected", "failed", "skipped")
_WITH_KERNELS = {KERNELS: True}
_FP32_KERNELS = Plan("onnx-fp32-kernels", "onnx", "fp32", (PLAIN,), ending("kernels"), _WITH_KERNELS, rank=4)
_BF16_KERNELS = Plan("onnx-bf16-kernels", "onnx", "bf16", (PLAIN,), ending("kernels", precision="bf16"), _WITH_KERNELS)
MIXED = Plan("onnx-int8-kernels", "onnx", "int8", (PLAIN,), options=_WITH_KERNELS, rank=2)

# The most that each is expected to gain over the plain export: any exact graph, and the runtime's own int8 on a CPU
# with and without instructions for it. They count only once the kernels have been timed, and so are there to beat.
_EXACT_GAIN = 1.8
_INT8_GAIN = 3.3
_INT8_GAIN_SATURATING = 2.0
_HOPELESS_DB = 5.0  # How far below the gate a draft has to be, since it is measured on few samples.
_CAREFUL_DB = 5.0  # How much quieter a second search has to be.
# The most that the stock recipe gains in the operators that it changes, whose weights take a quarter of the memory.
_STOCK_GAINS = {"MatMul": 4.0, "FusedMatMul": 4.0, "Gemm": 4.0, "FusedGemm": 4.0, "LSTM": 4.0}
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
        to_beat = situation.measure(PLAIN.name) if has_timed_kernels(situation) else 0.0
        exact, int8 = to_beat / _EXACT_GAIN, to_beat / int8_gain(situation)
        yield PLAIN
        yield from self._kernel_plans(exact)
        for precision in ("fp16", "bf16"):  # On a CPU these seldom win on speed.
            if precision in request.precisions or (for_size and precision == "fp16"):
                yield self.export_plan("onnx", precision)
        if situation.is_language_model and situation.has_kv_cache and not (request.thorough or self._why_no_kernels()):
            return  # The others would lose the KV cache.
        yield dataclasses.replace(FUSED, best_case=exact)
        yield from self._with_variants(
            dataclasses.replace(_STATIC if situation.is_convolutional else DYNAMIC, best_case=int8)
        )
        draft = situation.draft_measure(DYNAMIC.name) or int8
        if situation.is_convolutional:
            yield dataclasses.replace(DYNAMIC, rank=40, best_case=int8)
        if not for_size:
            yield dataclasses.replace(_STOCK, best_case=self._stock_at_best(), obstacle=self._why_not_stock())
        if not (for_size or situation.is_convolutional):
            yield dataclasses.replace(_BLOCKWISE, best_case=_BLOCKWISE_AT_BEST * draft)
        if for_size:
            yield dataclasses.replace(_BLOCKWISE, bases=(PLAIN,), endings=ending("int8-blockwise", embeddings=True))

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
            yield from self._with_variants(
                dataclasses.replace(MIXED, endings=ending("int8-kernels", path=self._kernels_path()))
            )
        yield dataclasses.replace(_FP32_KERNELS, best_case=exact_at_best)
        if "bf16" in request.precisions:
            yield _BF16_KERNELS

    def _in_groups(self, name: str, precision: str) -> Plan:
        obstacle = self._why_no_kernels() or (
            None if self.situation.has_kv_cache else "the model's export has no KV cache"
        )
        steps = ending("groups", precision=precision, path=None if obstacle else self._kernels_path())
        return Plan(name, "onnx", precision, (PLAIN,), steps, _WITH_KERNELS, rank=MIXED.rank, obstacle=obstacle)

    def _why_no_kernels(self) -> str | None:
        elsewhere = self.situation.elsewhere
        return why_no_kernels() or (emulator_for(elsewhere.name).why_no_kernels() if elsewhere else None)

    def _kernels_path(self) -> str:
        return self.situation.elsewhere.kernels_path if self.situation.elsewhere else chosen_path()

    def _stock_at_best(self) -> float:
        """By the plain graph's profile. In matrix products it has the draft's kernels, in a less fused graph."""
        situation = self.situation
        plain, draft = situation.measure(PLAIN.name), situation.draft_measure(DYNAMIC.name)
        if not (plain and (draft or situation.measure(MIXED.name))):
            return 0.0
        if not (shares := situation.operator_shares(PLAIN.name)):
            return 0.0
        saved = {kind: plain * shares.get(kind, 0) * (1 - 1 / gain) for kind, gain in _STOCK_GAINS.items()}
        return max(plain - sum(saved.values()), draft - saved["LSTM"])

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
        if plan.endings[0][0].step == "int8-kernels" and situation.status(careful.name) in _LOST:
            yield _variant(plan, "wide", careful.best_case, without_int8=True)

    def export_plan(self, format: str, precision: str) -> Plan:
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


def has_timed_kernels(situation: Situation) -> bool:
    """Once their widest mix is rejected, they are nothing to beat."""
    is_lost = situation.status(MIXED.name) in ("failed", "skipped") or situation.status(f"{MIXED.name}-wide") in _LOST
    return bool(situation.measure(MIXED.name)) and not is_lost


def int8_gain(situation: Situation) -> float:
    return _INT8_GAIN_SATURATING if situation.cpu.saturates_int8 else _INT8_GAIN


def _amended(plan: Plan, **options: Any) -> tuple[Route, ...]:
    last = plan.endings[0][0]
    return ending(last.step, **last.options, **options)


def _variant(plan: Plan, suffix: str, best_case: float, **options: Any) -> Plan:
    endings = _amended(plan, **options)
    return Plan(f"{plan.name}-{suffix}", "onnx", plan.precision, plan.bases, endings, plan.options, best_case=best_case)


def all_layers(plan: Plan) -> Plan:
    """Where the task metric decides, no layer need stay in float for the sake of the SNR."""
    whole = _amended(plan, all_layers=True)
    return dataclasses.replace(plan, name=f"{plan.name}-full", endings=whole, rank=plan.rank - 1)
