"""Small Keras models, and ways to export them and compare the answers."""

import keras
import numpy as np

import modelport
from modelport.runtime.core.nesting import flatten_outputs


def export_here(model, samples, output, **options):
    """A parameter that cannot be pickled keeps the model in this process, which saves a worker importing TensorFlow."""
    return modelport.export(model, samples, output, **{"budget": 1, "params": {"here": lambda: None}, **options})


def trained(model):
    """Fresh biases are zero and fresh batch norms do nothing, which would hide mistakes in either."""
    random = np.random.default_rng(0)
    model.set_weights([each + 0.2 * random.random(each.shape, np.float32) for each in model.get_weights()])
    return model


def classifier(library=keras):
    layers = library.layers
    parts = [layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)]
    parts += [layers.GlobalAveragePooling2D(), layers.Dense(3)]
    return trained(library.Sequential([library.Input((8, 8, 3), name="image"), *parts]))


def images(*batches):
    random = np.random.default_rng(len(batches))
    return [random.random((batch, 8, 8, 3), np.float32) for batch in batches]


def assert_close(got, result):
    expected = {name: np.asarray(value) for name, value in flatten_outputs(result).items()}
    assert list(got) == list(expected)
    for name, wanted in expected.items():
        assert (got[name].shape, got[name].dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got[name], wanted, rtol=1e-3, atol=1e-4 * np.abs(wanted).max() + 1e-7)
