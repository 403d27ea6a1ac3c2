"""The gate as `--embed-holdout` stores it in a bundle.

These records, and those in them, are part of the bundle's format: a new field needs a default.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import Continuation
from modelport.build.reference.streams import Streams
from modelport.build.system.records import RECORD_NAME, load_record, with_paths
from modelport.build.verify.lossy import LossyChecks
from modelport.runtime.bundle.manifest import RESTORE, check_files
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Tensors, read_case
from modelport.runtime.core.tolerance import NOISE_FACTOR


@dataclass(frozen=True)
class Noise:
    """Noise as stored up to format 4: the largest rounding error in each output, and those that hang on a tie."""

    errors: dict[str, float] = field(default_factory=dict)
    tied: tuple[str, ...] = ()


@dataclass(frozen=True)
class KnownNoise:
    """The source's noise on the check at `path`. `file` is a Case of how far each value may lie off."""

    path: Path
    noise: Noise = field(default_factory=Noise)
    file: Path | None = None

    def read(self) -> Tensors:
        if self.file:
            return read_case(self.file).outputs
        errors = {name: np.array(NOISE_FACTOR * error) for name, error in self.noise.errors.items()}
        return errors | {name: np.array(np.inf) for name in self.noise.tied}


@dataclass(frozen=True)
class StoredEntry:
    """`checks` are the exact gate's. `classes` are the hold-out's labels, and `metric` names what the build scored.

    `snr_db` is what each lossy artifact had on the hold-out. `timing` are inputs, and `calls` their weight.
    `usual` is each output's largest value on the samples, and the file `scales` has its channels' too.
    """

    name: str
    checks: tuple[Probe, ...]
    usual: dict[str, float]
    noise: tuple[KnownNoise, ...]
    timing: tuple[Path, ...]
    calls: float
    streams: Streams | None = None
    lossy: LossyChecks | None = None
    classes: tuple[tuple[int, ...], ...] = ()
    metric: str | None = None
    snr_db: dict[str, float] = field(default_factory=dict)
    scales: Path | None = None


@dataclass(frozen=True)
class StoredGate:
    """For a model that generates, `passages` are the exact gate's, `held` the lossy gate's, and `typical` is timed."""

    entries: tuple[StoredEntry, ...]
    passages: tuple[Continuation, ...] = ()
    held: tuple[Continuation, ...] = ()
    typical: Path | None = None
    is_chained: bool = False


def read_stored_gate(bundle: Bundle) -> StoredGate | None:
    manifest = bundle.manifest
    if manifest.holdout is None:
        return None
    listed = {bundle.folder / name for name in manifest.files}

    def in_bundle(path: Path) -> Path:
        if path not in listed:
            raise ValueError(f"{path} is not among the bundle's files")
        return path

    check_files(bundle.folder, manifest, [f"{manifest.holdout}/{RECORD_NAME}"])
    try:
        stored = with_paths(load_record(bundle.folder / manifest.holdout, StoredGate), in_bundle)
    except (OSError, ValueError):
        stored = None
    if stored is None or [entry.name for entry in stored.entries] != list(manifest.entries):
        raise InputError(f"{manifest.holdout}/{RECORD_NAME} in {bundle.path} is damaged. {RESTORE}")
    return stored
