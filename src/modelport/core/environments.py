"""The environments that `modelport env` creates, for frameworks whose versions clash with everything else's."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Environment:
    """`python` is the version that it runs on, and `imports` are the modules that show that it works.

    `overrides` are installed last, without their dependencies and against the pins of what came before.
    """

    purpose: str
    python: str
    requirements: tuple[str, ...]
    imports: tuple[str, ...]
    overrides: tuple[str, ...] = ()


# What workers import, beside TensorFlow 2.15. Later onnx releases need a newer ml_dtypes than it admits.
_BESIDE_TF_2_15 = (
    "tf2onnx==1.17.0", "onnx==1.18.0", "onnxruntime>=1.26", "psutil>=5.9", "pydantic>=2.7",
    "sympy>=1.13", "pillow>=10.3",
)  # fmt: skip
# onnx-ir needs ml_dtypes 0.5 as well. TensorFlow 2.15 pins 0.3, and runs with 0.5.
_OVER_TF_2_15 = ("ml_dtypes>=0.5,<0.6", "onnx-ir>=1.2,<2")
_TF_IMPORTS = ("tensorflow", "tf2onnx", "onnx_ir", "onnxruntime", "pydantic")

ENVIRONMENTS = {
    "estimator": Environment(
        "TensorFlow 2.15, the last with tf.estimator",
        "3.11",
        ("tensorflow-cpu==2.15.1", *_BESIDE_TF_2_15, "ai-edge-litert>=2.4", "openvino>=2026.5"),
        (*_TF_IMPORTS, "tensorflow_estimator"),
        _OVER_TF_2_15,
    ),
    "tf-trt": Environment(
        "TensorFlow 2.15 for NVIDIA GPUs, with the TensorRT 8.6 that it was built for",
        "3.11",
        ("tensorflow[and-cuda]==2.15.1", "tensorrt==8.6.1.post1", *_BESIDE_TF_2_15),
        _TF_IMPORTS,
        _OVER_TF_2_15,
    ),
    # With NumPy 2, its predictor silently answers with garbage.
    "paddle-lite": Environment(
        "Paddle-Lite's opt and its x86 runtime", "3.10", ("paddlelite==2.13rc0", "numpy==1.26.4"), ("paddlelite.lite",)
    ),
}


def default_folder(name: str) -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return data / "modelport" / "envs" / name
