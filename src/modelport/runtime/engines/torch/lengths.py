"""Round a sequence's length up, with padding that its mask hides, so that few CUDA graphs serve all lengths."""

from collections.abc import Sequence

import torch

from modelport.runtime.core.rows import places_of
from modelport.runtime.core.signature import Signature

_LEAST_STEP = 16
_STEPS = 8  # Up to the next power of two.


def rounded_up(length: int) -> int:
    step = max(_LEAST_STEP, (1 << (length - 1).bit_length()) // _STEPS)
    return -(-length // step) * step


class Lengths:
    """`mask` is an input of [rows, length] that is true at the data."""

    def __init__(self, signature: Signature, mask: str) -> None:
        self._mask = signature.input_names.index(mask)
        axis = str(signature.inputs[self._mask].shape[1])
        self._most = signature.axes[axis].max
        given, returned = places_of(signature.inputs, axis), places_of(signature.outputs, axis)
        self._given = [given.get(name) for name in signature.input_names]
        self._returned = [returned.get(name) for name in signature.output_names]

    def pad(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The others repeat their last position, since zero need not be a valid id.

        Only padding on the right was shown to be harmless, so a row that begins with any is left as it is.
        """
        mask = inputs[self._mask]
        length = mask.shape[1]
        padded = min(rounded_up(length), self._most or rounded_up(length))
        if padded <= length or not mask[:, 0].all():
            return inputs
        places = torch.arange(padded).clamp_(max=length - 1)
        longer = [
            tensor if axis is None else tensor.index_select(axis, places.to(tensor.device))
            for tensor, axis in zip(inputs, self._given, strict=True)
        ]
        longer[self._mask][:, length:] = 0
        return longer

    def cut(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Back to the length of these inputs. What follows the signature's outputs stays as it is."""
        length, cut = inputs[self._mask].shape[1], list(outputs)
        for number, axis in enumerate(self._returned):
            if axis is not None:
                cut[number] = cut[number].narrow(axis, 0, length)
        return cut
