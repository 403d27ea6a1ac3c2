"""The runtimes that can run an artifact. Each only names its code, so nothing is imported until it is used.

Another package adds its own with an entry point in the group `modelport.engines`, which names an `Engine`.
"""

import functools
import pkgutil
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from modelport.runtime.core.errors import install_hint
from modelport.runtime.engines.kv_cache_names import CACHED_FILE, PAGED_FILE

_HERE = "modelport.runtime.engines"
# Ends the runtime's name in a manifest, so that a reader which knows nothing of methods refuses the artifact.
WITH_METHODS = "+methods"


@dataclass(frozen=True)
class Need:
    """A module to import, and the extra that installs it. One that is `apart` crashes beside other frameworks.

    `install` says how, for one that the extra cannot bring.
    """

    module: str
    extra: str
    apart: bool = False
    install: str = ""

    @property
    def lack(self) -> str:
        return f"needs {self.module}: {self.install or install_hint(self.extra)}"


OPENVINO = Need("openvino", "openvino")
TORCH = Need("torch", "torch")
EXECUTORCH = (Need("executorch", "executorch"), Need("torch", "executorch"))
TENSORFLOW = Need("tensorflow", "tensorflow")
LITERT = Need("ai_edge_litert", "tensorflow")
TENSORRT = (Need("tensorrt", "tensorrt"), Need("cuda", "tensorrt"))
PADDLE = Need("paddle", "paddle", apart=True)


def resolve(target: str) -> Any:
    return pkgutil.resolve_name(target)


@dataclass(frozen=True)
class Engine:
    """`name` is what a manifest calls the runtime. `module` has `open_artifact` and `intermediates`."""

    name: str
    module: str
    needs: tuple[Need, ...] = ()
    distribution: str = ""  # The package whose version matters, if that is not named like the runtime.
    beside: str = ""  # A file that the runtime reads too, made from the artifact's {name} or {stem}.
    side_files: str = ""  # (path) -> the names of the files that the artifact itself refers to.
    kernels: str = ""  # The module of modelport's own operators for it: `LIBRARY`, `why_no_kernels` and `chosen_path`.
    kv_cache_files: tuple[str, ...] = ()  # Like `beside`: the forms of an entry that generate with a KV cache.

    @property
    def library(self) -> str:
        """The module that it needs first. Engines and steps with the same library can share a worker."""
        return self.needs[0].module if self.needs else ""


_BUILT_IN = (
    Engine(
        "onnxruntime",
        f"{_HERE}.onnx.runner",
        side_files=f"{_HERE}.onnx.locations:side_files",
        kernels=f"{_HERE}.onnx.kernels",
        kv_cache_files=(CACHED_FILE, PAGED_FILE),
    ),
    Engine("openvino", f"{_HERE}.openvino.runner", (OPENVINO,), beside="{stem}.bin"),
    Engine("torchscript", f"{_HERE}.torch.torchscript", (TORCH,), "torch"),
    Engine("pt2", f"{_HERE}.torch.pt2", (TORCH,), "torch"),
    Engine("executorch", f"{_HERE}.torch.executorch", EXECUTORCH),
    Engine("tensorflow", f"{_HERE}.tensorflow.savedmodel", (TENSORFLOW,)),
    Engine("litert", f"{_HERE}.tensorflow.litert", (LITERT,), "ai-edge-litert"),
    Engine("tf-trt", f"{_HERE}.tensorflow.tf_trt", (TENSORFLOW,)),
    Engine("tensorrt", f"{_HERE}.tensorrt.runner", TENSORRT, beside="{name}.json"),
    Engine("paddle", f"{_HERE}.paddle.runner", (PADDLE,), "paddlepaddle"),
    Engine("paddle-lite", f"{_HERE}.paddle.lite"),
)


@functools.cache
def _plugins() -> tuple[Engine, ...]:
    return tuple(point.load() for point in metadata.entry_points(group="modelport.engines"))


def engine_of(runtime: str) -> Engine:
    """The engine of this name. A plugin's replaces a built-in one, and one that is unknown here has no `module`."""
    known = {engine.name: engine for engine in (*_BUILT_IN, *_plugins())}
    return known.get(runtime.removesuffix(WITH_METHODS), Engine(runtime, ""))
