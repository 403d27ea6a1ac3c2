"""Scatters whose indices repeat only after the samples."""

import torch
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, indexed


def segment_mean(values, index, size: int):
    total = values.new_zeros(size, values.size(1)).index_add(0, index, values)
    count = values.new_zeros(size).index_add(0, index, torch.ones_like(values[:, 0]))
    return total / count.clamp(min=1).unsqueeze(1)


@fault(samples=indexed(4, 9, 6), checks=indexed(1, 11, 50, repeats=True))
class AccumulatingPut(nn.Module):
    """index_put_ accumulates into repeated rows."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 3)

    def forward(self, x, index):
        return x.new_zeros(12, 3).index_put_((index,), self.proj(x), accumulate=True)


@fault(samples=indexed(4, 9, 6), checks=indexed(1, 11, 50, repeats=True))
class PillarMax(nn.Module):
    """Points are reduced to the maximum of their pillar."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 3)

    def forward(self, x, index):
        return x.new_zeros(12, 3).scatter_reduce(
            0, index[:, None].expand(-1, 3), self.proj(x), "amax", include_self=False
        )


@fault(samples=indexed(4, 9, 6), checks=indexed(1, 11, 50, repeats=True))
class HeadsAlongAxisOne(nn.Module):
    """A rank-three sum along the second axis."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 6)

    def forward(self, x, index):
        return x.new_zeros(2, 12, 3).index_add(1, index, self.proj(x).view(-1, 2, 3).transpose(0, 1))


@fault(samples=indexed(4, 9, 6), checks=indexed(1, 11, 50, repeats=True))
class GraphMean(nn.Module):
    """A helper averages the nodes of each graph."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 3)

    def forward(self, x, index):
        return segment_mean(self.proj(x).tanh(), index, 12)


@fault(samples=indexed(4, 9, 6), checks=indexed(1, 11, 50, repeats=True))
class CountedSegments(nn.Module):
    """The number of segments is read from the indices into Python."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 3)

    def forward(self, x, index):
        totals = x.new_zeros(int(index.max()) + 1, 3)
        totals.index_add_(0, index, self.proj(x))
        return x[:, :3] + totals[index]
