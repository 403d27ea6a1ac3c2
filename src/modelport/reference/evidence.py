"""What studying the source model yields: all that the search needs to build, verify and time candidates."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelport.core.gate import MIN_HOLDOUT_ROWS
from modelport.core.signature import Signature
from modelport.reference.code import Code
from modelport.reference.probes import Probe
from modelport.reference.streams import Streams


@dataclass(frozen=True)
class EntryReference:
    """One entry's. Paths are Case files. `checks` are what the exact gate runs: some samples, then the probes.

    `usual` is each output's largest value on the samples, and `fixed_sizes` the dynamic axes that all samples share.
    `fingerprint` hashes the model and its example; `samples_hash`, the calibration and search samples.
    """

    name: str
    framework: str
    signature: Signature
    fingerprint: str
    samples_hash: str
    checks: tuple[Probe, ...]
    calibration: tuple[Path, ...]
    search: tuple[Path, ...]
    holdout: tuple[Probe, ...]
    holdout_rows: int
    examples: tuple[Path, ...]
    timing: tuple[Path, ...]
    golden: tuple[Path, ...]
    usual: dict[str, float]
    fixed_sizes: dict[str, int]
    seconds_per_call: float
    size_bytes: int
    code: Code
    streams: Streams | None = None
    calls: float = 1.0  # For each run of the whole model.

    @property
    def check_seconds(self) -> float:
        """About what it takes to hold an artifact to the exact gate."""
        return self.seconds_per_call * (len(self.checks) + (self.streams.chunks if self.streams else 0))

    @property
    def can_judge_lossy(self) -> bool:
        return self.holdout_rows >= MIN_HOLDOUT_ROWS

    def describe_holdout(self) -> str:
        return f"the hold-out has {self.holdout_rows} rows or frames, and {MIN_HOLDOUT_ROWS} are needed"


@dataclass(frozen=True)
class Reference:
    """`chain` are runs of the whole model, whose inputs to the entries in `chained` were captured."""

    name: str
    entries: tuple[EntryReference, ...]
    constants: dict[str, Any]
    warnings: tuple[str, ...]
    versions: dict[str, str]
    chain: tuple[Probe, ...] = ()
    chained: tuple[str, ...] = ()
