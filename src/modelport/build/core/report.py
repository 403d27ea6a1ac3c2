"""What a run found: the one record behind the table, the JSON and the HTML page."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from modelport.build.core.fidelity import OutputFidelity
from modelport.runtime.core.forms import CallForm
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.status import Objective, Status
from modelport.runtime.system.cpu import Cpu


@dataclass(frozen=True)
class TaskMetric:
    """A task metric on the hold-out. `low` and `high` bound `value` with 95% confidence.

    It describes only `outputs`. With the same confidence, it falls short of the source's by `drop_at_most` of that.
    """

    name: str
    value: float
    low: float
    high: float
    source: float
    samples: int
    higher_is_better: bool = True
    outputs: tuple[str, ...] = ()
    drop_at_most: float | None = None
    is_agreement: bool = False  # It counts the source's own answers that are kept, and needs no labels.
    is_own: bool = False  # It is the model file's `get_metric`.


@dataclass(frozen=True)
class StreamInfo:
    """A streaming entry, run for `chunks` in all on its own state. The latencies are a chunk's.

    The drift is the SNR over the first and over the last quarter of the `longest` stream. `real_time_factor` is the
    time taken for each second of signal, where a chunk's length is known.
    """

    entry: str
    chunks: int
    longest: int
    max_error: float
    start_snr_db: float
    end_snr_db: float
    p50_ms: float
    p99_ms: float
    real_time_factor: float | None = None


@dataclass(frozen=True)
class GenerationFidelity:
    """On held-out text: the mean KL divergence and its limit, and the share of `positions` with the source's top token.

    Near ties count in `top_tokens`, and not in `clear_choices`. Left to itself, it typically writes the first
    `same_tokens` of the source's `free_tokens`. On a long recording, it keeps `long_form` of the source's text.
    """

    kl: float
    max_kl: float
    top_tokens: float
    positions: int
    same_tokens: int
    free_tokens: int
    clear_choices: float | None = None
    long_form: float | None = None


@dataclass(frozen=True)
class Candidate:
    """One artifact that was planned. `reason` says why it is not verified, or why a verified one lost.

    Its first line stands alone; further lines give the place and the fix. `path` is set only for an artifact
    that is in the bundle. `options` are its runtime's. `throughput` is in calls per second.
    """

    name: str
    format: str
    precision: str
    status: Status
    reason: str | None = None
    latency_ms: float | None = None
    path: str | None = None
    speedup: float | None = None
    throughput: float | None = None
    size_bytes: int | None = None
    fidelity: tuple[OutputFidelity, ...] = ()
    metric: TaskMetric | None = None
    steps: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    streams: tuple[StreamInfo, ...] = ()
    generation: GenerationFidelity | None = None
    first_token_ms: float | None = None
    tokens_per_second: float | None = None

    @property
    def snr_db(self) -> float | None:
        """The worst output's signal-to-noise ratio."""
        return min((output.snr_db for output in self.fidelity if output.snr_db is not None), default=None)


@dataclass(frozen=True)
class SourceInfo:
    name: str
    framework: str
    latency_ms: float | None = None
    throughput: float | None = None
    size_bytes: int | None = None
    first_token_ms: float | None = None
    tokens_per_second: float | None = None
    device: str = "cpu"  # Where it gave its answers, and was timed.


@dataclass(frozen=True)
class Branch:
    """A condition on tensor values or shapes that went only one way under every probe."""

    file: str
    line: int
    code: str
    depends_on: Literal["values", "shapes"]
    only_raises: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.line}  {self.code}"


@dataclass(frozen=True)
class EntryInfo:
    """`samples` counts the user's samples by role; `lines_run` lists the model's own lines that ran, by file.

    `operator_ms` is the chosen artifact's time in each type of operator, slowest first, if it was measured.
    """

    name: str
    signature: Signature
    probes: int = 0
    samples: dict[str, int] = field(default_factory=dict)
    untaken_branches: tuple[Branch, ...] = ()
    lines_run: dict[str, tuple[int, ...]] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    operator_ms: dict[str, float] = field(default_factory=dict)
    form: CallForm | None = None


@dataclass(frozen=True)
class Figures:
    """A bundle's default artifact, as the run that built it measured it. `layers` counts those of each precision."""

    artifact: str
    latency_ms: float | None = None
    speedup: float | None = None
    size_bytes: int | None = None
    snr_db: float | None = None
    layers: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Likeness:
    """How a run with `--like` went. `reason` says why it searched, and `settings` are those that it took over.

    `changed_layers` counts those whose precision differs, where the graph is the same.
    """

    bundle: str
    outcome: Literal["repeated", "repaired", "searched"]
    before: Figures
    after: Figures
    changed_layers: int | None = None
    reason: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """`chosen` names the default artifact, or is None if nothing passed. `output` is the path as the user gave it.

    With `generates`, a loaded model has `generate`, and a latency is a whole generation's. `phases` has the
    seconds that each part of the run took. `over_budget` says what a run that overran could not do without.
    """

    chosen: str | None
    source: SourceInfo
    candidates: tuple[Candidate, ...]
    entries: tuple[EntryInfo, ...]
    cpu: Cpu
    threads: int
    objective: Objective = "latency"
    warnings: tuple[str, ...] = ()
    output: str | None = None
    seconds: float = 0.0
    generates: bool = False
    phases: dict[str, float] = field(default_factory=dict)
    over_budget: str | None = None
    task: str | None = None
    takes: str | None = None  # What `predict` takes: "text", "image", "audio" or "image and text".
    target: str | None = None
    stand_in: Cpu | None = None  # Where the bundle's artifacts passed the gate too, if this machine is not the target.
    like: Likeness | None = None
    gpu: str | None = None  # If the source or a candidate ran on it.

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, ensure_ascii=False)
