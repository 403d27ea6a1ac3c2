"""Adaptive pooling to sizes that do not divide the input's."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


@fault(samples=noise((1, 4, 20), (1, 4, 35), (1, 4, 13)), checks=noise((2, 4, 3), (1, 4, 17), (1, 4, 101)))
class SegmentMax(nn.Module):
    """Adaptive max pooling over time to five segments."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=1)
        self.head = nn.Linear(20, 3)

    def forward(self, x):
        return self.head(F.adaptive_max_pool1d(self.conv(x), 5).flatten(1))


@fault(
    samples=noise((1, 2, 4, 6, 9), (1, 2, 6, 9, 12), (1, 2, 5, 8, 7)),
    checks=noise((2, 2, 3, 7, 5), (1, 2, 1, 4, 11), (1, 2, 9, 2, 2)),
)
class VideoGrid(nn.Module):
    """Adaptive average pooling of a clip in three dimensions."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(2, 3, 1)
        self.pool = nn.AdaptiveAvgPool3d((2, 3, 3))

    def forward(self, x):
        return self.pool(self.conv(x).tanh()).flatten(1)


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class PyramidPooling(nn.Module):
    """Pyramid levels in submodules pool to several bin counts."""

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Sequential(nn.AdaptiveAvgPool2d(n), nn.Conv2d(3, 2, 1)) for n in (1, 2, 3, 6))

    def forward(self, x):
        maps = [x]
        for level in self.levels:
            maps.append(F.interpolate(level(x), size=x.shape[2:], mode="bilinear", align_corners=False))
        return torch.cat(maps, 1)


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class TextLine(nn.Module):
    """Only the height is pooled, and the width is kept."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.pool = nn.AdaptiveAvgPool2d((4, None))

    def forward(self, x):
        return self.pool(self.conv(x)).flatten(1, 2).transpose(1, 2)


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class ConcatPoolByArea(nn.Module):
    """Uneven pooling, scaled by a size that went through Python."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(36, 3)

    def forward(self, x):
        pooled = torch.cat([pool(x, (2, 3)) for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d)], 1)
        return self.head(pooled.flatten(1)) / math.log(2 + int(x.shape[2] * x.shape[3]))
