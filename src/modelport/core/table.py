"""The one table of sources, steps, formats and runtimes. Nothing in it is imported until it is used.

Another package extends it with an entry point in the group `modelport.plugins` that names a list of these records.
"""

from __future__ import annotations

import functools
import pkgutil
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar


@dataclass(frozen=True)
class Need:
    """A module to import, and the extra that installs it."""

    module: str
    extra: str


TORCH = Need("torch", "torch")
ONNXSCRIPT = Need("onnxscript", "torch")
OPENVINO = Need("openvino", "openvino")
NNCF = Need("nncf", "openvino")
TENSORFLOW = Need("tensorflow", "tensorflow")
TF2ONNX = Need("tf2onnx", "tensorflow")
LITERT = Need("ai_edge_litert", "tensorflow")
TENSORRT = Need("tensorrt", "tensorrt")
CUDA = Need("cuda", "tensorrt")
PADDLE = Need("paddle", "paddle")
PADDLE2ONNX = Need("paddle2onnx", "paddle")


@dataclass(frozen=True)
class Record:
    name: str
    target: str
    needs: tuple[Need, ...] = ()

    def load(self) -> Any:
        return pkgutil.resolve_name(self.target)


@dataclass(frozen=True)
class SourceKind(Record):
    """`target(path, context) -> Source` opens a model file with one of these suffixes."""

    suffixes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Format(Record):
    """`target` is the runtime's module, with `open_artifact` and `intermediates`.

    A format with `gpu` is built and run only on an NVIDIA GPU. Its module also has `gpu_library`, which names the
    library or raises InputError with what it lacks.
    """

    runtime: str = ""
    suffix: str = ""
    precisions: tuple[str, ...] = ("fp32",)
    gpu: bool = False


@dataclass(frozen=True)
class Step(Record):
    """A route or a pass. One that takes a format is `target(job)`; one that takes a framework, `target(job, entry)`.

    A `joint` route writes all of a model's entries into one file, as `target(jobs, source)`.
    """

    takes: str = ""
    gives: str = ""
    uses_samples: bool = False
    joint: bool = False


_ON_CPU = ("fp32", "fp16", "bf16", "int8")
_ON_GPU = ("fp32", "tf32", "fp16", "int8")
_TORCHSCRIPT = "modelport.backends.torch.torchscript_runtime"
_BUILT_IN: tuple[Record, ...] = (
    SourceKind("ONNX", "modelport.backends.onnx.source:open_onnx", (), (".onnx",)),
    SourceKind(
        "TorchScript", "modelport.backends.torch.source.files:open_script", (TORCH,), (".pt", ".pth", ".ts", ".zip")
    ),
    SourceKind("torch.export", "modelport.backends.torch.source.files:open_program", (TORCH,), (".pt2",)),
    SourceKind(
        "Keras", "modelport.backends.tensorflow.source.keras_file:open_keras", (TENSORFLOW,), (".keras", ".h5", ".hdf5")
    ),
    Format("onnx", "modelport.backends.onnx.runtime", (), "onnxruntime", ".onnx", _ON_CPU),
    Format("openvino", "modelport.backends.openvino.runtime", (OPENVINO,), "openvino", ".xml", _ON_CPU),
    Format("ts-trace", _TORCHSCRIPT, (TORCH,), "torchscript", ".pt", _ON_CPU),
    Format("ts-script", _TORCHSCRIPT, (TORCH,), "torchscript", ".pt", _ON_CPU),
    Format("pt2", "modelport.backends.torch.pt2_runtime", (TORCH,), "pt2", ".pt2", ("fp32", "fp16", "bf16")),
    Format(
        "tf-savedmodel", "modelport.backends.tensorflow.savedmodel_runtime", (TENSORFLOW,), "tensorflow", ".savedmodel"
    ),
    Format(
        "tflite",
        "modelport.backends.tensorflow.tflite_runtime",
        (LITERT,),
        "litert",
        ".tflite",
        ("fp32", "fp16", "int8"),
    ),
    Format("trt", "modelport.backends.tensorrt.runtime", (TENSORRT, CUDA), "tensorrt", ".plan", _ON_GPU, gpu=True),
    Format(
        "tf-trt",
        "modelport.backends.tensorrt.tf_runtime",
        (TENSORFLOW,),
        "tf-trt",
        ".savedmodel",
        _ON_GPU[:3],
        gpu=True,
    ),
    Format("paddle", "modelport.backends.paddle.runtime", (PADDLE,), "paddle", ".paddle", ("fp32", "int8")),
    Format(
        "paddle-lite", "modelport.backends.paddle.lite.runtime", (), "paddle-lite", ".lite", ("fp32", "fp16", "int8")
    ),
    Step("onnx-legacy", "modelport.backends.torch.export.onnx_legacy:run", (TORCH,), "torch", "onnx"),
    Step("onnx-dynamo", "modelport.backends.torch.export.onnx_dynamo:run", (TORCH, ONNXSCRIPT), "torch", "onnx"),
    Step("ts-trace", "modelport.backends.torch.export.torchscript:trace", (TORCH,), "torch", "ts-trace", joint=True),
    Step("ts-script", "modelport.backends.torch.export.torchscript:script", (TORCH,), "torch", "ts-script", joint=True),
    Step("pt2", "modelport.backends.torch.export.pt2:run", (TORCH,), "torch", "pt2"),
    Step("tf-onnx", "modelport.backends.tensorflow.export.to_onnx:run", (TENSORFLOW, TF2ONNX), "tensorflow", "onnx"),
    Step(
        "tf-savedmodel",
        "modelport.backends.tensorflow.export.savedmodel:run",
        (TENSORFLOW,),
        "tensorflow",
        "tf-savedmodel",
    ),
    Step(
        "tflite",
        "modelport.backends.tensorflow.export.tflite:run",
        (TENSORFLOW,),
        "tensorflow",
        "tflite",
        uses_samples=True,
    ),
    Step("paddle-save", "modelport.backends.paddle.save:from_layer", (PADDLE,), "paddle-layer", "paddle"),
    Step("paddle-copy", "modelport.backends.paddle.save:from_file", (PADDLE,), "paddle-file", "paddle"),
    Step("paddle-onnx", "modelport.backends.paddle.to_onnx:run", (PADDLE, PADDLE2ONNX), "paddle", "onnx"),
    Step("paddle-lite", "modelport.backends.paddle.lite.convert:run", (PADDLE,), "paddle", "paddle-lite"),
    Step("onnx-copy", "modelport.backends.onnx.copy:run", (), "onnx-file", "onnx"),
    Step("openvino", "modelport.backends.openvino.convert:run", (OPENVINO,), "onnx", "openvino"),
    Step("trt", "modelport.backends.tensorrt.build:run", (TENSORRT, CUDA), "onnx", "trt", uses_samples=True),
    Step(
        "tf-trt",
        "modelport.backends.tensorrt.tf_build:run",
        (TENSORFLOW,),
        "tf-savedmodel",
        "tf-trt",
        uses_samples=True,
    ),
    Step("fuse", "modelport.backends.onnx.rewrites.fuse:run", (), "onnx", "onnx", uses_samples=True),
    Step("fp16", "modelport.backends.onnx.quantise.fp16:run", (), "onnx", "onnx"),
    Step("bf16", "modelport.backends.onnx.quantise.bf16:run", (), "onnx", "onnx"),
    Step("int8-dynamic", "modelport.backends.onnx.quantise.int8_dynamic:run", (), "onnx", "onnx", uses_samples=True),
    Step("int8-static", "modelport.backends.onnx.quantise.int8_static:run", (), "onnx", "onnx", uses_samples=True),
    Step(
        "int8-symmetric", "modelport.backends.onnx.quantise.int8_symmetric:run", (), "onnx", "onnx", uses_samples=True
    ),
    Step("int8-blockwise", "modelport.backends.onnx.quantise.int8_blockwise:run", (), "onnx", "onnx"),
    Step("paddle-legacy", "modelport.backends.paddle.legacy:run", (PADDLE,), "paddle", "paddle"),
    Step("int8-paddle", "modelport.backends.paddle.int8:run", (PADDLE,), "paddle", "paddle", uses_samples=True),
    Step(
        "int8-nncf",
        "modelport.backends.openvino.int8_nncf:run",
        (OPENVINO, NNCF),
        "openvino",
        "openvino",
        uses_samples=True,
    ),
)
BUILT_IN_FORMATS = tuple(record.name for record in _BUILT_IN if isinstance(record, Format))

R = TypeVar("R", bound=Record)


@functools.cache
def _plugins() -> tuple[Record, ...]:
    return tuple(record for point in metadata.entry_points(group="modelport.plugins") for record in point.load())


def records(kind: type[R]) -> dict[str, R]:
    return {record.name: record for record in (*_BUILT_IN, *_plugins()) if isinstance(record, kind)}
