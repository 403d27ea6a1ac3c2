"""Values that leave torch and come back as constants."""

import math

import numpy as np
import torch
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise, tokens


def emphasise(audio):
    a = audio.detach().cpu().numpy()
    return torch.as_tensor(np.concatenate((a[:, :1], a[:, 1:] - 0.97 * a[:, :-1]), axis=1))


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class ItemRange(nn.Module):
    """The value range is read with item()."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, x):
        low, high = x.min().item(), x.max().item()
        return self.conv((x - low) / (high - low + 1e-3))


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class NumpyStandardise(nn.Module):
    """Features are standardised over time in NumPy."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 4)

    def forward(self, x):
        a = x.detach().cpu().numpy()
        return self.proj(torch.from_numpy((a - a.mean(1, keepdims=True)) / np.sqrt(a.var(1, keepdims=True) + 0.1)))


@fault(samples=noise((1, 256), (1, 160), (1, 371)), checks=noise((2, 77), (1, 1001), (3, 128)))
class PreEmphasis(nn.Module):
    """A helper filters audio in NumPy."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 3, 8, 4)

    def forward(self, x):
        return self.conv(emphasise(x).unsqueeze(1))


@fault(samples=tokens((7,), (12, 9), (5,)), checks=tokens((1,), (26, 3, 14), (6, 6)))
class ListedCounts(nn.Module):
    """Token counts pass through a Python list."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 4, padding_idx=0)

    def forward(self, ids):
        counts = (ids > 0).sum(1).tolist()
        return self.embed(ids).sum(1) / torch.tensor(counts).clamp(min=1).unsqueeze(1)


@fault(
    samples=noise((1, 256), (1, 160), (1, 371), scale=0.1),
    checks=noise((2, 77), (1, 1001), (3, 128), scale=(0.01, 3, 200)),
)
class LoudnessGain(nn.Module):
    """A level read by float() goes through math and a branch."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 3, 8, 4)

    def forward(self, x):
        decibels = 10 * math.log10(float(x.square().mean()) + 1e-6)
        if decibels > -6:
            x = x * 10 ** ((-6 - decibels) / 20)
        return self.conv(x[:, None]) + decibels / 60


@fault(samples=noise((2, 8), (1, 8), (3, 8)), checks=noise((1, 8), (7, 8), (60, 8), scale=2))
class NumpyRanking(nn.Module):
    """Rows are ordered by a NumPy argsort."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 3)

    def forward(self, x):
        order = np.argsort(-x[:, 0].detach().cpu().numpy())
        return self.proj(x[torch.from_numpy(order)])
