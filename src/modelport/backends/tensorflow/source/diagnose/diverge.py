"""Find the first layer of a Keras model whose output an artifact does not reproduce.

Converters rename, fuse and transpose freely, so tensors are matched by their sorted values. A layer counts as
reproduced if its output, or that of any later layer that it fed, turns up among the artifact's tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from modelport.backends.tensorflow.source.layers import changed
from modelport.runtime.core.tensors import Array, Tensors


@dataclass(frozen=True)
class _Call:
    layer: Any
    inputs: list[Any]
    outputs: list[Any]


def _floats(value: Any) -> list[Any]:
    return [each for each in tf.nest.flatten(value) if isinstance(each, tf.Tensor) and each.dtype.is_floating]


def _record(run: Callable[[Tensors], Tensors], layers: list[Any], inputs: Tensors) -> list[_Call]:
    calls: list[_Call] = []

    def recording(layer: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            if tf.executing_eagerly() and (outputs := _floats(result)):
                calls.append(_Call(layer, _floats((args, kwargs)), outputs))
            return result

        return record

    # The parts of a built-in layer, such as a recurrent cell, are no layers of the user's.
    built_in = [each for each in layers if hasattr(each, "cell") or hasattr(each, "forward_layer")]
    inner = {id(part) for layer in built_in for part in layer._flatten_layers(include_self=False)}
    layers = [layer for layer in layers if id(layer) not in inner]
    with changed([(layer, "call", recording(layer, layer.call)) for layer in layers]):
        run(inputs)
    return calls


def find_diverging_layer(
    run: Callable[[Tensors], Tensors], layers: list[Any], inputs: Tensors, computed: Iterable[Array], tolerance: float
) -> str | None:
    """`computed` are the artifact's tensors for `inputs`. `tolerance` is the relative error that still matches."""
    by_size: dict[int, list[Array]] = defaultdict(list)
    for array in (*computed, *inputs.values()):
        by_size[array.size].append(np.sort(array, axis=None))

    def is_found(tensor: Any) -> bool:
        flat = np.sort(np.nan_to_num(tensor.numpy().astype(np.float64)), axis=None)
        with np.errstate(all="ignore"):
            return any(np.linalg.norm(flat - each) <= tolerance * np.linalg.norm(flat) for each in by_size[flat.size])

    fed_a_match: set[int] = set()
    first = None
    for call in reversed(_record(run, layers, inputs)):
        if any(id(tensor) in fed_a_match for tensor in call.outputs) or is_found(call.outputs[0]):
            fed_a_match |= set(map(id, call.inputs))
        else:
            first = call.layer
    if first is None:
        return None
    return f'The first layer whose output diverges is "{first.name}" ({type(first).__name__}).'
