"""Streaming state: a recurrent state of fixed size, and a cache that starts empty and grows.

modelport optimize examples/streaming_denoiser.py -o out/denoiser --budget 60
python examples/streaming_denoiser.py out/denoiser
"""

import sys

import numpy as np

import modelport

RATE, HOP, CONTEXT = 16000, 160, 50


def get_model():
    import torch
    from torch import nn

    class Denoiser(nn.Module):
        def __init__(self, width=128):
            super().__init__()
            self.cell = nn.GRUCell(HOP, width)
            self.gain = nn.Linear(2 * width, HOP)

        def forward(self, audio, hidden=None, memory=None):
            hidden = self.cell(audio, hidden)
            memory = hidden[:, None] if memory is None else torch.cat([memory, hidden[:, None]], 1)
            recalled = ((hidden[:, None] @ memory.transpose(1, 2)).softmax(-1) @ memory)[:, 0]
            clean = audio * self.gain(torch.cat([hidden, recalled], 1)).sigmoid()
            return {"clean": clean, "new_hidden": hidden, "new_memory": memory[:, -CONTEXT:]}

    return modelport.Model(
        {"step": Denoiser().eval()},
        constants={"sample_rate": RATE},
        state={"step": {"new_hidden": "hidden", "new_memory": "memory"}},
    )


def get_samples(chunks: int = 200):
    """The chunks of one stream, in order. modelport carries the state from each to the next."""
    time = np.arange(chunks * HOP) / RATE
    audio = 0.3 * np.sin(2 * np.pi * 220 * time * (1 + time)) + np.random.default_rng(0).normal(0, 0.05, time.size)
    return [{"audio": chunk} for chunk in audio.astype(np.float32).reshape(-1, 1, HOP)]


if __name__ == "__main__":
    stream = modelport.load(sys.argv[1]).stream("step")
    clean = np.concatenate([stream(**chunk)["clean"] for chunk in get_samples()], 1)
    print(f"{clean.shape[1] / RATE:.1f} s of audio; the memory holds {stream.state['memory'].shape[1]} frames")
