"""The candidates that an exported program gives on a device: as it is or compiled, and each replayed as a graph."""

import dataclasses
import os
import shutil
from collections.abc import Iterator

from modelport.build.core.plan import Plan, ending, exact_plan
from modelport.build.search.planner import Situation
from modelport.runtime.engines.runner import COMPILED, GRAPHS, ROUNDED_LENGTHS, TF32

_PRECISIONS = ("fp16", "bf16", "tf32", "fp32")  # The likeliest to win comes first.
_RANK = 1
LOST = ("failed", "rejected")
# What is left untried once a candidate has been timed, by the share of that one's time that each might take at best.
# fp32 has no casts, which tells in a small model. Inductor's kernels are not always faster than torch's own.
_EXACT_SHARE = _UNCOMPILED_SHARE = 0.8


def plain_plan(precision: str, device: str) -> Plan:
    exact = exact_plan("pt2")
    if (precision, device) == ("fp32", "cpu"):
        return exact
    options: dict[str, object] = {} if device == "cpu" else {"device": device}
    options |= {TF32: True} if precision == "tf32" else {}
    endings = ending("pt2-half", precision=precision) if precision in ("fp16", "bf16") else Plan.endings
    name = f"pt2-{precision}" if device == "cpu" else f"pt2-{precision}-{device}"
    return Plan(name, "pt2", precision, (exact,), endings, options)


def compiled_plan(base: Plan) -> Plan:
    """Its base is verified first, and that is what runs where the package is missing."""
    compiler = os.environ.get("CXX", "g++")
    obstacle = None if shutil.which(compiler) else f"it needs a C++ compiler, and there is no {compiler}"
    return dataclasses.replace(_with(base, "compiled", {COMPILED: True}), obstacle=obstacle)


def _with(base: Plan, suffix: str, options: dict[str, object]) -> Plan:
    return Plan(f"{base.name}-{suffix}", base.format, base.precision, (base,), options=base.options | options)


def device_plans(situation: Situation, device: str) -> Iterator[Plan]:
    plans: list[Plan] = []
    for precision in _PRECISIONS:
        plain = plain_plan(precision, device)
        compiled = compiled_plan(plain)
        plans += [*_graph_plans(situation, compiled), *_graph_plans(situation, plain), compiled, plain]
    # Compiling is slow, so the first that stands sets the pace for the others.
    standing = (plan for plan in plans if situation.status(plan.name) not in (*LOST, "skipped"))
    pacer = next((plan for plan in standing if plan.options.get(GRAPHS) and situation.measure(plan.name)), None)
    for plan in plans:
        share = _share(plan, pacer) if pacer and plan is not pacer else 0.0
        best_case = share * situation.measure(pacer.name) if pacer else 0.0
        yield dataclasses.replace(plan, rank=_RANK, best_case=best_case)


def _share(plan: Plan, pacer: Plan) -> float:
    is_compiled, has_graphs = bool(plan.options.get(COMPILED)), bool(plan.options.get(GRAPHS))
    if not has_graphs:
        return 1.0
    if is_compiled and not pacer.options.get(COMPILED):
        return 0.0
    if plan.precision == pacer.precision:
        return _UNCOMPILED_SHARE
    return _EXACT_SHARE if plan.is_exact and is_compiled == bool(pacer.options.get(COMPILED)) else 1.0


def _graph_plans(situation: Situation, base: Plan) -> Iterator[Plan]:
    """On the few shapes that are timed, rounding only costs. So lengths stay as they are only if it fails the gate."""
    if masks := situation.padding_masks():
        yield (padded := _with(base, "graphs-padded", {GRAPHS: True, ROUNDED_LENGTHS: masks}))
        if situation.status(padded.name) not in LOST:
            return
    yield _with(base, "graphs", {GRAPHS: True})
