"""Silero's voice activity detector, which a transcriber's bundle carries so that it runs without that package."""

import shutil
from importlib import metadata
from pathlib import Path

from modelport.runtime.generation.rules import TOKENS
from modelport.runtime.tasks.record import VAD_LICENSE, VAD_MODEL, TaskRecord
from modelport.runtime.tasks.vad import RATE

NO_VAD = 'The bundle cannot tell speech from music or noise. Run pip install "silero-vad>=6.3", and build it again.'
_FILES = {"silero_vad_16k_sequence.onnx": VAD_MODEL, "LICENSE": VAD_LICENSE}


def needs_vad(record: TaskRecord) -> bool:
    has_windows = record.sound is not None and bool(record.sound.frame) and record.sound.rate == RATE
    return record.name == "transcribe" and record.outputs == (TOKENS,) and has_windows


def find_vad_model() -> dict[str, Path]:
    """The installed files, by their names as assets. The package is not imported, which would set torch's threads."""
    try:
        files = metadata.files("silero-vad") or ()
    except metadata.PackageNotFoundError:
        return {}
    found = {_FILES[file.name]: Path(file.locate()) for file in files if file.name in _FILES}
    return found if VAD_MODEL in found else {}


def copy_vad_model(assets: Path) -> list[str]:
    found = find_vad_model()
    for name, path in found.items():
        shutil.copyfile(path, assets / name)
    return list(found)
