"""Padding that is added only at sizes that the samples lack."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


def pad_to_multiple(x, multiple: int):
    rest = x.size(1) % multiple
    if rest == 0:
        return x
    return torch.cat((x, x.new_zeros(x.size(0), multiple - rest, x.size(2))), 1)


@fault(
    samples=noise((1, 3, 8, 12), (1, 3, 16, 8), (1, 3, 12, 20)),
    checks=noise((2, 3, 7, 8), (1, 3, 10, 13), (1, 3, 4, 4)),
)
class PatchGrid(nn.Module):
    """Height and width are each padded to the patch size."""

    def __init__(self):
        super().__init__()
        self.patch = nn.Conv2d(3, 4, 4, 4)

    def forward(self, x):
        h, w = x.shape[-2:]
        if w % 4 != 0:
            x = F.pad(x, (0, 4 - w % 4))
        if h % 4 != 0:
            x = F.pad(x, (0, 0, 0, 4 - h % 4))
        return self.patch(x)


@fault(samples=noise((1, 8, 8), (1, 20, 8), (1, 12, 8)), checks=noise((1, 1, 8), (2, 14, 8), (3, 27, 8), (1, 4, 8)))
class BlockAttention(nn.Module):
    """A helper pads a sequence to whole attention blocks."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def forward(self, x):
        blocks = pad_to_multiple(x, 4).reshape(x.size(0), -1, 4, 8)
        y = self.query(blocks).matmul(blocks.transpose(2, 3)).softmax(-1).matmul(blocks)
        return y.flatten(1, 2)[:, : x.size(1)]


@fault(samples=noise((1, 8, 8), (1, 20, 8), (1, 12, 8)), checks=noise((1, 1, 8), (2, 14, 8), (3, 27, 8), (1, 4, 8)))
class StackedFrames(nn.Module):
    """An odd last frame is repeated before frames are paired."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(16, 4)

    def forward(self, x):
        if x.size(1) % 2:
            x = torch.cat((x, x[:, -1:]), 1)
        return self.proj(torch.cat((x[:, 0::2], x[:, 1::2]), -1))


@fault(
    samples=noise((1, 3, 8, 12), (1, 3, 16, 8), (1, 3, 12, 20)),
    checks=noise((2, 3, 7, 8), (1, 3, 10, 13), (1, 3, 4, 4)),
)
class SkipConnection(nn.Module):
    """An upsampled map is padded when it misses its skip connection."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 4, 2, 2)
        self.up = nn.ConvTranspose2d(4, 3, 2, 2)

    def forward(self, x):
        y = self.up(self.down(x).relu())
        if y.shape != x.shape:
            y = F.pad(y, (0, x.size(3) - y.size(3), 0, x.size(2) - y.size(2)))
        return x + y


@fault(samples=noise((1, 64), (1, 160), (1, 96)), checks=noise((2, 21), (1, 203), (1, 32)))
class CodecFrames(nn.Module):
    """The padded length is computed with NumPy."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Conv1d(1, 4, 16, 16)

    def forward(self, x):
        target = int(np.ceil(x.shape[-1] / 16)) * 16
        if target > x.shape[-1]:
            x = F.pad(x, (0, target - x.shape[-1]))
        return self.encode(x.unsqueeze(1))
