"""The platforms that `--target` names, and what stands in for each on this machine."""

import os
from pathlib import Path
from typing import Protocol, cast

from modelport.build.core.table import Platform, records
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.progress import Progress
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.runner import Artifact, Runner, keeping_rows_apart, open_runner
from modelport.runtime.system.cpu import Cpu
from modelport.runtime.system.workspace import default_folder


class Emulator(Protocol):
    def is_this_machine(self) -> bool:
        """Then no emulator is needed, and times that are measured here are the platform's."""

    def set_up(self, folder: Path, progress: Progress) -> Path:
        """For `modelport env`. Gives the folder, as a full path."""

    def find(self) -> Cpu:
        """What `verified_on` calls it. Raises InputError if it has not been set up."""

    def why_no_kernels(self) -> str | None: ...

    def open_runner(self, artifact: Artifact, entry: str, signature: Signature, threads: int) -> Runner:
        """Its process lasts as long as the runner. Raises StepError if the artifact does not load there."""


def find_platform(name: str) -> Platform:
    known = records(Platform)
    if (platform := known.get(name.strip().lower().replace("_", "-"))) is None:
        raise InputError(f'--target "{name}" is unknown. Choose from {", ".join(known)}.')
    return platform


def emulator_for(platform: str) -> Emulator:
    return cast(Emulator, records(Platform)[platform].load())


def open_runner_on(platform: str | None, artifact: Artifact, entry: str, signature: Signature, threads: int) -> Runner:
    """In the platform's emulator, or with None on this machine."""
    if platform is None:
        return open_runner(artifact, entry, signature, threads)
    runner = emulator_for(platform).open_runner(artifact, entry, signature, threads)
    return keeping_rows_apart(runner, artifact, entry, signature)


def folder_of(platform: str) -> Path:
    """Where `modelport env` has set it up, or would."""
    named = os.environ.get(f"MODELPORT_{platform.upper().replace('-', '_')}")
    return Path(named).expanduser().absolute() if named else default_folder(platform)
