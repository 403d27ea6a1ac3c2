import numpy as np
import pytest

from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.engines.openvino.runner import open_artifact
from modelport.runtime.engines.runner import Settings
from tests.backends.onnx.graphs import Graph


def test_a_call_that_fails_does_not_spoil_the_next(tmp_path):
    text = "(float[b,3,8,8] x) => (float[b,3,4,4] y) { r = Relu(x) y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) }"
    signature = Signature((TensorSpec("x", "float32", ("b", 3, 8, 8)),), (), {"b": Axis()})
    run = open_artifact(Graph.parse(tmp_path, text).path, signature, Settings(2))
    good, empty = ({"x": np.ones((rows, 3, 8, 8), np.float32)} for rows in (1, 0))
    (before,) = run(good)
    with pytest.raises(RuntimeError):
        run(empty)
    np.testing.assert_array_equal(*run(good), before)
