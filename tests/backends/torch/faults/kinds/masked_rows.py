"""Rows in which every position is masked."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, masked


def attend(q, k, allowed):
    return torch.nan_to_num(q.matmul(k.transpose(-1, -2)).masked_fill(~allowed, float("-inf")).softmax(-1)).matmul(k)


@fault(samples=masked((5,), (10,), (7, 7)), checks=masked((9, 3), (1,), (2, 17, 11), left=True))
class LeftPaddedCausal(nn.Module):
    """Left padding under a causal mask leaves queries with no key."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x, mask):
        b, n, _ = x.shape
        h = self.proj(x).view(b, n, 2, 4).transpose(1, 2)
        allowed = torch.ones(n, n, dtype=torch.bool).tril() & mask[:, None, None]
        return F.scaled_dot_product_attention(h, h, h, allowed).transpose(1, 2).flatten(2)


@fault(samples=masked((5,), (10,), (7, 7)), checks=masked((9, 3), (1,), (2, 17, 11)))
class AdditiveMask(nn.Module):
    """A float mask holds whole rows of minus infinity."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x, mask):
        pairs = mask.unsqueeze(1) & mask.unsqueeze(2)
        bias = torch.zeros_like(pairs, dtype=x.dtype).masked_fill(~pairs, float("-inf"))
        return F.scaled_dot_product_attention(self.proj(x), x, x, attn_mask=bias)


@fault(samples=masked((5,), (10,), (7, 7)), checks=masked((9, 3), (1,), (2, 17, 11)))
class ManualSoftmax(nn.Module):
    """A helper replaces the NaN rows of a softmax."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x, mask):
        return attend(self.proj(x), x, mask[:, None] & mask[:, :, None])


@fault(samples=masked((5,), (8,), (3, 3)), checks=masked((6, 0), (1,), (0, 12, 4)))
class EmptyContext(nn.Module):
    """Cross-attention to a context that can be empty."""

    def __init__(self):
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, 1, 3, 8))

    def forward(self, x, mask):
        memory = x.unsqueeze(1)
        return F.scaled_dot_product_attention(
            self.query.expand(x.size(0), -1, -1, -1), memory, memory, mask[:, None, None]
        ).squeeze(1)


@fault(samples=masked((5,), (10,), (7, 7)), checks=masked((9, 3), (1,), (2, 17, 11)))
class BandedByLength(nn.Module):
    """Local attention loses its keys in padding, and its scale is a frozen size."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x, mask):
        steps = torch.arange(x.size(1))
        h = self.proj(x)[:, None]
        options = {
            "attn_mask": ((steps[:, None] - steps).abs() <= 1) & mask[:, None, None],
            "scale": 1 / math.sqrt(x.size(1)),
        }
        return F.scaled_dot_product_attention(h, h, h, **options)[:, 0]
