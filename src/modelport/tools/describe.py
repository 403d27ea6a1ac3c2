"""What a bundle or a model file holds, without running it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from modelport.backends.onnx.source import declared_signature, read_graph
from modelport.backends.paddle.files import PaddleFiles, find_paddle_files
from modelport.backends.paddle.read_program import read_program
from modelport.backends.tensorflow import describe as tf_describe
from modelport.bundle.archive import names_archive
from modelport.bundle.open import is_bundle, open_bundle
from modelport.core.errors import InputError, first_line, is_installed, require
from modelport.core.signature import Signature, TensorSpec
from modelport.sources.open import is_saved_model
from modelport.sources.source import Context

_TORCH_SUFFIXES = (".pt", ".pth", ".ts", ".zip", ".pt2")
_TENSORFLOW_SUFFIXES = (".keras", ".h5", ".hdf5", ".tflite")


@dataclass(frozen=True)
class ArtifactInfo:
    name: str
    notes: tuple[str, ...]
    size_bytes: int
    operators: dict[str, int]


@dataclass(frozen=True)
class Description:
    kind: str
    entries: dict[str, Signature]
    artifacts: tuple[ArtifactInfo, ...]
    constants: dict[str, Any] = field(default_factory=dict)
    assets: tuple[str, ...] = ()


def describe(path: Path) -> Description:
    if not is_bundle(path) and (files := find_paddle_files(path)):
        return _describe_paddle(files)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if is_saved_model(path) or path.suffix.lower() in _TENSORFLOW_SUFFIXES:
        kind, entries, operators = _read_tensorflow(path)
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
        return Description(kind, entries, (ArtifactInfo(path.name, (), size, dict(operators.most_common())),))
    if path.is_dir() or names_archive(path):
        return _describe_bundle(path)
    kind, signature, operators = _read(path)
    beside = (path, Path(f"{path}.data"), *([path.with_suffix(".bin")] if kind == "OpenVINO IR" else []))
    size = sum(file.stat().st_size for file in beside if file.is_file())
    return Description(
        kind, {"forward": signature}, (ArtifactInfo(path.name, (), size, dict(operators.most_common())),)
    )


def _describe_paddle(files: PaddleFiles) -> Description:
    program, size = read_program(files), sum(file.stat().st_size for file in files.paths)
    outputs = tuple(TensorSpec(f"output_{index}", "tensor", ("...",)) for index in range(program.outputs))
    artifact = ArtifactInfo(files.program.name, (), size, dict(program.operators.most_common()))
    return Description("Paddle inference model", {"forward": Signature(program.signature.inputs, outputs)}, (artifact,))


def _describe_bundle(path: Path) -> Description:
    bundle = open_bundle(path)
    manifest, artifacts = bundle.manifest, []
    for record in manifest.artifacts:
        files = [bundle.folder / each for each in record.files.values()]
        operators = sum(map(_count_operators, files), Counter[str]())
        role = {manifest.default: ["default"], manifest.fallback: ["fallback"]}.get(record.name, [])
        notes = (*role, record.status, *(f"on {cpu}" for cpu in record.verified_on))
        size = sum(file.stat().st_size for file in files[0].parent.rglob("*") if file.is_file())
        artifacts.append(ArtifactInfo(record.name, notes, size, dict(operators.most_common())))
    entries = {name: entry.signature for name, entry in manifest.entries.items()}
    return Description(f"bundle of {manifest.source}", entries, tuple(artifacts), manifest.constants, manifest.assets)


def _count_operators(path: Path) -> Counter[str]:
    """None are listed where the library that reads the file is missing, or where it is compiled, as a plan is."""
    if path.suffix == ".paddle" and is_installed("paddle") and (files := find_paddle_files(path)):
        return read_program(files).operators
    if path.suffix in (".savedmodel", ".tflite"):
        return _read_tensorflow(path)[2] if is_installed(_reader_of(path)) else Counter()
    is_readable = is_installed("torch") if path.suffix in _TORCH_SUFFIXES else path.suffix in (".onnx", ".xml")
    return _read(path)[2] if is_readable else Counter()


def _reader_of(path: Path) -> str:
    return "ai_edge_litert" if path.suffix.lower() == ".tflite" else "tensorflow"


def _read_tensorflow(path: Path) -> tuple[str, dict[str, Signature], Counter[str]]:
    require(_reader_of(path), "tensorflow", f"Reading {path.name}")
    if is_saved_model(path):
        return tf_describe.read_saved_model(path)
    return (tf_describe.read_tflite if path.suffix.lower() == ".tflite" else tf_describe.read_keras)(path)


def _read(path: Path) -> tuple[str, Signature, Counter[str]]:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        model = read_graph(path)
        operators = Counter(node.op_type for node in model.graph.all_nodes())
        return f"ONNX, opset {model.opset_imports.get('')}", declared_signature(model), operators
    if suffix == ".xml":
        return _read_openvino(path)
    if suffix not in _TORCH_SUFFIXES:
        raise InputError(
            f"{path} is not a bundle or a saved model. Give a bundle, a SavedModel, or an .onnx, .xml, .pt, .pt2, "
            ".keras, .h5, .tflite or .pdmodel file."
        )
    require("torch", "torch", f"Reading {path.name}")
    from modelport.backends.torch.source.files import open_program, open_script

    entry: Any = (open_program if suffix == ".pt2" else open_script)(path, Context()).entries["forward"]
    if suffix == ".pt2":
        targets = (str(node.target) for node in entry.module.graph.nodes if node.op == "call_function")
        return "torch.export program", entry.declared, Counter(targets)
    kinds = (node.kind() for node in entry.module.inlined_graph.nodes())
    # TorchScript records neither dtypes nor shapes.
    signature = Signature(tuple(TensorSpec(name, "tensor", ("...",)) for name in entry.parameters()))
    return "TorchScript", signature, Counter(kind for kind in kinds if not kind.startswith("prim::"))


def _read_openvino(path: Path) -> tuple[str, Signature, Counter[str]]:
    try:
        layers = ElementTree.parse(path).getroot().findall("./layers/layer")
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is truncated or not OpenVINO IR ({first_line(error)}). Export it again.") from None
    if not layers:
        raise InputError(f"{path} is not OpenVINO IR: it has no layers.")

    def specs(kind: str) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(
                layer.get("output_names") or layer.get("name", ""),
                port.get("precision", "").lower(),
                tuple("?" if dim.text == "-1" else int(dim.text or 0) for dim in port.findall("dim")),
            )
            for layer in layers
            if layer.get("type") == kind
            for port in layer.findall("./*/port")
        )

    operators = Counter(
        kind for layer in layers if (kind := layer.get("type", "")) not in ("Parameter", "Result", "Const")
    )
    return "OpenVINO IR", Signature(specs("Parameter"), specs("Result")), operators
