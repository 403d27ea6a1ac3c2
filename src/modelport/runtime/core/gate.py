"""The limits that an artifact has to keep."""

from dataclasses import dataclass

RELATIVE_TOLERANCE = 1e-3
SCALE_TOLERANCE = 1e-4
MIN_HOLDOUT_ROWS = 50
GROSS_SNR_DB = 3.0  # Below this the error is as large as the answer: a fault, not rounding.
_STRETCHED_DB = 10.0
_USUAL_KL, _INT4_KL = 0.005, 0.15  # docs/generation.md says why.


@dataclass(frozen=True)
class Gate:
    """`rtol` and `atol` override the exact gate; the rest is the lossy gate. `scores` hold class scores."""

    rtol: float | None = None
    atol: float | None = None
    min_snr: float = 20.0
    min_agreement: float = 0.99
    max_drop: float | None = None
    scores: tuple[str, ...] = ()
    max_kl: float | None = None

    @property
    def has_own_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def kl_limit(self, precision: str) -> float:
        """The most KL divergence in generation. Four bits are tried only when asked for, and then may lose more."""
        return self.max_kl if self.max_kl is not None else _INT4_KL if precision == "int4" else _USUAL_KL

    @property
    def min_stretched_snr(self) -> float:
        """The least SNR on inputs longer, louder or quieter than the samples. No task metric covers those."""
        least = self.min_snr - _STRETCHED_DB
        return least if self.max_drop is None else min(least, GROSS_SNR_DB)
