"""TensorRT engines, built from ONNX or inside a SavedModel, and ONNX Runtime on the GPU."""

from modelport.backends.tensorflow.backend import BESIDE_TF_2_15, OVER_TF_2_15, TF_IMPORTS
from modelport.build.core.environments import Environment
from modelport.build.core.table import Backend, Format, Step
from modelport.runtime.engines.table import TENSORFLOW, TENSORRT

_HERE = "modelport.backends.tensorrt"
_PRECISIONS = ("fp32", "tf32", "fp16", "int8")
# Its search path has the folder tensorrt, and it asks for the full version. The wheels have neither.
_WHERE_TENSORFLOW_LOOKS = tuple(
    (f"tensorrt/{library}.so.{version}", f"tensorrt_libs/{library}.so.8")
    for library in ("libnvinfer", "libnvinfer_plugin")
    for version in ("8", "8.6.1")
)

BACKEND = Backend(
    "tensorrt",
    (
        Format("trt", "tensorrt", ".plan", _PRECISIONS, gpu=True),
        Format("tf-trt", "tf-trt", ".savedmodel", _PRECISIONS[:3], gpu=True),
        Step("trt", f"{_HERE}.build:run", TENSORRT, "onnx", "trt", uses_samples=True, alone=True),
        Step(
            "tf-trt", f"{_HERE}.tf_build:run", (TENSORFLOW,), "tf-savedmodel", "tf-trt", uses_samples=True, alone=True
        ),
    ),
    rank=60,
    planner=f"{_HERE}.plans:GpuPlanner",
    environments={
        "tf-trt": Environment(
            "TensorFlow 2.15 for NVIDIA GPUs, with the TensorRT 8.6 that it was built for",
            "3.11",
            ("tensorflow[and-cuda]==2.15.1", "tensorrt==8.6.1.post1", *BESIDE_TF_2_15),
            TF_IMPORTS,
            OVER_TF_2_15,
            _WHERE_TENSORFLOW_LOOKS,
        )
    },
)
