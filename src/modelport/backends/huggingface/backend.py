"""Hugging Face models, by name or from a folder. They are exported as PyTorch modules."""

from modelport.core.table import Backend, Need, SourceKind

_NEEDS = (Need("torch", "hf"), Need("transformers", "hf"))
_OPEN = "modelport.backends.huggingface.source:open_pretrained"

BACKEND = Backend(
    "huggingface",
    (SourceKind("Hugging Face model", _OPEN, _NEEDS, markers=("config.json",), prefix="hf:"),),
    rank=50,  # After TensorFlow, since a SavedModel may have a config.json beside it.
    libraries=("transformers", "sentence-transformers"),
    reads={"Hugging Face models": _NEEDS},
)
