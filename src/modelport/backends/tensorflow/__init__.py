"""TensorFlow and Keras models, SavedModels and TensorFlow Lite."""
