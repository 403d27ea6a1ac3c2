"""Angles and directions of vectors that can be exactly zero."""

import torch
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


def heading(velocity):
    angle = torch.arctan2(velocity[..., 1], velocity[..., 0])
    return torch.stack((angle.sin(), angle.cos()), -1)


@fault(samples=noise((1, 128), (1, 200), (1, 72)), checks=noise((1, 64), (2, 150), (3, 41), scale=(0, 1, 0)))
class ComplexAngle(nn.Module):
    """The angle of a complex filter bank's output."""

    def __init__(self):
        super().__init__()
        self.real = nn.Conv1d(1, 3, 12, 6, bias=False)
        self.imag = nn.Conv1d(1, 3, 12, 6, bias=False)

    def forward(self, x):
        return torch.complex(self.real(x[:, None]), self.imag(x[:, None])).angle().cos()


@fault(
    samples=noise((1, 3, 8, 10), (1, 3, 12, 7), (1, 3, 6, 9)),
    checks=noise((1, 3, 5, 6), (2, 3, 9, 4), (1, 3, 3, 14), scale=(0, 1, 0)),
)
class EdgeOrientation(nn.Module):
    """Gradient orientation in a flat image."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, x):
        dy = x[:, :, 1:, 1:] - x[:, :, :-1, 1:]
        dx = x[:, :, 1:, 1:] - x[:, :, 1:, :-1]
        return self.conv(torch.cos(2 * dy.atan2(dx)))


@fault(samples=noise((1, 9, 2), (1, 5, 2), (1, 14, 2)), checks=noise((1, 4, 2), (2, 20, 2), (3, 2, 2), scale=(0, 1, 0)))
class TrackHeading(nn.Module):
    """A helper takes the heading of a track that stands still."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 3)

    def forward(self, x):
        return self.head(heading(x[:, 1:] - x[:, :-1]))


@fault(samples=noise((5, 3), (9, 3), (2, 3)), checks=noise((4, 3), (20, 3), (1, 3), scale=(0, 1, 0)))
class Elevation(nn.Module):
    """The elevation of points that can lie at the origin."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 4)

    def forward(self, x):
        ground = x[:, :2].norm(dim=1)
        return self.head(torch.stack((ground, torch.atan2(x[:, 2], ground)), 1))


@fault(samples=noise((1, 128), (1, 200), (1, 72)), checks=noise((1, 64), (2, 150), (3, 41), scale=(0, 1, 0)))
class SpectralPhase(nn.Module):
    """The phase of an STFT, weighted by magnitude so that silence is well defined."""

    def __init__(self):
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(16))
        self.conv = nn.Conv1d(9, 2, 1)

    def forward(self, x):
        z = torch.stft(x, 16, 8, window=self.window, return_complex=True)
        return self.conv(z.abs().log1p() * torch.atan2(z.imag, z.real).cos())
