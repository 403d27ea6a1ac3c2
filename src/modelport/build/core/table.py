"""What each backend declares: the sources that it reads, its formats, its steps and its planner.

A declaration names its code as "module:function", so nothing is imported until it is used. The built-in backends are
the folders of `modelport.backends`. Another package adds its own with an entry point in the group `modelport.plugins`,
which names a `Backend`, or a list of backends and records.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from modelport.build.core.environments import Environment
from modelport.runtime.core.errors import install_hint
from modelport.runtime.system.cpu import Cpu

_BACKENDS = "modelport.backends"


@dataclass(frozen=True)
class Need:
    """A module to import, and the extra that installs it. One that is `apart` crashes beside other frameworks.

    `install` says how, for one that the extra cannot bring.
    """

    module: str
    extra: str
    apart: bool = False
    install: str = ""

    @property
    def lack(self) -> str:
        return f"needs {self.module}: {self.install or install_hint(self.extra)}"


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
class Format(Record):
    """`target` is the runtime's module, with `open_artifact` and `intermediates`.

    A format with `gpu` is built and run only on an NVIDIA GPU. Its module also has `gpu_library`, which names the
    library or raises InputError with what it lacks.
    """

    runtime: str = ""
    suffix: str = ""
    precisions: tuple[str, ...] = ("fp32",)
    gpu: bool = False
    gpu_optional: bool = False  # It runs on the CPU, or with the option `device` on a GPU.
    specialises: bool = False  # The runtime can compile for fixed sizes.
    distribution: str = ""  # The package whose version matters, if that is not named like the runtime.
    beside: str = ""  # A file that the runtime reads too, made from the artifact's {name} or {stem}.
    side_files: str = ""  # (path) -> the names of the files that the artifact itself refers to.
    check: str = ""  # () raises InputError if something other than a module is missing.
    operator_times: str = ""  # (path, inputs, settings) -> milliseconds by type of operator.
    convolution_share: str = ""  # (path) -> the share of the weights that are in convolutions.
    kernels: str = ""  # The module of modelport's own operators for it: `LIBRARY`, `why_no_kernels` and `chosen_path`.
    cached: str = ""  # Like `beside`: the form of an entry that generates with a cache of the runtime's, if it has one.
    add_cache: str = ""  # (job) writes that form for a decoder that has just been exported, if it can.


@dataclass(frozen=True)
class Step(Record):
    """One conversion or rewrite. From a format it is `target(job)`; from a framework, `target(job, entry)`.

    A `joint` step writes all of a model's entries into one file, as `target(jobs, source)`.
    """

    takes: str = ""
    gives: str = ""
    uses_samples: bool = False
    joint: bool = False
    precision: str = "fp32"  # What a pass makes of an exact artifact.
    reads: tuple[str, ...] = ()  # The fields of the request that it gets as options.
    way_out: str = ""  # What to change at a line where it froze a value.
    unfrozen: str = ""  # A step from the source that freezes nothing, whose format is suggested if it can be built.
    mends: tuple[str, ...] = ()  # The kinds of probe whose miss it may repair, if it is put after a route's first step.
    uses_passages: bool = False  # For a language model, its samples are the texts that are meant for tuning.


@dataclass(frozen=True, kw_only=True)
class Platform(Record):
    """What `--target` names. `target` is its `core.platforms.StandIn`, which runs the `formats` on this machine.

    `cpu` has the features that it is sure to have, and `kernels_path` is the kernels' there, if they run there.
    """

    purpose: str
    cpu: Cpu
    formats: tuple[str, ...]
    kernels_path: str = ""
    is_emulated: bool = False
    runs_python: bool = True


@dataclass(frozen=True)
class Backend:
    """Backends are consulted in the order of their `rank`. `planner` names a subclass of `search.planner.Planner`.

    `check_request(request)` gives the request back with its flags for this backend checked. A change in the version
    of one of its `libraries` outdates the cache. `reads` is for `modelport doctor`.
    """

    name: str
    records: tuple[Record, ...]
    rank: int = 100
    planner: str = ""
    check_request: str = ""
    libraries: tuple[str, ...] = ()
    reads: Mapping[str, tuple[Need, ...]] = field(default_factory=dict)
    environments: Mapping[str, Environment] = field(default_factory=dict)


R = TypeVar("R", bound=Record)
K = TypeVar("K", bound=FileKind)


def resolve(target: str) -> Any:
    return pkgutil.resolve_name(target)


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
        found.append(Backend(point.name, tuple(item for item in items if isinstance(item, Record))))
    return tuple(sorted(found, key=lambda backend: backend.rank))


def backends() -> tuple[Backend, ...]:
    return (*built_in(), *_plugins())


def records(kind: type[R], among: Iterable[Backend] | None = None) -> dict[str, R]:
    """A later record replaces an earlier one of the same kind and name."""
    declared = (record for backend in among or backends() for record in backend.records)
    return {record.name: record for record in declared if isinstance(record, kind)}


def format_of_runtime(runtime: str) -> Format | None:
    return next((format for format in records(Format).values() if format.runtime == runtime), None)


def kind_of_file(kind: type[K], path: Path) -> K | None:
    kinds = records(kind).values()
    marked = (each for each in kinds if each.is_marked(path))
    found = (each for each in kinds if each.finder and resolve(each.finder)(path))
    named = (each for each in kinds if path.suffix.lower() in each.suffixes and not path.is_dir())
    return next(marked, None) or next(found, None) or next(named, None)
