"""The limits that an artifact has to keep."""

from dataclasses import dataclass

RELATIVE_TOLERANCE = 1e-3
SCALE_TOLERANCE = 1e-4
MIN_HOLDOUT_ROWS = 50


@dataclass(frozen=True)
class Gate:
    """`rtol` and `atol` override the exact gate; the rest is the lossy gate. `scores` are judged like `logits`."""

    rtol: float | None = None
    atol: float | None = None
    min_snr: float = 20.0
    min_agreement: float = 0.99
    max_drop: float | None = None
    scores: tuple[str, ...] = ()

    def is_score(self, output: str) -> bool:
        return output in self.scores or output.rpartition(".")[2] == "logits"
