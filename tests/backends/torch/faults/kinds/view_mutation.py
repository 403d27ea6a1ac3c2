"""Tensors changed in place through their views."""

from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


def clip_boxes(boxes, limit: float):
    boxes[..., 0::2].clamp_(-limit, limit)
    boxes[..., 1::2].clamp_(-limit / 2, limit / 2)


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class ChunkedGate(nn.Module):
    """One slice is squashed through narrow."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 6)

    def forward(self, x):
        y = self.proj(x)
        y.narrow(-1, 2, 3).sigmoid_()
        return y


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class FlatPixels(nn.Module):
    """A feature map is centred through its flattened view."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, x):
        y = self.conv(x).contiguous()
        flat = y.view(y.size(0), 2, -1)
        flat -= flat.mean(2, keepdim=True)
        return y


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class NoSelfLoops(nn.Module):
    """The diagonal of an affinity matrix is zeroed through a view."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x):
        affinity = self.proj(x).matmul(x.transpose(1, 2)).sigmoid()
        affinity.diagonal(dim1=1, dim2=2).zero_()
        return affinity.matmul(x)


@fault(samples=noise((3, 8), (6, 8), (2, 8), scale=0.4), checks=noise((1, 8), (10, 8), (4, 8), scale=(30, 60, 0.1)))
class ClippedBoxes(nn.Module):
    """A helper clips its argument through strided slices."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        boxes = self.head(x)
        clip_boxes(boxes, 6.0)
        return boxes


@fault(samples=noise((3, 8), (6, 8), (2, 8), scale=0.4), checks=noise((1, 8), (10, 8), (4, 8), scale=(30, 60, 0.1)))
class TransposedOverflow(nn.Module):
    """A branch on values changes a tensor through its transpose."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 4)

    def forward(self, x):
        y = self.proj(x)
        channels = y.transpose(0, 1)
        if channels.abs().max() > 5:
            channels[:2].mul_(0.1)
        return y
