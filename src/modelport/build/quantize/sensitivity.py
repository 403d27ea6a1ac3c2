"""How much each layer's quantization harms the outputs, measured within a quota of calls."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from modelport.build.core.job import Job
from modelport.build.quantize.cases import Call, Quota
from modelport.build.quantize.forecast import noise_shares, statistics_for
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array, Case, read_case

_FEW_CASES = 4
_MOST_CASES = 16  # Where a case gives only a handful of numbers, as a classifier's does.
_MANY_VALUES = 200


def measure_harm(
    with_only: Callable[[Sequence[int]], Call],
    count: int,
    job: Job,
    paths: Sequence[Path],
    quota: Quota,
    opening: float = 0.0,
) -> Array:
    """[layers, outputs]: noise over signal with only that layer quantized.

    `with_only` gives such a model, at the cost of so many calls for `opening` it. The first few `paths` are used, so
    they should be those that suffer most: a layer may be harmless on typical inputs and clip or saturate on rare ones.
    Of fewer than eight, the smallest go first. With no quota even for one, neighbours are measured together.
    """
    in_float, statistics = with_only([]), statistics_for(job)
    cases: list[Case] = []
    values = 0
    for path in sorted(paths, key=lambda path: path.stat().st_size) if len(paths) < 8 else paths:
        if cases and (opening + len(cases) + 1) * (count + 1) > quota.left:
            break
        case = read_case(path)
        outputs = in_float(case.inputs)
        cases.append(Case(case.inputs, dict(zip(case.outputs, outputs, strict=True))))
        values += min(array.size for array in outputs)
        if len(cases) >= (_FEW_CASES if values > _MANY_VALUES else _MOST_CASES):
            break
    harm = np.zeros((count, len(cases[0].outputs)))
    for group in groups_within(count, opening + len(cases), quota):
        tell(f"measuring the noise of layer {group.start + 1} of {count}")
        call = with_only(group)
        answers = [dict(zip(case.outputs, call(case.inputs), strict=True)) for case in cases]
        harm[group] = noise_shares(statistics, cases, answers) / len(group)
    return harm


def groups_within(count: int, calls: float, quota: Quota, most: float = math.inf) -> Iterator[range]:
    """So many layers in the smallest groups that the quota allows, if each group takes so many `calls`."""
    size = int(min(max(1, math.ceil(count * calls / max(quota.left, calls))), most))
    for start in range(0, count, size):
        quota.spend(calls)
        yield range(start, min(count, start + size))
