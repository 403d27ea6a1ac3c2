"""What the operators' attributes and operands mean. `native/path.h` has the same numbers."""

import enum
import math
from dataclasses import dataclass

import numpy as np

PANEL = 16  # Columns of weights.
BLOCK_STEPS = 4

# Winograd's method for 3 × 3 windows: from a line of three weights to their six points, and then the same for a square.
_TO_POINTS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
TAPS_TO_POINTS = np.kron(_TO_POINTS, _TO_POINTS).astype(np.float32)
SQUARE = 4  # The side of the results that 36 points give.

# Every input of an operator is required, since a function cannot test for a missing one. These stand for none.
NO_TERM = np.float32(0)
NO_MASK = np.int64(1)


class Arithmetic(enum.Enum):
    """The precision that a kernel computes in. The value ends an operator's name."""

    FP32 = "Fp32"
    BF16 = "Bf16"
    INT16 = "Int16"
    INT8 = "Int8"
    INT8_BLOCKS = "Int8Blocks"
    INT8_GROUPS = "Int8Groups"  # These two multiply rows in int16, and are for products alone.
    INT4_GROUPS = "Int4Groups"

    @property
    def precision(self) -> str:
        return self.name.lower().partition("_")[0]

    @property
    def group_bits(self) -> int | None:
        return {"INT8_GROUPS": 8, "INT4_GROUPS": 4}.get(self.name)

    @property
    def rounds_rows_to_bytes(self) -> bool:
        return self.precision == "int8" and not self.group_bits

    @property
    def run_channels(self) -> int:
        """A direct convolution pads a pixel's channels to a multiple of this."""
        return 1 if self is Arithmetic.FP32 else 8 // self.item_bytes

    @property
    def item_bytes(self) -> int:
        return {"fp32": 4, "int8": 1}.get(self.precision, 2)


class NormKind(enum.IntEnum):
    NONE = 0
    LAYER = 1
    RMS = 2


class Activation(enum.IntEnum):
    NONE = 0
    GELU = 1
    SWISH = 2


class Direction(enum.IntEnum):
    FORWARD = 0
    REVERSE = 1
    BOTH = 2


@dataclass(frozen=True)
class Epilogue:
    """The `activation` comes before a gate and a residual, and the clipping to `low` and `high` after them.

    A swish is x · sigmoid(x · (slope + cubic · x²)), which covers SiLU and both approximations of GELU.
    """

    activation: Activation = Activation.NONE
    slope: float = 1.0
    cubic: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    @property
    def clips(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def attributes(self) -> dict[str, int | float]:
        return vars(self) | {"activation": int(self.activation)}


@dataclass(frozen=True)
class SlidingWindow:
    """Each has a number for the height and one for the width. The pads are those before, and then those after."""

    taps: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]


POINTWISE = SlidingWindow([1, 1], [1, 1], [1, 1], [0, 0, 0, 0])
TANH_GELU = Epilogue(Activation.SWISH, 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)
