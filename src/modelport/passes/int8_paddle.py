"""Post-training int8 for a Paddle program. The layers that suffer most stay in float, until the gate is met."""

from __future__ import annotations

import contextlib
import itertools
import math
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.core.job import Built, Job
from modelport.core.paddle_files import PaddleFiles, legacy_files
from modelport.core.tensors import Array, Tensors, read_case
from modelport.passes.trial import Clock, scratch
from modelport.passes.verdict import judge
from modelport.runtimes.paddle_inference import open_files

_WEIGHTS = {"conv2d": "Filter", "depthwise_conv2d": "Filter", "matmul_v2": "Y", "matmul": "Y", "mul": "Y"}
_MAX_CALIBRATION = 32
_FLOAT_SHARES = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


def run(job: Job) -> Built:
    """With no real samples, the ranges come from the example, and the artifact can only be `unjudged`."""
    import paddle

    assert job.parent is not None
    files, clock = legacy_files(job.parent, "Paddle's quantiser"), Clock(job.seconds)
    feeds = [read_case(path).inputs for path in (job.calibration or job.examples)[:_MAX_CALIBRATION]]
    with scratch(job) as folder, paddle.pir_utils.OldIrGuard():
        paddle.enable_static()
        layers = _worst_first(files, feeds[:4]) if files.params else []
        if not layers:
            return Built(declined="the program has no convolution or matrix product with weights")
        tried: list[tuple[float, int]] = []
        for count in dict.fromkeys(min(math.ceil(share * len(layers)), len(layers) - 1) for share in _FLOAT_SHARES):
            target = folder / str(count)
            _quantise(files, feeds, layers[:count], target)
            if not job.calibration:
                tried.append((0, count))
                break
            call = open_files(legacy_files(target, "int8"), job.threads, int8=True)
            tried.append((judge(call, job, clock).spare_db, count))
            if tried[-1][0] >= 0 or clock.left <= 0:
                break
        count = max(tried)[1]
        shutil.move(folder / str(count), job.target)
    ranges = "" if job.calibration else ", ranges from made-up input"
    return Built(f"{len(layers) - count} of {len(layers)} layers in int8{ranges}")


def _quantiser(files: PaddleFiles, feeds: Sequence[Tensors], in_float: Collection[str]) -> Any:
    import paddle
    from paddle.static.quantization import PostTrainingQuantization

    class Quantiser(PostTrainingQuantization):  # type: ignore[misc]
        def _load_model_data(self) -> None:
            super()._load_model_data()
            for op in self._program.global_block().ops:
                if op.type in _WEIGHTS and _weight_of(op, self._program) in (None, *in_float):
                    op._set_attr("op_namescope", "skip_quant")

        def _collect_target_varnames(self) -> None:
            super()._collect_target_varnames()
            rest = self._quantized_act_var_name - _trunk(self._program, in_float)
            self._quantized_act_var_name -= rest
            self._zero_size_var_names |= rest  # Those that it lets go without a range.

    def batches() -> list[Tensors]:
        return [{name: each[name] for name in quantiser._feed_list} for each in feeds]

    quantiser = Quantiser(
        paddle.static.Executor(paddle.CPUPlace()), str(files.program.parent), model_filename=files.program.name,
        params_filename=files.params and files.params.name, data_loader=batches, batch_nums=len(feeds),
        algo="abs_max", quantizable_op_type=list(_WEIGHTS), onnx_format=True, optimize_model=True,
    )  # fmt: skip
    return quantiser


def _quantise(files: PaddleFiles, feeds: Sequence[Tensors], in_float: Collection[str], target: Path) -> None:
    quantiser = _quantiser(files, feeds, in_float)
    quantiser.quantize()
    quantiser.save_quantized_model(str(target))


def _trunk(program: Any, in_float: Collection[str]) -> set[str]:
    """The tensors that lead into an int8 layer. Left alone, Paddle also rounds what follows, such as boxes."""
    block, wanted = program.global_block(), set[str]()
    for op in reversed(block.ops):
        is_layer = op.type in _WEIGHTS and _weight_of(op, program) not in (None, *in_float)
        if is_layer or wanted.intersection(op.output_arg_names):
            wanted.update(op.input_arg_names)
    return {name for name in wanted if name != "feed" and "32" in str(block.var(name).dtype)}


def _weight_of(op: Any, program: Any) -> str | None:
    name: str = op.input(_WEIGHTS[op.type])[0]
    return name if program.global_block().var(name).persistable else None


def _worst_first(files: PaddleFiles, feeds: Sequence[Tensors]) -> list[str]:
    """The layers' weights, by how coarse one 8-bit step is beside the typical channel that goes in or comes out."""
    import paddle

    executor = paddle.static.Executor(paddle.CPUPlace())
    program, names, _ = paddle.static.load_inference_model(str(files.program.with_suffix("")), executor)
    ops = program.global_block().ops
    layers = {name: op for op in ops if op.type in _WEIGHTS and (name := _weight_of(op, program))}
    inputs = [op.input("Input" if "conv" in op.type else "X")[0] for op in layers.values()]
    coarseness = np.zeros(len(layers))
    for feed in feeds if layers else ():
        with contextlib.suppress(ValueError):
            seen = executor.run(program, {name: feed[name] for name in names}, inputs)
            coarseness += list(itertools.starmap(_coarseness, zip(seen, layers.values(), strict=True)))
    return [list(layers)[index] for index in np.argsort(-coarseness, kind="stable")]


def _coarseness(array: Array, op: Any) -> float:
    """A depthwise layer passes each channel on alone, so its quiet channels matter as much as its loud ones."""
    if not array.size:
        return 0.0
    power = np.square(array, dtype=np.float64)
    channels = power.mean((0, 2, 3)) if op.type == "depthwise_conv2d" and array.ndim == 4 else power.mean(keepdims=True)
    live = channels[channels > 0]
    return float(np.mean(np.minimum(power.max() / live, 255**2))) if live.size else 0.0
