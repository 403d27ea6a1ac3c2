"""One callable of a TensorFlow model: name its inputs, call it, and trace it."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from modelport.backends.tensorflow.source import layers as tf_layers
from modelport.backends.tensorflow.source import weights as tf_weights
from modelport.backends.tensorflow.source.diagnose.behaviour import check_stateless
from modelport.backends.tensorflow.source.diagnose.disturb import disturbances
from modelport.backends.tensorflow.source.diagnose.diverge import find_diverging_layer
from modelport.build.sources.disturbances import Disturbance
from modelport.build.sources.layout import Layout, as_call, by_name, has_defaults, lay_out, parameter_names
from modelport.build.sources.reachable import hash_reachable
from modelport.build.sources.source import SourceEntry, T
from modelport.build.sources.work import estimate_work
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.nesting import children, flatten_outputs
from modelport.runtime.core.signature import Signature, declare
from modelport.runtime.core.tensors import Array, Tensors, as_array, is_float
from modelport.runtime.core.tolerance import first_difference
from modelport.runtime.engines.tensorflow.call import ON_CPU, to_array

_MIN_COMPARED = 6
_COMPARING_SECONDS = 3.0  # Nominal ones.
_SECONDS_PER_EAGER_LAYER = 3e-4
_LAYERS_IN_A_STEP = 8  # One step of a recurrent cell costs as much Python as so many layers.


class TensorFlowEntry(SourceEntry):
    """`root` owns the weights. A `borrowed` one is the caller's own, so whatever a call writes into it is undone.

    The reference is the eager call, where Python code decides as it does for the user. A model with no code of its
    own runs as a graph, which is many times quicker, for as long as that agrees with the eager call on new shapes.
    """

    framework = "tensorflow"
    title = "TensorFlow"

    def __init__(self, function: Callable[..., Any], root: Any, borrowed: bool = False) -> None:
        self.root, self._function, self._borrowed = root, function, borrowed
        self.declared: Signature | None = None
        self.origin: Path | None = None
        self.layers = tf_layers.layers_of(root)
        self._has_code = bool(tf_layers.own_layers(self.layers)) or not self.layers
        self._example: Tensors = {}
        self._graph: Callable[[Tensors], Any] | None = None
        self._graph_differs, self._compared, self._comparing_seconds = False, set[object](), 0.0

    def parameters(self) -> list[str]:
        raise NotImplementedError

    def _bind_one(self, name: str, sample: Any) -> Tensors:
        raise NotImplementedError

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        raise NotImplementedError

    def bind(self, samples: Iterable[tuple[str, Any]]) -> Iterator[Tensors]:
        for name, sample in samples:
            inputs = self._bind_one(name, sample)
            self._example = self._example or inputs
            yield inputs

    def invoke(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The flat outputs for flat inputs, eagerly or while a graph is traced."""
        args, kwargs = self.arguments(tensors)
        function = self._function
        if self._has_code and not tf.executing_eagerly():
            function = tf_layers.with_autograph(function)
        with tf_layers.for_inference(self.layers):
            outputs = flatten_outputs(function(*args, **kwargs))
        for name, value in outputs.items():
            try:
                outputs[name] = tf.convert_to_tensor(value)
            except (TypeError, ValueError):
                outputs[name] = None
            if outputs[name] is None or not is_plain(outputs[name].dtype):
                raise InputError(f'The output "{name}" is not a dense tensor of numbers or text. Return only those.')
        if not outputs:
            raise InputError("The model returned no tensor. Return its results.")
        return outputs

    def run_eagerly(self, inputs: Tensors) -> Tensors:
        with tf.device(ON_CPU):
            outputs = self.invoke({name: tf.constant(array) for name, array in inputs.items()})
        return {name: to_array(tensor) for name, tensor in outputs.items()}

    def trace(self, signature: Signature) -> Any:
        """A concrete function of the inputs, by position. It returns a dict of the outputs, in the source's order."""
        names = signature.input_names

        def flat(*tensors: Any) -> dict[str, Any]:
            return self.invoke(dict(zip(names, tensors, strict=True)))

        return tf.function(flat, autograph=False).get_concrete_function(*input_specs(signature))

    def first_answer(self, inputs: Tensors) -> Tensors:
        with tf_weights.restoring(self.variables()):
            return self.run_eagerly(inputs)

    def __call__(self, inputs: Tensors) -> Tensors:
        with self._guard():
            # On CPUs where TensorFlow uses oneDNN, a graph's fused ReLU turns NaN into zero. The eager call keeps it.
            has_gaps = any(is_float(array) and not np.isfinite(array).all() for array in inputs.values())
            if self._has_code or self.declared is None or self._graph_differs or has_gaps:
                return self.run_eagerly(inputs)
            self._graph = self._graph or self._as_graph()
            shapes = tuple(array.shape for array in inputs.values())
            is_enough = len(self._compared) >= _MIN_COMPARED and self._comparing_seconds > _COMPARING_SECONDS
            return self._graph(inputs) if is_enough or shapes in self._compared else self._compare(inputs, shapes)

    def _compare(self, inputs: Tensors, shapes: object) -> Tensors:
        """Keras's layers take other paths when sizes are unknown, and an artifact would share a mistake made there."""
        assert self._graph is not None
        expected = self.run_eagerly(inputs)
        self._comparing_seconds += estimate_work(self.size_bytes(), inputs) + self._eager_overhead(inputs)
        self._compared.add(shapes)
        try:
            self._graph_differs = first_difference(expected, self._graph(inputs), Gate()) is not None
        except tf.errors.OpError:
            self._graph_differs = True
        return expected

    def as_served(self) -> Callable[[Tensors], object]:
        graph = self._graph or self._as_graph()

        def call(inputs: Tensors) -> object:
            with self._guard():
                return graph(inputs)

        return call

    def _as_graph(self) -> Callable[[Tensors], Tensors]:
        if self.declared:
            concrete, names = self.trace(self.declared), self.declared.input_names

            def function(inputs: Tensors) -> Any:
                return concrete(*[tf.constant(inputs[name]) for name in names])
        else:
            function = tf.function(self.invoke, autograph=False, reduce_retracing=True)

        def call(inputs: Tensors) -> Tensors:
            with tf.device(ON_CPU):
                return {name: to_array(tensor) for name, tensor in function(inputs).items()}

        return call

    def owner(self) -> object:
        return self.root

    def weigh(self, inputs: Tensors, call: Callable[[Tensors], T]) -> tuple[T, float]:
        result, seconds = super().weigh(inputs, call)
        is_eager = self._has_code or self.declared is None or self._graph_differs
        return result, seconds + (self._eager_overhead(inputs) if is_eager else 0)

    def has_native_loop(self, signature: Signature) -> bool:
        try:
            graph = self.trace(signature).graph.as_graph_def()
        except Exception:
            return False  # Then it only ever runs eagerly.
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        return any(node.op in ("While", "StatelessWhile", "LoopCond") for node in nodes)

    def _eager_overhead(self, inputs: Tensors) -> float:
        """Python's share of an eager call. A recurrent layer pays it at every step."""
        steps = max((array.shape[1] for array in inputs.values() if array.ndim > 1), default=1)
        cells = sum(hasattr(layer, "cell") for layer in self.layers)
        return _SECONDS_PER_EAGER_LAYER * (max(len(self.layers), 1) + _LAYERS_IN_A_STEP * cells * steps)

    def check_repeatable(self, samples: Sequence[Tensors], gate: Gate) -> None:
        check_stateless(self.run_eagerly, self.variables(), samples[0], gate)

    def disturbances(self, thorough: bool) -> Sequence[Disturbance]:
        return disturbances(self, self.variables(), thorough)

    def locate(self, inputs: Tensors, computed: Callable[[], Iterable[Array]], tolerance: float) -> str:
        if not self.layers:
            return ""
        parts = [layer for layer in self.layers if layer is not self.root]
        found = find_diverging_layer(self.first_answer, parts, inputs, computed(), tolerance)
        return found or f"Every layer agrees; the difference arises in the code of {type(self.root).__name__} itself."

    def variables(self) -> list[Any]:
        return tf_weights.variables_of(self.root)

    @functools.cached_property
    def _state(self) -> list[Any]:
        return [variable for variable in self.variables() if not variable.trainable]

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return tf_weights.restoring(self._state if self._borrowed else ())

    def size_bytes(self) -> int:
        if self.origin is not None:
            return sum(file.stat().st_size for file in tf_weights.files_of(self.origin))
        return sum(variable.shape.num_elements() * variable.dtype.size for variable in self.variables())

    def hash_settings(self) -> str | None:
        return "" if self.origin else hash_reachable(self.root, opaque=("tensorflow",))

    def fingerprint(self, folder: Path) -> str:
        if self.origin is not None:
            return tf_weights.hash_files(tf_weights.files_of(self.origin))
        if not all(layer.built for layer in self.layers) or not self.layers:
            self.first_answer(self._example)  # Weights may be made by the first call.
        tf_weights.keep_weights(self.variables(), folder / "weights.npz")
        code = tf_layers.code_files([self.root, *tf_layers.own_layers(self.layers)])
        kinds = [type(layer).__qualname__ for layer in tf_layers.layers_of(self.root)]
        return tf_weights.hash_files(code, repr(kinds), self.variables())


class NamedEntry(TensorFlowEntry):
    """The model states its inputs: `specs` has a tf.TensorSpec for each name, and `arrange` nests them for a call.

    A `lenient` one converts its inputs itself, as Keras does. Floats then take its dtype, and integers keep theirs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        root: Any,
        specs: Mapping[str, Any],
        arrange: Callable[[dict[str, Any]], tuple[list[Any], dict[str, Any]]],
        borrowed: bool = False,
        lenient: bool = False,
    ) -> None:
        super().__init__(function, root, borrowed)
        for name, spec in specs.items():
            if not is_plain(spec.dtype):
                raise InputError(
                    f'The input "{name}" has dtype {spec.dtype.name}, and modelport takes only numbers and text. '
                    "Export the part of the model that comes after parsing."
                )
        self._specs, self._arrange, self._lenient = dict(specs), arrange, lenient
        self._dtypes = {name: "str" if spec.dtype == tf.string else spec.dtype.name for name, spec in specs.items()}
        if all(spec.shape.rank is not None for spec in specs.values()):
            self.declared = declare({name: (self._dtypes[name], spec.shape.as_list()) for name, spec in specs.items()})

    def parameters(self) -> list[str]:
        return list(self._specs)

    def _bind_one(self, name: str, sample: Any) -> Tensors:
        if isinstance(sample, tuple | list) and len(sample) == 1 and children(sample[0]):
            sample = sample[0]
        inputs = by_name(name, sample, self.parameters())
        if not self._lenient:
            return inputs
        if not self._example and self.declared:
            self._dtypes |= {key: a.dtype.name for key, a in inputs.items() if a.dtype.kind in "biu"}
            specs = [dataclasses.replace(spec, dtype=self._dtypes[spec.name]) for spec in self.declared.inputs]
            self.declared = dataclasses.replace(self.declared, inputs=tuple(specs))
        return {key: _as_float(array, self._dtypes.get(key)) for key, array in inputs.items()}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        if self._lenient:
            tensors = {name: tf.cast(tensors[name], spec.dtype) for name, spec in self._specs.items()}
        return self._arrange({name: tensors[name] for name in self._specs})


class CallableEntry(TensorFlowEntry):
    """The inputs take their names from `spec`'s parameters, and their shapes from the samples."""

    def __init__(self, function: Callable[..., Any], root: Any, spec: inspect.Signature, borrowed: bool) -> None:
        super().__init__(function, root, borrowed)
        takes_mode = "training" in spec.parameters or any(function is layer for layer in self.layers)
        self._mode = {"training": False} if takes_mode else {}
        self._spec = spec.replace(parameters=[each for each in spec.parameters.values() if each.name != "training"])
        self._layout: Layout | None = None
        self._first = ""

    def parameters(self) -> list[str]:
        return parameter_names(self._spec)

    def has_optional_inputs(self) -> bool:
        return has_defaults(self._spec)

    def _bind_one(self, name: str, sample: Any) -> Tensors:
        args, kwargs = as_call(sample, self._spec)
        names = self.parameters()
        # By Keras's convention, several inputs arrive together in the first parameter.
        if names and kwargs and not set(kwargs) & set(names):
            args, kwargs = (kwargs,), {}
        elif len(args) > 1 and _takes_one(self._spec):
            args = (args,)
        layout, tensors = lay_out(name, self._spec, args, kwargs)
        if self._layout is None:
            is_first = bool(names) and next(iter(layout.arguments), None) == names[0]
            self._first = name
            self._layout = dataclasses.replace(layout, by_position=max(layout.by_position, is_first))
        elif not layout.matches(self._layout):
            raise InputError(f"{name} has {layout}, but {self._first} has {self._layout}. Give each the same inputs.")
        dtype = self.layers[0].dtype if self.layers else None
        return {slot.name: _as_float(as_array(tensors[slot.name]).copy(), dtype) for slot in self._layout.slots()}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        assert self._layout is not None
        args, kwargs = self._layout.fill(tensors)
        return args, kwargs | self._mode


def input_specs(signature: Signature) -> list[Any]:
    return [
        tf.TensorSpec(
            [size if isinstance(size, int) else None for size in spec.shape],
            tf.string if spec.dtype == "str" else spec.dtype,
            spec.name,
        )
        for spec in signature.inputs
    ]


def is_numeric(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex)


def is_plain(dtype: Any) -> bool:
    return is_numeric(dtype) or dtype == tf.string


def _takes_one(spec: inspect.Signature) -> bool:
    positional = [each for each in spec.parameters.values() if each.name != "mask" and each.kind < each.KEYWORD_ONLY]
    return len(positional) == 1 and positional[0].kind != positional[0].VAR_POSITIONAL


def _as_float(array: Array, dtype: str | None) -> Array:
    return array.astype(dtype, copy=False) if array.dtype.kind == "f" and str(dtype).startswith("float") else array
