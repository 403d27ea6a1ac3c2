"""Serving an artifact that has modelport's own operators."""

import dataclasses
import hashlib
from pathlib import Path

from modelport.build.deploy.served import Served
from modelport.runtime.bundle.manifest import ArtifactRecord
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.domain import left_out
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.onnx.kernels import LIBRARY, why_no_kernels
from modelport.runtime.engines.runner import KERNELS
from modelport.runtime.model.routing import wider_artifact


def choose_artifact(bundle: Bundle, named: str | None, with_kernels: bool) -> tuple[ArtifactRecord, list[str]]:
    """With notes on the choice. Without its library, such an artifact is slower than the exact one."""
    record, fallback = bundle.artifact(named), bundle.manifest.fallback
    if wrong := left_out(record.options):
        if named is None and (wider := wider_artifact(bundle.manifest, record)) and not left_out(wider.options):
            return wider, [f"{record.name} is faster, but wrong for {wrong}, which Triton cannot keep from it."]
        if named is None:
            raise InputError(
                f"{record.name} is wrong for {wrong}, which Triton cannot keep from it. "
                f"If your clients never send that, add --artifact {record.name}."
            )
    notes = [f"{record.name} is wrong for {wrong}. Do not send that."] if wrong else []
    record, more = _by_kernels(bundle, record, fallback if named is None else None, with_kernels)
    return record, notes + more


def _by_kernels(
    bundle: Bundle, record: ArtifactRecord, fallback: str | None, with_kernels: bool
) -> tuple[ArtifactRecord, list[str]]:
    if not record.options.get(KERNELS):
        if with_kernels:
            raise InputError(f"{record.name} does not use modelport's kernels. Drop --kernels.")
        return record, []
    if with_kernels:
        if reason := why_no_kernels():
            raise InputError(f"--kernels needs the library, and {reason}.")
        return record, []
    if fallback:
        return bundle.artifact(fallback), [f"{record.name} is faster, but needs a library. Add --kernels to serve it."]
    return record, [f"{record.name} runs several times more slowly without its library. Add --kernels."]


def with_library(served: Served, model: Path) -> Served:
    """`model` is the folder that Triton will see. The library is named by its content, and so stamps the config."""
    library = LIBRARY.read_bytes()
    name = f"{LIBRARY.stem}-{hashlib.sha256(library).hexdigest()[:12]}{LIBRARY.suffix}"
    note = f"The config names {model / name}. Correct op_library_filename if Triton sees that file at another path."
    settings = served.settings | {"model_operations": {"op_library_filename": str(model / name)}}
    files = served.files | {name: library}
    return dataclasses.replace(served, settings=settings, files=files, notes=(*served.notes, note))
