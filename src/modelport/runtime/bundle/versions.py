"""Tell whether an artifact's runtime is still the one that it was verified with."""

from importlib import metadata

from modelport.runtime import VERSION
from modelport.runtime.bundle.manifest import ArtifactRecord, Manifest
from modelport.runtime.engines.runner import KERNELS
from modelport.runtime.engines.table import engine_of


def has_same_runtime(manifest: Manifest, record: ArtifactRecord) -> bool:
    """Whether the runtime's version is the manifest's. False too where the manifest has none for it."""
    engine = engine_of(record.runtime)
    package = engine.distribution or engine.name
    # One library can come under several names, such as tensorflow and tensorflow-cpu.
    names = [name for name in manifest.versions if name == package or name.startswith(f"{package}-")]
    if not names:
        return False
    if record.options.get(KERNELS):
        names.append("modelport")
    return all(_installed_version(name) == manifest.versions.get(name) for name in names)


def _installed_version(package: str) -> str | None:
    try:
        return VERSION if package == "modelport" else metadata.version(package)  # A packaged folder has no metadata.
    except metadata.PackageNotFoundError:
        return None
