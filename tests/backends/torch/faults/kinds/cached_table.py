"""Tables that are built on first use and kept between calls."""

import math

import numpy as np
import torch
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = 0
        self.angles = None
        self.register_buffer("rates", 100 ** -(torch.arange(4) / 4))

    def forward(self, x):
        if x.size(1) > self.seen:
            self.seen = x.size(1)
            self.angles = torch.outer(torch.arange(self.seen).float(), self.rates)
        angles = self.angles[: x.size(1)]
        a, b = x.chunk(2, -1)
        return torch.cat((a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()), -1)


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class RotaryCache(nn.Module):
    """A submodule grows its rotary angles on demand."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)
        self.rotary = Rotary()

    def forward(self, x):
        return self.rotary(self.proj(x))


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class CausalMask(nn.Module):
    """A mask buffer is replaced when it is too small."""

    def __init__(self):
        super().__init__()
        self.key = nn.Linear(8, 8)
        self.register_buffer("future", torch.ones(32, 32).triu(1).bool(), persistent=False)

    def forward(self, x):
        n = x.size(1)
        if n > self.future.size(0):
            self.future = torch.ones(n, n).triu(1).bool()
        return (x.matmul(self.key(x).transpose(1, 2))).masked_fill(self.future[:n, :n], -1e4).softmax(-1).matmul(x)


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class DetectorGrid(nn.Module):
    """A grid of cell offsets is rebuilt when the map's shape changes."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)
        self.grid = torch.zeros(2, 0, 0)

    def forward(self, x):
        h, w = x.shape[2:]
        if self.grid.shape[1:] != x.shape[2:]:
            self.grid = torch.stack(torch.meshgrid(torch.arange(h), torch.arange(w), indexing="ij")).float()
        return self.conv(x).sigmoid() + self.grid


@fault(samples=noise((1, 256), (1, 160), (1, 371)), checks=noise((2, 77), (1, 1001), (3, 128)))
class WindowsByLength(nn.Module):
    """A dict keeps one window for each length."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 3, 9, 4)
        self.windows = {}

    def forward(self, x):
        n = x.shape[-1]
        if n not in self.windows:
            self.windows[n] = torch.sin(torch.linspace(0, math.pi, n))
        return self.conv((x * self.windows[n]).unsqueeze(1))


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class NumpyPositions(nn.Module):
    """A cached table that NumPy computes."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 4)
        self.positions = None

    def forward(self, x):
        if self.positions is None or len(self.positions) < x.size(1):
            self.positions = torch.from_numpy(np.cos(np.outer(np.arange(x.size(1)), 0.5 ** np.arange(8)))).float()
        return self.proj(x + self.positions[: x.size(1)])
