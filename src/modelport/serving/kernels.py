"""Serving an artifact that has modelport's own operators."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path

from modelport.backends.onnx.kernels.library import LIBRARY, why_no_kernels
from modelport.bundle.manifest import ArtifactRecord
from modelport.bundle.open import Bundle
from modelport.core.errors import InputError
from modelport.core.runtime import KERNELS
from modelport.serving.served import Served


def choose_artifact(bundle: Bundle, named: str | None, with_kernels: bool) -> tuple[ArtifactRecord, list[str]]:
    """With notes on the choice. Without its library, such an artifact is slower than the exact one."""
    record, fallback = bundle.artifact(named), bundle.manifest.fallback
    if not record.options.get(KERNELS):
        if with_kernels:
            raise InputError(f"{record.name} does not use modelport's kernels. Drop --kernels.")
        return record, []
    if with_kernels:
        if reason := why_no_kernels():
            raise InputError(f"--kernels needs the library, and {reason}.")
        return record, []
    if named is None and fallback:
        return bundle.artifact(fallback), [f"{record.name} is faster, but needs a library. Add --kernels to serve it."]
    return record, [f"{record.name} runs several times more slowly without its library. Add --kernels."]


def with_library(served: Served, model: Path) -> Served:
    """`model` is the folder that Triton will see. The library is named by its content, and so stamps the config."""
    library = LIBRARY.read_bytes()
    name = f"{LIBRARY.stem}-{hashlib.sha256(library).hexdigest()[:12]}{LIBRARY.suffix}"
    note = f"The config names {model / name}. Correct op_library_filename if Triton sees that file at another path."
    return dataclasses.replace(
        served,
        settings=served.settings | {"model_operations": {"op_library_filename": str(model / name)}},
        files=served.files | {name: library},
        notes=(*served.notes, note),
    )
