"""torch's own attention layers at other lengths and batch sizes."""

import math

import torch
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, masked, noise, tokens


@fault(samples=masked((7,), (12, 9), (5,)), checks=masked((1,), (26, 3, 14), (6, 6)))
class SelfAttention(nn.Module):
    """Multi-head attention that also returns its weights."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x, mask):
        return self.attention(x, x, x, key_padding_mask=~mask)


@fault(samples=tokens((7,), (12, 9), (5,)), checks=tokens((1,), (26, 3, 14), (6, 6)))
class TimeFirstEncoder(nn.Module):
    """A pre-norm encoder layer with time on the first axis."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", norm_first=True)

    def forward(self, ids):
        return self.layer(self.embed(ids.t()), src_key_padding_mask=ids.eq(0))[0]


@fault(samples=masked((7,), (12, 9), (5,)), checks=masked((1,), (26, 3, 14), (6, 6)))
class QueryDecoder(nn.Module):
    """Learned queries read a padded memory through a decoder."""

    def __init__(self):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(1, 3, 8))
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, x, mask):
        return self.decoder(self.queries.expand(x.size(0), -1, -1), x, memory_key_padding_mask=~mask)


@fault(
    samples=noise((1, 3, 12, 18), (1, 3, 24, 12), (1, 3, 10, 13)),
    checks=noise((2, 3, 7, 16), (1, 3, 29, 5), (1, 3, 2, 4)),
)
class PatchEncoder(nn.Module):
    """An encoder inside a Sequential, over a varying number of pixels."""

    def __init__(self):
        super().__init__()
        self.patch = nn.Conv2d(3, 8, 3, 2, 1)
        self.body = nn.Sequential(nn.TransformerEncoderLayer(8, 4, 16, batch_first=True), nn.LayerNorm(8))

    def forward(self, x):
        return self.body(self.patch(x).flatten(2).transpose(1, 2)).mean(1)


@fault(samples=tokens((7,), (12, 9), (5,)), checks=tokens((1,), (26, 3, 14), (6, 6)))
class CausalLanguageModel(nn.Module):
    """A causal encoder whose mask and scale come from Python sizes."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, ids):
        options = {"mask": nn.Transformer.generate_square_subsequent_mask(ids.size(1)), "is_causal": True}
        return self.encoder(self.embed(ids), **options).sum(1) / math.sqrt(ids.size(1))
