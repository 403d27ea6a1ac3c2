"""Carry a job's files to a node, and its bundle back, without a shared disk."""

import dataclasses
import shutil
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import modelport
from modelport.batch import job as one
from modelport.batch.job import JobResult
from modelport.batch.jobs import BatchJob
from modelport.build.sources.open import split_function
from modelport.runtime.bundle.manifest import is_contained
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array
from modelport.runtime.system.cpu import default_threads
from modelport.runtime.system.workspace import workspace


def pack(files: Mapping[str, Path]) -> Array:
    """A tar file as an array, which Ray carries without copying it, at any size."""
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
            for name, path in files.items():
                archive.add(path, name, recursive=False)
        file.seek(0)
        return np.fromfile(file, np.uint8)


def unpack(parcel: Array, folder: Path) -> None:
    with tempfile.TemporaryFile() as file:
        parcel.tofile(file)
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if not member.isfile() or not is_contained(member.name):
                    raise InputError(f"{member.name!r} is not a plain file with a plain path, and cannot be carried.")
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / member.name).open("wb") as target:
                    shutil.copyfileobj(archive.extractfile(member), target)  # type: ignore[arg-type]


def outbound(job: BatchJob, files: list[Path]) -> tuple[BatchJob, Array]:
    """Each file travels under its whole path, and the job names them all relative to its folder."""
    carried = {*files, *(parent for file in files for parent in file.parents)}

    def relative(value: Any) -> Any:
        if isinstance(value, list | dict):
            return {k: relative(v) for k, v in value.items()} if isinstance(value, dict) else list(map(relative, value))
        if not isinstance(value, str) or not value.startswith(("/", "~")):
            return value
        path = job.path(value)
        is_carried = split_function(str(path))[0] in carried or any(path == file.with_suffix("") for file in files)
        return "../" * (len(job.folder.parts) - 1) + str(path).lstrip("/") if is_carried and path.name else value

    like = {"like": relative(job.options["like"])} if "like" in job.options else {}
    moved = dataclasses.replace(
        job,
        options=job.options | like,
        source=relative(job.source),
        samples=relative(job.samples),
        params=relative(job.params),
    )
    return moved, pack({str(file).lstrip("/"): file for file in files})


def run_parcel(job: BatchJob, parcel: Array, cores: int, version: str) -> tuple[JobResult, Array | None]:
    """A node's task."""
    if version != modelport.__version__:
        return one.failed(job, f"a node has modelport {modelport.__version__}, not {version}. Install the same."), None
    try:
        with workspace(Path(tempfile.gettempdir())) as work:
            unpack(parcel, work / "in")
            (folder := work / "in" / str(job.folder).lstrip("/")).mkdir(parents=True, exist_ok=True)
            options = {"threads": min(cores, default_threads())} | job.options
            try:
                result, bundle = one.build(
                    dataclasses.replace(job, folder=folder, options=options), work / "out", print, on_node=True
                )
            except Exception as error:
                return one.failed(job, str(one.failed(job, error).error).replace(str(work / "in"), "")), None
            return result, pack({str(file.relative_to(bundle)): file for file in bundle.rglob("*") if file.is_file()})
    except Exception as error:
        return one.failed(job, error), None
