"""The routes from a TensorFlow or Keras model."""
