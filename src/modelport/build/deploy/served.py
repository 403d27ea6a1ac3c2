"""What is to be packaged, and one entry's artifact as a Triton backend sees it."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelport.runtime.bundle.manifest import ArtifactRecord, EntryRecord
from modelport.runtime.bundle.open import Bundle, is_bundle
from modelport.runtime.core.errors import InputError


@dataclass(frozen=True)
class EntryToServe:
    """What is to be served."""

    bundle: Bundle
    record: ArtifactRecord
    name: str

    @property
    def entry(self) -> EntryRecord:
        return self.bundle.manifest.entries[self.name]

    @property
    def path(self) -> Path:
        return self.bundle.folder / self.record.files[self.name]

    @property
    def on_gpu(self) -> bool:
        return self.record.options.get("device") == "cuda"


@dataclass(frozen=True)
class ServedTensor:
    """`name` is the backend's. A dynamic axis is -1."""

    name: str
    dtype: str
    dims: tuple[int, ...]
    decides_shapes: bool = False


@dataclass(frozen=True)
class Served:
    """`inputs` and `outputs` are keyed by the signature's names. `settings` are further fields of the config.

    `files` go beside the config. `no_batching` and `no_state` say why the backend cannot do that for this artifact.
    """

    backend: str
    platform: str | None
    inputs: dict[str, ServedTensor]
    outputs: dict[str, ServedTensor]
    settings: dict[str, Any] = field(default_factory=dict)
    no_batching: str | None = None
    no_state: str | None = None
    notes: tuple[str, ...] = ()
    files: dict[str, bytes] = field(default_factory=dict)


def check_outside(output: Path, bundle: Bundle) -> None:
    if is_bundle(output) or output.resolve().is_relative_to(bundle.folder.resolve()):
        raise InputError(f"{output} is a bundle, or inside one. Choose another output.")


def pairs_by_order(pairs: Mapping[str, str]) -> bool:
    """Triton sorts the names of state inputs and of state outputs apart, and feeds the nth output to the nth input."""
    return [pairs[output] for output in sorted(pairs)] == sorted(pairs.values())


def copy_to(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
