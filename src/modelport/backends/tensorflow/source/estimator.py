"""A TensorFlow Estimator as the source: its predictions, at its latest checkpoint."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from modelport.backends.tensorflow.kinds import is_estimator
from modelport.backends.tensorflow.source.savedmodel import load_saved_model, signature_entry
from modelport.build.sources.model_file import RECEIVER
from modelport.build.sources.source import Context, Source
from modelport.runtime.core.errors import InputError, first_line


def open_estimator(estimator: Any, name: str, context: Context) -> Source:
    receiver = context.from_file(RECEIVER) if is_estimator(estimator) else None
    if receiver is None:
        raise InputError(
            f"An Estimator does not state its inputs. Give a model file with get_model() and {RECEIVER}()."
        )
    if set(context.entries) - {"forward"}:
        raise InputError("An Estimator has one entry, its predictions. Drop --entry.")
    loaded, source = load_predictions(estimator, receiver), Source(name, {})
    source.entries["forward"] = signature_entry(loaded.signatures["serving_default"], loaded, source, borrowed=False)
    return source


def load_predictions(estimator: Any, receiver: Callable[[], Any]) -> Any:
    """A loaded SavedModel whose one signature gives the predictions, whatever else the Estimator would export."""
    if not callable(receiver):
        raise InputError("get_serving_input_receiver_fn() has to return a function, which makes the receiver.")
    if estimator.latest_checkpoint() is None:
        raise InputError(f"The Estimator has no checkpoint in {estimator.model_dir}. Check its model_dir, or train it.")

    def model_fn(features: Any, labels: Any, mode: str, config: Any) -> Any:
        spec = estimator.model_fn(features, labels, mode, config)
        return tf.estimator.EstimatorSpec(mode, spec.predictions, scaffold=spec.scaffold)

    folder = tempfile.mkdtemp(prefix="modelport-")
    try:
        predicting = tf.estimator.Estimator(model_fn, config=estimator.config)
        loaded = load_saved_model(Path(os.fsdecode(predicting.export_saved_model(folder, receiver))))
    except Exception as error:
        shutil.rmtree(folder)
        raise InputError(
            f"The Estimator cannot be exported: {first_line(error)}. Check its model_fn and its serving inputs."
        ) from error
    weakref.finalize(loaded, shutil.rmtree, folder, ignore_errors=True)  # Its assets are read from there.
    return loaded
