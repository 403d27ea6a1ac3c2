"""Make sure that every worker holds the same model, and hash it for the cache."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

import torch

from modelport.backends.torch.source.copies import attributes
from modelport.build.sources.own_code import own_files
from modelport.runtime.core.errors import StepError

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = attributes(module)
    return {name: v.data for name, v in named if isinstance(v, torch.Tensor) and v.layout == torch.strided}


def keep_weights(module: torch.nn.Module, path: Path) -> None:
    """Save the weights to `path`; or, in a worker that was restarted, put the saved ones into `module`."""
    weights = weights_of(module)
    if not path.exists():
        torch.save(weights, path)
        return
    kept = torch.load(path, mmap=True, weights_only=True)
    if {name: t.shape for name, t in kept.items()} != {name: t.shape for name, t in weights.items()}:
        raise StepError("get_model() built a different network when it was called again. Seed its choices.")
    for name, tensor in weights.items():
        if not torch.equal(tensor, kept[name]):
            tensor.copy_(kept[name])


def hash_module(module: torch.nn.Module, call: str, origin: Path | None) -> str:
    settings = [(name, value) for name, value in attributes(module) if not isinstance(value, torch.Tensor)]
    plain = [(name, value) for name, value in settings if isinstance(value, bool | int | float | str)]
    classes = [type(part).__qualname__ for part in module.modules()]
    digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", repr((call, classes, plain))).encode())
    if origin is not None:
        with origin.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: digest).hexdigest()
    for name, tensor in weights_of(module).items():
        digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        dense = tensor.dequantize() if tensor.is_quantized else tensor.resolve_conj()
        digest.update(dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    for name, value in attributes(module):
        if isinstance(value, torch.Tensor) and value.layout in _SPARSE:
            entries = value.detach().cpu().to_sparse_coo().coalesce()
            digest.update(f"{name}{value.shape}".encode() + entries.indices().numpy().tobytes())
            digest.update(entries.values().contiguous().view(torch.uint8).numpy().data)
    for file in map(Path, sorted(own_files(module))):
        digest.update(file.read_bytes() if file.is_file() else b"")
    return digest.hexdigest()
