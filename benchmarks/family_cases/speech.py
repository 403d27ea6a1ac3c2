"""Speech networks with the shapes of well-known ones. Their weights are random."""

from torch import nn
from torch.nn import functional


class Recognizer(nn.Module):
    def __init__(self, cell, width, layers, bidirectional):
        super().__init__()
        self.cells = cell(80, width, layers, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(width * (1 + bidirectional), 64)

    def forward(self, frames):
        return self.head(self.cells(frames)[0])


class StreamedLstm(nn.Module):
    """A layer of a transducer's encoder."""

    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.LSTM(80, 512, 2, batch_first=True), nn.Linear(512, 256)

    def forward(self, frames, hidden, memory):
        result, (hidden, memory) = self.cells(frames, (hidden, memory))
        return self.head(result), hidden, memory


class StreamedGru(nn.Module):
    """With a mask for each bin it is a denoiser, like NSNet2."""

    def __init__(self, bins, width, hidden, outputs):
        super().__init__()
        self.first, self.cells = nn.Linear(bins, width), nn.GRU(width, width, 2, batch_first=True)
        layers = nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
        self.head = nn.Sequential(*layers)

    def forward(self, frames, hidden):
        result, hidden = self.cells(self.first(frames).relu(), hidden)
        return self.head(result).tanh(), hidden


class ConformerBlock(nn.Module):
    def __init__(self, width, taps):
        super().__init__()

        def feed_forward():
            layers = nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
            return nn.Sequential(nn.LayerNorm(width), *layers)

        self.before, self.after = feed_forward(), feed_forward()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.heads, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        depthwise = nn.Conv1d(width, width, taps, padding=taps // 2, groups=width)
        layers = nn.GLU(1), depthwise, nn.BatchNorm1d(width), nn.SiLU(), nn.Conv1d(width, width, 1)
        self.local = nn.Sequential(nn.Conv1d(width, 2 * width, 1), *layers)

    def forward(self, x):
        x = x + 0.5 * self.before(x)
        parts = self.heads(self.norms[0](x)).chunk(3, -1)
        heads = [part.reshape(x.shape[0], x.shape[1], 4, self.mix.in_features // 4).transpose(1, 2) for part in parts]
        x = x + self.mix(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        x = x + self.local(self.norms[1](x).transpose(1, 2)).transpose(1, 2)
        return self.norms[2](x + 0.5 * self.after(x))


class Conformer(nn.Module):
    def __init__(self, width, blocks, taps):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, width, 3, 2), nn.ReLU(), nn.Conv2d(width, width, 3, 2), nn.ReLU())
        self.blocks = nn.Sequential(nn.Linear(19 * width, width), *(ConformerBlock(width, taps) for _ in range(blocks)))

    def forward(self, frames):
        return self.blocks(self.stem(frames[:, None]).transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Mean(nn.ModuleList):
    def forward(self, x):
        return sum(branch(x) for branch in self) / len(self)


def _upsampling(width, factor, slope):
    return nn.LeakyReLU(slope), _lively(nn.ConvTranspose1d(width, width // 2, 2 * factor, factor, factor // 2), factor)


def _lively(layer, stride=1):
    """PyTorch's own initial weights halve the signal at every layer, until only the biases are left."""
    nn.init.normal_(layer.weight, 0, (stride / layer.in_channels / layer.kernel_size[0]) ** 0.5)
    return layer


def hifigan(width=128):
    """Version 2."""

    def block(channels, taps, dilation):
        first = nn.Conv1d(channels, channels, taps, padding=dilation * (taps // 2), dilation=dilation)
        second = nn.Conv1d(channels, channels, taps, padding=taps // 2)
        return Residual(nn.LeakyReLU(0.1), first, nn.LeakyReLU(0.1), second)

    layers = [nn.Conv1d(80, width, 7, padding=3)]
    for factor in (8, 8, 2, 2):
        layers += _upsampling(width, factor, 0.1)
        width //= 2
        layers.append(Mean(nn.Sequential(*(block(width, taps, each) for each in (1, 3, 5))) for taps in (3, 7, 11)))
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Conv1d(width, 1, 7, padding=3), nn.Tanh())


def melgan(width=384):
    """The multi-band one, without its filter bank."""

    def block(channels, dilation):
        wide = nn.ReflectionPad1d(dilation), nn.Conv1d(channels, channels, 3, dilation=dilation)
        return Residual(nn.LeakyReLU(0.2), *wide, nn.LeakyReLU(0.2), nn.Conv1d(channels, channels, 1))

    layers = [nn.ReflectionPad1d(3), nn.Conv1d(80, width, 7)]
    for factor in (8, 4, 2):
        layers += _upsampling(width, factor, 0.2)
        width //= 2
        layers += [block(width, dilation) for dilation in (1, 3, 9, 27)]
    return nn.Sequential(*layers, nn.LeakyReLU(0.2), nn.ReflectionPad1d(3), nn.Conv1d(width, 4, 7), nn.Tanh())


class ConvTasNet(nn.Module):
    def __init__(self, bases=256, narrow=128, wide=256):
        super().__init__()

        def block(dilation):
            depthwise = nn.Conv1d(wide, wide, 3, padding=dilation, dilation=dilation, groups=wide)
            first = nn.Conv1d(narrow, wide, 1), nn.PReLU(), nn.GroupNorm(1, wide)
            return Residual(*first, depthwise, nn.PReLU(), nn.GroupNorm(1, wide), nn.Conv1d(wide, narrow, 1))

        self.encoder = nn.Conv1d(1, bases, 32, 16, bias=False)
        self.decoder = nn.ConvTranspose1d(bases, 1, 32, 16, bias=False)
        blocks = [block(2**power) for _ in range(2) for power in range(6)]
        last = nn.PReLU(), nn.Conv1d(narrow, bases, 1), nn.Sigmoid()
        self.mask = nn.Sequential(nn.GroupNorm(1, bases), nn.Conv1d(bases, narrow, 1), *blocks, *last)

    def forward(self, audio):
        encoded = self.encoder(audio).relu()
        return self.decoder(encoded * self.mask(encoded))


def _normed(convolution):
    norm = nn.BatchNorm1d if isinstance(convolution, nn.Conv1d) else nn.BatchNorm2d
    return convolution, norm(convolution.out_channels), nn.ReLU()


def _head(width, pool):
    return pool(1), nn.Flatten(), nn.Linear(width, 12)


def ds_cnn(width=172):
    """The medium keyword spotter."""
    layers = [*_normed(nn.Conv2d(1, width, (10, 4), (2, 1), (4, 1)))]
    for stride in (2, 1, 1, 1):
        layers += *_normed(nn.Conv2d(width, width, 3, stride, 1, groups=width)), *_normed(nn.Conv2d(width, width, 1))
    return nn.Sequential(*layers, *_head(width, nn.AdaptiveAvgPool2d))


def matchboxnet(width=64):
    def separable(inputs, outputs, taps, stride=1, dilation=1):
        depthwise = nn.Conv1d(inputs, inputs, taps, stride, dilation * (taps // 2), dilation, inputs)
        return depthwise, *_normed(nn.Conv1d(inputs, outputs, 1))

    layers = [*separable(64, 128, 11, 2), *_normed(nn.Conv1d(128, width, 1))]
    for taps in (13, 15, 17):
        layers += Residual(*separable(width, width, taps), *separable(width, width, taps)[:-1]), nn.ReLU()
    layers += *separable(width, 128, 29, dilation=2), *_normed(nn.Conv1d(128, 128, 1))
    return nn.Sequential(*layers, *_head(128, nn.AdaptiveAvgPool1d))


def m5():
    """It reads the waveform itself."""
    layers = [*_normed(nn.Conv1d(1, 128, 80, 4)), nn.MaxPool1d(4)]
    for inputs, outputs in ((128, 128), (128, 256), (256, 512)):
        layers += *_normed(nn.Conv1d(inputs, outputs, 3)), nn.MaxPool1d(4)
    return nn.Sequential(*layers, *_head(512, nn.AdaptiveAvgPool1d))
