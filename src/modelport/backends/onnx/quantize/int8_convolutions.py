"""Integer weights for convolutions, with GPTQ-style rounding on im2col patches of their real inputs."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Writer,
    attribute,
    clean,
    constant,
    dims,
    discard,
    is_constant,
    is_op,
    operand,
    optional,
    producer,
)
from modelport.backends.onnx.sessions import open_model
from modelport.build.core.job import Job
from modelport.build.quantize.cases import Quota, cases_within
from modelport.build.quantize.rounding import round_weights
from modelport.runtime.core.tensors import Array

_SAMPLE_BYTES = 128 << 20
_MAX_PATCHES = 4096
_DRAFT_PATCHES = 32
_MAX_BIAS = 2**30


@dataclass(frozen=True)
class IntegerKernel:
    """`values` and `scales` have the weight's rank. `bias` cancels the mean error of the rounding."""

    values: Array
    scales: Array
    bias: Array


def find_convolutions(graph: ir.Graph) -> list[ir.Node]:
    nodes = [node for node in graph if is_op(node, "Conv") and all(map(is_constant, filter(None, node.inputs[1:])))]
    return [node for node in nodes if operand(node, 1).dtype == FLOAT]


def observe_patches(model: ir.Model, job: Job, folder: Path, quota: Quota) -> list[Array]:
    """For each convolution, [patches, channels, *taps] from an even grid over its input. Consumes `model`."""
    convolutions = find_convolutions(model.graph)
    shapes = [[int(dim) for dim in dims(conv.inputs[1]) or ()] for conv in convolutions]
    width = sum(
        math.prod(shape[1:]) * attribute(conv, "group", 1) for conv, shape in zip(convolutions, shapes, strict=True)
    )
    most = min(_DRAFT_PATCHES if job.draft else _MAX_PATCHES, _SAMPLE_BYTES // (4 * width)) / len(job.calibration)
    model.graph.outputs[:] = [_grid(conv, shape, most) for conv, shape in zip(convolutions, shapes, strict=True)]
    clean(model)
    call = open_model(model, folder, job.threads, execution_order=ort.ExecutionOrder.PRIORITY_BASED)
    seen: list[list[Array]] = [[] for _ in shapes]
    for case in cases_within(job.calibration, quota):
        for parts, shape, patches in zip(seen, shapes, call(case.inputs), strict=True):
            flat = patches.reshape(-1, *patches.shape[1 - len(shape) :])
            # A sample may be a whole batch.
            parts.append(np.nan_to_num(flat[:: max(1, len(flat) // math.ceil(2 * most))], posinf=0, neginf=0))
    del call
    return [np.concatenate(seen.pop(0)) for _ in shapes]


def _grid(conv: ir.Node, shape: list[int], most: float) -> ir.Value:
    write, axes = Writer(conv), len(shape) - 2
    points = max(1, round(most ** (1 / axes)))
    dilations = attribute(conv, "dilations", [1] * axes)
    result = operand(conv, 0)
    for axis in reversed(range(axes)):
        size, taps = write.size(result, 2 + axis), shape[2 + axis]
        centres = write("Div", write("Mul", size, 2 * np.arange(points, dtype=np.int64)[:, None] + 1), [2 * points])
        index = write("Add", centres, dilations[axis] * (np.arange(taps, dtype=np.int64) - taps // 2))
        result = write("Gather", result, write("Mod", index, size), axis=2 + axis)
    return write("Transpose", result, perm=[0, *range(2, 2 + 2 * axes, 2), 1, *range(3, 3 + 2 * axes, 2)])


def round_kernel(conv: ir.Node, patches: Array, saturates: bool, compensate: bool) -> IntegerKernel:
    weight, bias = np.asarray(constant(conv.inputs[1])), constant(optional(conv, 2))
    groups = attribute(conv, "group", 1)
    # Channels last, as the runtime lays them out: the guard against saturation is on neighbours there.
    moved = np.moveaxis(weight, 1, -1)
    matrix = moved.reshape(len(weight), -1).T
    channels_last = np.moveaxis(patches.reshape(len(patches), groups, *weight.shape[1:]), 2, -1)
    rows = channels_last.reshape(len(patches), groups, -1)
    mean = rows.mean(0)
    values, scales = round_weights(matrix, saturates, rows[:, 0] - mean if compensate and groups == 1 else None)
    error = (matrix - values * scales).reshape(len(matrix), groups, -1)
    drift = np.einsum("gk,kgn->gn", mean, error).ravel()
    values = np.moveaxis(values.T.reshape(moved.shape), -1, 1)
    return IntegerKernel(values, scales.reshape(-1, *[1] * (weight.ndim - 1)), drift if bias is None else bias + drift)


def install_kernel(conv: ir.Node, kernel: IntegerKernel) -> None:
    """Give a convolution whose input is already quantized these weights."""
    source = producer(conv.inputs[0], "DequantizeLinear")
    if source is None or (input_scale := constant(source.inputs[1])) is None:
        return
    # A channel with hardly any weights still has to hold its bias in 32 bits.
    floor = (np.abs(kernel.bias) / input_scale / _MAX_BIAS).reshape(kernel.scales.shape)
    scales = np.maximum(kernel.scales, floor).astype(np.float32)
    values = np.trunc(kernel.values * (kernel.scales / scales)).astype(np.int8)
    scales, write, before = scales.ravel(), Writer(conv), conv.inputs[1:]
    bias = np.rint(kernel.bias / (scales * input_scale)).astype(np.int32)
    conv.resize_inputs(3)
    conv.replace_input_with(1, write("DequantizeLinear", values, scales, np.zeros(len(scales), np.int8), axis=0))
    conv.replace_input_with(2, write("DequantizeLinear", bias, scales * input_scale, np.zeros_like(bias), axis=0))
    for value in before:
        if old := producer(value, "DequantizeLinear"):
            discard(old)
