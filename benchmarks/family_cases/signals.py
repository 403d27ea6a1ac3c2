"""Real recordings and images, cut to the sizes that a network takes, and random weights that behave as trained ones."""

import functools

import numpy as np
import soundfile
import torch
from PIL import Image


@functools.cache
def speech(data):
    """All the clips as one recording."""
    clips = [soundfile.read(path, dtype="float32")[0] for path in sorted((data / "speech").glob("*.wav"))]
    return torch.from_numpy(np.concatenate(clips))


@functools.cache
def log_spectrum(data, bins):
    """[frames, bins], with a frame for each 10 ms."""
    power = torch.stft(speech(data), 1024, 160, 400, torch.hann_window(400), return_complex=True).abs() ** 2
    logs = torch.nn.functional.adaptive_avg_pool1d(power.T[None], bins)[0].add(1e-6).log()
    return (logs - logs.mean()) / logs.std()


def excerpts(whole, lengths):
    """Spread evenly over the first axis of `whole`."""
    starts = np.linspace(0, len(whole) - max(lengths), len(lengths)).astype(int)
    return [whole[start : start + length] for start, length in zip(starts, lengths, strict=True)]


def images(data, sizes):
    paths = sorted((data / "images").iterdir())
    paths = [path for path in paths if path.suffix != ".csv"]
    found = []
    for path, (height, width) in zip(paths, sizes, strict=False):
        pixels = np.asarray(Image.open(path).convert("RGB").resize((width, height)), np.float32)
        found.append(torch.from_numpy((pixels / 255 - 0.45) / 0.225).permute(2, 0, 1)[None])
    return found


def as_if_trained(model, calls):
    """Batch norms learn the samples' statistics, so that the signal neither fades nor grows with depth."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = None
            layer.weight.data.uniform_(0.5, 1.0)
            layer.bias.data.normal_(0.2, 0.3)
            layer.train()
    with torch.no_grad():
        for call in calls:
            model(*call)
    return model.eval()
