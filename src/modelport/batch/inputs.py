"""The files that a job is known to read before it runs. They go into its fingerprint, and travel to a cluster."""

import ast
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from modelport.batch.file_log import Stamp, stamp_of
from modelport.batch.jobs import BatchJob, texts_in
from modelport.build.core.table import SourceKind, kind_of_file
from modelport.build.sources.open import check_location, split_function, split_prefix
from modelport.runtime.bundle.manifest import MANIFEST_NAME
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.table import resolve


def files_read(job: BatchJob) -> list[Path]:
    """The source with its weights and the neighbours that it imports, the samples, `files`, and paths in `params`."""
    named = [job.path(each) for each in filter(None, (job.samples, *job.files))]
    for path in named:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path, which is relative to the jobs file.")
    output = job.path(job.output)
    for text in texts_in(job.params):  # An empty or dotted value would name the whole project.
        if os.path.exists(job.path(text)) and not output.is_relative_to(job.path(text)):  # noqa: PTH110 - any length
            named.append(job.path(text))
    prefixed, name = split_prefix(job.source)
    if not prefixed:
        check_location(str(job.path(job.source)))
        named += _source_files(split_function(str(job.path(job.source)))[0])
    elif job.path(name).is_dir():
        named.append(job.path(name))
    for path in named:
        if path.resolve().is_relative_to(output.resolve()):
            raise InputError(
                f"{path} is inside the output {job.output}, which would be replaced. Choose another output."
            )
    return sorted({file for path in named for file in _files_under(path, output)} | set(_like_files(job)))


def _like_files(job: BatchJob) -> list[Path]:
    if not (like := job.options.get("like")):
        return []
    file = job.path(like) if job.path(like).is_file() else job.path(like) / MANIFEST_NAME
    if not file.is_file():
        raise InputError(f"like: there is no bundle at {job.path(like)}. The path is relative to the jobs file.")
    return [file]


def fingerprint(job: BatchJob, files: list[Path]) -> str:
    """It stays the same when the project is moved, or checked out afresh.

    A job may be built like its own output, which then changes with every build and so does not count.
    """
    files = [file for file in files if not file.is_relative_to(job.path(job.output))]
    contents = [(os.path.relpath(file, job.folder), content_hash(file)) for file in files]
    options = {name: value for name, value in job.options.items() if name != "force"}
    return digest(job.source, job.samples, job.to, job.objective, job.params, options, contents)


def reads_only_listed_files(job: BatchJob) -> bool:
    """True for a saved model in a file, for which `files_read` is sure to be complete."""
    path = split_function(str(job.path(job.source)))[0]
    return path.is_file() and path.suffix.lower() != ".py" and not job.options.get("tokenizer")


def content_hash(file: Path) -> str:
    return _hash(file, stamp_of(str(file)))


@functools.cache
def _hash(file: Path, stamp: Stamp | None) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _files_under(path: Path, output: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, inner, names in os.walk(path, followlinks=True):
        inner[:] = [n for n in inner if not n.startswith(".") and n != "__pycache__" and Path(folder, n) != output]
        if len(Path(folder).parts) > len(path.parts) + 32:  # A link to a folder above it.
            inner.clear()
        yield from filter(Path.is_file, (Path(folder, name) for name in names))


def _source_files(path: Path) -> list[Path]:
    if path.suffix.lower() == ".py":
        return _with_imports(path)
    kind = kind_of_file(SourceKind, path)
    return list(resolve(kind.files)(path)) if kind and kind.files else [path]


def _with_imports(first: Path) -> list[Path]:
    found = [first]
    for path in found:  # It grows by the modules and packages beside the model file that are imported.
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            for name in _imported(file):
                beside = (first.parent / f"{name}.py", first.parent / name)
                found += [
                    each
                    for each in beside
                    if each not in found and ((each.suffix == ".py" and each.is_file()) or any(each.glob("*.py")))
                ]
    return found


def _imported(file: Path) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, RecursionError):
        return []
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return [name.partition(".")[0] for name in names]
