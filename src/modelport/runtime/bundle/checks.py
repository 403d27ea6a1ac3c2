"""Compare the files that one artifact needs with their checksums."""

import posixpath

from modelport.runtime.bundle.manifest import ArtifactRecord, Manifest, check_files, files_under
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.bundle.side_files import side_files


def check_artifact(bundle: Bundle, record: ArtifactRecord, with_golden: bool) -> None:
    """Check the artifact's whole folder, and whatever else its runtime or its caller will read."""
    manifest = bundle.manifest
    needed = files_under(manifest, needed_paths(manifest, record, with_golden))
    check_files(bundle.folder, manifest, needed)
    sides = {name for path in dict.fromkeys(record.files.values()) for name in side_files(bundle, record, path)}
    check_files(bundle.folder, manifest, sides.difference(needed))


def needed_paths(manifest: Manifest, record: ArtifactRecord, with_golden: bool) -> list[str]:
    """The files and folders that the manifest gives for running this artifact."""
    folders = [posixpath.dirname(path) or path for path in record.files.values()]
    states = [entry.initial_state for entry in manifest.entries.values() if entry.initial_state]
    goldens = [golden.path for golden in record.golden if with_golden]
    return [*folders, *states, *asset_paths(manifest), *goldens]


def asset_paths(manifest: Manifest) -> list[str]:
    return [*manifest.assets, "assets"]
