"""Open an artifact with the runtime that it names, and nothing else."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypeAlias, cast, runtime_checkable

import numpy as np

from modelport.runtime.core.errors import InputError, require
from modelport.runtime.core.rows import ROWS_APART, RowSplit, one_row_at_a_time
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.size_ranges import SizeRanges, outside
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.table import engine_of, resolve
from modelport.runtime.system.gpu import require_gpu

# The runtime option of an artifact that has modelport's own operators. It also runs without them, more slowly.
KERNELS = "kernels"
SKIPPED_PADDING = "skipped_padding"  # For each entry, the mask whose padding on the right is never computed.
GENERATES = "generates"  # Its entries are called in turn, a token at a time.
# Options of PyTorch's runtimes, beside "device". A COMPILED program runs from its package, if this machine has one.
COMPILED, COMPILED_GAIN = "compiled", "compiled_gain"
GRAPHS, TF32 = "graphs", "tf32"
ROUNDED_LENGTHS = "rounded_lengths"  # For each entry, the mask with which its length is rounded up for a graph.

Runner: TypeAlias = Callable[[Tensors], Sequence[Array]]


@runtime_checkable
class TensorRunner(Protocol):
    """A runner that also takes and gives torch tensors on its device."""

    def run_tensors(self, inputs: Mapping[str, Any]) -> Sequence[Any]: ...


class KvCacheRun(Protocol):
    """One generation's calls of the entry that gives the scores, with the KV cache that they share."""

    def __call__(self, inputs: Tensors, count: int, kept: int) -> Array:
        """Takes `count` more positions, and gives the scores of the last `kept`."""

    def reorder(self, rows: Array) -> None: ...


@runtime_checkable
class ReusableRun(KvCacheRun, Protocol):
    """One whose KV cache lies in this process."""

    def copy(self, length: int) -> Self:
        """A run that has read the first row's first `length` positions."""

    def count_bytes(self, rows: int, shared: int, length: int) -> int:
        """The memory for so many rows of that length, whose first `shared` positions are the same."""


@runtime_checkable
class JoinableRun(ReusableRun, Protocol):
    """One that can share a call with the others of its `pool`, whatever their lengths."""

    @property
    def pool(self) -> Hashable: ...

    def call_together(self, runs: Sequence[Self], inputs: Tensors, count: int, kept: int) -> Array:
        """`inputs` have the rows of all the runs, and their masks end together."""


StartKvCache: TypeAlias = Callable[[Tensors, int], KvCacheRun]  # From the inputs that never change, and the rows.


@dataclass(frozen=True)
class KvCacheRunner:
    """A runner whose runtime can also keep the KV cache of a generation."""

    run: Runner
    start_kv_cache: StartKvCache

    def __call__(self, inputs: Tensors) -> Sequence[Array]:
        return self.run(inputs)


def kv_cache_of(runner: Runner) -> StartKvCache | None:
    return runner.start_kv_cache if isinstance(runner, KvCacheRunner) else None


# What a forked child can do with a runner that its parent opened. A runtime's module may tell it, with a function
# `after_fork(settings)`. Without one, the child opens the artifact again.
AfterFork: TypeAlias = Literal["works", "works on one thread", "needs reopening", "needs a new process"]


@dataclass(frozen=True)
class Artifact:
    """Files that a runtime can open, one for each entry, and the options to open them with."""

    runtime: str
    files: dict[str, Path]
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    """`threads` are shared evenly among `streams` concurrent calls. `sizes` fixes dynamic axes, where that helps."""

    threads: int
    streams: int = 1
    sizes: dict[str, int] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    method: str | None = None  # Where one file holds several entries.
    entry: str = ""


class Runtime(Protocol):
    def open_artifact(self, path: Path, signature: Signature, settings: Settings) -> Runner:
        """A function from named inputs to the outputs, in order. Several threads may call it at once."""

    def intermediates(self, path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
        """Every tensor that the artifact computes for these inputs, for locating a divergence."""


def call_by_name(runner: Runner, signature: Signature, inputs: Tensors) -> Tensors:
    results = runner(inputs)
    if len(results) != len(signature.outputs):
        raise ValueError(f"it gave {len(results)} outputs, and the source gives {len(signature.outputs)}")
    return dict(zip(signature.output_names, map(np.asarray, results), strict=True))


def find_runtime(name: str) -> Runtime:
    if not (engine := engine_of(name)).module:
        raise InputError(
            f'The runtime "{name}" is unknown here. Upgrade modelport, or install the plugin that adds it.'
        )
    for need in engine.needs:
        require(need.module, need.extra, f"Running a {name} artifact")
    return cast(Runtime, resolve(engine.module))


def lacks_kernels(runtime: str) -> str | None:
    """Why this installation cannot run modelport's own operators in that runtime, if it has any."""
    kernels = engine_of(runtime).kernels
    return resolve(kernels).why_no_kernels() if kernels else None


def open_runner(artifact: Artifact, entry: str, signature: Signature, threads: int) -> Runner:
    return keeping_rows_apart(_open_for_sizes(artifact, entry, signature, threads), artifact, entry, signature)


def keeping_rows_apart(runner: Runner, artifact: Artifact, entry: str, signature: Signature) -> Runner:
    split = artifact.options.get(ROWS_APART, {}).get(entry)
    return one_row_at_a_time(runner, signature, RowSplit(split["axis"], split.get("mask"))) if split else runner


def _open_for_sizes(artifact: Artifact, entry: str, signature: Signature, threads: int) -> Runner:
    """With the option `specialize`, calls at those sizes go to a copy compiled for them; others, to a general one."""
    options = artifact.options
    if options.get("device") == "cuda":
        require_gpu(f"This {artifact.runtime} artifact")

    def open_at(sizes: dict[str, int]) -> Runner:
        streams, method = min(options.get("streams", 1), threads), options.get("methods", {}).get(entry)
        settings = Settings(threads, streams, sizes, options, method, entry)
        return find_runtime(artifact.runtime).open_artifact(artifact.files[entry], signature, settings)

    if profile := options.get("profile", {}).get(entry):
        return _refusing_outside(open_at({}), signature, profile)
    sizes: dict[str, int] = options.get("specialize", {}).get(entry, {})
    if not sizes:
        return open_at({})
    special, general = open_at(sizes), functools.cache(lambda: open_at({}))
    fixed = [
        (spec.name, index, sizes[axis])
        for spec in signature.inputs
        for index, axis in enumerate(spec.shape)
        if isinstance(axis, str) and axis in sizes
    ]

    def run(inputs: Tensors) -> Sequence[Array]:
        for name, index, size in fixed:
            if inputs[name].shape[index] != size:
                return general()(inputs)
        return special(inputs)

    return run


def _refusing_outside(runner: Runner, signature: Signature, profile: SizeRanges) -> Runner:
    def run(inputs: Tensors) -> Sequence[Array]:
        if problem := outside(inputs, signature, profile):
            raise InputError(problem)
        return runner(inputs)

    return run
