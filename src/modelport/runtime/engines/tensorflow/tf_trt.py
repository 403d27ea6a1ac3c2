"""SavedModels whose subgraphs TF-TRT has replaced with TensorRT engines."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import tensorflow as tf

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import Runner, Settings
from modelport.runtime.engines.tensorflow.call import to_array
from modelport.runtime.system.gpu import require_gpu

ON_GPU = "/GPU:0"
_FIX = "Create an environment with `modelport env tf-trt`, and give its interpreter to --python."


def gpu_library() -> str:
    """The converter imports in every build of TensorFlow, so that shows nothing."""
    require_gpu("TF-TRT")
    if not tf.sysconfig.get_build_info().get("is_tensorrt_build"):
        raise InputError(f"TensorFlow {tf.__version__} was built without TensorRT. {_FIX}")
    devices = tf.config.list_physical_devices("GPU")
    if not devices:
        raise InputError(f"TensorFlow {tf.__version__} cannot load its CUDA libraries, and sees no GPU. {_FIX}")
    with contextlib.suppress(RuntimeError):  # It can be set only before the first use.
        for device in devices:  # Left alone, one process takes all of the GPU's memory.
            tf.config.experimental.set_memory_growth(device, True)
    from tensorflow.compiler.tf2tensorrt import _pywrap_py_utils

    if not _pywrap_py_utils.is_tensorrt_enabled():  # Asking for the version would then abort the process.
        raise InputError(f"TensorFlow {tf.__version__} cannot load TensorRT's libraries. {_FIX}")
    version = ".".join(map(str, _pywrap_py_utils.get_loaded_tensorrt_version()))
    return f"TensorFlow {tf.__version__} with TensorRT {version}"


def allow_tf32(precision: str) -> None:
    """One switch for the whole process, on by default, which both TensorFlow's kernels and new engines follow."""
    tf.config.experimental.enable_tensor_float_32_execution(precision != "fp32")


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    gpu_library()
    precision, names = settings.options.get("precision", "fp32"), signature.output_names
    with tf.device(ON_GPU):
        loaded = tf.saved_model.load(str(path))

    def run(inputs: Tensors) -> Sequence[Array]:
        allow_tf32(precision)
        with tf.device(ON_GPU):
            outputs = loaded.signatures["serving_default"](**{key: tf.constant(a) for key, a in inputs.items()})
        return [to_array(outputs[name]) for name in names]

    return run


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    raise InputError("A TensorRT engine keeps no intermediate tensors. Look inside the tf-savedmodel artifact instead.")
