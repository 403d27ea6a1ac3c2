"""One operator's latency from a device profile, for rows of features as PaddleSlim lays them out."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.latency import paddle_kernels as paddle
from modelport.latency.download import open_profile
from modelport.latency.kernel import Kernel, with_footprint
from modelport.latency.predict import Estimator
from modelport.latency.profile import ONNX_RUNTIME, is_profile
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array

_FEATURES = {
    "conv2d_fp32": "batch, input channels, output channels, kernel, groups, stride, padding, input area, output area",
    "conv2d_int8": "batch, inputs of a group, outputs, kernel, groups, stride, padding, output area, FLOPs, weights",
    "matmul": "rows, inputs, outputs, FLOPs, weights",
    "pool2d": "batch, channels, kernel, stride, padding, input area, output area, 1 if it averages",
    "elementwise": "the first operand's C, H and W, the batch or 0, and the second's C, H and W",
    "concat": "batch, area, and each input's channels",
}


class OpPredictor:
    def __init__(self, op_type: str, location: str | os.PathLike[str], data_type: str) -> None:
        self._op, self._int8 = op_type, data_type == "int8"
        self._family = next(
            (name for name in ("conv2d", "matmul", "pool2d", "elementwise", "concat") if name in op_type), op_type
        )
        if self._family not in ("conv2d", *_FEATURES, *paddle.SAME_SHAPE):
            raise InputError(
                f'There is no predictor for "{op_type}". Try conv2d, matmul, pool2d, concat or an activation.'
            )
        if os.path.isdir(location):  # noqa: PTH112 - it may be a URL
            found = [path for path in sorted(Path(location).iterdir()) if path.is_file() and is_profile(path)]
            if len(found) != 1:
                raise InputError(
                    f"{location} holds {len(found)} device profiles. Name one; modelport latency import makes one from "
                    "a PaddleSlim table. Pickled predictors are never loaded."
                )
            location = found[0]
        self._estimator = Estimator(open_profile(location))

    def predict(self, rows: Sequence[Sequence[float]]) -> Array:
        """Milliseconds for each row."""
        try:
            kernels = [self._kernel([int(value) for value in row]) for row in rows]
            if any(kernel.doubt or min(kernel.sizes.values()) < 0 or not kernel.sizes["work"] for kernel in kernels):
                raise ValueError
        except (ValueError, TypeError, IndexError, ArithmeticError):
            key = f"conv2d_{'int8' if self._int8 else 'fp32'}" if self._family == "conv2d" else self._family
            raise InputError(
                f"predict takes a list of rows. For {self._op} each is: {_FEATURES.get(key, 'N, C, H, W')}."
            ) from None
        is_ours = self._estimator.profile.runtime == ONNX_RUNTIME
        ms, bases = self._estimator.times(
            [with_footprint([each])[0] if is_ours else paddle.plain(each) for each in kernels]
        )
        if "unknown" in bases or (self._int8 and self._family == "conv2d" and "similar" in bases):
            raise InputError(f"The profile has no timing of {self._op}{' in int8' * self._int8}. Use one that has.")
        return np.asarray(ms)

    def _kernel(self, row: list[int]) -> Kernel:
        block = self._estimator.profile.block
        if self._family == "conv2d":
            if self._int8:
                batch, inputs, outputs, kernel, groups, stride, padding, area, _, _ = row
                inputs, before = inputs * groups, area * stride**2
            else:
                batch, inputs, outputs, kernel, groups, stride, padding, before, area = row
            shapes = (batch, inputs, *_sides(before)), (outputs, inputs // groups, kernel, kernel)
            return paddle.conv2d(*shapes, (batch, outputs, *_sides(area)), padding, stride, 1, self._int8, block)
        if self._family == "matmul":
            return paddle.matmul((abs(row[0]), row[1]), (row[1], row[2]), False)
        if self._family == "pool2d":
            batch, channels, kernel, stride, _, before, area, averages = row
            source, result = ((batch, channels, *_sides(each)) for each in (before, area))
            return paddle.pool2d(source, result, kernel, stride, area == 1, not averages, block)
        if self._family == "concat":
            return paddle.concat([(row[0], channels, *_sides(row[1])) for channels in row[2:] if channels], 1)
        if self._family == "elementwise":
            first, second = ([1, *(size or 1 for size in part)] for part in (row[:3], row[4:7]))
            found: Any = paddle.elementwise(self._op, first, second)
            return found or paddle.node(self._op, [first], [first])
        shape = [abs(size) for size in row[:4] if size]
        return paddle.node(paddle.SAME_SHAPE[self._op], [shape], [shape])


def _sides(area: int) -> tuple[int, int]:
    """The squarest height and width with this area."""
    height = next(side for side in range(math.isqrt(area), 0, -1) if area % side == 0) if area > 0 else 0
    return height, area // height
