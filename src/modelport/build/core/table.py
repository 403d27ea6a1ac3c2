"""What each backend declares: the sources that it reads, its formats, its steps and its planner.

A declaration names its code as "module:function", so nothing is imported until it is used. The built-in backends are
the folders of `modelport.backends`. Another package adds its own with an entry point in the group `modelport.plugins`,
which names a `Backend`, or a list of backends and records.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from modelport.build.core.environments import Environment
from modelport.runtime.core.errors import install_hint, is_installed
from modelport.runtime.engines.table import Engine, Need, engine_of, resolve
from modelport.runtime.system.cpu import Cpu
from modelport.runtime.system.gpu import this_gpu

_BACKENDS = "modelport.backends"


@dataclass(frozen=True)
class Record:
    """One that runs `alone` leaves state behind in its worker, which is then not used again."""

    name: str
    target: str
    needs: tuple[Need, ...] = ()
    alone: bool = field(default=False, kw_only=True)

    def load(self) -> Any:
        return resolve(self.target)

    @property
    def library(self) -> str:
        """Records with the same library can share a worker."""
        return self.needs[0].module if self.needs else ""


@dataclass(frozen=True)
class FileKind(Record):
    """A file with one of these `suffixes`, a folder that holds one of these `markers`, or what `finder(path)` finds."""

    suffixes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    finder: str = ""

    def is_marked(self, folder: Path) -> bool:
        return any((folder / name).is_file() for name in self.markers)


@dataclass(frozen=True)
class SourceKind(FileKind):
    """`target(path, context) -> Source` opens a saved model. With a `prefix`, it is also given names in place of paths.

    `files(path)` lists all that it reads, where that is more than the path.
    """

    prefix: str = ""
    is_read: bool = True  # Or else it is only recognised, so that its target can say what to do.
    files: str = ""


@dataclass(frozen=True)
class Inspector(FileKind):
    """`target(path) -> Contents` tells what a saved model holds, without running it."""


@dataclass(frozen=True)
class Framework(Record):
    """`target(model, name, context) -> Source` opens an object whose classes come from one of these `packages`.

    `title` and `takes` are for messages. `pickler` is a module whose `save` and `load` serve better than pickle.
    """

    packages: tuple[str, ...] = ()
    title: str = ""
    takes: tuple[str, ...] = ()
    pickler: str = ""


@dataclass(frozen=True)
class Format:
    """A kind of file, and the name of the engine that runs it. One that runs `alone` needs a worker of its own.

    A format with `gpu` is built and run only on an NVIDIA GPU. Its engine's module also has `gpu_library`, which names
    the library or raises InputError with what it lacks.
    """

    name: str
    runtime: str
    suffix: str = ""
    precisions: tuple[str, ...] = ("fp32",)
    gpu: bool = False
    gpu_optional: bool = False  # It runs on the CPU, or with the option `device` on a GPU.
    specializes: bool = False  # The runtime can compile for fixed sizes.
    check: str = ""  # () raises InputError if something other than a module is missing.
    operator_times: str = ""  # (path, inputs, settings) -> milliseconds by type of operator.
    convolution_share: str = ""  # (path) -> the share of the weights that are in convolutions.
    hash_graph: str = ""  # (path) -> a hash that other weights leave the same.
    add_kv_cache: str = ""  # (job) writes the engine's `kv_cache_files` for a decoder that has just been exported.
    compile: str = ""  # (compilation) for an artifact with the option `compiled`. It raises StepError.
    alone: bool = False
    is_usual: bool = False  # Nearly every search tries it, so its runtime is started while the model loads.

    @property
    def engine(self) -> Engine:
        return engine_of(self.runtime)


@dataclass(frozen=True)
class Step(Record):
    """One conversion or rewrite. From a format it is `target(job)`; from a framework, `target(job, entry)`.

    A `joint` step writes all of a model's entries into one file, as `target(jobs, source)`.
    """

    takes: str = ""
    gives: str = ""
    uses_samples: bool = False
    joint: bool = False
    on_device: bool = field(default=False, kw_only=True)  # It takes a source on a GPU. Others get a copy on the CPU.
    precision: str = "fp32"  # What a pass makes of an exact artifact.
    reads: tuple[str, ...] = ()  # The fields of the request that it gets as options.
    way_out: str = ""  # What to change at a line where it froze a value.
    unfrozen: str = ""  # A step from the source that freezes nothing, whose format is suggested if it can be built.
    mends: tuple[str, ...] = ()  # The kinds of probe whose miss it may repair, if it is put after a route's first step.
    uses_continuations: bool = False  # For a language model, its samples are the texts that are meant for tuning.
    has_int16: bool = False  # It can keep a layer in 16 bits, and does if its samples are made up.
    call_share: float = 0.6  # The time of a call of its trials over the source's, by which its quota is counted.


@dataclass(frozen=True, kw_only=True)
class Platform(Record):
    """What `--target` names. `target` is its `core.platforms.Emulator`, which runs the `formats` on this machine.

    `cpu` has the features that it is sure to have, and `kernels_path` is the kernels' there, if they run there.
    """

    purpose: str
    cpu: Cpu
    formats: tuple[str, ...]
    kernels_path: str = ""
    is_emulated: bool = False
    runs_python: bool = True
    package: str = ""  # Writes a bundle as a folder for it, for `modelport package`.


@dataclass(frozen=True)
class Backend:
    """Backends are consulted in the order of their `rank`. `planner` names a subclass of `search.planner.Planner`.

    `check_request(request)` gives the request back with its flags for this backend checked. A change in the version
    of one of its `libraries` outdates the cache. `reads` is for `modelport doctor`.
    """

    name: str
    records: tuple[Record | Format, ...]
    rank: int = 100
    planner: str = ""
    check_request: str = ""
    libraries: tuple[str, ...] = ()
    reads: Mapping[str, tuple[Need, ...]] = field(default_factory=dict)
    environments: Mapping[str, Environment] = field(default_factory=dict)


R = TypeVar("R", bound=Record | Format)
K = TypeVar("K", bound=FileKind)


@functools.cache
def built_in() -> tuple[Backend, ...]:
    folders = pkgutil.iter_modules(importlib.import_module(_BACKENDS).__path__)
    found = [resolve(f"{_BACKENDS}.{folder.name}.backend:BACKEND") for folder in folders if folder.ispkg]
    return tuple(sorted(found, key=lambda backend: backend.rank))


@functools.cache
def _plugins() -> tuple[Backend, ...]:
    found: list[Backend] = []
    for point in metadata.entry_points(group="modelport.plugins"):
        loaded = point.load()
        items = [loaded] if isinstance(loaded, Backend) else list(loaded)
        found += [item for item in items if isinstance(item, Backend)]
        found.append(Backend(point.name, tuple(item for item in items if isinstance(item, Record | Format))))
    return tuple(sorted(found, key=lambda backend: backend.rank))


def backends() -> tuple[Backend, ...]:
    return (*built_in(), *_plugins())


def records(kind: type[R], among: Iterable[Backend] | None = None) -> dict[str, R]:
    """A later record replaces an earlier one of the same kind and name."""
    declared = (record for backend in among or backends() for record in backend.records)
    return {record.name: record for record in declared if isinstance(record, kind)}


def kind_of_file(kind: type[K], path: Path) -> K | None:
    kinds = records(kind).values()
    marked = (each for each in kinds if each.is_marked(path))
    found = (each for each in kinds if each.finder and resolve(each.finder)(path))
    named = (each for each in kinds if path.suffix.lower() in each.suffixes and not path.is_dir())
    return next(marked, None) or next(found, None) or next(named, None)


def lacking_for_gpu(format: Format, here: bool = True) -> str | None:
    """All that is missing for a GPU format. Its modules are looked for only if they are to be imported `here`."""
    absent = [need for need in format.engine.needs if here and not is_installed(need.module)]
    parts = [this_gpu().missing]
    if absent:
        parts.append(f"{' and '.join(need.module for need in absent)}: {install_hint(absent[0].extra)}")
    return ". It also needs ".join(filter(None, parts)) or None
