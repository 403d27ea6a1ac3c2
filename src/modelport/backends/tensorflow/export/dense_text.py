"""Keras's TextVectorization without the ragged tensors that it passes between its steps, which ONNX has no form of."""

import functools
import re
import string
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_PUNCTUATION = f"[{re.escape(string.punctuation)}]"


def dense_calls(layers: Sequence[Any]) -> list[tuple[Any, str, Any]]:
    """For `layers.changed`."""
    found = [layer for layer in layers if type(layer).__name__ == "TextVectorization"]
    supported = [layer for layer in found if layer._split in ("whitespace", None)]
    return [(layer, "call", functools.partial(_vectorised, layer)) for layer in supported]


def _vectorised(layer: Any, inputs: Any) -> Any:
    texts, style = tf.convert_to_tensor(inputs), layer._standardize
    if callable(style):
        texts = style(texts)
    if style in ("lower", "lower_and_strip_punctuation"):
        texts = tf.strings.lower(texts)
    if style in ("strip_punctuation", "lower_and_strip_punctuation"):
        texts = tf.strings.regex_replace(texts, _PUNCTUATION, "")
    words = _words(tf.reshape(texts, [-1])) if layer._split else texts
    if layer._ngrams:
        words = tf.concat([_runs(words, length) for length in layer._ngrams], 1)
    lookup = layer._lookup_layer
    ids = lookup._lookup_dense(words)
    if layer._output_mode != "int":
        return _counted(lookup, ids, words, layer._output_mode)
    if layer._ngrams:  # The padding now lies between the runs of each length.
        ids = tf.gather(ids, tf.argsort(tf.cast(ids == 0, tf.float32), stable=True), batch_dims=1)
    if (length := layer._output_sequence_length) is None:
        return ids[:, : tf.reduce_max(tf.reduce_sum(tf.cast(ids != 0, tf.int32), 1))] if layer._ngrams else ids
    return tf.ensure_shape(tf.pad(ids, [[0, 0], [0, length]])[:, :length], [None, length])


def _words(texts: Any) -> Any:
    places, words, shape = tf.raw_ops.StringSplitV2(input=texts, sep="")
    dense = tf.raw_ops.SparseToDense(sparse_indices=places, output_shape=shape, sparse_values=words, default_value="")
    return tf.ensure_shape(dense, [None, None])


def _runs(words: Any, length: int) -> Any:
    """Each `length` words in a row, as one text. A run that reaches into the padding is padding."""
    count = tf.maximum(tf.shape(words)[1] - length + 1, 0)
    parts = [words[:, start : start + count] for start in range(length)]
    joined = functools.reduce(lambda left, right: left + " " + right, parts)
    return tf.where(parts[-1] == "", "", joined)


def _counted(lookup: Any, ids: Any, words: Any, mode: str) -> Any:
    size = lookup.max_tokens if lookup.pad_to_max_tokens else lookup._frozen_vocab_size
    is_hit = (tf.expand_dims(ids, -1) == tf.range(size, dtype=ids.dtype)) & tf.expand_dims(words != "", -1)
    counts = tf.reduce_sum(tf.cast(is_hit, tf.float32), 1)
    if mode == "tf_idf":
        return counts * lookup.idf_weights_const
    counts = tf.minimum(counts, 1) if mode == "multi_hot" else counts
    return tf.cast(counts, lookup._value_dtype)
