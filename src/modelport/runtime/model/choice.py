"""Choose among a bundle's artifacts by the device that they run on."""

from modelport.runtime.bundle.manifest import ArtifactRecord
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.gpu import check_device


def artifact_for(bundle: Bundle, artifact: str | None, device: str | None) -> str | None:
    """The name to load. None leaves it to the default artifact, with its fallback."""
    if device is None:
        return artifact
    check_device(device)
    manifest = bundle.manifest
    there = [each for each in manifest.artifacts if _device_of(each) == device]
    if not there:
        raise InputError(f"The bundle has no artifact for {device}. Build it again with --device {device}.")
    if artifact is not None:
        of_format = [each for each in there if each.format == artifact]
        record = of_format[0] if len(of_format) == 1 else bundle.artifact(artifact)
        if record not in there:
            names = ", ".join(each.name for each in there)
            raise InputError(f"{record.name} runs on {_device_of(record)}. For {device}, choose one of: {names}.")
        return record.name
    if device == "cpu" and bundle.artifact() in there:
        return None
    return min(there, key=lambda each: (each.name != manifest.default, each.name != manifest.fallback)).name


def _device_of(record: ArtifactRecord) -> str:
    return str(record.options.get("device", "cpu"))
