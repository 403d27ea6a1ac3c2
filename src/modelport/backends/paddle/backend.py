"""Paddle Layers and inference models as sources; Paddle Inference and Paddle-Lite as formats."""

from modelport.build.core.environments import Environment
from modelport.build.core.table import Backend, Format, Framework, Inspector, SourceKind, Step
from modelport.runtime.engines.table import PADDLE, Need

_HERE = "modelport.backends.paddle"
PADDLE2ONNX = Need(
    "paddle2onnx", "paddle", apart=True, install="pip install --no-deps paddle2onnx==2.1.0, on Python 3.11 or 3.12"
)
_FIND_LITE = "modelport.runtime.engines.paddle.lite_programs:lite_python"
_FINDER = "modelport.runtime.engines.paddle.files:find_paddle_files"

BACKEND = Backend(
    "paddle",
    (
        Framework(
            "paddle",
            f"{_HERE}.layer_source:open_layer",
            packages=("paddle",),
            title="Paddle",
            takes=("a paddle.nn.Layer",),
        ),
        SourceKind(
            "Paddle model",
            f"{_HERE}.saved_source:open_saved",
            suffixes=(".pdmodel",),
            finder=_FINDER,
            files="modelport.runtime.engines.paddle.files:list_paddle_files",
        ),
        Inspector("Paddle model", f"{_HERE}.describe:read", (PADDLE,), (".pdmodel",), finder=_FINDER),
        Format("paddle", "paddle", ".paddle", ("fp32", "int8"), alone=True),
        Format("paddle-lite", "paddle-lite", ".lite", ("fp32", "fp16", "int8"), check=_FIND_LITE, alone=True),
        Step("paddle-save", f"{_HERE}.save:from_layer", (PADDLE,), "paddle-layer", "paddle"),
        Step("paddle-copy", f"{_HERE}.save:from_file", (PADDLE,), "paddle-file", "paddle"),
        Step(
            "paddle-onnx", f"{_HERE}.to_onnx:run", (PADDLE, PADDLE2ONNX), "paddle", "onnx", reads=("opset",), alone=True
        ),
        Step("paddle-lite", f"{_HERE}.lite.convert:run", (PADDLE,), "paddle", "paddle-lite", alone=True),
        Step("paddle-legacy", f"{_HERE}.legacy:run", (PADDLE,), "paddle", "paddle", alone=True),
        Step("int8-paddle", f"{_HERE}.int8:run", (PADDLE,), "paddle", "paddle", True, precision="int8", alone=True),
    ),
    rank=70,
    planner=f"{_HERE}.plans:PaddlePlanner",
    check_request=f"{_HERE}.lite.flags:check_request",
    libraries=("paddlepaddle", "paddle2onnx"),
    reads={"Paddle Layers and inference models": (PADDLE, PADDLE2ONNX)},
    environments={
        # With NumPy 2, its predictor silently answers with garbage.
        "paddle-lite": Environment(
            "Paddle-Lite's opt and its x86 runtime",
            "3.10",
            ("paddlelite==2.13rc0", "numpy==1.26.4"),
            ("paddlelite.lite",),
        )
    },
)
