import numpy as np
import onnx
import openvino
from openvino import opset13 as ops
from tiny_onnx import convolutional

from modelport.backends.openvino import runtime
from modelport.backends.openvino.kernel_cache import kernels_to_keep
from modelport.core.runtime import Settings
from modelport.core.signature import Signature, TensorSpec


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
