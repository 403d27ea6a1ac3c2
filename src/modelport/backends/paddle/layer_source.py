"""A Paddle Layer, or a modelport.Model of them, as the source."""

import copy
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from modelport.build.core.model import Model
from modelport.build.sources.layout import Layout, as_call, lay_out, parameter_names
from modelport.build.sources.parts import check_name, open_parts
from modelport.build.sources.reachable import hash_reachable
from modelport.build.sources.source import Context, Source, SourceEntry, T
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.core.nesting import flatten_outputs
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Tensors, npz_writer

_EAGER_SLOWNESS = 8  # Paddle's eager CPU kernels, over the nominal rate.


class LayerEntry(SourceEntry):
    """The method `method` of `layer`, in eval mode. The reference is the eager call."""

    framework = "paddle-layer"
    title = "Paddle"
    declared: Signature | None = None

    def __init__(self, layer: Any, method: str) -> None:
        self.layer, self.method = layer, method
        function = getattr(layer, method)
        self._spec = inspect.signature(getattr(function, "dygraph_function", function))
        self._layout: Layout | None = None
        self._first = ""

    def parameters(self) -> list[str]:
        return parameter_names(self._spec)

    def bind(self, samples: Iterable[tuple[str, Any]]) -> Iterator[Tensors]:
        for name, sample in samples:
            args, kwargs = as_call(sample, self._spec)
            # By PaddleDetection's convention, several inputs arrive together in the only parameter.
            if len(self.parameters()) == 1 and len(kwargs) > 0 and not set(kwargs) & set(self.parameters()):
                args, kwargs = (kwargs,), {}
            layout, tensors = lay_out(name, self._spec, args, kwargs)
            if self._layout is None:
                is_first = next(iter(layout.arguments), None) in self.parameters()[:1]
                self._first = name
                self._layout = dataclasses.replace(layout, by_position=max(layout.by_position, is_first))
            elif not layout.matches(self._layout):
                raise InputError(
                    f"{name} has {layout}, but {self._first} has {self._layout}. Give each the same inputs."
                )
            yield {slot.name: np.array(tensors[slot.name]) for slot in self._layout.slots()}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        assert self._layout is not None
        return self._layout.fill(tensors)

    def __call__(self, inputs: Tensors) -> Tensors:
        args, kwargs = self.arguments({name: paddle.to_tensor(array, place="cpu") for name, array in inputs.items()})
        function = self.layer if self.method == "forward" else getattr(self.layer, self.method)
        with paddle.no_grad():
            outputs = flatten_outputs(function(*args, **kwargs))
        for name, value in outputs.items():
            if not isinstance(value, paddle.Tensor):
                raise InputError(f'The output "{name}" is a {type(value).__name__}. Return only tensors.')
        if not outputs:
            raise InputError("The model returned no tensor. Return its results.")
        return {name: np.array(value) for name, value in outputs.items()}

    def weigh(self, inputs: Tensors, call: Callable[[Tensors], T]) -> tuple[T, float]:
        result, work = super().weigh(inputs, call)
        return result, _EAGER_SLOWNESS * work

    def hash_settings(self) -> str | None:
        return hash_reachable(self.owner())

    def owner(self) -> object:
        return self.layer

    def _weights(self) -> list[Any]:
        return [*self.layer.parameters(), *self.layer.buffers()]

    def size_bytes(self) -> int:
        return sum(int(weight.size) * weight.element_size() for weight in self._weights())

    def fingerprint(self, folder: Path) -> str:
        weights, path = self._weights(), folder / "weights.npz"
        if path.exists():
            with np.load(path) as kept:
                if [list(kept[name].shape) for name in kept.files] != [list(weight.shape) for weight in weights]:
                    raise StepError("get_model() built a different network when it was called again. Seed its choices.")
                for name, weight in zip(kept.files, weights, strict=True):
                    weight.set_value(kept[name])
        else:
            with npz_writer(path) as add:
                for number, weight in enumerate(weights):
                    add({str(number): weight.numpy()})
        layers = self.layer.sublayers(include_self=True)
        settings = [
            (name, value)
            for layer in layers
            for name, value in vars(layer).items()
            if isinstance(value, int | float | str | tuple | list)
            and name != "_full_name"
            and " at 0x" not in repr(value)
        ]
        digest = hashlib.sha256(repr((self.method, [type(layer).__qualname__ for layer in layers], settings)).encode())
        for file in sorted({getattr(inspect.getmodule(type(layer)), "__file__", None) or "" for layer in layers}):
            digest.update(Path(file).read_bytes() if Path(file).is_file() else b"")
        for weight in weights:
            digest.update(np.ascontiguousarray(weight.numpy()).data)
        return digest.hexdigest()


def open_layer(model: Any, name: str, context: Context) -> Source:
    if not paddle.in_dynamic_mode():
        raise InputError("Paddle is in static mode, where a Layer cannot be called. Call paddle.disable_static().")
    if not context.borrowed:
        paddle.base.core.set_num_threads(context.threads)
    source, copies = Source(name, {}), dict[int, Any]()

    def open_entry(_: str, part: Any) -> LayerEntry:
        is_layer = isinstance(part, paddle.nn.Layer)
        layer = part if is_layer else getattr(part, "__self__", None)
        if not isinstance(layer, paddle.nn.Layer):
            raise InputError(f"The model is a {type(part).__name__}. Give a paddle.nn.Layer, or one of its methods.")
        if isinstance(layer, paddle.jit.TranslatedLayer):
            raise InputError("The model came from paddle.jit.load. Give the path of its files instead.")
        if context.borrowed:  # The caller's own object keeps its mode.
            layer = copy.deepcopy(layer, copies)
        layer.eval()
        return LayerEntry(layer, "forward" if is_layer else part.__name__)

    if isinstance(model, Model):
        if model.whole is not None:
            raise InputError("whole works with PyTorch models only. Drop it, and give each entry its own samples.")
        open_parts(model, source, context, open_entry)
    else:
        for entry in context.entries or [model.__name__ if inspect.ismethod(model) else "forward"]:
            source.entries[entry] = open_entry(entry, _pick(model, entry) if context.entries else model)
    for entry in source.entries:
        check_name("entry", entry)
    return source


def _pick(model: Any, name: str) -> Any:
    try:
        return model if name == "forward" else functools.reduce(getattr, name.split("."), model)
    except AttributeError:
        children = ", ".join(child for child, _ in model.named_children())
        raise InputError(f"--entry {name} names no sublayer or method. The model has {children}.") from None
