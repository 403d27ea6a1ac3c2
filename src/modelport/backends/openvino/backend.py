"""OpenVINO IR, converted from ONNX and quantised by NNCF."""

from modelport.build.core.table import Backend, Format, Inspector, Need, Step

_HERE = "modelport.backends.openvino"
OPENVINO = Need("openvino", "openvino")
NNCF = Need("nncf", "openvino")

BACKEND = Backend(
    "openvino",
    (
        Inspector("OpenVINO IR", f"{_HERE}.describe:read", (), (".xml",)),
        Format(
            "openvino",
            "modelport.runtime.engines.openvino.runner",
            (OPENVINO,),
            runtime="openvino",
            suffix=".xml",
            precisions=("fp32", "fp16", "bf16", "int8"),
            specialises=True,
            beside="{stem}.bin",
            operator_times="modelport.runtime.engines.openvino.runner:time_operators",
        ),
        Step("openvino", f"{_HERE}.convert:run", (OPENVINO,), "onnx", "openvino"),
        Step("int8-nncf", f"{_HERE}.int8:run", (OPENVINO, NNCF), "openvino", "openvino", True, precision="int8"),
    ),
    rank=20,
    planner=f"{_HERE}.plans:OpenVinoPlanner",
    libraries=("openvino", "nncf"),
)
