import keras
import numpy as np
import pytest
import tensorflow as tf

import modelport
from tests.backends.tensorflow.keras_everyday import MODELS
from tests.driving import export


@pytest.mark.parametrize("name", MODELS)
def test_preprocessing_layers_go_into_the_graph(name, tmp_path):
    keras.utils.set_random_seed(0)
    model, samples, later = MODELS[name]()
    export(model, samples, tmp_path / "out")
    loaded = modelport.load(tmp_path / "out")
    for inputs in later:
        np.testing.assert_allclose(loaded(**inputs)["output_0"], model(tf.constant(inputs["x"])), atol=1e-5)
