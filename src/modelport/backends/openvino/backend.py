"""OpenVINO IR, converted from ONNX and quantized by NNCF."""

from modelport.build.core.table import Backend, Format, Inspector, Step
from modelport.runtime.engines.table import OPENVINO, Need

_HERE = "modelport.backends.openvino"
NNCF = Need("nncf", "openvino")

BACKEND = Backend(
    "openvino",
    (
        Inspector("OpenVINO IR", f"{_HERE}.describe:read", (), (".xml",)),
        Format(
            "openvino",
            "openvino",
            ".xml",
            precisions=("fp32", "fp16", "bf16", "int8"),
            specializes=True,
            is_usual=True,
            operator_times="modelport.runtime.engines.openvino.runner:time_operators",
        ),
        Step("openvino", f"{_HERE}.convert:run", (OPENVINO,), "onnx", "openvino"),
        Step("int8-nncf", f"{_HERE}.int8:run", (OPENVINO, NNCF), "openvino", "openvino", True, precision="int8"),
    ),
    rank=20,
    planner=f"{_HERE}.plans:OpenVinoPlanner",
    libraries=("openvino", "nncf"),
)
