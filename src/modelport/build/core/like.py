"""The bundle that `--like` names, and the settings that a new build takes over from it."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from modelport.runtime.bundle.manifest import ArtifactRecord, Manifest
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import Gate

# What describes the model or the artifacts. Paths are left out, and so is leave to put samples in a bundle.
_KEPT = (
    "to", "precision", "exact", "threads", "opset", "max_batch_size", "workspace", "valid_targets", "optimize_out_type",
    "task", "entry", "dynamic", "static", "state", "chunk_seconds", "sample_rate", "allow_untaken_branches",
    "keep_parameters", "target", "device",
)  # fmt: skip


@dataclass(frozen=True)
class Like:
    """`taken` are the settings that the caller did not give, and that came from the bundle."""

    name: str
    manifest: Manifest
    taken: dict[str, Any]

    @property
    def artifacts(self) -> list[ArtifactRecord]:
        """The default comes first, and then the fallback."""
        manifest = self.manifest
        return sorted(
            manifest.artifacts, key=lambda each: (each.name != manifest.default, each.name != manifest.fallback)
        )


def settings_to_keep(options: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON would hold them."""
    kept = {name: options[name] for name in _KEPT if _is_given(options.get(name))}
    if isinstance(task := kept.get("task"), Mapping):
        kept["task"] = {key: value for key, value in task.items() if key != "tokenizer"}
    plain: dict[str, Any] = to_jsonable_python(kept, fallback=lambda value: np.asarray(value).tolist())
    return plain


def open_like(path: str | os.PathLike[str], options: Mapping[str, Any]) -> Like:
    """Only the manifest is read, so the new bundle may replace the old one."""
    try:
        manifest = open_bundle(path).manifest
    except InputError as error:
        raise InputError(f"--like: {error}") from None
    usual = dataclasses.asdict(Gate())
    settings = {name: value for name, value in dataclasses.asdict(manifest.gate).items() if value != usual[name]}
    settings |= settings_to_keep(manifest.settings)
    if manifest.objective not in (None, "latency"):
        settings["objective"] = manifest.objective
    given = {name for name, value in options.items() if _is_given(value)}
    if given & {"precision", "exact"}:  # They answer one question.
        given |= {"precision", "exact"}
    return Like(Path(path).name, manifest, {name: value for name, value in settings.items() if name not in given})


def _is_given(value: Any) -> bool:
    return value is not None and value is not False and value not in ("", (), [], {})
