"""What a route or a pass is given, and what it answers."""

import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelport.build.core.fidelity import Meaning
from modelport.runtime.bundle.build_record import LayerRecord
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.system.cpu import this_cpu

# A loaded TorchScript module has attributes of these names already.
_RESERVED = ("apply", "code", "cpu", "eval", "float", "graph", "half", "save", "to", "train", "training", "type")


@dataclass(frozen=True)
class Job:
    """Build one entry's artifact at `target`. Side files (weights) go beside it, under names that begin with its stem.

    `parent` is the artifact to start from, or None for a route that starts from the source model. `calibration`
    and `search` are Case files of real samples, with the source's outputs; a step never sees the hold-out.
    `louder` and `quieter` are calibration samples at other levels, and `meanings` say what the outputs are. If the
    samples `lack_classes`, ranges have to be wide, and if it `has_made_up_samples`, so do the layers. A step that
    searches may make so many `calls` of the model, and each trial that it builds counts as `calls_per_build`.
    `kernels_path` is the instruction set to build for, if not this CPU's.
    `examples` are for a route to trace, the best first. The source answers the same without the padding on the right
    that the input `padding_mask` hides. `kv_cache_pairs` lead from a decoder's outputs to its inputs.

    A `draft` is only timed, never verified. It should be quick to build, and as fast as the real artifact can get.
    """

    entry: str
    signature: Signature
    target: Path
    parent: Path | None = None
    options: dict[str, Any] = field(default_factory=dict)
    calibration: tuple[Path, ...] = ()
    search: tuple[Path, ...] = ()
    gate: Gate = field(default_factory=Gate)
    threads: int = 1
    calls: float = 10_000
    calls_per_build: float = 10
    examples: tuple[Path, ...] = ()
    draft: bool = False
    louder: tuple[Path, ...] = ()
    quieter: tuple[Path, ...] = ()
    meanings: dict[str, Meaning] = field(default_factory=dict)
    lack_classes: bool = False
    has_made_up_samples: bool = False
    feeds_generation: bool = False  # It is judged by what is generated from its outputs.
    padding_mask: str | None = None
    kv_cache_pairs: dict[str, str] = field(default_factory=dict)
    kernels_path: str | None = None
    saturates_int8: bool = field(default_factory=lambda: this_cpu().saturates_int8)  # Here, or where it will serve.


@dataclass(frozen=True)
class Compilation:
    """Compile one entry's file into this machine's cache. `options` are its runtime's, and `examples` Case files."""

    path: Path
    signature: Signature
    precision: str
    options: dict[str, Any]
    examples: tuple[Path, ...]
    gate: Gate
    threads: int


@dataclass(frozen=True)
class Built:
    """`note` says in a few words what the step did. A step with nothing to do sets `declined` and writes no file.

    An artifact `has_fixed_ranges` if it clips its activations to what it saw on the calibration samples.
    `skipped_padding` names the mask whose padding it does not compute; if it `has_padding_switch`, only when asked.
    `layers` has the precision that it chose for each. With `choices` as its options, it would decide the rest alike.

    The rest is for routes. `kept_branches` names the places (`file:line`) whose control flow is still in the
    artifact; "*" is all of them. `frozen` quotes the lines where the tracer stored a value as a constant, and
    `suspect_sizes` are the numbers in those lines and in the exporter's guards: probes are aimed at them.
    `frozen_values` quotes those where it stored what the model read out of its input's contents. An artifact that
    `does_all_work` was traced where the model skipped nothing.
    """

    note: str = ""
    declined: str | None = None
    kept_branches: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    frozen_values: tuple[str, ...] = ()
    does_all_work: bool = False
    suspect_sizes: tuple[int, ...] = ()
    has_fixed_ranges: bool = False
    skipped_padding: str | None = None
    has_padding_switch: bool = False
    warnings: tuple[str, ...] = ()
    layers: tuple[LayerRecord, ...] = ()
    choices: dict[str, Any] = field(default_factory=dict)
    int8_share: float = 1.0  # Of the layers' work, what the gate allowed in int8.


def method_names(entries: Sequence[str]) -> dict[str, str]:
    """What each of several entries is called in a joint file. A lone entry is the file itself, and has no name."""
    plain = [re.sub(r"[^A-Za-z0-9_]", "_", entry) for entry in entries]
    usable = [name.isidentifier() and not keyword.iskeyword(name) and plain.count(name) == 1 for name in plain]
    names = [name if usable[n] and name not in _RESERVED else f"entry_{n}" for n, name in enumerate(plain)]
    return dict(zip(entries, names, strict=True)) if len(entries) > 1 else {}
