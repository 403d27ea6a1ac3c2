"""Check the flags that are for Paddle-Lite, before any model is loaded."""

import dataclasses

from modelport.build.core.request import Request
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.paddle.lite_programs import cannot_run, check_out_type, check_targets, find_opt


def check_request(request: Request) -> Request:
    targets, out_type = request.valid_targets, request.optimize_out_type
    if "paddle-lite" not in request.formats:
        if targets or out_type:
            raise InputError("--valid-targets and --optimize-out-type are for Paddle-Lite. Add --to paddle-lite.")
        return request
    targets, out_type = targets and check_targets(targets), out_type and check_out_type(out_type)
    if request.search and targets and (reason := cannot_run(targets)):
        raise InputError(f"optimize has to time each candidate, but {reason}. Use export.")
    if "fp16" in request.precisions and not request.search and "arm" not in (targets or "arm"):
        raise InputError(f"Paddle-Lite has fp16 kernels for arm, and none for {targets}. Drop fp16.")
    find_opt()
    return dataclasses.replace(request, valid_targets=targets, optimize_out_type=out_type)
