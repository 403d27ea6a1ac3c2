"""A TensorFlow entry as a SavedModel with one signature, `serving_default`."""

import tensorflow as tf
from tensorflow.python.trackable.resource import CapturableResource

from modelport.backends.tensorflow.export.graph import trace
from modelport.backends.tensorflow.source.entry import TensorFlowEntry
from modelport.build.core.job import Built, Job


def run(job: Job, entry: TensorFlowEntry) -> Built:
    function = trace(entry, job.signature)
    # Only what the graph reads is saved: the model itself would bring its optimizer and every layer's own graphs.
    holder = tf.Module()
    holder.weights = list(function.variables)
    if sum(tensor.dtype == tf.resource for tensor in function.captured_inputs) > len(function.variables):
        parts = tf.train.TrackableView(entry.root).descendants()
        holder.tables = [part for part in parts if isinstance(part, CapturableResource | tf.saved_model.Asset)]
    tf.saved_model.save(holder, str(job.target), {"serving_default": function})
    return Built("SavedModel", kept_branches=("*",))
