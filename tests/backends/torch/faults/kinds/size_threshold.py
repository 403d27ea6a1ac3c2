"""Branches on sizes that no sample reaches."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


def limit_side(image, limit: int):
    if max(image.shape[2], image.shape[3]) > limit:
        return F.avg_pool2d(image, 2, ceil_mode=True)
    return image


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 3, 8), (1, 129, 8), (1, 400, 8)))
class ContextLimit(nn.Module):
    """Only the latest 128 frames are kept."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 4)

    def forward(self, x):
        if x.size(1) > 128:
            x = x[:, -128:]
        return self.proj(x).mean(1)


@fault(samples=noise((1, 200), (1, 120), (1, 333)), checks=noise((2, 10), (1, 47), (1, 600)))
class ShortClip(nn.Module):
    """A clip shorter than any sample is padded."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 3, 8, 4)

    def forward(self, x):
        if x.shape[-1] < 48:
            x = F.pad(x, (0, 48 - x.shape[-1]))
        return self.conv(x.unsqueeze(1)).mean(-1)


@fault(
    samples=noise((1, 3, 16, 20), (1, 3, 24, 14), (1, 3, 11, 9)),
    checks=noise((2, 3, 5, 7), (1, 3, 97, 20), (1, 3, 30, 140)),
)
class LargeImage(nn.Module):
    """A helper halves large images."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3, padding=1)

    def forward(self, x):
        return self.conv(limit_side(x, 96)).relu().mean((2, 3))


@fault(samples=noise((2, 8), (5, 8), (3, 8)), checks=noise((1, 8), (32, 8), (70, 8)))
class BatchStatistics(nn.Module):
    """Large batches are centred on their own mean."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 4)
        self.mean = nn.Buffer(torch.randn(8))

    def forward(self, x):
        return self.proj(x - (x.mean(0) if x.size(0) >= 32 else self.mean))


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (1, 257, 8), (1, 600, 8)))
class StretchedPositions(nn.Module):
    """Past the trained length, positions are rescaled through NumPy."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 4)

    def forward(self, x):
        n = x.shape[1]
        rate = 0.05
        if n > 256:
            rate /= float(np.log2(n / 128))
        return self.proj(x + (torch.arange(n) * rate).sin()[:, None])
