"""Hugging Face models, by name or from a folder. They are exported as PyTorch modules."""

from modelport.build.core.table import Backend, SourceKind, Step
from modelport.runtime.engines.table import Need

_NEEDS = (Need("torch", "hf"), Need("transformers", "hf"))
_HERE = "modelport.backends.huggingface"
CONFIG = "config.json"  # Also an asset of the bundle, for transformers.js.
_SOURCE = f"{_HERE}.source"
_MARKERS = ("config.json", "adapter_config.json", "tokenizer.json")

BACKEND = Backend(
    "huggingface",
    (
        SourceKind("Hugging Face model", f"{_SOURCE}:open_pretrained", _NEEDS, markers=_MARKERS, prefix="hf:"),
        SourceKind("model in transformers' own code", f"{_SOURCE}:open_stock", _NEEDS, prefix="transformers:"),
        SourceKind("timm model", f"{_SOURCE}:open_timm", (*_NEEDS, Need("timm", "timm")), prefix="timm:"),
        Step(
            "onnx-decoder",
            f"{_HERE}.decoder_export:run",
            _NEEDS,
            "language-model",
            "onnx",
            reads=("opset", "has_own_opset"),
        ),
    ),
    rank=50,  # After TensorFlow, since a SavedModel may have a config.json beside it.
    planner=f"{_HERE}.plans:PretrainedPlanner",
    libraries=("transformers", "sentence-transformers", "peft", "timm"),
    reads={"Hugging Face models": _NEEDS},
)
