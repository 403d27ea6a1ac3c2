"""Replay an artifact's golden vectors in what stands in for a platform."""

import functools

from modelport.build.core.table import Platform
from modelport.build.targets.platforms import emulator_for, open_runner_on
from modelport.runtime.bundle.checks import check_artifact
from modelport.runtime.bundle.golden import replay
from modelport.runtime.bundle.manifest import ArtifactRecord
from modelport.runtime.bundle.open import Bundle, files_of
from modelport.runtime.core.errors import InputError, StepError, VerificationError
from modelport.runtime.engines.runner import KERNELS, Runner
from modelport.runtime.model.load import default_thread_count


def why_not_on(platform: Platform, record: ArtifactRecord) -> str | None:
    if record.format not in platform.formats or record.options.get("device") == "cuda":
        return f"{platform.name} runs only {' and '.join(platform.formats)}, on the CPU"
    return emulator_for(platform.name).why_no_kernels() if record.options.get(KERNELS) else None


def replay_on(platform: Platform, bundle: Bundle, record: ArtifactRecord, threads: int | None = None) -> None:
    """Raises InputError if it cannot run there, and VerificationError if it is wrong there."""
    if reason := why_not_on(platform, record):
        raise InputError(reason)
    check_artifact(bundle, record, with_golden=True)
    artifact, threads = files_of(bundle, record), threads or default_thread_count(bundle, record)

    @functools.lru_cache(1)
    def runner_of(entry: str) -> Runner:
        signature = bundle.manifest.entries[entry].signature
        return open_runner_on(platform.name, artifact, entry, signature, threads)

    try:
        problem = replay(bundle, record, runner_of)
    except StepError as error:
        problem = str(error)
    if problem:
        raise VerificationError(f"{record.name} is wrong on {platform.name}: {problem}.")
