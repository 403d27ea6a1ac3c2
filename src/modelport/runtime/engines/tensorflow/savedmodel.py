"""SavedModels, in TensorFlow on the CPU. An entry is the signature `serving_default` of a folder of its own."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import tensorflow as tf

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import AfterFork, Runner, Settings
from modelport.runtime.engines.tensorflow.call import ON_CPU, to_array


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    with contextlib.suppress(RuntimeError):  # TensorFlow has one pool for the whole process, fixed at its first use.
        tf.config.threading.set_intra_op_parallelism_threads(settings.threads)
    with tf.device(ON_CPU):
        loaded = tf.saved_model.load(str(path))
    names = signature.output_names

    def run(inputs: Tensors) -> Sequence[Array]:
        with tf.device(ON_CPU):
            outputs = loaded.signatures["serving_default"](**{key: tf.constant(a) for key, a in inputs.items()})
        return [to_array(outputs[name]) for name in names]

    return run


def after_fork(settings: Settings) -> AfterFork:
    """TensorFlow's thread pools belong to the whole process, and cannot be started again."""
    return "needs a new process"


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    loaded = tf.saved_model.load(str(path))
    function = loaded.signatures["serving_default"]
    flat = tf.function(lambda: function(**{key: tf.constant(array) for key, array in inputs.items()}), autograph=False)
    frozen = convert_variables_to_constants_v2(flat.get_concrete_function(), lower_control_flow=False)
    operations = [each for each in frozen.graph.get_operations() if each.type != "Const"]
    tensors = [tensor for each in operations for tensor in each.outputs if tensor.dtype.is_floating]
    return [to_array(tensor) for tensor in frozen.prune([], tensors)()]
