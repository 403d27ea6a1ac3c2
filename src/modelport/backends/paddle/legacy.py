"""Rewrite a Paddle 3 program (.json) as a .pdmodel, which int8 and Paddle-Lite need and Paddle cannot convert to.

Paddle 3 can still trace into the older format, but more and more of its functions refuse to run there.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from modelport.backends.paddle.write_program import ProgramWriter, prototype
from modelport.build.core.job import Built, Job
from modelport.runtime.core.errors import StepError, first_line
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.paddle.files import DTYPES, PaddleFiles, find_paddle_files

_OPERATORS = {
    "add": "elementwise_add", "subtract": "elementwise_sub", "multiply": "elementwise_mul", "divide": "elementwise_div",
    "maximum": "elementwise_max", "minimum": "elementwise_min", "remainder": "elementwise_mod",
    "floor_divide": "elementwise_floordiv", "hardswish": "hard_swish", "hardsigmoid": "hard_sigmoid",
    "hardtanh": "brelu", "matmul": "matmul_v2", "embedding": "lookup_table_v2", "reshape": "reshape2",
    "transpose": "transpose2", "squeeze": "squeeze2", "unsqueeze": "unsqueeze2", "flatten": "flatten_contiguous_range",
    "expand": "expand_v2", "expand_as": "expand_as_v2", "split_with_num": "split", "topk": "top_k_v2",
    "argmax": "arg_max", "argmin": "arg_min", "arange": "range", "full_like": "fill_any_like",
    "full_with_tensor": "fill_constant", "shape64": "shape", "nonzero": "where_index", "add_n": "sum",
    **{name: f"reduce_{name}" for name in ("mean", "sum", "max", "min", "prod", "all", "any")},
    **{f"{name}_interp": f"{name}_interp_v2" for name in ("nearest", "linear", "bilinear", "bicubic", "trilinear")},
}  # fmt: skip
# The older names of an input, output or attribute, tried in order after its own.
_ALIASES = {
    "x": ("input", "ids"), "input": ("x",), "weight": ("w",), "scale_tensor": ("scale",), "perm": ("axis",),
    "data_format": ("data_layout",), "transpose_x": ("trans_x",), "transpose_y": ("trans_y",), "lambda": ("threshold",),
    "negative_slope": ("alpha",), "pad_value": ("value",), "mode": ("dropout_implementation",), "p": ("dropout_prob",),
    "dtype": ("out_dtype",), "keepdim": ("keep_dim",), "kernel_size": ("ksize",), "axis": ("axes", "dim"),
    "out": ("y", "output"), "output": ("out",), "y": ("factor",), "dropout_state_out": ("dropout_state",),
}  # fmt: skip
# The inputs that take a setting which is computed at run time: as one tensor, or as a list of them.
_COMPUTED = {
    "shape": (("Shape", "ShapeTensor"), ("ShapeTensorList", "expand_shapes_tensor", "ShapeTensor")),
    "repeat_times": (("RepeatTimes",), ("repeat_times_tensor",)),
    "value": (("ValueTensor",), ()),
    "scale": (("ScaleTensor",), ()),
    **{name: ((f"{name.title()}Tensor",), (f"{name.title()}TensorList",)) for name in ("starts", "ends", "strides")},
}


@dataclass(frozen=True)
class _Variable:
    name: str
    dtype: str
    shape: list[int]


def run(job: Job) -> Built:
    assert job.parent is not None
    files = find_paddle_files(job.parent)
    assert files is not None
    if files.is_legacy:
        return Built(declined="it is a .pdmodel already")
    _translated(files).save(job.target)
    return Built("rewritten as .pdmodel")


def legacy_files(folder: Path, purpose: str) -> PaddleFiles:
    """The files of a `paddle` artifact, for a step that takes only the older format."""
    files = find_paddle_files(folder)
    assert files is not None
    if not files.is_legacy:
        try:
            _translated(files)
            cause = "this model did not pass its checks as one"
        except Exception as error:
            cause = str(error) if isinstance(error, StepError) else first_line(error)
        raise StepError(
            f"{purpose} takes a .pdmodel, and {cause}\n  Export a part of the model, or give one saved by Paddle 2."
        )
    return files


def _translated(files: PaddleFiles) -> ProgramWriter:
    paddle.enable_static()
    executor = paddle.static.Executor(paddle.CPUPlace())
    program, _, _ = paddle.static.load_inference_model(str(files.program.with_suffix("")), executor)
    translator = _Translator()
    for op in program.global_block().ops:
        translator.take(op)
    return translator.writer


class _Translator:
    """A value is a _Variable, an array if it is constant, or a list of those."""

    def __init__(self) -> None:
        self.writer = ProgramWriter()
        self._values: dict[int, Any] = {}

    def take(self, op: Any) -> None:
        name, attributes = op.name().partition(".")[2].removesuffix("_"), op.attrs()
        operands: list[Any] = [
            self._values.get(each.hash()) if each.initialized() else None for each in op.operands_source()
        ]
        if op.name() == "builtin.split":
            results = operands[0]
        elif name == "combine":
            results = [operands]
        elif name in ("data", "feed"):
            results = [self._declare(op.result(0), attributes["name"])]
            self.writer.feed(attributes["name"])
        elif name == "fetch":
            results = []
            self.writer.fetch(self._name(operands[0]), attributes["col"])
        elif op.num_regions():
            raise StepError(f'control flow, here "{name}", cannot be written in a .pdmodel')
        elif (constant := _constant(name, attributes, operands)) is not None:
            results = [constant]
        else:
            results = self._operator(op, name, dict(zip(op.get_input_names(), operands, strict=True)))
        self._values |= {each.hash(): value for each, value in zip(op.results(), results, strict=False)}

    def _operator(self, op: Any, name: str, operands: dict[str, Any]) -> list[Any]:
        kind = _OPERATORS.get(name, name)
        if (proto := prototype(kind)) is None:
            raise StepError(f"the operator {name} cannot be written in a .pdmodel")
        slots, settings = [each.name for each in proto.inputs], [each.name for each in proto.attrs]
        attributes = {found: _plain(value) for key, value in op.attrs().items() if (found := _match(key, settings))}
        if kind.startswith("elementwise_") and _is_channel_bias(*operands.values()):  # The form that fusions look for.
            operands["y"], attributes["axis"] = operands["y"].ravel(), 1
        inputs: dict[str, list[str]] = {}
        for key, value in operands.items():
            parts = value if isinstance(value, list) else [value]
            if value is None or key == "dropout_state_in":  # That is for training.
                continue
            is_data = key in ("x", "y") or (key == "scale" and kind != "scale") or "tensor" in key
            if not is_data and (setting := _match(key, settings)) and all(isinstance(p, np.ndarray) for p in parts):
                attributes[setting] = np.concatenate([part.ravel() for part in parts]).tolist()
            elif key in _COMPUTED and not is_data:
                slot = next((each for each in _COMPUTED[key][isinstance(value, list)] if each in slots), None)
                inputs[_needed(slot, name, key)] = [
                    self._name(p if key in ("value", "scale") else self._as_size(p)) for p in parts
                ]
            else:
                inputs[_needed(_match(key, slots), name, key)] = list(map(self._name, parts))
        if kind == "cast":
            attributes["in_dtype"] = DTYPES[
                operands["x"].dtype if isinstance(operands["x"], _Variable) else operands["x"].dtype.name
            ]
        if kind.startswith("reduce_") and not attributes.get("dim"):
            attributes |= {"reduce_all": True, "dim": [0]}
        if kind == "strided_slice":
            attributes["infer_flags"] = [-1 if len(inputs) > 1 else 1] * len(attributes["axes"])
        if name == "shape64":
            narrow = _Variable(self.writer.variable("int32", op.result(0).shape), "int32", op.result(0).shape)
            self.writer.operator(kind, inputs, {"Out": [narrow.name]}, {})
            return [self._cast(narrow, "int64")]
        results, outputs = list[Any](), {}
        for key, result in zip(op.get_output_names(), op.results(), strict=True):
            slot = _match(key, [each.name for each in proto.outputs if each.name != "ReserveSpace"])  # For training.
            results.append(self._declare(result) if slot and result.initialized() else None)
            if slot and results[-1]:
                outputs[slot] = [each.name for each in (results[-1] if isinstance(results[-1], list) else results[-1:])]
        if kind == "batch_norm":  # It updates them in place.
            outputs |= {"MeanOut": inputs["Mean"], "VarianceOut": inputs["Variance"]}
        self.writer.operator(kind, inputs, outputs, attributes)
        return results

    def _declare(self, value: Any, name: str | None = None) -> Any:
        if value.is_combine():
            kinds = value.type().as_vec_type().as_list()
            return [self._declare_as(each.dtype.name.lower(), list(each.shape)) for each in kinds]
        return self._declare_as(value.dtype.name.lower(), list(value.shape), name)

    def _declare_as(self, dtype: str, shape: list[int], name: str | None = None) -> _Variable:
        return _Variable(self.writer.variable(dtype, shape, name), dtype, shape)

    def _name(self, value: Any) -> str:
        return value.name if isinstance(value, _Variable) else self.writer.weight(value)

    def _as_size(self, value: Any) -> Any:
        """The older operators read sizes as int32."""
        return self._cast(value, "int32") if isinstance(value, _Variable) else value.astype(np.int32).ravel()

    def _cast(self, value: _Variable, dtype: str) -> _Variable:
        if value.dtype == dtype:
            return value
        result = self._declare_as(dtype, value.shape)
        codes = {"in_dtype": DTYPES[value.dtype], "out_dtype": DTYPES[dtype]}
        self.writer.operator("cast", {"X": [value.name]}, {"Out": [result.name]}, codes)
        return result


def _constant(name: str, attributes: dict[str, Any], operands: list[Any]) -> Array | None:
    if name == "parameter":
        return np.array(paddle.static.global_scope().find_var(attributes["parameter_name"]).get_tensor())
    if name in ("full", "full_int_array", "assign_value"):
        values = np.array(attributes.get("values", attributes.get("value"))).astype(attributes["dtype"].name.lower())
        return np.resize(values, attributes.get("shape", values.shape))
    if name == "reshape" and all(isinstance(each, np.ndarray) for each in operands):
        with contextlib.suppress(ValueError):  # A 0 in the shape copies a size.
            return np.reshape(operands[0], operands[1])
    return None


def _is_channel_bias(x: Any, y: Any) -> bool:
    is_constant = isinstance(y, np.ndarray) and y.ndim == len(x.shape) == 4
    return is_constant and y.size == y.shape[1] == x.shape[1]


def _match(key: str, names: list[str]) -> str | None:
    plain = {name.lower().replace("_", ""): name for name in names}
    spellings = (each.replace("_", "") for each in (key, *_ALIASES.get(key, ())))
    return next((plain[each] for each in spellings if each in plain), None)


def _needed(slot: str | None, operator: str, key: str) -> str:
    if slot is None:
        raise StepError(f'the operator {operator} cannot be written in a .pdmodel with a computed "{key}"')
    return slot


def _plain(value: Any) -> Any:
    return DTYPES.get(value.name.lower(), -1) if isinstance(value, paddle.base.core.DataType) else value
