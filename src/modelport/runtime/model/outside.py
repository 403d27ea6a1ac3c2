"""Run an artifact in a worker, for a forked process in which its runtime cannot run."""

import functools

from modelport.runtime.bundle.checks import check_artifact
from modelport.runtime.bundle.manifest import ArtifactRecord
from modelport.runtime.bundle.open import Bundle, files_of
from modelport.runtime.core.errors import StepError, VerificationError
from modelport.runtime.engines.runner import Runner
from modelport.runtime.rpc.remote import Remote, open_there
from modelport.runtime.rpc.worker import Worker


def open_outside(bundle: Bundle, record: ArtifactRecord, threads: int) -> dict[str, Runner]:
    """A runner for each entry. They share one worker, which the first call starts."""
    remote = Remote(Worker(record.runtime, on_start=functools.partial(_prepare, bundle, record, threads)))
    return {entry: remote.runner(entry) for entry in bundle.manifest.entries}


def _prepare(bundle: Bundle, record: ArtifactRecord, threads: int, worker: Worker) -> None:
    check_artifact(bundle, record, with_golden=False)  # A worker may start long after the bundle was loaded.
    for name, entry in bundle.manifest.entries.items():
        try:
            worker.call(open_there, files_of(bundle, record), name, entry.signature, threads)
        except StepError as error:
            raise VerificationError(
                f"{record.runtime} cannot open {record.files[name]}: {error}. Use the version that built it."
            ) from None
