"""Bundles of hand-written graphs, and the command that packages them."""

import dataclasses
import json
import re

import onnx
import typer
from google.protobuf import text_format
from onnx import helper
from tritonclient.grpc import model_config_pb2
from typer.testing import CliRunner

from modelport.build.core.table import Format, records
from modelport.cli.package import package as command
from modelport.runtime.bundle.manifest import FORMAT_VERSION, ArtifactRecord, EntryRecord, Manifest, write_manifest
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.core.tensors import Case, write_case
from tests.runtime.bundle.stub_bundle import CPU


def read_config(model):
    return text_format.Parse((model / "config.pbtxt").read_text("ascii"), model_config_pb2.ModelConfig())


def ports(listed):
    return [(port.name, model_config_pb2.DataType.Name(port.data_type), list(port.dims)) for port in listed]


def package(bundle, repository, *flags):
    app = typer.Typer()
    app.command()(command)
    words = [bundle, "--for", "triton", "-o", repository, "--json", *flags]
    return json.loads(CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout)["models"]


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> graph {text}')


def signature_of(model):
    def spec(value):
        kind = value.type.tensor_type
        shape = tuple(dim.dim_param or dim.dim_value for dim in kind.shape.dim)
        return TensorSpec(
            re.sub(r"\.out$", "", value.name), helper.tensor_dtype_to_np_dtype(kind.elem_type).name, shape
        )

    inputs, outputs = (tuple(map(spec, values)) for values in (model.graph.input, model.graph.output))
    return Signature(inputs, outputs, {a: Axis() for each in inputs for a in each.shape if isinstance(a, str)})


def write_bundle(folder, model, format="onnx", entries=("forward",), state=None, first=None, save=None, **record):
    """`save(path)` writes an artifact that is not the graph itself, which then gives only the signature."""
    kind, files = records(Format)[format], {}
    (folder / "a").mkdir(parents=True)
    for entry in entries:
        files[entry] = f"a/{len(files)}{kind.suffix}"
        (save or (lambda path: onnx.save(model, path)))(folder / files[entry])
    if first:
        write_case(folder / "first.npz", Case(first))
    artifact = ArtifactRecord("a", format, "fp32", kind.runtime, "verified", files, {}, (), (CPU,))
    described = EntryRecord(signature_of(model), state or {}, first and "first.npz")
    manifest = Manifest(
        FORMAT_VERSION, "net.py", "a", None, dict.fromkeys(entries, described),
        (dataclasses.replace(artifact, **record),), Gate(), 1, CPU, {}, {}, (),
    )  # fmt: skip
    write_manifest(folder, manifest)
    return folder
