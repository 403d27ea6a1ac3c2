import numpy as np
import onnx
import openvino
from openvino import opset13 as ops

from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.engines.openvino import runner as runtime
from modelport.runtime.engines.openvino.kernel_cache import kernels_to_keep
from modelport.runtime.engines.runner import Settings
from tests.tiny_onnx import convolutional


def test_a_small_model_is_compiled_with_a_small_cache(tmp_path, monkeypatch):
    asked, compile_model = {}, runtime.compile_model
    monkeypatch.setattr(
        runtime, "compile_model", lambda *args, **more: asked.update(more) or compile_model(*args, **more)
    )
    onnx.save(convolutional(), tmp_path / "model.onnx")
    signature = Signature((TensorSpec("x", "float32", ("batch", 16, "size", "size")),), (), {})
    runtime.open_artifact(tmp_path / "model.onnx", signature, Settings(threads=1))
    assert int(asked["CPU_RUNTIME_CACHE_CAPACITY"]) < 500


def test_attention_gets_more_room_and_repeated_layers_get_none():
    def stack(depth):
        tokens = x = ops.parameter([-1, -1, 8], np.float32)
        for _ in range(depth):
            tokens = ops.scaled_dot_product_attention(tokens, tokens, tokens)
        return openvino.Model([tokens], [x])

    assert 500 < kernels_to_keep(stack(1)) == kernels_to_keep(stack(12)) < 5000
