"""One job: build its bundle, hand it over, and tell later whether it is still up to date."""

import contextlib
import dataclasses
import html
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from modelport.batch.file_log import logging_files
from modelport.batch.inputs import reads_only_listed_files
from modelport.batch.jobs import BatchJob
from modelport.batch.opened import OpenedFiles, record_opened
from modelport.build import api
from modelport.build.system.bundles import staged_bundle
from modelport.runtime.bundle.manifest import check_files, read_manifest, write_manifest
from modelport.runtime.bundle.open import is_bundle, open_bundle
from modelport.runtime.core.errors import ModelportError, first_line

RECORD = "job.json"  # In the bundle, so that it appears with it.
_SOURCE_WORKER = "source"
_WITHHELD = "A warning quoted a sample or a path, and was not kept. report.html has the rest of it."


@dataclass(frozen=True)
class JobResult:
    """A `reused` bundle was built by an earlier run. `attempts` is over 1 if a cluster lost a worker."""

    name: str
    source: str
    output: str
    status: Literal["done", "failed", "pending"] = "pending"
    reused: bool = False
    chosen: str | None = None
    verdict: str | None = None
    latency_ms: float | None = None
    source_latency_ms: float | None = None
    speedup: float | None = None
    size_bytes: int | None = None
    snr_db: float | None = None
    cpu: str | None = None
    seconds: float | None = None
    attempts: int = 1
    error: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Record:
    """`result` has the figures of a JobResult. `opened` is None if it is not known what the model read."""

    fingerprint: str = ""
    result: dict[str, Any] = dataclasses.field(default_factory=dict)
    opened: OpenedFiles | None = None

    def save(self, bundle: Path) -> None:
        (bundle / RECORD).write_bytes(TypeAdapter(_Record).dump_json(self, exclude_defaults=True))


def _read_record(bundle: Path) -> _Record:
    return TypeAdapter(_Record).validate_json((bundle / RECORD).read_bytes())


def pending(job: BatchJob) -> JobResult:
    return JobResult(job.name, job.source, job.output)


def failed(job: BatchJob, error: BaseException | str) -> JobResult:
    text = str(error) if isinstance(error, ModelportError | str) else first_line(error)
    return dataclasses.replace(pending(job), status="failed", error=text)


def build(
    job: BatchJob, scratch: Path, progress: Callable[[str], None], on_node: bool = False
) -> tuple[JobResult, Path]:
    """The bundle is a folder in `scratch`, named like the output, since its report says how to load it."""
    bundle = scratch / (Path(job.output).name.removesuffix(".tar.gz").removesuffix(".tgz").strip(".") or "bundle")
    # Text goes in as a flag would, so that a parameter's annotation can make a Path or a float of it.
    flags = [f"--{name}={value}" for name, value in job.params.items() if isinstance(value, str)]
    params = {name.replace("-", "_"): value for name, value in job.params.items() if not isinstance(value, str)}
    options: Any = job.options | {"params": params, "progress": progress}
    objective: Any = job.objective
    source, samples = (
        each and str(job.path(each)) if each and each.startswith("~") else each for each in (job.source, job.samples)
    )
    with contextlib.chdir(job.folder), logging_files(_SOURCE_WORKER) as log:
        report = api.build(source, samples, bundle, job.to, objective, options, flags)
    chosen = next(each for each in report.candidates if each.name == report.chosen)
    result = JobResult(
        job.name, job.source, job.output, "done", False, chosen.name, chosen.status, chosen.latency_ms,
        report.source.latency_ms, chosen.speedup, chosen.size_bytes, chosen.snr_db, str(report.cpu),
        round(report.seconds, 2), warnings=report.warnings,
    )  # fmt: skip
    # The page has been cleared of samples' names, so what it shows may go into the bundle again.
    page = html.unescape((bundle / "report.html").read_text("utf-8"))
    warnings = [warning if warning in page else _WITHHELD for warning in report.warnings]
    _Record(result={"warnings": warnings}, opened=record_opened(log, job.folder, on_node)).save(bundle)
    return result, bundle


@contextlib.contextmanager
def delivering(
    job: BatchJob, fingerprint: str, replace: bool
) -> Iterator[tuple[Path, Callable[[JobResult, Path], None]]]:
    """Yields a scratch folder, and a function that takes the bundle that was built in it."""
    with staged_bundle(job.path(job.output), replace) as folder:

        def take(result: JobResult, bundle: Path) -> None:
            manifest = read_manifest(bundle)
            check_files(bundle, manifest)
            for path in bundle.iterdir():
                shutil.move(path, folder)
            figures = dataclasses.asdict(result)
            for name in ("name", "source", "output"):  # They may hold paths of this machine.
                del figures[name]
            record = _read_record(folder)
            of_the_build = record.result["warnings"]
            figures["warnings"] = [*of_the_build, *result.warnings[len(of_the_build) :]]  # A cluster adds its own.
            _Record(fingerprint, figures, record.opened).save(folder)
            write_manifest(folder, manifest)

        (scratch := folder.with_name("scratch")).mkdir()
        yield scratch, take


def earlier(job: BatchJob, fingerprint: str) -> tuple[bool, JobResult | None]:
    """Whether a batch wrote the output; and its result, if it is whole and of the very same job and files."""
    output, is_ours = job.path(job.output), False
    with contextlib.suppress(ModelportError, OSError, ValueError, LookupError, TypeError):
        if is_bundle(output):
            bundle = open_bundle(output)
            is_ours = RECORD in bundle.manifest.files
            record = _read_record(bundle.folder)
            if record.fingerprint == fingerprint and _reads_the_same(job, record.opened):
                check_files(bundle.folder, bundle.manifest)
                named = {"name": job.name, "source": job.source, "output": job.output, "reused": True}
                return True, TypeAdapter(JobResult).validate_python(record.result | named)
    return is_ours, None


def _reads_the_same(job: BatchJob, opened: OpenedFiles | None) -> bool:
    if opened is None:
        return reads_only_listed_files(job)
    return opened.current_state(job.folder) == opened.state
