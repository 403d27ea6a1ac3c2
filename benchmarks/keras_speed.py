"""Keras models out of `optimize` against their SavedModel under tf.function; and one of over 2 GB, converted.

python benchmarks/keras_speed.py DATA [--models mobilenet-v2 text-lstm large]
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import modelport  # isort: skip - switches telemetry off
import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from rounds import best_ms

from modelport.runtime.system.cpu import default_threads, this_cpu

WIDTH, LAYERS, WORDS = 4096, 34, 20000


def mobilenet(data):
    """The weights are random. The batch norms are fitted to the images, or the activations would die out."""
    paths = sorted(path for path in (data / "images").iterdir() if path.suffix != ".csv")[:200]
    images = np.stack([Image.open(path).convert("RGB").resize((224, 224)) for path in paths]) / np.float32(127.5) - 1
    model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images[:32], training=True)
    return model, list(images[:, None])


def text_lstm(data):
    sentences = [row.split("\t")[0].split() for row in (data / "sst2/dev.tsv").read_text().splitlines()[1:301]]
    ids = {word: number for number, word in enumerate(dict.fromkeys(word for each in sentences for word in each), 1)}
    layers = keras.layers
    parts = [keras.Input((None,), dtype="int32"), layers.Embedding(WORDS, 128, mask_zero=True)]
    parts += [layers.Bidirectional(layers.LSTM(64, return_sequences=True)), layers.Bidirectional(layers.LSTM(64))]
    return keras.Sequential([*parts, layers.Dense(2)]), [np.int32([[ids[w] for w in each]]) for each in sentences]


def race(name, build, data, work, budget):
    keras.utils.set_random_seed(0)
    model, samples = build(data)
    model.save(work / "model.keras")
    model.export(work / "saved", verbose=False)
    report = modelport.optimize(work / "model.keras", samples[8:], work / "out", budget=budget)
    saved, ours, unseen = tf.saved_model.load(work / "saved"), modelport.load(work / "out"), samples[:8]
    served, tensors = tf.function(saved.serve, reduce_retracing=True), list(map(tf.constant, unseen))
    calls = {
        "saved": lambda: np.concatenate([served(each).numpy() for each in tensors]),
        "ours": lambda: np.concatenate([next(iter(ours(each).values())) for each in unseen]),
    }
    times, expected = best_ms(calls), calls["saved"]()
    snr = 20 * np.log10(np.linalg.norm(expected) / max(np.linalg.norm(calls["ours"]() - expected), 1e-12))
    print(
        f"{name}: SavedModel {times['saved'] / 8:.3g} ms, {report.chosen} {times['ours'] / 8:.3g} ms, "
        f"{times['saved'] / times['ours']:.2f}×, {snr:.1f} dB",
        flush=True,
    )


def get_model():
    """For convert-model."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(WIDTH, "tanh", bias_initializer="random_normal") for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input((WIDTH,), name="x"), *layers])
    return model, tf.function(functools.partial(model, training=False))


def convert_large(work):
    import onnxruntime

    command = [
        sys.executable,
        "-m",
        "modelport",
        "recipe",
        "convert-model",
        "--input-type",
        "tf-keras",
        "--large-model",
    ]
    command += ["--input-path", __file__, "--output-type", "onnx", "--output-path", work / "model.onnx"]
    started = time.monotonic()
    subprocess.run(command, check=True)
    seconds, size = time.monotonic() - started, sum(file.stat().st_size for file in work.iterdir())
    x = np.random.default_rng(1).standard_normal((3, WIDTH), np.float32)
    (got,) = onnxruntime.InferenceSession(work / "model.onnx").run(None, {"x": x})
    error = np.abs(got - get_model()[0](x).numpy()).max()
    print(f"large: {size / 1e9:.2f} GB of ONNX in {seconds:.0f} s; the largest difference from Keras is {error:.2g}")


if __name__ == "__main__":
    builders = {"mobilenet-v2": mobilenet, "text-lstm": text_lstm, "large": None}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv and images/")
    parser.add_argument("--models", nargs="+", choices=builders, default=list(builders))
    parser.add_argument("--budget", type=float, default=90)
    arguments = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(default_threads())
    print(f"{this_cpu()}, {default_threads()} threads")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            if builders[name]:
                race(name, builders[name], arguments.data, Path(scratch), arguments.budget)
            else:
                convert_large(Path(scratch))
