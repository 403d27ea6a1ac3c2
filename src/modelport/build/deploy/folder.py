"""Write a bundle as a folder that serves by itself, with the run-time half of modelport beside it."""

import compileall
import dataclasses
import py_compile
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport import runtime
from modelport.build.core.table import Format, records
from modelport.build.deploy.destination import staged_package
from modelport.build.deploy.requirements import pinned_requirements
from modelport.build.deploy.served import copy_to
from modelport.runtime.bundle.checks import needed_paths
from modelport.runtime.bundle.manifest import MANIFEST_NAME, ArtifactRecord, files_under, save_manifest
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.bundle.side_files import side_files
from modelport.runtime.bundle.snapshot import snapshot_of
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.onnx.kernels import LIBRARY, why_no_kernels
from modelport.runtime.engines.runner import KERNELS
from modelport.runtime.engines.table import engine_of
from modelport.runtime.model.routing import wider_artifact

_INDEX = "modelport/files.json"
_RUNTIME = Path(runtime.__file__).parent
_INIT = """# The run-time half of modelport, which loads and serves a bundle.
from modelport.runtime import VERSION as __version__
from modelport.runtime.core.errors import InputError, ModelportError, VerificationError
from modelport.runtime.model.load import load
"""
_DOCKERFILE = f"""FROM python:{sys.version_info.major}.{sys.version_info.minor}-slim
WORKDIR /app
COPY requirements.txt .
RUN pip install --no-cache-dir --no-deps -r requirements.txt
COPY modelport modelport
COPY bundle bundle
USER nobody
EXPOSE 8000
CMD ["python", "-m", "modelport", "serve", "bundle", "--host", "0.0.0.0"]
"""


@dataclass(frozen=True)
class Folder:
    """The first of the `artifacts` is served, and a second is its fallback."""

    artifacts: tuple[str, ...]
    requirements: tuple[str, ...]
    notes: tuple[str, ...]


def package_folder(bundle: Bundle, output: Path, artifact: str | None, force: bool) -> Folder:
    kept = _artifacts_to_keep(bundle, artifact)
    requirements = pinned_requirements(bundle.manifest, [engine_of(each.runtime) for each in kept])
    with staged_package(output, bundle, _INDEX, force) as (folder, _):
        _copy_bundle(bundle, kept, folder / "bundle")
        _copy_runtime(kept, folder / "modelport")
        (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements))
        (folder / "Dockerfile").write_text(_DOCKERFILE)
    notes = [f"{each.name} is {each.status}, not verified." for each in kept if each.status != "verified"]
    notes += [f"{pin} is not on PyPI. Give pip its index with --extra-index-url." for pin in requirements if "+" in pin]
    notes.append("The Dockerfile was not run: nothing here builds an image.")
    return Folder(tuple(each.name for each in kept), requirements, tuple(notes))


def _artifacts_to_keep(bundle: Bundle, named: str | None) -> list[ArtifactRecord]:
    """As in `load`, one that is named has a fallback only for inputs outside its domain."""
    record, fallback = bundle.artifact(named), bundle.manifest.fallback
    other = bundle.artifact(fallback) if fallback and named is None else wider_artifact(bundle.manifest, record)
    kept = [record, other] if other else [record]
    for each in kept:
        if (format := records(Format).get(each.format)) is None or format.check:
            raise InputError(f"{each.name} needs a plugin, or an environment of its own. Choose another --artifact.")
        if each.options.get(KERNELS) and (reason := why_no_kernels()):
            raise InputError(f"{each.name} needs the kernels, and {reason}.")
    return kept


def _copy_bundle(bundle: Bundle, kept: Sequence[ArtifactRecord], target: Path) -> None:
    """Without its report, its stored hold-out and its other artifacts."""
    manifest, names = bundle.manifest, set[str]()
    for record in kept:
        bundle = snapshot_of(bundle, record, with_golden=True)
        names.update(files_under(manifest, needed_paths(manifest, record, with_golden=True)))
        names.update(name for path in record.files.values() for name in side_files(bundle, record, path))
    for name in names:
        copy_to(bundle.folder / name, target / name)
    files = {name: manifest.files[name] for name in sorted(names)}
    fallback = kept[1].name if kept[1:] else None
    chosen = dataclasses.replace(manifest, default=kept[0].name, fallback=fallback, artifacts=tuple(kept))
    save_manifest(target / MANIFEST_NAME, dataclasses.replace(chosen, files=files, holdout=None))


def _copy_runtime(kept: Sequence[ArtifactRecord], target: Path) -> None:
    """With only the engines that these artifacts use, and with bytecode, since a server's disk may be read-only."""
    used = {engine_of(each.runtime).module.rpartition(".")[0] for each in kept}
    for path in _RUNTIME.rglob("*.py"):
        inside = path.relative_to(_RUNTIME)
        is_engine = inside.parent.parent.name == "engines"
        if not is_engine or ".".join((runtime.__name__, *inside.parent.parts)) in used:
            copy_to(path, target / "runtime" / inside)
    (target / "runtime/__main__.py").rename(target / "__main__.py")
    (target / "__init__.py").write_text(_INIT)
    if any(each.options.get(KERNELS) for each in kept):
        shutil.copy(LIBRARY, target / "runtime/engines/onnx")
    by_content = py_compile.PycInvalidationMode.CHECKED_HASH
    compileall.compile_dir(target, quiet=2, stripdir=target.parent, invalidation_mode=by_content)
