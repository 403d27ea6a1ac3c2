"""Detectors and U-Nets with the shapes of well-known ones. Their weights are random."""

import itertools

import torch
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, taps=1, stride=1, activation=nn.SiLU):
    convolution = nn.Conv2d(inputs, outputs, taps, stride, (taps - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def doubled(x):
    return functional.interpolate(x, scale_factor=2.0)


class Bottleneck(nn.Sequential):
    def __init__(self, width, first_taps, has_shortcut):
        super().__init__(unit(width, width, first_taps), unit(width, width, 3))
        self.has_shortcut = has_shortcut

    def forward(self, x):
        return x + super().forward(x) if self.has_shortcut else super().forward(x)


class C3(nn.Module):
    def __init__(self, inputs, outputs, depth, has_shortcut):
        super().__init__()
        blocks = (Bottleneck(outputs // 2, 1, has_shortcut) for _ in range(depth))
        self.deep, self.shallow = nn.Sequential(unit(inputs, outputs // 2), *blocks), unit(inputs, outputs // 2)
        self.last = unit(outputs, outputs)

    def forward(self, x):
        return self.last(torch.cat([self.deep(x), self.shallow(x)], 1))


class C2f(nn.Module):
    def __init__(self, inputs, outputs, depth, has_shortcut):
        super().__init__()
        self.first, self.last = unit(inputs, outputs), unit((2 + depth) * outputs // 2, outputs)
        self.blocks = nn.ModuleList(Bottleneck(outputs // 2, 3, has_shortcut) for _ in range(depth))

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Pyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = unit(width, width // 2), unit(2 * width, width)

    def forward(self, x):
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


def rows_of(maps):
    return torch.cat([each.flatten(2) for each in maps], 2).transpose(1, 2)


class Yolo(nn.Module):
    """The nano size of version 5 with C3 blocks, and of version 8 with C2f blocks and deeper heads."""

    def __init__(self, block):
        super().__init__()

        def stage(inputs, depth):
            return nn.Sequential(unit(inputs, 2 * inputs, 3, 2), block(2 * inputs, 2 * inputs, depth, True))

        def head(width):
            if block is C3:
                return nn.Conv2d(width, 255, 1)
            return nn.Sequential(unit(width, 80, 3), unit(80, 80, 3), nn.Conv2d(80, 144, 1))

        self.fine = nn.Sequential(unit(3, 16, 6 if block is C3 else 3, 2), stage(16, 1), stage(32, 2))
        self.middle, self.coarse = stage(64, 2), nn.Sequential(stage(128, 1), Pyramid(256))
        self.up = nn.ModuleList([block(384, 128, 1, False), block(192, 64, 1, False)])
        self.shrink = nn.ModuleList([unit(64, 64, 3, 2), unit(128, 128, 3, 2)])
        self.down = nn.ModuleList([block(192, 128, 1, False), block(384, 256, 1, False)])
        self.heads = nn.ModuleList(map(head, (64, 128, 256)))

    def forward(self, image):
        fine = self.fine(image)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up[0](torch.cat([doubled(coarse), middle], 1))
        fine = self.up[1](torch.cat([doubled(middle), fine], 1))
        middle = self.down[0](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.down[1](torch.cat([self.shrink[1](middle), coarse], 1))
        return rows_of([head(each) for head, each in zip(self.heads, (fine, middle, coarse), strict=True)])


class TinyYolo(nn.Module):
    """Version 3, at half its width."""

    def __init__(self):
        super().__init__()

        def leaky(*sizes):
            return unit(*sizes, activation=lambda: nn.LeakyReLU(0.1))

        layers = []
        for inputs, outputs in itertools.pairwise((3, 8, 16, 32, 64)):
            layers += leaky(inputs, outputs, 3), nn.MaxPool2d(2)
        self.fine = nn.Sequential(*layers, leaky(64, 128, 3))
        self.coarse = nn.Sequential(nn.MaxPool2d(2), leaky(128, 256, 3), leaky(256, 512, 3), leaky(512, 128))
        self.lateral = leaky(128, 64)
        self.heads = nn.ModuleList(
            nn.Sequential(leaky(inputs, width, 3), nn.Conv2d(width, 255, 1))
            for inputs, width in ((192, 128), (128, 256))
        )

    def forward(self, image):
        fine = self.fine(image)
        coarse = self.coarse(fine)
        fine = torch.cat([doubled(self.lateral(coarse)), fine], 1)
        return rows_of([self.heads[0](fine), self.heads[1](coarse)])


class UNet(nn.Module):
    def __init__(self, width, norm, activation, is_transposed):
        super().__init__()

        def twice(inputs, outputs):
            convolutions = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
            return nn.Sequential(*(layer for each in convolutions for layer in (each, norm(outputs), activation())))

        def upsampling(inputs):
            if is_transposed:
                return nn.ConvTranspose2d(inputs, inputs // 2, 2, 2)
            return nn.Sequential(nn.Conv2d(inputs, inputs // 2, 1), nn.Upsample(scale_factor=2, mode="bilinear"))

        widths = [width, 2 * width, 4 * width, 8 * width]
        self.down = nn.ModuleList(twice(*pair) for pair in itertools.pairwise([3, *widths]))
        self.grow = nn.ModuleList(map(upsampling, widths[:0:-1]))
        self.up = nn.ModuleList(twice(each, each // 2) for each in widths[:0:-1])
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)
