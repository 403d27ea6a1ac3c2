"""Walk the Keras layers of a model, and change how they run for the length of one call."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl.api import convert

from modelport.backends.tensorflow.kinds import is_keras
from modelport.runtime.core.nesting import leaves

_ABSENT = object()


def holders_of(root: Any) -> list[Any]:
    """`root` and every module or layer under it. A Keras 3 layer is no tf.Module, so TensorFlow's walk misses it."""
    found: dict[int, Any] = {}
    pending = [root]
    while pending:
        holder = pending.pop()
        if id(holder) in found:
            continue
        if is_keras(holder):
            found |= {id(layer): layer for layer in holder._flatten_layers()}
            continue
        found[id(holder)] = holder
        pending += [part for part in held_by(holder) if is_keras(part) or isinstance(part, tf.Module)][::-1]
    return list(found.values())


def held_by(holder: Any) -> list[Any]:
    """Its attributes, with lists and dicts opened. A tf.function holds what its Python function closes over."""
    function = inspect.unwrap(getattr(holder, "python_function", holder))
    if inspect.ismethod(function):
        return [function.__self__]
    if inspect.isfunction(function):
        scope = inspect.getclosurevars(function)
        attributes = {**scope.globals, **scope.nonlocals}
    else:
        attributes = {key: value for key, value in getattr(holder, "__dict__", {}).items() if "_self_" not in key}
    return [leaf for _, leaf in leaves(attributes, "")]


def layers_of(root: Any) -> list[Any]:
    return list(filter(is_keras, holders_of(root)))


def own_layers(layers: Iterable[Any]) -> list[Any]:
    """Those that run the user's Python."""
    return [
        layer
        for layer in layers
        if type(layer).__name__ == "Lambda" or type(layer).call.__module__.split(".")[0] not in ("keras", "tf_keras")
    ]


def mixed_layers(layers: Iterable[Any]) -> list[Any]:
    return [layer for layer in layers if getattr(vars(layer).get("_dtype_policy"), "name", "").startswith("mixed_")]


def code_files(holders: Iterable[Any]) -> list[Path]:
    files = set()
    for holder in holders:
        with contextlib.suppress(TypeError, OSError):
            files.add(Path(inspect.getfile(inspect.unwrap(getattr(holder, "python_function", type(holder))))))
    return sorted(filter(Path.is_file, files))


def with_autograph(function: Callable[..., Any]) -> Any:
    """For the model's code alone: left on for a whole trace, AutoGraph would rewrite ours too."""
    return convert(recursive=True, conversion_ctx=ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))(function)


@contextlib.contextmanager
def for_inference(layers: Sequence[Any]) -> Iterator[None]:
    """Mixed precision is off, and so is cuDNN, whose operators no other runtime has.

    Keras 3 does not hand a layer's code to AutoGraph, without which an `if` on a tensor cannot be traced.
    """
    changes: list[tuple[Any, str, Any]] = []
    for layer in mixed_layers(layers):
        changes += [(layer, "_dtype_policy", type(layer._dtype_policy)("float32"))]
        changes += [(layer, "_compute_dtype_object", tf.float32)]
    changes += [(layer, "use_cudnn", False) for layer in layers if vars(layer).get("use_cudnn")]
    if not tf.executing_eagerly():
        keras_3 = [layer for layer in own_layers(layers) if not isinstance(layer, tf.Module)]
        changes += [(layer, "call", with_autograph(layer.call)) for layer in keras_3]
        stepwise = [each for each in layers if type(each).__module__ == "keras.src.layers.rnn.time_distributed"]
        changes += [(layer, "call", functools.partial(_all_steps_at_once, layer.layer)) for layer in stepwise]
    with changed(changes):
        yield


def _all_steps_at_once(layer: Any, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
    """Keras 3's TimeDistributed, which in a graph of unknown length takes as many steps as the batch has rows."""

    def lead_with(tensor: Any, sizes: Any, known: list[int | None], dropped: int) -> Any:
        reshaped = tf.reshape(tensor, tf.concat([sizes, tf.shape(tensor)[dropped:]], 0))
        reshaped.set_shape([*known, *tensor.shape[dropped:]])
        return reshaped

    given: dict[str, Any] = {"training": training} if layer._call_has_training_arg else {}
    if mask is not None and layer._call_has_mask_arg:
        given["mask"] = lead_with(mask, [-1], [None], 2)
    outputs = layer.call(lead_with(inputs, [-1], [None], 2), **given)
    return lead_with(outputs, tf.shape(inputs)[:2], list(inputs.shape[:2]), 1)


@contextlib.contextmanager
def changed(changes: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set each (object, attribute, value), past Keras's tracking of attributes, and put the old values back."""
    before = [(holder, name, vars(holder).get(name, _ABSENT)) for holder, name, _ in changes]
    for holder, name, value in changes:
        vars(holder)[name] = value
    try:
        yield
    finally:
        for holder, name, value in before:
            if value is _ABSENT:
                vars(holder).pop(name, None)
            else:
                vars(holder)[name] = value
