"""Paddle inference models, in Paddle Inference on the CPU. An entry is a folder with a program and its weights."""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.paddle.files import PaddleFiles, find_paddle_files, require_paddle
from modelport.runtime.engines.runner import AfterFork, Runner, Settings
from modelport.runtime.system.forks import spared_in_forks

# A convolution that is fused with a residual addition gives wrong sums in int8.
_WRONG_IN_INT8 = "conv_elementwise_add_onednn_fuse_pass"
# With its integer pooling and linear kernels too, a trained ResNet-18 loses 9 dB.
_IN_INT8 = {"conv2d", "depthwise_conv2d", "fused_conv2d"}
_CACHED_SHAPES = 16
_REFUSALS = (ValueError, RuntimeError, NotImplementedError)

Mode = Literal["literal", "plain", "onednn", "int8"]


class Predictor:
    """`literal` runs the program operator by operator, as it is written. One call at a time."""

    def __init__(self, files: PaddleFiles, threads: int, mode: Mode) -> None:
        require_paddle("A Paddle inference model")
        from paddle import inference

        config = inference.Config(str(files.program), str(files.params or ""))
        config.disable_glog_info()
        config.disable_gpu()
        config.set_cpu_math_library_num_threads(threads)
        config.switch_ir_optim(mode != "literal")
        if mode in ("literal", "plain"):
            config.disable_onednn()
        else:
            config.enable_onednn()
            config.set_onednn_cache_capacity(_CACHED_SHAPES)
        if mode == "int8":
            config.enable_onednn_int8(_IN_INT8)
            config.delete_pass(_WRONG_IN_INT8)
        self.native: Any = inference.create_predictor(config)
        spared_in_forks(self)
        self._inputs, self._outputs = self.native.get_input_names(), self.native.get_output_names()

    def __call__(self, inputs: Tensors) -> Sequence[Array]:
        for name in self._inputs:
            self.native.get_input_handle(name).copy_from_cpu(np.asarray(inputs[name], order="C"))
        self.native.run()
        return [np.asarray(self.native.get_output_handle(name).copy_to_cpu()) for name in self._outputs]


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    files = find_paddle_files(path)
    if files is None:
        raise InputError(f"{path} holds no Paddle program. Build the bundle again.")
    return open_files(files, max(1, settings.threads // settings.streams), bool(settings.options.get("int8")))


def open_files(files: PaddleFiles, threads: int, int8: bool = False) -> Runner:
    """oneDNN is several times quicker than Paddle's plain kernels, but refuses some programs, and some shapes.

    The two round differently, so a refusal decides only for its own shapes: no answer may hang on earlier calls.
    """
    local = threading.local()

    def predictors() -> Any:
        if not hasattr(local, "plain"):
            local.plain = functools.cache(lambda: Predictor(files, threads, "plain"))
            local.refused = collections.deque(maxlen=_CACHED_SHAPES)
            try:
                local.fast = Predictor(files, threads, "int8" if int8 else "onednn")
            except _REFUSALS:
                local.fast = local.plain()
        return local

    def run(inputs: Tensors) -> Sequence[Array]:
        own, shapes = predictors(), {name: array.shape for name, array in inputs.items()}
        if shapes not in own.refused:
            with contextlib.suppress(*_REFUSALS):
                return list(own.fast(inputs))
        outputs = list(own.plain()(inputs))  # If the input is at fault, this raises too, and oneDNN stays.
        if shapes not in own.refused:
            own.refused.append(shapes)
        return outputs

    predictors()
    return run


def after_fork(settings: Settings) -> AfterFork:
    return "works"


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    """A predictor shows only its outputs."""
    return open_artifact(path, signature, Settings(threads=1))(inputs)
