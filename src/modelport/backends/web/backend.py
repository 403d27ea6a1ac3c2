"""The browser as a `--target`, for which headless Chromium stands in."""

from modelport.build.core.table import Backend, Platform
from modelport.runtime.system.cpu import Cpu

WEB = Platform(
    "web",
    "modelport.backends.web.emulator",
    purpose="onnxruntime-web, for --target web",
    cpu=Cpu("onnxruntime-web", "wasm32", ("simd128",)),
    formats=("onnx",),
    runs_python=False,
    package="modelport.backends.web.package:package_for_web",
)

BACKEND = Backend("web", (WEB,))
