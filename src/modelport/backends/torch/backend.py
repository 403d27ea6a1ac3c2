"""PyTorch modules, TorchScript and torch.export: as sources, and as formats."""

from typing import Any

from modelport.build.core.table import Backend, Format, Framework, Inspector, SourceKind, Step
from modelport.runtime.engines.table import TORCH, Need

_HERE = "modelport.backends.torch"
ONNXSCRIPT = Need("onnxscript", "torch")
_SCRIPT_SUFFIXES = (".pt", ".pth", ".ts", ".jit", ".zip")
_PRECISIONS = ("fp32", "fp16", "bf16", "int8")
_PROGRAM_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
_TRACED: dict[str, Any] = {"way_out": "Keep sizes and values as tensors there", "unfrozen": "ts-script"}
_JOINT: dict[str, Any] = {"joint": True, "reads": ("keep_parameters",), "on_device": True}


def _to_onnx(name: str, *needs: Need) -> Step:
    target = f"{_HERE}.export.{name.replace('-', '_')}:run"
    return Step(name, target, (TORCH, *needs), "torch", "onnx", reads=("opset", "has_own_opset"), **_TRACED)


BACKEND = Backend(
    "torch",
    (
        Framework(
            "torch",
            f"{_HERE}.source.module:open_module",
            packages=("torch",),
            title="PyTorch",
            takes=("a torch.nn.Module",),
            pickler=f"{_HERE}.source.pickler",
        ),
        SourceKind("TorchScript", f"{_HERE}.source.files:open_script", (TORCH,), _SCRIPT_SUFFIXES),
        SourceKind(
            "checkpoint", f"{_HERE}.source.files:refuse_checkpoint", (TORCH,), (".ckpt", ".safetensors"), is_read=False
        ),
        SourceKind("torch.export", f"{_HERE}.source.files:open_program", (TORCH,), (".pt2",)),
        Inspector("TorchScript", f"{_HERE}.describe:read_script", (TORCH,), _SCRIPT_SUFFIXES),
        Inspector("torch.export", f"{_HERE}.describe:read_program", (TORCH,), (".pt2",)),
        Format("ts-trace", "torchscript", ".pt", _PRECISIONS, gpu_optional=True),
        Format("ts-script", "torchscript", ".pt", _PRECISIONS, gpu_optional=True),
        Format("pt2", "pt2", ".pt2", _PROGRAM_PRECISIONS, gpu_optional=True, compile=f"{_HERE}.programs.compile:run"),
        _to_onnx("onnx-legacy"),
        _to_onnx("onnx-dynamo", ONNXSCRIPT),
        Step("ts-trace", f"{_HERE}.export.torchscript:trace", (TORCH,), "torch", "ts-trace", **_JOINT, **_TRACED),
        Step("ts-script", f"{_HERE}.export.torchscript:script", (TORCH,), "torch", "ts-script", **_JOINT),
        Step("pt2", f"{_HERE}.export.pt2:run", (TORCH,), "torch", "pt2", on_device=True, **_TRACED),
        Step("pt2-half", f"{_HERE}.programs.half:run", (TORCH,), "pt2", "pt2", uses_samples=True),
    ),
    rank=30,  # Before TensorFlow, since a Keras model on PyTorch is a torch.nn.Module.
    planner=f"{_HERE}.plans:TorchPlanner",
    libraries=("torch", "onnxscript"),
    reads={"PyTorch, TorchScript and .pt2 models": (TORCH, ONNXSCRIPT)},
)
