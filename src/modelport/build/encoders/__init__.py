"""Turn samples of audio, images and text into a model's inputs."""
