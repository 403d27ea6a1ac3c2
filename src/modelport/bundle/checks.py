"""Compare the files that one artifact needs with their checksums."""

from __future__ import annotations

import posixpath

from modelport.bundle.manifest import ArtifactRecord, check_files
from modelport.bundle.open import Bundle
from modelport.bundle.side_files import side_files


def check_artifact(bundle: Bundle, record: ArtifactRecord, with_golden: bool) -> None:
    """Its whole folder is checked, and whatever else its runtime or its caller will read."""
    manifest = bundle.manifest
    folders = {posixpath.dirname(path) or path for path in record.files.values()}
    states = [entry.initial_state for entry in manifest.entries.values() if entry.initial_state]
    goldens = [golden.path for golden in record.golden if with_golden]
    check_files(bundle.folder, manifest, [*folders, *states, *manifest.assets, *goldens])
    sides = [name for path in dict.fromkeys(record.files.values()) for name in side_files(bundle, record, path)]
    checked = tuple(f"{folder}/" for folder in folders)
    check_files(bundle.folder, manifest, [name for name in sides if not name.startswith(checked)])
