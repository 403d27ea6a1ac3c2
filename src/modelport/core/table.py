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
_TORCHSCRIPT = "modelport.runtimes.torchscript"
_BUILT_IN: tuple[Record, ...] = (
    SourceKind("ONNX", "modelport.sources.onnx_file:open_onnx", (), (".onnx",)),
    SourceKind("TorchScript", "modelport.sources.torch_file:open_script", (TORCH,), (".pt", ".pth", ".ts", ".zip")),
    SourceKind("torch.export", "modelport.sources.torch_file:open_program", (TORCH,), (".pt2",)),
    SourceKind("Keras", "modelport.sources.keras_file:open_keras", (TENSORFLOW,), (".keras", ".h5", ".hdf5")),
    Format("onnx", "modelport.runtimes.onnxruntime", (), "onnxruntime", ".onnx", _ON_CPU),
    Format("openvino", "modelport.runtimes.openvino", (OPENVINO,), "openvino", ".xml", _ON_CPU),
    Format("ts-trace", _TORCHSCRIPT, (TORCH,), "torchscript", ".pt", _ON_CPU),
    Format("ts-script", _TORCHSCRIPT, (TORCH,), "torchscript", ".pt", _ON_CPU),
    Format("pt2", "modelport.runtimes.pt2", (TORCH,), "pt2", ".pt2", ("fp32", "fp16", "bf16")),
    Format("tf-savedmodel", "modelport.runtimes.savedmodel", (TENSORFLOW,), "tensorflow", ".savedmodel"),
    Format("tflite", "modelport.runtimes.tflite", (LITERT,), "litert", ".tflite", ("fp32", "fp16", "int8")),
    Format("trt", "modelport.runtimes.tensorrt", (TENSORRT, CUDA), "tensorrt", ".plan", _ON_GPU, gpu=True),
    Format("tf-trt", "modelport.runtimes.tf_trt", (TENSORFLOW,), "tf-trt", ".savedmodel", _ON_GPU[:3], gpu=True),
    Format("paddle", "modelport.runtimes.paddle_inference", (PADDLE,), "paddle", ".paddle", ("fp32", "int8")),
    Format("paddle-lite", "modelport.runtimes.paddle_lite", (), "paddle-lite", ".lite", ("fp32", "fp16", "int8")),
    Step("onnx-legacy", "modelport.routes.onnx_legacy:run", (TORCH,), "torch", "onnx"),
    Step("onnx-dynamo", "modelport.routes.onnx_dynamo:run", (TORCH, ONNXSCRIPT), "torch", "onnx"),
    Step("ts-trace", "modelport.routes.torchscript:trace", (TORCH,), "torch", "ts-trace", joint=True),
    Step("ts-script", "modelport.routes.torchscript:script", (TORCH,), "torch", "ts-script", joint=True),
    Step("pt2", "modelport.routes.pt2:run", (TORCH,), "torch", "pt2"),
    Step("tf-onnx", "modelport.routes.tf_onnx:run", (TENSORFLOW, TF2ONNX), "tensorflow", "onnx"),
    Step("tf-savedmodel", "modelport.routes.savedmodel:run", (TENSORFLOW,), "tensorflow", "tf-savedmodel"),
    Step("tflite", "modelport.routes.tflite:run", (TENSORFLOW,), "tensorflow", "tflite", uses_samples=True),
    Step("paddle-save", "modelport.routes.paddle_save:from_layer", (PADDLE,), "paddle-layer", "paddle"),
    Step("paddle-copy", "modelport.routes.paddle_save:from_file", (PADDLE,), "paddle-file", "paddle"),
    Step("paddle-onnx", "modelport.routes.paddle_onnx:run", (PADDLE, PADDLE2ONNX), "paddle", "onnx"),
    Step("paddle-lite", "modelport.routes.paddle_lite:run", (PADDLE,), "paddle", "paddle-lite"),
    Step("onnx-copy", "modelport.routes.onnx_copy:run", (), "onnx-file", "onnx"),
    Step("openvino", "modelport.routes.openvino:run", (OPENVINO,), "onnx", "openvino"),
    Step("trt", "modelport.routes.tensorrt:run", (TENSORRT, CUDA), "onnx", "trt", uses_samples=True),
    Step("tf-trt", "modelport.routes.tf_trt:run", (TENSORFLOW,), "tf-savedmodel", "tf-trt", uses_samples=True),
    Step("fuse", "modelport.passes.fuse:run", (), "onnx", "onnx", uses_samples=True),
    Step("fp16", "modelport.passes.fp16:run", (), "onnx", "onnx"),
    Step("bf16", "modelport.passes.bf16:run", (), "onnx", "onnx"),
    Step("int8-dynamic", "modelport.passes.int8_dynamic:run", (), "onnx", "onnx", uses_samples=True),
    Step("int8-static", "modelport.passes.int8_static:run", (), "onnx", "onnx", uses_samples=True),
    Step("int8-symmetric", "modelport.passes.int8_symmetric:run", (), "onnx", "onnx", uses_samples=True),
    Step("int8-blockwise", "modelport.passes.int8_blockwise:run", (), "onnx", "onnx"),
    Step("paddle-legacy", "modelport.passes.paddle_legacy:run", (PADDLE,), "paddle", "paddle"),
    Step("int8-paddle", "modelport.passes.int8_paddle:run", (PADDLE,), "paddle", "paddle", uses_samples=True),
    Step("int8-nncf", "modelport.passes.int8_nncf:run", (OPENVINO, NNCF), "openvino", "openvino", uses_samples=True),
)
BUILT_IN_FORMATS = tuple(record.name for record in _BUILT_IN if isinstance(record, Format))

R = TypeVar("R", bound=Record)


@functools.cache
def _plugins() -> tuple[Record, ...]:
    return tuple(record for point in metadata.entry_points(group="modelport.plugins") for record in point.load())


def records(kind: type[R]) -> dict[str, R]:
    return {record.name: record for record in (*_BUILT_IN, *_plugins()) if isinstance(record, kind)}
