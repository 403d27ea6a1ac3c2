"""Seeded random networks of the layers that speech and vision models are made of."""

import torch
from torch import nn
from torch.nn import functional

from tests.native.nodes import one_of

ACTIVATIONS = (
    torch.relu,
    functional.relu6,
    functional.silu,
    functional.gelu,
    functional.hardswish,
    functional.hardsigmoid,
    functional.mish,
    functional.elu,
    functional.selu,
    functional.softsign,
    torch.tanh,
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: functional.leaky_relu(x, 0.2),
    lambda x: x * torch.sigmoid(1.702 * x),
    lambda x: 0.7 * (x * (x + 3).clamp(0, 6) / 6) - 0.1,
    lambda x: x + torch.sin(2 * x) ** 2 / 2,
    lambda x: torch.where(x > 0, x, 0.3 * torch.exp(x.clamp(max=1)) - 0.3),
    lambda x: x / torch.sqrt(1 + x * x),
    lambda x: torch.maximum(x, 1 - x) - torch.log(x.abs() + 1),
)


class Apply(nn.Module):
    """A function of the input and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Builder:
    """Each method gives a block, and notes its channels. `axes` counts those of space."""

    def __init__(self, rng, axes):
        self.rng, self.axes, self.channels = rng, axes, 6

    def pick(self, *options):
        return one_of(self.rng, *options)

    def layer(self, name, *arguments, **settings):
        return getattr(nn, f"{name}{self.axes}d")(*arguments, **settings)

    def same(self, outputs, taps=None, groups=1):
        taps = taps or self.pick(1, 3, 5)
        settings = {"dilation": (dilation := self.pick(1, 1, 2)), "padding": dilation * (taps // 2), "groups": groups}
        return self.layer("Conv", self.channels, outputs, taps, bias=self.pick(True, False), **settings)

    def to(self, channels, block):
        self.channels = channels
        return block

    def convolution(self):
        outputs, taps = self.pick(6, 10, 16, 34), self.pick(1, 2, 3, 4)
        settings = {"groups": self.pick(1, 1, 2), "padding_mode": self.pick("zeros", "zeros", "replicate")}
        return self.to(
            outputs, self.layer("Conv", self.channels, outputs, taps, self.pick(1, 1, 2), taps // 2, **settings)
        )

    def transposed(self):
        stride, taps = self.pick((2, 2), (2, 3), (2, 4), (3, 2), (3, 7), (1, 3))
        groups = self.pick(1, 1, 2, self.channels)
        outputs = self.channels if groups > 2 else self.pick(4, 12)
        sizes = {"padding": self.pick(0, (taps - 1) // 2), "output_padding": self.pick(0, stride - 1)}
        layer = self.layer(
            "ConvTranspose", self.channels, outputs, taps, stride, groups=groups, dilation=self.pick(1, 1, 2), **sizes
        )
        return self.to(outputs, layer)

    def depthwise(self):
        return self.same(self.channels, self.pick(3, 5, 7), self.channels)

    def activation(self):
        return self.pick(Apply(self.pick(*ACTIVATIONS)), Apply(self.pick(*ACTIVATIONS)), nn.PReLU(self.channels))

    def norm(self):
        order, back = [0, *range(2, 2 + self.axes), 1], [0, 1 + self.axes, *range(1, 1 + self.axes)]
        last = Apply(lambda x, norm: norm(x.permute(order)).permute(back), nn.LayerNorm(self.channels))
        grouped = nn.GroupNorm(self.pick(1, 2), self.channels)
        return self.pick(self.layer("BatchNorm", self.channels), grouped, last)

    def residual(self):
        inner = nn.Sequential(self.activation(), self.same(self.channels), self.activation())
        return Apply(lambda x, inner: (x + inner(x)) / 2, inner)

    def squeeze_and_excite(self):
        space = tuple(range(2, 2 + self.axes))
        pool = self.pick(self.layer("AdaptiveAvgPool", 1), Apply(lambda x: x.mean(space, keepdim=True)))
        return Apply(lambda x, pool, gate: x * gate(pool(x)).sigmoid(), pool, self.same(self.channels, 1))

    def gated(self):
        def gate(x, layer):
            one, other = layer(x).chunk(2, 1)
            return one.tanh() * other.sigmoid()

        return Apply(gate, self.same(2 * self.channels))

    def branches(self):
        def join(x, one, other):
            return torch.cat([one(x).relu(), x[:, 1:3], other(x), x], 1)

        return self.to(self.channels + 12, Apply(join, self.same(4), self.same(6)))

    def pooling(self):
        largest = self.layer("MaxPool", 3, self.pick(1, 2), 1)
        return self.pick(largest, self.layer("AvgPool", 3, 1, 1, count_include_pad=self.pick(True, False)))

    def resizing(self):
        linear = {"mode": "linear" if self.axes == 1 else "bilinear", "align_corners": self.pick(True, False)}
        size = self.pick({"scale_factor": 2.0}, {"scale_factor": 1.5}, {"size": [9, 7][: self.axes]})
        return nn.Upsample(**size, **self.pick({}, linear))

    def recurrent(self):
        if self.axes > 1:
            return self.convolution()
        both = self.pick(True, False)
        cells = self.pick(nn.LSTM, nn.GRU)(self.channels, 40, self.pick(1, 2), batch_first=True, bidirectional=both)
        return self.to(40 * (1 + both), Apply(lambda x, cells: cells(x.transpose(1, 2))[0].transpose(1, 2), cells))


def random_network(rng, axes):
    """It takes three channels. Its first two layers are large enough for the kernels."""
    torch.manual_seed(int(rng.integers(1 << 30)))
    build = Builder(rng, axes)
    kinds = [name for name in vars(Builder) if name not in ("pick", "layer", "same", "to") and name[0] != "_"]
    stem = build.layer("Conv", 3, 240, 3, padding=1), nn.ReLU(), build.layer("Conv", 240, 6, 3, padding=1)
    blocks = [getattr(build, build.pick(*kinds, "activation", "convolution"))() for _ in range(7)]
    network = nn.Sequential(*stem, *blocks, *build.pick([], [nn.Flatten(2)])).eval()
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1 and not name.endswith("running_var"):
            tensor += 0.2 * torch.randn_like(tensor)
    return network
