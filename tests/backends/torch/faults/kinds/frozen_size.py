"""Sizes that pass through Python numbers."""

import math

import numpy as np
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


def centre(x):
    return x - x.sum(0, keepdim=True) / (len(x) + 1)


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class LogLengthScale(nn.Module):
    """Attention is scaled by the logarithm of the length."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def forward(self, x):
        return (self.query(x).matmul(x.transpose(1, 2)) * math.log(x.size(1) + 1) / 8).softmax(-1).matmul(x)


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class AreaEnergy(nn.Module):
    """A sum is divided by the area as a Python float."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        return self.conv(x).square().sum((2, 3)) / float(x.size(2) * x.size(3))


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class LeadingPart(nn.Module):
    """A slice ends at a rounded fraction of the length."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 4)

    def forward(self, x):
        return self.proj(x[:, : math.ceil(x.shape[1] * 0.6)]).mean(1)


@fault(samples=noise((2, 8), (1, 8), (3, 8)), checks=noise((1, 8), (7, 8), (60, 8), scale=2))
class ShrunkMean(nn.Module):
    """A helper takes len() of the node axis."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 4)

    def forward(self, x):
        return centre(self.proj(x))


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class NumpyFanIn(nn.Module):
    """A size goes through NumPy, which TorchScript cannot compile."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        return self.conv(x).sum((2, 3)) / float(np.sqrt(np.prod(x.shape[2:])))
