"""Hugging Face models, by name or from a folder. They are exported as PyTorch modules."""

from modelport.core.table import Backend, Need, SourceKind

_NEEDS = (Need("torch", "hf"), Need("transformers", "hf"))
_SOURCE = "modelport.backends.huggingface.source"
_MARKERS = ("config.json", "adapter_config.json", "tokenizer.json")

BACKEND = Backend(
    "huggingface",
    (
        SourceKind("Hugging Face model", f"{_SOURCE}:open_pretrained", _NEEDS, markers=_MARKERS, prefix="hf:"),
        SourceKind("timm model", f"{_SOURCE}:open_timm", (*_NEEDS, Need("timm", "timm")), prefix="timm:"),
    ),
    rank=50,  # After TensorFlow, since a SavedModel may have a config.json beside it.
    libraries=("transformers", "sentence-transformers", "peft", "timm"),
    reads={"Hugging Face models": _NEEDS},
)
