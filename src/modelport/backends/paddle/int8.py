"""Post-training int8 for a Paddle program. The layers that suffer most stay in float, until the gate is met."""

import math
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from modelport.backends.paddle.legacy import legacy_files
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Quota, scratch
from modelport.build.quantize.earlier import REPAIR, earlier_layers, is_repeated
from modelport.build.quantize.forecast import noise_shares, predict, statistics_for
from modelport.build.reference.outputs.statistics import StatisticsByOutput
from modelport.runtime.bundle.build_record import LayerRecord
from modelport.runtime.core.tensors import Case, Tensors, read_case
from modelport.runtime.engines.paddle.files import PaddleFiles
from modelport.runtime.engines.paddle.runner import open_files

_WEIGHTS = {"conv2d": "Filter", "depthwise_conv2d": "Filter", "matmul_v2": "Y", "matmul": "Y", "mul": "Y"}
_MAX_CALIBRATION, _RANKING_CASES = 32, 2
_FLOAT_SHARES = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


def run(job: Job) -> Built:
    """With no real samples, the ranges come from the example, and the artifact can only be `unjudged`."""
    import paddle

    assert job.parent is not None
    files, quota = legacy_files(job.parent, "Paddle's quantizer"), Quota(job.calls)
    cases = [read_case(path) for path in (job.calibration or job.examples)[:_MAX_CALIBRATION]]
    feeds = [case.inputs for case in cases]
    with scratch(job) as folder, paddle.pir_utils.OldIrGuard():
        paddle.enable_static()
        in_order = _worst_first(files, (), {}, quota) if files.params else []
        if not in_order:
            return Built(declined="the program has no convolution or matrix product with weights")
        earlier = zip(in_order, earlier_layers(job, len(in_order)) or (), strict=False)
        in_float = [name for name, layer in earlier if layer.precision != "int8"]
        layers = list(dict.fromkeys([*in_float, *in_order]))
        counts = (min(math.ceil(share * len(layers)), len(layers) - 1) for share in _FLOAT_SHARES)
        tried: list[tuple[float, int]] = []
        for count in dict.fromkeys(max(each, len(in_float) + (REPAIR in job.options)) for each in counts):
            if count > len(in_float) and len(tried) <= 1:  # The order matters only once a layer has to go to float.
                ranked = _worst_first(files, cases[:_RANKING_CASES], statistics_for(job), quota)
                layers = list(dict.fromkeys([*layers[: tried[0][1] if tried else len(in_float)], *ranked]))
            target = folder / str(count)
            _quantize(files, feeds, layers[:count], target)
            quota.spend(job.calls_per_build + len(feeds))
            if not job.calibration or is_repeated(job, len(layers)):
                tried.append((0, count))
                break
            call = open_files(legacy_files(target, "int8"), job.threads, int8=True)
            forecast = predict(call, job, quota)
            tried.append((forecast.spare_db, count))
            # A pass that rests on few labels is followed by one quieter mix.
            if sum(spare >= 0 for spare, _ in tried) > forecast.doubtful or quota.left <= 0:
                break
        count = max(tried)[1]
        shutil.move(folder / str(count), job.target)
    ranges = "" if job.calibration else ", ranges from made-up input"
    records = tuple(LayerRecord(name, "fp32" if name in layers[:count] else "int8") for name in in_order)
    return Built(
        f"{len(layers) - count} of {len(layers)} layers in int8{ranges}", has_fixed_ranges=True, layers=records
    )


def _quantizer(files: PaddleFiles, feeds: Sequence[Tensors], in_float: Collection[str]) -> Any:
    import paddle
    from paddle.static.quantization import PostTrainingQuantization

    class Quantizer(PostTrainingQuantization):  # type: ignore[misc]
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
        return [{name: each[name] for name in quantizer._feed_list} for each in feeds]

    quantizer = Quantizer(
        paddle.static.Executor(paddle.CPUPlace()), str(files.program.parent), model_filename=files.program.name,
        params_filename=files.params and files.params.name, data_loader=batches, batch_nums=len(feeds),
        algo="abs_max", quantizable_op_type=list(_WEIGHTS), onnx_format=True, optimize_model=True,
    )  # fmt: skip
    return quantizer


def _quantize(files: PaddleFiles, feeds: Sequence[Tensors], in_float: Collection[str], target: Path) -> None:
    quantizer = _quantizer(files, feeds, in_float)
    quantizer.quantize()
    quantizer.save_quantized_model(str(target))


def _trunk(program: Any, in_float: Collection[str]) -> set[str]:
    """The int8 layers' inputs, and what lies between two of them. Left alone, Paddle rounds every other tensor too."""
    block, inputs, after, before = program.global_block(), set[str](), set[str](), set[str]()
    ops = [(op, op.type in _WEIGHTS and _weight_of(op, program)) for op in block.ops]
    ops = [(op, is_layer) for op, is_layer in ops if is_layer not in in_float]
    for op, is_layer in ops:
        inputs.update(op.input_arg_names if is_layer else ())
        if is_layer or after.intersection(op.input_arg_names):
            after.update(op.output_arg_names)
    for op, is_layer in reversed(ops):
        if is_layer or before.intersection(op.output_arg_names):
            before.update(op.input_arg_names)
    return {name for name in inputs | (after & before) if "32" in str(block.var(name).dtype)}


def _weight_of(op: Any, program: Any) -> str | None:
    name: str = op.input(_WEIGHTS[op.type])[0]
    return name if program.global_block().var(name).persistable else None


def _worst_first(files: PaddleFiles, cases: Sequence[Case], statistics: StatisticsByOutput, quota: Quota) -> list[str]:
    """The layers' weights, by the noise in the model's outputs when that layer alone is rounded."""
    import paddle

    executor = paddle.static.Executor(paddle.CPUPlace())
    program, names, results = paddle.static.load_inference_model(str(files.program.with_suffix("")), executor)
    ops, fetched = program.global_block().ops, [each.name for each in results]
    layers = {name: at for at, op in enumerate(ops) if op.type in _WEIGHTS and (name := _weight_of(op, program))}
    noise, spare = dict.fromkeys(layers, 0.0), quota.left / 2
    for case in cases:
        feed = {name: case.inputs[name] for name in names}
        for name, at in layers.items():
            outputs = executor.run(_with_rounding(program, at), feed, fetched)
            noise[name] += float(
                noise_shares(statistics, [case], [dict(zip(case.outputs, outputs, strict=True))]).sum()
            )
        quota.spend(len(layers))
        if quota.left < spare:
            break
    return sorted(layers, key=lambda name: -noise[name])


def _with_rounding(program: Any, at: int) -> Any:
    copy = program.clone()
    block = copy.global_block()
    op = block.ops[at]
    is_convolution = "conv" in op.type
    for slot, kind, settings in (
        ("Input" if is_convolution else "X", "fake_quantize_dequantize_abs_max", {}),
        (_WEIGHTS[op.type], "fake_channel_wise_quantize_dequantize_abs_max", {"quant_axis": int(not is_convolution)}),
    ):
        source = block.var(op.input(slot)[0])
        rounded, scale = (block.create_var(name=f"{slot}.{each}", dtype=source.dtype) for each in ("rounded", "scale"))
        block._insert_op(
            at, type=kind, inputs={"X": source}, outputs={"Out": rounded, "OutScale": scale}, attrs=settings
        )
        op._rename_input(source.name, rounded.name)
    return copy
