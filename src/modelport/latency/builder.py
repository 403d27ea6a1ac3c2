"""Write a random network quickly: its weights are stretches of one file of noise."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

T = TypeVar("T")

NOISE = "noise"
_INLINE = 1024
_SPREAD = 0.02  # With biases, it keeps values clear of overflow, and of the subnormals that some CPUs crawl on.


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def write_noise(folder: Path, size: int) -> None:
    block = (_SPREAD * np.random.default_rng(0).standard_normal(1 << 18, np.float32)).tobytes()
    with (folder / NOISE).open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)


class TooLarge(Exception):
    """The network has outgrown its work or its weights. What was written before still stands."""


class Builder:
    """`work` bounds the multiplications of one call, counting an element that is moved as several."""

    def __init__(self, seed: int, work: float, noise_bytes: int) -> None:
        self.random, self.work, self._noise_bytes = random.Random(seed), work, noise_bytes
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._offset = 0

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def size(self, low: float, high: float, step: int = 1) -> int:
        """Evenly spread over the orders of magnitude, and a multiple of `step`."""
        value = math.exp(self.random.uniform(math.log(low), math.log(max(low, high))))
        return max(step, round(value / step) * step)

    @property
    def spare_weights(self) -> int:
        return (self._noise_bytes - self._offset) // 4

    def input(self, *shape: int, dtype: int = onnx.TensorProto.FLOAT) -> Tensor:
        self._inputs.append(helper.make_tensor_value_info(f"input{len(self._inputs)}", dtype, shape))
        return Tensor(self._inputs[-1].name, shape)

    def weight(self, *shape: int) -> Tensor:
        count, name = math.prod(shape), f"weight{len(self._weights)}"
        if count < _INLINE:
            return self.constant(_SPREAD * np.random.default_rng(len(self._weights)).standard_normal(shape, np.float32))
        if count > self.spare_weights:
            raise TooLarge
        tensor = onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", NOISE), ("offset", self._offset), ("length", 4 * count)):
            tensor.external_data.add(key=key, value=str(value))
        self._offset += -(-4 * count // 4096) * 4096
        self._weights.append(tensor)
        return Tensor(name, shape)

    def constant(self, value: Any) -> Tensor:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self._weights.append(numpy_helper.from_array(array, f"weight{len(self._weights)}"))
        return Tensor(self._weights[-1].name, array.shape)

    def __call__(
        self, op: str, *inputs: Any, shape: Sequence[int] | None = None, work: int = 0, **attributes: Any
    ) -> Tensor:
        """An input may be a Tensor, a constant, or None. The result has the first one's shape, unless it is given."""
        return self.several(op, inputs, [inputs[0].shape if shape is None else shape], work, **attributes)[0]

    def several(
        self, op: str, inputs: Sequence[Any], shapes: Sequence[Sequence[int]], work: int = 0, **attributes: Any
    ) -> list[Tensor]:
        results = [Tensor(f"value{len(self._nodes)}.{index}", tuple(shape)) for index, shape in enumerate(shapes)]
        self.work -= work + (0 if op == "Reshape" else 16 * results[0].count)
        if (self.work < 0 and self._nodes) or min(results[0].shape, default=1) < 1:
            raise TooLarge
        names = ["" if x is None else (x if isinstance(x, Tensor) else self.constant(x)).name for x in inputs]
        domain, _, op = op.rpartition(".")
        outputs = [each.name for each in results]
        self._nodes.append(helper.make_node(op, names, outputs, f"node{len(self._nodes)}", None, domain, **attributes))
        return results

    def model(self) -> onnx.ModelProto:
        """Whatever nothing reads is an output."""
        read = {name for node in self._nodes for name in node.input}
        unread = [node.output[0] for node in self._nodes if not read.intersection(node.output)]
        inputs, weights = ([each for each in group if each.name in read] for group in (self._inputs, self._weights))
        outputs = [onnx.ValueInfoProto(name=name) for name in unread]
        graph = helper.make_graph(self._nodes, "random", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)
