"""What the user asked for, as plain data that a worker can be sent."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelport.runtime.core.gate import Gate
from modelport.runtime.core.status import Objective

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "int4")
DEFAULT_BUDGET_SECONDS = 220.0
GENERATING_BUDGET_SECONDS = 600.0
IMAGE_CHAT_BUDGET_SECONDS = 1800.0  # One prompt can have a dozen tiles, each of which takes as long as a long text.
DEFAULT_OPSET = 18


@dataclass(frozen=True)
class SampleFiles:
    path: Path
    sample_rate: int | None = None
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None


@dataclass(frozen=True)
class SourceRef:
    """How a worker finds the model and its samples. `flags` are a model file's parameters, still as typed.

    `location` is None for a model that was passed as an object. Such objects, and samples and `params` that were,
    reach the worker through `sources.live`.
    """

    location: str | None
    flags: tuple[str, ...] = ()
    entries: tuple[str, ...] = ()
    samples: SampleFiles | None = None
    dynamic: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    chunk_seconds: float | None = None
    synthetic: bool = False
    task: str | dict[str, Any] | None = None
    tokenizer: str | None = None
    device: str | None = None  # None leaves the source where it is.


@dataclass(frozen=True)
class Request:
    """`search` tells `optimize`, for which `formats` and `precisions` restrict, from `export`, for which they list.

    `max_batch_size` and `workspace` (bytes) are for the formats that TensorRT builds. `valid_targets` and
    `optimize_out_type` are for Paddle-Lite. A `thorough` search also tries what it does not expect to win.
    `platform` is what `--target` named.
    """

    search: bool
    threads: int
    formats: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    objective: Objective = "latency"
    gate: Gate = field(default_factory=Gate)
    budget: float = DEFAULT_BUDGET_SECONDS
    opset: int = DEFAULT_OPSET
    allow_untaken_branches: bool = False
    embed_samples: bool = False
    python: str | None = None
    verbose: bool = False
    max_batch_size: int | None = None
    workspace: int | None = None
    check: bool = True
    valid_targets: str | None = None
    optimize_out_type: str | None = None
    thorough: bool = False
    has_own_opset: bool = False  # Otherwise a newer one is tried for an operator that needs it.
    has_own_budget: bool = False  # Otherwise a model that generates gets GENERATING_BUDGET_SECONDS.
    platform: str | None = None
    embed_holdout: bool = False
    keep_parameters: bool = False  # TorchScript is then not frozen.
    with_kernels: bool = False  # `export` then writes ONNX with modelport's kernels.
    device: str | None = None  # Where the default artifact has to run.
    settings: dict[str, Any] = field(default_factory=dict)  # What the manifest keeps of the options, for `--like`.

    @property
    def serves_elsewhere(self) -> bool:
        """Whether the bundle is meant for another machine, where another artifact may be the fastest."""
        return self.platform is not None or self.embed_holdout
