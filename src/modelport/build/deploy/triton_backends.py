"""For each runtime, the Triton backend that serves its files, with the names and files that it expects."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelport.build.core.table import Format, records
from modelport.build.deploy.served import EntryToServe, Served, ServedTensor, copy_to, pairs_by_order
from modelport.runtime.bundle.side_files import side_files
from modelport.runtime.core.errors import InputError, ModelportError, first_line, require
from modelport.runtime.core.signature import TensorSpec
from modelport.runtime.engines.tensorrt.plan_ports import read_ports
from modelport.runtime.server.names import dims_of

_NO_BACKEND = {
    "pt2": "Triton loads only .pt2 packages that AOTInductor has compiled, not exported programs",
    "litert": "Triton has no TFLite backend",
}
_USE_ONNX = "Export it with --to onnx, or choose another --artifact."


def lay_out(subject: EntryToServe, version: Path) -> Served:
    """Put the artifact's files in the folder `version`."""
    record = subject.record
    known = records(Format).get(record.format)
    runtime = known.runtime if known else record.runtime  # An artifact may name a variant of its format's runtime.
    if runtime not in _BACKENDS:
        reason = _NO_BACKEND.get(runtime, f"Triton has no backend for {record.format}")
        raise InputError(f"{record.name} cannot be served: {reason}. {_USE_ONNX}")
    try:
        served = _BACKENDS[runtime](subject, version)
    except (ModelportError, OSError):
        raise
    except Exception as error:
        path = record.files[subject.name]
        raise InputError(f"{record.runtime} cannot open {path}: {first_line(error)}. Build it again.") from error
    for name, tensor in (*served.inputs.items(), *served.outputs.items()):
        if not tensor.dims:
            raise InputError(
                f'"{name}" is a scalar, which Triton\'s {served.backend} backend cannot serve. {_USE_ONNX}'
            )
    return served


def _onnx(subject: EntryToServe, version: Path) -> Served:
    from modelport.build.deploy import onnx_backend

    return onnx_backend.lay_out(subject, version)


def _openvino(subject: EntryToServe, version: Path) -> Served:
    require("openvino", "openvino", "Packaging an openvino artifact")
    import openvino

    from modelport.build.deploy.openvino_bounds import lift_bounds

    model, signature = openvino.Core().read_model(subject.path), subject.entry.signature
    if lift_bounds(model):
        version.mkdir(parents=True)
        openvino.save_model(model, version / "model.xml", compress_to_fp16=False)
        model = openvino.Core().read_model(version / "model.xml")
    else:
        copy_to(subject.path, version / "model.xml")
        for name in side_files(subject.bundle, subject.record, subject.record.files[subject.name]):
            copy_to(subject.bundle.folder / name, version / "model.bin")

    def tensor(spec: TensorSpec, port: Any) -> ServedTensor:
        """Of a tensor's several names, the backend knows only the one that OpenVINO shows first."""
        shape = port.get_partial_shape()
        sizes = (size.get_length() if size.is_static else None for size in (shape if shape.rank.is_static else ()))
        return ServedTensor(port.get_any_name(), spec.dtype, dims_of(sizes) or dims_of(spec.shape))

    inputs = {s.name: tensor(s, port) for s in signature.inputs for port in model.inputs if s.name in port.get_names()}
    outputs = {spec.name: tensor(spec, port) for spec, port in zip(signature.outputs, model.outputs, strict=True)}
    in_bf16 = subject.record.options.get("compute") == "bf16"
    caution = "On a CPU with bf16 instructions this backend may compute in bf16, which was not verified."
    return Served(
        "openvino",
        None,
        inputs,
        outputs,
        _parameters({"HINT_BF16": "YES"} if in_bf16 else {}),
        no_batching="the OpenVINO backend would pad every batch to the largest",
        no_state="the OpenVINO backend keeps no state",
        notes=() if in_bf16 else (caution,),
    )


def _torchscript(subject: EntryToServe, version: Path) -> Served:
    method = subject.record.options.get("methods", {}).get(subject.name, "forward")
    if method != "forward":
        raise InputError(
            f'The entry "{subject.name}" is the method {method} of its file, and Triton\'s PyTorch backend calls only '
            f"forward. Leave it out with --entry. {_USE_ONNX}"
        )
    _check_forward(subject)
    copy_to(subject.path, version / "model.pt")
    signature, state = subject.entry.signature, subject.entry.state
    # State is never seen by a client, so its names are free to sort alike on both sides.
    fed = {name: f"state{number:04}" for number, name in enumerate(state.values())}

    def numbered(specs: tuple[TensorSpec, ...], stems: dict[str, str]) -> dict[str, ServedTensor]:
        """The backend takes what follows the first "__" as the position."""
        return {
            spec.name: ServedTensor(
                f"{stems.get(spec.name) or re.sub('_+', '_', spec.name).rstrip('_')}__{position}",
                spec.dtype,
                dims_of(spec.shape),
            )
            for position, spec in enumerate(specs)
        }

    outputs = numbered(signature.outputs, {name: f"{fed[target]}_next" for name, target in state.items()})
    return Served("pytorch", "pytorch_libtorch", numbered(signature.inputs, fed), outputs)


def _check_forward(subject: EntryToServe) -> None:
    require("torch", "torch", "Packaging a TorchScript artifact")
    import torch

    schema = torch.jit.load(subject.path, map_location="cpu").forward.schema
    arguments, result = [argument.type for argument in schema.arguments[1:]], schema.returns[0].type
    results = result.elements() if result.kind() == "TupleType" else [result]
    if len(arguments) != len(subject.entry.signature.inputs) or any(
        kind.kind() != "TensorType" for kind in (*arguments, *results)
    ):
        raise InputError(
            "Triton's PyTorch backend passes only tensors, and takes back a tensor or a flat tuple of them; "
            f'"{subject.name}" takes ({", ".join(map(str, arguments))}) and returns {result}. {_USE_ONNX}'
        )


def _tensorrt(subject: EntryToServe, version: Path) -> Served:
    copy_to(subject.path, version / "model.plan")
    ports, state = read_ports(subject.path), subject.entry.state
    inputs = {port.name: ServedTensor(port.name, port.dtype, port.shape, port.decides_shapes) for port in ports.inputs}
    outputs = {
        name: ServedTensor(port.name, port.dtype, port.shape, port.decides_shapes)
        for name, port in zip(subject.entry.signature.output_names, ports.outputs, strict=True)
    }
    shaping = [name for name, tensor in (*inputs.items(), *outputs.items()) if tensor.decides_shapes]
    no_state = None
    if {*state, *state.values()} & set(shaping):
        no_state = "a state tensor decides shapes"
    elif not pairs_by_order({outputs[name].name: fed for name, fed in state.items()}):
        no_state = "the state's outputs do not sort like its inputs, so Triton would cross them"
    return Served(
        "tensorrt",
        "tensorrt_plan",
        inputs,
        outputs,
        no_batching=f'"{shaping[0]}" decides shapes' if shaping else None,
        no_state=no_state,
        notes=(f"The plan opens only in {subject.record.options.get('built_by', 'the TensorRT that built it')}.",),
    )


def _savedmodel(subject: EntryToServe, version: Path) -> Served:
    """The keys of its one signature are the bundle's own names."""
    inside, signature = subject.record.files[subject.name], subject.entry.signature
    for name in side_files(subject.bundle, subject.record, inside):
        copy_to(subject.bundle.folder / name, version / "model.savedmodel" / name.removeprefix(f"{inside}/"))
    inputs, outputs = (
        {spec.name: ServedTensor(spec.name, spec.dtype, dims_of(spec.shape)) for spec in specs}
        for specs in (signature.inputs, signature.outputs)
    )
    return Served(
        "tensorflow",
        "tensorflow_savedmodel",
        inputs,
        outputs,
        _parameters({"TF_GRAPH_TAG": "serve", "TF_SIGNATURE_DEF": "serving_default"}),
        no_state="the TensorFlow backend keeps no state",
        notes=("Recent Triton releases do not come with the TensorFlow backend. Check that yours has it.",),
    )


def _parameters(values: dict[str, str]) -> dict[str, Any]:
    return {"parameters": [{"key": key, "value": {"string_value": value}} for key, value in values.items()]}


_BACKENDS: dict[str, Callable[[EntryToServe, Path], Served]] = {
    "onnxruntime": _onnx,
    "openvino": _openvino,
    "torchscript": _torchscript,
    "tensorrt": _tensorrt,
    "tensorflow": _savedmodel,
    "tf-trt": _savedmodel,
}
