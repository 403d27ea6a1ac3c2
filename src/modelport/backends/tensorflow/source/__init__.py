"""A TensorFlow or Keras model as the source."""
