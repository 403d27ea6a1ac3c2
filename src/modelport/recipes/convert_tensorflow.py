"""convert-model's TensorFlow inputs: a Keras model with its serving function, an Estimator, or a SavedModel."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from modelport.backends.tensorflow.kinds import is_estimator, is_keras
from modelport.backends.tensorflow.source.entry import input_specs
from modelport.backends.tensorflow.source.estimator import load_predictions
from modelport.backends.tensorflow.source.model import open_model
from modelport.backends.tensorflow.source.savedmodel import load_saved_model
from modelport.build.sources.source import Context
from modelport.recipes.adapted import Adapted
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.nesting import flatten_outputs
from modelport.runtime.core.tensors import Tensors


def adapt_keras(returned: Any) -> Adapted:
    """get_model returns the model, or the model and a function that takes its inputs by position."""
    model, call = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
    if not is_keras(model) or not (call is None or callable(call)):
        raise InputError(
            "With --input-type tf-keras, get_model() has to return a Keras model, or (model, call_fn), "
            f"not a {type(returned).__name__}."
        )
    entry: Any = open_model(model, "", Context()).entries["forward"]
    if entry.declared is None:  # A subclassed model, whose inputs the data has to show.
        return Adapted(model if call is None else _as_function(call), None, dict)
    inputs = entry.declared.input_names
    layers = [tensor._keras_history[0].name for tensor in model.outputs]
    names = [f"{name}_{layers[:n].count(name)}" if name in layers[:n] else name for n, name in enumerate(layers)]

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def serve(*tensors: Any) -> dict[str, Any]:
        if call:
            result = call(*tensors)
        else:
            result = model(*entry.arguments(dict(zip(inputs, tensors, strict=True)))[0], training=False)
        results = flatten_outputs(result)
        is_named = isinstance(result, Mapping) or len(results) != len(names)
        return results if is_named else dict(zip(names, results.values(), strict=True))

    return _adapted(tf.function(serve, input_specs(entry.declared)))


def _as_function(call: Any) -> Any:
    return call if hasattr(call, "get_concrete_function") else tf.function(call)


def adapt_estimator(estimator: Any, get_receiver: Callable[[], Any]) -> Adapted:
    if not is_estimator(estimator):
        raise InputError(
            f"With --input-type tf-estimator, get_model() has to return an Estimator, not a {type(estimator).__name__}."
        )
    return _adapted(load_predictions(estimator, get_receiver()))


def adapt_saved_model(path: Path) -> Adapted:
    """Its default signature, or else its first, is the model."""
    loaded = load_saved_model(path)
    name = next(iter(open_model(loaded, path.name, Context()).entries)) if loaded.signatures else None
    if name is None:
        raise InputError(f"{path} has no signatures. Save it with signatures=...")
    holder = tf.Module()
    holder.loaded, holder.signatures = loaded, {name: loaded.signatures[name]}
    return _adapted(holder)


def _adapted(model: Any) -> Adapted:
    """The files take the dtypes that the model states, whatever those of the data."""
    (entry,) = open_model(model, "the model", Context()).entries.values()
    dtypes = {spec.name: spec.dtype for spec in entry.declared.inputs} if entry.declared else {}

    def arrange(arrays: Tensors) -> Tensors:
        return {name: _cast(arrays[name], dtypes.get(name)) for name in entry.parameters()}

    return Adapted(model, entry.parameters(), arrange, entry.declared)


def _cast(array: Any, dtype: str | None) -> Any:
    return array.astype(dtype) if dtype and np.can_cast(array.dtype, dtype, "same_kind") else array
