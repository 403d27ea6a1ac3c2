"""How many compiled kernels OpenVINO should keep. It makes one, of up to some hundred kB, for each layer and shape."""

from typing import Any

_SHAPES = 100
_FEWEST, _MOST = 256, 5000  # The larger is OpenVINO's default, with which a small model can grow past a gigabyte.
_WITH_ONE_KERNEL = ("Convolution", "MatMul", "Pool", "Sequence")
_IN_ATTENTION = 10  # Its products are cut into blocks, with a kernel for each size of block.


def kernels_to_keep(model: Any) -> int:
    """Enough kernels for the shapes that recur. Layers of one type and size share theirs."""
    layers = {
        (node.get_type_name(), *(str(port.get_partial_shape()) for port in node.inputs())): count
        for node in model.get_ops()
        if (count := _kernels_for_a_shape(node))
    }
    return min(max(_SHAPES * sum(layers.values()), _FEWEST), _MOST)


def _kernels_for_a_shape(node: Any) -> int:
    kind = node.get_type_name()
    if kind == "ScaledDotProductAttention":
        return _IN_ATTENTION
    if kind == "Softmax" and node.get_output_partial_shape(0).rank.get_max_length() > 2:
        return _IN_ATTENTION
    return int(any(word in kind for word in _WITH_ONE_KERNEL))
