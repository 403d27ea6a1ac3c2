"""A model in parts. Their inputs are captured from runs of the whole, and they are verified alone and chained.

modelport export examples/two_parts.py --entry encoder --entry decoder --to onnx -o out/parts
python examples/two_parts.py out/parts
"""

import sys

import numpy as np

import modelport


def get_model():
    from torch import nn

    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Conv1d(40, 64, 3, padding=1), nn.GELU(), nn.Conv1d(64, 16, 1))
            self.decoder = nn.Sequential(nn.Conv1d(16, 64, 3, padding=1), nn.GELU(), nn.Conv1d(64, 40, 1))

        def forward(self, features):
            return self.decoder(self.encoder(features).tanh())

    return Autoencoder().eval()


def get_samples():
    """Inputs of the whole model."""
    random = np.random.default_rng(0)
    return [random.standard_normal((1, 40, frames), np.float32) for frames in (50, 80, 120)]


if __name__ == "__main__":
    model = modelport.load(sys.argv[1])
    code = np.tanh(model.entry("encoder")(get_samples()[0])["output_0"])
    print(code.shape, model.entry("decoder")(code)["output_0"].shape)
