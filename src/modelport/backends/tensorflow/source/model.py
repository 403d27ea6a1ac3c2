"""A Keras model, a tf.Module, a tf.function, or a modelport.Model of them, as the source."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from modelport.backends.tensorflow.kinds import is_keras
from modelport.backends.tensorflow.source import layers as tf_layers
from modelport.backends.tensorflow.source.entry import CallableEntry, NamedEntry, TensorFlowEntry
from modelport.backends.tensorflow.source.savedmodel import open_signatures, signature_entry
from modelport.build.core.model import Model
from modelport.build.sources.layout import map_leaves
from modelport.build.sources.parts import check_name, open_parts
from modelport.build.sources.source import Context, Source
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.nesting import flatten_inputs


def open_model(model: Any, name: str, context: Context) -> Source:
    source = Source(name, {})
    if isinstance(model, Model):
        if model.whole is not None:
            raise InputError("whole works with PyTorch models only. Drop it, and give each entry its own samples.")
        open_parts(model, source, context, lambda _, part: _open(part, source, context))
    elif getattr(model, "signatures", None) and not is_keras(model):
        return open_signatures(model, name, context)
    elif set(context.entries) - {"forward"}:
        source.entries = {entry: _open(_pick(model, entry), source, context, model) for entry in context.entries}
    else:
        source.entries[model.__name__ if inspect.ismethod(model) else "forward"] = _open(model, source, context)
    for entry in source.entries:
        check_name("entry", entry)
    return source


def _open(part: Any, source: Source, context: Context, whole: Any = None) -> TensorFlowEntry:
    if not callable(part):
        raise InputError(f"The {type(part).__name__} has no __call__. Pick one of its methods with --entry.")
    root = part if is_keras(part) or isinstance(part, tf.Module) else getattr(part, "__self__", whole)
    entry = _entry(part, part if root is None else root, source, context.borrowed)
    check_backend(entry.layers)
    note = "The model uses mixed precision. It is run and exported in float32, the dtype of its weights."
    if tf_layers.mixed_layers(entry.layers) and note not in source.warnings:
        source.warnings.append(note)
    return entry


def check_backend(layers: list[Any]) -> None:
    if any(not isinstance(layer, tf.Module) for layer in layers):
        backend = sys.modules["keras"].backend.backend()
        if backend != "tensorflow":
            raise InputError(f"Keras is running on its {backend} backend. Set KERAS_BACKEND=tensorflow.")


def _entry(part: Any, root: Any, source: Source, borrowed: bool) -> TensorFlowEntry:
    if is_keras(part):
        if (inputs := _symbolic_inputs(part)) is not None:
            return _functional_entry(part, inputs, borrowed)
        return CallableEntry(part, root, inspect.signature(part.call), borrowed)
    if isinstance(part, tf.types.experimental.ConcreteFunction) and not part.structured_input_signature[0]:
        return signature_entry(part, root, source, borrowed)
    function = part.__call__ if isinstance(part, tf.Module) else part
    specs = getattr(function, "input_signature", None) or getattr(function, "structured_input_signature", [()])[0]
    spec = inspect.signature(function) if not specs or hasattr(function, "python_function") else inspect.Signature()
    if not specs:
        return CallableEntry(function, root, spec, borrowed)
    named = [each.name for each in spec.parameters.values() if each.kind is not each.VAR_POSITIONAL]
    names = [
        getattr(each, "name", None) or (named[index] if index < len(named) else f"args_{index}")
        for index, each in enumerate(specs)
    ]
    nested = dict(zip(names, specs, strict=True))
    pack = _packer(nested)
    return NamedEntry(function, root, flatten_inputs(nested), lambda flat: (list(pack(flat).values()), {}), borrowed)


def _symbolic_inputs(model: Any) -> Any:
    """The inputs of a Functional or Sequential model, nested as it takes them; None for a model that states none."""
    functional = vars(model).get("_functional") or model
    if vars(model).get("_inferred_input_shape") is not None:  # Keras 2 noted the shape of its first call.
        return None
    return vars(functional).get("_inputs_struct", vars(functional).get("_nested_inputs"))


def _functional_entry(model: Any, inputs: Any, borrowed: bool) -> NamedEntry:
    """A dict's keys name its inputs; otherwise their Input layers do."""
    tensors = flatten_inputs(inputs) if isinstance(inputs, dict) else flatten_inputs({"": inputs})
    names = list(tensors) if isinstance(inputs, dict) else [each._keras_history[0].name for each in tensors.values()]
    specs = {name: tf.TensorSpec(each.shape, each.dtype) for name, each in zip(names, tensors.values(), strict=True)}
    places = {id(each): name for name, each in zip(names, tensors.values(), strict=True)}

    def arrange(flat: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return [tf.nest.map_structure(lambda each: flat[places[id(each)]], inputs)], {"training": False}

    return NamedEntry(model, model, specs, arrange, borrowed, lenient=True)


def _packer(nested: dict[str, Any]) -> Callable[[dict[str, Any]], Any]:
    """A function that puts flat tensors where `nested` has their specs."""
    return lambda flat: {key: map_leaves(part, key, lambda name, _: flat[name]) for key, part in nested.items()}


def _pick(model: Any, name: str) -> Any:
    """`name` is a dotted path of attributes, or the name of one layer."""
    if name == "forward":
        return model
    layers = tf_layers.layers_of(model)[1:]
    try:
        found = [functools.reduce(getattr, name.split("."), model)]
    except AttributeError:
        found = [layer for layer in layers if layer.name == name]
    if len(found) != 1 or not callable(found[0]):
        choices = f" Try one of: {', '.join(layer.name for layer in layers[:12])}." if layers else ""
        raise InputError(f"--entry {name} names no single layer or method.{choices}")
    return found[0]
