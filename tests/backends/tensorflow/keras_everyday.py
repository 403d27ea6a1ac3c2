"""Keras models with preprocessing layers: a builder, samples, and inputs that only come later."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

WORDS = ["good", "bad", "film", "not", "café", "isnt"]
TEXTS = [["Good film"], ["not bad", "bad, bad film"]]
LATER_TEXTS = [["", "Isn't GOOD!", "café\tCAFÉ  film\n"], ["a<br />film " * 9]]


def _headed(inputs, features):
    return keras.Model(inputs, layers.Dense(2)(layers.Flatten()(features)))


def _calls(batches, dtype):
    return [{"x": np.array(batch, dtype)[:, None]} for batch in batches]


def city_lookup():
    x = keras.Input((1,), dtype="string", name="x")
    hot = layers.StringLookup(vocabulary=["Oslo", "Lima", "Köln"], output_mode="one_hot")(x)
    return _headed(x, hot), _calls([["Oslo"], ["Lima", "Oslo"]], object), _calls([["Köln", "", "oslo"]], object)


def basket_of_ids():
    x = keras.Input((None,), dtype="int64", name="x")
    hot = layers.IntegerLookup(vocabulary=[5, 80, 13, 10**10], output_mode="multi_hot", num_oov_indices=2)(x)
    calls = [{"x": np.array(each)} for each in ([[5, 80]], [[13, 5, 5], [80, 1, 2]], [[10**10, -3, 7, 13]])]
    return _headed(x, hot), calls[:2], calls[2:]


def _encoded_categories(layer, length):
    """The samples have one row each, where a squeeze would drop the batch axis."""
    x = keras.Input((length,), dtype="int64", name="x")
    random, sizes = np.random.default_rng(0), [(1, length or 3), (1, length or 2), (3, length or 1), (1, length or 1)]
    calls = [{"x": random.integers(0, 6, size)} for size in sizes]
    return _headed(x, layer(x)), calls[:2], calls[1:]


def tags():
    return _encoded_categories(layers.CategoryEncoding(6, output_mode="multi_hot"), None)


def one_tag():
    return _encoded_categories(layers.CategoryEncoding(6, output_mode="multi_hot"), 1)


def tag_counts():
    return _encoded_categories(layers.CategoryEncoding(6, output_mode="count"), 4)


def one_known_id():
    return _encoded_categories(layers.IntegerLookup(vocabulary=[1, 3, 4], output_mode="multi_hot"), 1)


def known_id_counts():
    return _encoded_categories(layers.IntegerLookup(vocabulary=[1, 3, 4], output_mode="count"), None)


def ids_of_ids():
    steps = [
        layers.IntegerLookup(vocabulary=[5, 3, 4]),
        layers.IntegerLookup(vocabulary=[1, 2], output_mode="multi_hot"),
    ]
    return _encoded_categories(lambda x: steps[1](steps[0](x)), 2)


def age_bands():
    x = keras.Input((1,), name="x")
    hot = layers.Discretization([18.0, 35.0, 65.0], output_mode="one_hot")(x)
    scaled = layers.Normalization(mean=40.0, variance=200.0)(x)
    model = _headed(x, layers.Concatenate()([layers.Flatten()(hot), scaled]))
    return model, _calls([[20], [40, 70]], "f4"), _calls([[18, 35, 65, 2, 64.99]], "f4")


def bag_of_words():
    x = keras.Input((1,), dtype="string", name="x")
    counts = layers.TextVectorization(vocabulary=WORDS, output_mode="count")(x)
    return _headed(x, counts), _calls(TEXTS, object), _calls(LATER_TEXTS, object)


def pairs_of_words():
    x = keras.Input((1,), dtype="string", name="x")
    vocabulary = [*WORDS, "not bad", "good film"]
    weights = np.linspace(1, 2, len(vocabulary))
    scores = layers.TextVectorization(vocabulary=vocabulary, idf_weights=weights, output_mode="tf_idf", ngrams=2)(x)
    return _headed(x, scores), _calls(TEXTS, object), _calls(LATER_TEXTS, object)


def reviews_with_markup():
    def standardise(text):
        return tf.strings.regex_replace(tf.strings.regex_replace(tf.strings.lower(text), "<br />", " "), "[,!']", "")

    x = keras.Input((1,), dtype="string", name="x")
    ids = layers.TextVectorization(vocabulary=WORDS, standardize=standardise, output_sequence_length=8)(x)
    return _headed(x, layers.Embedding(8, 3)(ids)), _calls(TEXTS, object), _calls(LATER_TEXTS, object)


_OF_NUMBERS = basket_of_ids, tags, one_tag, tag_counts, one_known_id, known_id_counts, ids_of_ids, age_bands
MODELS = {
    each.__name__: each for each in (*_OF_NUMBERS, city_lookup, bag_of_words, pairs_of_words, reviews_with_markup)
}
