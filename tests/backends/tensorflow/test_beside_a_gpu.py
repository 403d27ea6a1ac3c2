"""TensorFlow leaves a GPU's memory alone, and survives without TensorRT."""

import keras
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from modelport.backends.tensorflow.source.keras_file import open_keras
from modelport.backends.tensorflow.source.savedmodel import open_saved_model
from modelport.build.sources.source import Context
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.tensorflow import tf_trt


@pytest.mark.parametrize("opener", [open_keras, open_saved_model])
def test_a_file_is_loaded_on_the_cpu(opener, tmp_path, monkeypatch):
    model, devices = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]), []
    path = tmp_path / ("model.keras" if opener is open_keras else "saved")
    model.save(path) if opener is open_keras else model.export(path, verbose=False)
    owner, name = (keras.models, "load_model") if opener is open_keras else (tf.saved_model, "load")
    load = getattr(owner, name)

    def watched(*args, **kwargs):
        devices.append(context.context().device_name)
        return load(*args, **kwargs)

    monkeypatch.setattr(owner, name, watched)
    opener(path, Context())
    assert [each.rpartition("/")[2] for each in devices] == ["device:CPU:0"]


def test_a_build_for_tensorrt_without_its_libraries_is_refused_and_not_aborted(monkeypatch):
    from tensorflow.compiler.tf2tensorrt import _pywrap_py_utils

    monkeypatch.setattr(tf_trt, "require_gpu", lambda purpose: None)
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: {"is_tensorrt_build": True})
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["a GPU"])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda device, enable: None)
    monkeypatch.delattr(_pywrap_py_utils, "get_loaded_tensorrt_version")
    with pytest.raises(InputError, match="cannot load TensorRT's libraries"):
        tf_trt.gpu_library()
