"""ONNX files and ONNX Runtime, with the rewrites and quantizers for them."""

from modelport.build.core.table import Backend, Format, Inspector, SourceKind, Step

_HERE = "modelport.backends.onnx"
_KERNELS_SHARE = 0.2


def _quantizer(name: str, precision: str = "int8", uses_samples: bool = False) -> Step:
    target = f"{_HERE}.quantize.{name.replace('-', '_')}:run"
    return Step(name, target, (), "onnx", "onnx", uses_samples, precision=precision)


BACKEND = Backend(
    "onnx",
    (
        SourceKind(
            "ONNX",
            f"{_HERE}.source:open_onnx",
            (),
            (".onnx",),
            files=f"{_HERE}.copy:with_weights",
        ),
        Inspector("ONNX", f"{_HERE}.describe:read", (), (".onnx",)),
        Format(
            "onnx",
            "onnxruntime",
            ".onnx",
            precisions=("fp32", "fp16", "bf16", "int8", "int4"),
            gpu_optional=True,
            specializes=True,
            is_usual=True,
            operator_times=f"{_HERE}.operator_times:time_operators",
            convolution_share=f"{_HERE}.graph.summary:convolution_share",
            hash_graph=f"{_HERE}.graph.summary:hash_graph",
            add_kv_cache=f"{_HERE}.kv_cache.pair:offer_cached_form",
        ),
        Step("onnx-copy", f"{_HERE}.copy:run", (), "onnx-file", "onnx"),
        Step("keep-nans", f"{_HERE}.rewrites.mends:keep_nans", (), "onnx", "onnx", mends=("gap",)),
        Step("exact-values", f"{_HERE}.rewrites.mends:exact_values", (), "onnx", "onnx", mends=("value",)),
        Step("fuse", f"{_HERE}.rewrites.fuse:run", (), "onnx", "onnx", uses_samples=True),
        Step("kernels", f"{_HERE}.kernels.uniform:run", (), "onnx", "onnx"),
        Step(
            "int8-kernels",
            f"{_HERE}.kernels.mixed:run",
            (),
            "onnx",
            "onnx",
            True,
            precision="int8",
            has_int16=True,
            call_share=_KERNELS_SHARE,
        ),
        Step(
            "groups",
            f"{_HERE}.kernels.grouped:run",
            (),
            "onnx",
            "onnx",
            True,
            precision="int8",
            uses_continuations=True,
            has_int16=True,
            call_share=_KERNELS_SHARE,
        ),
        _quantizer("fp16", "fp16"),
        _quantizer("bf16", "bf16"),
        _quantizer("int8-dynamic", uses_samples=True),
        _quantizer("int8-static", uses_samples=True),
        _quantizer("int8-symmetric", uses_samples=True),
        _quantizer("int8-blockwise"),
        _quantizer("int8-stock"),
    ),
    rank=10,
    planner=f"{_HERE}.plans:OnnxPlanner",
    libraries=("onnx", "onnx-ir", "onnxruntime"),
    reads={"ONNX models": ()},
)
