"""How much each layer's quantization harms the outputs, measured within a time limit."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from modelport.build.core.job import Job
from modelport.build.quantize.cases import Call, Clock
from modelport.build.quantize.forecast import noise_shares, statistics_for
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array, Case, read_case

_FEW_CASES = 4
_MOST_CASES = 16  # Where a case gives only a handful of numbers, as a classifier's does.
_MANY_VALUES = 200


def measure_harm(
    with_only: Callable[[Sequence[int]], Call], count: int, job: Job, paths: Sequence[Path], clock: Clock
) -> Array:
    """[layers, outputs]: noise over signal with only that layer quantized. `with_only` gives such a model.

    The first few `paths` are used, so they should be those that suffer most: a layer may be harmless on typical inputs
    and clip or saturate on rare ones. Of fewer than eight, the smallest go first. With no time even for one,
    neighbours are measured together.
    """
    in_float, statistics = with_only([]), statistics_for(job)
    cases: list[Case] = []
    budget, spent, values = clock.left, 0.0, 0
    for path in sorted(paths, key=lambda path: path.stat().st_size) if len(paths) < 8 else paths:
        case, started = read_case(path), time.monotonic()
        outputs = in_float(case.inputs)
        took = time.monotonic() - started
        if cases and (spent + took) * (count + 1) > budget:
            break
        cases.append(Case(case.inputs, dict(zip(case.outputs, outputs, strict=True))))
        spent += took
        values += min(array.size for array in outputs)
        if len(cases) >= (_FEW_CASES if values > _MANY_VALUES else _MOST_CASES):
            break
    harm = np.zeros((count, len(cases[0].outputs)))
    start = 0
    while start < count:
        tell(f"measuring the noise of layer {start + 1} of {count}")
        size = math.ceil((count - start) * spent / max(clock.left, spent, 1e-6))
        group, started = range(start, min(count, start + max(1, size))), time.monotonic()
        call = with_only(group)
        answers = [dict(zip(case.outputs, call(case.inputs), strict=True)) for case in cases]
        harm[group] = noise_shares(statistics, cases, answers) / len(group)
        start, spent = group.stop, time.monotonic() - started
    return harm
