"""The browser as a `--target`, for which headless Chromium stands in."""

from modelport.core.cpu import Cpu
from modelport.core.table import Backend, Platform

WEB = Platform(
    "web",
    "modelport.backends.web.stand_in",
    purpose="onnxruntime-web, for --target web",
    cpu=Cpu("onnxruntime-web", "wasm32", ("simd128",)),
    formats=("onnx",),
    runs_python=False,
)

BACKEND = Backend("web", (WEB,))
