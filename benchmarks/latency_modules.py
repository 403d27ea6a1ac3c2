"""The networks of the latency benchmark that transformers does not have."""

import torch
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, cell, inputs, width, layers, both, outputs, front=None):
        super().__init__()
        self.front = front or nn.Identity()
        self.cell = cell(inputs, width, layers, batch_first=True, bidirectional=both)
        self.head = nn.Linear(width * (1 + both), outputs)

    def forward(self, x):
        x = self.front(x)
        x = x.flatten(1, 2).transpose(1, 2) if x.ndim == 4 else x
        return self.head(self.cell(x)[0]).log_softmax(-1)


def unit(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width, depth, inputs=3):
        super().__init__()
        self.down = nn.Sequential(unit(inputs, width), unit(width, width))
        self.inner = UNet(2 * width, depth - 1, width) if depth else None
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.merge = nn.Sequential(unit(2 * width, width), unit(width, width))

    def forward(self, x):
        x = self.down(x)
        if self.inner is None:
            return x
        return self.merge(torch.cat([x, self.up(self.inner(nn.functional.max_pool2d(x, 2)))], 1))


class Separator(nn.Module):
    """A dilated temporal network over learned frames, in the manner of Conv-TasNet."""

    def __init__(self, width, blocks):
        super().__init__()
        self.encode = nn.Conv1d(1, width, 32, 16)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.Conv1d(width, 2 * width, 1), nn.PReLU(), nn.GroupNorm(1, 2 * width)),
                nn.Conv1d(2 * width, 2 * width, 3, padding=2**n, dilation=2**n, groups=2 * width),
                *(nn.PReLU(), nn.GroupNorm(1, 2 * width), nn.Conv1d(2 * width, width, 1)),
            )
            for n in range(blocks)
        )
        self.decode = nn.ConvTranspose1d(width, 1, 32, 16)

    def forward(self, x):
        frames = mask = self.encode(x[:, None])
        for block in self.blocks:
            mask = mask + block(mask)
        return self.decode(frames * mask.sigmoid())


def crnn(width, hidden):
    front = nn.Sequential(unit(1, width), nn.MaxPool2d(2), unit(width, 2 * width), nn.MaxPool2d(2), unit(2 * width, 64))
    return Recurrent(nn.LSTM, 64 * 8, hidden, 2, True, 80, front)


def tdnn(width):
    """An x-vector speaker encoder."""
    shapes = [(40, width, 5, 1), (width, width, 3, 2), (width, width, 3, 3), (width, width, 1, 1)]
    layers = [
        layer
        for inputs, outputs, taps, dilation in [*shapes, (width, 3 * width, 1, 1)]
        for layer in (nn.Conv1d(inputs, outputs, taps, dilation=dilation), nn.ReLU(), nn.BatchNorm1d(outputs))
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(3 * width, 192))


class Joined(nn.Module):
    """Two branches side by side on the channels, or added up."""

    def __init__(self, first, second, added=False):
        super().__init__()
        self.first, self.second, self.added = first, second, added

    def forward(self, x):
        first, second = self.first(x), self.second(x)
        return first + second if self.added else torch.cat([first, second], 1)


def classifier(layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def vgg(first, depths):
    layers, width = [], 3
    for stage, depth in enumerate(depths):
        outputs = first << min(stage, 3)
        layers += [*(unit(outputs if n else width, outputs) for n in range(depth)), nn.MaxPool2d(2)]
        width = outputs
    return classifier(layers, width)


def squeezenet(step):
    layers, width = [unit(3, 4 * step, 2)], 4 * step
    for number in range(8):
        inner = step * (1 + number // 2)
        layers += [nn.MaxPool2d(3, 2)] * (number in (0, 2, 4)) + [nn.Conv2d(width, inner, 1), nn.ReLU()]
        layers.append(Joined(nn.Sequential(nn.Conv2d(inner, 4 * inner, 1), nn.ReLU()), unit(inner, 4 * inner)))
        width = 8 * inner
    return classifier(layers, width)


def densenet(growth, depths):
    def activated(inputs, outputs, kernel):
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2))

    layers, width = [nn.Conv2d(3, 2 * growth, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 2 * growth
    for stage, depth in enumerate(depths):
        if stage:
            layers += [activated(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range(depth):
            new = nn.Sequential(activated(width, 4 * growth, 1), activated(4 * growth, growth, 3))
            layers.append(Joined(nn.Identity(), new))
            width += growth
    return classifier(layers, width)


def quartznet(width, blocks):
    def separable(inputs, taps, stride=1):
        depthwise = nn.Conv1d(inputs, inputs, taps, stride, taps // 2, groups=inputs)
        return nn.Sequential(depthwise, nn.Conv1d(inputs, width, 1), nn.BatchNorm1d(width))

    layers = [separable(64, 33, 2), nn.ReLU()]
    for taps in range(33, 33 + 6 * blocks, 6):
        body = nn.Sequential(separable(width, taps), nn.ReLU(), separable(width, taps))
        layers += [Joined(body, nn.Conv1d(width, width, 1), added=True), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv1d(width, 29, 1), nn.LogSoftmax(1))


def deepspeech(hidden, layers, both):
    first, second = nn.Conv2d(1, 32, (41, 11), 2, (20, 5)), nn.Conv2d(32, 32, (21, 11), (2, 1), (10, 5))
    front = nn.Sequential(first, nn.Hardtanh(0, 20), second, nn.Hardtanh(0, 20))
    return Recurrent(nn.GRU, 32 * 20, hidden, layers, both, 29, front)


class DualPath(nn.Module):
    """LSTMs that run within chunks and across them in turn, in the manner of DPRNN."""

    def __init__(self, width, blocks):
        super().__init__()
        cells = [nn.LSTM(width, 2 * width, batch_first=True, bidirectional=True) for _ in range(2 * blocks)]
        self.cells = nn.ModuleList(cells)
        self.heads = nn.ModuleList(nn.Sequential(nn.Linear(4 * width, width), nn.LayerNorm(width)) for _ in cells)

    def forward(self, x):
        for cell, head in zip(self.cells, self.heads, strict=True):
            x = (x + head(cell(x)[0])).transpose(0, 1)
        return x
