"""The Paddle-Lite candidates. Each starts from a Paddle program that has passed its gate."""

from __future__ import annotations

import dataclasses

from modelport.backends.paddle.lite.programs import OUT_TYPES, cannot_run
from modelport.core.request import Request
from modelport.search.plans import Move, Plan, exact_plan, lossy_plan

FORMAT = "paddle-lite"


def lineage(request: Request, precision: str) -> list[Plan]:
    """The plans that have to pass first, in order, and last the candidate itself. A search needs one that runs here."""
    targets = request.valid_targets or ("x86" if request.search else "arm")
    before = [exact_plan("paddle"), *([lossy_plan("paddle", "int8", True)] if precision == "int8" else [])]
    built = {"valid_targets": targets, "optimize_out_type": request.optimize_out_type or OUT_TYPES[0]}
    move = Move(FORMAT, built | {"precision": precision})
    plan = Plan(f"{FORMAT}-{precision}", FORMAT, precision, (before[-1].name,), ((move,),), built)
    return [*before, dataclasses.replace(plan, cannot_run=cannot_run(targets))]
