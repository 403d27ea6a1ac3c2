"""What a call costs, counted and not timed, so that how much is verified does not depend on how busy the machine is.

The unit is the nominal second: about what the counted work takes on two idle cores of a recent server.
"""

from dataclasses import dataclass

from modelport.runtime.core.tensors import Tensors, is_float

_PRODUCTS_PER_SECOND = 80e9
_OPERAND_BYTES_PER_SECOND = 8e9  # A product with few rows waits for its weights to come from memory.
_SWEPT_BYTES_PER_SECOND = 25e9
_SECONDS_PER_OPERATOR = 4e-6
_HARMLESS_BYTES, _HELD_BYTES_PER_SECOND = 32e6, 0.5e9
_FLOATS_PER_POSITION = 1000  # An image's network applies each weight about once for so many pixels.


@dataclass
class Tally:
    seconds: float = 0.0

    def add(self, size_bytes: float, products: float = 0.0) -> None:
        """One operator, that reads and writes `size_bytes` and does so many multiply-adds."""
        if products:
            self.seconds += max(products / _PRODUCTS_PER_SECOND, size_bytes / _OPERAND_BYTES_PER_SECOND)
        else:
            self.seconds += size_bytes / _SWEPT_BYTES_PER_SECOND
        self.seconds += _SECONDS_PER_OPERATOR

    def hold(self, size_bytes: float) -> None:
        """A tensor that the source never makes, and a plain graph does, such as all of an attention's scores.

        Probes grow until their work is about a second, which keeps such a tensor to about a gigabyte.
        """
        if size_bytes > _HARMLESS_BYTES:
            self.seconds = max(self.seconds, size_bytes / _HELD_BYTES_PER_SECOND)


def estimate_work(weight_bytes: int, inputs: Tensors) -> float:
    """For a model whose operators cannot be counted: every weight is taken to be used once at each position."""
    positions = [array.size / _FLOATS_PER_POSITION if is_float(array) else array.size for array in inputs.values()]
    rows = [len(array) for array in inputs.values() if array.ndim > 1]
    tally = Tally()
    tally.add(weight_bytes, weight_bytes / 4 * max(1, *positions, *rows))
    return tally.seconds
